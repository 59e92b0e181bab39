"""Printing each message once, however many processes are running."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

from gan_common._internal.run_state import Words, current_run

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


def words() -> Words:
    return current_run().words


def on_one_line(text: str) -> str:
    """Line breaks, a terminal's control codes and bytes that are not Unicode are spelt out, as Python would."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """As `on_one_line`, but lines and tabs stay. Names come from files, which must not control the terminal."""
    return "".join(piece if piece in "\n\t" else on_one_line(piece) for piece in re.split(r"([\n\t])", text))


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
        discard(stream)


def discard(stream: TextIO) -> None:
    """What is left in a broken stream's buffer would fail again, at the latest on exit."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def some_of(names: Sequence[str], most: int = 3) -> str:
    return on_one_line(", ".join(names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and bool(
        re.search("out of memory|can't allocate memory|bad_alloc", str(error))
    )
    return is_torchs or isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
