"""Two small players and a run, for tests of single rules."""

from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch import nn

from gan_common.run import Run, RunSettings, accelerator_options
from gan_common.training import Player, layout_safe, normal


def toy(generator=None, discriminator=None, fused=True, settings=None, **changes):
    settings = settings or RunSettings(
        **{"batch_size": 8, "norm_group": 2, "steps": 3, "wandb": "disabled", "output_dir": "run", **changes}
    )
    accelerator = Accelerator(**accelerator_options(settings))
    run = Run(settings, accelerator)
    G, D = (
        Player(
            layout_safe(each, settings.norm_group), torch.optim.Adam(each.parameters(), 0.01, fused=fused), accelerator
        )
        for each in (generator or nn.Linear(3, 4), discriminator or nn.Linear(4, 1))
    )
    run.track(G=G, D=D)

    def batches():
        for step in run.steps():
            yield step.batch(z=normal(3), real=normal(4))

    def play(player, batch, loss):
        with player.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(player.model):
                    player.backward(loss(micro))

    return SimpleNamespace(accelerator=accelerator, run=run, G=G, D=D, batches=batches, play=play)


def weights(player):
    return {name: parameter.detach().clone() for name, parameter in player.network.named_parameters()}
