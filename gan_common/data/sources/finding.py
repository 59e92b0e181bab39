"""Working out what kind of source a name stands for. `datasets` and Arrow are imported only when they are needed."""

import difflib
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gan_common.data.sources.bundled import SAMPLES
from gan_common.data.sources.folders import list_tree
from gan_common.data.sources.image_files import is_image_name, open_image
from gan_common.data.sources.listing import Item, Listing, Selection, Source, natural_key
from gan_common.data.sources.splits import choose_split
from gan_common.data.sources.trees import Tree, folder_tree, stamp, zip_tree
from gan_common.files import cache_folder
from gan_common.messages import UserError, first_line, some_of

_KINDS = "a folder, a zip, a parquet file, a save_to_disk folder, a Hub dataset id (owner/name), or " + ", ".join(
    SAMPLES
)


def find_source(name: str, selection: Selection) -> Source:
    path = Path(name).expanduser()
    if name in SAMPLES:
        if selection != Selection(prefer_test=selection.prefer_test):
            raise UserError(f"{name} has no splits, configs or columns to choose from. Leave those flags out.")
        return Source(name, SAMPLES[name])
    try:
        is_folder, is_file = bool(name) and path.is_dir(), path.is_file()
    except OSError as error:
        raise UserError(f"Can't look at {name}: {error.strerror}. Check the path and its permissions.") from error
    if is_folder:
        tree = folder_tree(path)
        return Source(tree.stamps, partial(_list_folder, path, tree, selection), path.resolve())
    if is_file:
        return Source(stamp(path), partial(_list_file, path, selection), path.resolve())
    if could_be_hub_id(name):
        return _hub_source(name, selection)
    raise UserError(f"There is no file or folder {name!r}.{_suggestion(path)}\nA source is {_KINDS}.")


def _list_file(path: Path, selection: Selection) -> Listing:
    if path.suffix.lower() == ".zip":
        _refuse_config(selection)
        return list_tree(zip_tree(path), selection)
    if _is_parquet(path.name):
        return _list_parquet(path.parent, [path.name], selection)
    if is_image_name(path.name):
        return Listing(1, [Item(path.name, partial(open_image, path))])
    raise UserError(f"{path} is not a dataset. Unpack it, or pass the folder that it is in.\nA source is {_KINDS}.")


def _list_folder(path: Path, tree: Tree, selection: Selection) -> Listing:
    if "dataset_dict.json" in tree.stamps or {"state.json", "dataset_info.json"} <= tree.stamps.keys():
        _refuse_config(selection)
        return _list_dataset(path, selection, *_open_saved(path, selection))
    images, parquet = (
        list(filter(is_image_name, tree.stamps)),
        sorted(filter(_is_parquet, tree.stamps), key=natural_key),
    )
    if images and not (parquet and _holds_images(path / parquet[0])):
        _refuse_config(selection)
        return list_tree(tree, selection)  # never `datasets`' guesses about folders, even in a repository
    if "README.md" in tree.stamps and re.match(rb"---\s.*^configs:", tree.read_bytes("README.md"), re.S | re.M):
        listing = _list_local_repository(path, tree, selection)
    else:
        listing = _list_parquet(path, parquet, selection) if parquet else list_tree(tree, selection)
    if images:
        listing.notes.append(f"left out {len(images):,} image file(s) beside the parquet files: {some_of(images)}")
    return listing


def _list_local_repository(path: Path, tree: Tree, selection: Selection) -> Listing:
    """`datasets` reads a path as a glob and caches by modification time, so it gets links in a scratch folder."""
    scratch = Path(tempfile.mkdtemp(dir=cache_folder("scratch")))
    weakref.finalize(tree, shutil.rmtree, scratch, ignore_errors=True)
    for name in tree.stamps:
        link = scratch / "dataset" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.absolute() / name)
    dataset, notes = _open_repository(str(path), selection, str(scratch / "dataset"), str(scratch / "cache"))
    return _list_dataset(path, selection, dataset, notes)


def _list_parquet(folder: Path, names: list[str], selection: Selection) -> Listing:
    from gan_common.data.sources.tables import list_table, parquet_split, parquet_table

    _refuse_config(selection)
    has_split_column = "split" in parquet_table([folder / names[0]]).schema.names
    chosen, notes = (names, []) if has_split_column else parquet_split(names, selection)
    return list_table(parquet_table([folder / name for name in chosen]), selection, notes)


def _holds_images(file: Path) -> bool:
    from gan_common.data.sources.tables import holds_image_files, parquet_table

    return holds_image_files(parquet_table([file]))


def _list_dataset(folder: Path, selection: Selection, dataset: Any, notes: list[str]) -> Listing:
    from gan_common.data.sources.tables import dataset_table, list_table

    return list_table(dataset_table(dataset, folder), selection, notes)


def _hub_source(name: str, selection: Selection) -> Source:
    try:
        dataset, notes = _open_repository(name, selection, name, None)
    except _LoadError as error:
        raise UserError(
            f"There is no file or folder {name!r}.{_suggestion(Path(name))}\n"
            f"If you meant a Hub dataset, check its id and `hf auth login`: {first_line(error.__cause__ or error)}"
        ) from error
    identity = {file["filename"]: stamp(Path(file["filename"])) for file in dataset.cache_files}
    return Source(identity, partial(_list_dataset, Path(), selection, dataset, notes))


class _LoadError(UserError):
    pass


def _open_saved(path: Path, selection: Selection) -> tuple[Any, list[str]]:
    from datasets import load_from_disk

    return _one_split(str(path), partial(load_from_disk, str(path)), selection)


def _open_repository(name: str, selection: Selection, place: str, cache: str | None) -> tuple[Any, list[str]]:
    from datasets import load_dataset

    return _one_split(name, partial(load_dataset, place, selection.config, cache_dir=cache), selection)


def _one_split(name: str, load: Callable[[], Any], selection: Selection) -> tuple[Any, list[str]]:
    try:
        loaded = load()
    except Exception as error:  # `datasets` and the Hub's client raise many kinds
        if re.match("BuilderConfig|Config name is missing", str(error)):
            reason = " ".join(str(error).split("Example of usage")[0].split())
            raise UserError(f"Choose one of the configs of {name} with --data-config. {reason}") from error
        raise _LoadError(f"`datasets` can't load {name}: {first_line(error)}") from error
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    chosen, notes = choose_split(splits, selection)
    return splits[chosen], notes


def could_be_hub_id(name: str) -> bool:
    """`owner/name`, unless there is a folder `owner` here or the name is a file's."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return bool(match and not Path(match[1]).exists() and not name.lower().endswith((".zip", ".parquet")))


def _suggestion(path: Path) -> str:
    try:
        nearby = [str(each) for each in path.parent.iterdir()]
    except OSError:
        nearby = []
    close = difflib.get_close_matches(str(path), [*nearby, *SAMPLES], n=1, cutoff=0.8)
    return f" Did you mean {close[0]!r}?" if close else ""


def _is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def _refuse_config(selection: Selection) -> None:
    if selection.config:
        raise UserError("Only Hub datasets and dataset repositories of tables have configs. Leave out --data-config.")
