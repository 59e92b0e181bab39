"""Comparing two passes over the same samples, and telling a real difference from rounding."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common._internal.precision import without_tf32
from gan_common._internal.private_names import without_autocast
from gan_common.training.layer_state import state_of

Results = dict[str, Tensor]  # of one pass, by what a message would call them

TITLE = "a trial pass"  # in a profiler's trace
GRADIENT = "its gradient"
OBVIOUS = 0.05  # a gap that no rounding explains
_NUDGE = 1e-4  # of a weight: enough to round everything anew, and too little to change what the turn does


def gaps(results: Results, expected: Results, least: float = 0.0) -> dict[str, float]:
    """The gaps that are above `least`, which by default is 7e-5 in float32 and 4e-10 in float64."""
    least, found = least or torch.finfo(torch.get_default_dtype()).eps ** 0.6, {}
    for name in expected | results:
        if name not in results or name not in expected or results[name].shape != expected[name].shape:
            found[name] = math.inf
            continue
        # A mean may cancel to nearly 0, so small values count absolutely. The gradient shows any error in a small loss.
        scale = float(_finite(expected[name]).norm()) + (1e-30 if name == GRADIENT else 1)
        if (gap := float(_difference(results, expected, name).norm()) / scale) > least:
            found[name] = gap
    return found


def is_repeated(name: str, first: tuple[Results, Results], second: tuple[Results, Results]) -> bool:
    """Whether two pairs of passes, with slightly different weights, differ in the same direction.

    Rounding sends a few ReLUs to the other side, which moves a float32 gradient by about 1e-3. That is as much as weak
    mixing does, but it points elsewhere each time.
    """
    if math.isinf(gaps(*second).get(name, 0)):
        return True
    one, other = _difference(*first, name), _difference(*second, name)
    return bool((one - other).norm() < 0.7 * one.norm())


def nudged_weights(networks: Iterable[nn.Module]) -> dict[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    weights = [parameter for network in networks for parameter in network.parameters() if parameter.is_floating_point()]
    factors = [1 + _NUDGE * torch.randn(weight.shape, generator=generator) for weight in weights]
    return {weight: weight.data * factor.to(weight) for weight, factor in zip(weights, factors, strict=True)}


def opened_gates(networks: Iterable[nn.Module]) -> dict[Tensor, Tensor]:
    """Attention's gate starts at 0 and a fade at 0 or 1, which would hide the layers behind them until later."""
    layers = [layer for network in networks for layer in network.modules() if not layer.__module__.startswith("torch.")]
    values = [value for layer in layers for value in state_of(layer).values() if isinstance(value, Tensor)]
    gates = [value for value in values if value.is_floating_point() and value.numel() == 1]
    return {gate: gate.data.where((gate < -0.25) | (gate > 1), gate.data.clamp(0.25, 0.75)) for gate in gates}


@contextmanager
def with_values(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    usual = {tensor: tensor.data for tensor in values}
    for tensor, value in values.items():
        tensor.data = torch.empty_like(tensor.data).copy_(value)
    try:
        yield
    finally:
        for tensor, value in usual.items():
            tensor.data = value


@contextmanager
def in_full_precision(networks: Iterable[nn.Module], accelerator: Accelerator) -> Iterator[None]:
    with without_tf32(), torch.autocast(accelerator.device.type, enabled=False), ExitStack() as undo:
        undo.callback(setattr, accelerator, "native_amp", accelerator.native_amp)
        accelerator.native_amp = False
        for network in networks:
            undo.enter_context(without_autocast(network))
        yield


def _difference(first: Results, second: Results, name: str) -> Tensor:
    return _finite(first[name]) - _finite(second[name])


def _finite(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(0, 0, 0)
