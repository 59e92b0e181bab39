"""Decoded images with their labels."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class ImageSet:
    """What `load_images` returns."""

    images: np.ndarray = field(repr=False)
    """uint8, N x C x H x W, mapped read-only from the cache."""
    labels: np.ndarray | None = field(repr=False)
    """An index into `classes` for each image, or -1 where one has no label. None without labels."""
    classes: list[str] | None
    embeddings: np.ndarray | None = field(repr=False)
    """float32, N x D, if a column of them was asked for."""
    names: list[str] = field(repr=False)
    """Each image's path within the source, or its row."""
    _fingerprint: str  # of the pixels, so that it survives moving or zipping the files
    _paths: list[Path]  # where it was read from

    def __len__(self) -> int:
        return len(self.images)

    @property
    def channels(self) -> int:
        return self.images.shape[1]

    def _describe(self) -> dict[str, Any]:
        arrays = {"labels": self.labels, "embeddings": self.embeddings}
        digests = {
            name: hashlib.sha256(each.data).hexdigest()[:32] for name, each in arrays.items() if each is not None
        }
        return {
            "images": len(self),
            "channels": self.channels,
            "classes": self.classes,
            "fingerprint": self._fingerprint,
            **digests,
        }
