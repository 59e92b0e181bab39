"""Scripts as people write them, with torch.randn and plain layers, in a run and in a plain loop. One thread.

    python benchmarks/small_networks.py [--rounds 15]

With small networks a call costs more than its arithmetic, as it does on a GPU. The two loops take turns, so that a
machine's changing speed hits them alike. A ratio is the median over the rounds, which leaves the checked steps out.
"""

import copy
import io
import statistics
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import tyro
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common.run import Run, RunSettings, accelerator_options
from gan_common.training import Player, normal

LATENT = 128


class Case(NamedTuple):
    G: nn.Module
    D: nn.Module
    shape: tuple[int, ...]
    batch_size: int
    norm_group: int
    has_penalty: bool
    steps: int  # in a round


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([super().forward(x), x], 1)


def wgan_gp() -> Case:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU())]
    D = nn.Sequential(nn.Linear(20, 128), nn.Dropout(0.3), nn.ReLU(), nn.Linear(128, 128), nn.Dropout(0.3), nn.ReLU())
    return Case(nn.Sequential(*hidden, nn.Linear(128, 20)), D.append(nn.Linear(128, 1)), (20,), 64, 8, True, 20)


def ctgan() -> Case:
    """The sizes of Xu et al. 2019, whose D judges packs of 10 rows."""
    blocks = [Residual(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU()) for width in (128, 384)]
    hidden = [layer for width in (500, 256) for layer in (nn.Linear(width, 256), nn.LeakyReLU(0.2), nn.Dropout(0.5))]
    D = nn.Sequential(nn.Unflatten(0, (-1, 10)), nn.Flatten(), *hidden, nn.Linear(256, 1))
    return Case(nn.Sequential(*blocks, nn.Linear(640, 50)), D, (50,), 500, 50, True, 5)


def dcgan() -> Case:
    G = nn.Sequential(nn.Unflatten(1, (LATENT, 1, 1)), nn.ConvTranspose2d(LATENT, 256, 4))
    for width, out in ((256, 128), (128, 64), (64, 3)):
        G.extend([nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, out, 4, 2, 1)])
    D = nn.Sequential(nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2))
    for width in (64, 128):
        D.extend([nn.Conv2d(width, 2 * width, 4, 2, 1), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)])
    return Case(G.append(nn.Tanh()), D.append(nn.Conv2d(256, 1, 4)), (3, 32, 32), 64, 8, False, 1)


def losses(G: Any, D: Any, has_penalty: bool) -> list[Callable[[Tensor], Tensor]]:
    def of_d(real: Tensor) -> Tensor:
        with torch.no_grad():
            fake = G(torch.randn(len(real), LATENT))
        if not has_penalty:
            return F.softplus(-D(real)).mean() + F.softplus(D(fake)).mean()
        between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
        slope = torch.autograd.grad(D(between).sum(), between, create_graph=True)[0].norm(dim=1)
        return D(fake).mean() - D(real).mean() + 10 * (slope - 1).square().mean()

    return [of_d, lambda real: F.softplus(-D(G(torch.randn(len(real), LATENT)))).mean()]


def race(case: Case, rounds: int, folder: str) -> str:
    settings = RunSettings(batch_size=case.batch_size, norm_group=case.norm_group, steps=10**6, wandb="disabled")
    settings.output_dir, settings.checkpoint_every = folder, 0
    accelerator = Accelerator(**accelerator_options(settings))
    run, twins = Run(settings, accelerator), copy.deepcopy([case.D, case.G])
    optimizers = [torch.optim.Adam(network.parameters(), 2e-4, fused=True) for network in (*twins, case.D, case.G)]
    D, G = Player(case.D, optimizers[2], accelerator), Player(case.G, optimizers[3], accelerator)
    run.track(G=G, D=D)
    steps = run.steps()

    def plain_step() -> None:
        real = torch.randn(case.batch_size, *case.shape)
        for optimizer, loss in zip(optimizers, losses(twins[1], twins[0], case.has_penalty), strict=False):
            optimizer.zero_grad()
            loss(real).backward()
            optimizer.step()

    def our_step() -> None:
        batch = next(steps).batch(real=normal(*case.shape))
        for player, loss in zip((D, G), losses(G, D, case.has_penalty), strict=True):
            with player.turn(batch) as micro_batches:
                for micro in micro_batches:
                    with accelerator.accumulate(player.model):
                        player.backward(loss(micro.real))

    def seconds(step: Callable[[], None]) -> float:
        start = time.process_time()
        for _ in range(case.steps):
            step()
        return (time.process_time() - start) / case.steps

    times = [(seconds(plain_step), seconds(our_step)) for _ in range(rounds)]
    plain, ratio = statistics.median(seconds for seconds, _ in times), statistics.median(b / a for a, b in times)
    return f"{1000 * plain:.1f} | {ratio:.2f} | {D.state_dict()['one_group_at_a_time'] or 'joined'}"


def main(rounds: int = 15) -> None:
    torch.set_num_threads(1)
    print("| Networks | A plain step, ms | Times that in a run | Groups |\n|---|---|---|---|")
    for make in (wgan_gp, ctgan, dcgan):
        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            row = race(make(), rounds, folder)
        print(f"| {make.__name__} | {row} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
