"""Loading a source: find it, decode it once, and say what is in it."""

import math
import os
import shlex
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from gan_common._internal.limits import Limits
from gan_common._internal.messages import UserError, say, some_of
from gan_common.data.cache import Entry, Form, cached_images
from gan_common.data.decoding import require_readable
from gan_common.data.image_set import ImageSet
from gan_common.data.pixels import Converter, Range, to_pixels
from gan_common.data.sources.finding import find_source
from gan_common.data.sources.image_files import MAX_PIXELS, explain_failure
from gan_common.data.sources.listing import Selection, Source, valid_text
from gan_common.settings.fields import added, location

if TYPE_CHECKING:
    from gan_common.data.text_model import TextModel

CHANNEL_NAMES = {1: "grey", 3: "colour", 4: "four-channel"}

_JOIN_THE_COLUMNS = (
    "To use several attributes, join them in one column of the table, with cells such as `red small`: each "
    "combination is then a class."
)
_MOST_NUMBERED_KINDS = 20  # such as ratings in half stars
_LOOKED_AT = 100
_MOST_TINT_OF_GREY = 12  # levels between a pixel's channels, which compression or a scanner may leave


@dataclass(kw_only=True)
class DataSettings:
    """How to read a source."""

    channels: Literal[1, 3, 4] | None = None
    """1 for grey, 3 for colour, 4 to keep alpha or a fourth band too. By default, colour if any image is."""
    value_range: Annotated[tuple[float, float], Limits(-math.inf)] | None = added(None)
    """The values that are black and white in images of more than 8 bits. By default, the data's least and greatest."""
    split: str | None = None
    """The split to read. By default, the training split; all reads every image of a folder or an archive."""
    class_depth: Annotated[int, Limits(1)] | None = location(None)
    """Where class folders are nested: 1 takes the outer ones as the classes, and 2 those inside them."""
    data_config: str | None = None
    """The config of a Hub dataset."""
    image_column: str | None = None
    """The column with the images, where a table has several."""
    label_column: str | None = field(default=None, metadata={"if_several": _JOIN_THE_COLUMNS})
    """The column with the labels, where a table has several."""
    label_file: str | None = location(None)
    """A table or list of the images to read and their labels, in the source or not; none ignores all tables."""
    encoding: str | None = location(None)
    """The encoding of tables, lists and file names that are not UTF-8, such as cp1251 or shift_jis."""
    max_unreadable: Annotated[float, Limits(0, 1)] = 0.1
    """The share of images that may be unreadable and skipped before the run stops."""


@dataclass(frozen=True)
class ImageFacts:
    """What `describe_images` returns."""

    is_colour: bool
    """Whether more than a tenth of the images show colour, however they are stored."""
    side: int
    """The median of their shorter sides, in pixels, as they are stored."""

    @property
    def is_small(self) -> bool:
        """Whether the side is nearer to 32 px than to 64."""
        return self.side < 48


def load_images(
    source: str | os.PathLike[str],
    size: int | tuple[int, int],
    settings: DataSettings | None = None,
    *,
    min_classes: int = 0,
    embedding_column: str | None = None,
    captions: bool | str = False,
    text_model: "TextModel | None" = None,
    label_map: bool = False,
    stretch: bool = False,
    prefer_test: bool = False,
    every_file: bool = False,
) -> ImageSet:
    """Decode a source's images on first use, cache them, and print a summary of what was found.

    Args:
        source: A folder, archive, image list, parquet or NumPy file, `save_to_disk` folder, Hub id or bundled sample.
        size: The side of a square, or (height, width). Each image is cropped about its centre, and resized.
        settings: Which split, columns and channels to read. By default, the source decides.
        min_classes: Above 0, every image must have a label, and there must be this many classes among them.
        embedding_column: A column of vectors to load as `embeddings`.
        captions: Whether to load `captions`, from a text column or the .txt beside each image. Or the column's name.
        text_model: With `captions`, the model that turns them into `embeddings`, once.
        label_map: Whether the images are masks of classes. They are then never interpolated, and keep their channels.
            Grey values and a palette's indices give class numbers, and colours stay exactly as they are.
        stretch: Whether to resize the whole of each image, whatever its proportions, and crop nothing.
        prefer_test: Whether a source that has splits gives its test split, and not its training split.
        every_file: Whether a folder or an archive gives the images of all its splits, unless `settings` name one.
    """
    name, settings = os.fspath(source), settings or DataSettings()
    shape = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(shape) != 2 or min(shape) < 1 or settings.channels not in (None, 1, 3, 4):
        raise UserError(
            f"Images need a size above 0, as one number or (height, width), and 1, 3 or 4 channels, not {size} and "
            f"{settings.channels}."
        )
    if captions and embedding_column:
        raise UserError("load_images gives captions or an embedding_column, not both. Leave one of them out.")
    if label_map:
        settings = replace(settings, channels=None)
    conditions = {"captions": bool(captions), "caption_column": captions if isinstance(captions, str) else None}
    found = open_source(
        name, settings, embedding_column=embedding_column, prefer_test=prefer_test, every_file=every_file, **conditions
    )
    data, entry = decode_source(found, (int(shape[0]), int(shape[1])), settings, label_map=label_map, stretch=stretch)
    labels = np.array(entry.labels, dtype=np.int64)
    say(_summary(name, entry, labels))
    if min_classes:
        _require_labels(name, entry, labels, min_classes)
    if text_model and data.captions:
        facts = {"text_model": {"name": text_model.name, "weights": text_model.weights}}
        data = replace(data, embeddings=text_model.embed_once(data.captions), export_facts=facts)
    return data


def open_source(name: str, settings: DataSettings | None = None, **choices: Any) -> Source:
    """`choices` are the fields of a `Selection` that are no settings."""
    settings = settings or DataSettings()
    _require_known(settings.encoding)
    shared = {field.name for field in fields(Selection)} & {field.name for field in fields(DataSettings)}
    return find_source(name, Selection(**{setting: getattr(settings, setting) for setting in shared} | choices))


def decode_source(
    found: Source,
    size: tuple[int, int] | None,
    settings: DataSettings,
    like: Sequence[Range | None] = (None, None),
    *,
    label_map: bool = False,
    stretch: bool = False,
) -> tuple[ImageSet, Entry]:
    """`like` are the value ranges of the training images, which their test images share.

    With no `size` each image keeps its own, and `images` must be indexed with one number at a time.
    """
    if size and math.prod(size) > MAX_PIXELS:
        raise UserError(
            f"Images of {size[0]:,} x {size[1]:,} are past the limit of {MAX_PIXELS:,} pixels. Ask for a smaller size."
        )
    ranges = tuple(checked_range(settings.value_range or usual) for usual in like)
    form = Form(size, settings.channels, ranges, label_map=label_map, stretch=stretch)
    images, embeddings, entry = cached_images(found, form, settings.max_unreadable)
    require_readable(entry.unreadable, len(images) + len(entry.unreadable), settings.max_unreadable)
    labels = np.array(entry.labels, dtype=np.int64) if entry.classes else None
    paths = [found.path] if found.path else []
    data = ImageSet(images, labels, entry.classes, embeddings, entry.names, entry.fingerprint, paths, found.name)
    value_range = checked_range(entry.value_ranges[0])
    return replace(data, value_range=value_range, captions=entry.captions, proportions=entry.proportions), entry


def checked_range(values: Sequence[float] | None) -> Range | None:
    if values is not None and not (len(values) == 2 and -math.inf < values[0] < values[1] < math.inf):
        raise UserError(f"--value-range needs a low value and then a higher one, as in 0 4095, not {values}.")
    return (float(values[0]), float(values[1])) if values else None


def describe_images(source: str | os.PathLike[str], settings: DataSettings | None = None) -> ImageFacts:
    """Look at up to 100 evenly spaced images of a source. It prints no summary, and any process may call it alone.

    Args:
        source: Any source that `load_images` takes.
        settings: Which split and columns to read. By default, the source decides.
    """
    settings = settings or DataSettings()
    listing = open_source(os.fspath(source), settings).read_images()
    converter, sides, colours, unreadable = Converter(is_for_comparing=True), [], [], []
    for item in islice(listing.items, 0, None, math.ceil(listing.count / _LOOKED_AT)):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")
                with item.open() as image:
                    side, pixels = min(image.size), to_pixels(converter(image, 32), (32, 32), 3)
        except Exception as error:  # damaged files make decoders raise almost anything
            unreadable.append(f"{item.name} ({explain_failure(item.name, error)})")
        else:
            sides.append(side)
            colours.append(np.ptp(pixels, axis=0).max() > _MOST_TINT_OF_GREY)
    if not sides:  # otherwise loading decides whether too many are unreadable
        require_readable(unreadable, len(unreadable), settings.max_unreadable)
    return ImageFacts(bool(np.mean(colours) > 0.1), statistics.median_low(sides))


def _require_known(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise UserError(f"There is no --encoding {encoding!r}. Use Python's name for it, such as cp1251.") from error


def _summary(name: str, entry: Entry, labels: np.ndarray) -> str:
    count, channels, height, width = entry.shape
    size = f"{width} x {height}" if width == height else f"{height} px high and {width} px wide"
    lines = [f"{name}: {count:,} {CHANNEL_NAMES[channels]} image(s) at {size}"]
    if entry.classes:
        counts = np.bincount(labels[labels >= 0], minlength=len(entry.classes))
        classes = [f"{label} ({count:,})" for label, count in zip(entry.classes, counts, strict=True)]
        lines.append(f"{len(classes):,} class(es): {some_of(classes, 20)}")
        if entry.unlabelled():
            lines.append(f"{(labels < 0).sum():,} without a label: {some_of(entry.unlabelled())}")
    else:
        lines.append("no labels")
    if entry.doubt:
        lines.append(entry.doubt)
    if entry.captions:
        lines.append(f"{len(set(entry.captions)):,} different caption(s), such as {entry.captions[0]!r:.100}")
    if entry.embedding_dim:
        lines.append(f"embeddings of {entry.embedding_dim} numbers")
    return valid_text("\n  ".join(lines + entry.label_notes + entry.remarks()))


def _require_labels(name: str, entry: Entry, labels: np.ndarray, min_classes: int) -> None:
    if not entry.classes:
        reasons = valid_text("".join(f"  {note}\n" for note in entry.label_notes))
        raise UserError(
            f"{name} has no labels, and this script needs them.\n{reasons}"
            "Use two or more class folders (a single folder is no class), --label-file or --label-column.\n"
            "If the images have captions, in a text column or in a .txt beside each, train_cgan.py takes --captions."
        )
    if entry.doubt:
        raise UserError(valid_text(f"In {name}, {entry.doubt}.\nPass one of these flags."))
    if entry.unlabelled():
        raise UserError(
            f"{(labels < 0).sum():,} image(s) in {name} have no label: {some_of(entry.unlabelled())}.\n"
            "Move them into a class folder, label them in the table, or read only its images with --label-file."
        )
    present = [entry.classes[label] for label in np.unique(labels)]
    if entry.label_column and _are_measurements(present, np.bincount(labels)):
        raise UserError(
            f"The column {entry.label_column} of {name} has {len(present):,} different numbers, such as "
            f"{some_of(present)}. Those are measurements, and no classes.\n"
            f"train_cgan.py conditions on them with --embedding-column {shlex.quote(entry.label_column)}. For classes, "
            "group them into a few, or give them names that are no numbers."
        )
    if len(present) < min_classes:
        raise UserError(
            f"{name} has only the class(es) {some_of(present)}, and this script needs {min_classes} or more.\n"
            "Add another class, or train without labels with train_dcgan.py."
        )


def _are_measurements(classes: list[str], counts: np.ndarray) -> bool:
    """Many numbers, which have fractions, or else leave gaps and mostly occur once. Class numbers do neither."""
    found = []
    for name in classes:
        with suppress(ValueError):  # such as NA
            found.append(float(name.replace(",", ".")))
    numbers = np.array(list(filter(math.isfinite, found)))
    if len(numbers) <= max(_MOST_NUMBERED_KINDS, len(classes) / 2):
        return False
    return bool((numbers % 1).any() or (np.ptp(numbers) > 2 * len(numbers) and np.median(counts) == 1))
