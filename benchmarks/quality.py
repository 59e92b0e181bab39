"""Training time until the defaults reach the score that the textbook loop has after 1,500 steps, over three seeds.

    python benchmarks/quality.py FOLDER [--data SOURCE] [--steps 400]

Both train at 32 px and a width of 32, and are scored by the ResNet-18 distance of 2,000 samples to the same 2,000
real images. Steps become time through step times taken side by side. FOLDER keeps the runs, which are not repeated.
"""

import json
import statistics
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import textbook
import torch
import tyro
from interleaved import Contestant, race
from PIL import Image
from scores import distances_by_step

from gan_common.data import ImageSet, load_images
from gan_common.evaluation import feature_distance, fixed_subset
from gan_common.evaluation.extractors import load_extractor
from gan_common.evaluation.pictures import to_uint8

TRAIN = Path(__file__).parent.parent / "scripts" / "train_dcgan.py"
SEEDS, SAMPLES, BASELINE_STEPS, STEPS_BETWEEN_SCORES = range(3), 2000, 1500, 100


def as_folder(data: ImageSet, folder: Path) -> Path:
    if not folder.exists():
        (folder / "all").mkdir(parents=True)
        for number, image in enumerate(data.images):
            Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(folder / "all" / f"{number}.png")
    return folder


def baseline_score(folder: Path, data: ImageSet, seed: int) -> float:
    """Its generator samples as the tutorials do, with the statistics of each batch of 64."""
    file = folder / f"baseline-{seed}.json"
    if not file.exists():
        images = as_folder(data, folder / "images")
        with (folder / f"baseline-{seed}.log").open("w") as log, redirect_stdout(log):
            generator = textbook.train(str(images), 32, data.channels, 32, steps=BASELINE_STEPS, seed=seed).cpu()
        extractor = load_extractor("resnet18", None, torch.device("cpu"))
        real = torch.tensor(data.images[fixed_subset(len(data), SAMPLES)])
        with torch.no_grad():
            fakes = [to_uint8(generator(z)) for z in torch.randn(SAMPLES, textbook.LATENT_DIM, 1, 1).split(64)]
        reference = torch.cat([extractor(chunk) for chunk in real.split(64)])
        file.write_text(json.dumps(feature_distance(torch.cat([extractor(chunk) for chunk in fakes]), reference)))
    return json.loads(file.read_text())


def our_scores(run: Path, source: str, steps: int, seed: int) -> dict[int, float]:
    flags = {"data": source, "steps": steps, "seed": seed, "eval-every": STEPS_BETWEEN_SCORES, "output-dir": run}
    command = [sys.executable, str(TRAIN), "--fid-features=resnet18", "--wandb=disabled"]
    subprocess.run([*command, *(f"--{name}={value}" for name, value in flags.items())], check=True, capture_output=True)
    return distances_by_step(run)


def main(folder: Path, /, data: str = "fashion-mnist-sample", steps: int = 400) -> None:
    images = load_images(data, 32)
    baselines = [baseline_score(folder, images, seed) for seed in SEEDS]
    goal = statistics.mean(baselines)
    print(f"textbook, {BASELINE_STEPS} steps: {goal:.1f} ({', '.join(f'{each:.1f}' for each in baselines)})")
    runs = [our_scores(folder / f"ours-{seed}", data, steps, seed) for seed in SEEDS]
    curve = {step: statistics.mean(run[step] for run in runs) for step in runs[0] if all(step in run for run in runs)}
    print("ours: " + ", ".join(f"{score:.1f} at {step}" for step, score in curve.items()))
    reached = next((step for step, score in curve.items() if score <= goal), None)
    if reached is None:
        sys.exit("That does not reach it. Pass more --steps.")
    before = max((step for step in curve if step < reached), default=reached)
    needed = np.interp(goal, [curve[reached], curve[before]], [reached, before])
    recipe = {
        "data": str(as_folder(images, folder / "images")),
        "image_size": 32,
        "width": 32,
        "channels": images.channels,
    }
    contestants = {"textbook": Contestant(recipe, is_baseline=True), "ours": Contestant(recipe)}
    theirs, ours = (statistics.median(each.seconds) for each in race(contestants, rounds=15, steps=20).values())
    print(f"a step takes the textbook {1000 * theirs:.1f} ms, and ours {1000 * ours:.1f} ms")
    print(f"ours reaches it after {needed:.0f} steps, in {needed * ours / (BASELINE_STEPS * theirs):.2f} of the time")


if __name__ == "__main__":
    tyro.cli(main)
