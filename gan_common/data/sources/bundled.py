"""Samples that ship with the package. Each folder under `samples/` holds its licence and credit."""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from gan_common.data.sources.listing import Item, Listing

_FOLDER = Path(__file__).parents[1] / "samples"
_DIGITS = list("0123456789")
_CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def _read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _list_idx(stem: str, classes: list[str]) -> Listing:
    pairs = zip(
        _read_idx(_FOLDER / f"{stem}-images-idx3-ubyte.gz"),
        _read_idx(_FOLDER / f"{stem}-labels-idx1-ubyte.gz"),
        strict=True,
    )
    items = [
        Item(f"image {number}", partial(Image.fromarray, pixels), classes[label])
        for number, (pixels, label) in enumerate(pairs)
    ]
    return Listing(len(items), items, classes)


SAMPLES: dict[str, Callable[[], Listing]] = {
    "fashion-mnist-sample": partial(_list_idx, "fashion-mnist/t10k", _CLOTHES),
    "mnist-sample": partial(_list_idx, "mnist/sample", _DIGITS),
    "uci-digits-train": partial(_list_idx, "uci-digits/train", _DIGITS),
    "uci-digits-test": partial(_list_idx, "uci-digits/test", _DIGITS),
}
