"""Plays the scripts on the simulated device, and writes what it saw as JSON. Usage: simulated_worker.py PICTURES"""

import json
import sys
import traceback
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import simulated_device as device

device.install()

from gan_common.evaluation.extractors import load_extractor  # noqa: E402
from gan_common.models.backbones import DinoFeatures  # noqa: E402
from gan_common.run.loop import Loop  # noqa: E402
from gan_common.trained import ScoreSettings, TrainedModel, score  # noqa: E402
from script_cases import SCRIPTS, small_extractor, train_case  # noqa: E402
from support import is_a_trial, reset_accelerate  # noqa: E402
from test_simulated_device import BUDGETS, DEFAULTS, LIKE_THE_CPU, VARIANTS  # noqa: E402
from toy import toy  # noqa: E402

PICTURES = sys.argv[1]
steps = {}  # what each step did, from the end of the one before


def after(loop, step, progress, usual=Loop._after):
    usual(loop, step, progress)
    steps[step.number] = {"operators": len(device.operators), "host_reads": list(device.host_reads)}
    device.operators.clear()
    device.host_reads.clear()


def ordinary_step(case, run):
    """Steps 1, 2 and 4 are checked, and the last is logged and saved."""
    train_case(case, run, PICTURES, "--steps 4")
    return steps[3]


def whole_life(name):
    """Past the horizon, no ramp moves far enough to be checked."""
    ordinary_step(SCRIPTS[name], name)
    train_case(
        SCRIPTS[name], name, PICTURES, "--steps 12", extractor=load_extractor if name == "cgan" else small_extractor
    )
    return steps[11]


def in_float64(name):
    torch.set_default_dtype(torch.float64)
    try:
        return ordinary_step(VARIANTS[name], name)
    finally:
        torch.set_default_dtype(torch.float32)


def after_training():
    reset_accelerate()
    on_device, on_cpu = (np.stack(TrainedModel("cgan", each).sample(5)).astype(int) for each in (device.NAME, "cpu"))
    scores = score("cgan", ScoreSettings(output_dir=Path("scores")))
    return {"pixel_gap": int(np.abs(on_device - on_cpu).max()), "distance": scores["fd_resnet18"]}


def planted(mistake):
    reset_accelerate()
    t = toy(output_dir=mistake, steps=4)
    factors = {"mixing": lambda micro: torch.ones(8, 1), "reading": lambda micro: 1 + 0 * micro.z.sum().item()}
    for batch in t.batches():
        t.play(t.D, batch, lambda micro: (t.D(micro.real) * factors[mistake](micro)).mean())
    return steps[3]


def masks(accumulation, width):
    reset_accelerate()
    dropout, drawn = torch.nn.Dropout(0.25), []
    t = toy(torch.nn.Sequential(torch.nn.Linear(3, 4), dropout), accumulation_steps=accumulation, output_dir=None)

    def loss(micro):
        drawn.append(dropout(micro.z.new_ones(len(micro.z), width)).cpu())
        return t.G(micro.z).mean()

    t.play(t.G, next(t.batches()), loss)
    return torch.cat(drawn[:accumulation])


def dropout(width):
    whole, parts = masks(1, width), masks(4, width)
    return {"equal": torch.equal(whole, parts), "distinct": len(whole.unique(dim=0)), "mean": whole.mean().item()}


def deterministic_backward(layer, size=5):
    images = torch.ones(2, 3, size, size, device=device.NAME).contiguous(memory_format=torch.channels_last)
    torch.use_deterministic_algorithms(True)
    layer.to(device.NAME)(images.requires_grad_()).sum().backward()
    torch.use_deterministic_algorithms(False)
    return {}


def exact_step(name):
    train_case(SCRIPTS[name], f"exact-{name}", PICTURES, "--exact --steps 1")
    return {}


def autocast():
    x = torch.ones(2, 2, device=device.NAME)
    with torch.autocast(device.NAME, torch.bfloat16):
        low = torch.nn.functional.linear(x, x)
        outputs = {"linear": low, "group_norm": torch.nn.functional.group_norm(low, 1), "relu": low.relu()}
    return {name: str(each.dtype) for name, each in outputs.items()}


class Saved:
    def __init__(self, tensor):
        self.tensor, self.storage = tensor.detach(), tensor.untyped_storage()


def most_bytes_saved(case, flags):
    held, most = weakref.WeakSet(), 0

    def pack(tensor):
        nonlocal most
        saved = Saved(tensor)
        if not is_a_trial():  # which is in float32
            held.add(saved)
        most = max(most, sum({each.storage.data_ptr(): each.storage.nbytes() for each in held}.values()))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor), TemporaryDirectory() as run:
        train_case(case, run, PICTURES, f"--steps 1 --image-size 32 --norm-group 2 --checkpoint-every 0 {flags}")
    return most


def bytes_for_two_samples(case):
    """The difference between two batch sizes leaves the weights out."""
    sizes = {}
    for precision in ("no", "bf16"):
        small, large = (most_bytes_saved(case, f"--batch-size {size} --mixed-precision {precision}") for size in (4, 6))
        sizes[precision] = large - small
    return sizes


def attempt(scene, *arguments):
    device.faults.clear()
    try:
        result = scene(*arguments)
        assert not device.faults, device.faults
        return result
    except Exception:
        return {"error": traceback.format_exc()}


Loop._after = after
seen = {name: attempt(whole_life, name) for name in SCRIPTS}
seen |= {name: attempt(in_float64, name) for name in LIKE_THE_CPU}
seen |= {name: attempt(ordinary_step, case, name) for name, case in VARIANTS.items() if name not in seen}
seen |= {name: attempt(ordinary_step, case, name) for name, (case, _) in BUDGETS.items()}
seen |= {name: attempt(planted, name) for name in ("mixing", "reading")}
seen |= {f"dropout of {width}": attempt(dropout, width) for width in (500, 80_000, 300_000)}
seen |= {f"bytes of {name}": attempt(bytes_for_two_samples, case) for name, case in DEFAULTS.items()}
seen["pooling"] = attempt(deterministic_backward, torch.nn.AdaptiveAvgPool2d(2))
seen["padding"] = attempt(deterministic_backward, torch.nn.AvgPool2d(2, 1, padding=1))
seen["dinov2"] = attempt(deterministic_backward, DinoFeatures(), 14)
seen |= {f"exact {name}": attempt(exact_step, name) for name in SCRIPTS}
seen["autocast"] = attempt(autocast)
seen["after training"] = attempt(after_training)
Path("seen.json").write_text(json.dumps(seen))
