"""Matching masks to images by name, and reading the values in them. docs/segmentation.md has the rules.

A mask's value is a class number, `COLOUR` plus 0xRRGGBB, or `TRANSPARENT`. A grey is a number, however it is stored.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from gan_common._internal.digests import digest
from gan_common._internal.display import waiting
from gan_common._internal.memo import recall, remember
from gan_common._internal.messages import UserError, some_of
from gan_common.data.pixels import orientation_of, upright_size
from gan_common.data.sources.image_files import explain_failure
from gan_common.data.sources.listing import Item, matching_name

MOST_CLASSES = 255  # with one label for ignored pixels, they fit in a byte
COLOUR = 2**24
TRANSPARENT = 2 * COLOUR

_SURVEY_VERSION = 3
_FIRST_WORD = re.compile(r"^(image|img|mask|label|seg|gt|annotation)s?(?![a-z])[-_. ]?", re.IGNORECASE)
_SAME_SHAPE = 0.03  # the share by which the proportions of an image and its mask may differ, through rounding
_MOSTLY = 0.8
# How many values may lie only along edges: in a set, a class of borders; in one mask, also the tips of real classes.
_MOST_THIN_IN_A_SET, _MOST_THIN_IN_A_MASK = 1, 15
_UNSMOOTH = (
    "Resize masks with nearest neighbours and draw them without anti-aliasing, or threshold two classes. If those "
    "really are classes one pixel wide, double the masks' size with nearest neighbours."
)
_LARGEST_NUMBER = 65535  # that a PNG can hold

Use = tuple[int, int | None]  # a value as it is stored, and the value of its colour if it is an index into a palette


@dataclass(frozen=True)
class Survey:
    """What a set of images and their masks hold at their own sizes."""

    proportions: float  # the median of the images' widths over their heights
    pixels: dict[Use, int]
    turned: list[str]  # images whose EXIF orientation is not their mask's, where the proportions fit either way

    def values(self, by_colour: bool) -> Counter[int]:
        """The number of pixels that have each value."""
        counts: Counter[int] = Counter()
        for use, count in self.pixels.items():
            counts[value_of(use, by_colour)] += count
        return counts

    @property
    def palette(self) -> set[tuple[int, int]]:
        """The indices that are in use, each with its colour."""
        return {(index, colour) for index, colour in self.pixels if colour is not None}


def value_of(use: Use, by_colour: bool) -> int:
    stored, colour = use
    return colour if by_colour and colour is not None else stored


def is_colour(value: int) -> bool:
    return COLOUR <= value < TRANSPARENT


def colour_name(value: int) -> str:
    if value == TRANSPARENT:
        return "transparent"
    return f"#{value - COLOUR:06x}" if value >= COLOUR else "#" + 3 * f"{value:02x}"


def as_pixels(colour_names: Sequence[str]) -> np.ndarray:
    """A row for each colour: RGB, or RGBA if one of them is transparent."""
    rows = [bytes(4) if name == "transparent" else bytes.fromhex(f"{name[1:]}ff") for name in colour_names]
    return np.array([list(row) for row in rows], np.uint8)[..., : 4 if "transparent" in colour_names else 3]


def with_masks(images: list[Item], masks: list[Item], where: str) -> list[Item]:
    """Each image with its mask as its `partner`. The first way of comparing names that matches all of them is used."""
    names = [[matching_name(item.name) for item in side] for side in (images, masks)]
    if len(images) != len(masks) and re.fullmatch(r"(row|image) \d+", names[1][0]):  # rows go by their order
        raise UserError(f"{where} has {len(masks):,} rows for {len(images):,} images. It needs one mask for each.")
    problems = []
    for keys_of in (_paths, _stems, _distinct_parts):
        by_key = defaultdict(list)
        for key, mask in zip(keys_of(names[1]), masks, strict=True):
            by_key[key].append(mask)
        keys = keys_of(names[0])
        uses, unmatched = Counter(keys), []
        for image, key in zip(images, keys, strict=True):
            if len(by_key[key]) != 1:
                unmatched.append(f"{image.name} has {some_of([file.name for file in by_key[key]]) or 'none'}")
            elif uses[key] > 1:
                unmatched.append(f"{image.name} shares {by_key[key][0].name} with another image")
        if not unmatched:
            return [replace(image, partner=by_key[key][0].open) for image, key in zip(images, keys, strict=True)]
        problems.append(unmatched)
    raise UserError(
        f"Each image needs one mask of its own name in {where}, but {some_of(min(problems, key=len))}.\n"
        f"The masks have names such as {some_of(names[1])}. Add or rename masks, or take those images out."
    )


def _paths(names: list[str]) -> list[str]:
    return [str(PurePosixPath(name).with_suffix("")) for name in names]


def _stems(names: list[str]) -> list[str]:
    return [PurePosixPath(name).stem for name in names]


def _distinct_parts(names: list[str]) -> list[str]:
    """The names without a first word such as `mask_`, or shared last words such as `_gtFine_labelIds`."""
    words = [re.split(r"[-_. ]", _FIRST_WORD.sub("", stem)) for stem in _stems(names)]
    while all(len(parts) > 1 and parts[-1] == words[0][-1] and parts[-1][:1].isalpha() for parts in words):
        words = [parts[:-1] for parts in words]
    return ["_".join(parts) for parts in words]


def read_mask(open_mask: Callable[[], Image.Image]) -> tuple[np.ndarray, list[Use]]:
    """Upright and at its own size, with each pixel as an index into the list of the values that it has."""
    with open_mask() as stored:
        image = ImageOps.exif_transpose(stored)
        if stored.format in ("JPEG", "MPO"):
            image = _black_and_white(image)
    if image.mode == "1":  # a program that shrinks PNG files makes these of 0 and 255
        image = image.convert("L")
    if image.has_transparency_data and not image.mode.startswith(("P", "I")):
        image = image.convert("RGBA")
    bands = np.atleast_3d(image.info.get("values", image))
    values = _values_of_colours(bands) if bands.shape[2] >= 3 else bands[..., 0]
    found = np.unique(values)
    if len(found) > MOST_CLASSES + 1 or not np.array_equal(found, found.round()):
        raise ValueError("it has too many values, or fractions, so it is a picture. Are images and masks swapped?")
    if bands.max() > _LARGEST_NUMBER:
        raise ValueError(f"it has the value {bands.max()}. Number the classes from 0 to {_LARGEST_NUMBER} at most.")
    uses: list[Use] = [(int(value), None) for value in found]
    if image.mode in ("P", "PA"):
        image.apply_transparency()
        palette = np.reshape(image.getpalette("RGBA") or [], (-1, 4))
        colours = np.pad(_values_of_colours(palette), (0, 256 - len(palette)))
        uses = [(index, int(colours[index])) for index, _ in uses]
    return np.searchsorted(found, values).astype(np.uint8), uses


def _values_of_colours(bands: np.ndarray) -> np.ndarray:
    """The mask value of each RGB or RGBA pixel. Only a pixel with an alpha of 0 counts as transparent."""
    red, green, blue, *alpha = np.moveaxis(bands.astype(np.int32), -1, 0)
    values = np.where((red == green) & (red == blue), red, COLOUR + (red * 256 + green) * 256 + blue)
    return np.where(alpha[0] == 0, TRANSPARENT, values) if alpha else values


def _black_and_white(jpeg: Image.Image) -> Image.Image:
    """Compression changes values, so only two that are far apart can be told again."""
    grey = np.asarray(jpeg.convert("L"))
    if np.mean((grey > 24) & (grey < 231)) > 0.05:
        raise ValueError("it is a JPEG that is not black and white, so its values have changed. Save masks as PNG.")
    return Image.fromarray(grey > 127)


def survey(items: list[Item], identity: object) -> Survey:
    """Look at the images' sizes and read every mask. The result is cached for as long as `identity` stays the same."""
    key = digest("survey", _SURVEY_VERSION, identity, [item.name for item in items])
    if cached := recall([key]):
        proportions, rows, turned = json.loads(cached[key])
        return Survey(proportions, {(stored, colour): count for (stored, colour), count in rows}, turned)
    shapes, pixels, blended, turned = [], Counter[Use](), Counter[Use](), []
    pool = ThreadPoolExecutor()
    try:
        with waiting("Checking images and masks", len(items)) as count:
            for item, (shape, uses, blends, is_turned) in zip(items, pool.map(_look_at, items), strict=True):
                if shape:
                    shapes.append(shape)
                if is_turned:
                    turned.append(item.name)
                pixels.update(uses)
                blended.update(blends)
                count(1)
    finally:
        pool.shutdown(cancel_futures=True)
    if len(thin := [use for use in pixels if blended[use] > _MOSTLY * pixels[use]]) > _MOST_THIN_IN_A_SET:
        names = [colour_name(value) if value >= COLOUR else str(value) for value, _ in sorted(thin, key=itemgetter(0))]
        raise UserError(f"The masks have {some_of(names, 5)} only along edges, so they were smoothed.\n{_UNSMOOTH}")
    found = Survey(float(np.median(shapes or 1)), dict(pixels), turned)
    remember({key: json.dumps([found.proportions, list(pixels.items()), turned]).encode()})
    return found


def _look_at(item: Item) -> tuple[float | None, dict[Use, int], dict[Use, int], bool]:
    """The image's proportions, its mask's pixels and blended pixels, and whether it is one for `Survey.turned`."""
    try:
        with item.open() as image:  # only the header is read
            orientation, (height, width) = orientation_of(image), upright_size(image)
    except Exception:  # decoding names the images that can't be read
        return None, {}, {}, False
    if item.partner is None:
        return width / height, {}, {}, False
    try:
        with item.partner() as stored:
            of_the_mask = orientation_of(stored)
        mask, uses = read_mask(item.partner)
    except Exception as error:  # damaged files make decoders raise almost anything
        raise UserError(f"Can't use the mask of {item.name}: {explain_failure(item.name, error)}") from error
    if abs(width / height / (mask.shape[1] / mask.shape[0]) - 1) > _SAME_SHAPE:
        raise UserError(
            f"{item.name} is {width} x {height} px, and its mask is {mask.shape[1]} x {mask.shape[0]}. They must show "
            "the same view, so they need the same proportions. Check for a crop or a turn that only one of them has."
        )
    counts, blended = np.bincount(mask.ravel()), _blended_pixels(mask)
    if (blended > _MOSTLY * counts).sum() > _MOST_THIN_IN_A_MASK:
        raise UserError(
            f"The mask of {item.name} has {len(uses)} values, many of them only along edges, so it was smoothed.\n"
            + _UNSMOOTH
        )
    fits_either_way = (orientation > 4) == (of_the_mask > 4) or abs((width / height) ** 2 - 1) <= _SAME_SHAPE
    pixels, blends = (dict(zip(uses, totals.tolist(), strict=True)) for totals in (counts, blended))
    return width / height, pixels, blends, orientation != of_the_mask and fits_either_way


def _blended_pixels(mask: np.ndarray) -> np.ndarray:
    """For each value, how many of its pixels look like a blend: in no block of their own, and between two others."""
    padded, corner = np.pad(mask, 1, mode="edge"), mask[:-1, :-1]
    blocks = np.pad((corner == mask[1:, :-1]) & (corner == mask[:-1, 1:]) & (corner == mask[1:, 1:]), 1)
    rows, columns = np.nonzero(~(blocks[1:, 1:] | blocks[:-1, 1:] | blocks[1:, :-1] | blocks[:-1, :-1]))
    own = mask[rows, columns]
    around = np.stack([padded[rows + down, columns + right] for down in range(3) for right in range(3)])
    is_between = np.where(around == own, 255, around).min(0) < np.where(around == own, 0, around).max(0)
    is_noise = len(rows) > mask.size / 2  # and has no edges to speak of
    return np.bincount(own[is_between & (not is_noise)], minlength=int(mask.max()) + 1)


def are_read_by_colour(surveys: Sequence[Survey]) -> bool:
    """Whether a palette's colours are the classes, because its indices can't be trusted.

    A program that shrinks PNG files gives each its own palette, or none.
    """
    uses = [use for survey in surveys for use in survey.pixels]
    if any(stored >= COLOUR for stored, _ in uses):
        return True
    palettes = [survey.palette for survey in surveys]
    if any(len(dict(palette)) < len(palette) for palette in palettes):  # one index has two colours
        return True
    first, last = palettes[0], palettes[-1]
    if not last <= first and {colour for _, colour in last} <= {colour for _, colour in first}:
        return len({colour for _, colour in first}) == len(first)  # the same colours have other indices
    colours = {colour for _, colour in uses if colour is not None}
    is_mixed = any(colour is None for _, colour in uses)
    return is_mixed and len(colours) > 1 and not any(map(is_colour, colours))  # grey palettes beside grey files
