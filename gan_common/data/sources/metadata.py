"""Reading `metadata.csv` and `metadata.jsonl` as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Sequence
from typing import Any

from gan_common.data.sources.columns import plain_name
from gan_common.data.sources.image_files import is_image_name
from gan_common.data.sources.trees import Tree
from gan_common.messages import UserError, some_of

Row = dict[str, Any]

_LINES_TO_SEARCH = 100
_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "filepath", "path")


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in ("metadata.csv", "metadata.jsonl")


def read_metadata(
    tree: Tree, tables: Sequence[str], images: Sequence[str], file_column: str | None
) -> tuple[list[tuple[str, Row]], list[str]]:
    """Each row's image with its other columns, and a note on the rows whose image is not there."""
    headers = (plain_name(file_column),) if file_column else _FILE_COLUMNS
    exact, loose = set(images), {_loosely(name): name for name in images}
    found, missing = [], []
    for table in tables:
        try:
            text = _decode(tree.read_bytes(table))
            rows = _json_rows(table, text) if table.lower().endswith(".jsonl") else _csv_rows(table, text, headers)
        except (OSError, UnicodeError, csv.Error) as error:
            raise UserError(f"Can't read {table}: {error}. Save it again as UTF-8 text.") from error
        column = next((header for header in headers if rows and header in rows[0]), None)
        if column is None:
            raise UserError(
                f"{table} has no rows under a {headers[0]} column. Add that header, or name yours with --image-column."
            )
        for row in rows:
            written = str(row.pop(column, None) or "").strip().replace("\\", "/")
            name = posixpath.normpath(posixpath.join(posixpath.dirname(table), written))
            name = name.removeprefix(tree.absolute_prefix)
            if image := name if name in exact else loose.get(_loosely(name)):
                found.append((image, row))
            else:
                missing.append(written or "(no name)")
    if not found:
        raise UserError(
            f"None of the files that {tables[0]} names is there: {some_of(missing)}.\n"
            "Write each path, with its extension, relative to the table's folder."
        )
    return found, [
        f"left out {len(missing):,} metadata row(s) with no such image: {some_of(missing)}"
    ] if missing else []


def _loosely(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")  # what Excel means by Latin-1
    return unicodedata.normalize("NFC", text)


def _csv_rows(table: str, text: str, headers: Sequence[str]) -> list[Row]:
    lines = io.StringIO(text, newline=None).readlines()
    found = _find_header(lines[:_LINES_TO_SEARCH], headers)
    if found is None:
        return []
    start, delimiter = found
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header, rows = [plain_name(cell) for cell in next(reader)], []
    for cells in reader:
        unquoted = any(map(str.strip, cells[len(header) :]))
        if unquoted or any(_swallowed_rows(cell, delimiter) for cell in cells):
            problem = "has more cells than the header" if unquoted else "ends a cell whose quote was never closed"
            raise UserError(
                f"Line {start + reader.line_num} of {table} {problem}. Put such text between double quotes."
            )
        if any(map(str.strip, cells)) and list(map(plain_name, cells)) != header:
            rows.append({name: cell.strip() for name, cell in zip(header, cells, strict=False) if name})
    return rows


def _find_header(lines: list[str], headers: Sequence[str]) -> tuple[int, str] | None:
    """The line and delimiter that put most image names under a file column. A title may look like a header too."""
    candidates = []
    for delimiter in ",;\t|":
        table = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        for number, cells in enumerate(table):
            for column in (column for column, cell in enumerate(cells) if plain_name(cell) in headers):
                names = sum(is_image_name(row[column].strip()) for row in table[number + 1 :] if len(row) > column)
                candidates.append((names, number, len(cells), delimiter))
    return (max(candidates)[1], max(candidates)[3]) if candidates else None


def _swallowed_rows(cell: str, delimiter: str) -> bool:
    later_lines = cell.split("\n")[1:]
    return any(is_image_name(part.strip()) for line in later_lines for part in line.split(delimiter))


def _json_rows(table: str, text: str) -> list[Row]:
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                rows.append({plain_name(key): value for key, value in json.loads(line).items()})
            except (ValueError, AttributeError) as error:
                raise UserError(f"Line {number} of {table} is not a JSON object. Write one object per line.") from error
    return rows
