"""BatchNorm in groups, and its running statistics, which move once in each of the player's own turns."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.messages import UserError, words
from gan_common._internal.precision import group_norm
from gan_common._internal.private_names import (
    BatchNorm,
    as_own_base,
    foreach_add_,
    foreach_mul_,
)

Moments = tuple[Tensor, Tensor]  # means and variances, each groups x channels


def is_grouped(layer: nn.Module) -> bool:
    """Whether it is a BatchNorm that `layout_safe` has converted, which records its moments for `RunningStatistics`."""
    return isinstance(layer, BatchNorm) and hasattr(layer, "recorded")


def batch_norm_in_groups(
    input: Tensor, rows: int, weight: Tensor | None, bias: Tensor | None, eps: float, running_mean: Tensor | None
) -> tuple[Tensor, Moments | None]:
    """Normalises each run of `rows` samples by itself. It measures their moments if there is a running mean."""
    if rows * math.prod(input.shape[2:]) == 1:
        raise UserError(
            f"BatchNorm gets one value for each channel from a group of 1. Use a larger {words().group_size}."
        )
    is_loop_faster = input.is_mps or len(input) <= rows or (input.is_cpu and input.ndim > 2)
    if len(input) % rows or (is_loop_faster and not torch.compiler.is_compiling()):
        groups = input.split(rows) if len(input) > rows else [input]
        moments = None if running_mean is None else running_mean.new_zeros(2, len(groups), input.shape[1]).unbind()
        # A momentum of 1 writes the moments. A joint pass would take F.batch_norm for a call on all its groups.
        outputs = [
            torch.batch_norm(group, weight, bias, mean, variance, True, 1.0, eps, torch.backends.cudnn.enabled)
            for group, mean, variance in zip(groups, *moments or [[None] * len(groups)] * 2, strict=True)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0], (moments[0], moments[1]) if moments else None
    # Each group as one tall sample, for a few kernels however many there are.
    channels_last, channels = input.movedim(1, -1), input.shape[1]
    tall = channels_last.reshape(len(input) // rows, -1, 1, channels).movedim(-1, 1)
    output = group_norm(tall, channels, weight, bias, eps).movedim(1, -1).reshape(channels_last.shape).movedim(-1, 1)
    # An in-place activation on a view has a costly backward pass. Nothing else reads this one's base.
    output = output if torch.compiler.is_compiling() else as_own_base(output)
    return output, None if running_mean is None else torch.var_mean(tall.detach(), (2, 3))[::-1]


Measured = list[tuple[int, Moments]]  # for each call of a layer, with the layer's number


class RunningStatistics:
    def __init__(self, network: nn.Module) -> None:
        norms: list[Any] = list(filter(is_grouped, network.modules()))
        self._layers = [layer for layer in norms if layer.running_mean is not None]
        self._measured: Measured = []

    @contextmanager
    def recording(self) -> Iterator[Measured]:
        """The list has everything that the layers measured once the block has ended. Blocks may nest."""
        outer = self._measured, [layer.recorded for layer in self._layers]
        self._measured = []
        for layer in self._layers:
            layer.recorded = []
        try:
            yield self._measured
        finally:
            self.collect()
            self._measured = outer[0]
            for layer, recorded in zip(self._layers, outer[1], strict=True):
                layer.recorded = recorded

    def collect(self, from_a_kept_pass: Sequence[tuple[int, Moments]] = ()) -> None:
        """Empty the layers' lists. A compiled layer would be compiled again for each length that its list has."""
        self._measured += from_a_kept_pass
        for number, layer in enumerate(self._layers):
            if layer.recorded:
                self._measured += [(number, moments) for moments in layer.recorded]
                layer.recorded = []

    @torch.no_grad()
    def update(self, gaps: Mapping[int, Tensor]) -> None:
        """Move each layer's statistics towards the mean over all groups and calls, given the sums of `gaps`."""
        if not gaps:
            return
        layers = [self._layers[number] for number in gaps]
        running = [statistic for layer in layers for statistic in _statistics_of(layer)]
        counts = [layer.get_buffer("num_batches_tracked") for layer in layers]
        all_moves = torch.cat(list(gaps.values())).nan_to_num_(0, 0, 0)  # an overflow must not stay for ever
        foreach_add_(counts, 1)
        moves = all_moves.split([2 * layer.num_features for layer in layers])
        foreach_mul_(moves, [1.0 if layer.momentum is None else layer.momentum for layer in layers])
        for layer, move, count in zip(layers, moves, counts, strict=True):
            if layer.momentum is None:  # then the statistics are the plain mean of all so far
                move /= count
        foreach_add_(running, all_moves.split([len(statistic) for statistic in running]))

    @torch.no_grad()
    def gaps(self, measured: Measured, weight: float) -> dict[int, Tensor]:
        """From each layer's running statistics to a micro-batch's. Layers that were called alike share operations."""
        calls: dict[int, list[Moments]] = defaultdict(list)
        for number, moments in measured:
            calls[number].append(moments)
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, own in calls.items():
            alike[tuple(len(means) for means, _ in own)].append(number)
        averages: dict[int, Tensor] = {}
        for numbers in alike.values():
            running = torch.cat([statistic for number in numbers for statistic in _statistics_of(self._layers[number])])
            tables = [torch.cat(list(chain(*call)), 1) for call in zip(*map(calls.__getitem__, numbers), strict=True)]
            average = (torch.cat(tables) if len(tables) > 1 else tables[0]).mean(0, dtype=running.dtype) - running
            parts = (average if weight == 1 else weight * average).split(
                [2 * self._layers[number].num_features for number in numbers]
            )
            averages.update(zip(numbers, parts, strict=True))
        return averages


def _statistics_of(layer: nn.Module) -> list[Tensor]:
    return [layer.get_buffer("running_mean"), layer.get_buffer("running_var")]
