"""BatchNorm's running statistics, updated once in each of the player's own turns, from the whole global batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gan_common.training.layers import GroupedBatchNorm
from gan_common.training.layout import Layout
from gan_common.training.sums import GlobalSum

Measured = list[tuple[int, Tensor]]  # for each call: the layer's number, and groups x (mean, variance) x channels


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

    def collect(self, from_a_kept_pass: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Empty the layers' lists. A compiled layer would be compiled again for each length that its list has."""
        self._measured += from_a_kept_pass
        for number, layer in enumerate(self._layers):
            if layer.recorded:
                self._measured += [(number, moments) for moments in layer.recorded]
                layer.recorded = []

    @torch.no_grad()
    def update(self, micro_batches: Sequence[Measured], layout: Layout) -> None:
        """Move each layer's statistics towards the mean over all groups and calls. Every process must call it."""
        if not any(micro_batches):
            return
        means = GlobalSum[int](layout)
        for measured, groups in zip(micro_batches, layout.micro_batches, strict=True):
            means.add(self._weighted_means(measured, len(groups) / layout.groups))
        totals = means.total()
        layers = [self._layers[number] for number in totals]
        running = [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]
        target = torch.cat([each.flatten() for each in totals.values()])
        target = target.where(target.isfinite(), torch.cat(running))  # an overflow must not stay for ever
        targets = iter(target.split([len(each) for each in running]))
        for layer in layers:
            layer.move_towards(next(targets), next(targets))

    def _weighted_means(self, measured: Measured, weight: float) -> dict[int, Tensor]:
        calls: dict[int, list[Tensor]] = defaultdict(list)
        for number, moments in measured:
            calls[number].append(moments)
        return {
            number: weight * torch.cat(each).mean(0, dtype=self._layers[number].get_buffer("running_mean").dtype)
            for number, each in calls.items()
        }
