"""The models that checkpoints hold, so that a run can be used before it has ended.

Saving must be quick, because a launcher allows a few seconds after a signal. So a checkpoint holds the inputs on which
BatchNorm's statistics are measured, and whoever loads the model does the measuring.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from gan_common._internal.messages import first_line, warn
from gan_common._internal.private_names import BatchNorm, tree_leaves, tree_map_only
from gan_common.storage.export import describe
from gan_common.training import EMA, Player

Model = Player | EMA | Callable[[], nn.Module]
"""A player, its average, or a function that gives a network as it is now, in eval mode."""

_MOST_BYTES_OF_INPUTS = 2**24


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
            size += sum(leaf.nbytes for leaf in tree_leaves(batch))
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
        modes = {layer: layer.training for player in self.players.values() for layer in player.network.modules()}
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
        name, player = max(self.players.items(), key=lambda item: bool(item[1].averages))
        what = f"the average of {name}" if player.averages else f"the player {name}"
        note = f"This is {what}, because the script has no evaluator and does not call run.keep_model()."
        return {"": _Kept(player.averages[0] if player.averages else player, note=note)}

    def _measuring(self, kept: _Kept) -> dict[str, Any]:
        """The BatchNorm layers that train, and the inputs to measure them on."""
        owners = [player for player in self.players.values() if kept.model in (player, *player.averages)]
        layers = dict(owners[0].network.named_modules()) if owners else {}
        norms = [name for name, layer in layers.items() if isinstance(layer, BatchNorm) and layer.training]
        batches, are_all = kept.stored_inputs if norms else ([], True)
        note = kept.note
        if not are_all:
            how = f"are measured on only {len(batches)} batch(es)" if batches else "are the running ones of training"
            note = f"BatchNorm's statistics {how}, so it differs a little from an export."
        return {"norms": norms, "inputs": batches, "note": note}
