"""Finding the images, the split and the classes in a tree of files. docs/data.md has the rules."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.image_files import is_image_name
from gan_common.data.sources.listing import ALL_SPLITS, NO_LABEL_FILE, Item, Listing, Selection, natural_key
from gan_common.data.sources.metadata import (
    ImageIndex,
    Metadata,
    Rows,
    declared_metadata,
    found_metadata,
    is_stylegan_dataset,
    joined,
)
from gan_common.data.sources.splits import (
    are_splits,
    choose_split,
    choose_split_in_column,
    fitting_splits,
    no_such_split,
    split_name,
)
from gan_common.data.sources.table import Row, is_caption_name, select, table_of
from gan_common.data.sources.text_tables import decode_text
from gan_common.data.sources.trees import Tree

Folder = tuple[str, ...]


def list_tree(tree: Tree, selection: Selection) -> Listing:
    images = sorted(filter(is_image_name, tree.stamps), key=natural_key)
    if not images:
        return Listing(0, [], notes=_other_files(tree, []))
    beside = _captions_beside(tree, images, selection)
    metadata = _metadata(tree, images, selection, has_captions=bool(beside))
    folders, rows, notes = _one_split(images, metadata.rows, selection)
    if selection.partner_column:
        pairs = [
            Item(name, partial(tree.open_image, name), partner=partial(tree.open_image, row["partner"]))
            for name, row in rows
        ]
        return Listing(len(pairs), pairs, notes=metadata.notes + notes)
    if selection.captions and not (metadata.columns or beside) and metadata.notes:  # they say why no table was used
        raise UserError("\n".join(["The data has no captions.", *metadata.notes]))

    rows_of: dict[str, list[Row]] = defaultdict(list)
    for image, row in rows:
        rows_of[image].append({column: cell for column, cell in row.items() if column != "split"})
    if beside and not any(map(is_caption_name, metadata.columns)):
        texts = {image: decode_text(file, tree.read_bytes(file), selection.encoding) for image, file in beside.items()}
        rows_of |= {image: [rows_of.get(image, [{}])[0] | {"caption": text}] for image, (text, _) in texts.items()}
        notes += next((doubts for _, doubts in texts.values() if doubts), [])  # one is enough
        metadata.tables += beside.values()

    class_of, doubt = _classes(tree, folders, selection)
    declared = metadata.label_column if selection.label_file or not class_of else None
    named_rows = [(name, row) for name in folders for row in rows_of.get(name, [{}])]
    items = [Item(name, partial(tree.open_image, name), class_of.get(folders[name])) for name, _ in named_rows]
    table = table_of(items, [row for _, row in named_rows], label_columns={declared: None} if declared else {})
    table = replace(table, has_labels=bool(class_of), is_one_split=True)
    listing = _one_label_for_each_image(select(table, replace(selection, image_column=None)), items, selection)
    listing.notes, listing.doubt = notes + _other_files(tree, metadata.tables), "" if listing.label_column else doubt
    return replace(listing, label_notes=metadata.notes + listing.label_notes)


def _metadata(tree: Tree, images: list[str], selection: Selection, *, has_captions: bool) -> Metadata:
    """From the tables that are meant for it, or if those do not give what is wanted, from any other."""
    index = ImageIndex(images, tree.absolute_prefix, selection.encoding)
    metadata = declared_metadata(tree, index, selection)
    is_enough = selection.names_a_column or metadata.gives_labels_or_splits
    if selection.captions and not selection.names_a_column:
        is_enough = any(map(is_caption_name, metadata.columns))
    if not (metadata.rows and is_enough) and not selection.label_file and not has_captions:
        folders = select_split_folders(images, selection)[0]
        found = found_metadata(tree, index, selection, folders, bool(_classes(tree, folders, selection)[0]))
        metadata = joined([replace(metadata, rows=[]) if found.rows else metadata, found])
    if selection.names_a_column and not metadata.rows:
        problem = "A column was named, but no table describes the images. Name one with --label-file, or drop the flag."
        raise UserError("\n  ".join([problem, *metadata.notes]))
    return metadata


def _one_split(images: list[str], rows: Rows, selection: Selection) -> tuple[dict[str, Folder], Rows, list[str]]:
    """The images to read, each with its folder; their rows; and notes. A split column comes before split folders."""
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
    return folders, [(image, row) for image, row in rows if image in folders], notes + (choice or [])


def _one_label_for_each_image(listing: Listing, by_folder: list[Item], selection: Selection) -> Listing:
    """An image may have several rows, and then counts once for each of its captions or embeddings."""
    items, labels = list(listing.items), dict[str, str | None]()
    if other := next((item for item in items if labels.setdefault(item.name, item.label) != item.label), None):
        problem = f"The metadata labels {other.name} both {labels[other.name]!r} and {other.label!r}. Remove one row."
        if selection.label_column:
            raise UserError(problem)
        note = f"the column {listing.label_column} is not used as labels. {problem}"  # a run may not need any
        listing.label_notes, listing.label_column = [note], None
        items = [replace(item, label=plain.label) for item, plain in zip(items, by_folder, strict=True)]
    if not (selection.captions or selection.embedding_column):
        items = list({item.name: item for item in items}.values())
    return replace(listing, count=len(items), items=items)


def _captions_beside(tree: Tree, images: list[str], selection: Selection) -> dict[str, str]:
    """For each image that has one, the file of its caption: 1.txt or 1.jpg.txt beside 1.jpg."""
    if not selection.captions or selection.caption_column:
        return {}
    texts = {name[: -len(".txt")]: name for name in tree.stamps if name.lower().endswith(".txt")}
    return {image: texts[stem] for image in images for stem in (image.rpartition(".")[0], image) if stem in texts}


def list_by_folder(listing: Listing, selection: Selection) -> Listing:
    """For a table that only names the images in a zip: their paths give the split and the classes."""
    items = list(listing.items)
    folders, notes = select_split_folders([item.name for item in items], replace(selection, split=None))
    class_of, doubt = _classes(None, folders, selection)
    items = [replace(item, label=class_of.get(folders[item.name])) for item in items if item.name in folders]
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
    subfolders = Counter(branch[:depth] for branch in {folder[: depth + 1] for folder in held if len(folder) > depth})
    divided = [folder for folder, count in subfolders.items() if count > 1]
    if not divided or any(folder in held for folder in divided) or selection.class_depth:
        return class_of, ""
    upper, lower = (some_of(sorted(set(_class_names(held, top, level).values())), 5) for level in (depth, depth + 1))
    return class_of, f"the classes may be {upper} (--class-depth 1), or else {lower} (--class-depth 2)"


def _class_names(folders: Counter[Folder], top: int, depth: int) -> dict[Folder, str]:
    """One folder's name where that tells the classes apart, and otherwise the path."""
    paths = {folder: folder[top:depth] for folder in folders if len(folder) >= depth}
    distinct = set(paths.values())
    for level in range(depth - top):
        if len({path[level] for path in distinct}) == len(distinct):
            return {folder: path[level] for folder, path in paths.items()}
    return {folder: "/".join(path) for folder, path in paths.items()}


def _other_files(tree: Tree, tables: list[str]) -> list[str]:
    others = {name for name in tree.stamps if not is_image_name(name)} - set(tables)
    counts = Counter(PurePosixPath(name).suffix.lower() or "no extension" for name in sorted(others))
    kinds = [f"{count:,} x {kind}" for kind, count in counts.most_common()]
    left_out = {"files that are not images": some_of(kinds, 5), "hidden and system files": some_of(tree.hidden)}
    return [f"left out {what}: {which}" for what, which in left_out.items() if which]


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
    training = [split.name for split in known if split.role == "train"]
    if selection.split or not training:
        return are_splits(names, selection)
    if len(known) == len(names):
        is_clear = are_splits(names, selection)
        is_plausible = len(training) < len(known) and not any(split.frame[0] for split in known)
    else:
        is_plausible = are_splits(
            names - {split.name for split in known if split.word.startswith("unlabel")}, selection
        )
        is_clear = is_plausible and bool(divided.intersection(training))
    if is_plausible and not is_clear:
        raise UserError(
            f"The folders {some_of(sorted(names), 10)} may be splits or classes. Choose one reading:\n"
            f"  --split {training[0] if len(training) == 1 else 'train'} reads only the training images\n"
            f"  --split {ALL_SPLITS} reads them all, as classes"
        )
    return is_clear


def _choose_folders(names: Collection[str], selection: Selection) -> tuple[dict[str, Folder], list[str]]:
    """The folders to read, each with what its name still says: `trainA` and `trainB` are parts A and B of one split."""
    parts = list(filter(None, map(split_name, sorted(fitting_splits(names, selection)))))
    if len(parts) < 2 or any(part.is_usual for part in parts):
        chosen, notes = choose_split(names, selection)
        return {chosen: ()}, notes
    taken: dict[str, Folder] = {part.name: (part.rest,) for part in parts}
    others = sorted(set(names) - set(taken))
    return taken, [f"using {some_of(list(taken), 10)}, not {some_of(others, 10)}"]
