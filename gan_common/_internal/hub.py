"""Telling a name on the Hugging Face Hub from a path, and fetching a model from there."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gan_common._internal.messages import UserError, first_line, some_of

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl")

_DATA_SUFFIXES = (".zip", ".parquet", ".txt", ".npy", ".npz", ".tar", ".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz")


def could_be_hub_id(name: str) -> bool:
    """`owner/name`, unless there is a folder `owner` here or the name is a file's."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return bool(match and not Path(match[1]).exists() and not name.lower().endswith(_DATA_SUFFIXES + _WEIGHT_SUFFIXES))


def locate(name: str, files: Sequence[str], **options: Any) -> Path:
    """A path as it is, or the folder into which a model on the Hub has been downloaded with these `files`.

    `owner/model/file` gives that file, as does `owner/model` if it is no export and has one file of weights.
    """
    path, parts = Path(name).expanduser(), name.split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    if path.exists() or not could_be_hub_id(repository):
        return path
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        folder = Path(
            snapshot_download(repository, allow_patterns=["config.json", file] if file else [*files], **options)
        )
        if (folder / (file or "model.safetensors")).is_file():
            return folder / file
        found = [name for name in list_repo_files(repository, **options) if name.endswith(_WEIGHT_SUFFIXES)]
    except Exception as error:  # the Hub's client raises many kinds
        raise UserError(
            f"There is no file or folder {name!r}.\n"
            f"If you meant a model on the Hub, check its id and `hf auth login`: {first_line(error)}"
        ) from error
    if not file and len(found) == 1:
        return locate(f"{repository}/{found[0]}", files, **options)
    raise UserError(
        f"Can't tell which weights {name} means. That model on the Hub has: {some_of(found, 10) or 'none'}.\n"
        f"Name one, as in --init-from {repository}/FILE."
    )
