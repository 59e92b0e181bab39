"""Every reader gives a table, and `select` chooses its images, split, labels and captions."""

import math
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.listing import Item, Listing, Selection
from gan_common.data.sources.splits import are_splits, choose_split_in_column, could_be_a_split_cell

Row = dict[str, Any]
ImageReader = Callable[[Any, int], Item]  # from a cell and the number of its row

IMAGE = "(image)"  # the column of images in a table that we make
ONE_HOT = "one-hot"  # the column that a one-hot table gains, with the name of each row's class

_LABEL_NAMES = ("label", "labels", "class", "class_name", "category", "target")
_CAPTION_NAMES = ("caption", "captions", "text", "prompt", "description", "txt")
_ZERO = re.compile(r"|0([.,]0*)?|false", re.IGNORECASE)
_ONE = re.compile(r"1([.,]0*)?|true", re.IGNORECASE)
_ONE_HOT_NOTE = "labels come from the columns of 0 and 1, of which each row has one 1"


@dataclass(frozen=True)
class Table:
    count: int
    columns: list[str]
    rows: Callable[[list[str]], Iterable[Row]]  # of these columns, with only a few in memory at a time
    row: Callable[[list[str], int], Row]  # these columns of one row
    image_columns: list[str]  # those that look like images
    image_reader: Callable[[str], ImageReader]  # for a column
    nested: Collection[str] = ()  # the columns that have more than one name or number in a cell
    label_columns: Mapping[str, list[str] | None] = field(default_factory=dict)  # as declared, with any class names
    notes: list[str] = field(default_factory=list)  # of the reader, for the summary
    outside_files: dict[str, tuple[int, ...]] = field(default_factory=dict)  # as for a `Listing`
    has_labels: bool = False  # from folders. Only a column that is declared, or has a usual name, replaces them
    is_one_split: bool = False  # the reader has chosen it

    def values(self, column: str) -> Iterator[Any]:
        return (row[column] for row in self.rows([column]))

    @property
    def plain_columns(self) -> list[str]:
        return [column for column in self.columns if column not in self.nested]


def table_of(images: Sequence[Item], rows: Sequence[Row], **more: Any) -> Table:
    """For a reader that knows its images, and has a row for each."""

    def row(columns: list[str], number: int) -> Row:
        return {column: rows[number].get(column) for column in columns}

    def every_row(columns: list[str]) -> Iterator[Row]:
        return map(partial(row, columns), range(len(rows)))

    columns = list(dict.fromkeys(column for row in rows for column in row))
    nested = {column for row in rows for column, cell in row.items() if isinstance(cell, list | dict)}
    return Table(len(rows), columns, every_row, row, [IMAGE], lambda _: lambda _, at: images[at], nested, **more)


def select(table: Table, selection: Selection) -> Listing:
    image = _choose_images(table, selection.image_column)
    partner = selection.partner_column and _choose_images(table, selection.partner_column)
    condition = _choose_condition([column for column in table.columns if column not in (image, partner)], selection)
    split_column = None if table.is_one_split else find_split_column(table.plain_columns, table.values, selection)
    splits = list(map(str, table.values(split_column))) if split_column else []
    split, split_notes = choose_split_in_column(splits, selection)
    are_captions_labels = selection.captions and is_label_name(condition or "") and not table.has_labels
    taken = image, partner, split_column, None if are_captions_labels else condition
    label, label_notes = _choose_labels(table, [column for column in table.columns if column not in taken], selection)
    classes = table.label_columns.get(label or "")
    is_settled = label or table.label_columns or table.has_labels
    one_hot = None if is_settled else one_hot_labels(table.plain_columns, table.values)
    read_image, read_partner = table.image_reader(image), partner and table.image_reader(partner)
    columns = list(filter(None, {image, label, condition, partner}))

    def item(number: int, row: Row | None = None) -> Item:
        row = row or table.row(columns, number)
        found = read_image(row[image], number)
        name = _class_name(row[label], classes) if label else one_hot[number] if one_hot else found.label
        other = read_partner(row[partner or ""], number).open if read_partner else None
        return Item(found.name, found.open, name, row.get(condition or ""), other, partial(item, number))

    rows = enumerate(table.rows(columns))
    items = (item(number, row) for number, row in rows if split is None or splits[number] == split)
    count = table.count if split is None else splits.count(split)
    notes, label_notes = table.notes + split_notes, [_ONE_HOT_NOTE] if one_hot else label_notes
    return Listing(count, items, classes, notes, label_notes, "", None if classes else label, table.outside_files)


def plain_name(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def is_label_name(column: str) -> bool:
    return plain_name(column) in _LABEL_NAMES


def is_caption_name(column: str) -> bool:
    return plain_name(column) in _CAPTION_NAMES


def asked_columns(selection: Selection) -> set[str]:
    named = (selection.label_column, selection.embedding_column, selection.caption_column)
    return {plain_name(column) for column in named if column}


def find_split_column(
    columns: Sequence[str], values: Callable[[str], Iterable[Any]], selection: Selection
) -> str | None:
    """The column called `split`, in any case, or else one that holds only the names of splits."""
    free = [column for column in columns if plain_name(column) != plain_name(selection.label_column or "")]
    if named := [column for column in free if plain_name(column) == "split"]:
        return max(named)  # lower case wins
    for column in free:
        could_be = not is_label_name(column) and all(map(could_be_a_split_cell, values(column)))
        if could_be and are_splits(set(filter(None, values(column))), Selection()):
            return column
    return None


def one_hot_labels(columns: Sequence[str], values: Callable[[str], Iterable[Any]]) -> list[str] | None:
    """For each row, the column that has its 1, if the columns of only 0 and 1 have exactly one 1 in every row."""
    binary = [
        column
        for column in columns
        if all(_ZERO.fullmatch(cell) or _ONE.fullmatch(cell) for cell in map(str, values(column)))
    ]
    labels = []
    for row in zip(*map(values, binary), strict=True):
        ones = [column for column, cell in zip(binary, row, strict=True) if _ONE.fullmatch(str(cell))]
        if len(ones) != 1:
            return None
        labels += ones
    return labels if len(set(labels)) > 1 else None


def _named_column(columns: Sequence[str], wanted: str, flag: str) -> str:
    for column in sorted(columns, key=lambda column: column != wanted):
        if plain_name(column) == plain_name(wanted):
            return column
    raise UserError(f"The data has no column {wanted!r} for {flag}. It has: {', '.join(columns) or 'no others'}.")


def _choose_images(table: Table, wanted: str | None) -> str:
    if wanted:
        return _named_column(table.columns, wanted, "--image-column")
    if len(found := table.image_columns) > 1:
        raise UserError(f"The data has several image columns. Choose one with --image-column: {', '.join(found)}.")
    if not found:
        raise UserError(
            f"None of the data's columns ({', '.join(table.columns)}) holds image files or their paths. "
            "Cast one to datasets.Image, or name it with --image-column."
        )
    return found[0]


def _choose_condition(columns: Sequence[str], selection: Selection) -> str | None:
    """The column of embeddings or of captions, if either is wanted."""
    if selection.embedding_column:
        return _named_column(columns, selection.embedding_column, "--embedding-column")
    if selection.caption_column:
        return _named_column(columns, selection.caption_column, "--caption-column")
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


def _choose_labels(table: Table, free: Sequence[str], selection: Selection) -> tuple[str | None, list[str]]:
    """The column and a note on the choice. It is the one that is declared to hold labels, or has a usual name."""
    nested = [column for column in free if column in table.nested]
    columns = [column for column in free if column not in nested]
    if selection.label_column is not None:
        if plain_name(selection.label_column) in map(plain_name, nested):
            raise UserError(f"Can't use --label-column: {_holds_lists(selection.label_column)}.")
        return _named_column(columns, selection.label_column, "--label-column"), []
    declared = [column for column in columns if column in table.label_columns]
    by_name = [column for name in _LABEL_NAMES for column in declared or columns if plain_name(column) == name]
    candidates = declared or by_name
    if not candidates and (unusable := [name for name in nested if is_label_name(name) or name in table.label_columns]):
        return None, [_holds_lists(unusable[0])]
    if candidates == [ONE_HOT]:
        return ONE_HOT, [_ONE_HOT_NOTE]
    if len(candidates) == 1:
        return candidates[0], [] if by_name else [f"labels come from the column {candidates[0]}"]
    if by_name:
        return by_name[0], [f"labels come from {by_name[0]}; choose with --label-column: {', '.join(candidates)}"]
    offer = f"for labels, choose a column with --label-column: {', '.join(columns)}"
    return None, [offer] if columns and not table.has_labels else []


def _holds_lists(column: str) -> str:
    return (
        f"the column {column} holds lists or records, and a label must be one name or number; add such a column, or "
        f"condition train_cgan.py on its lists of numbers with --embedding-column {shlex.quote(column)}"
    )


def _class_name(cell: Any, classes: list[str] | None) -> str | None:
    """None for a missing label: an empty cell, NaN, or -1 among declared classes."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if classes:
        return classes[cell] if 0 <= cell < len(classes) else None
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() or None
