"""Progress bars, and numbers and settings as people read them."""

import math
import sys
from pathlib import PurePath
from typing import Any

from tqdm import tqdm

from gan_common._internal.messages import is_speaker
from gan_common._internal.notebook import is_notebook


def progress_bar(**options: Any) -> "tqdm[Any]":
    """Shown on a terminal or in a notebook. It goes to stdout, because `accelerate launch` pipes stderr."""
    if is_notebook():  # its cursor can't go up, so bars take turns on one line
        return tqdm(file=sys.stdout, ncols=110, position=0, mininterval=0.5, disable=not is_speaker(), **options)
    return tqdm(file=sys.stdout, dynamic_ncols=True, disable=None if is_speaker() else True, **options)


def score_text(value: float | None) -> str:
    """Logs hold None for a value that is not finite."""
    if value is None or not math.isfinite(value):
        return "not finite"
    if 0 < abs(value) < 0.01:
        return f"{value:.2e}"
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.3f}"


def setting_text(name: str, value: object) -> str:
    """A setting in one short word, for the name of a run. Of a path it keeps the last part."""
    parts = value if isinstance(value, list | tuple) else [value]
    words = [f"{each:g}" if isinstance(each, float) else PurePath(str(each)).name for each in parts]
    return f"{name}={','.join(words) or None}"
