"""Ways to run the scripts, in this process or in real ones, and to read what they wrote."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
from accelerate.state import AcceleratorState, GradientState
from PIL import Image
from safetensors.torch import load_file

from gan_common.run import parse_settings
from gan_common.training.context import current_context

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
DCGAN = ROOT / "scripts" / "train_dcgan.py"
COPY = ROOT / "tests" / "copied_dcgan.py"  # a user's copy of the released script, for the tests that edit one

TINY = "--architecture dcgan --width 4 --latent-dim 8 --batch-size 16 --norm-group 2 --steps 4 --log-every 1"
QUIET = "--eval-every 0 --sample-every 0 --wandb disabled"


def is_a_trial():
    """Whether the current pass is one that a check adds, in full precision."""
    return (context := current_context()) is not None and context.is_trial


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())  # that holds the device
    GradientState._reset_state()


def train(script, flags):
    """Run a script's `main` in this process."""
    reset_accelerate()
    script.main(parse_settings(script.Settings, getattr(script, "PRESETS", None), flags.split()))


def launch_command(script, flags="", processes=1, launcher=""):
    config = ROOT / "accelerate_configs" / ("cpu.yaml" if processes == 1 else "cpu_2_processes.yaml")
    count = ["--num_processes", processes] if processes > 2 else []
    command = [BIN / "accelerate", "launch", "--config_file", config, *count, *launcher.split(), script, *flags.split()]
    return [str(part) for part in command]


@contextmanager
def started(command, **environment):
    """A running command with its output in one pipe. Nothing that it starts outlives the block."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "tests", "scripts"))
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "PYTHONPATH": paths, **environment},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )
    try:
        yield process
    finally:
        kill_tree(process)
        process.stdout.close()


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGKILL)
    process.wait()


def complete(command, *, succeeds=True, **environment):
    with started(command, **environment) as process:
        output, _ = process.communicate(timeout=600)
    assert (process.returncode == 0) == succeeds, output
    return output


def launch(script, flags="", processes=1, *, launcher="", succeeds=True, **environment):
    return complete(launch_command(script, flags, processes, launcher), succeeds=succeeds, **environment)


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def exported(run):
    return load_file(Path(run) / "export" / "model.safetensors")


def last_checkpoint(run):
    return load_file(max((Path(run) / "checkpoints").glob("step-*")))


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def difference(actual, expected):
    """The largest difference between two dicts of tensors, relative to the largest expected value."""
    assert actual.keys() == expected.keys()
    largest = max(tensor.double().abs().max() for tensor in expected.values())
    return float(
        torch.stack([(actual[name].double() - expected[name].double()).abs().max() for name in expected]).max()
        / largest
    )


def write_images(folder, images):
    """`images` maps relative paths to arrays, Pillow images, or one number for a flat grey image."""
    for name, image in images.items():
        path = Path(folder) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image = np.full((8, 8), image, np.uint8) if isinstance(image, int) else image
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)
    return Path(folder)


def write_random_inception(path):
    """Seeded random weights, scaled so that the features neither die out nor explode."""
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3 as Inception

    with patch.object(torch, "load", return_value={}), patch.object(Inception, "load_state_dict"):
        network = Inception("inception-v3-compat", ["2048"], "unused")
    generator = torch.Generator().manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight, generator=generator)
    network.fc.weight.data *= 10  # so that the images' classes differ
    torch.save(network.state_dict(), path)
    return path


def training_rows(run):
    return [{key: value for key, value in row.items() if not key.startswith("perf/")} for row in metrics(run)]


class Pixels(torch.utils.data.Dataset):
    def __init__(self, pixels):
        self.pixels = pixels.expand(-1, 3, -1, -1)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index]
