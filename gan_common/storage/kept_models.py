"""The models that checkpoints hold, so that a run can be used before it has ended.

Saving must be quick, because a launcher allows a few seconds after a signal. So a checkpoint holds the inputs on which
BatchNorm's statistics are measured, and whoever loads the model does the measuring.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.messages import UserError, first_line, say, some_of, warn
from gan_common._internal.private_names import BatchNorm, tree_leaves, tree_map_only
from gan_common.storage.checkpoints import load_models, newest_first, skipping_if_damaged
from gan_common.storage.export import Description, describe, find_export, load_export, our_description
from gan_common.storage.folder import config_of_run_around
from gan_common.storage.rebuilding import OwnNetwork, rebuild
from gan_common.training import EMA, Player
from gan_common.training.inference import settle_for_inference

Model = Player | EMA | Callable[[], nn.Module]
"""A player, its average, or a function that gives a network as it is now, in eval mode."""

_MOST_BYTES_OF_INPUTS = 2**24
_ROWS_AT_ONCE = 64  # for a checkpoint that has left its run


@dataclass
class _Kept:
    model: Model
    inputs: Iterable[Sequence[Tensor]] = ()
    note: str = ""  # for whoever loads it

    @cached_property
    def stored_inputs(self) -> tuple[list[Sequence[Tensor]], bool]:
        """The first batches of the inputs, and whether those are all."""
        batches, size = list[Sequence[Tensor]](), 0
        for batch in self.inputs:
            size += sum(each.nbytes for each in tree_leaves(batch))
            if size > _MOST_BYTES_OF_INPUTS:
                return batches, False
            batches.append(tree_map_only(Tensor, Tensor.cpu, batch))
        return batches, True


@dataclass
class KeptModels:
    """A run's models by name. The first is the one that the run folder stands for."""

    players: Mapping[str, Player]
    _kept: dict[str, _Kept] = field(default_factory=dict)

    def add(self, name: str, model: Model, inputs: Iterable[Sequence[Tensor]]) -> None:
        self._kept[name] = _Kept(model, inputs)

    def for_a_checkpoint(self, step: int, origin: dict[str, Any]) -> dict[str, Any]:
        """Every process calls it. Only the one that saves has an `origin`, and gets the models."""
        modes = {layer: layer.training for each in self.players.values() for layer in each.network.modules()}
        models = {}
        for name, kept in (self._kept or self._default()).items():
            try:
                network = kept.model.for_inference() if isinstance(kept.model, Player | EMA) else kept.model()
                if origin:
                    description = json.dumps(describe(network, step, None, origin)[0])
                    models[name] = {"description": description, "weights": network.state_dict()} | self._measuring(kept)
            except Exception as error:  # the checkpoint matters more
                warn(f"The checkpoints hold no model to use before the run ends: {first_line(error)}", once=True)
        for layer, was_training in modes.items():  # a function may have called .eval() on a player's own network
            layer.training = was_training
        return models

    def _default(self) -> dict[str, _Kept]:
        """For a script that names no model: the first player that has an average, or else the first player."""
        if not self.players:
            return {}
        name, player = max(self.players.items(), key=lambda each: bool(each[1].averages))
        what = f"the average of {name}" if player.averages else f"the player {name}"
        note = f"This is {what}, because the script has no evaluator and does not call run.keep_model()."
        return {"": _Kept(player.averages[0] if player.averages else player, note=note)}

    def _measuring(self, kept: _Kept) -> dict[str, Any]:
        """The BatchNorm layers that train, and the inputs to measure them on."""
        owners = [each for each in self.players.values() if kept.model in (each, *each.averages)]
        layers = dict(owners[0].network.named_modules()) if owners else {}
        norms = [name for name, layer in layers.items() if isinstance(layer, BatchNorm) and layer.training]
        batches, are_all = kept.stored_inputs if norms else ([], True)
        note = kept.note
        if not are_all:
            how = f"are measured on only {len(batches)} batch(es)" if batches else "are the running ones of training"
            note = f"BatchNorm's statistics {how}, so it differs a little from an export."
        return {"norms": norms, "inputs": batches, "note": note}


def load_model(path: Path, own: OwnNetwork | None, device: str | torch.device) -> tuple[Path, nn.Module, Description]:
    """The model that a path stands for: its export's folder or its checkpoint's file, its network and its description.

    The path is an export, a checkpoint, a run, or `RUN/export` or `RUN/export/NAME` before the run has written those.
    """
    if not (found := _find_in_checkpoints(path)):
        folder, description = find_export(path)
        return folder, load_export(folder, own).to(device), description
    file, saved = found
    description = json.loads(saved["description"])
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
    by_folder = {key.replace("_", "-"): each for key, each in models.items()}  # b_to_a is exported as b-to-a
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
