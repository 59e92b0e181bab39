"""Learning-rate schedules. They count steps, never micro-batches or processes."""

import math
from collections.abc import Callable
from typing import Literal

from gan_common.training.batch import Step

ScheduleName = Literal["constant", "linear", "cosine"]
Schedule = Callable[[Step], float]

_DECAYS: dict[ScheduleName, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def lr_schedule(name: ScheduleName = "constant", warmup_steps: int = 0) -> Schedule:
    """A factor on the learning rate: a linear warm-up times a decay that keeps its last value past the horizon."""
    decay = _DECAYS[name]

    def factor(step: Step) -> float:
        warmup = min(step.number / warmup_steps, 1.0) if warmup_steps else 1.0
        return warmup * decay((min(step.number, step.horizon) - 1) / step.horizon)

    return factor
