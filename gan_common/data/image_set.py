"""Decoded images with their labels."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gan_common._internal.digests import digest

TRAINING_ROWS = "choice of images to train on"  # in a description of data, the key of their digest


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Decoded images with their labels. `load_images` makes one, and `len` counts its images."""

    images: np.ndarray = field(repr=False)
    """uint8, N x C x H x W, mapped read-only from the cache. If that has no room, indexing this decodes the images."""
    labels: np.ndarray | None = field(repr=False)
    """An index into `classes` for each image, or -1 where one has no label. None without labels."""
    classes: list[str] | None
    """The names of the classes. None without labels."""
    embeddings: np.ndarray | None = field(repr=False)
    """float32, N x D, from a column of them or from the captions."""
    names: list[str] = field(repr=False)
    """Each image's path within the source, or its row."""
    fingerprint: str
    """A digest of the pixels, which survives moving or zipping the files."""
    paths: list[Path]
    """The local files or folders that it was read from."""
    source: str = ""
    """The source as it was given to `load_images`."""
    training_rows: np.ndarray | None = field(default=None, repr=False)
    """The indices of the images that train, where `load_crops` or `load_pairs` has chosen them."""
    value_range: tuple[float, float] | None = None
    """The values that became black and white in images of more than 8 bits. For pairs, in their inputs."""
    captions: list[str] | None = field(default=None, repr=False)
    """Each image's caption, if they were asked for."""
    export_facts: dict[str, Any] = field(default_factory=dict)
    """What a trained model needs to know to read new inputs as these were read. Exports keep it."""
    proportions: float = 1.0
    """The median of the images' widths over their heights, as they are stored."""
    served: set[str] = field(default_factory=set, repr=False)
    """Internal: has "labels" once a stream pairs the images with those, which tells the classes that train."""

    def __len__(self) -> int:
        return len(self.images)

    @property
    def channels(self) -> int:
        """1 for grey, 3 for colour, and 4 with alpha or a fourth band."""
        return self.images.shape[1]

    def describe(self) -> dict[str, Any]:
        """What identifies this data. A run that tracks it continues only on data with the same description."""
        arrays = {"labels": self.labels, "embeddings": self.embeddings, TRAINING_ROWS: self.training_rows}
        digests = {
            name: hashlib.sha256(array.data).hexdigest()[:32] for name, array in arrays.items() if array is not None
        }
        if self.captions:
            digests["captions"] = digest(self.captions)
        if "text_model" in self.export_facts:  # what it computes may differ in the last bit on another machine
            digests["embeddings"] = self.export_facts["text_model"]["weights"]
        return {
            "images": len(self),
            "channels": self.channels,
            "classes": self.classes,
            "fingerprint": self.fingerprint,
            **({"value_range": list(self.value_range)} if self.value_range else {}),
            **digests,
        }
