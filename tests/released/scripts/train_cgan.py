"""Train a GAN that is conditioned on classes or on embeddings, such as those of captions.

    accelerate launch scripts/train_cgan.py --data my_class_folders
    accelerate launch scripts/train_cgan.py --data captions.parquet --embedding-column embedding

Copy this file anywhere and edit it: all it needs is the `gan_common` package.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common import plain_errors
from gan_common.augment import AUGMENT_NOISE, Augmentation, diff_augment
from gan_common.data import DataSettings, array_stream, image_stream, load_images
from gan_common.evaluation import EvalSettings, Evaluator
from gan_common.losses import AdversarialLoss, LossName, feature_matching, gradient_penalty
from gan_common.models import NetworkSettings, build_networks
from gan_common.presets import CIFAR10_PRESETS
from gan_common.run import (
    Count,
    FineTuneSettings,
    Limits,
    Run,
    RunSettings,
    accelerator_options,
    fine_tune,
    parse_settings,
)
from gan_common.training import EMA, MicroBatch, Player, ScheduleName, Step, layout_safe, lr_schedule, normal, uniform


@dataclass(kw_only=True)
class Settings(EvalSettings, FineTuneSettings, NetworkSettings, DataSettings, RunSettings):
    """Train a conditional GAN."""

    data: str = "fashion-mnist-sample"
    """A folder, zip, parquet file, save_to_disk folder, Hub dataset id or bundled sample."""
    embedding_column: str | None = None
    """Condition on the vectors in this column, in place of the classes."""
    flip: bool = False
    """Mirror real images at random."""
    augment: tuple[Augmentation, ...] = ()
    """DiffAugment on all that D sees. It helps most with few images."""

    loss: LossName = "non-saturating"
    """The adversarial objective. wasserstein comes with its gradient penalty."""
    label_smoothing: Annotated[float, Limits(0, 0.5)] = 0.0
    """Real images get the label 1 minus this."""
    gp_weight: float = 10.0
    """Weight of the wasserstein loss's gradient penalty."""
    r1_gamma: float = 0.0
    """Adds gamma / 2 times D's squared gradient on real images."""
    r2_gamma: float = 0.0
    """The same on generated images."""
    penalty_every: Count = 1
    """Apply R1 and R2 only every so many steps, that many times stronger."""
    mismatch_weight: Annotated[float, Limits(0, 1)] | None = None
    """The share of D's negatives that are real images with another's condition: 0.5 for embeddings, else 0."""
    feature_matching_weight: float = 0.0
    """Weight in G's loss of the distance between the batch's mean real and mean fake features in D."""
    l1_weight: float = 0.0
    """Weight in G's loss of the mean pixel distance to the real image whose condition it was given."""

    d_updates: Count = 1
    """Discriminator updates per step, each on a new batch."""
    g_lr: float = 4e-3
    """The generator's learning rate."""
    d_lr: float = 2e-3
    """The discriminator's learning rate."""
    betas: tuple[Annotated[float, Limits(0, 0.99999)], float] = (0.3, 0.95)
    """Adam's decay rates."""
    lr_schedule: ScheduleName = "constant"
    """How both learning rates decay to 0 over the run."""
    warmup_steps: int = 0
    """Steps over which the learning rates rise from 0."""
    max_grad_norm: float = 0.0
    """Clip each player's gradient to this norm; 0 for no clipping."""
    ema_half_life: float = 10_000
    """Half-life, in images, of the average of G that is scored and exported; 0 for G itself."""

    @property
    def mismatch_share(self) -> float:
        return (0.5 if self.embedding_column else 0.0) if self.mismatch_weight is None else self.mismatch_weight


PRESETS: dict[str, dict[str, Any]] = CIFAR10_PRESETS


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)
    loss = AdversarialLoss(cfg.loss, cfg.label_smoothing)

    data = load_images(
        cfg.data,
        cfg.image_size,
        cfg,
        min_classes=0 if cfg.embedding_column else 2,
        embedding_column=cfg.embedding_column,
    )
    conditions, classes = (data.embeddings, None) if cfg.embedding_column else (data.labels, data.classes)
    assert conditions is not None
    pairs, others = image_stream(data, flip=cfg.flip, paired_with=conditions), array_stream(conditions)
    noise = normal(cfg.latent_dim)

    def player(network: nn.Module, lr: float) -> Player:
        network = layout_safe(network, cfg.norm_group).to(accelerator.device).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(network.parameters(), lr, cfg.betas, fused=True)
        schedule = lr_schedule(cfg.lr_schedule, cfg.warmup_steps)
        return Player(network, optimizer, accelerator, schedule=schedule, max_grad_norm=cfg.max_grad_norm)

    has_penalty = bool(cfg.loss == "wasserstein" or cfg.r1_gamma or cfg.r2_gamma)
    generator, discriminator = build_networks(
        cfg, data.channels, classes=classes, embeddings=data.embeddings, has_penalty=has_penalty
    )
    fine_tune(cfg, run, G=generator, D=discriminator)
    G, D = player(generator, cfg.g_lr), player(discriminator, cfg.d_lr)
    ema = EMA(G, cfg.ema_half_life)
    evaluator = Evaluator(cfg, run, data, ema, noise, conditions)
    run.track(data=data, G=G, D=D, ema=ema)

    def augmented(micro: MicroBatch) -> tuple[Tensor, Tensor, Tensor]:
        real, condition = micro.real  # fakes get the real images' conditions, and so their frequencies
        fake = diff_augment(G.shared(micro.z, condition), micro.jitter[:, 1], cfg.augment)
        return diff_augment(real, micro.jitter[:, 0], cfg.augment), fake, condition

    def feature_gap(micro: MicroBatch) -> Tensor:
        real, fake, condition = augmented(micro)
        return D(fake, condition, with_features=True)[1] - D(real, condition, with_features=True)[1]

    for step in run.steps():
        for _ in range(cfg.d_updates):
            # This process's share of the global batch. Whatever is random is drawn here.
            batch = step.batch(
                real=pairs, other=others, z=noise, mix=uniform(1, 1, 1), jitter=uniform(2, AUGMENT_NOISE)
            )
            with D.turn(batch) as micro_batches:  # G is frozen, and D steps once at the end
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        d_loss, logged = discriminator_loss(cfg, loss, D, *augmented(micro), micro, step)
                        D.backward(d_loss, **logged)

        with G.turn(batch) as micro_batches:
            gap = batch.mean(feature_gap) if cfg.feature_matching_weight else None  # over the global batch
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    real, fake, condition = augmented(micro)
                    fake_logits, features = D(fake, condition, with_features=True)
                    terms = {}
                    if gap is not None:
                        terms["feature_matching"] = cfg.feature_matching_weight * feature_matching(features, gap)
                    if cfg.l1_weight:
                        terms["l1"] = cfg.l1_weight * (G.shared(micro.z, condition) - micro.real[0]).abs().mean()
                    g_loss = loss.generator(fake_logits, D(real, condition) if loss.is_paired else None)
                    G.backward(g_loss + sum(terms.values()), **terms)

        ema.update(step)
        if step.every(cfg.sample_every, and_last=True):
            evaluator.log_samples()
        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_score()

    run.finish(evaluator.generator())
    accelerator.end_training()


def discriminator_loss(
    cfg: Settings,
    loss: AdversarialLoss,
    D: Player,
    real: Tensor,
    fake: Tensor,
    condition: Tensor,
    micro: MicroBatch,
    step: Step,
) -> tuple[Tensor, dict[str, Tensor]]:
    """D's whole loss on a micro-batch, and values to log. DDP needs the penalties in the same backward pass."""
    laziness = cfg.penalty_every if step.every(cfg.penalty_every) else 0
    r1, r2 = laziness * cfg.r1_gamma / 2, laziness * cfg.r2_gamma / 2
    real, fake = real.detach().requires_grad_(r1 > 0), fake.detach().requires_grad_(r2 > 0)

    real_logits, fake_logits = D(real, condition), D(fake, condition)
    penalties = {}
    if r1:
        penalties["r1"] = r1 * gradient_penalty(real_logits, real)
    if r2:
        penalties["r2"] = r2 * gradient_penalty(fake_logits, fake)
    if cfg.loss == "wasserstein":
        between = torch.lerp(fake, real, micro.mix).detach().requires_grad_()
        penalties["gp"] = cfg.gp_weight * gradient_penalty(D(between, condition), between, target_norm=1.0)

    adversarial = loss.discriminator(real_logits, fake_logits)
    if cfg.mismatch_share:  # Reed et al. 2016. Where the other condition happens to be right, the fake stands in.
        is_right = (micro.other == condition).reshape(len(real), -1).all(1)
        mismatched = loss.discriminator(real_logits, torch.where(is_right, fake_logits, D(real, micro.other)))
        adversarial = torch.lerp(adversarial, mismatched, cfg.mismatch_share)
    return adversarial + sum(penalties.values()), {"real_logit": real_logits, "fake_logit": fake_logits, **penalties}


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings, PRESETS))
