"""A step of the training loop, and drawing its batches."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gan_common._internal.private_names import tree_leaves, tree_map, tree_map_only
from gan_common.training.batch import Batch
from gan_common.training.grouping import Grouping
from gan_common.training.layout import Layout
from gan_common.training.randomness import Generators, repeatable, require_repeated
from gan_common.training.streams import Draw, Items, Noise, Stream, cut

Timer = Callable[[str], AbstractContextManager[Any]]  # given the name of a part of the step


class MicroBatch(SimpleNamespace):
    """The part of a batch that goes through the networks at once. It has an attribute for each stream."""


class DrawnBatch(Batch):
    """A batch of streams. An attribute that a script sets on a micro-batch in one turn is there in the next."""

    def __init__(
        self,
        grouping: Grouping,
        key: tuple[int, ...],
        layout: Layout,
        micro_batches: Sequence[MicroBatch],
        noises: Sequence[tuple[Tensor, Noise]],
    ) -> None:
        super().__init__(grouping, key, layout)
        self.micro_batches, self._noises = micro_batches, noises
        self._by_groups = dict(zip(layout.micro_batches, micro_batches, strict=True))
        self._before: dict[range, dict[str, Any]] = {}  # their attributes before a pass, which the script may replace

    def noise_behind(self, tensor: Tensor) -> Noise | None:
        """The stream of noise that `tensor` is a view of, if any."""
        address = tensor.untyped_storage().data_ptr()
        return next((noise for drawn, noise in self._noises if drawn.untyped_storage().data_ptr() == address), None)

    def _begin_a_run(self) -> list[Any]:
        self._before = {groups: dict(vars(micro)) for groups, micro in self._by_groups.items()}
        return tree_leaves([vars(micro) for micro in self.micro_batches])

    def _micro_batch(self, groups: range, is_trial: bool) -> tuple[MicroBatch, list[Any]]:
        if groups in self._before:
            micro = MicroBatch(**self._before[groups])
        else:
            around = next(part for part in self.layout.micro_batches if groups.start in part)
            micro = MicroBatch(**cut(self._before[around], around, groups))
        if not is_trial:
            self._by_groups[groups] = micro
        return micro, tree_leaves(vars(micro))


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
        timed: Timer = nullcontext,
        grouping: Grouping | None = None,
    ) -> None:
        self._grouping = grouping or Grouping(device)  # a step may belong to no run
        self.layout = layout
        self.number = number
        """The step's number, counted from 1."""
        self.horizon = horizon
        """The number of steps that schedules span: `--steps` as it was when the run began."""
        self.timed = timed
        self.intervals: set[int] = set()  # that `every` was asked about, so that check_layout knows what it missed
        self.was_due_only_as_last = False  # the latest answer of `every`
        self._last = last
        self._seed = seed
        self._device = device
        self.draws: Counter[str] = Counter()  # so far, of each stream, and under "" of whole batches

    def every(self, interval: int, *, and_last: bool = False) -> bool:
        """Whether periodic work is due in this step.

        Args:
            interval: The number of steps from one time to the next. 0 means never.
            and_last: Whether the work is also due in the run's last step.
        """
        self.intervals.add(interval)
        is_on_schedule = interval > 0 and self.number % interval == 0
        self.was_due_only_as_last = interval > 0 and not is_on_schedule and and_last and self.number == self._last
        return is_on_schedule or self.was_due_only_as_last

    def batch(self, **streams: Stream | list[Stream]) -> Batch:
        """Draw this process's share of a global batch. Each call in a step is a new draw.

        Args:
            streams: What to draw. Each keyword becomes an attribute of the micro-batches, and a list of streams gives
                a list. The keyword also keys the random numbers, so two names give independent draws.
        """
        noises: list[tuple[Tensor, Noise]] = []
        with self.timed("data"):
            drawn = {name: self._draw(name, stream, noises) for name, stream in streams.items()}
        self.draws[""] += 1
        count = len(self.layout.micro_batches)
        micro_batches = [MicroBatch(**{name: value[index] for name, value in drawn.items()}) for index in range(count)]
        return DrawnBatch(self._grouping, (self._seed, self.number, self.draws[""]), self.layout, micro_batches, noises)

    def _draw(self, name: str, stream: Stream | list[Stream], noises: list[tuple[Tensor, Noise]]) -> list[Any]:
        """A value for each micro-batch."""
        if isinstance(stream, list):
            drawn = [self._draw(f"{name}/{index}", part, noises) for index, part in enumerate(stream)]
            return [[part[index] for part in drawn] for index in range(len(self.layout.micro_batches))]
        draw = Draw(self._seed, name, self.number, self.draws[name], self.layout, self._device)
        self.draws[name] += 1
        # Ours never draw from a global generator, and looking at the generators takes time in every step.
        is_ours, drawing = getattr(stream, "__module__", "").startswith("gan_common."), self._grouping.drawing_streams
        generators = None if is_ours or name in drawing else Generators(self._device)
        values = self._values(stream, draw)
        if generators and generators.have_drawn():
            generators.rewind()
            drawing.add(name)
            values = self._values(stream, draw)
        if not is_ours and self._grouping.is_due(f"the stream {name}"):
            require_repeated(f"The stream {name}", values, self._values(stream, draw))
        if isinstance(stream, Noise):
            noises += [(value, stream) for value in values]
        return values

    def _values(self, stream: Stream, draw: Draw) -> list[Any]:
        layout, draws = self.layout, draw.stream in self._grouping.drawing_streams
        if not (draws or layout.is_exact):
            share = stream(draw)
            return [cut(share, layout.share, groups) for groups in layout.micro_batches]

        def alone(group: int) -> Any:
            """A stream's arithmetic may round differently for more rows at once, and a network's at another address."""
            key = draw.seed, draw.stream, draw.step, draw.number, group
            with repeatable(self._device, *key) if draws else nullcontext():
                return tree_map_only(Tensor, Tensor.clone, stream(replace(draw, groups=range(group, group + 1))))

        return [tree_map(_joined, *map(alone, groups)) for groups in layout.micro_batches]


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], Items):
        return Items(chain.from_iterable(parts))
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[1:] else parts[0]
