"""The Frechet distance between two sets of images: once, or as a run's score."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from accelerate import Accelerator
from torch import Tensor, nn

from gan_common._internal.limits import Limits
from gan_common._internal.machine import require_memory
from gan_common._internal.messages import UserError, say, warn
from gan_common._internal.processes import require_agreement
from gan_common.data import ImageSet
from gan_common.evaluation.extractors import (
    fetch_extractor,
    inception_if_available,
    main_extractor,
    refuse_unused_weights,
)
from gan_common.evaluation.metrics import precision_and_recall, variety
from gan_common.evaluation.scorer import FrechetResult, Images, Scorer
from gan_common.evaluation.validation import FixedInputs, Sharing, fixed_subset
from gan_common.run import Run, option
from gan_common.storage.checkpoints import pinned_digest

Features = Literal["auto", "inception", "resnet18", "dinov2"]

_COLLAPSED = 0.35  # as a `variety`
_DARK, _FAR_OUTSIDE = 64, 32  # a pixel's value, and a generator's
_BYTES_PER_FEATURE = 12  # as float32, and again as float64 for the covariance


@dataclass(kw_only=True)
class EvalSettings:
    """How a generator is scored and pictured."""

    sample_every: int = option(250)
    """Steps between grids of samples; 0 for none."""
    eval_every: int = option(500)
    """Steps between scores; 0 for none."""
    eval_samples: Annotated[int, Limits(2)] = option(1000)
    """Generated images per score. Scores compare only at equal counts; papers use 50,000."""
    eval_real_samples: Annotated[int, Limits(2)] | None = option(None)
    """Real images per score, up to all there are. By default, as many as are generated."""
    fid_features: Features = option("auto")
    """auto logs a light distance, which chooses the best model, and FID too where Inception can be had. The light
    one is ResNet-18's, or DINOv2's if the run trains against ResNet-18. Any other choice logs that distance alone."""
    inception_weights: str | None = option(None)
    """A file with torch-fidelity's Inception weights, in place of its download."""


class FrechetScore:
    """A run's Frechet distance to one set of real images. Every process calls every method, and they share the work.

    Making it fetches the feature extractor. The first score pins the protocol, which is the extractor, the real images
    and the counts, so that a run can't continue with scores that would not compare.

    With `--fid-features auto` the distance is the light one, and FID is logged beside it where Inception can be had.
    Not every machine has that FID, and a CPU takes it in the last step only, so it is never returned and chooses no
    model. Precision, recall and variety are logged in the features of the distance that is returned.

    Args:
        settings: The extractor and the counts. With an `eval_every` of 0, nothing is fetched or scored.
        run: The run to report to.
        real: An `ImageSet`, a tensor or array of N x C x H x W, or a map-style dataset. A dataset's item is an image, a
            tuple that starts with one, or a dict that holds one. Images are Pillow's, uint8, or floats in [-1, 1].
        through: A function from a collated chunk of `real` to its images, where they need picking or rescaling.
        name: Tells this score from the run's others: it is logged as `eval/<name>/fid`.
        generated_samples: How many images will be scored. Given here, a change is refused before step 1.
    """

    def __init__(
        self,
        settings: EvalSettings,
        run: Run,
        real: Any,
        *,
        through: Callable[[Any], Tensor] | None = None,
        name: str = "",
        generated_samples: int | None = None,
    ) -> None:
        check_scoring(settings, generated_samples or 0)
        self.name = run.evaluator_name(name)
        """The name that it was given, with a number if another evaluator had taken that."""
        self.real_rows = fixed_subset(len(real), settings.eval_real_samples or settings.eval_samples)
        """The indices of the real images that are scored against."""
        self._run, self._settings = run, settings
        self._prefix = f"{self.name}/" if self.name else ""
        self._real = Images(real, self.real_rows, through, run.accelerator.device)
        self._main: Scorer | None = None
        self._fid: Scorer | None = None
        if settings.eval_every and len(real) < 2 and settings.fid_features == "auto":
            warn("Training without scores, which need at least 2 real images.", once=True)
        elif settings.eval_every:
            self._prepare(generated_samples)

    @property
    def is_on(self) -> bool:
        """False if scoring is turned off, or if `--fid-features auto` could fetch no extractor."""
        return bool(self._main or self._fid)

    def real_images(self, count: int) -> Tensor:
        """A fixed few of the real images as uint8, for a grid.

        Args:
            count: How many, up to 64.
        """
        real = self._real
        return Images(real.items, fixed_subset(len(real.items), count), real.through, real.device).first_pixels()

    def report(
        self, images: Any, *, through: Callable[[Any], Tensor] | None = None, keep_best: nn.Module | None = None
    ) -> FrechetResult | None:
        """Measure the distance and give it to `Run.report_score`. Returns None if it is not taken.

        Args:
            images: Any kind of set that `real` may be, of which up to `eval_samples` are scored; or `FixedInputs`.
            through: A function from a collated chunk of `images` to the images to score, such as a generator's pass.
            keep_best: The network that made them, to export whenever the distance is the lowest so far.
        """
        run, result = self._run, None
        if not self.is_on:
            return None
        with run.aside():
            rows = None if isinstance(images, FixedInputs) else fixed_subset(len(images), self._settings.eval_samples)
            scored = Images(images, rows, through, run.accelerator.device)
            count = scored.chunks.count
            _require_two(count)
            if through is None:
                scored.check_range(may_be_bright=True)  # an untrained generator's may be, and `_judge_range` warns
            if self._main:
                result = self._report(self._main, scored, keep_best)
                _compare_sizes(scored, self._real)
                _judge_range(scored, self._some_real)
                if run.accelerator.is_main_process and math.isfinite(result.value):
                    self._log_coverage(result)
            if self._fid and (scored.device.type != "cpu" or run.step_number == run.settings.steps):
                count = run.pinned(self._topic("fid")).get("generated_samples", count)
                self._report(self._fid, scored.at_most(count), keep_best=None)
        return result

    def _report(self, scorer: Scorer, scored: Images, keep_best: nn.Module | None) -> FrechetResult:
        result, extractor = scorer.distance(scored, Sharing.of(self._run)), scorer.extractor
        protocol = self._pin(scorer, scored.chunks.count)  # only now, so that counts which fail may be lowered
        counts = f"{protocol['generated_samples']:,} generated and {protocol['real_samples']:,} real images"
        name, about = self._prefix + extractor.key.removeprefix("eval/"), f"{extractor.title} from {counts}"
        self._run.report_score(name, result.value, better="lower", keep_best=keep_best, about=about, protocol=protocol)
        return result

    def _pin(self, scorer: Scorer, generated: int) -> dict[str, Any]:
        topic, protocol = self._topic("fid" if scorer is self._fid else "evaluation"), scorer.protocol(generated)
        self._run.pin(topic, protocol | {"real_images": self._real_digest}, in_recipe=False)
        return protocol

    def _topic(self, kind: str) -> str:
        return f"{kind}/{self.name}".removesuffix("/")

    def _log_coverage(self, result: FrechetResult) -> None:
        """A distance alone does not tell bad images from a few good ones."""
        found = precision_and_recall(result.features, result.real_features, self._real.device)
        found["variety"] = variety(result.features, result.real_features)
        self._run.log({f"eval/{self._prefix}{key}": value for key, value in found.items()})
        if found["variety"] < _COLLAPSED:
            say(
                f"At step {self._run.step_number} the samples are nearly all alike, with {found['variety']:.0%} of the "
                "real images' variety. That is usual at the very start.\nIf it lasts, the generator has collapsed: try "
                "a lower learning rate for it, or a higher one for the discriminator."
            )

    def _prepare(self, generated_samples: int | None) -> None:
        run, settings, real = self._run, self._settings, self._real.items
        _require_two(len(real))
        self._real.check_range()
        self._some_real = self._real.first_pixels()
        # Reading a whole dataset would take as long as scoring it, so its first chunk stands for it.
        digest = real.fingerprint if isinstance(real, ImageSet) else pinned_digest([len(real), self._some_real])
        self._real_digest, topic, asked = digest, self._topic("evaluation"), settings.fid_features
        counts = {"real_samples": len(self.real_rows), "generated_samples": generated_samples or settings.eval_samples}
        require_agreement({topic: {"real_images": digest, "extractor": asked, **counts}})

        earlier, file, has_backbone = run.pinned(topic), settings.inception_weights, bool(run.pinned("backbone"))
        name = earlier.get("extractor")
        try:
            extractor = main_extractor(asked, file, self._real.device, name, trains_against_resnet=has_backbone)
        except UserError as error:
            if asked != "auto" or (name == "inception" and file):
                raise
            warn(f"Training without the main score, and so with no best model. {error}", once=True)
        else:
            self._main = Scorer(extractor, self._real)
            if earlier:
                self._pin(self._main, generated_samples or earlier["generated_samples"])
        if asked == "auto" and name != "inception":
            self._add_fid()

    def _add_fid(self) -> None:
        """It keeps the counts of its first score, which an earlier release made smaller on a CPU."""
        earlier, file, device = (
            self._run.pinned(self._topic("fid")),
            self._settings.inception_weights,
            self._real.device,
        )
        if not (
            extractor := fetch_extractor("inception", file, device) if file else inception_if_available(None, device)
        ):
            return
        if device.type == "cpu" and not self.name:
            say("A CPU takes FID at the last step only, which needs some minutes. --fid-features can leave it out.")
        self._fid = Scorer(extractor, self._real.at_most(earlier.get("real_samples", len(self.real_rows))))
        if earlier:
            self._pin(self._fid, earlier["generated_samples"])


def frechet_distance(
    first: Any,
    second: Any,
    *,
    through: Callable[[Any], Tensor] | None = None,
    features: Features = "auto",
    inception_weights: str | None = None,
    accelerator: Accelerator | None = None,
) -> float:
    """The Frechet distance between all the images of two sets, with no run. Every process calls it and gets the result.

    Args:
        first: Any kind of set that `FrechetScore` takes as `real`.
        second: The other set.
        through: A function from a collated chunk of either set to its images, where they need picking or rescaling.
        features: "inception" for FID, "resnet18" or "dinov2". "auto" is ResNet-18, or Inception if its file is given.
        inception_weights: A file with torch-fidelity's Inception weights, in place of its download.
        accelerator: Whose device and processes to use. By default, a new `Accelerator()`.
    """
    accelerator = accelerator or Accelerator()
    device = accelerator.device
    _require_two(min(len(first), len(second)))
    scored, real = (Images(items, fixed_subset(len(items), len(items)), through, device) for items in (first, second))
    scored.check_range()
    real.check_range()
    _compare_sizes(scored, real)
    refuse_unused_weights(features, inception_weights)
    extractor = main_extractor("inception" if inception_weights else features, inception_weights, device)
    return Scorer(extractor, real).distance(scored, Sharing(accelerator)).value


def check_scoring(settings: EvalSettings, generated_samples: int) -> None:
    """Refuse settings with which no score could be taken. It needs no data, so a script may call it before loading any.

    Args:
        settings: How to score.
        generated_samples: How many images will be scored.
    """
    if settings.eval_every:
        refuse_unused_weights(settings.fid_features, settings.inception_weights)
        is_inception = settings.fid_features == "inception" or settings.inception_weights
        needed = generated_samples * (2048 if is_inception else 512) * _BYTES_PER_FEATURE
        require_memory(needed, f"The features of {generated_samples:,} images", "Lower --eval-samples.")


def _require_two(count: int) -> None:
    if count < 2:
        raise UserError("A score needs at least 2 images on each side. Add some, or pass --eval-every 0.")


def _judge_range(generated: Images, real_pixels: Tensor) -> None:
    lacks_darks = 0 <= generated.low < math.inf and real_pixels.min() < _DARK
    if lacks_darks or _FAR_OUTSIDE < generated.high < math.inf:
        warn(
            "The generated images are read as being in [-1, 1], but they are never below 0, or far above 1. If they "
            "are in another range, rescale them.",
            once=True,
        )


def _compare_sizes(scored: Images, real: Images) -> None:
    if scored.size != real.size:
        sizes = [f"{images.size[1]} x {images.size[0]}" for images in (scored, real)]
        warn(
            f"Images of {sizes[0]} are scored against images of {sizes[1]}. The distance measures the difference in "
            "size too, so bring both to one size first.",
            once=True,
        )
