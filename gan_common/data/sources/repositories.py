"""Sources that load through `datasets`: the Hub's, local clones with configs, and `save_to_disk` folders."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import datasets

from gan_common._internal.files import cache_folder
from gan_common._internal.messages import UserError, first_line
from gan_common.data.sources.arrow import dataset_table, only_names_zipped_images, splits_in_column
from gan_common.data.sources.folders import list_by_folder
from gan_common.data.sources.listing import Listing, Selection, Source
from gan_common.data.sources.splits import choose_split
from gan_common.data.sources.table import select
from gan_common.data.sources.trees import Tree, stamp


class _LoadError(UserError):
    """`datasets` could not load a source."""


def hub_source(name: str, selection: Selection, not_here: str) -> Source:
    """`not_here` says that the name is no local path."""
    # In the usual place, a dataset that lacks some splits would be taken for the whole by the user's other programs.
    wanted = quote(selection.split or ("test" if selection.prefer_test else "train"), safe="")
    cache = Path(datasets.config.HF_DATASETS_CACHE, "gan_common", f"split-{wanted}")
    try:
        dataset, notes = _one_split(name, partial(_load, name, cache, selection), selection)
    except _LoadError as error:
        raise UserError(_why_not_loaded(name, error.__cause__ or error, not_here)) from error
    identity = {file["filename"]: stamp(Path(file["filename"])) for file in dataset.cache_files}
    return Source(name, selection, identity, partial(_list_dataset, Path(), selection, dataset, notes))


def _load(name: str, cache: Path, selection: Selection) -> Any:
    """As `load_dataset`, but only the split that is read is downloaded. The others are None."""
    try:
        builder: Any = datasets.load_dataset_builder(name, selection.data_config, cache_dir=str(cache))
    except ConnectionError:  # the whole of it may have been downloaded earlier
        return datasets.load_dataset(name, selection.data_config)
    files = builder.config.data_files or {}  # there are none where it comes from the cache, without the Hub
    splits = dict.fromkeys(map(str, files))
    if len(files) > 1:
        split = choose_split(splits, selection)[0]
        files = builder.config.data_files = type(files)({split: files[split]})
    if any(file.lower().endswith(".zip") for split in files for file in files[split]):
        builder.config.drop_labels = True  # `datasets` fails on class folders in a zip, so `list_by_folder` reads them
    try:
        builder.download_and_prepare(verification_mode="no_checks")  # they would miss the other splits
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None  # its own message says only that an error occurred
    return splits | builder.as_dataset()


def _why_not_loaded(name: str, error: BaseException, not_here: str) -> str:
    reason = first_line(error)
    if "is a gated dataset" in reason:
        return (
            f"{name} is a gated dataset. Accept its terms at https://huggingface.co/datasets/{name}, and log in with "
            "`hf auth login`."
        )
    if isinstance(error, datasets.exceptions.DatasetNotFoundError):
        return f"{not_here}\nIf you meant a Hub dataset, check its id and `hf auth login`: {reason}"
    if isinstance(error, ConnectionError | TimeoutError) or "connection" in reason.lower():
        return (
            f"Can't reach the Hub, and {name} has not been downloaded: {reason}\n"
            "Check the network and HF_HUB_OFFLINE, or run once where there is a network and copy HF_HOME here.\n"
            f"If you meant a path: {not_here}"
        )
    return f"`datasets` can't load {name} from the Hub: {reason}\nTry again, or download it and pass its folder."


def list_saved(path: Path, selection: Selection) -> Listing:
    return _list_dataset(
        path, selection, *_one_split(str(path), partial(datasets.load_from_disk, str(path)), selection)
    )


def list_local_repository(path: Path, tree: Tree, selection: Selection) -> Listing:
    """`datasets` reads a path as a glob and caches by modification time, so it gets links in a scratch folder."""
    scratch = Path(tempfile.mkdtemp(dir=cache_folder("scratch")))
    weakref.finalize(tree, shutil.rmtree, scratch, ignore_errors=True)
    for name in tree.stamps:
        link = scratch / "dataset" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            link.symlink_to(path.absolute() / name)
        except OSError as error:
            raise UserError(
                f"Can't make links to {path} in {scratch.parent}: {error.strerror}.\n"
                "Set GAN_COMMON_CACHE to a disk that has symbolic links. On Windows, use WSL."
            ) from error
    load = partial(_load, str(scratch / "dataset"), scratch / "cache", selection)
    return _list_dataset(path, selection, *_one_split(str(path), load, selection))


def _list_dataset(folder: Path, selection: Selection, dataset: Any, notes: list[str]) -> Listing:
    table = dataset_table(dataset, folder, notes)
    listing = select(table, selection)
    return list_by_folder(listing, selection) if only_names_zipped_images(table) else listing


def _one_split(name: str, load: Callable[[], Any], selection: Selection) -> tuple[Any, list[str]]:
    try:
        loaded = load()
    except UserError:
        raise
    except Exception as error:  # `datasets` and the Hub's client raise many kinds
        if re.match("BuilderConfig|Config name is missing", str(error)):
            reason = " ".join(str(error).split("Example of usage")[0].split())
            raise UserError(f"Choose one of the configs of {name} with --data-config. {reason}") from error
        raise _LoadError(f"`datasets` can't load {name}: {first_line(error)}") from error
    splits = loaded if isinstance(loaded, dict) else {str(loaded.split or "train"): loaded}
    if selection.split and len(splits) == 1 and selection.split not in splits:  # its one table may have a split column
        (dataset,) = splits.values()
        if splits_in_column(dataset_table(dataset, Path()), selection):
            return dataset, []
    chosen, notes = choose_split(splits, selection)
    return splits[chosen], notes
