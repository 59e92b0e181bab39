"""Training scripts as real processes that take turns, so that a machine's changing speed hits them alike.

A contestant runs unchanged, under a hook on its optimizers that holds it between rounds. A CUDA graph would skip
that hook, so they are off here, and gpu.py times them.
"""

import json
import os
import resource
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
UNTIMED_STEPS = 2  # of each round: caches have gone cold, and a loader has read ahead while its script was held
MARK = "timed: "


@dataclass(frozen=True)
class Contestant:
    """`settings` are those of train_dcgan.py, or of the baseline's `train`."""

    settings: dict[str, Any]
    is_baseline: bool = False
    processes: int = 1
    threads: int | None = None


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # a step, in each round
    peak_gb: float = 0.0  # reserved on a GPU, or else the process's resident memory
    activations_mb: float = 0.0  # the most that autograd held for a backward pass

    def speed_against(self, other: "Result") -> str:
        ratios = sorted(theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True))
        return f"{statistics.median(ratios):.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def race(contestants: dict[str, Contestant], rounds: int, steps: int) -> dict[str, Result]:
    """A first round warms up and is dropped."""
    results = {name: Result() for name in contestants}
    with ExitStack() as stack:
        running = {name: _start(contestant, steps, stack) for name, contestant in contestants.items()}
        for number in range(rounds + 1):
            for name, ranks in running.items():
                report = _one_round(name, ranks)
                if number > 0:
                    results[name].seconds.append(report["seconds"])
                results[name].peak_gb, results[name].activations_mb = report["peak"] / 1e9, report["held"] / 1e6
    return results


def _start(contestant: Contestant, steps: int, stack: ExitStack) -> list[psutil.Popen]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared: dict[str, Any] = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    shared |= {"WORLD_SIZE": contestant.processes, "LOCAL_WORLD_SIZE": contestant.processes}
    folder, ranks = stack.enter_context(tempfile.TemporaryDirectory()), []
    for rank in range(contestant.processes):
        extra = shared | {"RANK": rank, "LOCAL_RANK": rank} if contestant.processes > 1 else {}
        extra |= {"OMP_NUM_THREADS": contestant.threads} if contestant.threads else {}
        environment = os.environ | {name: str(value) for name, value in extra.items()}
        command = [sys.executable, __file__, json.dumps([contestant.is_baseline, contestant.settings, steps, folder])]
        ranks.append(psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment))
        stack.callback(stop, ranks[-1])
    return ranks


def stop(process: psutil.Popen) -> None:
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _one_round(name: str, ranks: list[psutil.Popen]) -> dict[str, float]:
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    lines = [next((line for line in rank.stdout if line.startswith(MARK)), None) for rank in ranks]
    if None in lines:
        sys.exit(f"{name} failed.")
    return json.loads(str(lines[0]).removeprefix(MARK))


def _play(is_baseline: bool, settings: dict[str, Any], steps: int, folder: str) -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates, started, most_held, watching = 0, 0.0, 0, ExitStack()
    held: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def pack(tensor: torch.Tensor) -> _Saved:
        nonlocal most_held
        held.add(saved := _Saved(tensor))
        most_held = max(most_held, sum({block.address: block.size for block in held}.values()))
        return saved

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def after_update(*_: object) -> None:
        nonlocal updates, started
        updates += 1
        step, is_between_turns = divmod(updates, 2)
        if is_between_turns:
            return
        watching.close()  # after the first step
        if step % (UNTIMED_STEPS + steps) == UNTIMED_STEPS:
            started = now()
        elif step % (UNTIMED_STEPS + steps) == 0:
            peak = torch.cuda.memory_reserved() if torch.cuda.is_available() else peak_resident_bytes()
            print(
                MARK + json.dumps({"seconds": (now() - started) / steps, "peak": peak, "held": most_held}), flush=True
            )
            if step == UNTIMED_STEPS + steps:
                torch.cuda.empty_cache()  # cuDNN's trials of the first round are no part of the peak
            input()

    register_optimizer_step_post_hook(after_update)
    if not settings.get("compile"):
        watching.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor))
    input()
    if is_baseline:
        runpy.run_path(str(ROOT / "benchmarks" / "textbook.py"))["train"](**settings, steps=10**9)
    else:  # without the command line's parser, which a bare GPU machine may lack
        script = runpy.run_path(str(ROOT / "scripts" / "train_dcgan.py"))
        quiet = {"eval_every": 0, "sample_every": 0, "checkpoint_every": 0, "wandb": "disabled", "output_dir": folder}
        script["main"](script["Settings"](**quiet, **settings, steps=10**9, cuda_graphs=False))


class _Saved:
    """A tensor that autograd holds. Weights are no activations, and views share their storage."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, storage = tensor.detach(), tensor.untyped_storage()
        self.address, self.size = storage.data_ptr(), 0 if type(tensor).__name__ == "Parameter" else storage.nbytes()


if __name__ == "__main__":
    _play(*json.loads(sys.argv[1]))
