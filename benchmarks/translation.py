"""What the adversary gives each translation script, by DINOv2's distance on held-out images, which none trains against.

    python benchmarks/translation.py FOLDER pix2pix --data PAIRS --input-column A --output-column B
    python benchmarks/translation.py FOLDER cyclegan --data-a SOURCE --class-a daisy --class-b sunflowers
    python benchmarks/translation.py FOLDER autoencoder --data SOURCE
    python benchmarks/translation.py FOLDER super-resolution TEST_FOLDER --data SOURCE    # by PSNR, beside bicubic

Flags after the script's name go to that script. FOLDER keeps the runs, which are not repeated.
"""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scores import DINO, SCRIPTS, last, train

from gan_common.evaluation import frechet_distance
from gan_common.run import load_export, parse_settings
from gan_common.trained import TrainedModel

SCORING = ["--fid-features=dinov2", "--eval-every=1000000", "--sample-every=500"]  # at the last step alone
WITHOUT_D = {"pix2pix": "--adversarial-weight=0", "autoencoder": "--d-start=1000000"}
SUPER_RESOLUTION = {
    "default": [],
    "without-d": ["--adversarial-weight=0"],
    "without-d-resized": ["--adversarial-weight=0", "--resolution=resized"],
    "unet-resized": ["--preset=photos", "--resolution=resized"],
}


def with_and_without_d(folder: Path, name: str, flags: list[str]) -> None:
    runs = {"with D": train(f"train_{name}", folder / name, *SCORING, *flags)}
    runs["without"] = train(f"train_{name}", folder / f"{name}-without", *SCORING, *flags, WITHOUT_D[name])
    for title, run in runs.items():
        print(
            f"{title}: distance {last(run, DINO):.0f}, L1 {last(run, 'eval/l1'):.3f}, PSNR {last(run, 'eval/psnr'):.1f}"
        )


@torch.no_grad()
def against_the_inputs(folder: Path, flags: list[str]) -> None:
    """Layout is the correlation between the edges of an input and of its output, and of another input's output."""
    run = train("train_cyclegan", folder / "cyclegan", *SCORING, *flags)
    script = runpy.run_path(str(SCRIPTS / "train_cyclegan.py"))
    settings = parse_settings(script["Settings"], script["PRESETS"], args=flags)
    a, b = (crops.held_out[0] for crops in script["load_both"](settings))
    print(f"from the inputs to the other kind: {frechet_distance(a, b, features='dinov2'):.0f}")
    for name, inputs, export in [("a_to_b", a, run / "export"), ("b_to_a", b, run / "export" / "b-to-a")]:
        before, after = edges(inputs.float()), edges(load_export(export)(inputs / 127.5 - 1))
        own, others = ((before * features).sum(1).mean() for features in (after, after.roll(1, 0)))
        distance = last(run, DINO.replace("/", f"/{name}/"))
        print(f"{name}: distance {distance:.0f}; edges correlate at {own:.2f}, and with another's at {others:.2f}")


def edges(images: torch.Tensor) -> torch.Tensor:
    """The strength of the gradient at each pixel, centred and of length 1."""
    strength = torch.hypot(*torch.gradient(images, dim=(2, 3))).mean(1).flatten(1)
    return torch.nn.functional.normalize(strength - strength.mean(1, keepdim=True))


def against_bicubic(folder: Path, test: Path, flags: list[str]) -> None:
    print("bicubic:", fidelity(test, lambda small: small.resize((4 * small.width, 4 * small.height))))
    for name, own in SUPER_RESOLUTION.items():
        run = train("train_pix2pix", folder / name, "--make-input=small", "--eval-every=0", *flags, *own)
        print(f"{name}:", fidelity(test, TrainedModel(run).translate))


def fidelity(test: Path, enlarge: Callable[[Image.Image], Image.Image]) -> str:
    """On whole pictures, in BT.601 brightness and without a border of 4 px, as is usual for super-resolution."""
    scores = []
    for file in sorted(test.iterdir()):
        picture = Image.open(file).convert("RGB")
        picture = picture.crop((0, 0, picture.width // 4 * 4, picture.height // 4 * 4))
        made = enlarge(picture.resize((picture.width // 4, picture.height // 4)))
        ours, true = (np.asarray(image)[4:-4, 4:-4] @ [0.2568, 0.5041, 0.0979] for image in (made, picture))
        psnr = 10 * np.log10(255**2 / np.square(ours - true).mean())
        scores.append((psnr, np.hypot(*np.gradient(ours)).mean() / np.hypot(*np.gradient(true)).mean()))
    return "PSNR {:.2f} dB, with {:.0%} of the original's mean gradient".format(*np.mean(scores, 0))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, "cyclegan", *flags]:
            against_the_inputs(Path(folder), flags)
        case [folder, "super-resolution", test, *flags]:
            against_bicubic(Path(folder), Path(test), flags)
        case [folder, name, *flags] if name in WITHOUT_D:
            with_and_without_d(Path(folder), name, flags)
        case _:
            sys.exit(__doc__)
