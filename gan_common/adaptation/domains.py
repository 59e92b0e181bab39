"""The labelled sources and the unlabelled target of domain adaptation, with their classes matched by name."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

from gan_common._internal.digests import digest
from gan_common._internal.limits import Limits
from gan_common._internal.machine import require_room_for_a_batch
from gan_common._internal.messages import UserError, say, some_of
from gan_common._internal.run_state import current_run
from gan_common.data.held_out import Contents, can_be_scored, contents_of, stay_in_training
from gan_common.data.image_set import TRAINING_ROWS, ImageSet
from gan_common.data.load import DataSettings, ImageFacts, decode_source, describe_images, load_images, open_source
from gan_common.data.sources.listing import NO_LABEL_FILE, Source, distinct_classes, matching_name
from gan_common.settings.fields import added, location
from gan_common.storage.migrations import split_by_position

Value = TypeVar("Value")

_BUNDLED = ("mnist-sample", "uci-digits-train", "uci-digits-test")
_MOST_HELD_OUT = 2000


@dataclass(kw_only=True)
class DomainSettings(DataSettings):
    """Which data to adapt from and to."""

    source: tuple[str, ...] = location(())
    """One or more labelled sources. By default mnist-sample, and then the target is uci-digits-train."""
    target: str | None = location(None)
    """The unlabelled images to adapt to. Any labels that they have are used for reporting alone."""
    target_test: str | None = location(None)
    """Labelled target images to report accuracy on. By default, the target itself if it has labels."""
    target_test_split: str | None = None
    """The split of --target-test to read. By default its test split, if it has one."""
    source_configs: tuple[str, ...] = added(())
    """Each source's Hub config, in place of --data-config. Write auto for a source that needs none of its own."""
    source_splits: tuple[str, ...] = added(())
    """Each source's split, in place of --split. Write auto for a source that needs none of its own."""
    target_config: str | None = added(None)
    """The target's Hub config, in place of --data-config."""
    target_split: str | None = added(None)
    """The target's split, in place of --split."""
    target_test_config: str | None = added(None)
    """The Hub config of --target-test. By default the target's if they are one dataset, and else --data-config."""
    ignore_target_labels: bool = False
    """The target's folders or columns are not classes."""
    source_batch_sizes: tuple[Annotated[int, Limits(1)], ...] = ()
    """Images per step from each source. By default --batch-size, which is also the target's."""
    source_image_sizes: tuple[Annotated[int, Limits(8)], ...] = ()
    """The size of each source's images. By default --image-size, which is also the target's."""
    source_weights: tuple[float, ...] = ()
    """The weight of each source's mean loss. By default they are equal."""
    source_holdout: Annotated[float, Limits(0, 0.5)] = 0.1
    """The share of each source, up to 2,000 images, that is kept out of training to measure accuracy on."""


@dataclass(frozen=True, eq=False)
class Part:
    """The images of one domain that serve one purpose."""

    data: ImageSet
    """All the domain's images."""
    rows: np.ndarray
    """The indices of those that belong to this part."""
    labels: np.ndarray
    """For every image of `data`, an index into `Domains.classes`, or -1."""
    features: np.ndarray | None = None
    """After `with_features`: for every image of `data`, what a frozen backbone makes of it."""

    def features_of_rows(self) -> np.ndarray:
        """The `features` of the images that belong to this part."""
        if self.features is None:
            raise UserError(f"{self.data.source} has no features yet. Use the domains that with_features() returns.")
        return self.features[self.rows]


@dataclass(frozen=True, eq=False)
class Domains:
    """What `load_domains` returns. The lists have an entry for each source."""

    classes: list[str]
    """The names of all the sources' classes."""
    channels: int
    """1 for grey and 3 for colour, in every domain."""
    sources: list[Part]
    """The images to train on."""
    held_out: list[Part]
    """The sources' images that are kept out of training, to measure accuracy on."""
    batch_sizes: list[int]
    """Each source's global batch."""
    weights: list[float]
    """The weight of each source's mean loss."""
    target: Part | None
    """The images to adapt to, without labels, and in an order that does not depend on them."""
    test: Part | None
    """The target images that have a label to report on, and that no source trains on."""
    is_split_by_content: bool = True
    """False in a run that an earlier release began, which keeps the held-out images that it had."""
    value_range: tuple[float, float] | None = None
    """Black and white in test images of more than 8 bits: the target's range, or else a source's."""

    @property
    def paths(self) -> list[Path]:
        """The local files or folders that the domains were read from."""
        return [path for part in (*self.sources, self.target, self.test) if part for path in part.data.paths]

    def source_features(self) -> tuple[np.ndarray, np.ndarray]:
        """After `with_features`: the features and the labels of the training images of every source with a weight."""
        parts = [part for part, weight in zip(self.sources, self.weights, strict=True) if weight]
        features = np.concatenate([part.features_of_rows() for part in parts])
        return features, np.concatenate([part.labels[part.rows] for part in parts])

    def describe(self) -> dict[str, Any]:
        """What identifies this data. A run that tracks it continues only on data with the same description."""
        tests = {"target": self.target, "target test": self.test}
        rows = [part.rows.tolist() for part in (*self.sources, self.target) if part]
        return {
            "classes": self.classes,
            "sources": len(self.sources),
            **{
                f"source {index} {key}": value
                for index, part in enumerate(self.sources)
                for key, value in part.data.describe().items()
            },
            **{f"{name} fingerprint": part and part.data.fingerprint for name, part in tests.items()},
            **({TRAINING_ROWS: digest(rows)} if self.is_split_by_content else {}),
        }


class _Reading(NamedTuple):
    name: str
    settings: DataSettings


@dataclass
class _Loaded:
    data: ImageSet
    settings: DataSettings
    source: Source

    def with_channels(self, channels: int) -> ImageSet:
        if channels == self.data.channels:
            return self.data
        settings = replace(self.settings, channels=cast(Literal[1, 3, 4], channels))
        return decode_source(self.source, self.data.images.shape[2:], settings)[0]

    @cached_property
    def contents(self) -> Contents:
        return contents_of(self.data, self.source)


def load_domains(settings: DomainSettings, image_size: int, batch_size: int) -> Domains:
    """Load the sources and the target, match their classes by name, and print a summary of each.

    All are in colour if any is. Call it after making the `Run`.

    Args:
        settings: Which data to load.
        image_size: The side of the target's images, and of any source that has no size of its own.
        batch_size: The target's global batch, and that of any source that has none of its own.
    """
    readings, target_reading, test_reading = _readings(settings)
    names = [reading.name for reading in readings]
    sizes = _for_each(names, settings.source_image_sizes, image_size, "--source-image-sizes")
    batch_sizes = _for_each(names, settings.source_batch_sizes, batch_size, "--source-batch-sizes")
    weights = _for_each(names, settings.source_weights, 1.0, "--source-weights")
    if not sum(weights):
        raise UserError("--source-weights are all 0. Give at least one source a weight.")

    for size, batch in zip(sizes, batch_sizes, strict=True):
        require_room_for_a_batch(batch, (settings.channels or 1, size, size))

    sets = [_load(reading, size, min_classes=1) for reading, size in zip(readings, sizes, strict=True)]
    classes = distinct_classes(name for loaded in sets for name in _present_classes(loaded.data))
    if len(classes) < 2:
        raise UserError(f"The sources have only the class {classes[0]}, and a classifier needs two. Add another.")
    target_set = target_reading and _load(target_reading, image_size)
    value_range = next(
        (loaded.data.value_range for loaded in [target_set, *sets] if loaded and loaded.data.value_range), None
    )
    if test_reading:
        test_reading = test_reading._replace(settings=replace(test_reading.settings, value_range=value_range))
    test_set = test_reading and _load(test_reading, image_size, prefer_test=True)
    by_position = current_run().holds_out_by_position  # the release that did so took the channels from the sources
    deciding = sets if by_position else [*sets, *filter(None, [target_set, test_set])]
    channels = max(loaded.data.channels for loaded in deciding)
    if any(loaded.data.channels < channels for loaded in deciding):
        say("Some domains are in colour, so the grey ones are read in colour too.")

    sources = [_matched(loaded.with_channels(channels), classes, "") for loaded in sets]
    target = test = None
    if target_set:
        data = target_set.with_channels(channels)
        # Files sort by their class folders, so the order as found would let the labels into the training.
        by_content = np.argsort([zlib.crc32(image) for image in data.images], kind="stable")
        target = Part(data, by_content, np.full(len(data), -1))
        if not settings.ignore_target_labels:
            if data.labels is not None:
                say(
                    f"The {(data.labels >= 0).sum():,} label(s) of the target do not train. To train on some, pass "
                    "those images as one more --source."
                )
            test = _matched(data, classes, f"{data.source}. If they are not classes, pass --ignore-target-labels")
    if test_set:
        test = _matched(test_set.with_channels(channels), classes, test_set.data.source)
        if len(test.rows) < len(test.data):
            raise UserError(
                f"{len(test.data) - len(test.rows):,} image(s) of --target-test {test.data.source} have no label.\n"
                "Put them in folders named like the sources' classes, or give them labels in a table."
            )

    if by_position:
        counts = [min(int(settings.source_holdout * len(part.rows)), _MOST_HELD_OUT) for part in sources]
        rows = [split_by_position(part.rows, count) for part, count in zip(sources, counts, strict=True)]
        held_out = [replace(part, rows=own) for part, (_, own) in zip(sources, rows, strict=True)]
        sources = [replace(part, rows=own) for part, (own, _) in zip(sources, rows, strict=True)]
    else:
        contents = [loaded.contents for loaded in sets]
        sources, held_out = _split_by_content(sources, contents, settings.source_holdout)
        if test_set:  # these were named as test images, so training gives way
            sources = [_without(*pair, test_set.contents) for pair in zip(sources, contents, strict=True)]
            if target and target_set:
                target = _without(target, target_set.contents, test_set.contents)
        if test and len(test.rows) and (scored := test_set or target_set):
            taught = [own[part.rows] for part, own in zip(sources, contents, strict=True)]
            test = replace(test, rows=test.rows[can_be_scored(test.data.source, scored.contents[test.rows], taught)])
    if test and not len(test.rows):
        test = None
    if test and not test_set:
        say("Target accuracy is measured on the images that are adapted to. Pass --target-test to use others.")
    return Domains(
        classes, channels, sources, held_out, batch_sizes, weights, target, test, not by_position, value_range
    )


def describe_domains(settings: DomainSettings) -> list[ImageFacts]:
    """`describe_images` of each source and then of any target, as `load_domains` would read them.

    Args:
        settings: Which data to look at.
    """
    sources, target, _ = _readings(settings)
    facts = []
    for reading in filter(None, [*sources, target]):
        with _naming_the_domain(reading):
            facts.append(describe_images(reading.name, reading.settings))
    return facts


def _readings(settings: DomainSettings) -> tuple[list[_Reading], _Reading | None, _Reading | None]:
    """How to read the sources, the target and the target's test images."""
    names, target_name, test_name = settings.source or _BUNDLED[:1], settings.target, settings.target_test
    if not settings.source and not target_name:
        target_name, test_name = _BUNDLED[1], test_name or _BUNDLED[2]
    configs = _for_each(names, settings.source_configs, "auto", "--source-configs")
    splits = _for_each(names, settings.source_splits, "auto", "--source-splits")
    sources = [_reading(name, settings, *own) for name, *own in zip(names, configs, splits, strict=True)]
    target = test = None
    if settings.label_file != NO_LABEL_FILE:  # a source's ids could fit the target's images by chance
        settings = replace(settings, label_file=None)
    if target_name:
        unlabelled = replace(settings, label_column=None) if settings.ignore_target_labels or test_name else settings
        target = _reading(target_name, unlabelled, settings.target_config, settings.target_split)
    if test_name:
        config = settings.target_test_config or (settings.target_config if test_name == target_name else None)
        test = _reading(test_name, replace(settings, split=None), config, settings.target_test_split)
    return sources, target, test


def _reading(name: str, settings: DataSettings, config: str | None, split: str | None) -> _Reading:
    """A domain's own config and split come before those for all domains."""
    own = {"data_config": config, "split": split}
    changes: dict[str, Any] = {key: value for key, value in own.items() if value not in (None, "auto")}
    return _Reading(name, replace(settings, **changes))


def _load(reading: _Reading, size: int, *, min_classes: int = 0, prefer_test: bool = False) -> _Loaded:
    with _naming_the_domain(reading):
        data = load_images(reading.name, size, reading.settings, min_classes=min_classes, prefer_test=prefer_test)
    return _Loaded(data, reading.settings, open_source(reading.name, reading.settings, prefer_test=prefer_test))


@contextmanager
def _naming_the_domain(reading: _Reading) -> Iterator[None]:
    name, settings = reading
    try:
        yield
    except UserError as error:
        mentions_a_shared_flag = "--data-config" in str(error) or "--split" in str(error)
        chosen = (settings.split, settings.data_config, settings.image_column, settings.label_column)
        if mentions_a_shared_flag or any(chosen):
            raise UserError(
                f"In {name}: {error}\n--split, --data-config and the column flags apply to every domain. For one, use "
                "--source-configs, --source-splits, --target-config, --target-split or their --target-test forms."
            ) from error
        raise UserError(str(error) if name in str(error) else f"In {name}: {error}") from error


def _for_each(sources: Sequence[str], given: Sequence[Value], default: Value, flag: str) -> list[Value]:
    if given and len(given) != len(sources):
        raise UserError(f"{flag} has {len(given)} value(s) for {len(sources)} source(s). Give one for each.")
    return list(given or [default] * len(sources))


def _present_classes(data: ImageSet) -> list[str]:
    if data.labels is None or data.classes is None:
        return []
    return [data.classes[label] for label in np.unique(data.labels) if label >= 0]


def _matched(data: ImageSet, classes: list[str], origin: str) -> Part:
    """The images that have a label, numbered as in `classes`."""
    indices = {matching_name(name): index for index, name in enumerate(classes)}
    if data.labels is None:  # a single folder is no class, unless the sources know its name
        folders = set(indices).intersection(*(matching_name(name).split("/")[:-1] for name in data.names))
        if len(folders) == 1:
            data = replace(data, labels=np.zeros(len(data), np.int64), classes=list(folders))
    if unknown := [name for name in _present_classes(data) if matching_name(name) not in indices]:
        raise UserError(
            f"No source has the class(es) {some_of(unknown, 10)} of {origin}.\n"
            f"Classes are matched by name, so rename or remove them. The sources have: {some_of(classes, 20)}."
        )
    numbers = [indices.get(matching_name(name), -1) for name in data.classes or []]
    renumbered = np.array([*numbers, -1])  # so that -1 stays -1
    labels = np.full(len(data), -1) if data.labels is None else renumbered[data.labels]
    return Part(data, np.flatnonzero(labels >= 0), labels)


def _split_by_content(sources: list[Part], contents: list[Contents], share: float) -> tuple[list[Part], list[Part]]:
    """What trains and what is held out, whatever the run's seed. A picture that one source holds out trains in none."""
    both = list(zip(sources, contents, strict=True))
    held_out = [replace(part, rows=shown.to_hold_out(share, _MOST_HELD_OUT)) for part, shown in both]
    trained = []
    for part, own in both:
        is_held_out = [own.are_in(theirs[other.rows]) for other, theirs in zip(held_out, contents, strict=True)]
        trained.append(replace(part, rows=np.flatnonzero(~np.any(is_held_out, axis=0))))
        if not len(trained[-1].rows):
            raise UserError(
                f"{part.data.source} has too few different images to hold any out. Pass --source-holdout 0."
            )
    return trained, held_out


def _without(part: Part, contents: Contents, test: Contents) -> Part:
    return replace(part, rows=part.rows[stay_in_training(part.data.source, contents[part.rows], test)])
