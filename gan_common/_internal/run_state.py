"""The part of a run's state that is needed by functions which are not given the run, such as `warn`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Words:
    """What the user calls the things that a message may ask them to change. A `Run` has flags for them."""

    batch_size: str = "batch_size"
    group_size: str = "group_size"
    accumulation_steps: str = "gradient_accumulation_steps"
    mixed_precision: str = "mixed_precision"
    accelerator: str = "Accelerator(cpu=True) or ACCELERATE_USE_CPU=true for CPU processes"
    track: str = "players.track()"
    start_anew: str = "start without the checkpoint"
    if_it_never_changes: str = "If it never changes, leave it out."


@dataclass
class RunState:
    """Each `Run` has one. A process does one run at a time, so the latest is the current one."""

    origins: dict[str, str] = field(default_factory=dict)  # a note for each flag and value that the user did not type
    words: Words = Words()
    warnings: set[str] = field(default_factory=set)  # that have been printed
    holds_out_by_position: bool = False  # as it did, if an early release began it
    close_as_failed: Callable[[], None] | None = None  # while it holds its folder
    # What it has changed in the process. That outlasts `finish`, because a script may still measure things afterwards.
    undo: ExitStack = field(default_factory=ExitStack)


_current = RunState()


def current_run() -> RunState:
    return _current


def make_current(state: RunState) -> None:
    """The run before it is still open if its exception was caught, as in a notebook or a sweep."""
    global _current
    fail_current_run()
    _current.undo.close()
    _current = state


def fail_current_run() -> None:
    if _current.close_as_failed:
        _current.close_as_failed()
    _current.holds_out_by_position = False
