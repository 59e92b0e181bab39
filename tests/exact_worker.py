"""Trains every case with --exact under one launch. Usage: exact_worker.py OUTPUT PICTURES"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator

from script_cases import BATCH, GAN, SCRIPTS, small_extractor, train_case

CASES = SCRIPTS | {
    "bf16": ("train_dcgan", f"{GAN} --width 3 --mixed-precision bf16 --r1-gamma 1 --augment color translation"),
    "own-dataset": ("equivalence.edited", "--batch-size 16 --norm-group 4"),
    "own-habits": ("equivalence.own", BATCH),
    "recipes": ("recipes_script", "--batch-size 20"),
}


def train_exactly(name, run, pictures, flags=""):
    flags = f"--steps 3 --log-every 1 --checkpoint-every 1 --exact {flags}"
    train_case(CASES[name], run, pictures, flags, extractor=small_extractor if name in SCRIPTS else None)


if __name__ == "__main__":
    output, pictures = sys.argv[1:]
    Accelerator.end_training = lambda self: None  # keeps the process group for the next case
    for number, name in enumerate(CASES):
        train_exactly(name, Path(output, "three", name), pictures, f"--accumulation-steps {1 + number % 2}")
    torch.distributed.destroy_process_group()
