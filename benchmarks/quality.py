"""Training time until a recipe of ours reaches the score that the textbook loop has after 1,500 steps.

    python benchmarks/quality.py FOLDER [--data SOURCE] [--steps 400] [--preset small-photos --features dinov2]

Both train at 32 px, and are scored against the same real images. Steps become time through step times taken side by
side. FOLDER keeps the runs, which are not repeated.
"""

import json
import statistics
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import textbook
import torch
import tyro
from interleaved import Contestant, race
from PIL import Image
from scores import DINO, as_text, curve, train

from gan_common.data import ImageSet, load_images
from gan_common.evaluation import feature_distance, fixed_subset
from gan_common.evaluation.extractors import load_extractor
from gan_common.evaluation.pictures import to_uint8
from gan_common.presets import DCGAN_PRESETS

BASELINE_STEPS, STEPS_BETWEEN_SCORES = 1500, 100


@dataclass
class Settings:
    data: str = "fashion-mnist-sample"
    steps: int = 400
    """Of our runs."""
    preset: Literal["dcgan", "small-photos"] = "dcgan"
    features: Literal["resnet18", "dinov2"] = "resnet18"
    samples: int = 2000
    """Generated and real images for each score."""
    seeds: int = 3


def as_folder(data: ImageSet, folder: Path) -> Path:
    if not folder.exists():
        (folder / "all").mkdir(parents=True)
        for number, image in enumerate(data.images):
            Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(folder / "all" / f"{number}.png")
    return folder


def baseline_score(folder: Path, data: ImageSet, seed: int, cfg: Settings) -> float:
    """Its generator samples as the tutorials do, with the statistics of each batch of 64."""
    file = folder / f"baseline-{seed}.json"
    if not file.exists():
        images = as_folder(data, folder / "images")
        with (folder / f"baseline-{seed}.log").open("w") as log, redirect_stdout(log):
            generator = textbook.train(str(images), 32, data.channels, 32, steps=BASELINE_STEPS, seed=seed).cpu()
        extractor = load_extractor(cfg.features, None, torch.device("cpu"))
        real = torch.tensor(data.images[fixed_subset(len(data), cfg.samples)])
        with torch.no_grad():
            fakes = [to_uint8(generator(z)) for z in torch.randn(cfg.samples, textbook.LATENT_DIM, 1, 1).split(64)]
        reference = torch.cat([extractor(chunk) for chunk in real.split(64)])
        file.write_text(json.dumps(feature_distance(torch.cat([extractor(chunk) for chunk in fakes]), reference)))
    return json.loads(file.read_text())


def our_scores(run: Path, seed: int, cfg: Settings) -> dict[int, float]:
    flags = [f"--data={cfg.data}", "--image-size=32", f"--steps={cfg.steps}", f"--seed={seed}"]
    flags += [f"--fid-features={cfg.features}", f"--eval-samples={cfg.samples}", f"--eval-every={STEPS_BETWEEN_SCORES}"]
    train("train_dcgan", run, *flags, f"--preset={cfg.preset}")
    return curve(run, DINO if cfg.features == "dinov2" else "eval/fd_resnet18")


def main(folder: Path, /, cfg: tyro.conf.OmitArgPrefixes[Settings]) -> None:
    images = load_images(cfg.data, 32)
    baselines = [baseline_score(folder, images, seed, cfg) for seed in range(cfg.seeds)]
    goal = statistics.mean(baselines)
    print(f"textbook, {BASELINE_STEPS} steps: {goal:.1f} ({', '.join(f'{baseline:.1f}' for baseline in baselines)})")
    runs = [our_scores(folder / f"ours-{seed}", seed, cfg) for seed in range(cfg.seeds)]
    means = {step: statistics.mean(run[step] for run in runs) for step in runs[0] if all(step in run for run in runs)}
    print(f"ours: {as_text(means, 1)}", flush=True)
    reached = next((step for step, score in means.items() if score <= goal), None)
    if reached is None:
        sys.exit("That does not reach it. Pass more --steps.")
    before = max((step for step in means if step < reached), default=reached)
    needed = np.interp(goal, [means[reached], means[before]], [reached, before])
    data = {"data": str(as_folder(images, folder / "images")), "image_size": 32, "channels": images.channels}
    preset = DCGAN_PRESETS[cfg.preset]
    recipe = {name: value for name, value in preset.items() if name not in ("steps", "eval_every")} | data
    contestants = {"textbook": Contestant(data | {"width": 32}, is_baseline=True), "ours": Contestant(recipe)}
    theirs, ours = (
        statistics.median(contestant.seconds) for contestant in race(contestants, rounds=15, steps=10).values()
    )
    print(f"a step takes the textbook {1000 * theirs:.1f} ms, and ours {1000 * ours:.1f} ms")
    print(f"ours reaches it after {needed:.0f} steps, in {needed * ours / (BASELINE_STEPS * theirs):.2f} of the time")


if __name__ == "__main__":
    tyro.cli(main)
