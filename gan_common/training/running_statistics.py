"""BatchNorm's running statistics, updated once in each of the player's own turns, from the whole global batch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from gan_common._internal.private_names import foreach_add_, foreach_mul_
from gan_common.training.layers import GroupedBatchNorm, Moments

Measured = list[tuple[int, Moments]]  # for each call of a layer, with the layer's number


class RunningStatistics:
    def __init__(self, network: nn.Module) -> None:
        norms = [layer for layer in network.modules() if isinstance(layer, GroupedBatchNorm)]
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
        running = [each for layer in layers for each in _statistics_of(layer)]
        counts = [layer.get_buffer("num_batches_tracked") for layer in layers]
        all_moves = torch.cat(list(gaps.values())).nan_to_num_(0, 0, 0)  # an overflow must not stay for ever
        foreach_add_(counts, 1)
        moves = all_moves.split([2 * layer.num_features for layer in layers])
        foreach_mul_(moves, [1.0 if layer.momentum is None else layer.momentum for layer in layers])
        for layer, move, count in zip(layers, moves, counts, strict=True):
            if layer.momentum is None:  # then the statistics are the plain mean of all so far
                move /= count
        foreach_add_(running, all_moves.split([len(each) for each in running]))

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
            running = torch.cat([each for number in numbers for each in _statistics_of(self._layers[number])])
            tables = [torch.cat(list(chain(*call)), 1) for call in zip(*map(calls.__getitem__, numbers), strict=True)]
            average = (torch.cat(tables) if len(tables) > 1 else tables[0]).mean(0, dtype=running.dtype) - running
            parts = (average if weight == 1 else weight * average).split(
                [2 * self._layers[number].num_features for number in numbers]
            )
            averages.update(zip(numbers, parts, strict=True))
        return averages


def _statistics_of(layer: nn.Module) -> list[Tensor]:
    return [layer.get_buffer("running_mean"), layer.get_buffer("running_var")]
