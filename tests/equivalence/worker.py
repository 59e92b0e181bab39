"""Runs every case in float64 under one launch, because starting processes takes longer than training.

Usage: accelerate launch -m equivalence.worker OUTPUT PICTURES ACCUMULATION...
"""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from equivalence import adaptation, autoencoder, cgan, cyclegan, dcgan, edited, own, pix2pix
from support import train

SCRIPTS = {
    module.__name__.removeprefix("equivalence."): module
    for module in (dcgan, cgan, adaptation, pix2pix, cyclegan, autoencoder, edited, own)
}
CASES = [f"{name}/{case}" for name, script in SCRIPTS.items() for case in script.CASES]


def script_and_flags(case, pictures):
    name, variant = case.split("/")
    script = SCRIPTS[name]
    return script, f"{script.FLAGS} {script.CASES[variant]} --wandb disabled".format(pictures=pictures)


def main(output, pictures, *accumulations):
    torch.set_default_dtype(torch.float64)
    Accelerator.end_training = lambda self: None  # keeps the process group for the next case
    gradients = []

    def record(optimizer, args, kwargs):
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        gradients.append(torch.cat([each.grad.flatten() for each in parameters]))

    register_optimizer_step_pre_hook(record)
    for accumulation in accumulations:
        for case in os.environ.get("ONLY_CASE", "").split() or CASES:
            script, flags = script_and_flags(case, pictures)
            run = Path(output) / accumulation / case
            train(script, f"{flags} --accumulation-steps {accumulation} --output-dir {run}")
            rank = os.environ.get("RANK", "0")
            save_file({str(index): each for index, each in enumerate(gradients)}, run / f"gradients-{rank}")
            gradients.clear()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
