"""Names on the Hugging Face Hub."""

import re
from pathlib import Path

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl")

_DATA_SUFFIXES = (".zip", ".parquet", ".txt", ".npy", ".npz", ".tar", ".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz")


def could_be_hub_id(name: str) -> bool:
    """`owner/name`, unless there is a folder `owner` here or the name is a file's."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name, re.ASCII)
    return bool(match and not Path(match[1]).exists() and not name.lower().endswith(_DATA_SUFFIXES + WEIGHT_SUFFIXES))
