"""Trains every case with --exact under one launch. Usage: exact_worker.py OUTPUT PICTURES ACCUMULATION..."""

import importlib
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

from support import train

# Seven groups, which no layout deals evenly, and odd sizes, so that micro-batches start at unaligned addresses.
_BATCH = "--batch-size 14 --norm-group 2 --steps 3"
_GAN = f"{_BATCH} --data {{pictures}} --latent-dim 5 --eval-every 0 --sample-every 0"
_ADAPTATION = "--width 2 --image-size 12 --source {pictures} {pictures} --target {pictures}/c --lr 0.2 --steps 3"
CASES = {
    "minimal": ("train_minimal", _GAN),
    "dcgan": ("train_dcgan", f"{_GAN} --width 3 --eval-every 3 --eval-samples 70 --sample-every 3"),
    "bf16": ("train_dcgan", f"{_GAN} --width 3 --mixed-precision bf16 --r1-gamma 1 --augment color translation"),
    "fp16": ("train_dcgan", f"{_GAN} --width 3 --mixed-precision fp16 --max-grad-norm 0.1"),
    "cgan": ("train_cgan", f"{_GAN} --width 3 --d-spectral-norm --feature-matching-weight 1 --mismatch-weight 0.5"),
    "adaptation": ("train_domain_adaptation", f"{_ADAPTATION} --batch-size 14 --source-batch-sizes 7 21 --method cdan"),
    "own dataset": ("equivalence.edited", "--batch-size 16 --norm-group 4 --steps 3"),
    "own habits": ("equivalence.own", _BATCH),
    "recipes": ("recipes_script", "--batch-size 20 --steps 3"),
}


def train_case(case, run, pictures, flags=""):
    script, own = CASES[case]
    flags = f"{own.format(pictures=pictures)} --log-every 1 --checkpoint-every 1 --wandb disabled {flags}"
    train(importlib.import_module(script), f"{flags} --output-dir {run}")


def folder(output, case, layout):
    return Path(output, layout, case.replace(" ", "-"))


if __name__ == "__main__":
    output, pictures, *accumulations = sys.argv[1:]
    Accelerator.end_training = lambda self: None  # keeps the process group for the next case
    for accumulation in accumulations:
        for case in CASES:
            run = folder(output, case, f"3x{accumulation}")
            train_case(case, run, pictures, f"--exact --accumulation-steps {accumulation}")
    torch.distributed.destroy_process_group()
