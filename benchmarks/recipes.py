"""GAN recipes side by side on one source: their time, DINOv2's distance, and a distance that sees shapes.

    python benchmarks/recipes.py FOLDER SOURCE "--steps 1000" "--preset dcgan --image-size 64 --steps 450"

Each recipe is a string of flags; choose their steps so that the times are equal. FOLDER keeps the runs, which are not
repeated, with a grid of each one's samples. Both distances are from 400 generated against up to 1,000 real images.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from scores import train
from torch.nn import functional as F

from gan_common.data import load_images
from gan_common.evaluation import feature_distance, fixed_subset, picture_grid
from gan_common.evaluation.extractors import load_extractor
from gan_common.trained import TrainedModel

GENERATED, REAL, THUMBNAIL = 400, 1000, 16


def timed_run(run: Path, flags: list[str]) -> float:
    """Minutes of processor time, which hardly depend on what else the machine is doing."""
    record = run.with_name(f"{run.name}.minutes")
    if not record.exists():
        before = os.times()
        train("train_dcgan", run, "--eval-every=0", "--sample-every=0", *flags)
        after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        record.write_text(str(seconds / 60))
    return float(record.read_text())


def main(folder: Path, source: str, recipes: list[str]) -> None:
    dinov2 = load_extractor("dinov2", None, torch.device("cpu"))

    def features(pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """DINOv2's, and the pixels of grey thumbnails, from 0 to 1."""
        thumbnails = F.adaptive_avg_pool2d(pixels.float().mean(1, keepdim=True) / 255, THUMBNAIL)
        return torch.cat([dinov2(chunk) for chunk in pixels.split(50)]), thumbnails.flatten(1)

    real = None
    for recipe in recipes:
        run = folder / "_".join(recipe.replace("--", "").split())
        minutes = timed_run(run, [f"--data={source}", *recipe.split()])
        pictures = [np.atleast_3d(np.asarray(picture)) for picture in TrainedModel(run).sample(GENERATED)]
        generated = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2)
        picture_grid(generated[:16], 16).save(run.with_name(f"{run.name}.png"))
        if real is None:  # all recipes make images of one size
            images = load_images(source, generated.shape[2]).images
            real = features(torch.tensor(images[fixed_subset(len(images), REAL)]))
        distance, shapes = map(feature_distance, features(generated), real)
        print(f"{source} {recipe}: {minutes:.1f} minutes, DINOv2 {distance:,.0f}, shapes {shapes:.2f}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, source, *recipes] if recipes:
            main(Path(folder), source, recipes)
        case _:
            sys.exit(__doc__)
