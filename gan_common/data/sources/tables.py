"""Images in Arrow tables: parquet files, and whatever `datasets` loads."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from gan_common.data.sources.columns import choose_label_column, class_name, named_column
from gan_common.data.sources.image_files import is_image_name, open_image
from gan_common.data.sources.listing import Item, Listing, Selection
from gan_common.data.sources.splits import choose_split, choose_split_in_column, is_split_name
from gan_common.data.sources.trees import stamp
from gan_common.messages import UserError, first_line

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Table:
    schema: pa.Schema
    count: int
    rows: Callable[[list[str]], Iterator[dict[str, Any]]]  # of these columns, a few in memory at a time
    folder: Path  # what relative image paths start from


def parquet_table(files: Sequence[Path]) -> Table:
    def opened(file: Path) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"Can't read {file} as parquet: {first_line(error)}\nDownload or write it again."
            ) from error

    def rows(columns: list[str]) -> Iterator[dict[str, Any]]:
        for file in files:
            try:
                for batch in opened(file).iter_batches(_ROWS_AT_ONCE, columns=columns):
                    yield from batch.to_pylist()
            except (pa.ArrowException, OSError) as error:
                raise UserError(f"{file} is damaged: {first_line(error)}\nDownload or write it again.") from error

    schema = opened(files[0]).schema_arrow
    for file in files[1:]:
        other = opened(file).schema_arrow
        if set(other.names) != set(schema.names) or _declared_classes(other) != _declared_classes(schema):
            raise UserError(f"{files[0]} and {file} have different columns or classes. Pass one of them.")
    return Table(schema, sum(opened(file).metadata.num_rows for file in files), rows, files[0].parent)


def dataset_table(dataset: Any, folder: Path) -> Table:
    def rows(columns: list[str]) -> Iterator[dict[str, Any]]:
        for batch in dataset.select_columns(columns).with_format("arrow").iter(_ROWS_AT_ONCE):
            yield from batch.to_pylist()

    return Table(dataset.features.arrow_schema, len(dataset), rows, folder)


def parquet_split(names: Sequence[str], selection: Selection) -> tuple[list[str], list[str]]:
    """The files of one split, going by words in their paths, and a note on the choice."""
    splits: dict[str, list[str]] = defaultdict(list)
    for name in names:
        words = re.split(r"[/._ -]", name.lower())
        splits[next((word for word in words if is_split_name(word) or word == selection.split), "unnamed")].append(name)
    chosen, notes = choose_split(splits, selection)
    return splits[chosen], notes


def holds_image_files(table: Table) -> bool:
    """Whether the images are inside the table, not just named by it."""
    cells = [row[column] for column in _image_columns(table) for row in islice(table.rows([column]), _ROWS_AT_ONCE)]
    return any(_content_and_path(cell)[0] for cell in cells)


def _image_columns(table: Table) -> list[str]:
    """Columns of the type that `datasets` stores images as; failing that, of bytes; failing that, of image paths."""
    some = list(islice(table.rows(table.schema.names), _ROWS_AT_ONCE))
    tests: list[Callable[[Any], bool]] = [
        lambda field: pa.types.is_struct(field.type) and {each.name for each in field.type} <= {"bytes", "path"},
        lambda field: any(isinstance(row[field.name], bytes) for row in some),
        lambda field: any(isinstance(row[field.name], str) and is_image_name(row[field.name]) for row in some),
    ]
    return next(filter(None, ([field.name for field in table.schema if test(field)] for test in tests)), [])


def list_table(table: Table, selection: Selection, notes: list[str]) -> Listing:
    def values(column: str) -> list[Any]:
        return [row[column] for row in table.rows([column])]

    names, declared = table.schema.names, _declared_classes(table.schema)
    image = _choose_image_column(table, selection.image_column)
    embedding = selection.embedding_column and named_column(names, selection.embedding_column, "--embedding-column")
    scalars = [field.name for field in table.schema if field.name not in (image, "split") and not _is_bulky(field.type)]
    label, label_choice = choose_label_column(scalars, list(declared), values, selection.label_column)
    splits = values("split") if "split" in names else []
    split, split_choice = choose_split_in_column(splits, selection)
    classes, outside_files = declared.get(label or ""), []

    def items() -> Iterator[Item]:
        for number, row in enumerate(table.rows(list(filter(None, {image, label, embedding})))):
            if split is not None and str(splits[number]) != split:
                continue
            content, path = _content_and_path(row[image])
            file = (table.folder / path).absolute() if path and not content else None
            if file:
                outside_files.append((str(file), stamp(file)))
            name = class_name(row[label]) if label else None
            if classes and name is not None:
                name = classes[int(name)] if 0 <= int(name) < len(classes) else None  # -1 is "no label"
            yield Item(path or f"row {number}", partial(_open_cell, content, file), name, row.get(embedding or ""))

    count = table.count if split is None else list(map(str, splits)).count(split)
    return Listing(count, items(), classes, notes + split_choice + label_choice, outside_files)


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


def _declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    from datasets import ClassLabel, Features

    if b"huggingface" not in (schema.metadata or {}):
        return {}
    features = Features.from_arrow_schema(schema)
    return {name: feature.names for name, feature in features.items() if isinstance(feature, ClassLabel)}


def _is_bulky(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _content_and_path(cell: Any) -> tuple[bytes | None, str | None]:
    if isinstance(cell, dict):
        return cell.get("bytes"), cell.get("path")
    return cell if isinstance(cell, bytes) else None, cell if isinstance(cell, str) else None


def _open_cell(content: bytes | None, path: Path | None) -> Image.Image:
    if content:
        return open_image(io.BytesIO(content))
    if path:
        return open_image(path)
    raise ValueError("the cell holds neither an image file nor a path")
