"""Images in Arrow tables: parquet files, and whatever `datasets` loads."""

import io
import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from gan_common._internal.messages import UserError, first_line
from gan_common.data.sources.image_files import is_image_name, open_image
from gan_common.data.sources.listing import Item, Listing, Selection, fail
from gan_common.data.sources.splits_and_labels import (
    ONE_HOT_NOTE,
    are_splits,
    choose_condition_column,
    choose_label_column,
    choose_split,
    choose_split_in_column,
    class_name,
    find_split_column,
    named_column,
    one_hot_labels,
    split_name,
)
from gan_common.data.sources.trees import Stamp, Tree, stamp, zip_tree

ROWS_AT_ONCE = 64

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Table:
    schema: pa.Schema
    count: int
    rows: Callable[[list[str]], Iterator[dict[str, Any]]]  # of these columns, a few in memory at a time
    row: Callable[[list[str], int], dict[str, Any]]  # these columns of one row
    folder: Path  # what relative image paths start from

    def values(self, column: str) -> Iterator[Any]:
        return (row[column] for row in self.rows([column]))


def dataset_table(dataset: Any, folder: Path) -> Table:
    def rows(columns: list[str]) -> Iterator[dict[str, Any]]:
        for batch in dataset.select_columns(columns).with_format("arrow").iter(ROWS_AT_ONCE):
            yield from batch.to_pylist()

    arrow = dataset.with_format("arrow")

    def row(columns: list[str], number: int) -> dict[str, Any]:
        return arrow[number : number + 1].select(columns).to_pylist()[0]

    return Table(dataset.features.arrow_schema, len(dataset), rows, row, folder)


def splits_in_column(table: Table, selection: Selection) -> set[str]:
    """The values of the split column, if any of them names a split."""
    column = split_column_of(table, selection)
    cells = set(map(str, table.values(column))) if column else set()
    wanted = (selection.split or "").casefold()
    return cells if any(split_name(cell) or (wanted and cell.casefold() == wanted) for cell in cells) else set()


def split_column_of(table: Table, selection: Selection) -> str | None:
    return find_split_column([each.name for each in table.schema if not _is_bulky(each.type)], table.values, selection)


def holds_image_files(table: Table) -> bool:
    """Whether the images are inside the table, not just named by it."""
    cells = [row[column] for column in _image_columns(table) for row in islice(table.rows([column]), ROWS_AT_ONCE)]
    return any(_content_and_path(cell)[0] for cell in cells)


def only_names_zipped_images(table: Table) -> bool:
    column, *others = table.schema.names
    cells = map(_content_and_path, table.values(column))
    return not others and all(not content and str(path).startswith("zip://") for content, path in cells)


def _image_columns(table: Table) -> list[str]:
    """Columns of the type that `datasets` stores images as; failing that, of bytes; failing that, of image paths."""
    some = list(islice(table.rows(table.schema.names), ROWS_AT_ONCE))
    tests: list[Callable[[Any], bool]] = [
        lambda field: pa.types.is_struct(field.type) and {each.name for each in field.type} <= {"bytes", "path"},
        lambda field: any(isinstance(row[field.name], bytes) for row in some),
        lambda field: any(isinstance(row[field.name], str) and is_image_name(row[field.name]) for row in some),
    ]
    return next(filter(None, ([field.name for field in table.schema if test(field)] for test in tests)), [])


def list_table(table: Table, selection: Selection, notes: list[str]) -> Listing:
    names, declared = table.schema.names, declared_classes(table.schema)
    image = _choose_image_column(table, selection.image_column)
    condition = choose_condition_column([name for name in names if name != image], selection)
    partner = selection.partner_column and _choose_image_column(table, selection.partner_column)
    split_column = split_column_of(table, selection)
    taken = image, partner, split_column, condition if selection.embedding_column else None
    label, label_notes = _choose_labels(table, [each for each in declared if each not in taken], taken, selection)
    splits = list(table.values(split_column)) if split_column else []
    split, split_choice = choose_split_in_column(splits, selection)
    classes, files = declared.get(label or ""), _Files(table.folder)
    columns = list(filter(None, {image, label, condition, partner}))
    one_hot = None
    if not (label or declared):
        one_hot = one_hot_labels([each.name for each in table.schema if not _is_bulky(each.type)], table.values)

    def item(number: int, row: dict[str, Any] | None = None) -> Item:
        row = row or table.row(columns, number)
        name = one_hot[number] if one_hot else class_name(row.get(label or ""))
        if classes and name is not None:
            name = classes[int(name)] if 0 <= int(name) < len(classes) else None  # -1 is "no label"
        path = _content_and_path(row[image])[1]
        title = path.removeprefix("zip://").partition("::")[0] if path else f"row {number}"
        open_partner = files.opener(row[partner]) if partner else None
        return Item(
            title, files.opener(row[image]), name, row.get(condition or ""), open_partner, partial(item, number)
        )

    rows = enumerate(table.rows(columns))
    items = (item(number, row) for number, row in rows if split is None or str(splits[number]) == split)
    count = table.count if split is None else list(map(str, splits)).count(split)
    return Listing(
        count,
        items,
        classes,
        notes + split_choice,
        [ONE_HOT_NOTE] if one_hot else label_notes,
        label_column=None if classes else label,
        outside_files=files.stamps,
    )


def _choose_labels(
    table: Table, typed: list[str], taken: tuple[str | None, ...], selection: Selection
) -> tuple[str | None, list[str]]:
    fields = [each for each in table.schema if each.name not in taken]
    scalars = [each.name for each in fields if not _is_bulky(each.type)]
    nested = [each.name for each in fields if pa.types.is_nested(each.type)]
    return choose_label_column(
        scalars,
        typed,
        selection,
        nested,
    )


def _choose_image_column(table: Table, wanted: str | None) -> str:
    if wanted:
        return named_column(table.schema.names, wanted, "--image-column")
    columns = _image_columns(table)
    if len(columns) > 1:
        raise UserError(f"The data has several image columns. Choose one with --image-column: {', '.join(columns)}.")
    if not columns:
        raise UserError(
            f"None of the data's columns ({', '.join(table.schema.names)}) holds image files or their paths. "
            "Cast one to datasets.Image, or name it with --image-column."
        )
    return columns[0]


def declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """The names in each `ClassLabel` column. `datasets` notes them as JSON, and need not be installed to read that."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        name: each.get("names") or [str(number) for number in range(each["num_classes"])]
        for name, each in features.items()
        if name in schema.names and pa.types.is_integer(schema.field(name).type) and each.get("_type") == "ClassLabel"
    }


def _is_bulky(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _content_and_path(cell: Any) -> tuple[bytes | None, str | None]:
    if isinstance(cell, dict):
        return cell.get("bytes"), cell.get("path")
    return cell if isinstance(cell, bytes) else None, cell if isinstance(cell, str) else None


class _Files:
    """Opens the image in a cell: its bytes, its path, or `zip://NAME::ARCHIVE`, as `datasets` names a file in a zip."""

    def __init__(self, folder: Path) -> None:
        self.stamps: dict[str, Stamp] = {}
        self._folder, self._zips = folder, dict[Path, Tree]()

    def opener(self, cell: Any) -> Callable[[], Image.Image]:
        content, path = _content_and_path(cell)
        if content:
            return lambda: open_image(io.BytesIO(content))
        if not path:
            return partial(fail, "the cell holds neither an image file nor a path")
        member, outer = "", path
        if path.startswith("zip://"):
            member, _, outer = path.removeprefix("zip://").partition("::")
        if "://" in outer:
            return partial(fail, f"it is at {outer}, and only files on this machine are read")
        file = (self._folder / outer).absolute()
        if member:
            file = file.resolve()  # it may be reached by a link in a scratch folder
        self.stamps[str(file)] = stamp(file)
        if not member:
            return partial(open_image, file)
        if file not in self._zips:
            self._zips[file] = zip_tree(file, None)
        return partial(self._zips[file].open_image, member)


def list_parquet(folder: Path, names: Sequence[str], selection: Selection) -> Listing:
    """The splits are in a column if it names any, and otherwise in the files' names."""
    first = parquet_table(folder, names[:1])
    in_folders = {cell for name in names for cell in _partition_cells(name).values() if cell}
    if split_column_of(first, selection) or are_splits(in_folders, selection):
        table = parquet_table(folder, names)
        splits = splits_in_column(table, selection)
        if splits:
            if selection.split:
                choose_split(splits, selection)  # refuses one that is not there
            return list_table(table, selection, [])
    chosen, notes = _parquet_split(names, selection)
    return list_table(parquet_table(folder, chosen), selection, notes)


def parquet_table(folder: Path, names: Sequence[str]) -> Table:
    files = {folder / name: _partition_cells(name) for name in names}

    def opened(file: Path, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(file, metadata=metadata, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"Can't read {file} as parquet: {first_line(error)}\nDownload or write it again."
            ) from error

    def rows_of(file: Path, columns: list[str], groups: list[int] | None, skip: int) -> Iterator[dict[str, Any]]:
        from_path = {column: files[file].get(column) for column in columns if column in partitions}
        stored = [column for column in columns if column not in partitions]
        try:
            for batch in opened(file, metadata[file]).iter_batches(ROWS_AT_ONCE, groups, stored):
                yield from (row | from_path for row in batch[skip:].to_pylist())
                skip = max(skip - len(batch), 0)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{file} is damaged: {first_line(error)}\nDownload or write it again.") from error

    def rows(columns: list[str]) -> Iterator[dict[str, Any]]:
        return (each for file in files for each in rows_of(file, columns, None, 0))

    def row(columns: list[str], number: int) -> dict[str, Any]:
        """Parquet can be read only from the start of a row group."""
        place = bisect_right(starts, number) - 1
        file, group = groups[place]
        return next(rows_of(file, columns, [group], number - starts[place]))

    metadata = {file: opened(file).metadata for file in files}
    groups = [(file, group) for file in files for group in range(metadata[file].num_row_groups)]
    starts = list(accumulate((metadata[file].row_group(group).num_rows for file, group in groups), initial=0))
    first, *others = files
    schema = opened(first).schema_arrow
    for file in others:
        other = opened(file).schema_arrow
        if set(other.names) != set(schema.names) or declared_classes(other) != declared_classes(schema):
            raise UserError(f"{first} and {file} have different columns or classes. Pass one of them.")
    partitions = tuple(dict.fromkeys(key for cells in files.values() for key in cells if key not in schema.names))
    for column in partitions:
        schema = schema.append(pa.field(column, pa.string()))
    return Table(schema, starts[-1], rows, row, first.parents[len(files[first])])


def _partition_cells(name: str) -> dict[str, str | None]:
    """A folder `label=cat` is a cell of every row below it. pyarrow's reader would turn `label=007` into 7."""
    pairs = (part.split("=", 1) for part in name.split("/")[:-1] if "=" in part)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}


def _parquet_split(names: Sequence[str], selection: Selection) -> tuple[list[str], list[str]]:
    """The files of one split, going by words in their paths, and a note on the choice."""
    splits: dict[str, list[str]] = defaultdict(list)
    for name in names:
        words = re.split(r"[/._ -]", re.sub(r"[^/]*=[^/]*/", "", name).lower())  # `label=train/` is a cell
        splits[next((word for word in words if split_name(word) or word == selection.split), "unnamed")].append(name)
    chosen, notes = choose_split(splits, selection)
    return splits[chosen], notes
