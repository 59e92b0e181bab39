"""Spectral norm that iterates once per update, not once per forward pass, in both of torch's forms."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from gan_common._internal.private_names import (
    SpectralNormParametrization,
    as_matrix,
    foreach_copy_,
    foreach_div,
    foreach_norm,
    hooks_before_forward,
    singular_vectors,
)
from gan_common.training.context import current_context
from gan_common.training.networks import AFTER_AN_UPDATE

_WRAPPERS = ("module", "_orig_mod")
_SPECTRAL_SPELLINGS = ("parametrizations.weight.original", "weight_orig")


class HeldSpectralNorm(SpectralNormParametrization):
    """Its vectors stand still between updates, so all the calls in a turn share one normalised weight."""

    def forward(self, weight: Tensor) -> Tensor:
        context = current_context()
        if context is None or self.n_power_iterations or torch.compiler.is_compiling():
            return super().forward(weight)
        key = self, weight.requires_grad and torch.is_grad_enabled()
        if key not in context.weights or context.weights[key][0] is not weight:
            with torch.autocast(weight.device.type, enabled=False):
                context.weights[key] = weight, _Normalised.apply(weight, self)
        return context.weights[key][1]

    def slope(self, weight: Tensor) -> Tensor:
        """u v', laid out as the weight is. It is the singular value's gradient, and that value is their dot product."""
        u, v = singular_vectors(self)
        others = weight.movedim(self.dim, 0).shape[1:]
        column, row = u.view(-1, *[1] * len(others)).movedim(0, self.dim), v.view(others).unsqueeze(self.dim)
        return torch.mul(column, row, out=torch.empty_like(weight))


class _Normalised(torch.autograd.Function):
    """It has half the operations of autograd's backward pass, and frees nothing, so any number of passes may use it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, norm: HeldSpectralNorm) -> Tensor:
        ctx.weight, ctx.slope = weight, norm.slope(weight)
        ctx.sigma = _dot(weight, ctx.slope)
        return weight / ctx.sigma

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sigma = _dot(ctx.weight, ctx.slope) if torch.is_grad_enabled() else ctx.sigma  # for a second derivative
        scaled = gradient / sigma
        return torch.addcmul(scaled, ctx.slope, _dot(ctx.weight, scaled) / sigma, value=-1), None


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """In the order of the first one's memory, so that channels-last tensors need no copy."""
    order = sorted(range(first.ndim), key=first.stride, reverse=True)
    return first.permute(order).flatten() @ second.permute(order).flatten()


def spectral_norms(network: nn.Module) -> Iterator[tuple[nn.Module, SpectralNormParametrization | SpectralNorm]]:
    """Each spectral norm that has vectors to iterate, with the module that evaluates it."""
    for module in network.modules():
        candidates = module if isinstance(module, ParametrizationList) else hooks_before_forward(module)
        for norm in candidates:
            if isinstance(norm, SpectralNormParametrization | SpectralNorm) and hasattr(norm, "n_power_iterations"):
                yield module, norm


def hold_spectral_norms(network: nn.Module) -> int:
    """Stop forward passes from iterating, and return how many norms did so."""
    live = [(module, norm) for module, norm in spectral_norms(network) if norm.n_power_iterations]
    for module, norm in live:
        if isinstance(norm, SpectralNorm):  # the older form starts from random vectors
            _iterate(module, norm, 15)
        elif type(norm) is SpectralNormParametrization:
            norm.__class__ = HeldSpectralNorm
        vars(module)[AFTER_AN_UPDATE] = _iterate_once
        norm.n_power_iterations = 0
    return len(live)


def refit_spectral_norms(network: nn.Module) -> None:
    """After the weights have been replaced."""
    for module, norm in spectral_norms(network):
        _iterate(module, norm, 15)


def iterate_spectral_norms(network: nn.Module, iterations: int) -> None:
    for module, norm in spectral_norms(network):
        if norm.n_power_iterations == 0 and module.training:
            _iterate(module, norm, iterations)


@torch.no_grad()
def _iterate_once(modules: list[nn.Module]) -> None:
    """All the layers share the operations that bring their vectors to a length of 1."""
    vectors, products = list[Tensor](), list[Tensor]()
    for module in modules:
        for norm in (norm for owner, norm in spectral_norms(module) if owner is module and module.training):
            if isinstance(norm, HeldSpectralNorm) and next(module.children()) is norm:
                (u, v), matrix = singular_vectors(norm), as_matrix(norm, module.get_parameter("original"))
                vectors += [u, v]
                products += [left := matrix @ v, matrix.T @ left]
            else:
                _iterate(module, norm, 1)
    if vectors:
        foreach_copy_(vectors, foreach_div(products, foreach_norm(products)))


@torch.no_grad()
def _iterate(module: nn.Module, norm: SpectralNormParametrization | SpectralNorm, iterations: int) -> None:
    usual, norm.n_power_iterations = norm.n_power_iterations, iterations
    if isinstance(norm, SpectralNorm):
        norm.compute_weight(module, do_power_iteration=True)
    else:
        module()
    norm.n_power_iterations = usual


def plain_key(key: str) -> str:
    """The name that a tensor has without DDP, torch.compile and spectral norm."""
    key = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    return next(
        (key.removesuffix(spelling) + "weight" for spelling in _SPECTRAL_SPELLINGS if key.endswith(spelling)), key
    )
