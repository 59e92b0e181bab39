"""Working out what kind of source a name stands for. `datasets` and Arrow are imported only when they are needed."""

import difflib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from gan_common._internal.messages import UserError, some_of
from gan_common.data.sources.arrays import ARRAY_SUFFIXES, list_arrays
from gan_common.data.sources.bundled import SAMPLES
from gan_common.data.sources.downloads import find_downloads, is_idx_images, list_download
from gan_common.data.sources.folders import list_tree
from gan_common.data.sources.image_files import is_image_name, open_image
from gan_common.data.sources.listing import NO_LABEL_FILE, Item, Listing, Selection, Source, natural_key
from gan_common.data.sources.repositories import (
    LoadError,
    hub_source,
    list_local_repository,
    list_saved,
    why_not_loaded,
)
from gan_common.data.sources.text_tables import LIST_SUFFIXES, TABLE_SUFFIXES, image_list_source
from gan_common.data.sources.trees import TAR_SUFFIXES, Tree, folder_tree, stamp, tar_tree, zip_tree

_PARQUET_SUFFIXES = (".parquet", ".pq")
_KINDS = (
    "a folder, a zip, a tar, a list of images, a parquet, .npy or .npz file, a save_to_disk folder, "
    f"a Hub dataset id (owner/name), or {', '.join(SAMPLES)}"
)
_HOW_TO_CONVERT = "Convert arrays of any other format with np.savez(file, images=images, labels=labels)."
_FLAGS = {
    "split": "--split",
    "config": "--data-config",
    "image_column": "--image-column",
    "label_column": "--label-column",
    "embedding_column": "--embedding-column",
    "label_file": "--label-file",
    "captions": "--captions",
}


def find_source(name: str, selection: Selection) -> Source:
    source = _find(name, selection)
    if selection.label_file:
        return replace(source, identity=[source.identity, stamp(Path(selection.label_file).expanduser())])
    return source


def _find(name: str, selection: Selection) -> Source:
    path = Path(name).expanduser()
    if name in SAMPLES:
        _refuse(selection, name, *_FLAGS)
        return Source(name, SAMPLES[name])
    try:
        is_folder, is_file = bool(name) and path.is_dir(), path.is_file()
    except OSError as error:
        raise UserError(f"Can't look at {name}: {error.strerror}. Check the path and its permissions.") from error
    if is_folder:
        tree = folder_tree(path)
        return Source(tree.stamps, partial(_list_folder, path, tree, selection), path.resolve())
    if is_file and path.suffix.lower() in LIST_SUFFIXES:
        _refuse(selection, "A list of images", "split", "config", "image_column", "label_file")
        return image_list_source(path, selection)
    if is_file and is_idx_images(path.name):
        beside = {file.name: stamp(file) for file in path.parent.glob("*-ubyte*")}  # its labels are among them
        return Source(beside, partial(_list_idx_file, path, list(beside), selection), path.resolve())
    if is_file:
        return Source(stamp(path), partial(_list_file, path, selection), path.resolve())
    problem = f"There is no file or folder {name!r}.{_suggestion(path)}"
    if not could_be_hub_id(name):
        raise UserError(f"{problem}\nA source is {_KINDS}.")
    _refuse(selection, "A Hub dataset", "label_file")
    try:
        return hub_source(name, selection)
    except LoadError as error:
        raise UserError(why_not_loaded(name, error.__cause__ or error, problem)) from error


def _list_file(path: Path, selection: Selection) -> Listing:
    name = path.name.lower()
    if name.endswith(".zip"):
        return _list_loose_files(path, zip_tree(path, selection.encoding), selection)
    if name.endswith(TAR_SUFFIXES):
        return _list_loose_files(path, tar_tree(path), selection)
    if name.endswith(_PARQUET_SUFFIXES):
        return _list_parquet(path.parent, [path.name], selection)
    if name.endswith(ARRAY_SUFFIXES):
        _refuse(selection, "A file of arrays", "config")
        return list_arrays(path, selection)
    if is_image_name(name):
        return Listing(1, [Item(path.name, partial(open_image, path))])
    if name.endswith(TABLE_SUFFIXES):
        raise UserError(f"{path} is a table. Pass the images' folder as the source, with --label-file {path}.")
    raise UserError(
        f"{path} is not a dataset. Unpack it, or pass the folder that it is in.\n"
        f"A source is {_KINDS}.\n{_HOW_TO_CONVERT}"
    )


def _list_folder(path: Path, tree: Tree, selection: Selection) -> Listing:
    if "dataset_dict.json" in tree.stamps or {"state.json", "dataset_info.json"} <= tree.stamps.keys():
        _refuse(selection, "A save_to_disk folder", "config", "label_file")
        return list_saved(path, selection)
    images = list(filter(is_image_name, tree.stamps))
    parquet = sorted((name for name in tree.stamps if name.lower().endswith(_PARQUET_SUFFIXES)), key=natural_key)
    if images and not (parquet := [name for name in parquet if _holds_images(path, name)]):
        return _list_loose_files(path, tree, selection)  # never `datasets`' guesses about folders, even in a repository
    if "README.md" in tree.stamps and re.match(rb"---\s.*^configs:", tree.read_bytes("README.md"), re.S | re.M):
        _refuse(selection, "A dataset repository", "label_file")
        listing = list_local_repository(path, tree, selection)
    else:
        listing = _list_parquet(path, parquet, selection) if parquet else _list_loose_files(path, tree, selection)
    return _noting(listing, images, "parquet files")


def _list_loose_files(path: Path, tree: Tree, selection: Selection) -> Listing:
    _refuse(selection, "A folder or archive of files", "config")
    images = list(filter(is_image_name, tree.stamps))
    if datasets := find_downloads(tree.stamps):
        _refuse(selection, "MNIST or CIFAR", "image_column", "embedding_column", "captions", "label_file")
        listing = list_download(_dataset_name(path), datasets, tree.stamps, tree.read_bytes, selection)
        return _noting(listing, images, "files of MNIST or CIFAR")
    listing = list_tree(tree, selection)
    if not images:
        sources = [name for name in tree.stamps if name.lower().endswith((".zip", *TAR_SUFFIXES, *ARRAY_SUFFIXES))]
        listing.notes.append(f"Pass one of these files itself: {some_of(sources)}" if sources else _HOW_TO_CONVERT)
    return listing


def _noting(listing: Listing, images: list[str], others: str) -> Listing:
    if images:
        listing.notes.append(f"left out {len(images):,} image file(s) beside the {others}: {some_of(images)}")
    return listing


def _list_idx_file(path: Path, beside: list[str], selection: Selection) -> Listing:
    _refuse(selection, "An IDX file", "config", "image_column", "embedding_column", "captions", "label_file")
    datasets = find_downloads([path.name])
    return list_download(
        _dataset_name(path), datasets, beside, lambda name: path.with_name(name).read_bytes(), selection
    )


def _dataset_name(path: Path) -> str:
    """The part of a path that names the dataset, as `FashionMNIST` does in `FashionMNIST/raw`."""
    path = path.resolve()
    folder = path.parent if is_idx_images(path.name) else path
    return folder.parent.name if folder.name == "raw" else folder.name


def _list_parquet(folder: Path, names: list[str], selection: Selection) -> Listing:
    from gan_common.data.sources.tables import list_parquet

    _refuse(selection, "Parquet", "config", "label_file")
    return list_parquet(folder, names, selection)


def _holds_images(folder: Path, name: str) -> bool:
    from gan_common.data.sources.tables import holds_image_files, parquet_table

    return holds_image_files(parquet_table(folder, [name]))


def _refuse(selection: Selection, kind: str, *settings: str) -> None:
    """A flag that a kind of source has no use for is never ignored in silence."""
    if selection.label_file == NO_LABEL_FILE:
        selection = replace(selection, label_file=None)
    if given := [_FLAGS[setting] for setting in settings if getattr(selection, setting)]:
        raise UserError(f"{kind} has nothing for {' or '.join(given)} to choose. Leave that out.")


def could_be_hub_id(name: str) -> bool:
    """`owner/name`, unless there is a folder `owner` here or the name is a file's."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    is_a_file = name.lower().endswith((".zip", ".parquet", ".txt", *TAR_SUFFIXES, *ARRAY_SUFFIXES))
    return bool(match and not Path(match[1]).exists() and not is_a_file)


def _suggestion(path: Path) -> str:
    try:
        nearby = [str(each) for each in path.parent.iterdir()]
    except OSError:
        nearby = []
    close = difflib.get_close_matches(str(path), [*nearby, *SAMPLES], n=1, cutoff=0.8)
    return f" Did you mean {close[0]!r}?" if close else ""
