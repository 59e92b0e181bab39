"""Taking a user's network on: refusing what can't work, preparing it, copying it, and telling whose code it is."""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import (
    BatchNorm,
    BatchNormOfAnyShape,
    NormWithStatistics,
    hooks_after_forward,
    hooks_before_forward,
    tree_leaves,
    tree_map_only,
)
from gan_common._internal.processes import copy_from_process_0, require_agreement
from gan_common.training.batch_norm import is_grouped

AFTER_AN_UPDATE = "gan_common_after_an_update"  # the function that such layers want called then, with all of them


def check_parts(network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    title, own = type(network).__name__, set(network.parameters())
    if isinstance(optimizer, AcceleratedOptimizer) or isinstance(network, nn.parallel.DistributedDataParallel):
        raise UserError("A Player prepares its own network and optimizer. Leave out accelerator.prepare().")
    for path, layer in network.named_modules(prefix=title):
        if any(map(is_lazy, [*layer.parameters(recurse=False), *layer.buffers(recurse=False)])):
            raise UserError(
                f"{path} is a {type(layer).__name__}, which has no weights until its first call.\n"
                "Give the layer its sizes, or call the network once on an example in the function that builds it."
            )
        if isinstance(layer, torch.jit.ScriptModule):
            raise UserError(
                f"{path} is TorchScript, which the run can't watch or copy.\n"
                "Use the plain module, without torch.jit.script or torch.jit.trace."
            )
    if any(parameter not in own for group in optimizer.param_groups for parameter in group["params"]):
        raise UserError(
            f"The optimizer given with {title} holds parameters of another network. "
            "Build it from this network's parameters, and join modules that learn together in one nn.Module."
        )


def prepare(network: nn.Module, accelerator: Accelerator) -> nn.Module:
    """Accelerate gives it autocast. DDP is left out: a process may repeat a pass or split it as the others don't."""
    if accelerator.mixed_precision == "fp16":
        accelerator.native_amp = True  # Accelerate would silently run float32 on a CPU
    shapes = {f"the shape of {name}": parameter.shape for name, parameter in network.named_parameters()}
    require_agreement({type(network).__name__: shapes})
    for layer in network.modules():
        if type(layer) is nn.SyncBatchNorm:  # a group is normalised by itself, and a pass waits for no other process
            layer.__class__ = BatchNormOfAnyShape  # type: ignore[assignment]
    if accelerator.num_processes > 1:
        for tensor in (*network.parameters(), *network.buffers()):
            copy_from_process_0([tensor.data])  # one by one, since a copy of all might not fit
    network.zero_grad()
    return accelerator.prepare_model(network, evaluation_mode=True)


Network = TypeVar("Network", bound=nn.Module)


def plain_copy(network: Network) -> Network:
    """Frozen, eager, and without autocast."""
    # Layers keep computed weights and activations, also in lists and dicts, and deepcopy refuses their graphs.
    values = tree_leaves([vars(layer) for layer in network.modules()])
    copied = {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    twin = extract_model_from_parallel(copy.deepcopy(network, copied), keep_fp32_wrapper=False)
    return twin.requires_grad_(False)


_KNOWN_CODE = ("torch.nn.", "torchvision.", "gan_common.")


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
        and not any(map(_iterates_a_spectral_norm, network.modules()))
    )


def _has_foreign_hook(layer: nn.Module) -> bool:
    hooks = hooks_before_forward(layer) + hooks_after_forward(layer)
    functions = [hook.func if isinstance(hook, partial) else hook for hook in hooks]
    return not all(str(getattr(function, "__module__", "")).startswith(_KNOWN_CODE) for function in functions)


def _iterates_a_spectral_norm(layer: nn.Module) -> bool:
    return any(getattr(part, "n_power_iterations", 0) for part in (layer, *hooks_before_forward(layer)))


def _is_plain_norm(layer: nn.Module) -> bool:
    takes_statistics = isinstance(layer, BatchNorm) or (
        isinstance(layer, NormWithStatistics) and layer.track_running_stats
    )
    return takes_statistics and not is_grouped(layer)


# Any other code may flatten a weight or an activation with .view, which fails on a channels-last tensor.
_KNOWN_MODULES = ("torch.nn.", "torchvision.models.resnet", "gan_common.models.", "gan_common.training.")


def choose_memory_format(network: Network, channels_last: bool | None = None) -> Network:
    """Convert in place. The network's outputs stay contiguous, so the code around it never meets the format."""
    if channels_last is None:
        origins = [type(layer).__module__ for layer in network.modules()]
        is_ours = origins[0].startswith("gan_common.") and all(origin.startswith(_KNOWN_MODULES) for origin in origins)
        # On MPS, BatchNorm is wrong on channels-last tensors (pytorch/pytorch#175189).
        is_on_mps = any(parameter.is_mps for parameter in network.parameters())
        channels_last = is_ours and not is_on_mps and not any(map(_is_instance_norm, network.modules()))
    weights = [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.ndim == 4]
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
