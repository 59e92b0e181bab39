"""A tiny run of each training script, for the tests that every script must pass. Add a new script's here."""

import importlib

from support import ROOT, train

# Seven groups, which no layout deals evenly, and odd sizes, so that micro-batches start at unaligned addresses.
BATCH = "--batch-size 14 --norm-group 2"
GAN = f"{BATCH} --data {{pictures}} --latent-dim 5 --eval-samples 70"
_DOMAINS = "--source {pictures} {pictures} --target {pictures}/c --source-batch-sizes 7 21"
SCRIPTS = {
    "minimal": ("train_minimal", GAN),
    "dcgan": ("train_dcgan", f"{GAN} --width 3"),
    "cgan": ("train_cgan", f"{GAN} --width 3 --d-spectral-norm --feature-matching-weight 1 --mismatch-weight 0.5"),
    "photos": ("train_dcgan", f"--preset photos {GAN} --batch-size 6 --image-size 32 --width 2 --augment-target 0.001"),
    "adaptation": ("train_domain_adaptation", f"{BATCH} {_DOMAINS} --width 2 --image-size 12 --lr 0.2 --method cdan"),
}


def scripts_without_a_case():
    return {each.stem for each in ROOT.glob("scripts/train_*.py")} - {script for script, _ in SCRIPTS.values()}


def train_case(case, run, pictures, flags="", *, is_scored=False):
    script, own = importlib.import_module(case[0]), case[1].format(pictures=pictures)
    intervals = [name for name in ("eval_every", "sample_every") if hasattr(script.Settings, name)]
    scoring = " ".join(f"--{name}={100 * is_scored}" for name in intervals)  # the last step is always due
    train(script, f"{own} {scoring} --wandb disabled --output-dir {run} {flags}")
