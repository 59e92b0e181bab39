"""A script with a user's own habits, and its reference loop.

Two players share a layer, one is called part by part, a layer is frozen for a step, a torch scheduler sets a rate,
BatchNorm's running statistics are used for validation, and the losses use a gather, a sum and a logged value.
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional as F

from equivalence import plain
from gan_common.evaluation import validate
from gan_common.run import Run, accelerator_options
from gan_common.run import RunSettings as Settings
from gan_common.training import Player, layout_safe, normal, positions

__all__ = ["Settings", "main"]

FLAGS = "--batch-size 14 --norm-group 2 --steps 4 --log-every 1"
CASES = {"habits": ""}


def networks():
    trunk = nn.Linear(4, 6)
    first = nn.Sequential(trunk, nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    return first, nn.ModuleDict({"trunk": trunk, "head": nn.Linear(6, 1)})


def held_out():
    return torch.randn(23, 4, generator=torch.Generator().manual_seed(1))


def optimizers(first, second):
    made = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.5) for each in (first, second)]
    return *made, torch.optim.lr_scheduler.StepLR(made[0], 2, gamma=0.3)


def main(cfg):
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)
    first, second = networks()
    a_optimizer, b_optimizer, scheduler = optimizers(first, second)
    A, B = (
        Player(layout_safe(first, cfg.norm_group), a_optimizer, accelerator),
        Player(second, b_optimizer, accelerator),
    )
    run.track(A=A, B=B, scheduler=scheduler)
    for step in run.steps():
        batch = step.batch(x=normal(4), place=positions())
        first[3].requires_grad_(step.number != 2)
        neighbours = batch.gather(lambda micro: micro.x[:, :3]).roll(1, 0)
        positives = batch.sum(lambda micro: (micro.x > 0).sum(1))
        with A.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(A.model):
                    A.backward(positives / 30 * F.mse_loss(A.shared(micro.x), neighbours[micro.place]))
        scheduler.step()
        with B.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(B.model):
                    wanted = A.shared(micro.x).sum(1, keepdim=True) + A.logged("loss")
                    B.backward(F.mse_loss(second.head(second.trunk(micro.x)), wanted))
        first.eval()
        lengths = validate(run, held_out(), lambda x: first(x).norm(dim=1), chunk_size=4)
        first.train()
        run.report_score("length", (lengths * torch.arange(23)).mean(), better="higher")
    run.finish(first)


def reference(cfg):
    torch.manual_seed(cfg.seed)
    first, second = networks()
    a_optimizer, b_optimizer, scheduler = optimizers(first, second)
    norm, gradients, rows = first[1], [], []

    def in_training(x):
        return first[2:](plain.GhostNorm(norm, 7)(first[0](x)))

    def update(optimizer, network, loss):
        network.zero_grad()
        loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad]))
        optimizer.step()
        return loss.item()

    for step in range(1, cfg.steps + 1):
        x = plain.gaussian(cfg.seed, "x", step, 0, 14, 4)
        first[3].requires_grad_(step != 2)
        groups = first[0](x).detach().view(7, 2, 6)
        norm.running_mean = 0.9 * norm.running_mean + 0.1 * groups.mean((0, 1))
        norm.running_var = 0.9 * norm.running_var + 0.1 * groups.var(1).mean(0)
        row = {"train/a_lr": scheduler.get_last_lr()[0]}
        a_loss = update(a_optimizer, first, (x > 0).sum() / 30 * F.mse_loss(in_training(x), x[:, :3].roll(1, 0)))
        scheduler.step()
        wanted = in_training(x).detach().sum(1, keepdim=True) + a_loss
        b_loss = update(b_optimizer, second, F.mse_loss(second.head(second.trunk(x)), wanted))
        score = (first.eval()(held_out()).norm(dim=1) * torch.arange(23)).mean().item()
        rows.append(row | {"train/a_loss": a_loss, "train/b_loss": b_loss, "eval/length": score})
    statistics = {"1.running_mean": norm.running_mean, "1.running_var": norm.running_var}
    return gradients, {"/A/network/": plain.weights(first) | statistics, "/B/network/": plain.weights(second)}, rows
