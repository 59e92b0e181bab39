"""Data for networks that turn images into images: random crops to train on, and other images to be scored on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gan_common.data.image_set import ImageSet
from gan_common.data.load import DataSettings, decode_source, selection_for
from gan_common.data.pairs import PairSettings, paired_source
from gan_common.data.serving import image_stream
from gan_common.data.sources.finding import find_source
from gan_common.data.sources.names import matching_name, valid_text
from gan_common.messages import UserError, say, some_of
from gan_common.training.streams import Draw, keyed_rng

_MARGIN = 1 / 8  # Isola et al. 2017 crop 256 px out of 286
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 500
_LOOKED_AT = 32


@dataclass(frozen=True, eq=False)
class Crops:
    """Images or pairs to train on, and others that are held out. `load_crops` and `load_pairs` make one."""

    training: ImageSet
    """The images that are cropped, for `Run.track`. They are an eighth larger, and a pair is side by side."""
    rows: np.ndarray
    """The indices of those that train."""
    held_out: tuple[Tensor, ...]
    """Up to 500 other images as uint8, N x C x H x W: one tensor, or one of inputs and one of outputs."""

    def stream(self, *, flip: bool = True) -> Callable[[Draw], Tensor | tuple[Tensor, ...]]:
        """A stream of random crops in [-1, 1]. Pairs come as (inputs, outputs), both cropped and flipped alike.

        Args:
            flip: Whether to mirror a random half of them.
        """
        whole = image_stream(self.training, rows=self.rows)
        parts, size = len(self.held_out), self.held_out[0].shape[-1]
        room = self.training.images.shape[2] - size

        def stream(draw: Draw) -> Tensor | tuple[Tensor, ...]:
            top, left = draw.share(draw.rng("crop").integers(room + 1, size=(draw.batch_size, 2))).T
            is_flipped = flip & (draw.share(draw.rng("flip").random((draw.batch_size, 1))) < 0.5)
            along = np.arange(size)
            rows = draw.to_device(top[:, None] + along)[:, None, :, None]
            columns = draw.to_device(left[:, None] + np.where(is_flipped, along[::-1], along))[:, None, None, :]
            strips = whole(draw).take_along_dim(rows, 2)
            crops = tuple(each.take_along_dim(columns, 3) for each in strips.chunk(parts, 3))
            return crops if parts > 1 else crops[0]

        return stream


def load_crops(
    source: str, size: int, settings: DataSettings, *, test_source: str | None = None, only_class: str | None = None
) -> Crops:
    """Load images to train on, and others to score on: the test source, the test split, or else a fifth of them.

    Args:
        source: Any source that `load_images` takes.
        size: The side of the crops.
        settings: Which split, columns and channels to read.
        test_source: A source of held-out images. It is needed for a test split if `settings` name a split.
        only_class: The one class to use. In a folder with trainA and trainB, the classes are A and B.
    """
    return _split(source, test_source, size, settings, only_class, are_pairs=False)


def load_pairs(source: str, size: int, settings: PairSettings, *, test_source: str | None = None) -> Crops:
    """The same for pairs of an input and an output. Any that lack a partner or differ in shape are named and left out.

    Args:
        source: Any source that `load_images` takes.
        size: The side of the crops.
        settings: Where the inputs and the outputs are in it.
        test_source: A source of held-out pairs, in the same form.
    """
    return _split(source, test_source, size, settings, None, are_pairs=True)


def _split(
    source: str, test_source: str | None, size: int, settings: Any, only_class: str | None, *, are_pairs: bool
) -> Crops:
    load = _load_pairs if are_pairs else _load_images
    training, remarks = load(source, size + round(_MARGIN * size), settings, is_test=False)
    for_testing = replace(settings, channels=training.channels, split=None if test_source else settings.split)
    test, test_remarks = load(test_source or source, size, for_testing, is_test=True)
    rows, test_rows = _rows_of(training, only_class), keyed_rng("held out").permutation(_rows_of(test, only_class))
    if test_source in (None, source) and test.names == training.names:  # it has no test split
        test_rows = test_rows[: min(round(_HELD_OUT_SHARE * len(rows)), _MOST_HELD_OUT)]
        rows = np.setdiff1d(rows, test_rows)
    test_rows = np.sort(test_rows[:_MOST_HELD_OUT])
    if not len(test_rows):
        raise UserError(f"{source} has too few images to hold any out. Add some, or pass a source of test images.")
    if are_pairs and _have_equal_halves(training.images[:: math.ceil(len(training) / _LOOKED_AT)]):
        raise UserError(
            f"The inputs in {source} equal their outputs, so there is nothing to learn. Check --input-column and "
            "--output-column. --make-input grey needs pictures in colour."
        )
    kind = f"{'grey' if training.channels == 1 else 'colour'} {'pair' if are_pairs else 'image'}(s)"
    title = source if only_class is None else f"{source}, class {only_class}"
    summary = f"{title}: {len(rows):,} {kind} to train on, and {len(test_rows):,} others to score on"
    for_scores = [f"for scores, {each}" for each in test_remarks if each not in remarks]
    say(valid_text("\n  ".join([summary, *remarks, *for_scores])))
    return Crops(training, rows, torch.tensor(test.images[test_rows]).chunk(2 if are_pairs else 1, 3))


def _load_images(name: str, side: int, settings: DataSettings, *, is_test: bool) -> tuple[ImageSet, list[str]]:
    selection = selection_for(settings, prefer_test=is_test)
    data, entry = decode_source(name, find_source(name, selection), selection, (side, side), settings)
    return data, entry.remarks()


def _load_pairs(name: str, side: int, settings: PairSettings, *, is_test: bool) -> tuple[ImageSet, list[str]]:
    selection = selection_for(settings, prefer_test=is_test)
    found = paired_source(name, selection, settings, (side, side))
    data, entry = decode_source(name, found, selection, (side, 2 * side), settings)
    return data, entry.remarks()


def _have_equal_halves(pairs: np.ndarray) -> bool:
    inputs, outputs = np.split(pairs, 2, axis=3)
    return np.array_equal(inputs, outputs)


def _rows_of(data: ImageSet, only_class: str | None) -> np.ndarray:
    if only_class is None:
        return np.arange(len(data))
    classes, wanted = [matching_name(each) for each in data.classes or ()], matching_name(only_class)
    if data.labels is None or wanted not in classes or not (data.labels == classes.index(wanted)).any():
        advice = (
            f"Its classes are: {some_of(data.classes, 20)}."
            if data.classes
            else "It was read with no classes. Leave out any --split, or give each kind of image a source of its own."
        )
        raise UserError(f"{data.source} has no images of a class {only_class!r}. {advice}")
    return np.flatnonzero(data.labels == classes.index(wanted))
