"""Converting torch's own layers into forms that need fewer operations, and choosing their memory format."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gan_common._internal.messages import say
from gan_common._internal.private_names import (
    BatchNorm,
    NormWithStatistics,
    hooks_after_forward,
    hooks_before_forward,
    tree_map_only,
)
from gan_common.training.layers import REPLACEMENTS, GroupedBatchNorm, KeyedNoise
from gan_common.training.spectral import hold_spectral_norms, spectral_norms

Network = TypeVar("Network", bound=nn.Module)

_KNOWN_CODE = ("torch.nn.", "torchvision.", "gan_common.")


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


def is_ours(network: nn.Module) -> bool:
    return type(network).__module__.startswith("gan_common.")


def is_known(network: nn.Module) -> bool:
    """Whether its code is all torch's and ours, with no norm that mixes samples or changes its own state."""
    kinds = {kind for layer in network.modules() for kind in type(layer).__mro__ if issubclass(kind, nn.Module)}
    keeps_eval_mode = is_ours(network)  # in a frozen backbone
    return (
        all(kind.__module__.startswith(_KNOWN_CODE) for kind in kinds)
        and not any(map(_has_foreign_hook, network.modules()))
        and not any(_is_plain_norm(layer) and (layer.training or not keeps_eval_mode) for layer in network.modules())
        and not any(norm.n_power_iterations for _, norm in spectral_norms(network))
    )


def group_size(networks: Iterable[nn.Module]) -> int:
    """The fewest samples that must stay together for these networks. A user's layer may have a say too."""
    return math.lcm(*(getattr(layer, "samples_per_group", 1) for network in networks for layer in network.modules()))


def _has_foreign_hook(layer: nn.Module) -> bool:
    hooks = hooks_before_forward(layer) + hooks_after_forward(layer)
    functions = [hook.func if isinstance(hook, partial) else hook for hook in hooks]
    return not all(str(getattr(each, "__module__", "")).startswith(_KNOWN_CODE) for each in functions)


def _is_plain_norm(layer: nn.Module) -> bool:
    takes_statistics = isinstance(layer, BatchNorm) or (
        isinstance(layer, NormWithStatistics) and layer.track_running_stats
    )
    return takes_statistics and not isinstance(layer, GroupedBatchNorm)


# Any other code may flatten a weight or an activation with .view, which fails on a channels-last tensor.
_KNOWN_MODULES = ("torch.nn.", "torchvision.models.resnet", "gan_common.models.", "gan_common.training.")


def choose_memory_format(network: Network, channels_last: bool | None = None) -> Network:
    """Convert in place. The network's outputs stay contiguous, so the code around it never meets the format."""
    if channels_last is None:
        origins = [type(layer).__module__ for layer in network.modules()]
        is_ours = origins[0].startswith("gan_common.") and all(each.startswith(_KNOWN_MODULES) for each in origins)
        # On MPS, BatchNorm is wrong on channels-last tensors (pytorch/pytorch#175189).
        is_on_mps = any(each.is_mps for each in network.parameters())
        channels_last = is_ours and not is_on_mps and not any(map(_is_instance_norm, network.modules()))
    weights = [each for each in (*network.parameters(), *network.buffers()) if each.ndim == 4]
    if channels_last and weights:
        for weight in weights:
            weight.data = weight.data.to(memory_format=torch.channels_last)
        network.register_forward_hook(_contiguous_outputs)
    return network


def _is_instance_norm(layer: nn.Module) -> bool:
    """On a CPU it is several times slower channels-last."""
    return isinstance(layer, nn.GroupNorm) and layer.num_groups == layer.num_channels > 1


def _contiguous_outputs(network: nn.Module, inputs: Any, output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.contiguous, output)
