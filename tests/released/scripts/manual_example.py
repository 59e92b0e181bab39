from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import nn

from gan_common import plain_errors
from gan_common.data import image_stream, load_images
from gan_common.losses import AdversarialLoss
from gan_common.run import Run, RunSettings, accelerator_options, parse_settings
from gan_common.training import Player, layout_safe, normal


@dataclass(kw_only=True)
class Settings(RunSettings):
    lr: float = 2e-4
    """Each field is a flag, and this is its help."""


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' weights
    data = load_images("fashion-mnist-sample", 28)
    images, loss = image_stream(data), AdversarialLoss("hinge")

    generator = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 784), nn.Tanh())
    discriminator = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 1))
    G, D = (
        Player(layout_safe(each, cfg.norm_group), torch.optim.Adam(each.parameters(), cfg.lr, fused=True), accelerator)
        for each in (generator.to(accelerator.device), discriminator.to(accelerator.device))
    )
    run.track(data=data, G=G, D=D)  # what checkpoints hold

    for step in run.steps():
        batch = step.batch(real=images, z=normal(32))
        with D.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(D.model):
                    D.backward(loss.discriminator(D(micro.real), D(G(micro.z))))
        with G.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    G.backward(loss.generator(D(G(micro.z))))

    run.finish(generator)
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings))
