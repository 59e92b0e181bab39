"""Scenes that need two real ranks, played under one launch. Each rank writes what it saw as JSON."""

import json
import os
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

import train_cgan
import train_dcgan
import train_domain_adaptation
import train_pix2pix
from gan_common import UserError
from gan_common._internal.processes import from_all, wait_patiently
from gan_common.evaluation import EvalSettings, FrechetScore, validate
from gan_common.models import DCGANGenerator
from gan_common.training import positions
from support import TINY, reset_accelerate, train, write_images
from test_global_gradients import networks, play_with_gradients
from toy import toy

RANK = int(os.environ["RANK"])


def overflow_on_one_rank():
    t, history = toy(mixed_precision="fp16", accumulation_steps=2, output_dir="overflow", log_every=1), []
    for step, batch in enumerate(t.batches(), 1):
        blow_up = 1e6 if (step, RANK) == (2, 1) else 1
        t.play(t.D, batch, lambda micro, blow_up=blow_up: blow_up * 0.01 * t.D(micro.real).mean())
        t.play(t.G, batch, lambda micro: 0.01 * t.D(t.G(micro.z)).mean())
        history.append(
            {
                name: [player.network.weight.tolist(), player.state_dict()["loss_scale"]["scale"]]
                for name, player in (("G", t.G), ("D", t.D))
            }
        )
    return history


def reductions_per_turn():
    t, sizes, usual = toy(accumulation_steps=2, output_dir="reductions"), [], torch.distributed.all_reduce

    def counted(tensor, *args):
        sizes.extend([len(tensor)] * tensor.is_floating_point())
        usual(tensor, *args)

    for batch in t.batches():
        for player in (t.D, t.G):
            with patch.object(torch.distributed, "all_reduce", counted):
                t.play(player, batch, lambda micro: t.D(t.G.shared(micro.z)).mean())
    return sizes


def joining_on_one_rank():
    """The second process alone meets a reason to go by groups, and logs a value that the first lacks."""
    t = toy(output_dir="one rank")
    for batch in t.batches():
        with t.D.turn(batch) as micro_batches:
            for micro in micro_batches:
                with t.accelerator.accumulate(t.D.model):
                    logged = {"rows": torch.tensor(len(micro.real))} if RANK else {}
                    t.D.backward(t.D(micro.real).mean(), **logged)
    return [t.D.logged("rows").item(), from_all(bool(t.D.state_dict()["one_group_at_a_time"]))]


def error_of(scene):
    try:
        scene()
    except UserError as error:
        return str(error)


def unused_parameter():
    """One rank uses `rare` in step 1, and none uses it later or ever uses `spare`."""
    discriminator = nn.Linear(4, 1)
    discriminator.spare, discriminator.rare = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    t, history = toy(discriminator=discriminator, output_dir="unused"), []
    for step, batch in enumerate(t.batches(), 1):
        factor = discriminator.rare if (step, RANK) == (1, 1) else 1
        t.play(t.D, batch, lambda micro, factor=factor: (factor * t.D(micro.real)).mean())
        history.append([discriminator.spare.item(), round(abs(discriminator.rare.item() - 1), 5)])
    return history


def different_initial_weights():
    torch.manual_seed(RANK)
    t = toy(generator=nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), output_dir="initial")
    return {name: tensor.tolist() for name, tensor in t.G.network.state_dict().items()}


def drifting_apart():
    t = toy(output_dir="drift", checkpoint_every=1)

    def scene():
        for step, _ in enumerate(t.batches(), 1):
            t.G.network.bias.data += 1e-6 * RANK * (step == 2)

    return error_of(scene)


def infinite_loss_on_one_rank():
    t = toy(output_dir="infinite", steps=1)
    for batch in t.batches():
        t.play(t.D, batch, lambda micro: t.D(micro.real).mean() + (torch.inf if RANK else 0))  # its gradient is finite
    return int(t.D.state_dict()["skipped"])


class Counter:
    """Each process counts in its own way."""

    def __init__(self):
        self.count = torch.zeros(1)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def state_that_differs():
    for steps in (2, 3):
        reset_accelerate()
        t, counter = toy(output_dir="differs", steps=steps), Counter()
        t.run.track(counter=counter)
        for _ in t.batches():
            counter.count += 1 + 10 * RANK
        t.run.finish(t.G)
    return from_all(counter.count.item())


def a_global_mean_inside_an_uneven_loop():
    t = toy(output_dir="uneven", batch_size=6, accumulation_steps=2, discriminator=nn.BatchNorm1d(4))
    batch = next(t.batches())
    return error_of(lambda: t.play(t.D, batch, lambda micro: batch.mean(lambda each: each.z)))


def masks_and_counts():
    batch = next(toy(output_dir="masks", batch_size=5, norm_group=1).run.steps()).batch(place=positions())
    is_odd = lambda micro: micro.place % 2 == 1  # noqa: E731
    return [batch.gather(is_odd).tolist(), batch.sum(is_odd).item(), round(batch.mean(is_odd).item(), 6)]


def global_gradients():
    """Over uneven shares, with a turn after them. `seen` compares the ranks."""
    seen = []
    for exact in (False, True):
        reset_accelerate()
        t = toy(*networks(), output_dir=f"gradients-{exact}", batch_size=10, accumulation_steps=2, exact=exact)
        for batch in t.batches():
            gradients, expected = (torch.stack(each).tolist() for each in play_with_gradients(t, batch))
        seen.append([gradients, expected, t.G.network[2].weight.tolist()])
    return seen


def validating_on_the_host():
    """As under NCCL, no collective takes a tensor of the CPU."""
    t = toy(output_dir="validating")

    def measure(chunk):
        return {"small": chunk.to(torch.int16), "view": chunk.expand(2, -1).T, "odd": chunk % 2 == 1}

    with patch.object(t.accelerator, "gather", side_effect=RuntimeError("No backend for the CPU")):
        results = validate(t.run, torch.arange(7), measure, chunk_size=3)
    return {key: [str(each.dtype), each.tolist()] for key, each in results.items()}


def given_different_things():
    """Each launch is a real script's. The second process gets some more flags."""
    colour = np.random.default_rng(0).integers(0, 256, (13, 32, 32, 3), np.uint8)
    own = Path(f"machine-{RANK}")
    write_images(own / "same", {f"{'ab'[n % 2]}/{n}.png": colour[n] for n in range(12)})
    write_images(own / "edited", {f"{'ab'[n % 2]}/{n}.png": colour[n or 12 * RANK] for n in range(12)})
    write_images(own / "classes", {f"{'abc'[n % (2 + RANK)]}/{n}.png": colour[n] for n in range(12)})
    write_images(own / "renamed", {f"{'abc'[n % 2 + RANK]}/{n}.png": colour[n] for n in range(12)})
    torch.manual_seed(RANK)
    torch.save(DCGANGenerator(32, 3, 4, 8).state_dict(), own / "G.pt")
    gan, common = f"{TINY} --sample-every 0 --data {own}", "--eval-every 0 --wandb disabled --steps 1"
    adaptation = f"--width 2 --image-size 12 --batch-size 4 --norm-group 2 --backbone small --source {own}/same"
    pairs = f"--batch-size 2 --image-size 32 --width 2 --make-input grey --sample-every 0 --data {own}"
    launches = {
        "only the path": (train_dcgan, f"{gan}/same", ""),
        "one image": (train_dcgan, f"{gan}/edited", ""),
        "number of classes": (train_cgan, f"{gan}/classes", ""),
        "names of classes": (train_cgan, f"{gan}/renamed", ""),
        "a number": (train_dcgan, f"{gan}/same", "--g-lr 0.5"),
        "a word": (train_dcgan, f"{gan}/same", "--loss hinge"),
        "an interval": (train_dcgan, f"{gan}/same", "--checkpoint-every 7"),
        "first weights": (train_dcgan, f"{gan}/same --init-from {own}/G.pt", ""),
        "target": (train_domain_adaptation, f"{adaptation} --target {own}/edited", ""),
        "pairs": (train_pix2pix, f"{pairs}/edited", ""),
    }
    errors = {}
    for number, (name, (script, flags, of_the_second)) in enumerate(launches.items()):
        flags += f" {common} --output-dir given-{number} {of_the_second if RANK else ''}"
        with patch.object(Accelerator, "end_training"):  # later scenes need the process group
            errors[name] = error_of(partial(train, script, flags))
    reset_accelerate()
    t = toy(output_dir="given-pin")
    t.run.pin("my dataset", {"version": RANK})
    errors["a pin"] = error_of(lambda: next(t.batches()))
    real = torch.full((4, 3, 8, 8), RANK, dtype=torch.uint8)
    errors["held out"] = error_of(lambda: FrechetScore(EvalSettings(), t.run, real))
    return errors


def slower_than_the_timeout():
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    time.sleep(4 * RANK)
    wait_patiently()
    total = torch.ones(())
    torch.distributed.all_reduce(total)
    return total.item()


def out_of_time_on_one_rank():
    t = toy(steps=100, max_minutes=1e-9 if RANK else 1000, output_dir="out of time")
    for batch in t.batches():
        t.play(t.D, batch, lambda micro: t.D(micro.real).mean())
    t.run.finish(t.D)
    return t.run.step_number


SCENES = [
    out_of_time_on_one_rank,
    overflow_on_one_rank,
    reductions_per_turn,
    unused_parameter,
    joining_on_one_rank,
    different_initial_weights,
    drifting_apart,
    infinite_loss_on_one_rank,
    state_that_differs,
    a_global_mean_inside_an_uneven_loop,
    masks_and_counts,
    global_gradients,
    validating_on_the_host,
    given_different_things,
    slower_than_the_timeout,
]

if __name__ == "__main__":
    seen = {}
    for scene in SCENES:
        reset_accelerate()
        seen[scene.__name__] = scene()
    Path(f"seen-{RANK}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
