"""Which names are those of splits, and which split is read."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.listing import Selection

_CAMEL_CASE = r"(?-i:(?<=[a-z])(?=[A-Z]))"
_SPLIT = re.compile(
    rf"(?P<prefix>.+([ _=-]|(?P<joined>{_CAMEL_CASE})))?"
    r"(?P<word>(?P<train>train(ing)?)|(?P<test>test(ing)?)|val(id(ation)?)?|dev|eval|unlabell?ed)"
    rf"([ _-]?(set|data|images|\d+)|(?P<suffix>dataset|([ _-]|{_CAMEL_CASE}).+))?",
    re.IGNORECASE,
)
_NO_FRAME = ("", "")


@dataclass(frozen=True)
class SplitName:
    """A name that has a split's word in it, such as `DIV2K_train_HR`."""

    name: str
    word: str
    role: str  # train, test or other
    frame: tuple[str, str]  # what stands before and after the word, less fillers such as `_set`
    rest: str  # the name without the word
    is_usual: bool  # `train` and `seg_train` are, and are preferred to `train_masks`


def split_name(name: str) -> SplitName | None:
    match = _SPLIT.fullmatch(name)
    if match is None:
        return None
    sides = (name[: match.start("word")].strip(" _-"), name[match.end("word") :].strip(" _-"))
    return SplitName(
        name=name,
        word=match["word"].casefold(),
        role=next((role for role in ("train", "test") if match[role]), "other"),
        frame=((match["prefix"] or "").casefold(), (match["suffix"] or "").casefold()),
        rest="_".join(filter(None, sides)),
        is_usual=match["suffix"] is None and match["joined"] is None,
    )


def split_role(path: str) -> str | None:
    """What the first part of a path that names a split says it is for."""
    return next((split.role for split in map(split_name, path.split("/")) if split), None)


def are_splits(names: Collection[str], selection: Selection) -> bool:
    """Splits have names that differ only in the split's word. `train` beside `bus` or `test_tube` is a class."""
    if selection.split and selection.split.casefold() in map(str.casefold, names):
        return True
    known = list(filter(None, map(split_name, names)))
    training = {split.frame for split in known if split.role == "train"}
    held_out = {split.frame for split in known if split.role != "train"}
    are_all_named_so = 1 < len(known) == len(names) and held_out == {_NO_FRAME}  # `train_v2` beside `test`
    return bool(training & held_out) or are_all_named_so


def choose_split(names: Collection[str], selection: Selection) -> tuple[str, list[str]]:
    """The split to read, and a note on the choice."""
    fitting = fitting_splits(names, selection)
    if len(fitting) != 1:
        raise no_such_split(names, selection)
    others = sorted(set(names) - set(fitting))
    return fitting[0], [f"using the split {fitting[0]}, not {', '.join(others)}"] if others else []


def no_such_split(names: Collection[str], selection: Selection) -> UserError:
    kind = "test" if selection.prefer_test else "training"
    problem = f"no split called {selection.split!r}" if selection.split else f"no one {kind} split"
    if not names:
        return UserError(f"The data has {problem}. Leave out --split to use all of it.")
    flags = "--split (for --target-test, --target-test-split)" if selection.prefer_test else "--split"
    return UserError(f"The data has {problem}. Choose one with {flags}: {some_of(sorted(names), 30)}.")


def fitting_splits(names: Collection[str], selection: Selection) -> list[str]:
    wanted = (selection.split or "").casefold()
    if exact := [name for name in names if wanted and name.casefold() == wanted]:
        return exact
    if len(names) == 1 and not wanted:
        return list(names)
    known = list(filter(None, map(split_name, names)))
    roles = ["test", "other"] if selection.prefer_test else ["train"]
    for candidates in ([split for split in known if split.is_usual], known):
        for role in roles:
            if fitting := [
                candidate.name
                for candidate in candidates
                if (candidate.word == wanted if wanted else candidate.role == role)
            ]:
                return fitting
    return []


def could_be_a_split_cell(cell: object) -> bool:
    """Whether a table's cell is empty, or has a split's word and no more."""
    if not isinstance(cell, str):
        return cell is None
    known = split_name(cell)
    return not cell or (known is not None and known.frame == _NO_FRAME)


def choose_split_in_column(cells: Iterable[object], selection: Selection) -> tuple[str | None, list[str]]:
    """The value of a split column to keep, or None to keep every row."""
    names = set(map(str, cells))
    has_training = len(names) > 1 and "train" in map(split_role, names) and not selection.split
    if has_training or are_splits(names, selection):
        return choose_split(names, selection)
    return None, ["using every row, whatever its split column says; choose with --split"] if len(names) > 1 else []
