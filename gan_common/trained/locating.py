"""Finding the model that a name stands for: an export, a checkpoint, a run, or an id on the Hub."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.hub import could_be_hub_id
from gan_common._internal.messages import UserError, say, some_of, warn
from gan_common._internal.private_names import tree_map_only
from gan_common.storage.checkpoints import load_models, newest_first, skipping_if_damaged
from gan_common.storage.export import Description, describe, find_export, load_export, our_description
from gan_common.storage.folder import config_of_run_around
from gan_common.storage.migrations import upgraded_export
from gan_common.storage.rebuilding import OwnNetwork, rebuild
from gan_common.training.inference import settle_for_inference

_ROWS_AT_ONCE = 64  # for a checkpoint that has left its run


def is_model(name: str) -> bool:
    """Whether it stands for a model, and not for a source of images."""
    path = Path(name).expanduser()
    if not path.exists():
        return could_be_hub_id(name) or "export" in path.parts[-2:]  # which a run may have yet to write
    if path.suffix == ".safetensors" or (path.name == "export" and path.with_name("checkpoints").is_dir()):
        return True
    has_results = any((path / file).exists() for file in ("model.safetensors", "metrics.jsonl"))
    return has_results and (path / "config.json").exists()


def load_model(path: Path, own: OwnNetwork | None, device: str | torch.device) -> tuple[Path, nn.Module, Description]:
    """The model that a path stands for: its export's folder or its checkpoint's file, its network and its description.

    The path is an export, a checkpoint, a run, or `RUN/export` or `RUN/export/NAME` before the run has written those.
    """
    path = path.parent if path.name in ("model.safetensors", "checkpoints") else path
    if not (found := _find_in_checkpoints(path)):
        folder, description = find_export(path)
        return folder, load_export(folder, own).to(device), description
    file, saved = found
    description = upgraded_export(json.loads(saved["description"]))
    say(f"Using the checkpoint of step {description['step']:,}. {saved['note']}".strip())
    network = rebuild(file, description, saved["weights"], own).to(device)
    if saved["inputs"]:
        for name in saved["norms"]:
            network.get_submodule(name).train()  # only such layers are measured
        weight = next(network.parameters())
        inputs = tree_map_only(Tensor, lambda x: x.to(weight if x.is_floating_point() else device), saved["inputs"])
        rows = config_of_run_around(file).get("layout", {}).get("inference_rows", _ROWS_AT_ONCE)
        settle_for_inference(network, inputs, rows)
        description["check"] = describe(network, description["step"], None, {})[0]["check"]
    return file, network, description


def _find_in_checkpoints(path: Path) -> tuple[Path, dict[str, Any]] | None:
    """The file and the saved model, or None if the path stands for an export."""
    if path.is_file() and path.match("step-*.safetensors"):
        with skipping_if_damaged(path):
            return path, _chosen(path, load_models(path), "")
        raise UserError(f"Can't use {path}. Pass its run folder, or another checkpoint.")
    run, name = _run_and_name(path)
    exported = (our_description(run / "export" / name) or {}).get("step", 0)
    if exported and run != path:
        return None
    for step, file in newest_first(run / "checkpoints"):
        if step <= exported:
            break
        with skipping_if_damaged(file):
            if (models := load_models(file)) or not exported:
                return file, _chosen(file, models, name)
            warn(f"Using the export of step {exported:,}. {_how_to_export(file)}")
            break
    if not exported and run == path and (run / "metrics.jsonl").exists() and not (run / "export" / "best").exists():
        raise UserError(f"The run {run} has no checkpoint or export yet. Let it train on, with --checkpoint-every on.")
    return None


def _run_and_name(path: Path) -> tuple[Path, str]:
    if path.name == "export":
        return path.parent, ""
    if path.parent.name == "export":
        return path.parent.parent, path.name
    return path, ""


def _chosen(file: Path, models: dict[str, Any], name: str) -> dict[str, Any]:
    if not models:
        raise UserError(_how_to_export(file))
    by_folder = {key.replace("_", "-"): saved for key, saved in models.items()}  # b_to_a is exported as b-to-a
    saved = by_folder.get(name.replace("_", "-")) if name else next(iter(models.values()))
    if saved is None:
        others = f", or one of these in place of {name}: {some_of(list(by_folder), 10)}" if len(models) > 1 else ""
        raise UserError(f"The run has no model called {name} yet. Pass the run folder{others}.")
    return saved


def _how_to_export(file: Path) -> str:
    run, step = file.parent.parent, file.stem.removeprefix("step-").lstrip("0")
    message = (
        f"{file} holds no model that is ready to use. Checkpoints of earlier releases have none.\n"
        f"Run the training command again with --steps {step} --output-dir {run}. That trains nothing and writes the "
        "export, and the run can still go on later."
    )
    if our_description(run / "export" / "best"):
        message += f"\nIts best model so far is {run / 'export' / 'best'}."
    return message
