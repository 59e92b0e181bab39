"""Printing each message once, however many processes are running."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any, TextIO

from tqdm import tqdm

from gan_common._internal.notebook import is_notebook
from gan_common._internal.run_state import current_run, fail_current_run

_SECONDS_FOR_MAIN_TO_REPORT = 8
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""

    def __init__(self, message: object = "") -> None:
        super().__init__(printable(with_origins(str(message), current_run().origins)))

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"Error: {self}"]


def with_origins(message: str, origins: dict[str, str]) -> str:
    """Add where a flag or a value in the message came from, if the user never typed it."""
    words = set(re.findall(r"[\w/.-]*\w", message))
    notes = [note for word, note in origins.items() if word in words and note not in message]
    return "\n".join([message, *dict.fromkeys(notes)])


def on_one_line(text: str) -> str:
    """Line breaks, a terminal's control codes and bytes that are not Unicode are spelt out, as Python would."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """The same, but it keeps its lines and tabs. Names come from files, which must not control the terminal."""
    return "".join(each if each in "\n\t" else on_one_line(each) for each in re.split(r"([\n\t])", text))


def is_speaker() -> bool:
    """Whether this is the one process on its machine that prints."""
    return os.environ.get("LOCAL_RANK", "0") in ("0", "-1")


def say(message: str) -> None:
    """Print a message, from one process on each machine.

    Args:
        message: What to say.
    """
    _print(message, sys.stdout)


def warn(message: str, *, once: bool = False) -> None:
    """Print a warning, from one process on each machine.

    Args:
        message: What is wrong, and what to do about it.
        once: Whether to stay silent if this run has printed the same message before.
    """
    if once and message in current_run().warnings:
        return
    current_run().warnings.add(message)
    _print(f"Warning: {message}", sys.stderr)


def _print(message: str, stream: TextIO | None) -> None:
    """A stream that is closed, full or broken, as after `| head`, never ends the training."""
    if not is_speaker() or stream is None:
        return
    try:
        encoding = stream.encoding or "utf-8"
        tqdm.write(printable(message).encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    except (OSError, ValueError):
        _discard(stream)


def _discard(stream: TextIO) -> None:
    """What is left in a broken stream's buffer would fail again, at the latest on exit."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _has_lost_its_reader(stream: TextIO) -> bool:
    try:
        stream.write("\n")
        stream.flush()
    except BrokenPipeError:
        _discard(stream)
        return True
    return False


def progress_bar(**options: Any) -> "tqdm[Any]":
    """Shown on a terminal or in a notebook. It goes to stdout, because `accelerate launch` pipes stderr."""
    if is_notebook():  # its cursor can't go up, so bars take turns on one line
        return tqdm(file=sys.stdout, ncols=110, position=0, mininterval=0.5, disable=not is_speaker(), **options)
    return tqdm(file=sys.stdout, dynamic_ncols=True, disable=None if is_speaker() else True, **options)


def some_of(names: Sequence[str], most: int = 3) -> str:
    return on_one_line(", ".join(names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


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


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and bool(
        re.search("out of memory|can't allocate memory|bad_alloc", str(error))
    )
    return is_torchs or isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the script on a `UserError` with its message and no traceback. Bugs keep their traceback."""
    try:
        yield
    except Exception as error:
        fail_current_run()
        if isinstance(error, BrokenPipeError) and _has_lost_its_reader(sys.stdout):  # as after `--help | head`
            raise SystemExit from None
        if not is_speaker():
            # If the speaker failed too, it reports, and the launcher ends this process while it waits.
            time.sleep(_SECONDS_FOR_MAIN_TO_REPORT)
        if isinstance(error, UserError):
            raise SystemExit(f"\nError: {error}\n") from None
        if is_out_of_memory(error):
            advice = "Use smaller networks, images or batches, or fewer samples for a score."
            raise SystemExit(f"\nError: Out of memory: {first_line(error):.200}\n{advice}\n") from None
        raise
    finally:
        with suppress(OSError, ValueError):  # any other trouble is Python's to report, on exit
            try:
                print(end="", flush=True)
            except BrokenPipeError:
                _discard(sys.stdout)
