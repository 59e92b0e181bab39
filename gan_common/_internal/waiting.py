"""Showing that a long piece of work is going on: a bar on a terminal, and a line now and then in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gan_common._internal.display import progress_bar
from gan_common._internal.messages import on_one_line, say

_SECONDS_BEFORE_A_BAR = 1.0
_SECONDS_BEFORE_A_LINE = 5.0
_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_LOOKS = 0.25

_open_waits: list[threading.Event] = []  # one inside another. Only the last is shown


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
