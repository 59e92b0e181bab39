"""Every private name of torch and Accelerate that the package needs, and nothing else.

An upgrade may move any of them. tests/test_private_names.py has a test for each, which then says which one it was.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.nn.utils.parametrizations import _SpectralNorm as SpectralNormParametrization
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "BatchNorm",
    "Dropout",
    "NormWithStatistics",
    "SpectralNormParametrization",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# Each does one operation on a whole list of tensors, in one launch on a GPU.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


class BatchNormOfAnyShape(BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""


def times_changed(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def as_own_base(view: Tensor) -> Tensor:
    """The same memory, which autograd no longer treats as a view. Nothing else may read the view's base."""
    return torch.ops.aten._unsafe_view(view, view.shape)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_a_checkpoint() -> bool:
    """Whether torch.utils.checkpoint has called the running code, which it then calls again in the backward pass."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def is_in_an_autocast_block() -> bool:
    """Whether one is open, even one that turns autocast off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def unsaved_buffers(layer: nn.Module) -> set[str]:
    return layer._non_persistent_buffers_set


def parameter_slots(layer: nn.Module) -> dict[str, Any]:
    """The layer's own table of parameters, which also has those that are None."""
    return layer._parameters


def buffer_slots(layer: nn.Module) -> dict[str, Any]:
    """The layer's own table of buffers, which also has those that are None."""
    return layer._buffers


def hooks_before_forward(layer: nn.Module) -> list[Callable[..., Any]]:
    return list(layer._forward_pre_hooks.values())


def hooks_after_forward(layer: nn.Module) -> list[Callable[..., Any]]:
    return list(layer._forward_hooks.values())


def singular_vectors(norm: SpectralNormParametrization) -> tuple[Tensor, Tensor]:
    """The left and the right one."""
    return norm._u, norm._v


def as_matrix(norm: SpectralNormParametrization, weight: Tensor) -> Tensor:
    return norm._reshape_weight_to_matrix(weight)


def can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer reads its attribute `found_inf`, as the fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def compile_in_place(network: nn.Module, most_variants: int, through: Callable[..., Any], **options: Any) -> None:
    """`network.compile()` would skip a network that is torch's own. Each call is `through(compiled, *arguments)`."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, most_variants)
    compiled = torch.compile(lambda *args, **kwargs: network._call_impl(*args, **kwargs), **options)
    network._compiled_call_impl = partial(through, compiled)


def undo_compile(network: nn.Module) -> None:
    network._compiled_call_impl = None


def is_compiler_error(error: BaseException) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def innermost_mode() -> torch.overrides.TorchFunctionMode | None:
    return torch.overrides._get_current_function_mode()


@contextmanager
def without_autocast(network: nn.Module) -> Iterator[None]:
    """Accelerate puts autocast around the `forward` of a network that it prepares."""
    own = vars(network)
    if "_original_forward" in own:
        own["forward"], own["_original_forward"] = own["_original_forward"], own["forward"]
    try:
        yield
    finally:
        if "_original_forward" in own:
            own["forward"], own["_original_forward"] = own["_original_forward"], own["forward"]


def process_group_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def stop_workers(batches: Any) -> None:
    """It takes an iterator over a DataLoader."""
    batches._shutdown_workers()


def worker_processes(batches: Any) -> list[Any]:
    """It takes an iterator over a DataLoader."""
    return list(batches._workers)


def turn_mixed_precision_off(accelerator: Accelerator) -> None:
    accelerator.state._mixed_precision, accelerator.native_amp = "no", False


def forget_earlier_accelerator() -> None:
    """Accelerate refuses a second Accelerator with another precision. The device and the process group stay."""
    AcceleratorState._reset_state()
