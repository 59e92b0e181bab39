"""One pass over a process's share of a batch, and what it leaves: sums, and changes to the layers' state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gan_common.training.context import PassContext, at
from gan_common.training.joint_pass import JointPass
from gan_common.training.layer_state import MeanState, Snapshot
from gan_common.training.layout import Layout
from gan_common.training.randomness import Generators, repeatable
from gan_common.training.sums import GlobalSum
from gan_common.training.trials import GRADIENT, Results

Totals = dict[str, dict[Any, Tensor]]  # by kind, such as "logged", and then by name


class Pass:
    """It changes nothing and talks to no other process until `finish`, so it can be dropped and made in another way.

    Args:
        parts: The groups of each micro-batch.
        start: The state that each micro-batch begins with.
        is_trial: Whether it is only for a comparison.
    """

    def __init__(
        self, parts: list[range], start: Snapshot, layout: Layout, sums: GlobalSum, device: torch.device, is_trial: bool
    ) -> None:
        self.parts, self.start, self.is_trial = parts, start, is_trial
        self.is_joint = any(len(part) > 1 for part in parts)
        self.watched: list[JointPass] = []  # each joint micro-batch, and the first in any case
        self._layout, self._device = layout, device
        self._sum, self._terms = sums, dict[tuple[str, Any], Tensor]()
        self._state = MeanState(start)
        self.weights: dict[Any, tuple[Tensor, Tensor]] = {}  # normalised once for all the micro-batches

    @property
    def obstacle(self) -> str:
        return next((layers.obstacle for layers in self.watched if layers.obstacle), "")

    @contextmanager
    def micro_batch(self, context: PassContext) -> Iterator[None]:
        joint = JointPass(self._device) if context.group_count > 1 or not self.watched else None
        generators = Generators(self._device) if context.group_count > 1 else None
        with seeded_at(context, self._device), joint or nullcontext():
            yield
        if joint:
            self.watched.append(joint)
            if generators and generators.have_drawn():
                generators.rewind()
                joint.obstacle = joint.obstacle or "draws random numbers in a way that groups can't share"
        changes = self.start.changes()
        if context.learns:
            self.add("state", self._state.moves(changes, context.group_count))
        self.start.rewind(changes)  # only now, because the backward pass may read the state
        self._sum.add(self._terms)
        self._terms = {}

    def add(self, kind: str, terms: Mapping[Any, Tensor]) -> None:
        """The current micro-batch's part of some sums over the global batch. The pass takes the tensors over."""
        self._terms |= {(kind, name): term for name, term in terms.items()}

    def results(self) -> Results:
        """What this process has computed, to compare with another pass."""
        totals, groups = _by_kind(self._sum.own()), len(self._layout.share)
        share = self._layout.fraction(self._layout.share)
        gradients = [gradient.flatten() for _, gradient in sorted(totals["gradient"].items())]
        results = {GRADIENT: torch.cat(gradients)} if gradients else {}
        results |= {f"its {name}": total / share for name, total in totals["logged"].items()}
        results |= {f"its result {name + 1}": total / share for name, total in totals["result"].items()}
        state = self._state.means(totals["state"], self._state.others, groups)
        return results | {name: torch.as_tensor(math.nan if value is None else value) for name, value in state.items()}

    def finish(self, note: str) -> tuple[Totals, list[str], list[str]]:
        """Every process must call it. Sets the layers' state. Returns the sums, that state's names and all notes."""
        totals, by_process = self._sum.total((self._state.others, note), self._device)
        by_kind, others = _by_kind(totals), [item for own, _ in by_process for item in own]
        state = self._state.means(by_kind["state"], others, self._layout.groups)
        self.start.put(state, self._device)
        return by_kind, list(state), [theirs for _, theirs in by_process]


@contextmanager
def seeded_at(context: PassContext, device: torch.device) -> Iterator[None]:
    """A group that is alone has the global generators to itself. For several, a `JointPass` takes turns with them."""
    is_alone = context.group_count == 1
    with at(context), repeatable(device, *context.key_of(context.groups.start)) if is_alone else nullcontext():
        yield


def _by_kind(totals: Mapping[tuple[str, Any], Tensor]) -> Totals:
    by_kind: Totals = defaultdict(dict)
    for (kind, name), total in totals.items():
        by_kind[kind][name] = total
    return by_kind
