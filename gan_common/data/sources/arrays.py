"""Images in NumPy arrays: `.npy` and `.npz` files, which are read without unpickling."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gan_common._internal.messages import UserError, first_line, some_of
from gan_common.data.sources.image_files import NO_PICTURES, image_of_values
from gan_common.data.sources.listing import NO_LABEL_FILE, Item, Listing, Selection
from gan_common.data.sources.splits import are_splits, choose_split, split_name
from gan_common.data.sources.table import ImageReader, Row, Table, find_split_column, is_label_name, plain_name, select
from gan_common.data.sources.trees import zip_tree

_CHANNELS = (1, 3, 4)
_SMALLEST_FLAT_SIDE = 8
_LOOKED_AT, _ROWS_LOOKED_AT = 8, 1000
_USUAL_RANGES = [(0, 1), (-1, 1), (0, 255)]
_LABEL_ARRAY = re.compile(r"arr_1|(train_)?(y|labels|targets)(_train)?", re.IGNORECASE)
_HOW_TO_SAVE = "Save uint8 images of N x H x W or N x H x W x C, as in np.savez(file, images=images, labels=labels)."


def list_arrays(path: Path, selection: Selection) -> Listing:
    """The arrays are the columns of a table."""
    arrays, notes, is_one_split = _load(path, selection)
    stacks = [name for name, array in arrays.items() if array.ndim > 2]
    stacks = stacks or [name for name, array in arrays.items() if _flat_side(array)]
    if not stacks:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "nothing"
        raise UserError(f"{path} has no array of images. Without unpickling, it gives {shapes}.\n{_HOW_TO_SAVE}")
    count = len(arrays.get(selection.image_column or "", arrays[stacks[0]]))
    if selection.label_file and selection.label_file != NO_LABEL_FILE:
        labels = _label_array(Path(selection.label_file).expanduser(), count)
        arrays = {name: arrays[name] for name in stacks} | {"label": labels}
    if unfitting := [name for name, array in arrays.items() if array.shape[:1] != (count,)]:
        notes.append(f"left out the array(s) without a row for each image: {some_of(unfitting)}")
    arrays = {name: array for name, array in arrays.items() if name not in unfitting}
    embedding = plain_name(selection.embedding_column or "")  # which stays whole, even if it is one-hot
    plain = {name: _one_for_each_row(array) for name, array in arrays.items() if plain_name(name) != embedding}

    def row(columns: list[str], number: int) -> Row:
        return {name: cells[number] if (cells := plain.get(name)) else arrays[name][number] for name in columns}

    def rows(columns: list[str]) -> Iterator[Row]:
        return map(partial(row, columns), range(count))

    def image_reader(column: str) -> ImageReader:
        images = _channels_last(path, arrays[column], notes)
        to_image = _converter(path, images)
        return lambda _, number: Item(f"image {number}", partial(to_image, images[number]))

    nested = [name for name in arrays if plain.get(name) is None]
    labelling = [] if any(map(is_label_name, arrays)) else filter(_LABEL_ARRAY.fullmatch, arrays)
    table = Table(count, list(arrays), rows, row, stacks, image_reader, nested, dict.fromkeys(labelling), notes)
    if selection.split and not is_one_split:
        column = find_split_column(table.plain_columns, table.values, selection)
        choose_split(set(map(str, table.values(column))) if column else (), selection)  # refuses one that is not there
    return select(replace(table, is_one_split=is_one_split), selection)


def _load(path: Path, selection: Selection) -> tuple[dict[str, np.ndarray], list[str], bool]:
    """The arrays, notes, and whether the arrays' names gave splits, of which these are one."""
    if zipfile.is_zipfile(path):
        zip_tree(path, None)  # for its limit on what a zip unpacks to
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"images": loaded}, [], False
        with loaded:
            splits = _keys_by_split(loaded.files)
            has_splits = are_splits(splits, selection)
            split, notes = choose_split(splits, selection) if has_splits else ("", [])
            arrays, keys = {}, splits[split] if has_splits else {key: key for key in loaded.files}
            for name, key in keys.items():
                try:
                    arrays[name] = np.asarray(loaded[key])
                except ValueError:
                    notes.append(f"left out the array {key}, which is damaged or holds pickled Python objects")
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        # NumPy's own advice is to allow pickles.
        reason = "it is no array, or it holds Python objects" if "pickle" in str(error) else first_line(error)
        raise UserError(
            f"Can't read {path}, and nothing is unpickled: {reason.rstrip('.')}.\n{_HOW_TO_SAVE}"
        ) from error
    return arrays, notes, has_splits


def _keys_by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """`x_train` and `y_train` are `x` and `y` of the split `train`."""
    splits: dict[str, dict[str, str]] = defaultdict(dict)
    for split in filter(None, map(split_name, keys)):
        splits[split.word][split.rest or "images"] = split.name
    return splits


def _flat_side(array: np.ndarray) -> int | None:
    """The side of the square that each row could be, as Quick, Draw! and many copies of MNIST store them."""
    side = math.isqrt(array.shape[1]) if array.ndim == 2 else 0
    return side if side >= _SMALLEST_FLAT_SIDE and side**2 == array.shape[1] else None


def _channels_last(path: Path, images: np.ndarray, notes: list[str]) -> np.ndarray:
    if side := _flat_side(images):
        if len(np.unique(images[:_ROWS_LOOKED_AT])) > 256:
            raise UserError(
                f"The rows of {side**2:,} numbers in {path} have more than 256 different values, so they may be "
                f"measurements.\nIf they are pictures, save them as images.reshape(-1, {side}, {side}). {NO_PICTURES}"
            )
        notes.append(f"each row of {side**2:,} numbers is read as {side} x {side} pixels")
        return images.reshape(-1, side, side)
    if images.ndim == 3 and images.shape[2] not in _CHANNELS:  # otherwise it is one image, with its channels
        return images
    if images.ndim == 4 and (images.shape[3] in _CHANNELS or images.shape[1] in _CHANNELS):
        images = images if images.shape[3] in _CHANNELS else images.transpose(0, 2, 3, 1)
        return images[..., 0] if images.shape[3] == 1 else images
    raise UserError(
        f"An array of shape {images.shape} in {path} is not a stack of images.\n{_HOW_TO_SAVE}\n"
        "C can be 1, 3 or 4. Of more bands, choose some, as in images[..., [3, 2, 1]]."
    )


def _converter(path: Path, images: np.ndarray) -> Callable[[np.ndarray], Image.Image]:
    """8-bit images are often kept in another type, as 0 to 1, -1 to 1 or 0 to 255. Any other array is deep."""
    if images.dtype == np.uint8 or not images.size:
        return Image.fromarray
    if images.dtype.kind not in "buif" or not np.isfinite(images[0]).any():
        raise UserError(f"The images in {path} are {images.dtype} values that are not numbers.\n{_HOW_TO_SAVE}")
    least, most, usual = float(images.min()), float(images.max()), None
    for black, white in _USUAL_RANGES:
        if black <= least and most <= white:
            levels = (images[:_LOOKED_AT].astype(np.float64) - black) * 255 / (white - black)
            usual = (black, white) if np.allclose(levels, levels.round(), atol=0.1) else None
            break
    return partial(image_of_values, usual_range=usual, is_deep_array=usual is None)


def _label_array(file: Path, count: int) -> np.ndarray:
    if file.suffix.lower() != ".npy":
        raise UserError(f"The labels of an array must be an array too, not {file}. Save them with np.save.")
    labels, *_ = _load(file, Selection())[0].values()
    if labels.shape[:1] != (count,):
        raise UserError(f"{file} has the shape {labels.shape}, for {count:,} images. It needs one label for each.")
    return labels


def _one_for_each_row(array: np.ndarray) -> list[Any] | None:
    """One name or number for each row, if that is what the array holds."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "surrogateescape")
    if array.size == len(array):
        return array.reshape(-1).tolist()
    is_one_hot = array.ndim == 2 and ((array == 1).sum(1) == 1).all() and np.count_nonzero(array) == len(array)
    return array.argmax(1).tolist() if is_one_hot else None
