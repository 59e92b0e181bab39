"""Runs whose steps are replayed, to compare with runs whose steps are not: on a GPU, and with a stand-in on a CPU."""

import io
import itertools
from contextlib import redirect_stdout
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from gan_common.run import Run, RunSettings, accelerator_options
from gan_common.training import EMA, Player, normal
from script_cases import SCRIPTS, train_case
from support import assert_identical, last_checkpoint, reset_accelerate, training_rows

REPLAYED = "Steps are replayed as CUDA graphs."
# Rates that float32 holds exactly, since a graph gets them as tensors.
_RATES = "--g-lr 0.001953125 --d-lr 0.00390625"
_DCGAN, _CGAN = ((script, f"{flags} {_RATES}") for script, flags in (SCRIPTS["dcgan"], SCRIPTS["cgan"]))
RECIPES = {
    "own networks": (SCRIPTS["minimal"], "--lr 0.001953125"),
    "accumulation and a schedule": (_DCGAN, "--accumulation-steps 3 --lr-schedule linear --max-grad-norm 1"),
    "lazy penalty": (_DCGAN, "--r1-gamma 1 --r2-gamma 1 --penalty-every 3 --d-updates 2"),
    "wasserstein": (_DCGAN, "--loss wasserstein"),
    "conditional": (_CGAN, ""),
    "photos": (SCRIPTS["photos"], f"{_RATES} --g-muon-lr 0.001953125"),
    "stylegan2": (SCRIPTS["stylegan2"], f"{_RATES} --penalty-every 2 --path-length-every 2"),
}


def assert_replays_change_nothing(train, folder):
    """`train` takes a run folder and whether to use graphs. Returns what it printed with them."""
    with redirect_stdout(io.StringIO()) as printed:
        train(folder / "replayed", True)
    train(folder / "eager", False)
    assert_identical(last_checkpoint(folder / "replayed"), last_checkpoint(folder / "eager"))
    assert training_rows(folder / "replayed") == training_rows(folder / "eager")
    return printed.getvalue()


def train_recipe(name, pictures, run, cuda_graphs, more_flags=""):
    case, flags = RECIPES[name]
    flags += f" --steps 16 --log-every 1 --deterministic --{'' if cuda_graphs else 'no-'}cuda-graphs {more_flags}"
    train_case(case, run, pictures, flags)


class Weights:
    of_the_class = 1.0


of_the_module = 1.0


def _set_global(own, step):
    global of_the_module
    of_the_module = 3 if 12 <= step.number < 20 else 1


def _from_step_12(change):
    return lambda own, step: change(own) if step.number == 12 else None


def _count(own, step):
    own.calls += 1
    return 2.0 if own.calls > 12 else 1.0


def _nothing(own, step):
    return 1.0


def _case(factor=_nothing, between=_nothing, says=REPLAYED, **own):
    return SimpleNamespace(factor=factor, between=between, says=says, own=own)


# What people do in their own scripts: a factor on the loss, something between the steps, and what the run says.
EDITS = {
    "an attribute": _case(lambda own, step: own.weight, _from_step_12(lambda own: setattr(own, "weight", 3)), weight=1),
    "a list's item": _case(lambda own, step: own.all[-1], _from_step_12(lambda own: own.all.append(3)), all=[1]),
    "a global": _case(lambda own, step: of_the_module, _set_global),
    "a class's attribute": _case(
        lambda own, step: Weights.of_the_class,
        lambda own, step: setattr(Weights, "of_the_class", 3 if 12 <= step.number < 20 else 1),
    ),
    "a tensor that changes in place": _case(lambda own, step: own.tensor, lambda own, step: own.tensor.mul_(1.1)),
    "a logged value": _case(lambda own, step: own.player.logged("loss") + 1 if own.player.latest else 1),
    "freezing": _case(between=_from_step_12(lambda own: own.player.network[0].requires_grad_(False))),
    "a new rate": _case(between=_from_step_12(lambda own: own.player.optimizer.param_groups[0].update(lr=2**-4))),
    "new memory for a weight": _case(
        between=_from_step_12(lambda own: setattr(bias := own.player.network[0].bias, "data", bias.data.clamp(0, 0.1)))
    ),
    "every": _case(lambda own, step: 3 if step.every(3) else 1),
    "a ramp": _case(lambda own, step: step.number / 10, says="reads step.number"),
    "a counter": _case(_count, says="changes a Python value", calls=0),
    "an iterator": _case(lambda own, step: next(own.ticks), says="unseen (count)", ticks=partial(itertools.count, 1)),
    "an array": _case(
        lambda own, step: float(own.array[0]),
        lambda own, step: own.array.fill(step.number),
        says="unseen (ndarray)",
        array=partial(np.ones, 1),
    ),
    "the run": _case(lambda own, step: own.run.step_number, says="unseen (Run)", run=None),
    "an average": _case(lambda own, step: own.ema.update() or 1, says="unseen (EMA)", ema=None),
    "item": _case(lambda own, step: own.tensor.item(), lambda own, step: own.tensor.mul_(1.1), says="waits for the"),
    "a draw before the turn": _case(lambda own, step: np.random.rand(), says="draws from a global generator"),
    "a draw in the turn": _case(says="draws from a global generator", noise=torch.randn_like),
}  # fmt: skip


def train_edit(name, folder, cuda_graphs):
    edit = EDITS[name]
    reset_accelerate()
    options = {"steps": 31, "log_every": 1, "wandb": "disabled", "deterministic": True}
    settings = RunSettings(batch_size=8, norm_group=2, output_dir=str(folder), cuda_graphs=cuda_graphs, **options)
    accelerator = Accelerator(**accelerator_options(settings))
    run = Run(settings, accelerator)
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    player = Player(network, torch.optim.Adam(network.parameters(), 2**-6, fused=True), accelerator)
    ema, noise = EMA(player, 100), normal(3)
    run.track(G=player, ema=ema)
    own = SimpleNamespace(player=player, noise=torch.zeros_like, tensor=torch.ones((), device=accelerator.device))
    for key, value in edit.own.items():
        setattr(
            own, key, {"run": run, "ema": ema}.get(key) or (value() if isinstance(value, partial) else deepcopy(value))
        )
    factor = edit.factor

    @run.graphed
    def take_turn(step):
        weight = factor(own, step)
        for micro in player.turn(step.batch(z=noise)):
            player.backward(weight * (player(micro.z + own.noise(micro.z)) - 1).square().mean())

    for step in run.steps():
        take_turn(step)
        edit.between(own, step)
    run.finish(player)
