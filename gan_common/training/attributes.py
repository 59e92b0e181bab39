"""What a script sets on a network between turns, such as a fade, a stage or a dropout rate. `state_dict` lacks it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gan_common._internal.digests import state_digest
from gan_common.training.layer_state import put_value, unsaved_state_of

_FIRST = "gan_common_first_values"  # on each layer, so that it goes wherever a copy of the network goes


def watch(network: nn.Module) -> None:
    for layer in network.modules():
        vars(layer)[_FIRST] = {key: _fingerprint(value) for key, value in unsaved_state_of(layer).items()}


def changed(network: nn.Module) -> dict[str, Any]:
    """The values that are not what they were at `watch`, by path."""
    found = {}
    for path, layer in network.named_modules():
        for key, value in unsaved_state_of(layer).items() if _FIRST in vars(layer) else ():
            if _fingerprint(value) != vars(layer)[_FIRST].get(key):
                found[f"{path}.{key}" if path else key] = value
    return dict(sorted(found.items()))


def restore(network: nn.Module, values: Mapping[str, Any], device: torch.device) -> list[tuple[nn.Module, str]]:
    """Returns each value's layer and key."""
    places = []
    for path, value in values.items():
        owner, _, key = path.rpartition(".")
        places.append((network.get_submodule(owner), key))
        put_value(*places[-1], value, device)
    return places


class Attributes:
    """The attributes of a network that belongs to no player, as a state that can be tracked."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network, self._device = network, device
        watch(network)

    def state_dict(self) -> dict[str, Any]:
        return changed(self._network)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(self._network, state, self._device)


def _fingerprint(value: Any) -> Any:
    """A frozen backbone may keep all its weights out of its `state_dict`, so arrays are not copied."""
    return state_digest(value) if isinstance(value, Tensor | np.ndarray) else value
