"""Making a trained network ready for eval mode, and running it in no more memory than training took."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.display import waiting
from gan_common._internal.private_names import BatchNorm, tree_leaves, tree_map, tree_map_only
from gan_common.training.context import PassContext, at
from gan_common.training.randomness import repeatable
from gan_common.training.signature import generate
from gan_common.training.spectral import iterate_spectral_norms

_ITERATIONS_TO_SETTLE = 30

Moments = tuple[Tensor, Tensor, int]  # each channel's mean and biased variance, and the number of values behind them


def in_pieces(function: Callable[[Any], Any], chunk: Any, rows: int, most_rows: int, key: tuple[int | str, ...]) -> Any:
    """`function(chunk)`, at most `most_rows` of its `rows` at a time. KeyedNoise does not depend on that number."""
    results = []
    for start in range(0, rows, most_rows):
        stop = min(start + most_rows, rows)
        piece = chunk if rows <= most_rows else _rows_of(chunk, start, stop, rows)
        with at(PassContext(key, range(start, stop), 1, [torch.empty(stop - start)], learns=False, is_inference=True)):
            results.append(function(piece))
    are_rows = all(isinstance(leaf, Tensor) and leaf.ndim for leaf in tree_leaves(results[0]))
    return tree_map(lambda *parts: torch.cat(parts), *results) if are_rows and results[1:] else results[0]


@torch.no_grad()
def settle_for_inference(network: nn.Module, inputs: Iterable[Sequence[Tensor]], most_rows: int) -> None:
    """Fit spectral norms and BatchNorm statistics to the present weights, and switch to eval mode.

    Layers that are in eval mode already, such as a pretrained backbone's, keep what they have. Without
    inputs, all BatchNorm layers do.
    """
    iterate_spectral_norms(network, _ITERATIONS_TO_SETTLE)
    norms = [layer for layer in network.modules() if isinstance(layer, BatchNorm) and layer.training]
    norms = [layer for layer in norms if layer.running_mean is not None]
    network.eval()
    if not norms:
        return
    seen: dict[nn.Module, list[Moments]] = {norm: [] for norm in norms}
    calls_in_a_pass = math.inf  # the first batch shows it, and the others can then stop at the last layer
    with waiting("Measuring BatchNorm's statistics") as count:
        for number, arguments in enumerate(inputs):
            measured = _Measurement(network, norms, arguments, number).take(most_rows, calls_in_a_pass)
            calls_in_a_pass = len(measured)
            for norm, moments in measured:
                seen[norm].append(moments)
            count(1)
    for norm, calls in seen.items():
        if calls:
            _set(norm, *(torch.stack(moments).mean(0) for moments in zip(*map(_unbiased, calls), strict=True)))
            norm.get_buffer("num_batches_tracked").fill_(len(calls))


class _Enough(Exception):
    """Ends a forward pass at the layer that is being measured."""


class _Measurement:
    """What each call of a BatchNorm layer sees when one batch goes through the network and is normalised as a whole."""

    def __init__(self, network: nn.Module, norms: list[BatchNorm], arguments: Sequence[Tensor], number: int) -> None:
        self._network, self._norms, self._arguments, self._number = network, norms, arguments, number
        self._rows = len(tree_leaves(arguments)[0])
        self._known: list[tuple[nn.Module, Moments]] = []  # in the order of the calls
        self._parts: list[tuple[nn.Module, Moments]] = []  # of the first call that is not known, from each piece
        self._calls = 0

    def take(self, most_rows: int, most_calls: float) -> list[tuple[nn.Module, Moments]]:
        """A batch in several pieces needs a pass for each call, because a layer's input depends on those before it."""
        with ExitStack() as hooks:
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(self._before_a_norm))
            while len(self._known) < most_calls:
                with repeatable(next(self._network.buffers()).device, "statistics", self._number):
                    in_pieces(self._pass, self._arguments, self._rows, most_rows, ("statistics", self._number))
                if not self._parts:
                    break
                self._known.append((self._parts[0][0], _pooled([moments for _, moments in self._parts])))
                self._parts = []
        return self._known

    def _pass(self, arguments: Sequence[Tensor]) -> None:
        self._calls, self._is_whole = 0, len(tree_leaves(arguments)[0]) == self._rows
        with suppress(_Enough):
            generate(self._network, arguments)

    def _before_a_norm(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._calls == len(self._known):
            values = inputs[0]
            variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
            moments = mean, variance, values.numel() // len(mean)
            if not self._is_whole:
                self._parts.append((norm, moments))
                raise _Enough
            self._known.append((norm, moments))
        _set(norm, *self._known[self._calls][1][:2])
        self._calls += 1


def _set(norm: nn.Module, mean: Tensor, variance: Tensor) -> None:
    norm.get_buffer("running_mean").copy_(mean)
    norm.get_buffer("running_var").copy_(variance)


def _pooled(parts: list[Moments]) -> Moments:
    total = sum(count for *_, count in parts)
    mean = torch.stack([part_mean * (count / total) for part_mean, _, count in parts]).sum(0)
    spreads = [(variance + (part_mean - mean).square()) * (count / total) for part_mean, variance, count in parts]
    return mean, torch.stack(spreads).sum(0), total


def _unbiased(moments: Moments) -> tuple[Tensor, Tensor]:
    mean, variance, count = moments
    return mean, variance * (count / max(count - 1, 1))


def _rows_of(chunk: Any, start: int, stop: int, rows: int) -> Any:
    def is_column_of_text(value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) == rows and all(isinstance(cell, str) for cell in value)

    chunk = tree_map(
        lambda column: column[start:stop] if is_column_of_text(column) else column, chunk, is_leaf=is_column_of_text
    )
    return tree_map_only(Tensor, lambda tensor: tensor[start:stop], chunk)
