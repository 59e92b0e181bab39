"""CSV and JSON tables and lists of images, as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.image_files import IMAGE_SUFFIXES, is_image_name, open_image
from gan_common.data.sources.listing import LIST_SUFFIXES, Item, Listing, Selection, Source
from gan_common.data.sources.table import (
    ONE_HOT,
    Row,
    asked_columns,
    is_caption_name,
    is_label_name,
    one_hot_labels,
    plain_name,
    select,
    table_of,
)
from gan_common.data.sources.trees import stamp

_LINES_TO_SEARCH = 100
_LONGEST_CELL = 2**31 - 1  # the csv module's own limit is too small for an embedding
_LIST_LINE = re.compile(
    rf"""["']?(?P<path>.+?({"|".join(map(re.escape, IMAGE_SUFFIXES))}))["']?([\s,;|]+(?P<rest>.*))?""", re.IGNORECASE
)

_PATHS_TO_TRY = 100


def decode_text(name: str, content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The text, and a note if its encoding is in doubt."""
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    notes = []
    try:
        text = content.decode(encoding or ("utf-16" if is_utf_16 else "utf-8"))
    except UnicodeError as error:
        if encoding or is_utf_16:
            raise UserError(f"Can't read {name}: {error}. Name its encoding with --encoding.") from error
        text = content.decode("cp1252", errors="replace")  # what Excel means by Latin-1
        notes.append(
            f"{name} is not UTF-8 and was read as Western European (cp1252); "
            "if names look garbled, name its encoding, as in --encoding cp1251"
        )
    return text.removeprefix("\ufeff"), notes


def table_rows(
    name: str, text: str, is_header: Callable[[str], bool], names_image: Callable[[str], bool], selection: Selection
) -> list[Row]:
    """`is_header` knows the headers that a file column may have, and `names_image` knows its cells.

    Columns that have a meaning get their plain names, and others stay as written. A one-hot table gains `ONE_HOT`.
    """
    rows = _rows_as_written(name, unicodedata.normalize("NFC", text), is_header, names_image)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if not any(map(is_label_name, columns)):
        labels = one_hot_labels(columns, lambda column: (row.get(column) for row in rows))
        for row, label in zip(rows, labels or [], strict=False):
            row[ONE_HOT] = label
    known = {"split", *asked_columns(selection), plain_name(selection.partner_column or "")}
    plain = {column: plain_name(column) for column in columns}
    plain = {
        column: new
        for column, new in plain.items()
        if new in known or is_header(new) or is_label_name(new) or is_caption_name(new)
    }
    return [{plain.get(column, column): cell for column, cell in row.items()} for row in rows]


def _rows_as_written(
    name: str, text: str, is_header: Callable[[str], bool], names_image: Callable[[str], bool]
) -> list[Row]:
    lower = name.lower()
    if lower.endswith(".jsonl"):
        return _json_lines(name, text)
    if lower.endswith(".json"):
        rows = stylegan_rows(text)
        if rows is None:
            raise UserError(f'{name} does not hold {{"labels": [[path, label], ...]}}. Save it so, or as CSV.')
        return rows
    if lower.endswith(LIST_SUFFIXES):
        return list_rows(text)[0]
    try:
        return _csv_rows(name, text, is_header, names_image)
    except csv.Error as error:
        raise UserError(f"Can't read {name}: {error}. Save it again as CSV.") from error


def stylegan_rows(content: str | bytes) -> list[Row] | None:
    """The rows of StyleGAN's `dataset.json`. None if the file is some other program's."""
    try:
        labels = json.loads(content)["labels"]
    except (ValueError, KeyError, TypeError):
        return None
    if labels is None:
        return []
    if not isinstance(labels, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in labels):
        return None
    return [{"file_name": name, "label": label} for name, label in labels]


def list_rows(text: str) -> tuple[list[Row], list[str]]:
    """The rows of a list with an image's path and perhaps its label on each line, and the lines that are not such."""
    lines = [line.strip() for line in io.StringIO(text, newline=None) if line.strip(" \t\n,;")]
    matches = [None if line.startswith("#") else _LIST_LINE.fullmatch(line) for line in lines]
    pairs = [(match["path"], _unquoted((match["rest"] or "").strip(" \t,;"))) for match in matches if match]
    others = [line for line, match in zip(lines, matches, strict=True) if not match]
    # In CelebA's lists, the line before the first image names the numbers that follow each, and may name the path.
    start = next((number for number, match in enumerate(matches) if match), 0)
    header = lines[start - 1].split() if start else []
    if header and len(header) == len(pairs[0][1].split()) + 1:
        del header[0]
    if len(header) > 1 and all(_are_numbers(rest.split(), len(header)) for _, rest in pairs):
        rows = [{"file_name": path, **dict(zip(header, rest.split(), strict=True))} for path, rest in pairs]
        return rows, others[start:]
    # Several words may be a caption or a box, so they are labels only as any other column would be.
    column = "label" if all(len(rest.split()) < 2 for _, rest in pairs) else "text"
    rows = [{"file_name": path, column: rest} if rest else {"file_name": path} for path, rest in pairs]
    return rows, others


def _unquoted(text: str) -> str:
    """Quote marks around the whole text are the file's, and any others are the text's own."""
    if match := re.fullmatch(r'"((?:[^"]|"")*)"|\'([^\']*)\'', text):
        return (match[1].replace('""', '"') if match[1] else match[2] or "").strip()
    return text


def _are_numbers(words: list[str], count: int) -> bool:
    return len(words) == count and all(word.removeprefix("-").isdigit() for word in words)


def _csv_rows(name: str, text: str, is_header: Callable[[str], bool], names_image: Callable[[str], bool]) -> list[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    lines = io.StringIO(text, newline=None).readlines()
    found = _find_header(lines[:_LINES_TO_SEARCH], is_header, names_image)
    if found is None:
        return []
    start, delimiter = found
    text = _with_typed_quotes_kept("".join(lines[start:]), delimiter)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header, rows = [cell.strip() for cell in next(reader)], []
    plain_header = list(map(plain_name, header))
    for cells in reader:
        unquoted = any(map(str.strip, cells[len(header) :]))
        is_file = is_image_name if any(is_image_name(cell.strip()) for cell in cells) else names_image
        if unquoted or any(_swallowed_rows(cell, delimiter, is_file) for cell in cells):
            problem = "has more cells than the header" if unquoted else "opens a quote that is never closed"
            line = start + reader.line_num - sum(cell.removesuffix("\n").count("\n") for cell in cells)
            raise UserError(f"Line {line} of {name} {problem}. Put such text between double quotes.")
        if any(map(str.strip, cells)) and list(map(plain_name, cells)) != plain_header:
            rows.append({column: cell.strip() for column, cell in zip(header, cells, strict=False) if column})
    return rows


def _with_typed_quotes_kept(text: str, delimiter: str) -> str:
    """Quotes each cell such as `"Peace" rose`, from which the csv module would drop the marks without a word."""
    end = re.escape(delimiter) + r"\n"
    cell = rf"""(?<![^{end}]) *(?:"[^"]*(?:""[^"]*)*" *(?![^{end}])|(?P<typed>"[^"\n]*"[^{end}]*))"""
    return re.sub(
        cell, lambda match: '"' + match["typed"].replace('"', '""') + '"' if match["typed"] else match[0], text
    )


def _find_header(
    lines: list[str], is_header: Callable[[str], bool], names_image: Callable[[str], bool]
) -> tuple[int, str] | None:
    """The line and delimiter that put most image names under a file column. A title may look like a header too."""
    candidates = []
    for delimiter in ",;\t|":
        table = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        for number, cells in enumerate(table):
            for column in (column for column, cell in enumerate(cells) if is_header(plain_name(cell))):
                names = sum(names_image(row[column].strip()) for row in table[number + 1 :] if len(row) > column)
                candidates.append((names, number, len(cells), delimiter))
    return (max(candidates)[1], max(candidates)[3]) if candidates else None


def _swallowed_rows(cell: str, delimiter: str, is_file: Callable[[str], bool]) -> bool:
    later_lines = cell.split("\n")[1:]
    return any(is_file(part.strip()) for line in later_lines for part in line.split(delimiter))


def _json_lines(name: str, text: str) -> list[Row]:
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                rows.append(dict(json.loads(line).items()))
            except (ValueError, AttributeError) as error:
                raise UserError(f"Line {number} of {name} is not a JSON object. Write one object per line.") from error
    return rows


def image_list_source(source: str, path: Path, selection: Selection) -> Source:
    try:
        text, notes = decode_text(path.name, path.read_bytes(), selection.encoding)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}. Check its permissions.") from error
    rows, other_lines = list_rows(text)
    if not rows:
        raise UserError(f"{path} names no images. Each line should have a path and perhaps a label: cat/1.jpg 0")
    if other_lines:
        notes.append(f"left out {len(other_lines):,} line(s) that name no image: {some_of(other_lines):.200}")
    names = [row.pop("file_name").replace("\\", "/") for row in rows]
    folder = _starting_folder(path, names)
    files = [_on_disk(folder, name) for name in names]

    def read() -> Listing:
        images = [Item(name, partial(open_image, file)) for name, file in zip(names, files, strict=True)]
        return select(table_of(images, rows, notes=notes), selection)

    return Source(source, selection, [stamp(path), *map(stamp, files)], read, path.resolve())


def _starting_folder(path: Path, names: list[str]) -> Path:
    """Lists are kept beside the images' folders, or in a folder of lists there."""
    folders = [path.absolute().parent, path.absolute().parent / ".."]
    for folder in folders:
        if any(stamp(_on_disk(folder, name)) for name in names[:_PATHS_TO_TRY]):
            return folder
    raise UserError(
        f"The images that {path} lists are not in its folder or the one above: {some_of(names)}.\n"
        f"Pass the images' folder as the source, with --label-file {path}."
    )


def _on_disk(folder: Path, name: str) -> Path:
    """The list and the disk may store an accent in different forms."""
    files = (
        folder / spelling for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    )
    return folder / name if name.isascii() else next(filter(stamp, files), folder / name)
