"""Working out what kind of source a name stands for, and which reader it needs."""

import difflib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from gan_common._internal.hub import could_be_hub_id
from gan_common._internal.messages import UserError, some_of
from gan_common.data import sources
from gan_common.data.sources.image_files import is_image_name, open_image
from gan_common.data.sources.listing import (
    ARRAY_SUFFIXES,
    LIST_SUFFIXES,
    NO_LABEL_FILE,
    TABLE_SUFFIXES,
    Item,
    Listing,
    Selection,
    Source,
    natural_key,
)
from gan_common.data.sources.trees import TAR_SUFFIXES, Tree, folder_tree, stamp, tar_tree, zip_tree
from gan_common.settings.fields import flag

# Each folder holds its licence and credit.
SAMPLES = {
    "fashion-mnist-sample": "fashion-mnist/t10k",
    "flowers-sample": "flowers/flowers.parquet",
    "mnist-sample": "mnist/sample",
    "uci-digits-train": "uci-digits/train",
    "uci-digits-test": "uci-digits/test",
}

_PARQUET_SUFFIXES = (".parquet", ".pq")
_KINDS = (
    "a folder, a zip, a tar, a list of images, a parquet, .npy or .npz file, a save_to_disk folder, "
    f"a Hub dataset id (owner/name), or {', '.join(SAMPLES)}"
)
_HOW_TO_CONVERT = "Convert arrays of any other format with np.savez(file, images=images, labels=labels)."
_FOR_TABLES = ("data_config", "image_column", "embedding_column", "captions", "label_file")


def find_source(name: str, selection: Selection) -> Source:
    source = _find(name, selection)
    if selection.label_file:
        return replace(source, identity=[source.identity, stamp(Path(selection.label_file).expanduser())])
    return source


def _find(name: str, selection: Selection) -> Source:
    path = Path(name).expanduser()
    if name in SAMPLES:
        _refuse(selection, name, "split", "label_column", *_FOR_TABLES)
        return Source(
            name, selection, name, partial(_list_sample, Path(__file__).parents[1] / "samples" / SAMPLES[name])
        )
    try:
        is_folder, is_file = bool(name) and path.is_dir(), path.is_file()
    except OSError as error:
        raise UserError(f"Can't look at {name}: {error.strerror}. Check the path and its permissions.") from error
    if is_folder:
        tree = folder_tree(path)
        return Source(name, selection, tree.stamps, partial(_list_folder, path, tree, selection), path.resolve())
    if is_file and path.suffix.lower() in LIST_SUFFIXES:
        _refuse(selection, "A list of images", "split", "data_config", "image_column", "label_file")
        return sources.image_list_source(name, path, selection)
    if is_file and sources.is_idx_images(path.name):
        beside = {file.name: stamp(file) for file in path.parent.glob("*-ubyte*")}  # its labels are among them
        return Source(name, selection, beside, partial(_list_idx_file, path, list(beside), selection), path.resolve())
    if is_file:
        return Source(name, selection, stamp(path), partial(_list_file, path, selection), path.resolve())
    problem = f"There is no file or folder {name!r}.{_suggestion(path)}"
    if not could_be_hub_id(name):
        raise UserError(f"{problem}\nA source is {_KINDS}.")
    _refuse(selection, "A Hub dataset", "label_file")
    return sources.hub_source(name, selection, problem)


def _list_sample(path: Path) -> Listing:
    return _list_file(path, Selection()) if path.suffix else sources.list_sample(path)


def _list_file(path: Path, selection: Selection) -> Listing:
    name = path.name.lower()
    if name.endswith(".zip"):
        return _list_loose_files(path, zip_tree(path, selection.encoding), selection)
    if name.endswith(TAR_SUFFIXES):
        return _list_loose_files(path, tar_tree(path), selection)
    if name.endswith(_PARQUET_SUFFIXES):
        return _list_parquet(path.parent, [path.name], selection)
    if name.endswith(ARRAY_SUFFIXES):
        _refuse(selection, "A file of arrays", "data_config")
        return sources.list_arrays(path, selection)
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
        _refuse(selection, "A save_to_disk folder", "data_config", "label_file")
        return sources.list_saved(path, selection)
    images = list(filter(is_image_name, tree.stamps))
    parquet = sorted((name for name in tree.stamps if name.lower().endswith(_PARQUET_SUFFIXES)), key=natural_key)
    if images and not (parquet := [name for name in parquet if sources.holds_image_files(path, name)]):
        return _list_loose_files(path, tree, selection)  # never `datasets`' guesses about folders, even in a repository
    if "README.md" in tree.stamps and re.match(rb"---\s.*^configs:", tree.read_bytes("README.md"), re.S | re.M):
        _refuse(selection, "A dataset repository", "label_file")
        listing = sources.list_local_repository(path, tree, selection)
    else:
        listing = _list_parquet(path, parquet, selection) if parquet else _list_loose_files(path, tree, selection)
    return _noting(listing, images, "parquet files")


def _list_loose_files(path: Path, tree: Tree, selection: Selection) -> Listing:
    _refuse(selection, "A folder or archive of files", "data_config")
    images = list(filter(is_image_name, tree.stamps))
    if datasets := sources.find_downloads(tree.stamps):
        _refuse(selection, "MNIST or CIFAR", *_FOR_TABLES)
        listing = sources.list_download(_dataset_name(path), datasets, tree.stamps, tree.read_bytes, selection)
        return _noting(listing, images, "files of MNIST or CIFAR")
    listing = sources.list_tree(tree, selection)
    if not images:
        inner = [name for name in tree.stamps if name.lower().endswith((".zip", *TAR_SUFFIXES, *ARRAY_SUFFIXES))]
        listing.notes.append(f"Pass one of these files itself: {some_of(inner)}" if inner else _HOW_TO_CONVERT)
    return listing


def _noting(listing: Listing, images: list[str], others: str) -> Listing:
    if images:
        listing.notes.append(f"left out {len(images):,} image file(s) beside the {others}: {some_of(images)}")
    return listing


def _list_idx_file(path: Path, beside: list[str], selection: Selection) -> Listing:
    _refuse(selection, "An IDX file", *_FOR_TABLES)
    datasets = sources.find_downloads([path.name])
    return sources.list_download(
        _dataset_name(path), datasets, beside, lambda name: path.with_name(name).read_bytes(), selection
    )


def _dataset_name(path: Path) -> str:
    """The part of a path that names the dataset, as `FashionMNIST` does in `FashionMNIST/raw`."""
    path = path.resolve()
    folder = path.parent if sources.is_idx_images(path.name) else path
    return folder.parent.name if folder.name == "raw" else folder.name


def _list_parquet(folder: Path, names: list[str], selection: Selection) -> Listing:
    _refuse(selection, "Parquet", "data_config", "label_file")
    return sources.list_parquet(folder, names, selection)


def _refuse(selection: Selection, kind: str, *settings: str) -> None:
    """A flag that a kind of source has no use for is never ignored in silence."""
    if selection.label_file == NO_LABEL_FILE:
        selection = replace(selection, label_file=None)
    if given := [flag(setting) for setting in settings if getattr(selection, setting)]:
        raise UserError(f"{kind} has nothing for {' or '.join(given)} to choose. Leave that out.")


def _suggestion(path: Path) -> str:
    try:
        nearby = [str(neighbour) for neighbour in path.parent.iterdir()]
    except OSError:
        nearby = []
    close = difflib.get_close_matches(str(path), [*nearby, *SAMPLES], n=1, cutoff=0.8)
    return f" Did you mean {close[0]!r}?" if close else ""
