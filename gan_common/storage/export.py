"""A trained network as safetensors and JSON, with the keys of the plain layers."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from gan_common import models
from gan_common.files import read_json, write_atomically, write_json
from gan_common.messages import UserError, first_line
from gan_common.models.parts import Rebuildable
from gan_common.storage.model_card import model_card

EXPORT_FILES = ("README.md", "model.safetensors", "config.json")  # an export is whole once it has the last
_FORMAT_VERSION = 1


def write_export(
    folder: Path, network: nn.Module, step: int, score: dict[str, Any] | None, origin: dict[str, Any]
) -> None:
    weights = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }
    kind = type(network)
    is_ours = isinstance(network, Rebuildable) and getattr(models, kind.__name__, None) is kind
    description = {
        "format_version": _FORMAT_VERSION,
        "architecture": kind.__name__ if is_ours else f"{kind.__module__}.{kind.__qualname__}",
        "arguments": network.arguments if is_ours else None,
        "step": step,
        "score": score,
        **origin,
    }
    write_atomically(folder / "README.md", model_card(description).encode(errors="backslashreplace"))
    write_atomically(folder / "model.safetensors", save(weights, {"format": "pt"}))
    write_json(folder / "config.json", description)


def export_description(folder: Path) -> dict[str, Any] | None:
    file = folder / "config.json"
    return read_json(file, _FORMAT_VERSION) if file.exists() else None


def find_export(path: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    """The folder and the description of an export, or of a run's."""
    folder = Path(path, "export") if Path(path, "export").is_dir() else Path(path)
    description = export_description(folder)
    if description is None or "architecture" not in description:
        best = f" Its best generator so far is {folder / 'best'}." * (folder / "best" / "config.json").exists()
        raise UserError(f"{path} is neither an export nor a finished run. Check the path, or let the run finish.{best}")
    return folder, description


def load_export(folder: str | os.PathLike[str]) -> nn.Module:
    """The network in an export, such as `export/best/`, or a finished run's last one, on the CPU and in eval mode."""
    folder, description = find_export(folder)
    kind = getattr(models, description["architecture"], None)
    if not (isinstance(kind, type) and issubclass(kind, Rebuildable)):
        raise UserError(
            f"{folder} holds a {description['architecture']}, which is not one of gan_common's networks.\n"
            "Build it yourself, and give load_state_dict the result of safetensors.torch.load_file."
        )
    with torch.random.fork_rng(devices=[]):
        network = kind(**description["arguments"])
    try:
        network.load_state_dict(load_file(folder / "model.safetensors"))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Can't read the weights in {folder}: {first_line(error)}. Copy the export again.") from error
    return network.eval().to(memory_format=torch.channels_last)  # as in training, so that it rounds the same
