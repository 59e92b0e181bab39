"""Small networks and losses with the habits of other people's code, one each, and a loop that trains any of them.

Under a launcher it trains every case. Usage: habits.py OUTPUT
"""

import random
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gan_common.evaluation import validate
from gan_common.training import EMA, KeyedNoise, normal
from support import reset_accelerate
from toy import toy

now = SimpleNamespace(step=0)


class Layer(nn.Module):
    """`function(layer, x)` is its forward pass."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0
        self.extra, self.gate = nn.Linear(4, 4), nn.Parameter(torch.zeros(()))
        self.u = nn.Parameter(torch.randn(4), requires_grad=False)
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("unsaved", torch.zeros(4), persistent=False)
        if function is running_maximum:
            self.register_buffer("highest", torch.tensor(-torch.inf))
        self.alpha = 0.0  # the loop fades it in

    def forward(self, x):
        return self.function(self, x)


def running_mean(layer, x):
    if layer.training:
        layer.average.lerp_(x.detach().mean(0), 0.3)
    return x - layer.average


def power_iteration(layer, x):
    weight = layer.extra.weight
    layer.u.data = F.normalize(weight.data @ (weight.data.T @ layer.u), dim=0)
    return x @ weight / (layer.u @ weight).norm()


def late_state_through_data(layer, x):
    if now.step >= 2 and layer.training:
        layer.unsaved.data.add_(x.data.square().mean(0))
    return x - layer.unsaved * layer.training


def counter(layer, x):
    layer.calls += layer.training
    return x * (1 + layer.calls * layer.training / 10)


def running_maximum(layer, x):
    if layer.training:
        layer.highest.copy_(torch.maximum(layer.highest, x.detach().abs().max()))
    return x / layer.highest.clone()


def forked_noise(layer, x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.randn_like(x)


def first_sight(layer, x):
    if not layer.training:
        return x
    layer.level = x.detach().std() if not hasattr(layer, "level") else (layer.level + x.detach().std()) / 2
    return x / layer.level


def normalised_weights(layer, x):
    layer.extra.weight.data.div_(layer.extra.weight.data.norm(dim=1, keepdim=True))
    return layer.extra(x)


def strided_deviation(layer, x):
    """Behind a gate that starts shut."""
    groups = x.view(min(4, len(x)), -1, 4)
    return x + layer.gate * (groups.var(0, correction=0) + 1e-8).sqrt().repeat(len(groups), 1)


def rare_rows(layer, x):
    """Only some micro-batches use `extra`."""
    is_rare = x[:, :1] > 1
    return torch.where(is_rare, layer.extra(x), x) if is_rare.any() else x


class Branch(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if not self.training or random.random() < 0.3 else x


def plain_loss(t, micro):
    return F.softplus(-t.D(micro.real)).mean() + F.softplus(t.D(t.G.shared(micro.z))).mean()


def joined_loss(t, micro):
    real, fake = t.D(torch.cat([micro.real, t.G(micro.z)])).chunk(2)
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def checkpointed_loss(t, micro, reentrant=False):
    inputs = micro.real.clone().requires_grad_(), t.G(micro.z).requires_grad_()
    real, fake = (checkpoint(t.D, each, use_reentrant=reentrant) for each in inputs)
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def case(layer=nn.Identity, loss=plain_loss, *, reason=None, **others):
    make = layer if isinstance(layer, type) else lambda: Layer(layer)
    return SimpleNamespace(**{"layer": make, "loss": loss, "reason": reason, "real": normal(4), "flags": {}} | others)


def of_modules(make, *args, **kwargs):
    return SimpleNamespace(**vars(case(nn.Identity, *args, **kwargs)) | {"layer": make})


def with_a_frozen_network(t, micro):
    t.frozen = getattr(t, "frozen", None) or nn.BatchNorm1d(4, affine=False)
    return plain_loss(t, micro) + t.D(t.frozen(micro.real)).square().mean()


def with_an_edited_batch(t, micro):
    micro.real.mul_(1.5)
    micro.z = 2 * micro.z
    return joined_loss(t, micro)


def with_rows_that_are_too_long(t, micro):
    return plain_loss(t, micro) + t.D.network[1]((micro.real[:, 0] > 0).long()).square().mean()


class Table(nn.Embedding):
    def __init__(self):
        super().__init__(2, 4, max_norm=1.0)

    def forward(self, x):
        return x if x.is_floating_point() else super().forward(x)


# With a reason, a process says it and goes one group at a time. Without, it joins its groups.
UNSHARED, MIXES = "groups can't share", "mixes the samples"
CASES = {
    "torch-noise": case(lambda layer, x: x + torch.randn_like(x)),
    "python-branch": case(lambda layer, x: layer.extra(x) if random.random() < 0.3 else x, reason=UNSHARED),
    "numpy-noise": case(lambda layer, x: x * np.random.rand(), reason=UNSHARED),
    "one-draw-for-all": case(lambda layer, x: x * torch.rand(1), reason=UNSHARED),
    "late-draw": case(lambda layer, x: x + torch.randn_like(x) if now.step == 3 else x),
    "late-mixing": case(lambda layer, x: x - x.mean(0) if now.step == 3 else x, reason=MIXES),
    "draw-in-loss": case(loss=lambda t, micro: plain_loss(t, micro) + t.D(torch.randn_like(micro.real)).mean()),
    "late-draw-in-g-turn": case(late_g_noise=True),
    "draw-in-stream": case(real=lambda draw: torch.rand_like(normal(4)(draw))),
    "running-mean": case(running_mean, reason=MIXES),
    "running-maximum": case(running_maximum, reason=MIXES),
    "forked-noise": case(forked_noise, reason=MIXES),
    "faded-in": case(lambda layer, x: x + layer.alpha * x.std(0).mean(), reason=MIXES),
    "softmax-over-samples": of_modules(lambda: nn.Softmax(0), reason=MIXES),
    "power-iteration": case(power_iteration),
    "late-state": case(late_state_through_data, reason=MIXES),
    "counter": case(counter),
    "new-attribute": case(first_sight, reason=MIXES),
    "normalised-weights": case(normalised_weights),
    "minibatch-deviation": case(strided_deviation, reason=MIXES),
    "batch-norm-subclass": of_modules(lambda: type("Own", (nn.BatchNorm1d,), {})(4)),
    "skipped-batch-norm": of_modules(lambda: Branch(nn.Linear(4, 4), nn.BatchNorm1d(4)), reason=UNSHARED),
    "dropout-on-a-cat": of_modules(lambda: nn.Dropout(0.3), joined_loss, reason=MIXES),
    "checkpointed-dropout": of_modules(lambda: nn.Dropout(0.3), checkpointed_loss, reason=UNSHARED),
    "reentrant": case(
        lambda layer, x: x + KeyedNoise()(x), partial(checkpointed_loss, reentrant=True), reason=UNSHARED
    ),
    "frozen-network": case(loss=with_a_frozen_network),
    "edited-batch": case(loss=with_an_edited_batch),
    "max-norm": of_modules(Table, with_rows_that_are_too_long, reason=UNSHARED),
    "growing": case(lambda layer, x: layer.extra(x) if now.step % 2 == 0 else x),
    "rare-rows": case(rare_rows),
    "lazy-penalty": case(loss=lambda t, micro: plain_loss(t, micro), has_penalty=True),
    "draw-between-turns": case(loss=lambda t, micro: t.coin * plain_loss(t, micro)),
}
EXACT_CASES = ["python-branch", "late-draw", "running-mean", "new-attribute", "skipped-batch-norm", "rare-rows"]


def networks(habit):
    torch.manual_seed(0)
    layers = habit.layer(), habit.layer()
    return (
        nn.Sequential(nn.Linear(3, 4), layers[0], nn.Tanh(), nn.Linear(4, 4)),
        nn.Sequential(nn.Linear(4, 4), layers[1], nn.Tanh(), nn.Linear(4, 1)),
    )


def gradient_penalty(t, micro):
    """It does not depend on D's last bias."""
    real = micro.real.clone().requires_grad_()
    return torch.autograd.grad(t.D(real).sum(), real, create_graph=True)[0].square().sum(1).mean()


def train(name, folder, **flags):
    reset_accelerate()
    habit = CASES[name]
    flags = {"batch_size": 20, "norm_group": 4, "steps": 4, "log_every": 1} | habit.flags | flags
    t = toy(*networks(habit), output_dir=str(folder), **flags)
    t.run.track(ema=(ema := EMA(t.G, 100)))
    for step in t.run.steps():
        now.step, t.coin = step.number, random.random() + torch.rand(())
        t.G.network[1].alpha = t.D.network[1].alpha = max(step.number - 2, 0) / 4
        t.batch = step.batch(z=normal(3), real=habit.real)
        t.play(t.D, t.batch, lambda micro: habit.loss(t, micro))
        if hasattr(habit, "has_penalty") and step.every(2):
            with t.D.turn(t.batch, "r1") as micro_batches:
                for micro in micro_batches:
                    with t.accelerator.accumulate(t.D.model):
                        t.D.backward(gradient_penalty(t, micro))
        noise = torch.randn_like if hasattr(habit, "late_g_noise") and step.number == 2 else torch.zeros_like
        t.play(
            t.G, t.batch, lambda micro, noise=noise: F.softplus(-t.D(t.G.shared(micro.z) + noise(micro.real))).mean()
        )
        ema.update(step)
        inputs = torch.linspace(-1, 1, 3 * 96).view(96, 3)
        outputs = validate(t.run, inputs, ema.for_inference(), chunk_size=32)
        t.run.log({"eval/output": (outputs.sum(1) * torch.arange(96)).mean()})
    t.run.finish(ema)
    return t


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for number, name in enumerate(CASES):
        train(name, Path(sys.argv[1], "ordinary", name), accumulation_steps=1 + number % 2)
    for name in EXACT_CASES:
        train(name, Path(sys.argv[1], "exact", name), exact=True)
    torch.distributed.destroy_process_group()
