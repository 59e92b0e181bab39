"""Pairs of an input and an output. Each is decoded as one picture, with the two side by side, so none comes apart."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal, TypeVar

import numpy as np
from PIL import Image, ImageOps

from gan_common._internal.messages import UserError
from gan_common.data.load import DataSettings, checked_range, open_source
from gan_common.data.pixels import Converter, Size, as_picture, to_pixels
from gan_common.data.sources.listing import Item, Listing, Source
from gan_common.settings.fields import added
from gan_common.translation.partners import find_pairs

Kind = Literal["picture", "class colours", "class numbers"]
T = TypeVar("T")

ENLARGEMENT = 4  # that --make-input small teaches
SAME_SHAPE = 0.03  # the share by which two pictures' proportions may differ through rounding
MOST_COLOURS = 256  # in a label map

# Class numbers are all almost black. With their bits reversed, 0, 1, 2 and 3 become 0, 128, 64 and 192, and back.
_REVERSED_BITS = [int(f"{number:08b}"[::-1], 2) for number in range(256)]
_LOOKED_AT = 32
_MOST_CLASSES = 64  # in label maps that are recognised without --label-maps
_SAME_SCALE = 0.1
_MOST_LEVELS_APART = 20  # between the thumbnails of a picture and of its smaller version
_LEAST_CORRELATION = 0.9  # between them, where their values are in different units


@dataclass(kw_only=True)
class CropSettings(DataSettings):
    """What the training crops are cut from."""

    resolution: Literal["resized", "stored"] | None = added(None)
    """resized crops each picture's central square, at about --image-size. stored crops anywhere in the whole picture,
    at its own resolution. The default is stored for super-resolution, and resized otherwise."""


@dataclass(kw_only=True)
class PairSettings(CropSettings):
    """Where a source has its inputs and outputs."""

    input_column: str | None = None
    """The inputs: a column, a folder, a word in the files' names, or left or right for half of each picture."""
    output_column: str | None = None
    """The outputs, in the same way."""
    make_input: Literal["grey", "small"] | None = None
    """Make each input from its output: grey to learn colourising, or 4 times smaller to learn super-resolution."""
    label_maps: Literal["input", "output", "both", "none"] | None = added(None)
    """Which pictures are maps of classes, and so are never interpolated. By default, those with few, flat colours."""


@dataclass(frozen=True)
class PairFacts:
    """What `describe_pairs` returns."""

    enlargement: float = 1
    """How many times wider and higher the outputs are than their inputs. It is 1 if the pairs do not agree."""
    is_super_resolution: bool = False
    """Whether the outputs show the same as their inputs, at twice the size or more."""
    kinds: tuple[Kind, Kind] = ("picture", "picture")
    """What the inputs and the outputs are: "picture", or for label maps "class colours" or "class numbers"."""
    side_by_side: tuple[float, float] | None = None
    """The least and the greatest ratio of width to height, of pictures that hold both halves of a pair."""
    has_one_range: bool = False
    """Whether both sides have more than 8 bits and about the same values, and so are read in one range."""


def describe_pairs(source: str, settings: PairSettings) -> PairFacts:
    """Look at up to 32 pairs of a source. It prints nothing, and any process may call it alone.

    Args:
        source: Any source that `load_images` takes.
        settings: Where the inputs and the outputs are in it.
    """
    if settings.make_input == "small":
        return PairFacts(ENLARGEMENT, is_super_resolution=True)
    if settings.make_input:
        return PairFacts()
    listing = paired_source(open_source(source, settings), settings, None).read_images()
    step = math.ceil(listing.count / _LOOKED_AT) if isinstance(listing.items, list) else 1  # a table is read in order
    items = list(islice(listing.items, 0, step * _LOOKED_AT, step))
    kinds = _kind_of("input", items, settings), _kind_of("output", items, settings)
    if _are_halves(settings):
        proportions = list(_of_readable(items, _proportions)) or [2]
        return PairFacts(kinds=kinds, side_by_side=(min(proportions), max(proportions)))
    enlargement = _common_scale(list(_of_readable(items, _scale)) or [1])
    compared = list(islice(_of_readable(items, partial(_compare_thumbnails, settings)), 3))
    look_alike, has_one_range = all(outcome[0] for outcome in compared), all(outcome[1] for outcome in compared)
    is_enlarged = enlargement >= 2 and kinds == ("picture", "picture")
    return PairFacts(enlargement, is_enlarged and look_alike, kinds, has_one_range=has_one_range)


def paired_source(
    found: Source,
    settings: PairSettings,
    size: Size | None,
    kinds: tuple[Kind, Kind] = ("picture", "picture"),
    *,
    is_strict: bool = True,
    has_one_range: bool = False,
) -> Source:
    """A source of pictures that hold an input of `size` on the left, and its output on the right.

    With no size, both have the output's own. If it is strict, a pair whose proportions differ can't be read.
    """
    columns = [column for column in (settings.input_column, settings.output_column) if column]
    if len(set(columns)) != (0 if settings.make_input else 2):
        raise UserError(
            "Say where the pairs are, in one of these ways:\n"
            "  --input-column A --output-column B           two columns, or two folders with matching names\n"
            "  --input-column left --output-column right    the halves of each picture, in either order\n"
            "  --make-input grey, or --make-input small     to make the inputs from ordinary pictures"
        )
    if settings.make_input and settings.label_maps not in (None, "none"):
        raise UserError("--make-input is for ordinary pictures. Leave it out, or leave out --label-maps.")
    is_one_picture = settings.make_input or _are_halves(settings)
    read = found.read if is_one_picture else partial(find_pairs, found, columns)

    def join(item: Item, for_inputs: Converter, for_outputs: Converter) -> Image.Image:
        return _side_by_side(
            item, for_inputs, for_inputs if has_one_range else for_outputs, settings, size, kinds, is_strict
        )

    variant = (*columns, settings.make_input, *kinds, is_strict, has_one_range)
    return replace(found, read=partial(_unlabelled, read), join=join, variant=variant)


def read_as(kind: Kind, stored: Image.Image, converter: Converter, least_side: int | None = None) -> Image.Image:
    """An input or an output, as the network sees it. A label map's palette is read as its colours."""
    if kind == "picture":
        return converter(stored, least_side)
    if stored.mode in ("1", "P", "PA"):
        stored = stored.convert("L" if stored.mode == "1" else "RGBA")
    label_map = Converter(label_map=True)(stored)
    return with_reversed_bits(label_map) if kind == "class numbers" else label_map


def with_reversed_bits(image: Image.Image) -> Image.Image:
    return image.point(_REVERSED_BITS * len(image.getbands()))


def colours_in(image: Image.Image) -> dict[tuple[int, ...], int]:
    """The number of pixels of each colour. It is empty if there are more than `MOST_COLOURS`."""
    found = image.getcolors(MOST_COLOURS) or []
    return {colour if isinstance(colour, tuple) else (int(colour),): count for count, colour in found}


def half_of(image: Image.Image, side: str | None) -> Image.Image:
    middle = image.width // 2
    left = 0 if side == "left" else image.width - middle
    return image.crop((left, 0, left + middle, image.height))


def as_grey(pixels: np.ndarray) -> np.ndarray:
    """The picture in grey, with as many channels as before. A fourth one stays as it is."""
    grey = pixels.copy()
    grey[:3] = as_picture(pixels[:3]).convert("L")
    return grey


def resize_pixels(
    pixels: np.ndarray, size: Size, kind: Kind = "picture", box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    """C x H x W. `box` is the part to take, as in Pillow."""
    method = Image.Resampling.BICUBIC if kind == "picture" else Image.Resampling.NEAREST
    return np.stack([np.asarray(Image.fromarray(band).resize(size[::-1], method, box)) for band in pixels])


def _are_halves(settings: PairSettings) -> bool:
    return {settings.input_column, settings.output_column} == {"left", "right"}


def _unlabelled(read: Callable[[], Listing]) -> Listing:
    listing = read()
    items = (replace(item, label=None) for item in listing.items)
    return replace(listing, items=list(items) if isinstance(listing.items, list) else items, label_notes=[])


def _of_readable(items: Iterable[Item], look: Callable[[Item], T]) -> Iterator[T]:
    for item in items:
        with suppress(Exception):  # loading names the pairs that can't be read
            yield look(item)


def _kind_of(side: str, items: list[Item], settings: PairSettings) -> Kind:
    """Label maps have few colours, and these fill areas. A line drawing has few colours too, but no areas."""
    if settings.label_maps not in (None, side, "both"):
        return "picture"

    def read(item: Item) -> Image.Image | None:
        with suppress(UserError):  # its values are no class numbers
            if side == "input":
                return _sides(item, Converter(), Converter(), settings, ("class colours", "picture"))[0]
            return _sides(item, Converter(), Converter(), settings, ("picture", "class colours"))[1]
        return None

    colours, area, outline = set[tuple[int, ...]](), 0, 0
    for image in _of_readable(items, read):
        counts = colours_in(image) if image else {}
        colours |= counts.keys()
        if not image or not counts:
            return "class colours" if settings.label_maps else "picture"
        pixels = to_pixels(image, None, None)
        area += sum(counts.values()) - max(counts.values())  # all but the background
        outline += int((pixels[:, 1:, 1:] != pixels[:, :-1, :-1]).any(0).sum())
    if not settings.label_maps and (len(colours) > _MOST_CLASSES or 2 * outline >= area):
        return "picture"
    greys = sorted(colour[0] for colour in colours if len(set(colour)) == 1)
    return "class numbers" if len(greys) == len(colours) and (np.diff(greys) < 8).any() else "class colours"


def _proportions(item: Item) -> float:
    with item.open() as stored:
        width, height = ImageOps.exif_transpose(stored).size
    return width / height


def _scale(item: Item) -> float:
    with item.open() as first, (item.partner or item.open)() as second:
        return math.sqrt(math.prod(second.size) / math.prod(first.size))


def _common_scale(scales: list[float]) -> float:
    scale = statistics.median(scales)
    if any(abs(other / scale - 1) > _SAME_SCALE for other in scales):
        return 1
    return round(scale) if abs(round(scale) / scale - 1) < _SAME_SCALE else round(scale, 3)


def _compare_thumbnails(settings: PairSettings, item: Item) -> tuple[bool, bool]:
    """Whether the two sides look alike, and whether they have more than 8 bits and about the same values."""
    converters = [Converter(checked_range(settings.value_range)) for _ in range(2)]
    pictures = _sides(item, converters[0], converters[1], settings, ("picture", "picture"))
    thumbnails, levels = [], []
    for picture, converter in zip(pictures, converters, strict=True):
        low, high = converter.measured() or (0, 255)  # back to the stored values: one bright pixel moves a range
        levels.append((high - low) / 255)
        thumbnails.append(low + levels[-1] * to_pixels(picture, (32, 32), 3).reshape(3, 4, 8, 4, 8).mean((2, 4)))
    are_close = bool(np.abs(thumbnails[0] - thumbnails[1]).mean() <= _MOST_LEVELS_APART * min(levels))
    if not any(converter.measured() for converter in converters):
        return are_close, False
    first, second = (thumbnail - thumbnail.mean((1, 2), keepdims=True) for thumbnail in thumbnails)
    are_correlated = np.vdot(first, second) > _LEAST_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)
    return are_close or bool(are_correlated), are_close


def _distance(pair: tuple[np.ndarray, np.ndarray]) -> float:
    return np.abs(pair[0].astype(np.int16) - pair[1]).mean()


def _sides(
    item: Item,
    for_inputs: Converter,
    for_outputs: Converter,
    settings: PairSettings,
    kinds: tuple[Kind, Kind],
    least_side: int | None = None,
) -> tuple[Image.Image, Image.Image]:
    """The input and the output. With --make-input, both are the output."""
    with item.open() as stored:
        first = second = read_as(kinds[0], stored, for_inputs, None if _are_halves(settings) else least_side)
    if item.partner:
        with item.partner() as stored:
            second = read_as(kinds[1], stored, for_outputs, least_side)
    elif kinds[0] != kinds[1]:
        with item.open() as stored:
            second = read_as(kinds[1], stored, for_inputs)
    if _are_halves(settings):
        return half_of(first, settings.input_column), half_of(second, settings.output_column)
    return first, second


def _side_by_side(
    item: Item,
    for_inputs: Converter,
    for_outputs: Converter,
    settings: PairSettings,
    size: Size | None,
    kinds: tuple[Kind, Kind],
    is_strict: bool,
) -> Image.Image:
    first, second = _sides(item, for_inputs, for_outputs, settings, kinds, max(size) if size else None)
    proportions = first.width / first.height, second.width / second.height
    allowed = SAME_SHAPE if size else max(SAME_SHAPE, 1 / min(first.size))  # a small input may be a pixel short
    if is_strict and abs(proportions[0] / proportions[1] - 1) > allowed:
        raise ValueError("the input is {:.2f} times as wide as it is high, and the output {:.2f}".format(*proportions))
    input = to_pixels(first, size, settings.channels, label_map=kinds[0] != "picture")
    output = to_pixels(second, size, settings.channels, label_map=kinds[1] != "picture")
    if settings.make_input == "grey":
        input = as_grey(input)
    elif settings.make_input == "small":
        input, output = _shrunk_and_enlarged(output, size)
    elif input.shape[1:] != output.shape[1:]:
        input, output = min(_at_one_size(input, output, kinds[0]), key=_distance)
    return as_picture(np.concatenate(np.broadcast_arrays(input, output), axis=2))


def _shrunk_and_enlarged(output: np.ndarray, size: Size | None) -> tuple[np.ndarray, np.ndarray]:
    height, width = (max(side // ENLARGEMENT, 1) for side in output.shape[1:])
    large = ENLARGEMENT * height, ENLARGEMENT * width
    if not size:  # the last rows and columns are dropped, so that each small pixel stands for exactly 4 x 4
        output = output[:, : large[0], : large[1]]
    input = resize_pixels(resize_pixels(output, (height, width)), large)
    return to_pixels(as_picture(input), (output.shape[1], output.shape[2]), None), output


def _at_one_size(input: np.ndarray, output: np.ndarray, kind: Kind) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ways in which they may line up. Sizes such as 120 and 481 px have two.

    The input may have been made from the whole output. Or it may have been made at an exact factor, from the top left
    corner, as in most collections for super-resolution.
    """
    (_, small_height, small_width), (_, height, width) = input.shape, output.shape
    yield resize_pixels(input, (height, width), kind), output
    factor = round(width / small_width)
    large = factor * small_height, factor * small_width
    if 0 < max(abs(large[0] - height), abs(large[1] - width)) < factor:
        yield resize_pixels(input, large, kind)[:, :height, :width], output[:, : large[0], : large[1]]
