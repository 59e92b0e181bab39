"""MNIST, its relatives and CIFAR, in the files that their authors publish and torchvision leaves on disk."""

import gzip
import pickletools
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gan_common._internal.messages import UserError, first_line, some_of
from gan_common.data.sources.listing import Item, Listing, Selection
from gan_common.data.sources.splits import choose_split
from gan_common.data.sources.table import select, table_of

CLOTHES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]

ReadBytes = Callable[[str], bytes]

_IDX_IMAGES = re.compile(r"(?P<dataset>.*?)(?P<split>train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")
_CIFAR_BATCH = re.compile(r"(?P<dataset>(.*/)?)(?P<split>data_batch_\d|test_batch|train|test)")
_CIFAR_METAS = ("batches.meta", "meta")
_CIFAR_NAMES = {"labels": "label_names", "fine_labels": "fine_label_names", "coarse_labels": "coarse_label_names"}
_CIFAR_KEYS = {"data", "filenames", "batch_label", "num_cases_per_batch", "num_vis", *_CIFAR_NAMES}
_CIFAR_KEYS |= set(_CIFAR_NAMES.values())


def is_idx_images(name: str) -> bool:
    return bool(_IDX_IMAGES.fullmatch(name))


def find_downloads(names: Collection[str]) -> dict[str, dict[str, list[str]]]:
    """The files of images in each split of each dataset. A dataset is known by how its files' names start."""
    datasets: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        if name.endswith(".gz") and name.removesuffix(".gz") in names:  # torchvision keeps both
            continue
        match = _IDX_IMAGES.fullmatch(name) or _CIFAR_BATCH.fullmatch(name)
        if match and (is_idx_images(name) or any(match["dataset"] + meta in names for meta in _CIFAR_METAS)):
            split = "train" if match["split"].startswith(("train", "data")) else "test"
            datasets[match["dataset"]][split].append(name)
    return datasets


def list_download(
    place: str, datasets: dict[str, dict[str, list[str]]], names: Collection[str], read: ReadBytes, selection: Selection
) -> Listing:
    """`place` is the name of what holds the files, which is all that tells Fashion-MNIST from MNIST."""
    if len(datasets) > 1:
        raise UserError(
            f"The data holds several datasets: {some_of([f'{start}*' for start in datasets], 10)}.\n"
            "Pass the folder of one, or its file of images."
        )
    ((dataset, splits),) = datasets.items()
    split, notes = choose_split(splits, selection)
    try:
        if is_idx_images(splits[split][0]):
            listing = _list_idx(place, splits[split][0], names, read, selection)
        else:
            meta = next(dataset + meta for meta in _CIFAR_METAS if dataset + meta in names)
            listing = _list_cifar(splits[split], meta, read, selection)
    except (OSError, ValueError, LookupError, TypeError, EOFError, zlib.error) as error:
        raise UserError(
            f"Can't read {some_of(splits[split])} or the labels: {first_line(error)}.\n"
            "Download the dataset again, or convert it with np.savez(file, images=images, labels=labels)."
        ) from error
    listing.notes = notes + listing.notes
    return listing


def read_idx(content: bytes) -> np.ndarray:
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    if content[:3] != b"\0\0\x08":
        raise ValueError("it is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def list_pixels(
    images: np.ndarray, labels: dict[str, list[int]], classes: dict[str, list[str] | None], selection: Selection
) -> Listing:
    """`labels` and `classes` have an entry for each column of labels."""
    if any(len(numbers) != len(images) for numbers in labels.values()):
        raise ValueError(f"there is not one label for each of the {len(images):,} images")
    items = [Item(f"image {number}", partial(Image.fromarray, pixels)) for number, pixels in enumerate(images)]
    rows = [{column: numbers[number] for column, numbers in labels.items()} for number in range(len(images))]
    return select(table_of(items, rows, label_columns=classes), selection)


def _list_idx(place: str, file: str, names: Collection[str], read: ReadBytes, selection: Selection) -> Listing:
    images = read_idx(read(file))
    if posixpath.basename(file).startswith("emnist"):  # its files hold each image column by column
        images = images.transpose(0, 2, 1)
    plain = re.sub(r"images([-.])idx3-ubyte(\.gz)?$", r"labels\1idx1-ubyte", file)
    labels = next((name for name in (plain, f"{plain}.gz") if name in names), None)
    if labels is None:
        listing = list_pixels(images, {}, {}, selection)
        return replace(listing, label_notes=[f"there is no {plain} beside the images"])
    classes = CLOTHES if re.search(r"fashion.?mnist", f"{place}/{file}", re.IGNORECASE) else None
    return list_pixels(images, {"label": read_idx(read(labels)).tolist()}, {"label": classes}, selection)


def _list_cifar(files: list[str], meta: str, read: ReadBytes, selection: Selection) -> Listing:
    batches, names = [_constants_by_key(read(file)) for file in files], _constants_by_key(read(meta))
    pixels = [max((value for value in batch["data"] if isinstance(value, str)), key=len) for batch in batches]
    images = np.frombuffer("".join(pixels).encode("latin-1"), np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    columns = [column for column in _CIFAR_NAMES if column in batches[0]]
    labels = {column: [number for batch in batches for number in batch[column]] for column in columns}
    chosen = replace(selection, label_column=selection.label_column or columns[0])
    listing = list_pixels(images, labels, {column: names[_CIFAR_NAMES[column]] for column in columns}, chosen)
    if len(columns) > 1 and not selection.label_column:
        listing.label_notes = [f"labels come from {columns[0]}; choose with --label-column: {', '.join(columns)}"]
    return listing


def _constants_by_key(pickled: bytes) -> dict[str, list[Any]]:
    """The numbers and strings that follow each of CIFAR's keys. The pickle is only scanned, so nothing in it runs."""
    constants: dict[str, list[Any]] = {}
    current: list[Any] = []
    for opcode, value, _ in pickletools.genops(pickled):
        if not re.search("INT|STRING|BYTES|UNICODE", opcode.name):
            continue
        value = value.decode("latin-1") if isinstance(value, bytes) else value
        if value in _CIFAR_KEYS:
            current = constants[str(value)] = []
        elif value != "latin1":  # how Python 3 marks bytes in a pickle that Python 2 can read
            current.append(value)
    return constants


def list_sample(start: Path) -> Listing:
    """A bundled sample, by how the paths of its two files start."""
    images, labels = (
        read_idx(Path(f"{start}-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
    )
    classes = CLOTHES if "fashion" in start.parent.name else list("0123456789")
    return list_pixels(images, {"label": labels.tolist()}, {"label": classes}, Selection())
