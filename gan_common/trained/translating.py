"""Applying a trained network to a user's images, one at a time and each at its own size."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from PIL import Image

from gan_common._internal.display import waiting
from gan_common._internal.files import encoded, write_new
from gan_common._internal.limits import Limits
from gan_common._internal.messages import UserError, say, some_of, warn
from gan_common.data.load import DataSettings, open_source
from gan_common.data.pixels import Converter, Range
from gan_common.data.sources.image_files import explain_failure
from gan_common.data.sources.listing import Item, valid_text
from gan_common.trained.model import TrainedModel
from gan_common.trained.tiles import TILE_SIZE
from gan_common.trained.translator import RefusedPicture
from gan_common.translation.pairs import half_of

_SMALLEST_TILE = 256


@dataclass(kw_only=True)
class TranslateSettings:
    """Which images to read, and where to put the results."""

    output_dir: Path = Path("translated")
    """Each result is a PNG with its image's name, in the same subfolders."""
    image_size: Annotated[int, Limits(1)] | None = None
    """Resize each image to this shorter side first. A network does best at the scale that it was trained at."""
    input_half: Literal["auto", "left", "right", "none"] = "auto"
    """The half of each picture to translate. auto goes by its proportions, and stops where they leave a doubt."""
    tile_size: int = TILE_SIZE
    """Larger pictures are translated in tiles of this side. Smaller tiles need less memory, and more time."""
    value_range: tuple[float, float] | None = None
    """The values that are black and white in images of more than 8 bits. By default, those of the training images."""
    split: str | None = None
    """The split to read. By default every image of a folder or an archive, and the test split of a table."""
    data_config: str | None = None
    """The config of a Hub dataset."""
    image_column: str | None = None
    """The column with the images, where a table has several."""
    encoding: str | None = None
    """The encoding of tables, lists and file names that are not UTF-8."""


def write_translations(model: TrainedModel, source: str, settings: TranslateSettings) -> list[Path]:
    """Write a PNG for each image of a source, and return the paths. A file that exists and differs is never replaced.

    Args:
        model: A network from images to images.
        source: An image, or any source that `load_images` takes.
        settings: Which images to read, and where to put the results.
    """
    if settings.image_size is not None and settings.image_size < 1:
        raise UserError(f"--image-size can't be {settings.image_size}. Give 1 or more, or leave it out.")
    if settings.tile_size < _SMALLEST_TILE:
        raise UserError(f"--tile-size can't be {settings.tile_size}. Give {_SMALLEST_TILE} or more.")
    reading = DataSettings(
        value_range=settings.value_range,
        split=settings.split,
        data_config=settings.data_config,
        image_column=settings.image_column,
        encoding=settings.encoding,
    )
    translator = model.translator(settings.tile_size)
    halves: Counter[str] = Counter()

    def translate(picture: Image.Image) -> Image.Image:
        half = translator.input_half(picture) if settings.input_half == "auto" else settings.input_half
        if half != "none" and picture.width > 1:
            halves[half] += 1
            picture = half_of(picture, half)
        return translator(picture, settings.image_size)

    paths = write_pictures(model, source, reading, settings.output_dir, translate, read=translator.read)
    for half, taken_from in halves.items():
        say(f"  the {half} half was the input in {taken_from:,} picture(s); --input-half none takes them whole")
    return paths


def write_pictures(
    model: TrainedModel,
    source: str,
    reading: DataSettings,
    output_dir: Path,
    make: Callable[[Image.Image], Image.Image],
    *,
    read: Callable[[Image.Image, Converter], Image.Image] = lambda stored, converter: converter(stored),
) -> list[Path]:
    """Write a PNG of `make(picture)` for each image of a source, which is read as the model's training images were."""
    converter = model.converter(reading.value_range)
    found = open_source(source, reading, prefer_test=True, every_file=True)
    folder = output_dir.expanduser()
    model.refuse_inside_data(folder, "--output-dir", [found.path] if found.path else [])
    listing, paths, taken, unreadable, renamed = found.read_images(), [], set[str](), [], []
    if listing.notes:  # what was chosen, and what is left out
        say(valid_text("\n  ".join([f"{source}: {listing.count:,} image(s)", *listing.notes])))

    def picture_of(item: Item) -> Image.Image:
        with item.open() as stored:
            picture = read(stored, converter)
        if converter.measured() and not converter.value_range:  # the first deep image, for a model that saw none
            converter.value_range = _range_of(found.read().items)
            return picture_of(item)
        return picture

    with waiting("Writing pictures", listing.count) as count:
        for item in listing.items:
            try:
                picture = picture_of(item)
            except Exception as error:  # damaged files make decoders raise almost anything
                unreadable.append(f"{item.name} ({explain_failure(item.name, error)})")
                continue
            name = next(option for option in _file_names(item.name) if option.casefold() not in taken)
            taken.add(name.casefold())
            if name != next(_file_names(item.name)):
                renamed.append(f"{item.name} became {name}")
            try:
                paths.append(write_new(folder / name, encoded(make(picture))))
            except RefusedPicture as error:
                raise UserError(valid_text(f"{item.name}: {error}")) from error
            count(1)
    if not paths:
        raise UserError(f"There are no readable images in {source}. {some_of(unreadable)}".strip())
    for note in converter.notes():
        say(f"  {note}")
    if unreadable:
        warn(f"Left out {len(unreadable):,} unreadable image(s): {some_of(unreadable, 50)}")
    if renamed:
        warn(f"Some results would have had the same name, so {some_of(renamed, 50)}.")
    return paths


def _range_of(items: Iterable[Item]) -> Range | None:
    converter = Converter()
    for item in items:
        with suppress(Exception), item.open() as stored:  # unreadable images are named when their turn comes
            converter(stored)
    return converter.measured()


def _file_names(name: str) -> Iterator[str]:
    """Names to try in turn, because a.jpg and a.png would both be a.png. None leads out of the folder."""
    parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/.")]
    stem, number = PurePosixPath(*parts).with_suffix(""), 1
    while True:
        yield f"{stem}.png" if number == 1 else f"{stem}-{number}.png"
        number += 1
