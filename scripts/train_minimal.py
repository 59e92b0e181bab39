"""A whole GAN in one file: both networks, both losses and the loop. Copy it, and put in your own.

accelerate launch scripts/train_minimal.py --data my_images --output-dir runs/mine
python scripts/sample.py runs/mine --network scripts/train_minimal.py:build_generator
"""

from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import softplus

from gan_common import plain_errors
from gan_common.data import image_stream, load_images
from gan_common.evaluation import EvalSettings, Evaluator
from gan_common.run import FineTuneSettings, Run, RunSettings, accelerator_options, fine_tune, parse_settings
from gan_common.training import EMA, Player, Step, layout_safe, normal


@dataclass(kw_only=True)
class Settings(FineTuneSettings, EvalSettings, RunSettings):
    """Train a small GAN on 32 px images. Each field is a flag, and its docstring is the flag's help."""

    data: str = "fashion-mnist-sample"
    """The images: a folder, an archive, a parquet or NumPy file, a Hub dataset id or a bundled sample."""
    latent_dim: int = 64
    """Length of the noise vector."""
    lr: float = 2e-3
    """The learning rate of both networks."""


def build_generator(latent_dim: int, channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (latent_dim, 1, 1)),
        nn.ConvTranspose2d(latent_dim, 128, 4, bias=False), nn.BatchNorm2d(128), nn.ReLU(),  # 4 x 4
        nn.ConvTranspose2d(128, 64, 4, 2, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(),  # 8 x 8
        nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(),  # 16 x 16
        nn.ConvTranspose2d(32, channels, 4, 2, 1), nn.Tanh(),  # 32 x 32, in [-1, 1] like the real images
    )  # fmt: skip


def build_discriminator(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 32, 4, 2, 1), nn.LeakyReLU(0.2),  # 16 x 16
        nn.Conv2d(32, 64, 4, 2, 1, bias=False), nn.BatchNorm2d(64), nn.LeakyReLU(0.2),  # 8 x 8
        nn.Conv2d(64, 128, 4, 2, 1, bias=False), nn.BatchNorm2d(128), nn.LeakyReLU(0.2),  # 4 x 4
        nn.Conv2d(128, 1, 4), nn.Flatten(0),  # one logit for each image: the losses apply the sigmoid
    )  # fmt: skip


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """-log D(x) - log(1 - D(G(z))), of Goodfellow et al. 2014."""
    return softplus(-real_logits).mean() + softplus(fake_logits).mean()


def generator_loss(fake_logits: Tensor) -> Tensor:
    """-log D(G(z)), the non-saturating loss."""
    return softplus(-fake_logits).mean()


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' initial weights
    data = load_images(cfg.data, 32)
    images, noise = image_stream(data), normal(cfg.latent_dim)

    def make_player(network: nn.Module) -> Player:
        layout_safe(network, cfg.norm_group)  # optional: quicker forms of BatchNorm, dropout and spectral norm
        return Player(network, torch.optim.Adam(network.parameters(), cfg.lr, (0.3, 0.95), fused=True), accelerator)

    generator, discriminator = build_generator(cfg.latent_dim, data.channels), build_discriminator(data.channels)
    fine_tune(cfg, run, G=generator, D=discriminator)  # --init-from and --freeze
    G, D = make_player(generator), make_player(discriminator)
    ema = EMA(G, half_life=10_000)  # in images
    evaluator = Evaluator(cfg, run, data, ema, noise)
    run.track(data=data, G=G, D=D, ema=ema)  # what checkpoints hold

    @run.graphed  # optional: one GPU replays the kernels, which is quicker than launching them
    def take_turns(step: Step) -> None:
        batch = step.batch(real=images, z=noise)  # this process's share of the global batch

        with D.turn(batch) as micro_batches:  # G is frozen, and D steps once at the end
            for micro in micro_batches:
                with accelerator.accumulate(D.model):
                    D.backward(discriminator_loss(D(micro.real), D(G(micro.z))))

        with G.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    G.backward(generator_loss(D(G(micro.z))))

    for step in run.steps():
        take_turns(step)
        ema.update(step)
        if step.every(cfg.sample_every, and_last=True):
            evaluator.log_samples()
        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_score()

    run.finish(evaluator.generator())
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings))
