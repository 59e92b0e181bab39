"""A step, the batches drawn in it, and their micro-batches."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gan_common.training.layout import Layout
from gan_common.training.place import Place, at
from gan_common.training.streams import Draw, Stream

if TYPE_CHECKING:
    from gan_common.training.player import Player


class MicroBatch(SimpleNamespace):
    """Whole groups of a batch, with one attribute for each stream."""


class Step:
    """One update of the generator, or of the task network. `Run.steps` makes these."""

    def __init__(
        self,
        number: int,
        *,
        last: int,
        horizon: int,
        seed: int,
        layout: Layout,
        device: torch.device,
        players: Mapping[str, Player],
        timed: Callable[[str], AbstractContextManager[Any]],
    ) -> None:
        self.number = number
        """Counted from 1."""
        self.horizon = horizon
        """The number of steps that schedules span: `--steps` as it was when the run began."""
        self._last = last
        self._seed = seed
        self._layout = layout
        self._device = device
        self._players = players
        self._timed = timed  # for --profile
        self._draws: Counter[str] = Counter()
        self._batches = 0
        self._data_seconds = 0.0

    def every(self, interval: int, *, and_last: bool = False) -> bool:
        """Whether work that is done every `interval` steps is due. An interval of 0 means never."""
        return interval > 0 and (self.number % interval == 0 or (and_last and self.number == self._last))

    def batch(self, **streams: Stream | list[Stream]) -> Batch:
        """Draw this process's share of a global batch. Each call is a new draw, and each name an independent stream."""
        started = time.perf_counter()
        with self._timed("data"):
            values = {name: self._draw(name, stream) for name, stream in streams.items()}
        self._batches += 1
        batch = Batch(self, (self._seed, self.number, self._batches), values)
        self._data_seconds += time.perf_counter() - started
        return batch

    def _draw(self, name: str, stream: Stream | list[Stream]) -> Any:
        if isinstance(stream, list):
            return [self._draw(f"{name}/{index}", each) for index, each in enumerate(stream)]
        draw = Draw(self._seed, name, self.number, self._draws[name], self._layout, self._device)
        self._draws[name] += 1
        return stream(draw)


class Batch:
    """This process's share of a global batch. A player's `turn` hands it out in micro-batches."""

    def __init__(self, step: Step, key: tuple[int, ...], values: dict[str, Any]) -> None:
        self._step = step
        self._key = key
        self._layout = step._layout
        self._parts = [(groups, self._cut(values, groups)) for groups in self._layout.micro_batches]

    @torch.no_grad()
    def mean(self, per_sample: Callable[[MicroBatch], Tensor]) -> Tensor:
        """The mean over the global batch of values with one row per sample, without gradients.

        Every process must call this. It is how a loss on batch means stays the same on any layout.
        """
        with closing(self._visit("mean")) as parts:
            total = torch.stack([weight * per_sample(micro).mean(0) for weight, micro in parts]).sum(0)
        if self._layout.processes > 1:
            torch.distributed.all_reduce(total)
        return total

    def _visit(self, purpose: str) -> Generator[tuple[float, MicroBatch], None, None]:
        """Each micro-batch with its fraction of the global batch, while the layers know its place."""
        for groups, micro in self._parts:
            tensors = [leaf for leaf in tree_leaves(vars(micro)) if isinstance(leaf, Tensor)]
            with at(Place((*self._key, purpose), groups, self._layout.group_size, tensors)):
                yield len(groups) / self._layout.groups, micro

    def _cut(self, values: dict[str, Any], groups: range) -> MicroBatch:
        share = self._layout.share

        def rows(tensor: Tensor) -> Tensor:
            per_group = len(tensor) // len(share)
            return tensor[(groups.start - share.start) * per_group : (groups.stop - share.start) * per_group]

        return MicroBatch(**tree_map_only(Tensor, rows, values))
