"""Which files are images, and how they are opened."""

from functools import cache
from pathlib import Path
from typing import IO

from PIL import Image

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
    return tuple(
        name for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM") if name in Image.OPEN
    )


def open_image(file: Path | IO[bytes]) -> Image.Image:
    return Image.open(file, formats=readable_formats())


def explain_failure(name: str, error: Exception) -> str:
    if name.lower().endswith(_HEIF_SUFFIXES) and "HEIF" not in readable_formats():
        return "HEIC needs an extra: pip install pillow-heif"
    if isinstance(error, Image.UnidentifiedImageError):
        return "not an image"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
