"""Which samples of the global batch are being computed, for the layers that need to know.

A layer gets only its input, so this works like `torch.no_grad()`: it holds inside a `with` block, and nowhere else.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor

from gan_common._internal.messages import UserError

_stack: list["PassContext"] = []


@dataclass
class PassContext:
    """One pass over one micro-batch."""

    key: tuple[int | str, ...]  # the same on every layout
    groups: range
    group_size: int
    tensors: Sequence[Tensor]  # the micro-batch's
    learns: bool  # whether a backward pass follows, as it does in a turn and does not in `Batch.mean`
    is_inference: bool = False  # then each sample is a group, of a chunk that is being evaluated
    micro: Any = None  # the micro-batch itself
    is_trial: bool = False  # whether the pass is only for a comparison
    turn: int = 0  # counts the batch's turns from 1
    generators: dict[int, list[Tensor]] = field(default_factory=dict, init=False)  # of each group, in a joint pass
    random_calls: Iterator[int] = field(default_factory=count, init=False)
    weights: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)  # before and after a norm
    group_count: int = field(init=False)  # compiled layers read this, so that other groups need no recompiling

    def __post_init__(self) -> None:
        self.group_count = len(self.groups)

    def key_of(self, group: int) -> tuple[int | str, ...]:
        """What a group's global generators are seeded from."""
        return *self.key, self.turn, group

    def positions_of(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """A name for some of the micro-batch's tensors that is the same for every micro-batch."""
        positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        if not all(id(tensor) in positions for tensor in tensors):
            raise UserError("shared() takes a micro-batch's own tensors, unchanged. Otherwise, call the player itself.")
        return tuple(positions[id(tensor)] for tensor in tensors)


def current_context() -> PassContext | None:
    return _stack[-1] if _stack else None


@contextmanager
def at(context: PassContext) -> Iterator[None]:
    _stack.append(context)
    try:
        yield
    finally:
        _stack.pop()
