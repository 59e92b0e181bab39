"""The cache of decoded images: one entry for each source and preprocessing, rebuilt when the source changes."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gan_common._internal.digests import digest
from gan_common._internal.files import cache_folder, read_json_object
from gan_common._internal.messages import UserError, some_of
from gan_common.data.decoding import INDEX, ImagesOnDemand, areas, decode, reader_of_file, reader_of_source
from gan_common.data.eviction import holding, make_room, map_in_use, remove_entry
from gan_common.data.pixels import Converter, Range, Size, to_pixels
from gan_common.data.sources.image_files import NO_PICTURES, readable_formats
from gan_common.data.sources.listing import (
    Item,
    Listing,
    Source,
    decoded_name,
    distinct_classes,
    doubts_about_classes,
    matching_name,
)
from gan_common.data.sources.trees import Stamp, stamp

# Raise this when the same files would give other pixels or labels. Entries of other versions are rebuilt.
_FORMAT_VERSION = 8


@dataclass(frozen=True)
class Form:
    """What the images are decoded to."""

    size: Size | None  # None keeps each image at its own size
    channels: int | None
    value_ranges: tuple[Range | None, ...] = (None, None)  # of images or inputs, and of outputs. None is measured
    is_for_comparing: bool = False  # then nothing is measured, so that an image's pixels depend on no other image
    label_map: bool = False  # as for `load_images`
    stretch: bool = False  # the whole image is resized, whatever its proportions


@dataclass
class Entry:
    format_version: int = field(default=_FORMAT_VERSION, kw_only=True)
    identity: str
    path: str | None
    shape: list[int]  # the height and width are 0 if each image has its own
    is_stored: bool  # otherwise there was no room for the pixels, and they are decoded whenever they are needed
    room_wanted: int
    fingerprint: str
    value_ranges: list[Range | None]
    embedding_dim: int
    captions: list[str] | None
    classes: list[str] | None
    labels: list[int]
    names: list[str]
    unreadable: list[str]
    notes: list[str]
    label_notes: list[str]
    doubt: str
    label_column: str | None
    proportions: float  # the median of the stored images' widths over their heights
    outside_files: list[tuple[str, Stamp]]

    def unlabelled(self) -> list[str]:
        return [name for name, label in zip(self.names, self.labels, strict=True) if label < 0]

    def remarks(self) -> list[str]:
        """What was left out or chosen, for a summary."""
        remarks = list(self.notes)
        if self.unreadable:
            remarks.insert(0, f"left out {len(self.unreadable):,} unusable: {some_of(self.unreadable, 50)}")
        if not self.is_stored:
            remarks.append(
                f"the cache has no room for {self.room_wanted / 1e6:,.1f} MB (GAN_COMMON_CACHE, GAN_COMMON_CACHE_GB), "
                "so images are decoded as they are needed, which is slower and gives the same run"
            )
        return remarks


def cached_images(source: Source, form: Form, max_unreadable: float) -> tuple[Any, np.ndarray | None, Entry]:
    """The images, as a mapped array or as `ImagesOnDemand`; any embeddings; and what else is known of them."""
    folder = cache_folder("images") / digest(
        str(source.path or source.name), asdict(source.selection), asdict(form), *source.variant
    )
    identity = digest(_FORMAT_VERSION, readable_formats(), source.identity)
    with holding(folder, source.name):
        entry = _read_entry(folder, identity)
        if entry is None or (not entry.is_stored and make_room(folder, entry.room_wanted)):
            entry = _build(folder, identity, source, form, max_unreadable)
        shape, index = tuple(entry.shape), np.fromfile(folder / "index", INDEX)
        embeddings = None
        if entry.embedding_dim:
            embeddings = map_in_use(folder / "embeddings", np.float32, (len(index), entry.embedding_dim))
        if entry.is_stored and form.size:
            return map_in_use(folder / "pixels", np.uint8, shape), embeddings, entry
        if entry.is_stored:
            pixels = map_in_use(folder / "pixels", np.uint8, (shape[1] * int(areas(index).sum()),))
            return ImagesOnDemand(shape, reader_of_file(pixels, index, shape[1])), embeddings, entry
    form = replace(form, value_ranges=tuple(entry.value_ranges))

    def render(item: Item) -> np.ndarray:  # with new converters, because one keeps a note of each image
        return _render(source, form, _converters(form), item)

    return ImagesOnDemand(shape, reader_of_source(source.read(), render, index, shape[1])), embeddings, entry


def places_of(fingerprint: str | None) -> list[Path]:
    """Where the images with this fingerprint were read from, if they are still in the cache."""
    if not fingerprint:
        return []
    places = []
    with suppress(UserError):  # there is no cache
        for file in cache_folder("images").glob("*/entry.json"):
            with suppress(UserError):
                entry = read_json_object(file)
                if entry.get("fingerprint") == fingerprint and entry.get("path"):
                    places.append(Path(entry["path"]))
    return places


def _read_entry(folder: Path, identity: str) -> Entry | None:
    """None if it is missing, damaged or out of date."""
    try:
        entry = Entry(**json.loads((folder / "entry.json").read_bytes()))
        index, (count, channels, _, _) = np.fromfile(folder / "index", INDEX), entry.shape
        found = [len(index), (folder / "pixels").stat().st_size, (folder / "embeddings").stat().st_size]
    except (OSError, ValueError, TypeError):
        return None
    is_whole = found == [
        count,
        channels * areas(index).sum() if entry.is_stored else 0,
        4 * count * entry.embedding_dim,
    ]
    is_current = all(stamp(Path(file)) == tuple(old) for file, old in entry.outside_files)
    return entry if is_whole and is_current and entry.identity == identity else None


def _converters(form: Form) -> list[Converter]:
    """One converter for the images or inputs, and one for the outputs of pairs."""
    return [
        Converter(limits, form.is_for_comparing, form.label_map, form.channels == 4) for limits in form.value_ranges
    ]


def _render(source: Source, form: Form, converters: list[Converter], item: Item) -> np.ndarray:
    with source.join(item, *converters) if source.join else item.open() as image:
        is_deep_array = image.info.get("is_deep_array")  # which may be no picture at all
        plain = converters[0](image, max(form.size) if form.size else None)
        if is_deep_array and not form.is_for_comparing and _share_cut(plain.width / plain.height, form) > 1 / 2:
            raise UserError(
                f"cropping would drop most of its {plain.height} x {plain.width} values. If it is a picture, crop it "
                f"yourself, or give the script a height and a width. {NO_PICTURES}"
            )
        return to_pixels(plain, form.size, form.channels, label_map=form.label_map, stretch=form.stretch)


def _share_cut(proportions: Any, form: Form) -> Any:
    """How much of a picture of these proportions, or of each of several, lies outside the crop."""
    if not form.size or form.stretch:
        return 0 * proportions
    wanted = form.size[1] / form.size[0]
    return 1 - np.minimum(proportions / wanted, wanted / proportions)


def _build(folder: Path, identity: str, source: Source, form: Form, max_unreadable: float) -> Entry:
    listing, selection, converters = source.read_images(), source.selection, _converters(form)
    names, labels, captions, embedding_dim = list[str](), list[str | None](), list[str](), 0

    def keep(item: Item) -> None:
        nonlocal embedding_dim
        names.append(item.name)
        labels.append(item.label)
        if selection.captions:
            captions.append(_caption_of(item))
        if selection.embedding_column:
            vector = _embedding_of(item)
            embedding_dim = embedding_dim or len(vector)
            if len(vector) != embedding_dim:
                raise UserError(
                    f"The embeddings differ in length: {names[0]} has {embedding_dim} numbers and {item.name} has "
                    f"{len(vector)}. Make all of them with one model, and pool any that have a row per token."
                )
            embeddings.write(vector.tobytes())

    remove_entry(folder)  # a run that has the old pixels mapped keeps them
    folder.mkdir(exist_ok=True)
    try:
        with (folder / "embeddings").open("wb") as embeddings:
            render = partial(_render, source, form, converters)
            decoded = decode(listing, render, folder, form.size, max_unreadable, keep)
        if any(converter.measured() for converter in converters):  # only now is the range known
            form = replace(
                form, value_ranges=tuple(converter.value_range or converter.measured() for converter in converters)
            )
            return _build(folder, identity, source, form, max_unreadable)
        conversions = converters[0].notes() + [f"of the outputs, {note}" for note in converters[1].notes()]
        if form.channels is None and any(
            converter.has_lost_a_channel() for converter in converters
        ):  # no model has fixed them
            conversions.append("--channels 4 keeps transparency, or one band after RGB")
        proportions = np.array(converters[0].proportions or [1.0])
        if not source.join and (cut := _share_cut(proportions, form).mean()) >= 0.01:
            conversions.append(f"cropping about the centre cuts away {cut:.0%} of a picture, on average")
        classes, numbers = _number_the_labels(listing, labels, selection.encoding)
        entry = Entry(
            identity=identity,
            path=str(source.path) if source.path else None,
            shape=[len(names), decoded.channels, *(form.size or (0, 0))],
            is_stored=decoded.is_stored,
            room_wanted=decoded.room_wanted,
            fingerprint=decoded.fingerprint,
            value_ranges=list(form.value_ranges),
            embedding_dim=embedding_dim,
            captions=captions or None,
            classes=classes or None,
            labels=numbers,
            names=names,
            unreadable=decoded.unreadable,
            notes=listing.notes + conversions,
            label_notes=listing.label_notes + ([] if listing.classes else doubts_about_classes(classes)),
            doubt=listing.doubt,
            label_column=listing.label_column,
            proportions=float(np.median(proportions)),
            outside_files=list(listing.outside_files.items()),
        )
        (folder / "entry.json").write_text(json.dumps(vars(entry)))  # last, so an entry that has all of it is whole
    except BaseException:
        remove_entry(folder)
        raise
    make_room(folder, 0)  # its whole size is known only now
    return entry


def _number_the_labels(listing: Listing, labels: list[str | None], encoding: str | None) -> tuple[list[str], list[int]]:
    """The classes, and each image's index among them, or -1."""
    present = {label: decoded_name(label, encoding) for label in dict.fromkeys(labels) if label is not None}
    classes = (listing.classes or distinct_classes(present.values())) if present else []
    indices = {matching_name(name): index for index, name in enumerate(classes)}
    index_of = {label: indices[matching_name(name)] for label, name in present.items()}
    return classes, [-1 if label is None else index_of[label] for label in labels]


def _caption_of(item: Item) -> str:
    """If the cell has a list of captions, the first is taken."""
    cell = item.condition.tolist() if isinstance(item.condition, np.ndarray) else item.condition
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(cell, str) or not cell.strip():
        found = f", but {cell!r:.60}" if cell and not isinstance(cell, str) else ""
        raise UserError(f"{item.name} has no caption{found}. Give it some text, or remove it.")
    return " ".join(cell.split())


def _embedding_of(item: Item) -> np.ndarray:
    cell: Any = item.condition
    if cell is None or (isinstance(cell, str) and not cell):
        raise UserError(f"{item.name} has no embedding. Give it one, or remove it.")
    try:
        with np.errstate(over="ignore"):
            is_a_list_as_text = isinstance(cell, str) and "[" in cell
            vector = np.array(json.loads(cell) if is_a_list_as_text else cell, dtype=np.float32, ndmin=1)
    except (ValueError, TypeError):
        vector = np.empty(0, np.float32)
    if vector.ndim != 1 or not vector.size:
        raise UserError(
            f"The embedding of {item.name} is not one list of numbers, nor one number: {cell!r:.60}\n"
            "--embedding-column needs a number or a vector for each image, with points for decimals. For text, pass "
            "--captions."
        )
    if not np.isfinite(vector).all():
        raise UserError(f"The embedding of {item.name} is not finite: it has a NaN, a null or an infinity. Repair it.")
    return vector
