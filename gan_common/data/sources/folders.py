"""Finding the images, the split and the classes in a tree of files. docs/data.md has the rules."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.image_files import is_image_name
from gan_common.data.sources.listing import NO_LABEL_FILE, Item, Listing, Selection, natural_key
from gan_common.data.sources.metadata import (
    ImageIndex,
    Rows,
    declared_metadata,
    found_metadata,
    is_stylegan_dataset,
    joined,
)
from gan_common.data.sources.splits_and_labels import (
    Folder,
    choose_condition_column,
    choose_label_column,
    choose_split_in_column,
    class_name,
    is_caption_name,
    is_label_name,
    no_such_split,
    select_split_folders,
)
from gan_common.data.sources.text_tables import decode_text
from gan_common.data.sources.trees import Tree


def list_tree(tree: Tree, selection: Selection) -> Listing:
    images = sorted(filter(is_image_name, tree.stamps), key=natural_key)
    if not images:
        return Listing(0, [], notes=_other_files(tree, []))
    index = ImageIndex(images, tree.absolute_prefix, selection.encoding)
    metadata = declared_metadata(tree, index, selection)
    is_enough = selection.names_a_column or metadata.gives_labels_or_splits
    beside = _captions_beside(tree, images, selection)
    if selection.captions and not selection.names_a_column:
        is_enough = any(map(is_caption_name, metadata.columns))
    if not (metadata.rows and is_enough) and not selection.label_file and not beside:
        folders = select_split_folders(images, selection)[0]
        found = found_metadata(tree, index, selection, folders, bool(_classes(tree, folders, selection)[0]))
        metadata = joined([replace(metadata, rows=[]) if found.rows else metadata, found])
    rows = metadata.rows
    if selection.names_a_column and not rows:
        problem = "A column was named, but no table describes the images. Name one with --label-file, or drop the flag."
        raise UserError("\n  ".join([problem, *metadata.notes]))

    split_cells = {str(row["split"]) for _, row in rows if "split" in row}
    split, notes = (None, []) if selection.takes_all else choose_split_in_column(split_cells, selection)
    if split is not None or selection.partner_column or selection.label_file not in (None, NO_LABEL_FILE):
        listed = {name for image, row in rows for name in (image, row.get("partner"))}
        if unlisted := [name for name in images if name not in listed]:
            notes.append(f"left out {len(unlisted):,} image(s) that the table does not list: {some_of(unlisted)}")
        rows = [(image, row) for image, row in rows if split is None or str(row.get("split")) == split]
        images = sorted({image for image, _ in rows}, key=natural_key)
    folders, choice = select_split_folders(images, selection if split is None else replace(selection, split=None))
    if selection.split and split is None and choice is None and not selection.takes_all:
        raise no_such_split(split_cells, selection)
    rows, notes = [(image, row) for image, row in rows if image in folders], notes + (choice or [])
    if selection.partner_column:
        pairs = [
            Item(name, partial(tree.open_image, name), partner=partial(tree.open_image, row["partner"]))
            for name, row in rows
        ]
        return Listing(len(pairs), pairs, notes=metadata.notes + notes)

    class_of, doubt = _classes(tree, folders, selection)
    columns = list(dict.fromkeys(column for _, row in rows for column in row if column != "split"))
    conditions: dict[str, list[object]] = defaultdict(list)
    if beside and not any(map(is_caption_name, columns)):
        texts = {image: decode_text(file, tree.read_bytes(file), selection.encoding) for image, file in beside.items()}
        conditions.update({image: [text] for image, (text, _) in texts.items()})
        notes += next((doubts for _, doubts in texts.values() if doubts), [])  # one is enough
        metadata.tables += beside.values()
    elif selection.captions and not columns and metadata.notes:  # they say why no table was used
        raise UserError("\n".join(["The data has no captions.", *metadata.notes]))
    elif column := choose_condition_column(columns, selection):
        columns.remove(column)
        for image, row in rows:  # an image with several captions counts once for each
            conditions[image].append(row.get(column))
    if class_of and not selection.label_column:
        columns = [
            each for each in columns if is_label_name(each) or (selection.label_file and each == metadata.label_column)
        ]
    label_column, in_rows, label_notes = _labels_in_rows(rows, columns, metadata.label_column, selection)
    labels = in_rows or {name: class_of.get(folder) for name, folder in folders.items()}
    items = [
        Item(name, partial(tree.open_image, name), labels.get(name), condition)
        for name in folders
        for condition in conditions.get(name, [None])
    ]
    notes += _other_files(tree, metadata.tables)
    label_notes = metadata.notes + label_notes
    return Listing(len(items), items, None, notes, label_notes, "" if in_rows else doubt, label_column)


def _captions_beside(tree: Tree, images: list[str], selection: Selection) -> dict[str, str]:
    """For each image that has one, the file of its caption: 1.txt or 1.jpg.txt beside 1.jpg."""
    if not selection.captions or selection.caption_column:
        return {}
    texts = {name[: -len(".txt")]: name for name in tree.stamps if name.lower().endswith(".txt")}
    return {image: texts[stem] for image in images for stem in (image.rpartition(".")[0], image) if stem in texts}


def list_by_folder(listing: Listing, selection: Selection) -> Listing:
    """For a table that only names the images in a zip: their paths give the split and the classes."""
    items = list(listing.items)
    folders, notes = select_split_folders([each.name for each in items], replace(selection, split=None))
    class_of, doubt = _classes(None, folders, selection)
    items = [replace(each, label=class_of.get(folders[each.name])) for each in items if each.name in folders]
    return replace(listing, count=len(items), items=items, notes=listing.notes + (notes or []), doubt=doubt)


def _classes(tree: Tree | None, folders: dict[str, Folder], selection: Selection) -> tuple[dict[Folder, str], str]:
    """The class of each folder that holds images, and a second reading if there is one."""
    held, top = Counter(folders.values()), 0
    while len(branches := {folder[top] for folder in held if len(folder) > top}) == 1:
        top += 1
    are_numbered = all(len(name) == 5 and name.isdigit() for name in branches)
    if not branches or (are_numbered and (tree is None or is_stylegan_dataset(tree))):
        return {}, ""
    depth = min(top + (selection.class_depth or 1), max(map(len, held)))
    class_of = _class_names(held, top, depth)

    # A class that is divided into subfolders may be only a group of classes, unless it has images of its own.
    subfolders = Counter(each[:depth] for each in {folder[: depth + 1] for folder in held if len(folder) > depth})
    divided = [folder for folder, count in subfolders.items() if count > 1]
    if not divided or any(folder in held for folder in divided) or selection.class_depth:
        return class_of, ""
    upper, lower = (some_of(sorted(set(_class_names(held, top, each).values())), 5) for each in (depth, depth + 1))
    return class_of, f"the classes may be {upper} (--class-depth 1), or else {lower} (--class-depth 2)"


def _class_names(folders: Counter[Folder], top: int, depth: int) -> dict[Folder, str]:
    """One folder's name where that tells the classes apart, and otherwise the path."""
    paths = {folder: folder[top:depth] for folder in folders if len(folder) >= depth}
    distinct = set(paths.values())
    for level in range(depth - top):
        if len({path[level] for path in distinct}) == len(distinct):
            return {folder: path[level] for folder, path in paths.items()}
    return {folder: "/".join(path) for folder, path in paths.items()}


def _labels_in_rows(
    rows: Rows, columns: list[str], declared: str | None, selection: Selection
) -> tuple[str | None, dict[str, str | None], list[str]]:
    typed = [each for each in columns if each == declared]
    column, notes = choose_label_column(columns, typed, selection)
    labels: dict[str, str | None] = {}
    if column is None:
        return None, labels, notes
    try:
        for image, row in rows:
            label = class_name(row.get(column), column)
            if labels.setdefault(image, label) != label:
                raise UserError(f"The metadata labels {image} both {labels[image]!r} and {label!r}. Remove one row.")
    except UserError as error:
        if selection.label_column:
            raise
        return None, {}, [f"the column {column} is not used as labels. {error}"]  # a run may not need any
    return column, labels, notes


def _other_files(tree: Tree, tables: list[str]) -> list[str]:
    others = {name for name in tree.stamps if not is_image_name(name)} - set(tables)
    counts = Counter(PurePosixPath(name).suffix.lower() or "no extension" for name in sorted(others))
    kinds = [f"{count:,} x {kind}" for kind, count in counts.most_common()]
    left_out = {"files that are not images": some_of(kinds, 5), "hidden and system files": some_of(tree.hidden)}
    return [f"left out {what}: {which}" for what, which in left_out.items() if which]
