"""The Frechet distance between two sets of images: once, or as a run's score."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from accelerate import Accelerator
from torch import Tensor, nn

from gan_common._internal.limits import Limits
from gan_common._internal.machine import require_memory
from gan_common._internal.main_process import on_main
from gan_common._internal.messages import UserError, say, warn
from gan_common._internal.processes import require_agreement
from gan_common.data import ImageSet
from gan_common.evaluation.extractors import (
    Extractor,
    fetch_extractor,
    inception_if_available,
    load_extractor,
    main_extractor_name,
    refuse_unused_weights,
)
from gan_common.evaluation.features import Images
from gan_common.evaluation.inputs import FixedInputs
from gan_common.evaluation.metrics import feature_distance, precision_and_recall, variety
from gan_common.evaluation.validation import Sharing, fixed_subset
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


@dataclass(frozen=True)
class FrechetResult:
    """What `FrechetScore.report` measured."""

    value: float
    """The distance, on every process. It is NaN if a feature is not finite."""
    features: Tensor
    """A row for each scored image, on the main process only."""
    real_features: Tensor
    """A row for each of `FrechetScore.real_rows`, on the main process only."""


@dataclass
class _Distance:
    """A run's distance to the real images in one extractor's features."""

    run: Run
    topic: str  # under which its protocol is pinned
    extractor: Extractor
    real: Images
    real_digest: str
    real_features: Tensor | None = None

    def pin(self, generated: int) -> dict[str, Any]:
        protocol = self.extractor.protocol(generated, self.real.chunks.count)
        self.run.pin(self.topic, protocol | {"real_images": self.real_digest}, in_recipe=False)
        return protocol

    def report(self, scored: Images, prefix: str, keep_best: nn.Module | None) -> FrechetResult:
        run, extractor = self.run, self.extractor
        if self.real_features is None:
            self.real_features = self.real.features(Sharing.of(run), extractor)
        features, real = scored.features(Sharing.of(run), extractor), self.real_features
        value = on_main(lambda: feature_distance(features, real))
        protocol = self.pin(scored.chunks.count)  # only now, so that counts which fail may be lowered
        counts = f"{protocol['generated_samples']:,} generated and {protocol['real_samples']:,} real images"
        name, about = prefix + extractor.key.removeprefix("eval/"), f"{extractor.title} from {counts}"
        run.report_score(name, value, better="lower", keep_best=keep_best, about=about, protocol=protocol)
        return FrechetResult(value, features, real)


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
        self._main: _Distance | None = None
        self._fid: _Distance | None = None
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
        run, prefix, result = self._run, self._prefix, None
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
                result = self._main.report(scored, prefix, keep_best)
                _compare_sizes(scored, self._real)
                _judge_range(scored, self._some_real)
                if run.accelerator.is_main_process and math.isfinite(result.value):
                    self._log_coverage(result)
            if self._fid and (scored.device.type != "cpu" or run.step_number == run.settings.steps):
                count = run.pinned(self._fid.topic).get("generated_samples", count)
                self._fid.report(scored.at_most(count), prefix, keep_best=None)
        return result

    def _log_coverage(self, result: FrechetResult) -> None:
        """A distance alone does not tell bad images from a few good ones."""
        found = precision_and_recall(result.features, result.real_features, self._real.device)
        found["variety"] = variety(result.features, result.real_features)
        self._run.log({f"eval/{self._prefix}{key}": each for key, each in found.items()})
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
        content = real.fingerprint if isinstance(real, ImageSet) else pinned_digest([len(real), self._some_real])
        topic = f"evaluation/{self.name}".removesuffix("/")
        asked = {"real_images": content, "real_samples": len(self.real_rows), "extractor": settings.fid_features}
        require_agreement({topic: asked | {"generated_samples": generated_samples or settings.eval_samples}})

        earlier, has_backbone = run.pinned(topic), bool(run.pinned("backbone"))
        name = main_extractor_name(settings.fid_features, earlier.get("extractor"), trains_against_resnet=has_backbone)
        try:
            self._main = _Distance(run, topic, fetch_extractor(self._load, name), self._real, content)
        except UserError as error:
            if settings.fid_features != "auto" or (name == "inception" and settings.inception_weights):
                raise
            warn(f"Training without scores from {name}, and so with no best model. {error}", once=True)
        if self._main and earlier:
            self._main.pin(generated_samples or earlier["generated_samples"])
        if settings.fid_features == "auto" and name != "inception":
            self._fid = self._fid_if_possible(content)

    def _fid_if_possible(self, real_digest: str) -> _Distance | None:
        """It keeps the counts of its first score, which an earlier release made smaller on a CPU."""
        topic, device = f"fid/{self.name}".removesuffix("/"), self._real.device
        earlier = self._run.pinned(topic)
        if self._settings.inception_weights:
            extractor = fetch_extractor(self._load, "inception")
        elif available := inception_if_available(self._load):
            extractor = available
        else:
            return None
        if device.type == "cpu" and not self.name:
            say("A CPU takes FID at the last step only, which needs some minutes. --fid-features can leave it out.")
        real = self._real.at_most(earlier.get("real_samples", len(self.real_rows)))
        fid = _Distance(self._run, topic, extractor, real, real_digest)
        if earlier:
            fid.pin(earlier["generated_samples"])
        return fid

    def _load(self, name: str) -> Extractor:
        return load_extractor(name, self._settings.inception_weights, self._real.device)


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
    sets = [Images(each, fixed_subset(len(each), len(each)), through, device) for each in (first, second)]
    for each in sets:
        each.check_range()
    _compare_sizes(*sets)
    refuse_unused_weights(features, inception_weights)
    name = "inception" if inception_weights else main_extractor_name(features, None, trains_against_resnet=False)
    extractor = fetch_extractor(lambda name: load_extractor(name, inception_weights, device), name)
    extracted = [each.features(Sharing(accelerator), extractor) for each in sets]
    return on_main(lambda: feature_distance(*extracted))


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
        sizes = [f"{each.size[1]} x {each.size[0]}" for each in (scored, real)]
        warn(
            f"Images of {sizes[0]} are scored against images of {sizes[1]}. The distance measures the difference in "
            "size too, so bring both to one size first.",
            once=True,
        )
