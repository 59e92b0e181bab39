"""Bounds on a numeric setting, written into its type."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Inclusive bounds for `Annotated[float, Limits(0, 1)]`. Any number without them must be finite and at least 0."""

    low: float = 0
    high: float = math.inf
