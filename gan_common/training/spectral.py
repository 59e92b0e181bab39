"""Spectral norm that iterates once per update, not once per forward pass, in both of torch's forms."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm


def spectral_norms(network: nn.Module) -> Iterator[tuple[nn.Module, _SpectralNorm | SpectralNorm]]:
    """Each spectral norm that has vectors to iterate, with the module that evaluates it."""
    for module in network.modules():
        candidates = module if isinstance(module, ParametrizationList) else module._forward_pre_hooks.values()
        for norm in candidates:
            if isinstance(norm, _SpectralNorm | SpectralNorm) and hasattr(norm, "n_power_iterations"):
                yield module, norm


def hold_spectral_norms(network: nn.Module) -> int:
    """Stop forward passes from iterating, and return how many norms did so."""
    live = [(module, norm) for module, norm in spectral_norms(network) if norm.n_power_iterations]
    for module, norm in live:
        if isinstance(norm, SpectralNorm):  # the older form starts from random vectors
            _iterate(module, norm, 15)
        norm.n_power_iterations = 0
    return len(live)


def refit_spectral_norms(network: nn.Module) -> None:
    """After the weights have been replaced."""
    for module, norm in spectral_norms(network):
        _iterate(module, norm, 15)


def iterate_spectral_norms(network: nn.Module, iterations: int = 1) -> None:
    for module, norm in spectral_norms(network):
        if norm.n_power_iterations == 0 and module.training:
            _iterate(module, norm, iterations)


@torch.no_grad()
def _iterate(module: nn.Module, norm: _SpectralNorm | SpectralNorm, iterations: int) -> None:
    usual, norm.n_power_iterations = norm.n_power_iterations, iterations
    if isinstance(norm, SpectralNorm):
        norm.compute_weight(module, do_power_iteration=True)
    else:
        module()
    norm.n_power_iterations = usual
