"""Adam on orthogonalised gradients: Muon (Jordan et al. 2024) with Adam's second moment, as in Si et al. 2025."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.messages import UserError
from gan_common._internal.precision import without_tf32

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315  # Jordan's polynomial, which takes singular values to about 1
_ITERATIONS = 5
_FEWEST_ROWS = 5  # a layer with fewer, such as one that gives colours, has no directions to even out
_SMALL_SIDE = 128  # smaller squares are padded to one size, since launching their products costs more than taking them
_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


def adam(network: nn.Module, lr: float, betas: tuple[float, float], *, muon_lr: float = 0.0) -> torch.optim.Adam:
    """torch's fused Adam for a `Player`, with Muon for its hidden layers if that has a rate.

    A few directions dominate a generator's gradient. Muon gives all of them the same weight, so the others are learnt
    sooner. It keeps no state but Adam's. Its time grows with the cube of a layer's width, so it suits narrow networks.

    Args:
        network: Any module.
        lr: The learning rate.
        betas: Adam's decay rates.
        muon_lr: Above 0, the rate of the weights of torch's linear and convolutional layers, with or without spectral
            or weight norm. Their gradients are orthogonalised. Any other parameter is Adam's.
    """
    if not muon_lr:
        return torch.optim.Adam(network.parameters(), lr, betas, fused=True)
    if not 0 < muon_lr < math.inf:
        raise UserError(f"Muon's rate must be 0, for none, or a positive number, and not {muon_lr}.")
    if not (matrices := _matrices_of(network)):
        raise UserError(
            f"{type(network).__name__} has none of torch's linear or convolutional layers for Muon to train. "
            "Set its rate to 0: muon_lr, or --g-muon-lr in a GAN script."
        )
    output_axes = {weight: axis for weight, axis in matrices.items() if _shorter_side(weight, axis) >= _FEWEST_ROWS}
    others = [weight for weight in network.parameters() if weight not in output_axes]
    groups: list[dict[str, Any]] = [{"params": others}, {"params": [*output_axes], "lr": muon_lr}]
    optimizer = torch.optim.Adam(groups, lr, betas, fused=True)

    def before_a_step(_: Any, args: Any, kwargs: Any) -> None:
        if any(args[1:]) or kwargs.get("closure"):
            raise UserError("Muon needs the gradients before step() is called, so it can't take a closure.")
        gradients = [weight.grad.movedim(axis, 0) for weight, axis in output_axes.items() if weight.grad is not None]
        for alike in _by_size(gradients):
            _orthogonalise(alike)

    optimizer.register_step_pre_hook(before_a_step)
    return optimizer


def _matrices_of(network: nn.Module) -> dict[Tensor, int]:
    """The layers' weights, each with the axis of its outputs. Spectral and weight norm keep them under other names."""
    output_axes: dict[Tensor, int] = {}
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | _TRANSPOSED):
            axis = int(isinstance(layer, _TRANSPOSED))
            output_axes |= {weight: axis for weight in layer.parameters() if weight.ndim > 1}
    return output_axes


def _shorter_side(weight: Tensor, output_axis: int = 0) -> int:
    return min(weight.shape[output_axis], weight.numel() // weight.shape[output_axis])


def _by_size(gradients: list[Tensor]) -> list[list[Tensor]]:
    by_side: dict[int, list[Tensor]] = {}
    for gradient in gradients:
        by_side.setdefault(max(_shorter_side(gradient), _SMALL_SIDE), []).append(gradient)
    return list(by_side.values())


def _orthogonalise(gradients: list[Tensor]) -> None:
    """In place, and in full precision: in a square, TF32 or bf16 would drown all but the largest directions."""
    matrices = [gradient.flatten(1).to(torch.promote_types(gradient.dtype, torch.float32)) for gradient in gradients]
    with without_tf32(), torch.autocast(gradients[0].device.type, enabled=False):
        results = _newton_schulz(matrices)
    for gradient, result in zip(gradients, results, strict=True):
        gradient.copy_(result.unflatten(1, gradient.shape[1:]))


def _newton_schulz(matrices: list[Tensor]) -> list[Tensor]:
    """The steps are taken on each matrix's small square X X' so that they cost little, and on all at once."""
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    side = max(map(len, wide))
    squares = torch.stack([F.pad(matrix @ matrix.T, [0, side - len(matrix)] * 2) for matrix in wide])
    scales = squares.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30).view(-1, 1, 1)
    squares, factors = squares / scales, torch.eye(side, dtype=squares.dtype, device=squares.device) * scales.rsqrt()
    for _ in range(_ITERATIONS):
        step = torch.baddbmm(squares, squares, squares, beta=_CUBIC, alpha=_QUINTIC)
        step.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        squares, factors = step @ squares @ step, step @ factors
    results = [factor[: len(matrix), : len(matrix)] @ matrix for factor, matrix in zip(factors, wide, strict=True)]
    return [
        result if result.shape == matrix.shape else result.T for result, matrix in zip(results, matrices, strict=True)
    ]
