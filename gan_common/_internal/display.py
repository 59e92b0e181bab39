"""Progress bars, and numbers and settings as people read them."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from tqdm import tqdm

from gan_common._internal.messages import is_speaker, on_one_line, say
from gan_common._internal.notebook import is_notebook

_SECONDS_BEFORE_A_BAR = 1.0
_SECONDS_BEFORE_A_LINE = 5.0
_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_LOOKS = 0.25

_open_waits: list[threading.Event] = []  # one inside another. Only the last is shown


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
    words = [f"{part:g}" if isinstance(part, float) else PurePath(str(part)).name for part in parts]
    return f"{name}={','.join(words) or None}"


@contextmanager
def waiting(what: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts the items that are done. Work that ends quickly shows nothing.

    A thread does the showing, so one long call into a library is not silent either.
    """
    started, done, has_ended = time.monotonic(), 0, threading.Event()
    what = on_one_line(what)
    only_the_time = None if total else "{desc}: {elapsed}"
    bar = progress_bar(
        desc=what, total=total, bar_format=only_the_time, leave=False, delay=_SECONDS_BEFORE_A_BAR, miniters=0
    )

    def count(items: int) -> None:
        nonlocal done
        done = min(done + items, total or 0)

    def show() -> None:
        next_line = _SECONDS_BEFORE_A_LINE
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            seconds = time.monotonic() - started
            if _open_waits[-1] is not has_ended:
                next_line = seconds + _SECONDS_BEFORE_A_LINE
            elif not bar.disable:
                bar.update(done - bar.n)
            elif seconds >= next_line:
                say(f"{what}: {done:,} of {total:,} after {seconds:.0f} s" if total else f"{what}: {seconds:.0f} s")
                next_line = seconds + _SECONDS_BETWEEN_LINES

    thread = threading.Thread(target=show, daemon=True)
    _open_waits.append(has_ended)
    thread.start()
    try:
        yield count
    finally:
        has_ended.set()
        thread.join()
        _open_waits.pop()
        bar.close()
