"""Where in the global batch the current computation is, for the layers that need to know."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

_stack: list["Place"] = []


@dataclass
class Place:
    """One pass over one micro-batch."""

    key: tuple[int | str, ...]  # the same on every layout
    groups: range
    group_size: int
    tensors: Sequence[Tensor]  # the micro-batch's
    random_calls: Iterator[int] = field(default_factory=count, init=False)
    group_count: int = field(init=False)  # compiled layers read this, so that other groups need no recompiling

    def __post_init__(self) -> None:
        self.group_count = len(self.groups)


def current_place() -> Place | None:
    return _stack[-1] if _stack else None


@contextmanager
def at(place: Place) -> Iterator[None]:
    _stack.append(place)
    try:
        yield
    finally:
        _stack.pop()
