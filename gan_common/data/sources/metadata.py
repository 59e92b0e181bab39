"""Finding the tables that describe a tree's images, and pairing their rows with those images."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.image_files import is_image_name
from gan_common.data.sources.listing import NO_LABEL_FILE, TABLE_SUFFIXES, Selection, decoded_name, matching_name
from gan_common.data.sources.splits import are_splits, split_role
from gan_common.data.sources.table import (
    ONE_HOT,
    Row,
    asked_columns,
    find_split_column,
    is_caption_name,
    is_label_name,
    plain_name,
)
from gan_common.data.sources.text_tables import decode_text, stylegan_rows, table_rows
from gan_common.data.sources.trees import Tree

Rows = list[tuple[str, Row]]  # each with its image; a split column is called `split`

_FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "file_path", "filepath", "path")
_ID_COLUMNS = re.compile(r"(image|img|file)_?(id|name|path|file|filename)?s?|id|id_code|fname")
# StyleGAN's labels, Flickr's captions and CelebA's attributes.
_OTHER_TABLES = re.compile(r"(^|/)(dataset\.json|captions\.txt|[^/]*(list_attr|attribute)[^/]*\.txt)$", re.IGNORECASE)
_PREDICTED_COLUMNS = ["image", "label", "confidence"]  # as predict.py writes them
_WITHOUT_TABLES = f"--label-file {NO_LABEL_FILE} reads every image, and no table"
_GUESSES = "holds a model's guesses; to use them as labels, name it with --label-file"


class SeveralTables(UserError):
    """The source has tables, so nothing may be guessed from the names of its files."""


@dataclass
class Metadata:
    tables: list[str] = field(default_factory=list)
    rows: Rows = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    label_column: str | None = None  # the only one in a table that is meant for labels

    @property
    def columns(self) -> set[str]:
        return {column for _, row in self.rows for column in row}

    @property
    def gives_labels_or_splits(self) -> bool:
        return any(column in (self.label_column, "split") or is_label_name(column) for column in self.columns)


def joined(parts: Iterable[Metadata]) -> Metadata:
    whole = Metadata()
    for part in parts:
        whole.tables += part.tables
        whole.rows += part.rows
        whole.notes += part.notes
        whole.label_column = part.label_column
    return whole


class ImageIndex:
    """Finds the image that a table's cell stands for, whether the cell is a path or only an id."""

    def __init__(self, images: Sequence[str], absolute_prefix: str, encoding: str | None) -> None:
        self._absolute_prefix, self._encoding = absolute_prefix, encoding
        self._exact = dict.fromkeys(images)
        self._endings: dict[int, dict[str, list[str]]] = {}  # by their number of parts

    @cached_property
    def _loose(self) -> dict[str, str]:
        return {_loosely(decoded_name(name, self._encoding)): name for name in self._exact}

    def at_path(self, written: str, folder: str) -> str | None:
        """The image at a path that is absolute, or relative to `folder`."""
        name = posixpath.normpath(posixpath.join(folder, written)).removeprefix(self._absolute_prefix)
        return name if name in self._exact else self._loose.get(_loosely(name))

    def ending_in(self, written: str) -> list[str]:
        """The images whose paths end so, with or without their extension."""
        ending = _loosely(posixpath.normpath(written))
        parts = ending.count("/") + 1
        if parts not in self._endings:
            self._endings[parts] = defaultdict(list)
            for name in self._exact:
                last = "/".join(_loosely(self._absolute_prefix + name).split("/")[-parts:])
                self._endings[parts][last].append(name)
                self._endings[parts][posixpath.splitext(last)[0]].append(name)
        return self._endings[parts].get(ending, [])

    def could_name_an_image(self, written: str) -> bool:
        return is_image_name(written) or bool(self.ending_in(written))

    def with_id(self, written: str, below: str, role: str) -> str | None:
        """The one image with this id. Splits often number their images alike, and then `role` says whose it is."""
        candidates = [name for name in self.ending_in(written) if name.startswith(below)]
        if len(candidates) > 1:
            candidates = [name for name in candidates if split_role(posixpath.dirname(name)) == role]
        return candidates[0] if len(candidates) == 1 else None


def declared_metadata(tree: Tree, index: ImageIndex, selection: Selection) -> Metadata:
    """From the table that --label-file names, or else from every `metadata.csv` and `metadata.jsonl`."""
    named = selection.label_file
    if named == NO_LABEL_FILE:
        return Metadata()
    tables = [_locate(tree, named)] if named else sorted(filter(_is_metadata, tree.stamps))
    metadata = joined(_read_table(tree, table, index, selection) for table in tables)
    if tables and not metadata.rows and (named or selection.names_a_column):
        raise UserError("\n".join(metadata.notes))
    return metadata


def found_metadata(
    tree: Tree, index: ImageIndex, selection: Selection, images: Collection[str], has_class_folders: bool
) -> Metadata:
    """From a table of any other name that has the columns which were asked for, or else gives labels or splits."""
    useful, notes, offered = list[Metadata](), [], []
    for table in _other_tables(tree):
        try:
            metadata = _read_table(tree, table, index, selection)
        except UserError as error:  # nobody asked for this table, so it must not stop the run
            notes.append(f"{table} is not used. {error}")
            continue
        notes += [
            note for note in metadata.notes if note.endswith(_GUESSES) or (selection.image_column and not metadata.rows)
        ]
        if not (listed := {image for image, _ in metadata.rows if image in images}):
            continue
        columns, is_useful = metadata.columns, metadata.gives_labels_or_splits and not has_class_folders
        if selection.captions:
            is_useful = any(map(is_caption_name, columns))
        elif has_class_folders and not (selection.names_a_column or selection.takes_all):
            splits = {str(row.get("split")) for image, row in metadata.rows if image in listed}
            if are_splits(splits, Selection()):
                raise SeveralTables(
                    f"{table} divides the class folders' images into splits. Choose one reading:\n"
                    f"  --label-file {table} reads the images of one split\n  {_WITHOUT_TABLES}"
                )
        if selection.names_a_column:
            is_useful = asked_columns(selection) <= columns
            offered.append(f"{table} has: {some_of(sorted(columns - {ONE_HOT}), 100) or 'no others'}")
        if is_useful:
            if all(metadata.rows != other.rows for other in useful):  # a copy of a table is no second reading
                useful.append(metadata)
        else:
            offer = f"--label-column takes labels from it ({some_of(sorted(columns), 10)}), and " if columns else ""
            notes.append(f"not using {table}; {offer}--label-file {table} reads only the images that it lists")
    if offered and not useful:
        wanted = " and ".join(map(repr, sorted(asked_columns(selection))))
        raise UserError("\n  ".join([f"There is no table with the column {wanted}. Name one of these.", *offered]))
    if len(useful) == 1:
        using = f"using the table {useful[0].tables[0]}; --label-file {NO_LABEL_FILE} ignores it"
        return replace(useful[0], notes=[using, *notes, *useful[0].notes])
    if useful and (selection.partner_column or not selection.takes_all):
        readings = [f"--label-file {option.tables[0]} reads its {len(option.rows):,} row(s)" for option in useful[:10]]
        raise SeveralTables(
            "Several tables describe these images. Choose one, or join them in one with a column called split.\n  "
            + "\n  ".join([*readings, _WITHOUT_TABLES])
        )
    return Metadata(notes=notes)


def is_stylegan_dataset(tree: Tree) -> bool:
    descriptions = [name for name in _other_tables(tree) if name.lower().endswith(".json")]
    return any(stylegan_rows(_read_bytes(tree, name)) is not None for name in descriptions)


def _is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in ("metadata.csv", "metadata.jsonl")


def _other_tables(tree: Tree) -> list[str]:
    """Leaves out tables that are named after one image, and Kaggle's sample submission, whose labels are made up."""
    tables = [name for name in tree.stamps if name.lower().endswith(TABLE_SUFFIXES) or _OTHER_TABLES.search(name)]
    images = {Path(name).stem for name in tree.stamps if is_image_name(name)} if tables else set()
    on_single_images = {name for name in tables if Path(name).stem in images}
    tables = [name for name in tables if name not in on_single_images or len(on_single_images) == 1]
    return sorted(name for name in tables if not _is_metadata(name) and "submission" not in Path(name).name.lower())


def _locate(tree: Tree, label_file: str) -> str:
    """Its name in the tree, or else its absolute path."""
    if (name := posixpath.normpath(label_file)) in tree.stamps:
        return name
    path = Path(label_file).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {label_file!r} in the data or in the current folder. Check --label-file.")
    return (path.parent.resolve() / path.name).as_posix().removeprefix(tree.absolute_prefix)


def _read_bytes(tree: Tree, table: str) -> bytes:
    try:
        return tree.read_bytes(table) if table in tree.stamps else Path(tree.absolute_prefix, table).read_bytes()
    except OSError as error:
        raise UserError(f"Can't read {table}: {error.strerror or error}. Repair or remove it.") from error


def _read_table(tree: Tree, table: str, index: ImageIndex, selection: Selection) -> Metadata:
    def is_header(column: str) -> bool:
        if selection.image_column:
            return column == plain_name(selection.image_column)
        return column in _FILE_COLUMNS or bool(_ID_COLUMNS.fullmatch(column))

    text, notes = decode_text(table, _read_bytes(tree, table), selection.encoding)
    rows = table_rows(table, text, is_header, index.could_name_an_image, selection)
    columns = list(rows[0]) if rows else []
    if list(map(plain_name, columns)) == _PREDICTED_COLUMNS and not selection.label_file:
        return Metadata([table], [], [f"{table} {_GUESSES}"])
    split = find_split_column(columns, lambda column: (row.get(column) for row in rows), selection)
    # The usual headers come first, and a bare `id` last, because it may only count the rows.
    ranked = sorted(dict.fromkeys((*_FILE_COLUMNS, *columns)), key=lambda column: column == "id")
    headers = [column for column in ranked if column in columns and is_header(column)]
    if not headers:
        header = plain_name(selection.image_column or _FILE_COLUMNS[0])
        problem = f"it has no rows under a {header} column. Add that header, or name yours with --image-column."
        return Metadata([table], [], [*notes, f"{table} names no images: {problem}"])
    for row in rows:
        if split in row:
            row["split"] = row.pop(split)

    partner = plain_name(selection.partner_column or "")
    found = {column: _images_of(rows, column, table, index, bool(partner)) for column in headers}
    column = next((header for header in headers if any(found[header])), headers[0])
    if partner:  # a row's `partner` is its second image, or else the cell as it is written
        partners = _images_of(rows, partner, table, index, True)
        if not any(partners):
            return Metadata([table], [], [*notes, f"{table} has no column {partner} that names images"])
        for row, image in zip(rows, partners, strict=True):
            row["partner"] = image or _written(row, partner)
    paired = list(zip(found[column], rows, strict=True))
    missing = [_written(row, column) or "(no name)" for image, row in paired if not image]
    if len(missing) == len(rows):
        advice = "Write each path relative to the table's folder."
        notes.append(f"{table} names no images: no one file fits {some_of(missing)}. {advice}")
    elif missing:
        notes.append(f"left out {len(missing):,} row(s) of {table} with no such image: {some_of(missing)}")
    kept = [(image, {key: cell for key, cell in row.items() if key != column}) for image, row in paired if image]
    if ONE_HOT in columns:
        return Metadata([table], kept, notes, ONE_HOT)
    others = [column for column in columns if column not in (*headers, split, "text", "caption")]
    is_for_labels = selection.label_file or "label" in Path(table).name.lower()
    return Metadata([table], kept, notes, others[0] if is_for_labels and len(others) == 1 else None)


def _images_of(rows: Sequence[Row], column: str, table: str, index: ImageIndex, is_of_pairs: bool) -> list[str | None]:
    """A cell is a path, or else an id. The two images of a pair often have one id, in folders named as the columns."""
    folder, is_inside = posixpath.dirname(table), not Path(table).is_absolute()
    below = f"{folder}/" if folder and is_inside and _is_metadata(table) else ""
    role = split_role(posixpath.splitext(table if is_inside else posixpath.basename(table))[0]) or "train"
    images = [index.at_path(_written(row, column), folder) for row in rows]
    starts = [f"{column}/", ""] if is_of_pairs else [""]
    for start in starts:
        taken = set(images)
        if is_of_pairs and any(taken):  # a missing image's id would fit its partner
            break
        for number, row in enumerate(rows):
            if not images[number]:
                image = index.with_id(start + _written(row, column), below, split_role(str(row.get("split"))) or role)
                images[number] = None if image in taken else image
    return images


def _written(row: Row, column: str) -> str:
    return "" if row.get(column) is None else str(row[column]).strip().replace("\\", "/")


def _loosely(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return matching_name(name).casefold()
