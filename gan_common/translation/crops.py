"""Data for networks that turn images into images: random crops to train on, and other images to be scored on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gan_common._internal.messages import UserError, say, some_of
from gan_common._internal.run_state import current_run
from gan_common.data.held_out import NEARLY_ALL, THUMBNAIL_SIDE, Contents, contents_of
from gan_common.data.image_set import ImageSet
from gan_common.data.load import CHANNEL_NAMES, DataSettings, decode_source, open_source
from gan_common.data.pixels import Converter, Range, as_picture, to_pixels
from gan_common.data.serving import image_stream, random_crops, to_unit_range
from gan_common.data.sources.listing import Item, Source, matching_name, valid_text
from gan_common.data.sources.splits import split_name
from gan_common.storage.migrations import split_by_position
from gan_common.training.streams import Draw
from gan_common.translation.pairs import (
    MOST_COLOURS,
    CropSettings,
    Kind,
    PairSettings,
    colours_in,
    describe_pairs,
    paired_source,
)

_MARGIN = 1 / 8  # Isola et al. 2017 crop 256 px out of 286
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 500
_LOOKED_AT, _LOOKED_AT_FOR_COLOURS = 32, 5000


@dataclass(frozen=True, eq=False)
class Crops:
    """Images or pairs to train on, and others that are held out. `load_crops` and `load_pairs` make one."""

    training: ImageSet
    """The images that are cropped, for `Run.track`. A pair is side by side."""
    rows: np.ndarray
    """The indices of those that train."""
    held_out: tuple[Tensor, ...]
    """Up to 500 other images as uint8, N x C x H x W: one tensor, or one of inputs and one of outputs. N may be 0."""
    is_stored: bool = False
    """Whether `training` has each image at its stored size. Otherwise all are an eighth larger than the crops."""
    alignment: int = 1
    """Crops start at multiples of this, so that the pixels of a small input always lie in the same places."""

    @property
    def examples(self) -> tuple[Tensor, ...]:
        """`held_out`, or if nothing is held out, the centres of a few training images. They are for pictures only."""
        if len(self.held_out[0]):
            return self.held_out
        centres = [self._crop(row, (0.5, 0.5)) for row in self.rows[:_LOOKED_AT]]
        return tuple(torch.tensor(np.stack(side)) for side in zip(*centres, strict=True))

    def stream(self, *, flip: bool = True) -> Callable[[Draw], Tensor | tuple[Tensor, ...]]:
        """A stream of random crops in [-1, 1]. Pairs come as (inputs, outputs), both cropped and flipped alike.

        Args:
            flip: Whether to mirror a random half of them.
        """
        parts, size = len(self.held_out), self.held_out[0].shape[-1]
        whole = image_stream(self.training, rows=self.rows)

        def stream(draw: Draw) -> Tensor | tuple[Tensor, ...]:
            if self.is_stored:
                crops = self._cut_on_the_host(draw, flip)
            else:
                crops = random_crops(whole(draw).chunk(parts, 3), (size, size), draw, flip=flip)
            return tuple(crops) if len(crops) > 1 else crops[0]

        return stream

    def _cut_on_the_host(self, draw: Draw, flip: bool) -> list[Tensor]:
        """Only the crops are read from the disk and sent to the device."""
        rows = self.rows[draw.share(draw.indices(len(self.rows), draw.batch_size))]
        places = draw.share(draw.rng("crop").random((draw.batch_size, 2)))
        crops = np.stack([self._crop(row, place) for row, place in zip(rows, places, strict=True)], axis=1)
        is_flipped = flip & (draw.share(draw.rng("flip").random((draw.batch_size, 1, 1, 1))) < 0.5)
        return [to_unit_range(draw.to_device(part)) for part in np.where(is_flipped, crops[..., ::-1], crops)]

    def _crop(self, row: int, place: Sequence[float]) -> list[np.ndarray]:
        parts = np.split(self.training.images[int(row)], len(self.held_out), axis=2)
        return [_crop(part, self.held_out[0].shape[-1], place, self.alignment) for part in parts]


def load_crops(
    source: str,
    size: int,
    settings: DataSettings,
    *,
    test_source: str | None = None,
    only_class: str | None = None,
    test_class: str | None = None,
) -> Crops:
    """Load images to train on, and others to score on: the test source, the test split, or else a fifth of them.

    A picture that is scored never trains, under any name. Call it after making the `Run`.

    Args:
        source: Any source that `load_images` takes.
        size: The side of the crops.
        settings: Which split, columns and channels to read. `CropSettings` also choose the resolution.
        test_source: A source of held-out images. It is needed for a test split if `settings` name a split.
        only_class: The one class to use. In a folder with trainA and trainB, the classes are A and B.
        test_class: The class to use of `test_source`. By default `only_class`, if `test_source` has classes.
    """
    is_stored = isinstance(settings, CropSettings) and settings.resolution == "stored"
    return _split(source, test_source, _Cut(size, is_stored), settings, only_class, test_class)


def load_pairs(source: str, size: int, settings: PairSettings, *, test_source: str | None = None) -> Crops:
    """Load pairs as `load_crops` loads images. Any that lack a partner or differ in shape are named and left out.

    Args:
        source: Any source that `load_images` takes.
        size: The side of the crops.
        settings: Where the inputs and the outputs are in it.
        test_source: A source of held-out pairs, in the same form.
    """
    facts = describe_pairs(source, settings)
    usual = "stored" if facts.is_super_resolution else "resized"
    is_stored = (settings.resolution or usual) == "stored"
    enlargement = facts.enlargement if is_stored or facts.is_super_resolution else 1
    alignment = int(enlargement) if is_stored and enlargement % 1 == 0 else 1
    crops = _split(source, test_source, _Cut(size, is_stored, facts.kinds, alignment, facts.has_one_range), settings)
    if enlargement != 1:
        say(f"  the outputs are {enlargement:g} times as large as the inputs, and translate.py's results will be too")
    elif facts.enlargement >= 2:
        say("  the outputs are larger than the inputs but look different, so both get one size (--resolution)")
    for side, kind in zip(("inputs", "outputs"), facts.kinds, strict=True):
        if kind != "picture":
            say(f"  the {side} are read as label maps of {kind}, and are never interpolated (--label-maps)")
    colours = None if facts.kinds[1] == "picture" else _output_colours(crops.training)
    for_exports = {"enlargement": enlargement, "kinds": facts.kinds, "side_by_side": facts.side_by_side}
    return replace(crops, training=replace(crops.training, export_facts=for_exports | {"output_colours": colours}))


class _Cut(NamedTuple):
    """The crops that are wanted."""

    size: int
    is_stored: bool
    kinds: tuple[Kind, Kind] | None = None  # of pairs
    alignment: int = 1
    has_one_range: bool = False

    @property
    def parts(self) -> int:
        return 2 if self.kinds else 1


class _Loaded(NamedTuple):
    data: ImageSet
    remarks: list[str]
    contents: Callable[[], Contents]
    value_ranges: Sequence[Range | None]
    rows: np.ndarray  # of the class that is wanted


def _split(
    source: str,
    test_source: str | None,
    cut: _Cut,
    settings: Any,
    only_class: str | None = None,
    test_class: str | None = None,
) -> Crops:
    side = None if cut.is_stored else cut.size + round(_MARGIN * cut.size)
    training = _of_class(_load(source, side, cut, settings), only_class)
    data, settings = training.data, replace(settings, channels=training.data.channels)
    if cut.kinds and all(np.array_equal(input, output) for input, output in _some_pairs(data, _LOOKED_AT)):
        raise UserError(
            f"The inputs in {source} equal their outputs, so there is nothing to learn. Check --input-column and "
            "--output-column. --make-input grey needs pictures in colour."
        )
    load = partial(_load, side=cut.size, cut=cut, like=training.value_ranges)
    if test_source:
        test = load(test_source, settings=replace(settings, split=None), is_test=True)
        test = _of_class(test, test_class or (only_class if test.data.classes else None))
    else:
        test = load(source, settings=settings, is_test=True)
        if not len(_rows_of(test.data, only_class)):  # the test split lacks this class
            test = load(source, settings=settings)
        test = _of_class(test, only_class)

    remarks = [
        *training.remarks,
        *(f"for scores, {remark}" for remark in test.remarks if remark not in training.remarks),
    ]
    if current_run().holds_out_by_position:
        is_one_set = test.data.source == data.source and test.data.names == data.names
        count = min(round(_HELD_OUT_SHARE * len(test.rows)) if is_one_set else len(test.rows), _MOST_HELD_OUT)
        others, test_rows = split_by_position(test.rows, count)
        rows = others if is_one_set else training.rows
    else:
        rows, test_rows, notes = _split_by_content(training, test)
        remarks += notes
        data = replace(data, training_rows=rows, paths=data.paths + test.data.paths)  # a run stays out of both
    if cut.is_stored:
        remarks.append("crops are cut from the whole of each picture, at its stored resolution")
    kind = f"{CHANNEL_NAMES[data.channels]} {'pair' if cut.kinds else 'image'}(s)"
    title = source if only_class is None else f"{source}, class {only_class}"
    summary = f"{title}: {len(rows):,} {kind} to train on, and {len(test_rows):,} others to score on"
    say(valid_text("\n  ".join([summary, *remarks])))
    held_out = torch.tensor(test.data.images[test_rows]).chunk(cut.parts, 3)
    return Crops(data, rows, held_out, cut.is_stored, cut.alignment)


def _split_by_content(training: _Loaded, test: _Loaded) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The rows that train, those of `test` that are scored, and notes. No picture both trains and is scored."""
    ours, theirs = training.contents()[training.rows], test.contents()[test.rows]
    is_held_out = np.ones(len(test.rows), bool)
    if _same_place(training.data, test.data):  # what is outside its split folders has been read both times
        files = set(_files(training, ours))
        is_held_out = np.array([file not in files for file in _files(test, theirs)])
    if is_held_out.any() and ours.are_in(theirs[is_held_out]).mean() > NEARLY_ALL:
        is_held_out = ~theirs.are_in(ours)  # the test source holds the training images, and only its others can serve
        is_held_out &= is_held_out.mean() >= 1 - NEARLY_ALL
    is_a_fifth, remarks = not is_held_out.any(), []
    if is_a_fifth:
        is_held_out[theirs.to_hold_out(_HELD_OUT_SHARE, _MOST_HELD_OUT)] = True
        remarks.append("there are no separate test images, so some of these are held out")

    is_test = ours.are_in(theirs[is_held_out])
    if is_test.all() or not is_held_out.any():
        return training.rows, test.rows[:0], ["nothing is held out, as there are too few different pictures"]
    copies = is_test.sum() - (is_held_out.sum() if is_a_fifth else 0)
    if copies > 0:
        remarks.append(f"left out {copies:,} that show the same pictures as held-out ones")
    return training.rows[~is_test], test.rows[is_held_out][theirs[is_held_out].first(_MOST_HELD_OUT)], remarks


def _same_place(first: ImageSet, second: ImageSet) -> bool:
    return (first.paths or first.source) == (second.paths or second.source)


def _files(loaded: _Loaded, contents: Contents) -> list[tuple[str, int]]:
    """A name alone does not tell a file, because each split of a table has a row 0."""
    return [(loaded.data.names[row], int(key)) for row, key in zip(loaded.rows, contents.keys[:, -1], strict=True)]


def _load(
    name: str,
    side: int | None,
    cut: _Cut,
    settings: Any,
    *,
    is_test: bool = False,
    like: Sequence[Range | None] = (None, None),
) -> _Loaded:
    """With a `side`, the central square of each image. It is resized, or at the stored resolution cut out."""
    found = small = open_source(name, settings, prefer_test=is_test)
    if cut.kinds:
        size = (side, side) if side and not cut.is_stored else None
        small = paired_source(found, replace(settings, channels=3), (THUMBNAIL_SIDE,) * 2, is_strict=False)
        found = paired_source(found, settings, size, cut.kinds, has_one_range=cut.has_one_range)
    if side and cut.is_stored:
        found = replace(found, join=partial(_centre, found, cut), variant=(*found.variant, "centre", cut.alignment))
    data, entry = decode_source(found, (side, cut.parts * side) if side else None, settings, like)
    contents = partial(contents_of, data, small, cut.parts)
    return _Loaded(data, entry.remarks(), contents, entry.value_ranges, np.arange(len(data)))


def _centre(source: Source, cut: _Cut, item: Item, *converters: Converter) -> Image.Image:
    with source.join(item, *converters) if source.join else item.open() as image:
        pixels = to_pixels(image if source.join else converters[0](image), None, None)
    crops = [_crop(part, cut.size, (0.5, 0.5), cut.alignment) for part in np.split(pixels, cut.parts, axis=2)]
    return as_picture(np.concatenate(crops, axis=2))


def _crop(pixels: np.ndarray, size: int, place: Sequence[float], alignment: int) -> np.ndarray:
    """`place` runs from 0 to 1, down and across. A picture that is too small is continued by its mirror image."""
    if min(pixels.shape[1:]) < size:
        pixels = np.pad(pixels, [(0, 0), *((0, max(size - side, 0)) for side in pixels.shape[1:])], mode="symmetric")
    choices = [(side - size) // alignment + 1 for side in pixels.shape[1:]]
    top, left = (alignment * int(share * count) for share, count in zip(place, choices, strict=True))
    return pixels[:, top : top + size, left : left + size]


def _some_pairs(data: ImageSet, most: int) -> Iterator[list[np.ndarray]]:
    for row in range(0, len(data), math.ceil(len(data) / most)):
        yield np.split(data.images[row], 2, axis=2)


def _output_colours(data: ImageSet) -> list[tuple[int, ...]] | None:
    """The colours of the output label maps, to which translate.py rounds. Maps saved as JPEG have too many."""
    colours: set[tuple[int, ...]] = set()
    for _, output in _some_pairs(data, _LOOKED_AT_FOR_COLOURS):
        found = colours_in(as_picture(output))
        colours |= found.keys()
        if not found or len(colours) > MOST_COLOURS:
            return None
    return sorted(colours)


def _rows_of(data: ImageSet, only_class: str | None) -> np.ndarray:
    if only_class is None:
        return np.arange(len(data))
    classes, wanted = [matching_name(name) for name in data.classes or ()], matching_name(only_class)
    if data.labels is not None and wanted in classes:
        return np.flatnonzero(data.labels == classes.index(wanted))
    # Folders may have given no such class: a testA with no testB, or a trainA and trainB with no test folders.
    return np.flatnonzero([wanted in _folder_names(name) for name in data.names])


def _folder_names(path: str) -> set[str]:
    """trainA counts as A too."""
    folders = matching_name(path).split("/")[:-1]
    return {*folders, *(split.rest for split in map(split_name, folders) if split)}


def _of_class(loaded: _Loaded, only_class: str | None) -> _Loaded:
    rows = _rows_of(loaded.data, only_class)
    if not len(rows):
        advice = (
            f"Its classes are: {some_of(loaded.data.classes, 20)}."
            if loaded.data.classes
            else "It was read with no classes. Leave out any --split, or give each kind of image a source of its own."
        )
        raise UserError(f"{loaded.data.source} has no images of a class {only_class!r}. {advice}")
    return loaded._replace(rows=rows)
