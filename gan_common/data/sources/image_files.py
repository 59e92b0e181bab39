"""Which files are images, and how they are opened."""

import logging
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

MAX_PIXELS = 150_000_000
NO_PICTURES = "For data that is no pictures, give the script a Dataset of your own: see docs/own-script.md."

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", *_HEIF_SUFFIXES),
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@cache
def readable_formats() -> tuple[str, ...]:
    """Only these decoders see users' files. Some of Pillow's others run outside programs."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        pass
    else:
        register_heif_opener()
    Image.init()
    logging.getLogger("PIL").addHandler(logging.NullHandler())  # it would print errors that name no file
    return tuple(
        name for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM") if name in Image.OPEN
    )


def open_image(file: Path | IO[bytes]) -> Image.Image:
    try:
        image = Image.open(file, formats=readable_formats())
    except Image.UnidentifiedImageError:
        with file.open("rb") if isinstance(file, Path) else file as content:
            content.seek(0)
            if content.read(4) not in _TIFF_STARTS:
                raise
            return read_bands(content)
    image.filename = ""  # or Pillow maps an uncompressed file into memory, and scrambles a TIFF that is on its side
    return image


def read_bands(file: IO[bytes]) -> Image.Image:
    """A TIFF whose bands Pillow can't read, as satellites and microscopes write them. Of two, the first is read."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if page.imagelength * page.imagewidth * page.imagedepth > MAX_PIXELS:
            raise Image.DecompressionBombError
        if page.samplesperpixel > 4:
            chosen = "[[3, 2, 1]]" if page.axes[0] == "S" else "[..., [3, 2, 1]]"
            raise ValueError(
                f"it has {page.samplesperpixel} bands; choose 1, 3 or 4 with "
                f"tifffile.imwrite(new, tifffile.imread(old){chosen}, photometric='rgb')"
            )
        values = np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray()
        tags = {tag.code: tag.value for tag in page.tags if isinstance(tag.value, int | str)}
    return image_of_values(values[..., 0] if page.samplesperpixel == 2 else values, tags=tags)


def image_of_values(values: np.ndarray, **info: Any) -> Image.Image:
    """Pillow has no mode for deep colour, so the values go beside a blank image, where a `Converter` finds them."""
    image = Image.new("L", values.shape[1::-1])
    image.info.update(values=values, **info)
    return image


def explain_failure(name: str, error: Exception) -> str:
    if name.lower().endswith(_HEIF_SUFFIXES) and "HEIF" not in readable_formats():
        return "HEIC needs an extra: pip install pillow-heif"
    if isinstance(error, Image.UnidentifiedImageError):
        return "not an image"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
