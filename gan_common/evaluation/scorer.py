"""Scoring images against real ones, with or without a run. All processes extract the features together."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from gan_common._internal.digests import digest
from gan_common._internal.display import waiting
from gan_common._internal.main_process import on_main
from gan_common._internal.memo import recall, remember
from gan_common._internal.messages import UserError
from gan_common.data import ImageSet
from gan_common.evaluation.extractors import Extractor
from gan_common.evaluation.metrics import feature_distance
from gan_common.evaluation.pictures import to_uint8
from gan_common.evaluation.validation import CHUNK, Chunks, FixedInputs, Sharing, fixed_subset, shared_rows
from gan_common.training.inference import in_pieces
from gan_common.training.randomness import repeatable

_FORMAT_VERSION = 2  # raise it when an extractor computes something else from the same weights
_BEYOND_THE_RANGE = 1.5  # resizing may overshoot [-1, 1] a little, and ImageNet's normalisation reaches 2.1


@dataclass
class Images:
    """Some rows of a set of items. `through` turns a chunk of them into images, if they are not images already."""

    items: Any
    rows: np.ndarray | None
    through: Callable[[Any], Tensor] | None
    device: torch.device
    size: tuple[int, ...] = field(default=(), init=False)  # height and width, once a chunk has been read
    low: float = field(default=math.inf, init=False)  # of the floats whose features this process has extracted
    high: float = field(default=-math.inf, init=False)

    @property
    def chunks(self) -> Chunks:
        return Chunks(self.items, self.device, self.rows)

    def at_most(self, count: int) -> "Images":
        """Fewer of the same images."""
        if isinstance(self.items, FixedInputs):
            return Images(self.items.first(count), None, self.through, self.device)
        rows = fixed_subset(len(self.items), min(count, self.chunks.count))
        return Images(self.items, rows, self.through, self.device)

    def first_pixels(self, most_rows: int = CHUNK) -> Tensor:
        """The first chunk as uint8."""
        return to_uint8(self._first_images(most_rows))

    def check_range(self, *, may_be_bright: bool = False) -> None:
        """Refuse floats that are in another range than [-1, 1], going by the first chunk."""
        if isinstance(self.items, ImageSet) or not (images := self._first_images()).is_floating_point():
            return
        low, high = (float(limit) for limit in images.aminmax())
        problem = f"Images to score must be uint8 or in [-1, 1], and these run from {low:.2f} to {high:.2f}."
        if max(-low, high) > _BEYOND_THE_RANGE:
            raise UserError(f"{problem} Undo their normalisation in a function, and pass it as through=.")
        if low >= 0 and not may_be_bright:
            raise UserError(
                f"{problem}\nIf they are in [0, 1], pass 2 * images - 1, or through=lambda images: 2 * images - 1. "
                "If they are in [-1, 1] and all bright, pass them as uint8."
            )

    @torch.no_grad()
    def _first_images(self, most_rows: int = CHUNK) -> Tensor:
        with repeatable(self.device, "chunk", 0):
            rows = min(self.chunks.count, CHUNK)
            return in_pieces(self._images, self.chunks.read(0), rows, most_rows, ("chunk", 0))

    def features(self, sharing: Sharing, extractor: Extractor) -> Tensor:
        """Every process calls it, and the main one gets the features. Those of an ImageSet are cached by content."""
        data = self.items
        if not isinstance(data, ImageSet) or self.through or self.rows is None or sharing.is_exact:
            return self._extract_all(sharing, extractor)
        images = data.fingerprint, data.images.shape, self.rows.tolist()
        name = digest(_FORMAT_VERSION, images, extractor.weights, self.device.type)  # devices round differently
        cached = recall([name]) if sharing.accelerator.is_main_process else {}
        if on_main(lambda: bool(cached)):
            return load(cached[name])["features"] if cached else torch.empty(0)
        features = self._extract_all(sharing, extractor)
        on_main(lambda: remember({name: save({"features": features})}))
        return features

    def _extract_all(self, sharing: Sharing, extractor: Extractor) -> Tensor:
        def extract(chunk: Any) -> Tensor:
            images = self._images(chunk)
            features = extractor(to_uint8(images))
            count(len(images) * sharing.accelerator.num_processes)
            if not images.is_floating_point():
                return features
            low, high = (float(limit) for limit in images.aminmax())
            self.low, self.high = min(self.low, low), max(self.high, high)
            # Converting to pixels hides a NaN, which must not get a score.
            return features.where(images.isfinite().flatten(1).all(1, keepdim=True), math.nan)

        with waiting(f"Extracting {extractor.name}'s features", self.chunks.count) as count:
            return shared_rows(sharing, self.chunks, extract)

    def _images(self, chunk: Any) -> Tensor:
        images: Any = self.through(chunk) if self.through else chunk
        if isinstance(images, Mapping):
            found = [value for value in images.values() if isinstance(value, Tensor) and value.ndim == 4]
            images = found[0] if len(found) == 1 else images
        elif isinstance(images, list | tuple):
            images = images[0]
        is_tensor = isinstance(images, Tensor) and (images.is_floating_point() or images.dtype == torch.uint8)
        if not (is_tensor and images.ndim == 4 and images.shape[1] in (1, 3, 4)):
            given = f"{images.dtype} of shape {tuple(images.shape)}" if isinstance(images, Tensor) else "no one tensor"
            raise UserError(
                f"Images must be float or uint8, N x C x H x W, with 1, 3 or 4 channels, and these are {given}.\n"
                "Pass a function that picks or reshapes them as through=."
            )
        self.size = tuple(images.shape[2:])
        return images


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
class Scorer:
    """Compares images with one set of real ones, in one extractor's features. Every process calls every method."""

    extractor: Extractor
    real: Images
    _real_features: Tensor | None = None

    def features(self, scored: Images, sharing: Sharing) -> tuple[Tensor, Tensor]:
        """The main process gets the features of the scored images and of the real ones."""
        if self._real_features is None:
            self._real_features = self.real.features(sharing, self.extractor)
        return scored.features(sharing, self.extractor), self._real_features

    def distance(self, scored: Images, sharing: Sharing) -> FrechetResult:
        features = self.features(scored, sharing)
        return FrechetResult(on_main(lambda: feature_distance(*features)), *features)

    def protocol(self, generated: int) -> dict[str, Any]:
        """What two scores must have in common to be compared."""
        return {
            "extractor": self.extractor.name,
            "extractor_weights": self.extractor.weights,
            "resizing": self.extractor.resizing,
            "generated_samples": generated,
            "real_samples": self.real.chunks.count,
        }
