"""Ending a script on a mistake of the user's with a few lines, and no traceback."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from gan_common._internal.messages import UserError, discard, first_line, is_out_of_memory, is_speaker
from gan_common._internal.run_state import fail_current_run

_SECONDS_FOR_MAIN_TO_REPORT = 8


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
                discard(sys.stdout)


def _has_lost_its_reader(stream: TextIO) -> bool:
    try:
        stream.write("\n")
        stream.flush()
    except BrokenPipeError:
        discard(stream)
        return True
    return False
