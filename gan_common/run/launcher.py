"""The `accelerate launch` that started this process, where one did."""

import os
import re
import signal
import threading
import time
from contextlib import suppress
from functools import cache

import psutil

_SECONDS_BETWEEN_LOOKS = 0.2


def _launcher() -> psutil.Process | None:
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if any(re.search(r"accelerate(\S*launch)?$", part) for part in parent.cmdline()[:3]):
            return parent
    return None


def launcher_chose_the_threads() -> bool:
    """It gives each process one thread, unless the user has asked for a number."""
    with suppress(psutil.Error):
        if launcher := _launcher():
            has_flag = any("num_cpu" in part.replace("-", "_") for part in launcher.cmdline())
            return not has_flag and "OMP_NUM_THREADS" not in launcher.environ()
    return False


@cache  # once is enough
def stop_with_the_launcher() -> None:
    """A killed launcher would leave its processes training. Before Accelerate 1.16, so would one that got SIGTERM."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os.kill(os.getpid(), signal.SIGTERM)

    if launcher := _launcher():
        threading.Thread(target=watch, args=[launcher.pid], daemon=True).start()
