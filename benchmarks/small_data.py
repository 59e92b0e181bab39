"""What DiffAugment and fine-tuning do for a conditional GAN on 500 images.

    python benchmarks/small_data.py FOLDER

It trains on 100 images of each odd class of the bundled sample, and scores against 2,000 other images of those
classes, so that copying the training images earns nothing. Fine-tuning starts from a run on the even classes.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image

from gan_common.data import ImageSet, load_images
from gan_common.evaluation import feature_distance
from gan_common.evaluation.extractors import load_extractor
from gan_common.evaluation.pictures import to_uint8
from gan_common.run import load_export

TRAIN = Path(__file__).parent.parent / "scripts" / "train_cgan.py"
SAMPLES = 2000


def write_folder(data: ImageSet, labels: np.ndarray, rows: np.ndarray, folder: Path) -> Path:
    for row in rows:
        (folder / str(labels[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.images[row, 0]).save(folder / str(labels[row]) / f"{row}.png")
    return folder


def train(run: Path, data: Path, steps: int, *flags: str | Path) -> Path:
    common = [f"--output-dir={run}", f"--data={data}", f"--steps={steps}", "--eval-every=0", "--wandb=disabled"]
    subprocess.run([sys.executable, TRAIN, *common, *flags], check=True, stdout=subprocess.DEVNULL)
    return run


@torch.no_grad()
def main(folder: Path, /) -> None:
    data = load_images("fashion-mnist-sample", 32)
    assert data.labels is not None
    few = np.concatenate([np.flatnonzero(data.labels == label)[:100] for label in range(1, 10, 2)])
    held_out = np.setdiff1d(np.flatnonzero(data.labels % 2), few)[-SAMPLES:]
    small = write_folder(data, data.labels, few, folder / "small")
    other = write_folder(data, data.labels, np.flatnonzero(data.labels % 2 == 0), folder / "other")

    extractor = load_extractor("resnet18", None, torch.device("cpu"))

    def features(pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([extractor(chunk) for chunk in pixels.split(100)])

    distance = partial(feature_distance, second=features(torch.tensor(data.images[held_out])))
    z = torch.randn(SAMPLES, 100, generator=torch.Generator().manual_seed(0))
    print(f"the 500 training images themselves: {distance(features(torch.tensor(data.images[few]))):.1f}")
    recipes: list[tuple[str, list[str | Path], list[int]]] = [
        ("fresh", [], [100, 500, 2000]),
        ("fine-tuned", ["--init-from", train(folder / "pretrained", other, 1000)], [100, 500]),
        ("diffaugment", ["--augment", "color", "translation", "cutout"], [500, 2000]),
    ]
    for name, flags, stops in recipes:
        for steps in stops:  # each continues the one before
            generator = load_export(train(folder / name, small, steps, *flags) / "export")
            pixels = to_uint8(generator(z, torch.arange(SAMPLES) % 5))
            print(f"{name}, {steps} steps: {distance(features(pixels)):.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
