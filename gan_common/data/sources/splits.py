"""Telling training data from held-out data by the names of folders, files, splits, or a table's `split` column."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from gan_common.data.sources.listing import Selection
from gan_common.messages import UserError

_SPLIT = re.compile(
    r"(?P<prefix>.+[ _-])?((?P<train>train(ing)?)|(?P<test>test(ing)?)|val(id(ation)?)?|dev|eval|unlabell?ed)"
    r"([ _-]?(set|data|images|\d+))?",
    re.IGNORECASE,
)


def is_split_name(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name))


def are_splits(names: Collection[str], selection: Selection) -> bool:
    """`train` beside `bus` is a class. `train` beside `test` is a split, as is `seg_train` beside `seg_test`."""
    if selection.split and selection.split.casefold() in map(str.casefold, names):
        return True
    matches = [match for match in map(_SPLIT.fullmatch, names) if match]
    training, held_out = ({each["prefix"] for each in matches if bool(each["train"]) == side} for side in (True, False))
    return bool(training & held_out) or (1 < len(matches) == len(names) and held_out == {None})


def choose_split(names: Collection[str], selection: Selection) -> tuple[str, list[str]]:
    """The split to read, and a note on the choice."""
    known = [match for match in map(_SPLIT.fullmatch, names) if match]
    if selection.split:
        fitting = [name for name in names if name.casefold() == selection.split.casefold()]
    elif len(names) == 1:
        fitting = list(names)
    elif selection.prefer_test:
        fitting = [each[0] for each in known if each["test"]] or [each[0] for each in known if not each["train"]]
    else:
        fitting = [each[0] for each in known if each["train"]]
    if len(fitting) != 1:
        kind = "test" if selection.prefer_test else "training"
        problem = f"no split called {selection.split!r}" if selection.split else f"no one {kind} split"
        raise UserError(
            f"The data has {problem}. Choose one with --split"
            f"{' (for --target-test, --target-test-split)' * selection.prefer_test}: {', '.join(sorted(names))}."
        )
    others = sorted(set(names) - set(fitting))
    return fitting[0], [f"using the split {fitting[0]}, not {', '.join(others)}"] if others else []


def choose_split_in_column(cells: Iterable[Any], selection: Selection) -> tuple[str | None, list[str]]:
    """The value of a `split` column to keep, or None to keep every row."""
    names = set(map(str, cells))
    if are_splits(names, selection):
        return choose_split(names, selection)
    return None, ["using every row, whatever its split column says; choose with --split"] if len(names) > 1 else []
