"""From any ordinary image file to 8-bit pixels of 1, 3 or 4 channels."""

import io
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLESPERPIXEL

from gan_common._internal.messages import UserError
from gan_common.data.sources.image_files import MAX_PIXELS, read_bands

Size = tuple[int, int]  # height and width
Range = tuple[float, float]  # the values that are black and white

Extremes = tuple[float, float, float, float]  # an image's least value, the two ends of its bulk, and its greatest

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's, for each number of channels

_GREY_MODES = ("1", "L", "LA", "La")
_WHITE_IS_ZERO = 0
_FARTHEST = 4  # that a value may lie beyond the bulk of a collection, in widths of that bulk, and still set its range
_SATURATED = 65535
_FAINTEST = 1 / 8  # of its alpha's contrast: an image that has less, once it is laid over white, is lost
_NO_DATA_TAG = 42113  # GDAL's, for the value that marks the holes in a map
_BANDS_DROPPED = "the bands beyond grey or RGB are dropped"
_LAID_OVER_WHITE = "transparency, or a fourth band, is laid over white"


@dataclass
class Converter:
    """Makes one collection's images upright, opaque, 8-bit and sRGB, and remembers what that took.

    Without a `value_range` it scales each deep image by its own values, and `measured` then gives the range of all.
    """

    value_range: Range | None = None
    is_for_comparing: bool = False  # an image's own range is rounded outwards, so that its brightness still counts
    label_map: bool = False  # the values are class numbers or class colours, and none may change
    four_channels: bool = False  # alpha or a fourth band is kept as it is, and is 255 where there is none
    proportions: list[float] = field(default_factory=list)  # each image's width over its height
    _extremes: list[Extremes] = field(default_factory=list)
    _events: list[str] = field(default_factory=list)  # threads can append to a list without a lock

    def __call__(self, image: Image.Image, least_side: int | None = None) -> Image.Image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        height, width = upright_size(image)
        self.proportions.append(width / height)
        if self.label_map:
            return _as_label_map(ImageOps.exif_transpose(image))
        if least_side:  # a large JPEG decodes much faster at a fraction of its size
            image.draft(None, (2 * least_side,) * 2)
        tags, profile = getattr(image, "tag_v2", image.info.get("tags", {})), image.info.get("icc_profile")
        bands = tags.get(SAMPLESPERPIXEL, 1)
        if _needs_read_bands(image, self.four_channels):
            image = read_bands(cast(Any, image).fp)
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's second frame is a preview
            self._events.append("only the first frame or page is read")
        deep_colour = _deep_colour(image)
        image = ImageOps.exif_transpose(image)
        values = np.asarray(image) if image.mode.startswith(("I", "F")) else image.info.get("values", deep_colour)
        if values is not None:
            is_a_band = self.four_channels if tags else deep_colour is None  # in a TIFF or an array, and not in a PNG
            if values.ndim == 3 and not is_a_band:
                values = values[..., :3]  # alpha has no part in the range, and stays in `image`
            image = self._to_8_bits(image, values, tags)
        if bands > len(image.getbands()):
            self._events.append(_BANDS_DROPPED)
        mode = "L" if _is_grey(image) else "RGB"
        fourth = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        if fourth and not self.four_channels:
            image = image.convert("RGBA")
            if np.asarray(fourth).min() < 255:
                self._events.append(_LAID_OVER_WHITE)
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            if np.ptp(np.asarray(image)[..., :3]) < _FAINTEST * np.ptp(np.asarray(fourth)):
                if not self.is_for_comparing:
                    raise ValueError("it is white, and its shape is all in its transparency; --channels 4 keeps that")
                image = fourth
        if profile:
            stored = image if image.mode == "CMYK" else image.convert(mode)
            try:
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(stored, io.BytesIO(profile), srgb, outputMode="RGB") or image
            except ImageCms.PyCMSError:
                self._events.append("a colour profile that is damaged or does not fit is ignored")
        if not self.four_channels:
            return image.convert(mode)
        if not fourth:
            self._events.append("there is no alpha or fourth band, so 255 stands for it")
        return Image.merge("RGBA", [*image.convert("RGBA").split()[:3], fourth or Image.new("L", image.size, 255)])

    def measured(self) -> Range | None:
        """The range of the deep images that it has met, if it was given none."""
        return _range_of(self._extremes) if self._extremes else None

    def notes(self) -> list[str]:
        return [f"{event} in {count:,} image(s)" for event, count in sorted(Counter(self._events).items())]

    def has_lost_a_channel(self) -> bool:
        return _BANDS_DROPPED in self._events or _LAID_OVER_WHITE in self._events

    def _to_8_bits(self, image: Image.Image, values: np.ndarray, tags: Any) -> Image.Image:
        """Pillow's own conversion clips deep images to white."""
        if values.dtype == np.uint8:
            return Image.fromarray(values)
        is_clear = values == image.info.get("transparency", math.nan)
        is_known = np.isfinite(values) & ~is_clear & (values != float(tags.get(_NO_DATA_TAG, "nan")))
        least, most = (float(values[is_known].min()), float(values[is_known].max())) if is_known.any() else (0, 0)
        given = self.value_range or image.info.get("usual_range")
        low, high = given or _unless_flat(least, most)
        if given:
            self._events.append(f"{low:g} is read as black and {high:g} as white (--value-range)")
        elif self.is_for_comparing:
            step = 2.0 ** math.ceil(math.log2(high - low))
            low, high = low // step * step, (low // step + 2) * step
        elif is_known.any():
            self._extremes.append(extremes := (least, *_bulk_of(values, is_known), most))
            low, high = _range_of([extremes])
        if is_known.any() and (least < low or most > high):
            self._events.append(f"values outside {low:g} to {high:g} are clipped")
        scaled = (np.where(is_known, values.astype(np.float64), low) - low) * 255 / (high - low)
        levels = np.rint(scaled.clip(0, 255)).astype(np.uint8)
        if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
            levels = 255 - levels  # Pillow does this only for TIFFs of up to 8 bits
        converted = Image.fromarray(levels)
        if image.mode == "RGBA" and converted.mode != "RGBA":
            converted.putalpha(image.getchannel("A"))
        elif (clear := np.atleast_3d(is_clear).all(2)).any():
            converted.putalpha(Image.fromarray(~clear))
        return converted


def to_pixels(
    image: Image.Image, size: Size | None, channels: int | None, *, label_map: bool = False, stretch: bool = False
) -> np.ndarray:
    """C x height x width, from what a `Converter` gave. By default C is its own, and the centre is cropped."""
    image = image.convert(MODES[channels]) if channels else image
    if size:
        method = Image.Resampling.NEAREST if label_map else Image.Resampling.BICUBIC
        if image.mode == "RGBA":  # Pillow would multiply the colours by alpha, but resizes CMYK as four separate bands
            image = Image.merge("CMYK", image.split())
        image = image.resize(size[::-1], method) if stretch else ImageOps.fit(image, size[::-1], method)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _as_label_map(image: Image.Image) -> Image.Image:
    """Grey values and a palette's indices are class numbers, and colours stay as they are. Alpha is dropped."""
    values = np.atleast_3d(image.info.get("values", image))
    values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    if not (values.min() >= 0 and values.max() <= 255 and np.array_equal(values, values.astype(np.uint8))):
        raise UserError(
            f"a label map holds whole numbers from 0 to 255, and this has {values.min():g} to {values.max():g}. "
            "Number the classes again, with 255 for pixels that have none."
        )
    return Image.fromarray(values.astype(np.uint8))


def upright_size(image: Image.Image) -> Size:
    """From the header alone."""
    is_on_its_side = orientation_of(image) > 4 and image.format != "TIFF"  # a TIFF's size is upright already
    return image.size if is_on_its_side else image.size[::-1]


def orientation_of(image: Image.Image) -> int:
    """From 1, which is upright, to 8. Above 4, the image is stored on its side."""
    has_tags = "exif" in image.info or image.format == "TIFF"  # asking a PNG that has none would decode it
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if has_tags else 1
    return orientation if orientation in range(1, 9) else 1


def _bulk_of(values: np.ndarray, is_known: np.ndarray) -> Range:
    """What a hundredth of an image reaches, or a block of 2 x 2. A hot or dead pixel does neither."""
    if (is_unsaturated := is_known & (values != _SATURATED)).any():  # hot pixels also come in clusters
        is_known = is_unsaturated
    low, high = np.quantile(values[is_known].astype(np.float64), [0.01, 0.99])
    if min(values.shape[:2]) > 1:
        filled = values if is_known.all() else np.where(is_known, values, (low + high) / 2)
        corners = filled[1:, 1:], filled[:-1, 1:], filled[1:, :-1], filled[:-1, :-1]
        low, high = min(low, reduce(np.maximum, corners).min()), max(high, reduce(np.minimum, corners).max())
    return float(low), float(high)


def _range_of(images: list[Extremes]) -> Range:
    """From the least value to the greatest, without any that lie so far out that they would flatten all the others."""
    extremes = np.array(images)
    low, high = np.quantile(extremes[:, 1], 0.1, method="nearest"), np.quantile(extremes[:, 2], 0.9, method="nearest")
    reach = _FARTHEST * (high - low) or math.inf
    counted = extremes[(low - reach <= extremes) & (extremes <= high + reach)]
    return _unless_flat(float(counted.min()), float(counted.max()))


def _unless_flat(low: float, high: float) -> Range:
    return (low, high) if low < high else (min(low, 0), max(high, 1 if high <= 1 else 65535))


def _needs_read_bands(image: Any, keeps_fourth: bool) -> bool:
    """Pillow drops a TIFF's further bands, and misreads deep ones that are stored one after another."""
    if image.format != "TIFF" or image.mode == "CMYK":
        return False
    bands = image.tag_v2.get(SAMPLESPERPIXEL, 1)
    if bands > 1 and image.tag_v2.get(PLANAR_CONFIGURATION) == 2 and max(image.tag_v2[BITSPERSAMPLE]) > 8:
        return True
    return bands > len(image.getbands()) and (keeps_fourth or (bands, image.mode) != (4, "RGB"))


def _deep_colour(image: Any) -> np.ndarray | None:
    """The upright values of a PNG or a TIFF in 16-bit colour, of which Pillow keeps only the high bytes."""
    if image.format not in ("PNG", "TIFF") or not re.search("RGB[AX]?;16", str(image.tile[:1])):
        return None
    import imagecodecs
    import tifffile

    image.fp.seek(0)
    content = image.fp.read()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)  # a PNG may have it after its pixels
    values = imagecodecs.png_decode(content) if image.format == "PNG" else tifffile.imread(io.BytesIO(content), key=0)
    values = (values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values)[..., : len(image.getbands())]
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in _GREY_MODES


def as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
