"""Fine-tuning a small StyleGAN2 on 100 images, against training it from nothing for as long.

    python benchmarks/stylegan2_fine_tuning.py FOLDER LARGE_SOURCE SMALL_SOURCE...

It pretrains on the first source, and takes 100 images of each other one. Distances are to the rest of that source, so
copying the training images earns nothing. FOLDER keeps the runs and a grid of their samples. Start with a new one.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scores import train

from gan_common.data import load_images
from gan_common.evaluation import feature_distance, picture_grid
from gan_common.evaluation.extractors import load_extractor
from gan_common.trained import TrainedModel

SIDE, FEW, SAMPLES, SHOWN = 32, 100, 300, 12
PRETRAINING_STEPS, STOPS = 3000, (200, 600)
FROM_NOTHING = f"--preset stylegan2 --image-size {SIDE} --width 16 --max-width 64 --latent-dim 64 --mapping-layers 2"
FROZEN = "--freeze D.from_image D.blocks.32 D.blocks.16"


def minutes_to_train(run: Path, data: str | Path, steps: int, flags: list[str]) -> float:
    """Of processor time, which hardly depends on what else the machine is doing."""
    before = os.times()
    train("train_dcgan", run, f"--data={data}", f"--steps={steps}", "--eval-every=0", "--sample-every=0", *flags)
    after = os.times()
    return (after.children_user + after.children_system - before.children_user - before.children_system) / 60


def compare(folder: Path, source: str, pretrained: Path) -> None:
    resnet = load_extractor("resnet18", None, torch.device("cpu"))

    def features(pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([resnet(chunk) for chunk in pixels.split(50)])

    images = torch.tensor(np.random.default_rng(0).permutation(load_images(source, SIDE).images[:]))
    few, others, data = images[:FEW], features(images[FEW:][:1000]), folder / "images"
    data.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(few):
        Image.fromarray(image.permute(1, 2, 0).squeeze().numpy()).save(data / f"{number}.png")
    print(f"{source}: the {FEW} training images score {feature_distance(features(few), others):.1f}")

    rows = [few[:SHOWN]]
    recipes = {"from-nothing": FROM_NOTHING.split(), "fine-tuned": [f"--init-from={pretrained}", *FROZEN.split()]}
    for name, flags in recipes.items():
        minutes = 0.0
        for steps in STOPS:  # each continues the one before
            minutes += minutes_to_train(folder / name, data, steps, flags)
            pictures = [np.atleast_3d(np.asarray(picture)) for picture in TrainedModel(folder / name).sample(SAMPLES)]
            generated = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2)
            distance = feature_distance(features(generated), others)
            print(f"{name}, {steps} steps, {minutes:.1f} minutes: {distance:.1f}", flush=True)
            rows.append(generated[:SHOWN])
    picture_grid(torch.cat(rows), SHOWN, enlarge=True).save(folder / "samples.png")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, large, *small] if small:
            minutes_to_train(Path(folder, "pretrained"), large, PRETRAINING_STEPS, FROM_NOTHING.split())
            for source in small:
                compare(Path(folder, Path(source).stem), source, Path(folder, "pretrained"))
        case _:
            sys.exit(__doc__)
