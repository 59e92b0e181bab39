"""Making a plain network independent of the layout."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd

from gan_common.messages import say, some_of, warn
from gan_common.training.layers import REPLACEMENTS, GroupedBatchNorm, KeyedDropout
from gan_common.training.spectral import hold_spectral_norms, spectral_norms

Network = TypeVar("Network", bound=nn.Module)


def layout_safe(network: Network, norm_group: int) -> Network:
    """Make a network's BatchNorm, dropout and spectral norm independent of the layout, in place, and return it.

    It prints what it changed, and warns of each layer that it can't convert. The `state_dict` keeps its keys.

    Args:
        network: A module of plain PyTorch layers.
        norm_group: How many consecutive samples share BatchNorm's statistics: the setting `norm_group`.
    """
    changes: Counter[str] = Counter()
    unconverted: dict[type, list[str]] = defaultdict(list)
    title = type(network).__name__
    for name, layer in network.named_modules():
        if type(layer) in REPLACEMENTS:
            layer.__class__ = REPLACEMENTS[type(layer)]
            if isinstance(layer, GroupedBatchNorm):
                layer.group_size = norm_group
                changes[
                    f"BatchNorm in groups of {norm_group}" if layer.uses_batch_statistics else "frozen BatchNorm"
                ] += 1
            else:
                changes["dropout keyed by place in the batch"] += 1
        elif _depends_on_layout(layer):
            unconverted[type(layer)].append(f"{title}.{name}")
    for kind, names in unconverted.items():
        is_instance_norm = issubclass(kind, _NormBase) and not issubclass(kind, _BatchNorm)
        fix = "pass track_running_stats=False" if is_instance_norm else "use nn.BatchNorm* or nn.Dropout*"
        warn(
            f"{some_of(names)} ({kind.__name__}) uses batch statistics or draws random numbers, and can't be "
            f"converted. In train mode it makes the run depend on the layout: {fix}."
        )
    if held := hold_spectral_norms(network):
        changes["spectral norm iterated once per update"] = held
    if changes:
        say(f"{title}: " + ", ".join(f"{count} x {change}" for change, count in changes.items()))
    return network


def needs_converting(network: nn.Module) -> bool:
    return any(type(layer) in REPLACEMENTS and layer.training for layer in network.modules()) or any(
        module.training and norm.n_power_iterations for module, norm in spectral_norms(network)
    )


def group_size(networks: Iterable[nn.Module]) -> int:
    """The fewest samples that must stay together for these networks. A user's layer may have a say too."""
    return math.lcm(*(getattr(layer, "samples_per_group", 1) for network in networks for layer in network.modules()))


def _depends_on_layout(layer: nn.Module) -> bool:
    if isinstance(layer, GroupedBatchNorm | KeyedDropout):
        return False
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    return (
        isinstance(layer, _BatchNorm | _DropoutNd | nn.RReLU | nn.FractionalMaxPool2d | nn.FractionalMaxPool3d)
        or (isinstance(layer, _NormBase) and layer.track_running_stats)
        or type(layer).__name__ in ("StochasticDepth", "DropPath")
    )
