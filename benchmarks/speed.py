"""train_dcgan.py beside the textbook loop, interleaved: median speeds, ratios, memory and the hardware.

    python benchmarks/speed.py [--rounds 9] [ROW ...]

It makes its own data, and needs no network.
"""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from interleaved import ROOT, Contestant, Result, race, stop
from jpegs import write_jpegs

LARGE = {"image_size": 64, "width": 64, "batch_size": 64}


def show(title: str, results: dict[str, Result], batch_size: int = 64) -> None:
    """Ratios are to the first result: the median over the rounds, and their range."""
    print(f"\n{title}")
    first = next(iter(results.values()))
    for name, result in results.items():
        held = f"  activations {result.activations_mb:6.1f} MB" if result.activations_mb else ""
        speed = f"{batch_size / statistics.median(result.seconds):8.1f} images/s  {result.speed_against(first)}"
        print(f"  {name:<22}{speed}  peak {result.peak_gb:.2f} GB{held}", flush=True)


def step(data: Path, rounds: int) -> None:
    recipe = {"data": str(data), **LARGE}
    contestants = {"textbook": Contestant(recipe, is_baseline=True), "ours": Contestant(recipe)}
    show("64 px, width 64, batch 64", race(contestants, rounds, steps=3))


def options(data: Path, rounds: int) -> None:
    recipe = {"data": str(data), **LARGE}
    contestants = {"ours": Contestant(recipe), "compiled": Contestant(recipe | {"compile": True})}
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # noqa: SLF001
        contestants["bf16"] = Contestant(recipe | {"mixed_precision": "bf16"})
    show("The same, compiled or in low precision", race(contestants, rounds, steps=3))


def processes(data: Path, rounds: int) -> None:
    recipe = {"data": str(data), **LARGE}
    contestants = {f"{count} process(es)": Contestant(recipe, processes=count, threads=1) for count in (1, 2)}
    show("The same, with one thread for each process", race(contestants, rounds, steps=2))


def accumulation(data: Path, rounds: int) -> None:
    recipe = {"data": str(data), **LARGE}
    contestants = {f"{count} step(s)": Contestant(recipe | {"accumulation_steps": count}) for count in (1, 4)}
    show("The same, with accumulation", race(contestants, rounds, steps=3))


def exact(data: Path, rounds: int) -> None:
    recipe = {"data": str(data), **LARGE}
    for title, batch_size, processes, steps in [
        ("--exact, on one thread", 64, 1, 2),
        ("--exact, on two processes that have one group of 8 each", 16, 2, 6),
    ]:
        ordinary = recipe | {"batch_size": batch_size}
        recipes = {"ordinary": ordinary, "exact": ordinary | {"exact": True}}
        contestants = {name: Contestant(recipe, processes=processes, threads=1) for name, recipe in recipes.items()}
        show(title, race(contestants, rounds, steps), batch_size)


def launch(data: Path, rounds: int) -> None:
    flags = ["--image-size=64", "--width=64", "--batch-size=64"]
    ours = [str(ROOT / "scripts" / "train_dcgan.py"), f"--data={data}", "--architecture=dcgan", "--eval-every=0"]
    commands = {
        "textbook": [str(ROOT / "benchmarks" / "textbook.py"), str(data)],
        "ours": [*ours, "--wandb=disabled"],
        "ours, offline W&B": [*ours, "--wandb=offline"],
        "ours, by the launcher": ["-m", "accelerate.commands.launch", *ours, "--wandb=disabled"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 1):  # the first fills the caches
        for name, command in commands.items():
            started = time.perf_counter()
            process = psutil.Popen(
                [sys.executable, *command, *flags], stdout=subprocess.PIPE, text=True, cwd=data.parent
            )
            if not any(line.startswith("step 1/") for line in process.stdout):
                sys.exit(f"{name} failed.")
            seconds[name].append(time.perf_counter() - started)
            stop(process)
    print("\nFrom the command to the end of step 1")
    for name, times in seconds.items():
        ratio = Result(seconds["textbook"][1:]).speed_against(Result(times[1:]))
        print(f"  {name:<22}{statistics.median(times[1:]):8.2f} s  {ratio}", flush=True)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{model[1] if model else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}"
    device = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{cpu}, {os.cpu_count()} cores, {torch.get_num_threads()} threads{device}; torch {torch.__version__}"


if __name__ == "__main__":
    rows = {benchmark.__name__: benchmark for benchmark in (step, options, processes, accumulation, exact, launch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(rows))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--images", type=int, default=20_000, help="how many JPEGs to make")
    asked = parser.parse_args()
    if unknown := set(asked.rows) - set(rows):
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(rows)}")
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"GAN_COMMON_CACHE": f"{scratch}/cache", "WANDB_ERROR_REPORTING": "false"}
        write_jpegs(Path(scratch, "jpegs"), asked.images)
        for row in asked.rows or rows:
            rows[row](Path(scratch, "jpegs"), asked.rounds)
