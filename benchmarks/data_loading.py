"""Measure the image cache: batch speed against ImageFolder, waiting in training, and how a build scales.

    python benchmarks/data_loading.py speed [--sizes 20000 200000]
    python benchmarks/data_loading.py scale [--sizes 1000 100000 1000000]

It makes its own JPEGs in a temporary folder. At the default sizes, each command needs about 5 GB of disk.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np
import psutil
import torch
import tyro
from jpegs import write_jpegs
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from gan_common.data import image_stream, load_images
from gan_common.training.layout import Layout
from gan_common.training.streams import Draw

IMAGE_SIZE, BATCH_SIZE = 64, 64
TRAIN = Path(__file__).parent.parent / "scripts" / "train_dcgan.py"
TIMED_LOAD = """
import sys, time
from gan_common.data import load_images
started = time.perf_counter()
load_images(sys.argv[1], 64)
print(time.perf_counter() - started)
"""


def watched(*arguments: str | Path) -> tuple[str, float, float]:
    """What a fresh Python prints, its CPU seconds, and its peak private memory in GB."""
    before, peak = sum(os.times()[2:4]), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *arguments], stdout=output)
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        output.seek(0)
        printed = output.read()
    assert process.returncode == 0, printed
    return printed, sum(os.times()[2:4]) - before, peak / 1e9


def timed_load(folder: Path) -> tuple[float, float]:
    """Seconds in `load_images`, and the peak private memory in GB of a fresh process that calls it."""
    printed, _, memory = watched("-c", TIMED_LOAD, folder)
    return float(printed.split()[-1]), memory


def batch_rates(folder: Path) -> dict[str, float]:
    """Images a second, as float batches in [-1, 1]: the median of five interleaved rounds."""
    steps = [transforms.Resize(IMAGE_SIZE), transforms.CenterCrop(IMAGE_SIZE), transforms.ToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)]))
    stream, device = image_stream(load_images(folder, IMAGE_SIZE)), torch.device("cpu")
    ours = (stream(Draw(0, "real", step, 0, Layout(BATCH_SIZE), device)) for step in count(1))
    rates: dict[str, list[float]] = {}
    for _ in range(5):
        for workers in (0, os.cpu_count() or 1):
            loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)
            rates.setdefault(f"ImageFolder, {workers} workers", []).append(_rate(iter(loader), 40))
        rates.setdefault("image_stream", []).append(_rate(ours, 1000))
    return {name: statistics.median(rate) for name, rate in rates.items()}


def _rate(batches: Iterator[object], number: int) -> float:
    next(batches)  # starts workers, or copies the data
    started = time.perf_counter()
    return sum(BATCH_SIZE for _ in islice(batches, number)) / (time.perf_counter() - started)


def data_wait(folder: Path, run: Path) -> float:
    flags = "--preset dcgan --image-size 64 --steps 60 --log-every 20"
    flags += " --eval-every 0 --checkpoint-every 0 --wandb disabled"
    subprocess.run(
        [sys.executable, TRAIN, "--data", folder, "--output-dir", run, *flags.split()], check=True, capture_output=True
    )
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return statistics.mean(row["perf/data_wait"] for row in rows[1:])  # the first row includes start-up


def scale(sizes: tuple[int, ...] = (1000, 100_000, 1_000_000)) -> None:
    """The cost of a run of one step, on JPEGs of 32 px in ten class folders. They are hard links to 500 files."""
    flags = ["--steps=1", "--eval-every=0", "--sample-every=0", "--checkpoint-every=0", "--wandb=disabled"]
    for total in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder, os.environ["GAN_COMMON_CACHE"] = Path(scratch, "data"), f"{scratch}/cache"
            for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (500, 8, 8, 3), np.uint8)):
                Image.fromarray(pixels).resize((32, 32)).save(f"{scratch}/{number}.jpg")
            for label in range(10):
                (folder / str(label)).mkdir(parents=True)
            for number in range(total):
                os.link(f"{scratch}/{number % 500}.jpg", f"{folder}/{number % 10}/{number}.jpg")
            for start in ("first", "second"):
                _, seconds, memory = watched(TRAIN, "--data", folder, "--output-dir", f"{scratch}/{start}", *flags)
                print(f"{total:,} files, {start} start: {seconds:.1f} CPU seconds, {memory:.2f} GB private", flush=True)


def speed(sizes: tuple[int, ...] = (20_000, 200_000)) -> None:
    """Batch speed and waiting in training, on JPEGs of 178 x 218."""
    print(f"{os.cpu_count()} cores, torch {torch.__version__}")
    for total in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder, os.environ["GAN_COMMON_CACHE"] = Path(scratch, "data"), f"{scratch}/cache"
            write_jpegs(folder, total)
            (cold, memory), (warm, _) = timed_load(folder), timed_load(folder)
            rates = batch_rates(folder)
            ratio = rates["image_stream"] / max(rate for name, rate in rates.items() if name != "image_stream")
            print(f"\n{total:,} images")
            print(f"  build: {cold:.1f} s, {1000 * cold / total:.2f} ms an image, {memory:.2f} GB private at most")
            print(f"  warm start: {warm:.2f} s, {warm / cold:.1%} of the cold one")
            print("  images a second: " + "; ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()))
            print(f"  image_stream is {ratio:.0f} times the faster ImageFolder")
            print(f"  perf/data_wait in training: {data_wait(folder, Path(scratch, 'run')):.2%}", flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "scale": scale})
