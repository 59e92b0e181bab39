"""What differs from step to step, while a step is recorded as a CUDA graph that will repeat only its kernels."""

from collections.abc import Callable
from typing import Any

recorders: list[Callable[[Callable[[int], Any]], Any]] = []  # while one is. It turns a function into the graph's input


class NotRecordable(Exception):
    """The step does something that a replay would not repeat. The text says what, after an "it"."""


def anew_in_each_step(make: Callable[[int], Any], step_number: Any) -> Any:
    """`make(step_number)`. A graph gets it as an input, which is made again before each replay."""
    return recorders[-1](make) if recorders else make(step_number)
