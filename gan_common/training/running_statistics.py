"""BatchNorm's running statistics, updated once in each of the player's own turns, from the whole global batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gan_common.training.layers import GroupedBatchNorm
from gan_common.training.layout import Layout

Measured = list[tuple[GroupedBatchNorm, Tensor]]  # for each call of a layer: groups x (mean, variance) x channels


class RunningStatistics:
    def __init__(self, network: nn.Module) -> None:
        norms = [layer for layer in network.modules() if isinstance(layer, GroupedBatchNorm)]
        self._layers = [layer for layer in norms if layer.running_mean is not None]
        self._measured: Measured = []

    @contextmanager
    def recording(self) -> Iterator[Measured]:
        """The list has everything that the layers measured once the block has ended."""
        self._measured = []
        for layer in self._layers:
            layer.recorded = []
        try:
            yield self._measured
            self.collect()
        finally:
            for layer in self._layers:
                layer.recorded = None

    def collect(self, from_a_kept_pass: Sequence[tuple[GroupedBatchNorm, Tensor]] = ()) -> None:
        """Empty the layers' lists. A compiled layer would be compiled again for each length that its list has."""
        self._measured += from_a_kept_pass
        for layer in self._layers:
            if layer.recorded:
                self._measured += [(layer, moments) for moments in layer.recorded]
                layer.recorded = []

    @torch.no_grad()
    def update(self, measured: Measured, layout: Layout) -> None:
        """Move each layer's statistics towards the mean over all groups and calls. Every process must call it."""
        calls: dict[GroupedBatchNorm, list[Tensor]] = defaultdict(list)
        for layer, moments in measured:
            calls[layer].append(moments)
        layers = [layer for layer in self._layers if layer in calls]
        if not layers:
            return
        running = [each for layer in layers for each in (layer.running_mean, layer.running_var) if each is not None]
        target = torch.cat([torch.cat(calls[layer]).mean(0, dtype=running[0].dtype).flatten() for layer in layers])
        if layout.processes > 1:
            torch.distributed.all_reduce(target.mul_(len(layout.share) / layout.groups))
        target = target.where(target.isfinite(), torch.cat(running))  # an overflow must not stay for ever
        targets = iter(target.split([len(each) for each in running]))
        for layer in layers:
            layer.move_towards(next(targets), next(targets))
