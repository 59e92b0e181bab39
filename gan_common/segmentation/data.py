"""The data of segmentation: a source with masks, a target without, and target images with masks to score on."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from torch import Tensor

from gan_common._internal.limits import Limits
from gan_common._internal.messages import UserError, say, some_of, warn
from gan_common.data.held_out import Contents, can_be_scored, rows_with_names, stay_in_training, thumbnails_of
from gan_common.data.image_set import ImageSet
from gan_common.data.load import DataSettings, decode_source, open_source
from gan_common.data.pixels import Size
from gan_common.data.serving import image_stream, random_crops
from gan_common.data.sources.listing import Item, Listing, Source, valid_text
from gan_common.segmentation import masks
from gan_common.segmentation.example_scenes import example_scenes
from gan_common.settings.fields import location, option
from gan_common.training.streams import Draw

IGNORED = 255
"""The label of a pixel that has no class."""

_WHITE = (255, 65535)
_DARK = 64  # nobody chooses greys below this to be seen, so they are plain numbers
_SMALLEST_CROP = 32
_TONE_POINTS, _LOOKED_AT = 33, 200
_Side = Annotated[int, Limits(16)]


@dataclass(kw_only=True)
class SegmentationSettings(DataSettings):
    """Which images and masks to adapt from and to."""

    source: str | None = location(None)
    """The images that have masks. By default, scenes that are made from the bundled samples."""
    source_masks: str | None = location(None)
    """Their masks, with the same file names: class numbers, a palette or colours."""
    target: str | None = location(None)
    """The images to adapt to. They need no masks."""
    target_test: str | None = option(None)
    """Target images to report mIoU on."""
    target_test_masks: str | None = option(None)
    """Their masks."""
    mask_column: str | None = None
    """For tables: the column with the masks, in place of --source-masks and --target-test-masks."""
    ignore_index: tuple[Annotated[int, Limits(-math.inf)], ...] = ()
    """Class numbers to leave out of the loss and the scores; -1 for none. By default 255, where it means void."""
    ignore_colour: tuple[str, ...] = ()
    """Colours to leave out too, as hexadecimal RGB such as 000000, or transparent."""
    image_size: _Side | tuple[_Side, _Side] = 192
    """The shorter side of the target's images, or their height and width. Images are resized whole."""
    source_image_size: _Side | tuple[_Side, _Side] | None = None
    """The size of the source's images. By default --image-size."""
    channels: Literal[1, 3] = 3
    """1 for grey, 3 for colour."""


@dataclass(frozen=True, eq=False)
class SegmentationData:
    """What `load_segmentation` returns. A label is an index into `classes`, or `IGNORED`."""

    classes: list[str]
    """What stands for each of the source's classes in a mask: a number such as "7", "#804080" or "transparent"."""
    test_classes: list[str]
    """`classes`, and then any that only the test masks have."""
    colours: list[str]
    """Each of `classes` as a colour, if the masks have colours or a palette. Otherwise it is empty."""
    shares: np.ndarray
    """Each class's share of the source's labelled pixels."""
    size: tuple[int, int]
    """The height and width of the target's images and the test images."""
    source: ImageSet
    """The images that have masks."""
    source_labels: ImageSet
    """Their labels, as images of one channel."""
    target: ImageSet | None
    """The images to adapt to."""
    test: ImageSet | None
    """The images to score on."""
    test_labels: ImageSet | None
    """Their labels, each at its mask's own size. Index its `images` with one number at a time."""

    @property
    def training_sets(self) -> dict[str, ImageSet]:
        """By name, for `run.track(**data.training_sets)`."""
        sets = {"source": self.source, "source_labels": self.source_labels}
        return sets | {"target": self.target} if self.target else sets

    def tone_curves(self, strength: float) -> list[list[float]]:
        """For each channel, a rising curve that brings the target's histogram nearer to the source's, for `ToneCurves`.

        Args:
            strength: From 0, which changes nothing, to below 1, which would make the histograms equal.
        """
        if not self.target or not strength:
            return []
        levels, points = np.linspace(-1, 1, 256), np.linspace(-1, 1, _TONE_POINTS)
        curves = []
        for source, target in zip(_ranks(self.source), _ranks(self.target), strict=True):
            matched = np.interp(np.interp(points, levels, target), source, levels)
            matched[[0, -1]] = -1, 1
            curves.append((points + strength * (matched - points)).round(4).tolist())
        return curves

    def source_stream(
        self,
        crop: float = 1.0,
        *,
        flip: bool = False,
        batch_size: int | None = None,
        recolour: Callable[[Tensor], Tensor] = lambda images: images,
    ) -> Callable[[Draw], tuple[Tensor, Tensor]]:
        """A stream of random crops in [-1, 1], each with its labels: N x C x H x W, and N x H x W.

        Args:
            crop: The side of a crop, as a share of the images' shorter side, and at least 32 px. 1 keeps them whole.
            flip: Whether to mirror a random half of them.
            batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
            recolour: A function that changes the images and moves no pixel, such as `ToneCurves.undo`.
        """
        whole = image_stream(self.source, paired_with=self.source_labels.images, batch_size=batch_size)
        size = _crop_size(self.source, crop)

        def stream(draw: Draw) -> tuple[Tensor, Tensor]:
            images, labels = random_crops(whole(draw), size, draw, flip=flip, batch_size=batch_size)
            return recolour(images), labels[:, 0].long()

        return stream

    def target_stream(self, crop: float = 1.0, *, flip: bool = False) -> Callable[[Draw], Tensor]:
        """A stream of random crops of the target, in [-1, 1].

        Args:
            crop: As for `source_stream`.
            flip: As for `source_stream`.
        """
        if not self.target:
            raise UserError("There is no --target to adapt to. Pass one, or use --method source-only.")
        whole, size = image_stream(self.target), _crop_size(self.target, crop)
        return lambda draw: random_crops([whole(draw)], size, draw, flip=flip)[0]


def _ranks(data: ImageSet) -> np.ndarray:
    """For each channel and level, the share of the pixels that are darker, with half of those that are equal."""
    counts = np.zeros((data.channels, 256), np.int64)
    for row in range(0, len(data), math.ceil(len(data) / _LOOKED_AT)):
        counts += [np.bincount(channel.ravel(), minlength=256) for channel in data.images[row]]
    return (counts.cumsum(1) - counts / 2) / counts.sum(1, keepdims=True)


def _crop_size(images: ImageSet, crop: float) -> list[int]:
    sides = np.array(images.images.shape[2:])
    return (sides if crop == 1 else sides.clip(max=max(round(crop * sides.min()), _SMALLEST_CROP))).tolist()


def load_segmentation(settings: SegmentationSettings) -> SegmentationData:
    """Match masks to images by name, find the classes, decode everything once, and print a summary.

    Args:
        settings: Which data to load, and at which sizes.
    """
    settings = _completed(settings)
    source = _Domain.find(settings.source or "", settings.source_masks, settings)
    target = test = None
    if settings.target:
        target = _Domain.find(settings.target, None, replace(settings, mask_column=None))
    if settings.target_test:
        test = _Domain.find(settings.target_test, settings.target_test_masks, settings, is_test=True)
        source, target, test = _kept_apart(source, target, test)
    coding = _Coding(settings, [domain.survey for domain in (source, test) if domain])

    size = (target or source).size_for(settings.image_size)
    source_images = source.images_at(source.size_for(settings.source_image_size or settings.image_size), settings)
    coding.say_what_was_found()
    target_images = target.images_at(size, settings) if target else None
    test_images = test_labels = None
    if test:
        test_images = test.images_at(size, settings, like=target_images or source_images)
        test_labels = test.labels_of(test_images, coding, size=None)

    for_exports = replace(  # so that predict.py can write masks, also with a network of the user's own
        source_images,
        classes=coding.classes,
        export_facts={"masks": {"image_size": size, "colours": coding.colours}},
        value_range=(target_images or source_images).value_range,
        paths=[path for data in (source_images, test_images, test_labels) if data for path in data.paths],
    )
    return SegmentationData(
        classes=coding.classes,
        test_classes=coding.classes + coding.only_in_test,
        colours=coding.colours,
        shares=coding.shares,
        size=size,
        source=for_exports,
        source_labels=source.labels_of(source_images, coding, size=source_images.images.shape[2:]),
        target=target_images,
        test=test_images,
        test_labels=test_labels,
    )


def _kept_apart(
    source: "_Domain", target: "_Domain | None", test: "_Domain"
) -> tuple["_Domain", "_Domain | None", "_Domain | None"]:
    """No picture both trains with its mask and is scored. The rule is that of `load_domains`."""
    trains = stay_in_training(source.name, source.contents, test.contents)
    if target:
        target = target.only(stay_in_training(target.name, target.contents, test.contents))
    is_scored = can_be_scored(test.name, test.contents, [source.contents[trains]])
    return source.only(trains), target, test.only(is_scored) if is_scored.any() else None


def _completed(settings: SegmentationSettings) -> SegmentationSettings:
    names = ("source", "source_masks", "target", "target_test", "target_test_masks")
    if not any(getattr(settings, name) for name in names):
        folder = example_scenes()
        say("There is no --source, so this adapts from bundled clothes on flowers by day to the same at dusk.")
        return replace(settings, **{name: str(folder / name) for name in names})  # type: ignore[arg-type]
    if not settings.source or not (settings.source_masks or settings.mask_column):
        raise UserError("Pass --source with --source-masks: a folder of images, and one of masks with the same names.")
    if bool(settings.target_test) != bool(settings.target_test_masks) and not settings.mask_column:
        raise UserError("--target-test and --target-test-masks go together. Pass both, or neither.")
    return settings


class _Coding:
    """Which values in the masks are classes, and which are ignored. The source's survey comes first."""

    def __init__(self, settings: SegmentationSettings, surveys: list[masks.Survey]) -> None:
        self.by_colour = masks.are_read_by_colour(surveys)
        in_source, in_test = surveys[0].values(self.by_colour), surveys[-1].values(self.by_colour)
        are_colours = max(in_source, default=0) >= masks.COLOUR
        ignored = _ignored_values(settings, surveys, self.by_colour)
        values, others = sorted(in_source.keys() - ignored), sorted(in_test.keys() - in_source.keys() - ignored)
        self.labels = dict.fromkeys(ignored, IGNORED) | {value: label for label, value in enumerate(values + others)}
        self.classes, self.only_in_test, self._ignored = (
            [masks.colour_name(value) if are_colours or value >= masks.COLOUR else str(value) for value in group]
            for group in (values, others, sorted(ignored))
        )
        if not 2 <= len(values) <= masks.MOST_CLASSES - len(others):
            raise UserError(
                f"The masks have {len(values + others):,} class(es) that are not ignored: {some_of(self.classes, 10)}. "
                f"The source needs 2 or more, and the limit is {masks.MOST_CLASSES}.\n"
                "Check --source-masks and --ignore-index, and that no mask was smoothed."
            )
        known = [in_test[value] for value in values if value in in_test]
        if others and (len(known) < 2 or sum(known) <= sum(in_test[value] for value in others)):
            raise UserError(
                f"The test masks have {some_of(self.only_in_test, 10)}, and the source's classes are "
                f"{some_of(self.classes, 10)}.\nWrite both in the same way, and check --ignore-index."
            )
        counts = np.array([in_source[value] for value in values])
        self.shares = counts / counts.sum()
        palette = dict(surveys[0].palette)
        self.colours = self.classes if are_colours else []
        if not self.by_colour and all(value in palette for value in values):
            is_visible = max(palette[value] for value in values) >= _DARK  # a palette may only repeat its indices
            self.colours = [masks.colour_name(palette[value]) for value in values] if is_visible else []

    def say_what_was_found(self) -> None:
        listed = [f"{name} ({share:.1%})" for name, share in zip(self.classes, self.shares, strict=True)]
        say(f"  {len(listed)} classes: {some_of(listed, 30)}\n  ignored: {some_of(self._ignored, 30) or 'nothing'}")
        if self.only_in_test:
            warn(
                f"Only the test masks have {some_of(self.only_in_test, 10)}. Each counts as a class with an IoU of 0. "
                "If it marks pixels without a class, pass it to --ignore-index or --ignore-colour."
            )

    def read_labels(self, open_mask: Callable[[], Image.Image]) -> Image.Image:
        mask, uses = masks.read_mask(open_mask)
        labels = [self.labels[masks.value_of(use, self.by_colour)] for use in uses]
        return Image.fromarray(np.array(labels, np.uint8)[mask])


def _ignored_values(settings: SegmentationSettings, surveys: list[masks.Survey], by_colour: bool) -> set[int]:
    value_of = {use: masks.value_of(use, by_colour) for survey in surveys for use in survey.pixels}
    in_source, present = surveys[0].values(by_colour), set(value_of.values())
    are_colours = any(map(masks.is_colour, in_source))
    if are_colours and set(settings.ignore_index) - present - {-1, *_WHITE}:
        raise UserError("These masks hold colours and no class numbers. Use --ignore-colour, not --ignore-index.")
    ignored = {value for value in present if value < 0 or value in settings.ignore_index}
    colours = {use: masks.colour_name(masks.value_of(use, by_colour=True)).removeprefix("#") for use in value_of}
    for colour in settings.ignore_colour:
        if not (uses := [use for use in colours if colours[use] == colour.lower().removeprefix("#")]):
            known = some_of(sorted(set(colours.values())), 40)
            raise UserError(f"No mask has the --ignore-colour {colour}. They have: {known}.")
        ignored.update(value_of[use] for use in uses)
    if are_colours:  # a palette's void stays void, if its colour is its own
        palette = surveys[0].palette
        indices = {index for index, _ in palette}
        void = set(settings.ignore_index) & set(_WHITE) if settings.ignore_index else _void(indices, indices)
        of_classes = {colour for index, colour in palette if index not in void}
        return ignored | {colour for _, colour in palette if colour not in of_classes}
    return ignored if settings.ignore_index else ignored | _void(in_source, present - {masks.TRANSPARENT})


def _void(in_source: Collection[int], present: set[int]) -> set[int]:
    """Among 0, 1, 2 and so on, white is void. Among 0 and 255, or 0, 128 and 255, it is a class."""
    are_numbered = sum(0 <= value < _DARK for value in in_source) > 1
    return {max(present)} if are_numbered and max(present) in _WHITE else set()


@dataclass(frozen=True)
class _Domain:
    """A source that has been listed, and not yet decoded. An image's mask is its `partner`."""

    images: Source
    mask_files: Source
    items: list[Item]

    @classmethod
    def find(
        cls, name: str, masks_name: str | None, settings: SegmentationSettings, *, is_test: bool = False
    ) -> "_Domain":
        column = None if masks_name else settings.mask_column
        images = mask_files = open_source(name, settings, prefer_test=is_test, partner_column=column)
        items = list(images.read_images().items)
        if masks_name:
            reading = DataSettings(split=settings.split, encoding=settings.encoding)
            mask_files = open_source(masks_name, reading, prefer_test=is_test)
            if images.path and mask_files.path and mask_files.path.is_relative_to(images.path):
                raise UserError(
                    f"The masks in {masks_name} are inside {name}, so they would be read as images too. Give the "
                    "images and the masks a folder each, or use --mask-column for a table."
                )
            items = masks.with_masks(items, list(mask_files.read_images().items), masks_name)
        return cls(images, mask_files, items)

    @property
    def name(self) -> str:
        return self.images.name

    @cached_property
    def survey(self) -> masks.Survey:
        files = [[str(source.path), source.identity] for source in (self.images, self.mask_files)]
        return masks.survey(self.items, [files, vars(self.images.selection)])

    @cached_property
    def _thumbnails(self) -> tuple[np.ndarray, list[str]]:
        return thumbnails_of(self.images)

    @cached_property
    def contents(self) -> Contents:
        """What the readable images show."""
        return Contents.of(np.asarray(self._thumbnails[0]))

    def only(self, is_kept: np.ndarray) -> "_Domain":
        """`is_kept` has an entry for each of `contents`."""
        if is_kept.all():
            return self
        dropped = set(np.array(self._rows_of(self._thumbnails[1]))[~is_kept].tolist())
        items = [item for row, item in enumerate(self.items) if row not in dropped]
        images = replace(self.images, read=lambda: Listing(len(items), items), variant=("without", sorted(dropped)))
        return replace(self, images=images, items=items)

    def _rows_of(self, names: list[str]) -> list[int]:
        return rows_with_names(self.name, names, [item.name for item in self.items])

    def size_for(self, wanted: int | tuple[int, int]) -> Size:
        if not isinstance(wanted, int):
            return wanted[0], wanted[1]
        proportions = self.survey.proportions
        return (wanted, round(wanted * proportions)) if proportions >= 1 else (round(wanted / proportions), wanted)

    def images_at(self, size: Size, settings: DataSettings, like: ImageSet | None = None) -> ImageSet:
        ranges = (like.value_range if like else None, None)
        images, entry = decode_source(self.images, size, settings, ranges, stretch=True)
        summary = f"{self.name}: {len(images):,} image(s), at {size[0]} px high and {size[1]} px wide"
        say(valid_text("\n  ".join([summary, *entry.remarks()])))
        if turned := self.survey.turned:
            warn(
                f"{len(turned):,} image(s) of {self.name} have another EXIF orientation than their masks: "
                f"{some_of(turned)}.\nEach file is turned by its own tag, so a mask without one is taken as drawn on "
                "the upright image. If the masks were drawn on the stored pixels, remove the tags."
            )
        return replace(images, labels=None, classes=None)  # subfolders are no classes here

    def labels_of(self, images: ImageSet, coding: _Coding, size: Size | None) -> ImageSet:
        """The labels of the images that could be decoded."""
        kept = [self.items[row] for row in self._rows_of(images.names)]
        items = [Item(item.name, partial(coding.read_labels, item.partner)) for item in kept if item.partner]
        in_order = replace(
            self.mask_files,
            identity=[self.mask_files.identity, self.images.identity],
            read=lambda: Listing(len(items), items),
            variant=(*self.images.variant, "labels", coding.by_colour, images.names, sorted(coding.labels.items())),
        )
        reading = DataSettings(max_unreadable=0)  # or the labels would no longer line up with the images
        return decode_source(in_order, size, reading, label_map=True, stretch=True)[0]
