"""Finding the images, the split and the classes in a tree of files."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from gan_common.data.sources.columns import choose_label_column, class_name, is_label_name, named_column
from gan_common.data.sources.image_files import is_image_name
from gan_common.data.sources.listing import Item, Listing, Selection, natural_key
from gan_common.data.sources.metadata import Row, is_metadata, read_metadata
from gan_common.data.sources.splits import are_splits, choose_split, choose_split_in_column
from gan_common.data.sources.trees import Tree
from gan_common.messages import UserError, some_of

Folder = tuple[str, ...]
Rows = list[tuple[str, Row]]  # each with its image

_STRAY_SHARE = 0.05


def list_tree(tree: Tree, selection: Selection) -> Listing:
    images = sorted(filter(is_image_name, tree.stamps), key=natural_key)
    tables = sorted(filter(is_metadata, tree.stamps))
    rows, notes = read_metadata(tree, tables, images, selection.image_column) if tables and images else ([], [])
    if not tables and (selection.label_column or selection.image_column or selection.embedding_column):
        raise UserError("A column was named, but the data has no metadata.csv or .jsonl. Add one, or drop the flag.")

    split, choice = choose_split_in_column((row["split"] for _, row in rows if "split" in row), selection)
    if split is not None:
        in_split = {image for image, row in rows if str(row.get("split")) == split}
        images, selection = [name for name in images if name in in_split], replace(selection, split=None)
    folders = _select_split({name: tuple(name.split("/")[:-1]) for name in images}, selection, notes)
    rows = [(image, row) for image, row in rows if image in folders]
    columns = list(dict.fromkeys(column for _, row in rows for column in row if column != "split"))

    embeddings: dict[str, list[object]] = defaultdict(list)
    if selection.embedding_column:
        column = named_column(columns, selection.embedding_column, "--embedding-column")
        columns.remove(column)
        for image, row in rows:  # an image with several captions counts once for each
            embeddings[image].append(row.get(column))
    class_of = _classes(folders.values())
    labels = _labels_in_rows(rows, columns, selection, notes, has_class_folders=bool(class_of))
    if labels is None:
        labels = {name: class_of.get(folder) for name, folder in folders.items()}
    items = [
        Item(name, partial(tree.open_image, name), labels.get(name), embedding)
        for name in folders
        for embedding in embeddings.get(name, [None])
    ]
    return Listing(len(items), items, notes=choice + notes + _other_files(tree))


def _select_split(folders: dict[str, Folder], selection: Selection, notes: list[str]) -> dict[str, Folder]:
    """Wherever split folders stand side by side, keep one and take its name out of the path."""
    children: dict[Folder, set[str]] = defaultdict(set)
    for folder in set(folders.values()):
        for level, name in enumerate(folder):
            children[folder[:level]].add(name)
    choices = {
        parent: choose_split(names, selection)
        for parent, names in sorted(children.items())
        if are_splits(names, selection)
    }
    if selection.split and not choices:
        raise UserError(f"The data has no split called {selection.split!r}. Leave out --split to use all of it.")
    kept, beside = {}, []
    for name, folder in folders.items():
        depth = next((depth for depth in range(len(folder) + 1) if folder[:depth] in choices), None)
        if depth is None and not selection.split:
            kept[name] = folder
        elif depth is None or depth == len(folder):
            beside.append(name)
        elif folder[depth] == choices[folder[:depth]][0]:
            kept[name] = folder[:depth] + folder[depth + 1 :]
    notes += sorted({note for _, choice in choices.values() for note in choice})
    if beside:
        notes.append(f"left out {len(beside):,} image(s) outside the split folders: {some_of(beside)}")
    return kept


def _classes(folder_of_each_image: Iterable[Folder]) -> dict[Folder, str]:
    """Classes are the folders at the shallowest depth that holds images, below where the tree first branches.

    A few strays, such as a cover picture beside the class folders, don't count and get no class.
    """
    held, below = Counter(folder_of_each_image), Counter[Folder]()
    for folder, count in held.items():
        below.update({folder[:level]: count for level in range(len(folder))})
    trunk = 0
    while len(branches := {folder[trunk] for folder in held if len(folder) > trunk}) == 1:
        trunk += 1
    if not branches:
        return {}
    strays = {
        folder
        for folder, count in held.items()
        if count < below[folder] and count <= max(1, _STRAY_SHARE * below[folder])
    }
    depth = min(len(folder) for folder in held.keys() - strays if len(folder) > trunk)
    paths = {folder: folder[trunk:depth] for folder in held if len(folder) >= depth}
    distinct = set(paths.values())
    for level in range(depth - trunk):  # cats/images and dogs/images are cats and dogs
        if len({path[level] for path in distinct}) == len(distinct):
            return {folder: path[level] for folder, path in paths.items()}
    return {folder: "/".join(path) for folder, path in paths.items()}


def _labels_in_rows(
    rows: Rows, columns: list[str], selection: Selection, notes: list[str], has_class_folders: bool
) -> dict[str, str | None] | None:
    if has_class_folders and not selection.label_column:  # they beat a column that would only be a guess
        columns = list(filter(is_label_name, columns))
    column, choice = choose_label_column(
        columns, [], lambda column: [row.get(column) for _, row in rows], selection.label_column
    )
    if column is None:
        notes += choice
        return None
    labels: dict[str, str | None] = {}
    try:
        for image, row in rows:
            label = class_name(row.get(column))
            if labels.setdefault(image, label) != label:
                raise UserError(f"The metadata labels {image} both {labels[image]!r} and {label!r}. Remove one row.")
    except UserError as error:
        if selection.label_column:
            raise
        notes.append(f"the column {column} is not used as labels. {error}")  # a run may not need any
        return None
    notes += choice
    return labels


def _other_files(tree: Tree) -> list[str]:
    others = [name for name in tree.stamps if not (is_image_name(name) or is_metadata(name))]
    counts = Counter(PurePosixPath(name).suffix.lower() or "no extension" for name in sorted(others))
    kinds = [f"{count:,} x {kind}" for kind, count in counts.most_common()]
    left_out = {"files that are not images": some_of(kinds, 5), "hidden and system files": some_of(tree.hidden)}
    return [f"left out {what}: {which}" for what, which in left_out.items() if which]
