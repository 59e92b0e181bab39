"""A tiny run of each training script, for the tests that every script must pass. Add a new script's here."""

import importlib
from unittest.mock import patch

import torch

from gan_common.evaluation import extractors, generation
from gan_common.evaluation.extractors import Extractor
from support import ROOT, train

# Seven groups, which no layout deals evenly, and odd sizes, so that micro-batches start at unaligned addresses.
BATCH = "--batch-size 14 --norm-group 2"
_ANY_GAN = f"{BATCH} --data {{pictures}} --latent-dim 5 --eval-samples 70"
GAN = f"{_ANY_GAN} --architecture dcgan"
_PHOTOS = f"{_ANY_GAN} --preset photos --batch-size 6 --image-size 32 --width 2 --augment-target 0.001"
_STYLEGAN2 = f"{_ANY_GAN} --preset stylegan2 --batch-size 6 --image-size 8 --width 3 --mapping-layers 2"
_DOMAINS = "--backbone small --source {pictures} {pictures} --target {pictures}/c --source-batch-sizes 7 21"
_CROPS = "--batch-size 5 --image-size 16 --width 2 --eval-samples 70"
_TRANSLATION = f"{_CROPS} --preset paper"
_TWO_CLASSES = "--data-a {pictures}/b --data-b {pictures}/c"
_SCENES = "--batch-size 3 --source-batch-size 6 --norm-group 1 --width 4 --image-size 17"  # on the bundled ones
SCRIPTS = {
    "minimal": ("train_minimal", _ANY_GAN),
    "dcgan": ("train_dcgan", f"{GAN} --width 3"),
    "cgan": ("train_cgan", f"{GAN} --width 3 --d-spectral-norm --feature-matching-weight 1 --mismatch-weight 0.5"),
    "photos": ("train_dcgan", _PHOTOS),
    "stylegan2": ("train_cgan", f"{_STYLEGAN2} --penalty-every 1 --path-length-every 1"),
    "pix2pix": ("train_pix2pix", f"{_TRANSLATION} --data {{pictures}} --make-input grey"),
    "cyclegan": ("train_cyclegan", f"{_TRANSLATION} {_TWO_CLASSES} --blocks 1 --pool-size 7"),
    "autoencoder": ("train_autoencoder", f"{_CROPS} --data {{pictures}} --codes 9 --d-start 0 --resolution stored"),
    "adaptation": ("train_domain_adaptation", f"{BATCH} {_DOMAINS} --width 2 --image-size 12 --lr 0.2 --method cdan"),
    "segmentation": ("train_segmentation_adaptation", f"{_SCENES} --adversarial-weight 1"),
}


def scripts_without_a_case():
    return {each.stem for each in ROOT.glob("scripts/train_*.py")} - {script for script, _ in SCRIPTS.values()}


def small_extractor(name, file, device):
    weight = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(device)

    def features(pixels):
        return torch.conv2d(pixels.float(), weight, stride=4).relu().mean((2, 3))

    return Extractor(name, "eval/fid" if name == "inception" else "eval/fd_resnet18", "none", "small", features, None)


def train_case(case, run, pictures, flags="", *, extractor=None):
    """It is scored only if there is a function that loads an `extractor`."""
    script, own = importlib.import_module(case[0]), case[1].format(pictures=pictures)
    intervals = [name for name in ("eval_every", "sample_every") if hasattr(script.Settings, name)]
    scoring = " ".join(f"--{name}={100 if extractor else 0}" for name in intervals)  # the last step is always due
    with patch.object(extractors, "load_extractor", extractor), patch.object(generation, "_FOR_BATCH_NORM", 70):
        train(script, f"{own} {scoring} --wandb disabled --output-dir {run} {flags}")
