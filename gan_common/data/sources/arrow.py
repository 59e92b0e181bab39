"""Images in Arrow tables: parquet files, and whatever `datasets` loads."""

import io
import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from gan_common.data.sources.splits import are_splits, choose_split, split_name
from gan_common.data.sources.table import Row, Table, find_split_column, select
from gan_common.data.sources.trees import Stamp, Tree, stamp, zip_tree

ROWS_AT_ONCE = 64

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def dataset_table(dataset: Any, folder: Path, notes: Sequence[str] = ()) -> Table:
    arrow = dataset.with_format("arrow")

    def rows(columns: list[str]) -> Iterator[Row]:
        for batch in arrow.select_columns(columns).iter(ROWS_AT_ONCE):
            yield from batch.to_pylist()

    def row(columns: list[str], number: int) -> Row:
        return arrow[number : number + 1].select(columns).to_pylist()[0]

    return _table(dataset.features.arrow_schema, len(dataset), rows, row, folder, notes)


def splits_in_column(table: Table, selection: Selection) -> set[str]:
    """The values of the split column, if any of them names a split. A --split that is not among them is refused."""
    column = find_split_column(table.plain_columns, table.values, selection)
    cells = set(map(str, table.values(column))) if column else set()
    wanted = (selection.split or "").casefold()
    if not any(split_name(cell) or (wanted and cell.casefold() == wanted) for cell in cells):
        return set()
    if wanted:
        choose_split(cells, selection)
    return cells


def holds_image_files(folder: Path, name: str) -> bool:
    """Whether the images are inside a parquet file, and not just named by it."""
    table = _parquet_table(folder, [name])
    cells = [cell for column in table.image_columns for cell in islice(table.values(column), ROWS_AT_ONCE)]
    return any(_content_and_path(cell)[0] for cell in cells)


def only_names_zipped_images(table: Table) -> bool:
    column, *others = table.columns
    cells = map(_content_and_path, table.values(column))
    return not others and all(not content and str(path).startswith("zip://") for content, path in cells)


def _table(
    schema: pa.Schema,
    count: int,
    rows: Callable[[list[str]], Iterator[Row]],
    row: Callable[[list[str], int], Row],
    folder: Path,
    notes: Sequence[str],
) -> Table:
    """Relative paths to images start from `folder`."""
    files, images = _Files(folder), _image_columns(schema, list(islice(rows(schema.names), ROWS_AT_ONCE)))
    nested = [field.name for field in schema if _is_bulky(field.type)]
    declared = _declared_classes(schema)
    return Table(count, schema.names, rows, row, images, lambda _: files.item, nested, declared, [*notes], files.stamps)


def _image_columns(schema: pa.Schema, some: list[Row]) -> list[str]:
    """Columns of the type that `datasets` stores images as; failing that, of bytes; failing that, of image paths."""
    tests: list[Callable[[Any], bool]] = [
        lambda field: pa.types.is_struct(field.type) and {part.name for part in field.type} <= {"bytes", "path"},
        lambda field: any(isinstance(row[field.name], bytes) for row in some),
        lambda field: any(isinstance(row[field.name], str) and is_image_name(row[field.name]) for row in some),
    ]
    return next(filter(None, ([field.name for field in schema if test(field)] for test in tests)), [])


def _declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """The names in each `ClassLabel` column. `datasets` notes them as JSON, and need not be installed to read that."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        name: feature.get("names") or [str(number) for number in range(feature["num_classes"])]
        for name, feature in features.items()
        if name in schema.names
        and pa.types.is_integer(schema.field(name).type)
        and feature.get("_type") == "ClassLabel"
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

    def item(self, cell: Any, number: int) -> Item:
        content, path = _content_and_path(cell)
        name = path.removeprefix("zip://").partition("::")[0] if path else f"row {number}"
        return Item(name, self._opener(content, path))

    def _opener(self, content: bytes | None, path: str | None) -> Callable[[], Image.Image]:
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
    first = _parquet_table(folder, names[:1])
    in_folders = {cell for name in names for cell in _partition_cells(name).values() if cell}
    if find_split_column(first.plain_columns, first.values, selection) or are_splits(in_folders, selection):
        table = _parquet_table(folder, names)
        if splits_in_column(table, selection):
            return select(table, selection)
    return select(_parquet_table(folder, *_parquet_split(names, selection)), selection)


def _parquet_table(folder: Path, names: Sequence[str], notes: Sequence[str] = ()) -> Table:
    """`pyarrow.dataset` would be shorter, but it reads ahead without limit, until a whole file is in memory."""
    files = {folder / name: _partition_cells(name) for name in names}

    def opened(file: Path, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(file, metadata=metadata, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"Can't read {file} as parquet: {first_line(error)}\nDownload or write it again."
            ) from error

    def rows_of(file: Path, columns: list[str], groups: list[int] | None, skip: int) -> Iterator[Row]:
        from_path = {column: files[file].get(column) for column in columns if column in partitions}
        stored = [column for column in columns if column not in partitions]
        try:
            for batch in opened(file, metadata[file]).iter_batches(ROWS_AT_ONCE, groups, stored):
                yield from (row | from_path for row in batch[skip:].to_pylist())
                skip = max(skip - len(batch), 0)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{file} is damaged: {first_line(error)}\nDownload or write it again.") from error

    def rows(columns: list[str]) -> Iterator[Row]:
        return (found for file in files for found in rows_of(file, columns, None, 0))

    def row(columns: list[str], number: int) -> Row:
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
        if set(other.names) != set(schema.names) or _declared_classes(other) != _declared_classes(schema):
            raise UserError(f"{first} and {file} have different columns or classes. Pass one of them.")
    partitions = tuple(dict.fromkeys(key for cells in files.values() for key in cells if key not in schema.names))
    for column in partitions:
        schema = schema.append(pa.field(column, pa.string()))
    return _table(schema, starts[-1], rows, row, first.parents[len(files[first])], notes)


def _partition_cells(name: str) -> dict[str, str | None]:
    """A folder `label=cat` is a cell of every row below it."""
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
