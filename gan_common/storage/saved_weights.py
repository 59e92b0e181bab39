"""Reading weights from an export, a run, a checkpoint or someone else's state dict, without unpickling code."""

import argparse
import pickle
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from gan_common._internal.files import read_json_object, refuse_a_failed_download
from gan_common._internal.hub import locate
from gan_common._internal.messages import UserError, first_line
from gan_common.storage.checkpoints import load_checkpoint, load_newest_checkpoint
from gan_common.storage.export import export_description
from gan_common.storage.folder import read_config
from gan_common.training.spectral import plain_key


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, Tensor]  # by `plain_key`, with the keys of nested dicts joined by dots
    classes: list[str] | None  # where the file knows them
    settings: dict[str, Any]  # of the run that they are from, where the file knows them
    script: str | None = None  # likewise
    preset: dict[str, Any] | None = None  # its name and its settings

    def converted_by(self, convert: Any) -> "SavedWeights":
        """`convert` gives the tensors under our names, with the settings that they show, or else None."""
        converted = convert(self.tensors)
        return SavedWeights(converted[0], None, converted[1]) if converted else self


def read_weights(names: list[str]) -> SavedWeights:
    """From paths, or from the Hub. The tensors of several files go under each file's name."""
    paths = [locate(name, ["config.json", "model.safetensors"]) for name in names]
    files = list(map(_read, paths))
    if len(files) == 1:
        return files[0]
    stems = [
        path.stem if path.stem != paths[index - 1].stem else f"file {index + 1}" for index, path in enumerate(paths)
    ]
    tensors = {
        f"{stem}.{key}": tensor for stem, file in zip(stems, files, strict=True) for key, tensor in file.tensors.items()
    }
    return SavedWeights(tensors, next((file.classes for file in files if file.classes), None), files[0].settings)


def _read(path: Path) -> SavedWeights:
    if not path.exists():
        raise UserError(
            f"There is no file or folder {str(path)!r} for --init-from. Pass a run, an export or a state dict."
        )
    refuse_a_failed_download(path)
    try:
        state, classes = _read_folder(path) if path.is_dir() else _read_file(path)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than plain tensors, and loading it could run code, so it was not loaded.\n"
            "Where you trust it, load it yourself and save only the network's state_dict(). For NVIDIA's .pkl files, "
            "docs/gans.md has the lines that do so."
        ) from error
    except Exception as error:  # a damaged file makes the readers raise almost anything
        raise UserError(
            f"Can't read weights from {path}: {first_line(error)}. Check or copy the file again."
        ) from error
    tensors = {plain_key(key): tensor for key, tensor in _flatten(state, "")}
    config = _config_beside(path)
    return SavedWeights(tensors, classes, config.get("recipe", {}), config.get("script"), config.get("preset"))


def _read_folder(path: Path) -> tuple[Any, list[str] | None]:
    if (path / "b-to-a" / "model.safetensors").exists():  # CycleGAN exports its two generators apart
        first, second = (load_file(folder / "model.safetensors") for folder in (path, path / "b-to-a"))
        return {"first": first, "second": second}, None
    if (path / "model.safetensors").exists():
        return _read_file(path / "model.safetensors")
    if not (path / "config.json").exists():
        raise UserError(f"{path} is neither a run nor an export. Pass one of those, or a file of weights.")
    step, state = load_newest_checkpoint(path / "checkpoints")
    if step < (export_description(path / "export") or {}).get("step", 0):
        return _read_folder(path / "export")
    if not state:
        raise UserError(f"The run {path} has no checkpoint or export yet. Let it train on first.")
    return _networks(state), _classes_of_run(path)


def _read_file(path: Path) -> tuple[Any, list[str] | None]:
    if path.suffix != ".safetensors":
        # Many training scripts save their flags beside the weights. A Namespace only holds values.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")  # it loads, or our error says why not
            return torch.load(path, map_location="cpu", weights_only=True), None
    with safe_open(path, "pt") as file:
        is_checkpoint = "outline" in (file.metadata() or {})
    if is_checkpoint:
        return _networks(load_checkpoint(path)[1]), _classes_of_run(path.absolute().parent.parent)
    beside = path.with_name("config.json")
    is_export = path.name == "model.safetensors" and beside.exists() and b'"format_version"' in beside.read_bytes()
    description = export_description(path.parent) if is_export else None
    return load_file(path), ((description or {}).get("arguments") or {}).get("classes")


def _networks(state: dict[str, Any]) -> dict[str, Any]:
    return {name: part["network"] for name, part in state.items() if isinstance(part, dict) and "network" in part}


def _classes_of_run(path: Path) -> list[str] | None:
    if not (path / "config.json").exists():
        return None
    facts = read_config(path / "config.json")["facts"].values()
    return next((topic["classes"] for topic in facts if topic.get("classes")), None)


def _config_beside(path: Path) -> dict[str, Any]:
    """The config of the run or the export that is at this path, or that holds this file."""
    folder = path if path.is_dir() else path.absolute().parent
    with suppress(UserError):
        if path.is_dir() or path.suffix == ".safetensors":
            config = read_json_object((folder.parent if folder.name == "checkpoints" else folder) / "config.json")
            return config if "format_version" in config else {}
    return {}


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield key.removeprefix("."), value
    elif isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(inner, f"{key}.{name}")
