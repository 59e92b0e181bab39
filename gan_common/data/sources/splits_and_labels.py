"""Which split is read and which column has the labels, by the names of folders, files and columns."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.listing import ALL_SPLITS, Selection

_LABEL_NAMES = ("label", "labels", "class", "class_name", "category", "target")
_CAPTION_NAMES = ("caption", "captions", "text", "prompt", "description", "txt")
_ZERO, _ONE = (re.compile(each, re.IGNORECASE) for each in (r"|0([.,]0*)?|false", r"1([.,]0*)?|true"))

ONE_HOT = "one-hot"  # the column that a one-hot table gains, with the name of each row's class
ONE_HOT_NOTE = "labels come from the columns of 0 and 1, of which each row has one 1"

Folder = tuple[str, ...]

_CAMEL_CASE = r"(?-i:(?<=[a-z])(?=[A-Z]))"
_SPLIT = re.compile(
    rf"(?P<prefix>.+([ _=-]|(?P<joined>{_CAMEL_CASE})))?"
    r"(?P<word>(?P<train>train(ing)?)|(?P<test>test(ing)?)|val(id(ation)?)?|dev|eval|unlabell?ed)"
    rf"([ _-]?(set|data|images|\d+)|(?P<suffix>dataset|([ _-]|{_CAMEL_CASE}).+))?",
    re.IGNORECASE,
)
_NO_FRAME = ("", "")


def plain_name(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def is_label_name(column: str) -> bool:
    return plain_name(column) in _LABEL_NAMES


def named_column(columns: Sequence[str], wanted: str, flag: str) -> str:
    for column in sorted(columns, key=lambda column: column != wanted):
        if plain_name(column) == plain_name(wanted):
            return column
    raise UserError(f"The data has no column {wanted!r} for {flag}. It has: {', '.join(columns) or 'no others'}.")


def asked_columns(selection: Selection) -> set[str]:
    named = (selection.label_column, selection.embedding_column, selection.caption_column)
    return {plain_name(each) for each in named if each}


def is_caption_name(column: str) -> bool:
    return plain_name(column) in _CAPTION_NAMES


def choose_condition_column(columns: Sequence[str], selection: Selection) -> str | None:
    """The column of embeddings or of captions, if either is wanted."""
    if selection.embedding_column:
        return named_column(columns, selection.embedding_column, "--embedding-column")
    if selection.caption_column:
        return named_column(columns, selection.caption_column, "--caption-column")
    if not selection.captions:
        return None
    usual = list(filter(is_caption_name, columns))
    if len(usual) == 1:
        return usual[0]
    if columns:
        raise UserError(f"Choose the column of captions with --caption-column: {some_of(usual or columns, 20)}.")
    raise UserError(
        "The data has no captions. Write each in a .txt with its image's name, such as 1.txt beside 1.jpg, or in a "
        "metadata.csv with the columns file_name and text."
    )


def choose_label_column(
    columns: Sequence[str],
    typed: Sequence[str],
    selection: Selection,
    nested: Sequence[str] = (),
) -> tuple[str | None, list[str]]:
    """The column and a note on the choice. It is the one that is declared to hold labels, or has a usual name.

    `nested` are further columns, which hold more than one value in a cell.
    """
    if selection.label_column is not None:
        if plain_name(selection.label_column) in map(plain_name, nested):
            raise UserError(f"Can't use --label-column: {_holds_lists(selection.label_column)}.")
        return named_column(columns, selection.label_column, "--label-column"), []
    by_name = [each for name in _LABEL_NAMES for each in typed or columns if plain_name(each) == name]
    if not typed and not by_name and (unusable := list(filter(is_label_name, nested))):
        return None, [_holds_lists(unusable[0])]
    candidates = list(typed) or by_name
    if candidates == [ONE_HOT]:
        return ONE_HOT, [ONE_HOT_NOTE]
    if len(candidates) == 1:
        return candidates[0], [] if by_name else [f"labels come from the column {candidates[0]}"]
    if by_name:
        return by_name[0], [f"labels come from {by_name[0]}; choose with --label-column: {', '.join(candidates)}"]
    return None, [f"for labels, choose a column with --label-column: {', '.join(columns)}"] if columns else []


def one_hot_labels(columns: Sequence[str], values: Callable[[str], Iterable[Any]]) -> list[str] | None:
    """For each row, the column that has its 1, if the columns of only 0 and 1 have exactly one 1 in every row."""
    binary = [
        each
        for each in columns
        if all(_ZERO.fullmatch(cell) or _ONE.fullmatch(cell) for cell in map(str, values(each)))
    ]
    labels = []
    for row in zip(*map(values, binary), strict=True):
        ones = [each for each, cell in zip(binary, row, strict=True) if _ONE.fullmatch(str(cell))]
        if len(ones) != 1:
            return None
        labels += ones
    return labels if len(set(labels)) > 1 else None


def _holds_lists(column: str) -> str:
    return (
        f"the column {column} holds lists or records, and a label must be one name or number; add such a column, or "
        f"condition train_cgan.py on its lists of numbers with --embedding-column {shlex.quote(column)}"
    )


def class_name(value: Any, column: str = "label") -> str | None:
    """None for a missing label: an empty cell or NaN."""
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"A label must be one name or number, not {value!r:.60}. Choose another --label-column, or condition "
            f"train_cgan.py on lists of numbers with --embedding-column {shlex.quote(column)}."
        )
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip() or None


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
    return next((each.role for each in map(split_name, path.split("/")) if each), None)


def are_splits(names: Collection[str], selection: Selection) -> bool:
    """Splits have names that differ only in the split's word. `train` beside `bus` or `test_tube` is a class."""
    if selection.split and selection.split.casefold() in map(str.casefold, names):
        return True
    known = list(filter(None, map(split_name, names)))
    training = {each.frame for each in known if each.role == "train"}
    held_out = {each.frame for each in known if each.role != "train"}
    are_all_named_so = 1 < len(known) == len(names) and held_out == {_NO_FRAME}  # `train_v2` beside `test`
    return bool(training & held_out) or are_all_named_so


def select_split_folders(images: list[str], selection: Selection) -> tuple[dict[str, Folder], list[str] | None]:
    """The images of one split, each with its folder less the split's name, and notes. Those are None without splits."""
    folders = {name: tuple(name.split("/")[:-1]) for name in images}
    children: dict[Folder, set[str]] = defaultdict(set)
    for folder in set(folders.values()):
        for level, name in enumerate(folder):
            children[folder[:level]].add(name)
    choices: dict[Folder, dict[str, Folder]] = {}
    notes: list[str] = []
    for parent, names in sorted(children.items()):
        is_in_a_split = any(parent[:level] in choices for level in range(len(parent)))
        divided = {name for name in names if (*parent, name) in children}
        is_off = selection.takes_all and selection.split not in names  # a split may be called `all`
        if not is_in_a_split and not is_off and _are_split_folders(names, divided, selection):
            choices[parent], choice = _choose_folders(names, selection)
            notes += [note for note in choice if note not in notes]
    if not choices:
        return folders, None
    kept, beside = {}, []
    for name, folder in folders.items():
        depth = next((depth for depth in range(len(folder) + 1) if folder[:depth] in choices), None)
        if depth is None and not selection.split:
            kept[name] = folder
        elif depth is None or depth == len(folder):
            beside.append(name)
        elif (part := choices[folder[:depth]].get(folder[depth])) is not None:
            kept[name] = folder[:depth] + part + folder[depth + 1 :]
    if beside:
        notes.append(f"left out {len(beside):,} image(s) outside the split folders: {some_of(beside)}")
    return kept, notes


def _are_split_folders(names: set[str], divided: set[str], selection: Selection) -> bool:
    """`divided` are those that have subfolders. Folders that could as well be classes are refused."""
    known = list(filter(None, map(split_name, sorted(names))))
    training = [each.name for each in known if each.role == "train"]
    if selection.split or not training:
        return are_splits(names, selection)
    if len(known) == len(names):
        is_clear = are_splits(names, selection)
        is_plausible = len(training) < len(known) and not any(each.frame[0] for each in known)
    else:
        is_plausible = are_splits(names - {each.name for each in known if each.word.startswith("unlabel")}, selection)
        is_clear = is_plausible and bool(divided.intersection(training))
    if is_plausible and not is_clear:
        raise UserError(
            f"The folders {some_of(sorted(names), 10)} may be splits or classes. Choose one reading:\n"
            f"  --split {training[0] if len(training) == 1 else 'train'} reads only the training images\n"
            f"  --split {ALL_SPLITS} reads them all, as classes"
        )
    return is_clear


def choose_split(names: Collection[str], selection: Selection) -> tuple[str, list[str]]:
    """The split to read, and a note on the choice."""
    fitting = _fitting(names, selection)
    if len(fitting) != 1:
        raise no_such_split(names, selection)
    others = sorted(set(names) - set(fitting))
    return fitting[0], [f"using the split {fitting[0]}, not {', '.join(others)}"] if others else []


def _choose_folders(names: Collection[str], selection: Selection) -> tuple[dict[str, Folder], list[str]]:
    """The folders to read, each with what its name still says: `trainA` and `trainB` are parts A and B of one split."""
    parts = list(filter(None, map(split_name, sorted(_fitting(names, selection)))))
    if len(parts) < 2 or any(each.is_usual for each in parts):
        chosen, notes = choose_split(names, selection)
        return {chosen: ()}, notes
    taken: dict[str, Folder] = {each.name: (each.rest,) for each in parts}
    others = sorted(set(names) - set(taken))
    return taken, [f"using {some_of(list(taken), 10)}, not {some_of(others, 10)}"]


def no_such_split(names: Collection[str], selection: Selection) -> UserError:
    kind = "test" if selection.prefer_test else "training"
    problem = f"no split called {selection.split!r}" if selection.split else f"no one {kind} split"
    if not names:
        return UserError(f"The data has {problem}. Leave out --split to use all of it.")
    flags = "--split (for --target-test, --target-test-split)" if selection.prefer_test else "--split"
    return UserError(f"The data has {problem}. Choose one with {flags}: {some_of(sorted(names), 30)}.")


def _fitting(names: Collection[str], selection: Selection) -> list[str]:
    wanted = (selection.split or "").casefold()
    if exact := [name for name in names if wanted and name.casefold() == wanted]:
        return exact
    if len(names) == 1 and not wanted:
        return list(names)
    known = list(filter(None, map(split_name, names)))
    roles = ["test", "other"] if selection.prefer_test else ["train"]
    for candidates in ([each for each in known if each.is_usual], known):
        for role in roles:
            if fitting := [each.name for each in candidates if (each.word == wanted if wanted else each.role == role)]:
                return fitting
    return []


def find_split_column(
    columns: Sequence[str], values: Callable[[str], Iterable[Any]], selection: Selection
) -> str | None:
    """The column called `split`, in any case, or else one that holds only the names of splits."""
    free = [column for column in columns if plain_name(column) != plain_name(selection.label_column or "")]
    if named := [column for column in free if plain_name(column) == "split"]:
        return max(named)  # lower case wins
    for column in free:
        if is_label_name(column) or not all(_could_name_a_split(cell) for cell in values(column)):
            continue
        if are_splits(set(filter(None, values(column))), Selection()):
            return column
    return None


def _could_name_a_split(cell: Any) -> bool:
    if not isinstance(cell, str):
        return cell is None
    known = split_name(cell)
    return not cell or (known is not None and known.frame == _NO_FRAME)


def choose_split_in_column(cells: Iterable[Any], selection: Selection) -> tuple[str | None, list[str]]:
    """The value of a split column to keep, or None to keep every row."""
    names = set(map(str, cells))
    has_training = len(names) > 1 and "train" in map(split_role, names) and not selection.split
    if has_training or are_splits(names, selection):
        return choose_split(names, selection)
    return None, ["using every row, whatever its split column says; choose with --split"] if len(names) > 1 else []
