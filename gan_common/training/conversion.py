"""Converting torch's own layers into forms that need fewer operations, and choosing their memory format."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from gan_common._internal.messages import say
from gan_common.training.layers import REPLACEMENTS, GroupedBatchNorm, KeyedNoise
from gan_common.training.spectral import hold_spectral_norms

Network = TypeVar("Network", bound=nn.Module)


def layout_safe(network: Network, norm_group: int) -> Network:
    """Replace a network's BatchNorm, dropout and spectral norm by quicker forms, in place, and return it.

    A run keeps its promise without it. It saves operations, and BatchNorm's running statistics and spectral norm's
    vectors then move once per update. It prints what it changed. The `state_dict` keeps its keys.

    Args:
        network: A module of plain PyTorch layers.
        norm_group: How many consecutive samples share BatchNorm's statistics: the setting `norm_group`.
    """
    changes: Counter[str] = Counter()
    for layer in network.modules():
        if type(layer) in REPLACEMENTS:
            layer.__class__ = REPLACEMENTS[type(layer)]
            if isinstance(layer, GroupedBatchNorm):
                layer.group_size = norm_group
                change = f"BatchNorm in groups of {norm_group}" if layer.uses_batch_statistics else "frozen BatchNorm"
            else:
                change = f"{'noise' if isinstance(layer, KeyedNoise) else 'dropout'} keyed by place in the batch"
            changes[change] += 1
    if held := hold_spectral_norms(network):
        changes["spectral norm iterated once per update"] = held
    if changes:
        say(f"{type(network).__name__}: " + ", ".join(f"{count} x {change}" for change, count in changes.items()))
    return network


def group_size(networks: Iterable[nn.Module]) -> int:
    """The fewest samples that must stay together for these networks. A user's layer may have a say too."""
    return math.lcm(*(getattr(layer, "samples_per_group", 1) for network in networks for layer in network.modules()))
