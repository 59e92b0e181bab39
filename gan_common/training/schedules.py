"""Learning-rate schedules that count a run's steps."""

import math
from collections.abc import Callable
from typing import Literal

from gan_common.training.step import Step

ScheduleName = Literal["constant", "linear", "cosine"]
"""The decays that `lr_schedule` offers."""
Schedule = Callable[[Step], float]
_DECAYS: dict[ScheduleName, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def lr_schedule(name: ScheduleName = "constant", warmup_steps: int = 0) -> Schedule:
    """A `schedule` for a `Player`: a function from the step to a factor on its learning rates.

    Args:
        name: How the factor decays from 1 to 0 over `Step.horizon` steps. After those it keeps its last value.
        warmup_steps: Over this many steps the factor is multiplied by a ramp from 0 to 1.
    """
    decay = _DECAYS[name]

    def factor(step: Step) -> float:
        warmup = min(step.number / warmup_steps, 1.0) if warmup_steps else 1.0
        return warmup * decay((min(step.number, step.horizon) - 1) / step.horizon)

    return factor
