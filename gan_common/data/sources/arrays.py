"""Images in NumPy arrays: `.npy` and `.npz` files, which are read without unpickling."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gan_common._internal.messages import UserError, first_line, some_of
from gan_common.data.sources.image_files import NO_PICTURES, image_of_values
from gan_common.data.sources.listing import NO_LABEL_FILE, Item, Listing, Selection
from gan_common.data.sources.splits_and_labels import (
    are_splits,
    choose_condition_column,
    choose_label_column,
    choose_split,
    choose_split_in_column,
    class_name,
    find_split_column,
    is_label_name,
    named_column,
    no_such_split,
    split_name,
)
from gan_common.data.sources.trees import zip_tree

ARRAY_SUFFIXES = (".npy", ".npz")

_CHANNELS = (1, 3, 4)
_SMALLEST_FLAT_SIDE = 8
_LOOKED_AT, _ROWS_LOOKED_AT = 8, 1000
_USUAL_RANGES = [(0, 1), (-1, 1), (0, 255)]
_LABEL_ARRAY = re.compile(r"arr_1|(train_)?(y|labels|targets)(_train)?", re.IGNORECASE)
_HOW_TO_SAVE = "Save uint8 images of N x H x W or N x H x W x C, as in np.savez(file, images=images, labels=labels)."


def list_pixels(
    images: np.ndarray,
    labels: Sequence[str | None] | None,
    to_image: Callable[[np.ndarray], Image.Image] = Image.fromarray,
    conditions: np.ndarray | None = None,
) -> Listing:
    def opened(number: int) -> Image.Image:
        return to_image(images[number])

    items = (
        Item(
            f"image {number}",
            partial(opened, number),
            labels[number] if labels else None,
            None if conditions is None else conditions[number].tolist(),
        )
        for number in range(len(images))
    )
    return Listing(len(images), items)


def list_arrays(path: Path, selection: Selection) -> Listing:
    if selection.partner_column:
        return _list_pairs(path, selection)
    arrays, notes = _load(path, selection)
    images, shape_notes = _channels_last(path, arrays.pop(_choose_images(path, arrays, selection.image_column)))
    to_image = _converter(path, images)
    if selection.label_file and selection.label_file != NO_LABEL_FILE:
        arrays = {"label": _label_array(Path(selection.label_file).expanduser(), len(images))}
    if unfitting := [name for name, array in arrays.items() if array.shape[:1] != images.shape[:1]]:
        notes.append(f"left out the array(s) without a row for each image: {some_of(unfitting)}")
    columns = {name: array for name, array in arrays.items() if name not in unfitting}

    condition = choose_condition_column(list(columns), selection)
    conditions = columns.pop(condition) if condition else None
    label_column, labels, label_notes = _choose_labels(columns, selection)
    listing = list_pixels(images, labels, to_image, conditions)
    return replace(listing, notes=notes + shape_notes, label_notes=label_notes, label_column=label_column)


def _list_pairs(path: Path, selection: Selection) -> Listing:
    columns = (selection.image_column, selection.partner_column)
    first, second = (list_arrays(path, replace(selection, image_column=each, partner_column=None)) for each in columns)
    if first.count != second.count:
        raise UserError(f"The arrays have {first.count:,} and {second.count:,} images. Pairs need as many of each.")
    rows = zip(first.items, second.items, strict=True)
    return replace(first, items=(replace(item, partner=other.open) for item, other in rows))


def _load(path: Path, selection: Selection) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays of one split, which their names or a column of their own may give."""
    if zipfile.is_zipfile(path):
        zip_tree(path, None)  # for its limit on what a zip unpacks to
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _rows_of_split({"images": loaded}, selection)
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
    if has_splits:
        return arrays, notes
    arrays, choice = _rows_of_split(arrays, selection)
    return arrays, notes + choice


def _keys_by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """`x_train` and `y_train` are `x` and `y` of the split `train`."""
    splits: dict[str, dict[str, str]] = defaultdict(dict)
    for each in filter(None, map(split_name, keys)):
        splits[each.word][each.rest or "images"] = each.name
    return splits


def _rows_of_split(arrays: dict[str, np.ndarray], selection: Selection) -> tuple[dict[str, np.ndarray], list[str]]:
    texts = {name: array for name, array in arrays.items() if array.ndim == 1 and array.dtype.kind == "U"}
    column = find_split_column(list(texts), lambda name: texts[name].tolist(), selection)
    cells = texts[column] if column else np.array([], str)
    split, notes = choose_split_in_column(cells, selection)
    if split is None:
        if selection.split:
            raise no_such_split(set(cells), selection)
        return arrays, notes
    others = {name: array for name, array in arrays.items() if name != column}
    return {
        name: each[cells == split] if each.shape[:1] == cells.shape else each for name, each in others.items()
    }, notes


def _choose_images(path: Path, arrays: dict[str, np.ndarray], wanted: str | None) -> str:
    if wanted:
        return named_column(list(arrays), wanted, "--image-column")
    names = [name for name, array in arrays.items() if array.ndim > 2]
    names = names or [name for name, array in arrays.items() if _flat_side(array)]
    if len(names) > 1:
        raise UserError(f"{path} has several arrays of images. Choose one with --image-column: {', '.join(names)}.")
    if not names:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "nothing"
        raise UserError(f"{path} has no array of images. Without unpickling, it gives {shapes}.\n{_HOW_TO_SAVE}")
    return names[0]


def _flat_side(array: np.ndarray) -> int | None:
    """The side of the square that each row could be, as Quick, Draw! and many copies of MNIST store them."""
    side = math.isqrt(array.shape[1]) if array.ndim == 2 else 0
    return side if side >= _SMALLEST_FLAT_SIDE and side**2 == array.shape[1] else None


def _channels_last(path: Path, images: np.ndarray) -> tuple[np.ndarray, list[str]]:
    if side := _flat_side(images):
        if len(np.unique(images[:_ROWS_LOOKED_AT])) > 256:
            raise UserError(
                f"The rows of {side**2:,} numbers in {path} have more than 256 different values, so they may be "
                f"measurements.\nIf they are pictures, save them as images.reshape(-1, {side}, {side}). {NO_PICTURES}"
            )
        return images.reshape(-1, side, side), [f"each row of {side**2:,} numbers is read as {side} x {side} pixels"]
    if images.ndim == 3 and images.shape[2] not in _CHANNELS:  # otherwise it is one image, with its channels
        return images, []
    if images.ndim == 4 and (images.shape[3] in _CHANNELS or images.shape[1] in _CHANNELS):
        images = images if images.shape[3] in _CHANNELS else images.transpose(0, 2, 3, 1)
        return images[..., 0] if images.shape[3] == 1 else images, []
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


def _choose_labels(
    arrays: dict[str, np.ndarray], selection: Selection
) -> tuple[str | None, list[str | None] | None, list[str]]:
    """The array's name as it is saved, its labels, and notes."""
    saved_names = list(arrays)
    if not selection.label_column and not any(map(is_label_name, arrays)):
        arrays = {"label" if _LABEL_ARRAY.fullmatch(name) else name: each for name, each in arrays.items()}
    cells = {name: _one_for_each_row(array) for name, array in arrays.items()}
    columns = [name for name in cells if cells[name] is not None]
    nested = [name for name in cells if cells[name] is None]
    column, notes = choose_label_column(columns, [], selection, nested)
    if not column:
        return None, None, notes
    name = column if column in saved_names else next(filter(_LABEL_ARRAY.fullmatch, saved_names))
    return name, [class_name(cell) for cell in cells[column] or []], notes


def _one_for_each_row(array: np.ndarray) -> list[Any] | None:
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "surrogateescape")
    if array.size == len(array):
        return array.reshape(-1).tolist()
    is_one_hot = array.ndim == 2 and ((array == 1).sum(1) == 1).all() and np.count_nonzero(array) == len(array)
    return array.argmax(1).tolist() if is_one_hot else None
