"""Checkpoints: nested state in one safetensors file, with no pickling, written atomically and checked by a digest."""

import hashlib
import json
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gan_common._internal.digests import digest, state_digest
from gan_common._internal.files import require_format, set_aside, write_atomically
from gan_common._internal.messages import UserError, first_line, warn

# Version 1 is a subset of 2: it has no arrays, and no state for each process. Version 3 has tensors in other files.
_FORMAT_VERSION = 3
_KEPT = 3
_LEAST_SHARED_BYTES = 2**20  # below it, or below half of a checkpoint, one whole file is handier
_MODELS = "kept models"  # no keyword has a space, so this is no tracked name


def save_checkpoint(
    folder: Path,
    step: int,
    state: dict[str, Any],
    recipe_hash: str = "",
    models: dict[str, Any] | None = None,
    first_tensors: Container[str] = (),
) -> None:
    """`state` is what training continues from, and `models` what `KeptModels` adds for use before the run ends.

    `first_tensors` has the digests of the tensors that the launch began with.
    """
    packed, tensors = pack(state)
    packed_models, of_models = pack({_MODELS: models or {}})
    same_as = {name: twin for name, tensor in of_models.items() if (twin := _twin(name, tensor, tensors))}
    tensors |= {name: tensor for name, tensor in of_models.items() if name not in same_as}
    elsewhere = _store_once(folder, tensors, first_tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in elsewhere}
    contents = {"step": step, "state": packed, "models": packed_models, "same_as": same_as}
    outline = json.dumps(contents | ({"elsewhere": elsewhere} if elsewhere else {}))
    metadata = {"format_version": "3" if elsewhere else "2", "outline": outline}
    metadata["sha256"] = packed_digest(outline, tensors)
    metadata["recipe_hash"] = recipe_hash
    path = _path(folder, step)
    if not _is_ours(path, step, recipe_hash):
        set_aside(path)
    write_atomically(path, save(tensors, metadata))
    # Old checkpoints are removed only now. Any of a later step is damaged, so it does not count among those to keep.
    ours = [file for number, file in newest_first(folder) if number <= step and _is_ours(file, number, recipe_hash)]
    for old in ours[_KEPT:]:
        old.unlink()


def load_newest_checkpoint(folder: Path, recipe_hash: str | None = None) -> tuple[int, dict[str, Any]]:
    """The step and the state of the newest whole checkpoint, or (0, {}) if none was ever written."""
    for _, path in newest_first(folder):
        with skipping_if_damaged(path):
            return load_checkpoint(path, recipe_hash)
    if newest_first(folder):
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or remove them to train from step 1.")
    return 0, {}


def load_checkpoint(path: Path, recipe_hash: str | None = None) -> tuple[int, dict[str, Any]]:
    outline, tensors = _read(path, recipe_hash)
    return outline["step"], unpack(outline["state"], tensors)


def load_models(path: Path) -> dict[str, Any]:
    """The `models` that a checkpoint was saved with. Those of earlier releases have none."""
    outline, tensors = _read(path, None)
    if "models" not in outline:
        return {}
    tensors |= {name: tensors[twin] for name, twin in outline["same_as"].items()}
    return unpack(outline["models"], tensors)[_MODELS]


def newest_first(folder: Path) -> list[tuple[int, Path]]:
    """The steps and the files of the checkpoints in a folder."""
    matches = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in folder.glob("*.safetensors"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


@contextmanager
def skipping_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        warn(f"{path} is damaged and is passed over: {first_line(error)}")


def _read(path: Path, recipe_hash: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        require_format(path, int(metadata["format_version"]), _FORMAT_VERSION)
        if recipe_hash and metadata.get("recipe_hash", recipe_hash) != recipe_hash:  # format 1 does not say
            raise UserError(
                f"{path} is from another run: its recipe has the hash {metadata['recipe_hash']}, not {recipe_hash}.\n"
                "Move it out of that folder. To start a new run from it, pass it as --init-from."
            )
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if packed_digest(metadata["outline"], tensors) != metadata["sha256"]:
        raise ValueError("its digest does not match")
    outline = json.loads(metadata["outline"])
    for name, (file_name, key) in outline.get("elsewhere", {}).items():
        if not (other := path.with_name(file_name)).exists():
            raise UserError(f"{path} needs {file_name}, which has the weights that never changed. Copy it beside it.")
        with safe_open(other, "pt") as file:
            tensors[name] = file.get_tensor(key).clone()
        if state_digest(tensors[name]) != key:
            raise ValueError(f"the digest of {file_name} does not match")
    return outline, tensors


def _store_once(folder: Path, tensors: dict[str, Tensor], first: Container[str]) -> dict[str, tuple[str, str]]:
    """Put what has not changed, such as a frozen backbone, in a file that all checkpoints share. Returns its places."""
    keys, homes = {name: state_digest(tensor) for name, tensor in tensors.items()}, dict[str, str]()
    for path in sorted(folder.glob("unchanged-*.safetensors")):
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            homes |= dict.fromkeys(file.keys(), path.name)
    homeless = {name: tensor for name, tensor in tensors.items() if keys[name] not in homes}
    unchanged = {name: tensor for name, tensor in homeless.items() if keys[name] in first}
    if _size(unchanged) > max(_size(homeless) / 2, _LEAST_SHARED_BYTES):
        by_key = {keys[name]: tensor for name, tensor in unchanged.items()}
        path = folder / f"unchanged-{digest(sorted(by_key))[:12]}.safetensors"
        write_atomically(path, save(by_key, {"format_version": "3"}))
        homes |= dict.fromkeys(by_key, path.name)
    return {name: (homes[key], key) for name, key in keys.items() if key in homes}


def _size(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _twin(name: str, tensor: Tensor, saved: dict[str, Tensor]) -> str | None:
    """The name of an equal tensor that is saved anyway. Nearly all of a model's weights have one."""
    key = name.rpartition("/")[2]
    alike = [other for other in saved if other.endswith(key) and saved[other].dtype == tensor.dtype]
    return next((other for other in alike if torch.equal(saved[other], tensor)), None)


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}.safetensors"


def _is_ours(path: Path, step: int, recipe_hash: str) -> bool:
    """Whether this run wrote the file, under this name. A copy that the user has made is theirs."""
    if path != _path(path.parent, step) or path.is_symlink():
        return False
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        return json.loads(metadata["outline"])["step"] == step and metadata.get("recipe_hash") in (recipe_hash, None)
    except (SafetensorError, OSError, KeyError, ValueError):
        return False


def pack(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """An outline that JSON can hold, and CPU copies of the tensors, under names such as /D/network/main.0.weight."""
    tensors: dict[str, Tensor] = {}
    return _set_tensors_aside(state, "", tensors), tensors


def unpack(outline: Any, tensors: dict[str, Tensor]) -> Any:
    match outline:
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"dict": pairs}:
            return {unpack(key, tensors): unpack(value, tensors) for key, value in pairs}
        case {"list": items}:
            return [unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(unpack(item, tensors) for item in items)
    return outline


def packed_digest(outline: str, tensors: dict[str, Tensor]) -> str:
    total = hashlib.sha256(outline.encode())
    for name in sorted(tensors):
        total.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def pinned_digest(state: Any) -> str:
    """A hash for facts that runs store, so it must never change."""
    outline, tensors = pack(state)
    return packed_digest(json.dumps(outline), tensors)[:32]


def _set_tensors_aside(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Containers are tagged, so that tuples and keys that are not text survive."""
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if isinstance(value, Tensor) or is_array:
        while path in tensors:  # the keys 1 and "1" spell the same path
            path += "'"
        tensor = torch.from_numpy(value.copy()) if is_array else value.detach()
        tensors[path] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"array" if is_array else "tensor": path}
    if isinstance(value, dict):
        pairs = [
            [_set_tensors_aside(key, path, tensors), _set_tensors_aside(inner, f"{path}/{key}", tensors)]
            for key, inner in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_set_tensors_aside(inner, f"{path}/{index}", tensors) for index, inner in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": items}
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    if isinstance(value, int | float | str | None):
        return value
    raise UserError(
        f"The state {path[1:]} is a {type(value).__name__}, which a checkpoint can't hold without pickling. "
        "Keep tensors, arrays, numbers, text, lists and dicts in state_dict()."
    )
