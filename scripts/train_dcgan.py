"""Train a GAN. The same flags give the same run on any number of devices, with any accumulation.

    accelerate launch scripts/train_dcgan.py --data my_photos

Copy this file anywhere and edit it: all it needs is the `gan_common` package. To bring your own networks,
train_minimal.py is the shorter start.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common import plain_errors
from gan_common.augment import AUGMENT_NOISE, diff_augment
from gan_common.data import describe_images, image_stream, load_images
from gan_common.evaluation import Evaluator
from gan_common.gan import (
    GANSettings,
    LazyPenaltySettings,
    PathLengthPenalty,
    Regulariser,
    advise_on_data,
    check_settings,
    slope_penalty,
)
from gan_common.losses import AdversarialLoss, LossName
from gan_common.models import build_networks
from gan_common.presets import DCGAN_PRESETS, fit_fine_tuning, fit_stylegan2, preset_for_images
from gan_common.run import Count, Preset, Run, accelerator_options, fine_tune, parse_settings
from gan_common.training import (
    EMA,
    MicroBatch,
    Player,
    Step,
    adam,
    in_one_call,
    layout_safe,
    lr_schedule,
    normal,
    uniform,
)

PRESETS = DCGAN_PRESETS


@dataclass(kw_only=True)
class Settings(LazyPenaltySettings, GANSettings):
    """Train a GAN, with the recipe that suits the images.

    These are the main settings. --help lists the others: networks, penalties, augmentation, scores and logging.
    Their defaults are the plain DCGAN's, which a preset changes.
    """

    data: str = "fashion-mnist-sample"
    """The images: a folder, an archive, a parquet or NumPy file, a Hub dataset id or a bundled sample."""
    image_size: int | tuple[int, int] = 32
    """32, 64, 128 or 256; for stylegan2, 8 to 1024. For --preset photos, any height and width from 32 to 512."""
    width: Count = 32
    """Channels next to the image."""
    latent_dim: Count = 100
    """Length of the noise vector."""

    batch_size: Count = 64
    """The global batch: images per update, over all processes and accumulation steps."""
    steps: Count = 3000
    """Updates of the generator."""
    loss: LossName = "non-saturating"
    """The adversarial objective. wasserstein comes with its gradient penalty."""
    d_updates: Count = 1
    """Discriminator updates per step, each on a new batch."""
    g_lr: float = 4e-3
    """The generator's learning rate."""
    d_lr: float = 2e-3
    """The discriminator's learning rate."""
    ema_half_life: float = 10_000
    """Half-life, in images, of the average of G that is scored and exported; 0 for G itself."""

    def fit_preset(self, named: Preset | None, given: Collection[str]) -> Preset | None:
        """What --init-from names brings its own architecture and sizes."""
        return fit_fine_tuning(self, fit_stylegan2(self, named, given), given, PRESETS)

    def auto_preset(self, given: Collection[str]) -> Preset | None:
        """With no --preset, the images pick one. In a copy whose own defaults should always hold, delete this."""
        if "architecture" in given:
            return None
        return preset_for_images(describe_images(self.data, self), PRESETS)


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' initial weights
    check_settings(cfg, run)  # before any time goes into the data
    adversarial = AdversarialLoss(cfg.loss, cfg.label_smoothing)

    data = load_images(cfg.data, cfg.image_size, cfg)
    advise_on_data(cfg, run, data)
    streams = {"real": image_stream(data, flip=cfg.flip), "z": normal(cfg.latent_dim)}  # what each batch holds
    if cfg.loss == "wasserstein":
        streams["mix"] = uniform(1, 1, 1)  # where the penalty is taken, between a generated and a real image
    if cfg.augment:
        streams["jitter"] = uniform(2, AUGMENT_NOISE)  # how to augment: a row for the real image, and one for the fake
    if cfg.augment_target:
        streams["coins"] = uniform(2, 3)  # whether to apply each of the three kinds of augmentation

    def make_player(network: nn.Module, lr: float, muon_lr: float = 0.0) -> Player:
        layout_safe(network, cfg.norm_group)  # optional: quicker forms of BatchNorm, dropout and spectral norm
        optimizer = adam(network, lr, cfg.betas, muon_lr=muon_lr)  # torch's, with Muon if that has a rate
        schedule = lr_schedule(cfg.lr_schedule, cfg.warmup_steps)
        return Player(network, optimizer, accelerator, schedule=schedule, max_grad_norm=cfg.max_grad_norm)

    generator, discriminator = build_networks(
        cfg, data.channels, has_penalty=cfg.has_penalty, norm_group=cfg.norm_group
    )
    fine_tune(cfg, run, G=generator, D=discriminator)  # --init-from and --freeze
    G, D = make_player(generator, cfg.g_lr, cfg.g_muon_lr), make_player(discriminator, cfg.d_lr)
    regulariser = Regulariser(cfg, run, D)  # how often to augment, and what to log of D
    path_length = PathLengthPenalty(cfg, run, G)
    ema = EMA(G, cfg.ema_half_life)
    evaluator = Evaluator(cfg, run, data, ema, streams["z"])
    run.track(data=data, G=G, D=D, ema=ema)  # what checkpoints hold

    def show(images: Tensor, micro: MicroBatch, side: int) -> Any:
        """All that D sees goes through DiffAugment (Zhao et al. 2020), and then D's frozen backbone if it has one."""
        if cfg.augment:
            is_applied = micro.coins[:, side] < regulariser.probability if cfg.augment_target else None
            images = diff_augment(images, micro.jitter[:, side], cfg.augment, is_applied)
        return regulariser.project(images)

    show_real, show_fake = partial(show, side=0), partial(show, side=1)  # each side has random numbers of its own

    def discriminator_loss(micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Tell real images from generated ones. Returns the loss, and values to log."""
        real, fake = show_real(micro.real, micro), G.shared(micro.z, then=show_fake)
        real_logits, fake_logits = in_one_call(D, real, fake)  # D(real), D(fake)
        return adversarial.discriminator(real_logits, fake_logits), regulariser.to_log(real_logits, fake_logits)

    def generator_loss(micro: MicroBatch) -> Tensor:
        """Have generated images taken for real. G.shared reuses the pass of D's turn where it can."""
        fake = G.shared(micro.z, then=show_fake)
        if adversarial.is_paired:  # the relativistic loss compares each generated image with a real one
            return adversarial.generator(D(fake), D(show_real(micro.real, micro)))
        return adversarial.generator(D(fake))

    # A plain GAN needs none of the next three functions.

    def zero_centred_penalty(gamma: float, logits: Tensor, images: Tensor) -> Tensor:
        """gamma / 2 * |dD/dx|^2 (Mescheder et al. 2018), for all the steps since it was last taken."""
        return cfg.penalty_every * gamma / 2 * slope_penalty(logits, images)

    def penalised_loss(micro: MicroBatch, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """D's loss with gradient penalties. R1 and R2 differentiate the very passes that the loss uses."""
        real, fake = show_real(micro.real, micro), G.shared(micro.z, then=show_fake)
        is_due = step.every(cfg.penalty_every)
        with_r1, with_r2 = is_due and cfg.r1_gamma > 0 and not cfg.r1_turn, is_due and cfg.r2_gamma > 0
        real, fake = real.detach().requires_grad_(with_r1), fake.detach().requires_grad_(with_r2)
        real_logits, fake_logits, penalties = D(real), D(fake), {}
        if with_r1:
            penalties["r1"] = zero_centred_penalty(cfg.r1_gamma, real_logits, real)
        if with_r2:
            penalties["r2"] = zero_centred_penalty(cfg.r2_gamma, fake_logits, fake)
        if cfg.loss == "wasserstein":  # (|dD/dx| - 1)^2 between a real and a generated image (Gulrajani et al. 2017)
            between = torch.lerp(fake, real, micro.mix).detach().requires_grad_()
            penalties["gp"] = cfg.gp_weight * slope_penalty(D(between), between, target_norm=1.0)
        loss = adversarial.discriminator(real_logits, fake_logits) + sum(penalties.values())
        return loss, regulariser.to_log(real_logits, fake_logits) | penalties

    def r1_loss(micro: MicroBatch) -> Tensor:
        """R1 alone, for a turn of its own (Karras et al. 2020)."""
        real = show_real(micro.real, micro).detach().requires_grad_()
        return zero_centred_penalty(cfg.r1_gamma, D(real), real)

    @run.graphed  # optional: one GPU replays the kernels, which is quicker than launching them
    def take_turns(step: Step) -> None:
        for _ in range(cfg.d_updates):
            batch = step.batch(**streams)  # this process's share of the global batch
            with D.turn(batch) as micro_batches:  # G is frozen, and D steps once at the end
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        loss, logged = penalised_loss(micro, step) if cfg.has_penalty else discriminator_loss(micro)
                        D.backward(loss, **logged)

        with G.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    G.backward(generator_loss(micro))

        if cfg.r1_turn and cfg.r1_gamma and step.every(cfg.penalty_every):
            with D.turn(batch, "r1") as micro_batches:
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        D.backward(r1_loss(micro))
        path_length.take_turn(step)  # with --path-length-weight, G takes a further turn too

    for step in run.steps():
        take_turns(step)
        regulariser.adapt()  # with --augment-target, augment more often while D is too sure of the real images
        ema.update(step)
        if step.every(cfg.sample_every, and_last=True):
            evaluator.log_samples()
        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_score()

    run.finish(evaluator.generator())
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings, PRESETS))
