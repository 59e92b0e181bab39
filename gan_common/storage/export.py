"""Writing and loading an export: a trained network as safetensors and JSON, with the keys of the plain layers."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from gan_common._internal.display import waiting
from gan_common._internal.files import read_json, remove_partial_files, set_aside, write_atomically, writing
from gan_common._internal.messages import UserError, first_line, warn
from gan_common.storage.migrations import task_of, upgraded_export
from gan_common.storage.model_card import model_card
from gan_common.storage.rebuilding import OwnNetwork, arguments_of, make_check, rebuild, signature_of_ours
from gan_common.training import attributes, signature

EXPORT_FILES = ("README.md", "model.safetensors", "config.json")
OWN_FACTS = "gan_common_export_facts"  # on a network, so that they go wherever a copy of it goes
_FORMAT_VERSION = 2
_PLAIN = int, float, str, type(None)  # the attributes that JSON can hold

Description = dict[str, Any]  # an export's config.json

_CONFIG = "config.json"  # an export is whole once it has this
_OUR_NAMES = r"config\.json|model\.safetensors|README\.md"
_NEXT = ".next"  # a whole new export, whose files have yet to move into place


def write_export(
    folder: Path, network: nn.Module, step: int, score: dict[str, Any] | None, origin: dict[str, Any]
) -> None:
    with waiting(f"Writing {folder}"):
        description, why_unchecked = describe(network, step, score, origin)
        if why_unchecked:
            name = type(network).__name__
            warn(f"Loading the export of {name} can't check the rebuilt network, because {why_unchecked}.", once=True)
        files = export_content(description, weights_of(network))
        before, card = our_description(folder), folder / "README.md"
        if card.exists() and not (before and card.read_bytes() in (model_card(before, own) for own in (True, False))):
            warn(f"{card} may hold your edits, so it is left as it is. Delete it to get a new one.", once=True)
            del files["README.md"]
        if before is None:  # then we did not write any files that have these names
            set_aside(folder / "model.safetensors")
            set_aside(folder / "config.json")
        replace_export(folder, files)


def describe(
    network: nn.Module, step: int, score: dict[str, Any] | None, origin: dict[str, Any]
) -> tuple[Description, str | None]:
    """The description, and the reason if it has no check. A network without a check is still exported."""
    kind, arguments = type(network), arguments_of(network)
    called_with = signature.of(network) or (signature_of_ours(arguments) if arguments else None)
    check, why_unchecked = None, None
    if called_with is None:
        why_unchecked = "its inputs are unknown. Pass some to run.finish() or run.export() as example="
    else:
        try:
            check = make_check(network, called_with)
        except Exception as error:  # the user's forward() may raise anything
            why_unchecked = f"it fails on made-up inputs on the CPU: {first_line(error)}"
    description = {
        "format_version": _FORMAT_VERSION,
        "architecture": kind.__name__ if arguments else f"{kind.__module__}.{kind.__qualname__}",
        "arguments": arguments,
        "step": step,
        "score": score,
        **origin,
        **vars(network).get(OWN_FACTS, {}),
        "attributes": {path: value for path, value in attributes.changed(network).items() if isinstance(value, _PLAIN)},
        "signature": called_with,
        "check": check,
    }
    return {"task": task_of(description)} | description, why_unchecked


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    state = network.state_dict()
    return {name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in state.items()}


def export_content(description: Description, weights: dict[str, Tensor]) -> dict[str, bytes]:
    """What each of `EXPORT_FILES` holds."""
    try:
        rebuild(Path(), description, weights, None)
        needs_own_code = False
    except UserError:
        needs_own_code = True
    return {
        "README.md": model_card(description, needs_own_code),
        "model.safetensors": save(weights, {"format": "pt"}),
        "config.json": f"{json.dumps(description, indent=2)}\n".encode(),
    }


def load_export(folder: str | os.PathLike[str], network: OwnNetwork | None = None) -> nn.Module:
    """The network in an export, on the CPU and in eval mode, checked to compute what the trained one did.

    Args:
        folder: An export, such as `RUN/export/best`, or a finished run, which stands for its last model.
        network: For a network of your own: the module to load the weights into, a class or function that builds it,
            or "FILE.py:NAME" of one. A builder's parameters are filled in by name, from the run's settings and from
            `channels`, `classes` and `num_classes` of its data; one called `cfg` or `settings` gets all the settings.
    """
    folder, description = find_export(folder)
    try:
        weights = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Can't read the weights in {folder}: {first_line(error)}. Copy the export again.") from error
    if any(weight.isnan().any() for weight in weights.values()):
        raise UserError(f"The weights in {folder} are not finite. Use export/best, or copy the export again.")
    return rebuild(folder, description, weights, network)


def find_export(path: str | os.PathLike[str]) -> tuple[Path, Description]:
    """The folder and the description of an export, or of a run's."""
    folder = Path(path, "export") if Path(path, "export").is_dir() else Path(path)
    description = export_description(folder)
    if description is None or "architecture" not in description:
        message = f"{path} is neither an export nor a finished run. Check the path, or let the run finish."
        if (folder / "best" / "config.json").exists():
            message += f" Its best model so far is {folder / 'best'}."
        raise UserError(message)
    return folder, description


def export_description(folder: Path) -> Description | None:
    return upgraded_export(read_json(folder / "config.json", _FORMAT_VERSION)) if has_export(folder) else None


def our_description(folder: Path) -> Description | None:
    """None also where the folder holds another program's config.json."""
    try:
        description = export_description(folder)
    except UserError:
        return None
    return description if description and "architecture" in description else None


def files_of_exports(export: Path) -> list[Path]:
    """The files of a run's `export/` and of the further exports in it, without any that the user keeps there."""
    folders = [export, *sorted(filter(Path.is_dir, export.glob("[!.]*")))]
    files = [folder / name for folder in folders if our_description(folder) for name in EXPORT_FILES]
    return list(filter(Path.is_file, files))


def replace_export(folder: Path, files: dict[str, bytes]) -> None:
    """A kill at any moment leaves the old export or the new one, and never new weights beside an old config."""
    staging = folder / f"{_NEXT}.{os.getpid()}.partial"
    with writing(folder):
        _move_in(folder, is_writer=True)
        try:
            for name, content in files.items():
                write_atomically(staging / name, content)
            staging.replace(folder / _NEXT)
        finally:
            remove_partial_exports(folder)
        _move_in(folder, is_writer=True)


def remove_partial_exports(folder: Path) -> None:
    """What a kill or a full disk left of new exports that were never whole."""
    for staging in folder.glob(f"{_NEXT}*.partial"):
        if re.fullmatch(r"\.next(\.\d+)?\.partial", staging.name) and staging.is_dir() and not staging.is_symlink():
            remove_partial_files(staging, _OUR_NAMES)
            for file in _our_files(staging):
                file.unlink()
            with suppress(OSError):  # it holds something else too
                staging.rmdir()


def has_export(folder: Path) -> bool:
    """Whether the folder holds a whole export, after finishing any replacement that a kill interrupted."""
    if not (folder / _CONFIG).exists():  # until the old config has gone, a run that is still going may remove it
        with suppress(OSError):  # the folder is read-only
            _move_in(folder, is_writer=False)
    return (folder / _CONFIG).exists()


def _move_in(folder: Path, *, is_writer: bool) -> None:
    with suppress(FileNotFoundError):  # there is nothing to move, or another process is moving it
        files = _our_files(folder / _NEXT)
        if set((folder / _NEXT).iterdir()) - set(files):  # other programs have a .next too
            return
        if is_writer and folder / _NEXT / _CONFIG in files:
            (folder / _CONFIG).unlink(missing_ok=True)
        for file in sorted(files, key=lambda file: file.name == _CONFIG):
            with suppress(FileNotFoundError):
                file.replace(folder / file.name)
        (folder / _NEXT).rmdir()


def _our_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if re.fullmatch(_OUR_NAMES, file.name)]
