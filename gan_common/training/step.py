"""A step of the training loop, and drawing its batches."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gan_common._internal.private_names import tree_leaves, tree_map_only
from gan_common.training.batch import Batch, Drawn, MicroBatch
from gan_common.training.grouping import Grouping
from gan_common.training.layout import Layout
from gan_common.training.randomness import Generators, repeatable
from gan_common.training.streams import Draw, Noise, Stream

Timer = Callable[[str], AbstractContextManager[Any]]  # given the name of a part of the step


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
        if grouping is None:  # a step that belongs to no run
            grouping = Grouping()
            grouping.begin(layout, device)
        self._grouping = grouping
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
        self._draws: Counter[str] = Counter()
        self._batches = 0

    @property
    def layout(self) -> Layout:
        """Internal."""
        return self._grouping.layout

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
        earlier_draws = self._draws.copy()
        for name, stream in streams.items():
            self._draws.update(_names(name, stream))
        self._batches += 1
        key = self._seed, self.number, self._batches
        return Batch(self._grouping, key, partial(self._draw_all, streams, earlier_draws))

    def _draw_all(self, streams: dict[str, Stream | list[Stream]], earlier_draws: Counter[str]) -> Drawn:
        noises: list[tuple[Tensor, Noise]] = []
        with self.timed("data"):
            generators = None if all(map(_is_ours, tree_leaves(streams))) else Generators(self._device)
            drawn = {name: self._draw(name, stream, earlier_draws, noises) for name, stream in streams.items()}
        if generators and generators.have_drawn() and not self._grouping.streams_draw:
            generators.rewind()
            self._grouping.streams_draw = True
            self._grouping.switch("a stream draws from a global random generator")
            return self._draw_all(streams, earlier_draws)
        count = len(self.layout.micro_batches)
        return [MicroBatch(**{name: each[index] for name, each in drawn.items()}) for index in range(count)], noises

    def _draw(
        self, name: str, stream: Stream | list[Stream], earlier_draws: Counter[str], noises: list[tuple[Tensor, Noise]]
    ) -> list[Any]:
        """A value for each micro-batch."""
        layout = self.layout
        if isinstance(stream, list):
            drawn = [self._draw(f"{name}/{index}", each, earlier_draws, noises) for index, each in enumerate(stream)]
            return [[each[index] for each in drawn] for index in range(len(layout.micro_batches))]
        draw = Draw(self._seed, name, self.number, earlier_draws[name], layout, self._device)
        if layout.is_exact or self._grouping.streams_draw:
            # A stream's arithmetic may round differently for more rows at once, and a network's at another address.
            values = [self._draw_alone(stream, draw, groups) for groups in layout.micro_batches]
        else:
            share = stream(draw)
            values = [layout.cut(share, groups) for groups in layout.micro_batches]
        if isinstance(stream, Noise):
            noises += [(each, stream) for each in values]
        return values

    def _draw_alone(self, stream: Stream, draw: Draw, groups: range) -> Any:
        key = draw.seed, draw.stream, draw.step, draw.number, groups.start
        with repeatable(self._device, *key) if self._grouping.streams_draw else nullcontext():
            return tree_map_only(Tensor, Tensor.clone, stream(replace(draw, groups=groups)))


def _is_ours(stream: Stream) -> bool:
    """Those never draw from a global generator, and looking at the generators takes time in every step."""
    return getattr(stream, "__module__", "").startswith("gan_common.")


def _names(name: str, stream: Stream | list[Stream]) -> list[str]:
    if not isinstance(stream, list):
        return [name]
    return [inner for index, each in enumerate(stream) for inner in _names(f"{name}/{index}", each)]
