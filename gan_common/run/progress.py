"""How fast the run is going: a bar on a terminal, plain lines elsewhere, and the `perf/` values."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from gan_common._internal.display import progress_bar
from gan_common._internal.messages import say, warn

_SECONDS_BETWEEN_LINES = 10
WORRYING_DATA_WAIT = 0.2
_STEPS_TO_JUDGE_DATA_WAIT = 50
_SECONDS_TO_DRAW = 3e-3  # a step's batches take a host up to this long even from the device, which works meanwhile


class Progress:
    def __init__(self, steps_done: int, steps: int, batch_size: int, device: torch.device) -> None:
        self._first, self._steps, self._batch_size, self._device = steps_done + 1, steps, batch_size, device
        self._bar = progress_bar(initial=steps_done, total=steps, unit="step", smoothing=0.02)
        self._started = self._last_line = time.perf_counter()
        self._aside_seconds = self._data_seconds = 0.0
        self._done = steps_done
        self._last_report = self._last_judged = self._reading()
        self._has_warned = False
        self._losses = ""

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Keep evaluation and saving out of the training speed. Blocks may nest."""
        self._wait_for_device()
        before, started = self._aside_seconds, time.perf_counter()
        yield
        self._aside_seconds = before + time.perf_counter() - started

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - started

    def count_step(self) -> None:
        self._done += 1
        if self._done == self._first:  # it copies the data to the device and starts workers
            self._last_judged = self._reading()
        elif not self._has_warned and self._done - self._last_judged[0] >= _STEPS_TO_JUDGE_DATA_WAIT:
            self._judge_data_wait()

    def report(self) -> dict[str, float]:
        """The speed since the last report."""
        self._wait_for_device()
        before, self._last_report = self._last_report, self._reading()
        steps, seconds, waited = (now - then for now, then in zip(self._last_report, before, strict=True))
        return {"perf/images_per_s": steps * self._batch_size / seconds, "perf/data_wait": waited / seconds}

    def show(self, row: dict[str, Any]) -> None:
        keys = sorted(key for key in row if re.fullmatch(r"train/.*_loss", key) and isinstance(row[key], int | float))
        losses = [f"{key[6:]} {row[key]:.3f}" for key in keys]
        self._losses = "  ".join(losses) or self._losses
        now = time.perf_counter()
        if not self._bar.disable:
            self._bar.set_postfix_str(self._losses, refresh=False)
            self._bar.update()
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or self._done in (self._first, self._steps):
            left = (now - self._started) / (self._done - self._first + 1) * (self._steps - self._done)
            estimate = "" if self._done == self._first else f"{tqdm.format_interval(left)} left"
            say("  ".join(filter(None, [f"step {self._done}/{self._steps}", self._losses, estimate])))
            self._last_line = now

    def close(self) -> None:
        self._bar.close()

    def _reading(self) -> tuple[int, float, float]:
        return self._done, time.perf_counter() - self._aside_seconds, self._data_seconds

    def _judge_data_wait(self) -> None:
        before, self._last_judged = self._last_judged, self._reading()
        steps, seconds, waited = (now - then for now, then in zip(self._last_judged, before, strict=True))
        share = waited / seconds
        if share > WORRYING_DATA_WAIT and waited / steps > _SECONDS_TO_DRAW:
            self._has_warned = True
            warn(
                f"{share:.0%} of each step is spent waiting for data. Set GAN_COMMON_CACHE to a fast local disk. "
                "With a Dataset of your own, give dataset_stream more workers, or decode once with load_images."
            )

    def _wait_for_device(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
