"""Checkpoints: one safetensors file each, written atomically and checked by a digest when read."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gan_common.files import require_format, write_atomically
from gan_common.messages import UserError, first_line, warn

_FORMAT_VERSION = 1
KEPT = 3


def save_checkpoint(folder: Path, step: int, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    outline = json.dumps({"step": step, "state": _set_tensors_aside(state, "", tensors)})
    metadata = {"format_version": str(_FORMAT_VERSION), "outline": outline, "sha256": state_digest(outline, tensors)}
    write_atomically(folder / f"step-{step:08}.safetensors", save(tensors, metadata))
    # Only now do old ones go. Later ones were found damaged, and must not push this one out.
    for old in [path for number, path in _newest_first(folder) if number <= step][KEPT:]:
        old.unlink()


def load_newest_checkpoint(folder: Path) -> tuple[int, dict[str, Any]]:
    """The step and the state of the newest whole checkpoint, or (0, {}) if none was ever written."""
    paths = [path for _, path in _newest_first(folder)]
    for path in paths:
        try:
            return load_checkpoint(path)
        except (SafetensorError, OSError, KeyError, ValueError) as error:
            warn(f"{path} is damaged and is passed over: {first_line(error)}")
    if paths:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or remove them to train from step 1.")
    return 0, {}


def load_checkpoint(path: Path) -> tuple[int, dict[str, Any]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        require_format(path, int(metadata["format_version"]), _FORMAT_VERSION)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if state_digest(metadata["outline"], tensors) != metadata["sha256"]:
        raise ValueError("its digest does not match")
    outline = json.loads(metadata["outline"])
    return outline["step"], _put_tensors_back(outline["state"], tensors)


def _newest_first(folder: Path) -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in folder.glob("*.safetensors"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _set_tensors_aside(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for nested state. Containers are tagged, so that tuples and keys that are numbers survive."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"tensor": path}
    if isinstance(value, dict):
        return {"dict": [[key, _set_tensors_aside(each, f"{path}/{key}", tensors)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        items = [_set_tensors_aside(each, f"{path}/{index}", tensors) for index, each in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": items}
    if isinstance(value, int | float | str | None):
        return value
    raise UserError(
        f"The state {path[1:]} is a {type(value).__name__}, which a checkpoint can't hold without pickling. "
        "Keep tensors, numbers, text, lists and dicts in state_dict()."
    )


def _put_tensors_back(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": path}:
            return tensors[path]
        case {"dict": pairs}:
            return {key: _put_tensors_back(each, tensors) for key, each in pairs}
        case {"list": items}:
            return [_put_tensors_back(each, tensors) for each in items]
        case {"tuple": items}:
            return tuple(_put_tensors_back(each, tensors) for each in items)
    return value


def state_digest(outline: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(outline.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
