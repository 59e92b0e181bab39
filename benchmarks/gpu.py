"""`make gpu`: a table of each script's defaults beside the textbook loop, and then the GPU's tests.

    python benchmarks/gpu.py [--minutes 40] [--steps 127] [PART ...]

Each part is a process of its own with a time limit, and prints its rows as it gets them. One that fails says why, and
the others go on. Without a CUDA device it all runs on the CPU, as a rehearsal.

The last quarter of the steps is timed, so 2 ** n - 1 steps leave out those that are checked or recorded.
"Gap to the CPU" is the largest relative difference
between the losses and gradient norms of step 1 here and in float32 on the CPU. The learning rates are the recipe's, so
it includes what Adam's first update makes of rounding.
"""

import argparse
import gc
import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import IO

import psutil
import torch
from interleaved import ROOT, stop
from jpegs import write_jpegs
from speed import hardware
from torch.optim.optimizer import register_optimizer_step_post_hook

from gan_common._internal.messages import first_line

LIKE_THE_TEXTBOOK = "--architecture dcgan --data flowers-sample --image-size 64 --width 64 --batch-size 128"
RECIPES = {
    "dcgan": ("train_dcgan", ""),
    "cgan": ("train_cgan", ""),
    "adaptation": ("train_domain_adaptation", ""),
    "photos": ("train_dcgan", "--preset photos"),
    "photos-eager": ("train_dcgan", "--preset photos --no-cuda-graphs"),
    "dcgan-64": ("train_dcgan", LIKE_THE_TEXTBOOK),
    "dcgan-64-eager": ("train_dcgan", f"{LIKE_THE_TEXTBOOK} --no-cuda-graphs"),
    "textbook-64": None,
    "stylegan2-64": ("train_dcgan", "--preset stylegan2 --data flowers-sample --image-size 64"),
    "minimal": ("train_minimal", ""),
    "pix2pix": ("train_pix2pix", ""),
    "cyclegan": ("train_cyclegan", ""),
    "autoencoder": ("train_autoencoder", "--d-start 0"),
    "segmentation": ("train_segmentation_adaptation", ""),
}
CHECKS = {"checks": "Checks", "graphs": "Graphs", "compiling": "Compiling"}  # classes of tests/gpu_checks.py
PRECISIONS = {"fp32": "no", "fp16": "fp16", "bf16": "bf16"}
QUIET = "--eval-every 0 --checkpoint-every 0 --wandb disabled"
Metrics = dict[str, float]


def train(recipe: str, more_flags: str) -> Metrics:
    """What the last step logged."""
    from gan_common.run import parse_settings

    name, flags = RECIPES[recipe] or ("", "")
    script = runpy.run_path(str(ROOT / "scripts" / f"{name}.py"))
    with tempfile.TemporaryDirectory() as run, redirect_stdout(io.StringIO()):
        arguments = [*f"{flags} {QUIET} {more_flags}".split(), f"--output-dir={run}"]
        script["main"](parse_settings(script["Settings"], script.get("PRESETS"), arguments))
        return json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])


def gap(ours: Metrics, reference: Metrics) -> float:
    """An update that fp16 skips, while it finds its loss scale, logs no norm."""
    keys = [key for key in reference if key.endswith(("_loss", "_grad_norm")) and reference[key] and ours.get(key)]
    return max(abs(ours[key] / reference[key] - 1) for key in keys)


def measure_recipe(recipe: str, precision: str, steps: int, on_the_cpu: Callable[[], Metrics]) -> list[str]:
    flag = f"--mixed-precision {PRECISIONS[precision]}"
    first = train(recipe, f"{flag} --steps 1")  # here cuDNN tries its kernels, in memory that training does not need
    forget_peak_memory()
    speed = train(recipe, f"{flag} --steps {steps} --log-every {(steps + 1) * 3 // 4}")["perf/images_per_s"]
    is_comparable = not first.get("train/d_skipped")  # or else the next player has met another D than on the CPU
    return [f"{speed:,.0f}", peak_memory(), f"{gap(first, on_the_cpu()):.0e}" if is_comparable else "D skipped"]


def measure_textbook(steps: int, resident: bool) -> list[str]:
    import textbook

    moments: list[float] = []  # the loop reads its losses, so it waits for the device in every step
    forget_peak_memory()
    with (
        tempfile.TemporaryDirectory() as data,
        register_optimizer_step_post_hook(lambda *_: moments.append(time.perf_counter())),
        redirect_stdout(io.StringIO()),
    ):
        write_jpegs(Path(data), 128 * steps)  # one epoch, so that the loader never starts again
        textbook.train(data, batch_size=128, steps=steps, resident=resident)
    half = steps // 2
    return [f"{half * 128 / (moments[-1] - moments[-1 - 2 * half]):,.0f}", peak_memory(), ""]


def forget_peak_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def peak_memory() -> str:
    return f"{torch.cuda.max_memory_allocated() / 1e6:,.0f}" if torch.cuda.is_available() else ""


def show(*cells: str) -> None:
    print(f"| {' | '.join([*cells, *[''] * (5 - len(cells))])} |", flush=True)


def show_rows_of(recipe: str, steps: int) -> bool:
    """In the part's own process. Returns whether all worked."""
    if RECIPES[recipe]:
        command = [sys.executable, __file__, "--first-step", recipe]
        reference = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE)
        on_the_cpu = cache(lambda: json.loads(reference.communicate()[0]))
        precisions = PRECISIONS if torch.cuda.is_available() else ["fp32"]  # a CPU may only emulate the others
        rows = {
            (recipe, precision): partial(measure_recipe, recipe, precision, steps, on_the_cpu)
            for precision in precisions
        }
    else:
        places = {"from JPEGs": False, "images on the device": True}
        rows = {
            (f"{recipe}, {name}", "fp32"): partial(measure_textbook, steps, place) for name, place in places.items()
        }
    has_failed = False
    for title, measure in rows.items():
        try:
            show(*title, *measure())
        except Exception as error:
            traceback.print_exc()
            show(*title, f"failed: {type(error).__name__}: {first_line(error)}".replace("|", "/"))
            has_failed = True
    return not has_failed


def run_within(seconds: float, arguments: list[str], errors: IO[str] | None) -> str | None:
    """Returns what went wrong, if anything."""
    if seconds <= 0:
        return "not run: the time is up. Raise --minutes, or name this part"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = psutil.Popen([sys.executable, *arguments], stderr=errors, env=os.environ | {"PYTHONPATH": paths})
    try:
        status = process.wait(seconds)
    except psutil.TimeoutExpired:
        return f"stopped at its limit of {seconds:.0f} s"
    finally:
        stop(process)
    return f"ended with status {status}" if status else None


def main(parts: list[str], steps: int, minutes: float) -> bool:
    """Returns whether all worked. A part may take three times its even share of the time that is left."""
    deadline, failed = time.monotonic() + 60 * minutes, []

    def limit(part: str) -> float:
        return (deadline - time.monotonic()) * min(3 / (len(parts) - parts.index(part)), 1)

    print(hardware() + ("" if torch.cuda.is_available() else "\nThere is no CUDA device: these are the CPU's figures."))
    print()
    show("Recipe", "Precision", "Images a second", "Peak MB", "Gap to the CPU")
    show(*["---"] * 5)
    with tempfile.TemporaryFile("w+") as errors:  # they follow the table, and don't break it up
        for part in filter(RECIPES.__contains__, parts):
            if problem := run_within(limit(part), [__file__, "--rows", part, f"--steps={steps}"], errors):
                show(part, "", problem)
                failed.append(part)
        errors.seek(0)
        print(f"\n{errors.read()}", flush=True)
    for part in filter(CHECKS.__contains__, parts):
        if problem := run_within(limit(part), [str(ROOT / "tests" / "gpu_checks.py"), CHECKS[part]], None):
            print(f"\n{part}: {problem}", flush=True)
            failed.append(part)
    print(f"\nNot passed: {', '.join(failed)}" if failed else "\nAll passed.")
    return not failed


if __name__ == "__main__":
    every_part = [*RECIPES, *CHECKS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(every_part))
    parser.add_argument("--minutes", type=float, default=40, help="the limit for all of it")
    parser.add_argument("--steps", type=int, default=127 if torch.cuda.is_available() else 3)
    parser.add_argument("--rows", help=argparse.SUPPRESS)  # these two are how it starts its own processes
    parser.add_argument("--first-step", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(every_part):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(every_part)}")
    if asked.first_step:
        print(json.dumps(train(asked.first_step, "--mixed-precision no --steps 1")))
    elif asked.rows:
        sys.exit(not show_rows_of(asked.rows, asked.steps))
    else:
        in_order = [part for part in every_part if part in (asked.parts or every_part)]
        sys.exit(not main(in_order, asked.steps, asked.minutes))
