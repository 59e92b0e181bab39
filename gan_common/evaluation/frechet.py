"""The Frechet distance between two sets of images: once, or as a run's score."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common.data import ImageSet
from gan_common.evaluation.extractors import Extractor, extractor_name, load_extractor
from gan_common.evaluation.features import Images
from gan_common.evaluation.fetching import choose_extractor, fetch_extractor
from gan_common.evaluation.inputs import FixedInputs
from gan_common.evaluation.items import Sharing, fixed_subset
from gan_common.evaluation.metrics import feature_distance
from gan_common.limits import Limits
from gan_common.memory import require_memory
from gan_common.messages import UserError, warn
from gan_common.processes import on_main
from gan_common.run import Run, option
from gan_common.storage.state import state_digest

Features = Literal["auto", "inception", "resnet18", "dinov2"]

_DARK, _FAR_OUTSIDE = 64, 32  # a pixel's value, and a generator's
_BYTES_PER_FEATURE = 12  # as float32, and again as float64 for the covariance


@dataclass(kw_only=True)
class EvalSettings:
    """How a generator is scored and pictured."""

    sample_every: int = option(250)
    """Steps between grids of samples; 0 for none."""
    eval_every: int = option(500)
    """Steps between scores; 0 for none."""
    eval_samples: Annotated[int, Limits(2)] = option(2000)
    """Generated images per score. Scores compare only at equal counts; papers use 50,000."""
    eval_real_samples: Annotated[int, Limits(2)] | None = option(None)
    """Real images per score, up to all there are. By default, as many as are generated."""
    fid_features: Features = option("auto")
    """inception gives FID, and resnet18 and dinov2 stand-ins. auto takes Inception on a GPU, and else ResNet-18, or
    DINOv2 if the run trains against ResNet-18."""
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


class FrechetScore:
    """A run's Frechet distance to one set of real images. Every process calls every method, and they share the work.

    Making it fetches the feature extractor. The first score pins the protocol, which is the extractor, the real images
    and the counts, so that a run can't continue with scores that would not compare.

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
        self._run, self._most = run, settings.eval_samples
        self._prefix = f"{self.name}/" if self.name else ""
        self._topic = f"evaluation/{self.name}".removesuffix("/")
        self._real = Images(real, self.real_rows, through, run.accelerator.device)
        self._real_features: Tensor | None = None
        earlier = run.pinned(self._topic)
        self._extractor = _extractor_or_none(settings, run, len(real), earlier) if settings.eval_every else None
        if self._extractor:
            self._some_real = self._real.first_pixels(are_generated=False)
            if earlier:
                self._pin(self._extractor, generated_samples or earlier["generated_samples"])

    @property
    def is_on(self) -> bool:
        """False if scoring is turned off, or if `--fid-features auto` could fetch no extractor."""
        return self._extractor is not None

    def real_images(self, count: int) -> Tensor:
        """A fixed few of the real images as uint8, for a grid.

        Args:
            count: How many, up to 64.
        """
        real = self._real
        return Images(real.items, fixed_subset(len(real.items), count), real.through, real.device).first_pixels(
            are_generated=False
        )

    def report(
        self, images: Any, *, through: Callable[[Any], Tensor] | None = None, keep_best: nn.Module | None = None
    ) -> FrechetResult | None:
        """Measure the distance and give it to `Run.report_score`. Returns None if scoring is off.

        Args:
            images: Any kind of set that `real` may be, of which up to `eval_samples` are scored; or `FixedInputs`.
            through: A function from a collated chunk of `images` to the images to score, such as a generator's pass.
            keep_best: The network that made them, to export whenever the distance is the lowest so far.
        """
        run, extractor = self._run, self._extractor
        if extractor is None:
            return None
        with run.aside():
            rows = None if isinstance(images, FixedInputs) else fixed_subset(len(images), self._most)
            scored = Images(images, rows, through, run.accelerator.device)
            _require_two(scored.chunks.count)
            if through is None:
                scored.first_pixels(are_generated=False)  # checks their range
            if self._real_features is None:
                self._real_features = self._real.features(Sharing.of(run), extractor)
            features, real = scored.features(Sharing.of(run), extractor), self._real_features
            _compare_sizes(scored, self._real)
            _judge_range(scored, self._some_real)
            value = on_main(lambda: feature_distance(features, real))
            protocol = self._pin(extractor, scored.chunks.count)  # only now, so that counts which fail may be lowered
            counts = f"{protocol['generated_samples']:,} generated and {protocol['real_samples']:,} real images"
            about = f"{extractor.title} from {counts}"
            name = self._prefix + extractor.key.removeprefix("eval/")
            run.report_score(name, value, better="lower", keep_best=keep_best, about=about, protocol=protocol)
            run.log({f"eval/{self._prefix}{key}": each for key, each in protocol.items()})
        return FrechetResult(value, features, real)

    def _pin(self, extractor: Extractor, count: int) -> dict[str, Any]:
        protocol, real = extractor.protocol(count, len(self.real_rows)), self._real.items
        # Reading a whole dataset would take as long as scoring it, so its first chunk stands for it.
        content = real.fingerprint if isinstance(real, ImageSet) else state_digest([len(real), self._some_real])[:32]
        self._run.pin(self._topic, protocol | {"real_images": content}, in_recipe=False)
        return protocol


def frechet_distance(
    first: Any,
    second: Any,
    *,
    features: Features = "auto",
    inception_weights: str | None = None,
    accelerator: Accelerator | None = None,
) -> float:
    """The Frechet distance between all the images of two sets, with no run. Every process calls it and gets the result.

    Args:
        first: Any kind of set that `FrechetScore` takes as `real`.
        second: The other set.
        features: "inception" for FID, "resnet18" or "dinov2". "auto" takes Inception on a GPU, else ResNet-18.
        inception_weights: A file with torch-fidelity's Inception weights, in place of its download.
        accelerator: Whose device and processes to use. By default, a new `Accelerator()`.
    """
    accelerator = accelerator or Accelerator()
    device = accelerator.device
    _require_two(min(len(first), len(second)))
    sets = [Images(each, fixed_subset(len(each), len(each)), None, device) for each in (first, second)]
    for each in sets:
        each.first_pixels(are_generated=False)  # checks their range
    _compare_sizes(*sets)
    name = extractor_name(features, inception_weights, None, device)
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
        name = extractor_name(settings.fid_features, settings.inception_weights, None, torch.device("cpu"))
        needed = generated_samples * (2048 if name == "inception" else 512) * _BYTES_PER_FEATURE
        require_memory(needed, f"The features of {generated_samples:,} images", "Lower --eval-samples.")


def _require_two(count: int) -> None:
    if count < 2:
        raise UserError("A score needs at least 2 images on each side. Add some, or pass --eval-every 0.")


def _judge_range(generated: Images, real_pixels: Tensor) -> None:
    lacks_darks = 0 <= generated.low < math.inf and real_pixels.min() < _DARK
    if generated.through and (lacks_darks or _FAR_OUTSIDE < generated.high < math.inf):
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


def _extractor_or_none(settings: EvalSettings, run: Run, real_count: int, earlier: dict[str, Any]) -> Extractor | None:
    device, asked, file = run.accelerator.device, settings.fid_features, settings.inception_weights
    is_optional = asked == "auto" and not file
    try:
        _require_two(real_count)
        return choose_extractor(
            lambda name: load_extractor(name, file, device),
            asked,
            file,
            earlier.get("extractor"),
            device,
            trains_against_resnet=bool(run.pinned("backbone")),
        )
    except UserError as error:
        if not is_optional:
            raise
        warn(f"Training without scores. {error}", once=True)
        return None
