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
    hooks_before_forward,
    singular_vectors,
)
from gan_common.training.context import current_context
from gan_common.training.networks import AFTER_AN_UPDATE

_WRAPPERS = ("module", "_orig_mod")
_SPECTRAL_SPELLINGS = ("parametrizations.weight.original", "weight_orig")


class HeldSpectralNorm(SpectralNormParametrization):
    """Its vectors stand still between updates, so all the passes over a micro-batch share one normalised weight."""

    def forward(self, weight: Tensor) -> Tensor:
        context = current_context()
        if context is None or self.n_power_iterations or torch.compiler.is_compiling():
            return super().forward(weight)
        key = self, weight.requires_grad and torch.is_grad_enabled()
        if key not in context.weights or context.weights[key][0] is not weight:
            with torch.autocast(weight.device.type, enabled=False):
                context.weights[key] = weight, _Normalised.apply(weight, self)
        return context.weights[key][1]

    def singular_value(self, weight: Tensor) -> Tensor:
        u, v = singular_vectors(self)
        return u @ (as_matrix(self, weight) @ v)

    def outer_factors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The two vectors, shaped so that their product is the singular value's gradient."""
        u, v = singular_vectors(self)
        others = weight.movedim(self.dim, 0).shape[1:]
        return u.view(-1, *[1] * len(others)).movedim(0, self.dim), v.view(others).unsqueeze(self.dim)

    def iterate(self, weight: Tensor, iterations: int) -> None:
        u, v = singular_vectors(self)
        matrix = as_matrix(self, weight)
        for _ in range(iterations):
            torch.div(left := matrix @ v, left.norm(), out=u)
            torch.div(right := matrix.T @ u, right.norm(), out=v)


class _Normalised(torch.autograd.Function):
    """It has half the operations of autograd's backward pass, and frees nothing, so any number of passes may use it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, norm: HeldSpectralNorm) -> Tensor:
        ctx.weight, ctx.norm, ctx.sigma = weight, norm, norm.singular_value(weight)
        return weight / ctx.sigma

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sigma = ctx.norm.singular_value(ctx.weight) if torch.is_grad_enabled() else ctx.sigma  # for a second derivative
        (u, v), scaled = ctx.norm.outer_factors(ctx.weight), gradient / sigma
        return torch.addcmul(scaled, u * ((scaled * ctx.weight).sum() / sigma), v, value=-1), None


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


def _iterate_once(module: nn.Module) -> None:
    for owner, norm in spectral_norms(module):
        if owner is module and module.training:
            _iterate(module, norm, 1)


@torch.no_grad()
def _iterate(module: nn.Module, norm: SpectralNormParametrization | SpectralNorm, iterations: int) -> None:
    usual, norm.n_power_iterations = norm.n_power_iterations, iterations
    if isinstance(norm, SpectralNorm):
        norm.compute_weight(module, do_power_iteration=True)
    elif isinstance(norm, HeldSpectralNorm) and next(module.children()) is norm:
        norm.iterate(module.get_parameter("original"), iterations)
    else:  # it follows another parametrisation
        module()
    norm.n_power_iterations = usual


def plain_key(key: str) -> str:
    """The name that a tensor has without DDP, torch.compile and spectral norm."""
    key = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    return next(
        (key.removesuffix(spelling) + "weight" for spelling in _SPECTRAL_SPELLINGS if key.endswith(spelling)), key
    )
