"""The photos preset on a set of photographs at 64 px, by DINOv2's distance, which it does not train against.

    python benchmarks/photos.py FOLDER SOURCE ROW... [--precision bf16] [--steps N]

FOLDER keeps the runs, which are not repeated. Distances are from 400 generated against 1,000 real images.
"""

import statistics
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from interleaved import Contestant, race
from scores import DINO, as_text, curve, last, train

from gan_common.data import load_images
from gan_common.evaluation import fixed_subset
from gan_common.presets import DCGAN_PRESETS
from gan_common.trained import ScoreSettings, score

SCORING = ["--fid-features=dinov2", "--eval-samples=400", "--eval-real-samples=1000", "--sample-every=1000"]
SEEDS, FEW = range(3), 300


def against_the_default(folder: Path, source: str, flags: list[str]) -> None:
    flags = [f"--data={source}", "--eval-every=500", *flags]
    for seed in SEEDS:
        recipe = ["--preset=photos", "--steps=1500", f"--seed={seed}"]
        run = train("train_dcgan", folder / f"photos-{seed}", *recipe, *flags)
        print(f"photos, seed {seed}: {as_text(curve(run, DINO))}", flush=True)
    run = train("train_dcgan", folder / "default", "--image-size=64", "--steps=1000", *flags)  # about as long
    print(f"default: {as_text(curve(run, DINO))}")


def step_times(folder: Path, source: str, flags: list[str]) -> None:
    """In float32 on one thread, side by side. Run it with nothing else running."""
    recipes = {"default": {"image_size": 64}, "photos": DCGAN_PRESETS["photos"]}
    recipes = {
        name: {key: each[key] for key in each.keys() - {"steps", "eval_every"}} for name, each in recipes.items()
    }
    contestants = {name: Contestant(each | {"data": source}, threads=1) for name, each in recipes.items()}
    for name, result in race(contestants, rounds=7, steps=5).items():
        seconds = statistics.median(result.seconds)
        print(f"{name}: {1000 * seconds:.0f} ms a step, so {600 / seconds:,.0f} steps in ten minutes")


def conditional(folder: Path, source: str, flags: list[str]) -> None:
    run = train("train_cgan", folder / "conditional", "--preset=photos", f"--data={source}", *flags)
    print(f"conditional: {as_text(curve(run, DINO))}")
    print(f"the class asked for: {as_text(curve(run, 'eval/condition_accuracy'), 2)}")
    print(f"the probe on real images: {last(run, 'eval/probe_accuracy'):.2f}")


def few(folder: Path, source: str, flags: list[str]) -> None:
    """The run scores itself against its own few images. The last model is also scored against the whole source."""
    images, subset = load_images(source, 64).images, folder / f"{FEW}.npy"
    np.save(subset, images[fixed_subset(len(images), FEW)].transpose(0, 2, 3, 1))
    run = train("train_dcgan", folder / "few", "--preset=photos", f"--data={subset}", *flags)
    print(f"{FEW} images: {as_text(curve(run, DINO))}")
    print(f"the probability of augmentation ends at {last(run, 'train/d_augment_p'):.2f}")
    scores = score(str(run), ScoreSettings(data=source, eval_samples=400, eval_real_samples=1000))
    print(f"against the whole source: {scores and scores['fd_dinov2_small']:.0f}")


def main(
    folder: Path,
    source: str,
    rows: tuple[Literal["against_the_default", "step_times", "conditional", "few"], ...],
    /,
    precision: Literal["no", "bf16"] = "no",
    steps: int | None = None,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    flags = [*SCORING, f"--mixed-precision={precision}", *([f"--steps={steps}"] if steps else [])]
    known = {each.__name__: each for each in (against_the_default, step_times, conditional, few)}
    for row in rows:
        known[row](folder, source, flags)


if __name__ == "__main__":
    tyro.cli(main)
