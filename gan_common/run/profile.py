"""--profile: a few steps to warm up, a few under torch.profiler, and then some that are timed part by part."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from gan_common._internal.files import set_aside, writing
from gan_common._internal.messages import say, warn
from gan_common._internal.precision import best_low_precision
from gan_common.run.progress import WORRYING_DATA_WAIT
from gan_common.training.trials import TITLE

ASIDE = "scores, pictures, saving"

_WARM_STEPS, _TRACED_STEPS, _TIMED_STEPS = 16, 3, 12  # after the check in step 16, and before the next
_PRODUCTS = ("aten::convolution", "aten::convolution_backward", "aten::mm", "aten::addmm", "aten::bmm")
_TYPE_NAMES = {"bf16": "c10::BFloat16", "fp16": "c10::Half"}
_GPU_BOUND = 0.6  # of a step


class Profile:
    """Over the first of `steps` steps, on the main process. With 0 steps it does nothing."""

    def __init__(self, accelerator: Accelerator, steps: int, folder: Path) -> None:
        if 0 < steps < 3:
            warn("--profile needs at least 3 steps still to do, so nothing is profiled.")
        self._accelerator, self._file = accelerator, folder / "trace.json"
        self._is_on = steps >= 3 and accelerator.is_main_process
        self._trace_from = min(_WARM_STEPS, steps // 3)
        self._time_from = self._trace_from + min(_TRACED_STEPS, steps // 3)
        self._end = min(self._time_from + _TIMED_STEPS, steps)
        self._done, self._started = 0, 0.0
        self._seconds: dict[str, float] = defaultdict(float)
        self._tracer: Any = None
        self._events: list[Any] = []  # that it traced

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        if not self._is_on:
            yield
            return
        before, started = self._seconds[part], self._now()  # a part may nest within itself
        with torch.profiler.record_function(part):
            yield
            self._seconds[part] = before + self._now() - started

    def count_step(self) -> None:
        if not self._is_on:
            return
        self._done += 1
        if self._done == self._trace_from:
            self._tracer = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._tracer.start()
        elif self._done == self._time_from:
            self._tracer.stop()
            with writing(self._file):
                set_aside(self._file)
                self._tracer.export_chrome_trace(str(self._file))
            self._events, self._tracer, self._seconds = self._tracer.events(), None, defaultdict(float)
            self._started = self._now()
        elif self._done == self._end:
            self._is_on = False
            say(self._report(self._now() - self._started))

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.stop()

    def _now(self) -> float:
        if self._accelerator.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _report(self, seconds: float) -> str:
        steps, aside = self._end - self._time_from, self._seconds.pop(ASIDE, 0.0)
        step = (seconds - aside) / steps
        parts = {part: total / steps for part, total in self._seconds.items()}
        parts["the rest, such as the EMA"] = step - sum(parts.values())
        lines = [f"\nProfile of {steps} step(s), at {1000 * step:.1f} ms each:"]
        lines += [f"  {part:<28}{1000 * spent:9.2f} ms {spent / step:6.1%}" for part, spent in parts.items()]
        sending = self._seconds_of([event for event in self._events if event.name.startswith(("gloo:", "ncclDev"))])
        note = "within the turns; it includes waiting for other processes"
        if self._accelerator.num_processes > 1:
            lines.append(f"  {'communication':<28}{1000 * sending:9.2f} ms ({note})")
        if aside:
            lines.append(f"  {ASIDE:<28}{aside:9.2f} s in all, not counted above")
        on_gpu = [event for event in self._events if event.device_type.name == "CUDA" and not event.is_user_annotation]
        lines += [self._precision(), self._limit(parts.get("data", 0.0) / step, self._seconds_of(on_gpu) / step)]
        return "\n".join([*lines, f"Trace: {self._file} (open it in Perfetto or chrome://tracing)\n"])

    def _seconds_of(self, events: list[Any]) -> float:
        """In one step."""
        return sum(event.time_range.elapsed_us() for event in events) / 1e6 / (self._time_from - self._trace_from)

    def _precision(self) -> str:
        asked = self._accelerator.mixed_precision
        if asked == "no":
            return f"Low precision: none ran, and none was asked for. Try --mixed-precision {best_low_precision()}."
        events = json.loads(self._file.read_bytes())["traceEvents"]  # only the file has the types
        turns = [(event["ts"], event["ts"] + event["dur"]) for event in events if event["name"].endswith("'s turn")]
        trials = [(event["ts"], event["ts"] + event["dur"]) for event in events if event["name"] == TITLE]  # in float32
        products = [event for event in events if event["name"] in _PRODUCTS]
        products = [product for product in products if not any(a <= product["ts"] <= b for a, b in trials)]
        types = [
            product["args"]["Input type"][0] for product in products if any(a <= product["ts"] <= b for a, b in turns)
        ]
        if not types:
            return "Low precision: unknown, because the trace shows no convolution or matrix product by name."
        if low := types.count(_TYPE_NAMES[asked]):
            return f"Low precision: {low} of {len(types)} convolutions and matrix products ran in {asked}."
        return "Low precision: none ran, though it was asked for. Call the Player, not a part of its network."

    def _limit(self, data_share: float, gpu_share: float) -> str:
        if data_share > WORRYING_DATA_WAIT:
            return (
                f"Data is the limit: it takes {data_share:.0%} of a step, and low precision can't shorten that. "
                "Decode once with load_images, put GAN_COMMON_CACHE on a fast disk, or use more workers."
            )
        if self._accelerator.device.type == "cuda" and gpu_share < _GPU_BOUND:
            return (
                f"Launching kernels is the limit, not data or compute: the GPU works for {gpu_share:.0%} of a step, "
                "so low precision will gain little. CUDA graphs help, which run.graphed uses on one GPU except under "
                "--profile. So do larger batches and --compile."
            )
        return "Compute is the limit, not data. Low precision helps if the device has instructions for it."
