"""Adam on orthogonalised gradients: Muon (Jordan et al. 2024) with Adam's second moment, as in Si et al. 2025."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.precision import without_tf32

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315  # Jordan's polynomial, which takes singular values to about 1
_ITERATIONS = 5
_FEWEST_ROWS = 5  # a layer with fewer, such as one that gives colours, has no directions to even out


def adam(network: nn.Module, lr: float, betas: tuple[float, float], *, muon_lr: float = 0.0) -> torch.optim.Adam:
    """torch's fused Adam for a network, with Muon for its hidden layers if that has a rate.

    A few directions dominate a generator's gradient. Muon gives all of them the same weight, so the others are learnt
    sooner. It keeps no state but Adam's.

    Args:
        network: Any module.
        lr: The learning rate.
        betas: Adam's decay rates.
        muon_lr: Above 0, the rate of the linear and convolutional weights, whose gradients are orthogonalised.
    """
    if not muon_lr:
        return torch.optim.Adam(network.parameters(), lr, betas, fused=True)
    output_axes: dict[Tensor, int] = {}
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d) and isinstance(layer.weight, nn.Parameter):
            axis = int(isinstance(layer, nn.ConvTranspose2d))
            if min(_as_matrix(layer.weight, axis).shape) >= _FEWEST_ROWS:
                output_axes[layer.weight] = axis
    others = [weight for weight in network.parameters() if weight not in output_axes]
    groups: list[dict[str, Any]] = [{"params": others}, {"params": [*output_axes], "lr": muon_lr}]
    optimizer = torch.optim.Adam(groups, lr, betas, fused=True)

    def before_a_step(*_: Any) -> None:
        gradients = [weight.grad.movedim(axis, 0) for weight, axis in output_axes.items() if weight.grad is not None]
        for gradient, matrix in zip(gradients, _orthogonalised([part.flatten(1) for part in gradients]), strict=True):
            gradient.copy_(matrix.unflatten(1, gradient.shape[1:]))

    optimizer.register_step_pre_hook(before_a_step)
    return optimizer


def _as_matrix(weight: Tensor, output_axis: int) -> Tensor:
    return weight.detach().movedim(output_axis, 0).flatten(1)


@without_tf32()  # in a square, its 10 bits would drown all but the largest directions
def _orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """Newton-Schulz steps, taken on each matrix's small square X X' so that they cost little, and on all at once."""
    if not matrices:
        return []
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
