"""Train a GAN that is conditioned on classes, on captions or on embeddings.

    accelerate launch scripts/train_cgan.py --data my_class_folders
    accelerate launch scripts/train_cgan.py --data photos_with_txt_files --captions

Copy this file anywhere and edit it: all it needs is the `gan_common` package.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common import UserError, plain_errors
from gan_common.augment import AUGMENT_NOISE, diff_augment
from gan_common.data import TextModel, array_stream, describe_images, image_stream, load_images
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
from gan_common.losses import AdversarialLoss, LossName, feature_matching
from gan_common.models import build_networks
from gan_common.presets import CGAN_PRESETS, fit_fine_tuning, fit_stylegan2, preset_for_images
from gan_common.run import Count, Limits, Preset, Run, accelerator_options, added, fine_tune, parse_settings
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

PRESETS = CGAN_PRESETS


@dataclass(kw_only=True)
class Settings(LazyPenaltySettings, GANSettings):
    """Train a conditional GAN.

    These are the main settings. --help lists the others: networks, penalties, augmentation, scores and logging.
    Their defaults are the plain DCGAN's, which a preset changes.
    """

    data: str = "fashion-mnist-sample"
    """The images: a folder, an archive, a parquet or NumPy file, a Hub dataset id or a bundled sample."""
    captions: bool = added(False)
    """Condition on captions, in place of the classes: a text column, or the .txt beside each image."""
    caption_column: str | None = added(None)
    """The column with the captions, where a table has several."""
    text_model: str | None = added(None)
    """The sentence-transformers model that embeds the captions: a Hub id or a folder. By default, all-MiniLM-L6-v2."""
    embedding_column: str | None = None
    """Condition on the numbers or vectors in this column, in place of the classes."""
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

    mismatch_weight: Annotated[float, Limits(0, 1)] | None = None
    """The share of D's negatives that are real images with another's condition: 0 for classes, else 0.5."""
    feature_matching_weight: float = 0.0
    """Weight in G's loss of the distance between the batch's mean real and mean fake features in D."""
    l1_weight: float = 0.0
    """Weight in G's loss of the mean pixel distance to the real image whose condition it was given."""

    @property
    def has_captions(self) -> bool:
        return bool(self.captions or self.caption_column or self.text_model)

    @property
    def mismatch_share(self) -> float:
        if self.mismatch_weight is not None:
            return self.mismatch_weight
        return 0.5 if self.has_captions or self.embedding_column else 0.0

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

    if cfg.has_captions and cfg.embedding_column:
        raise UserError("--captions and --embedding-column both say what to condition on. Leave one of them out.")
    if cfg.has_captions:
        text_model = TextModel(cfg.text_model)
        data = load_images(cfg.data, cfg.image_size, cfg, captions=cfg.caption_column or True, text_model=text_model)
        conditions, classes = data.embeddings, None
    elif cfg.embedding_column:
        data = load_images(cfg.data, cfg.image_size, cfg, embedding_column=cfg.embedding_column)
        conditions, classes = data.embeddings, None
    else:
        data = load_images(cfg.data, cfg.image_size, cfg, min_classes=2)
        conditions, classes = data.labels, data.classes
    assert conditions is not None
    advise_on_data(cfg, run, data)
    streams = {  # what each batch holds
        "real": image_stream(data, flip=cfg.flip, paired_with=conditions),  # (image, its condition)
        "other": array_stream(conditions),  # conditions in another order
        "z": normal(cfg.latent_dim),
    }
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
        cfg,
        data.channels,
        classes=classes,
        embeddings=data.embeddings,
        has_penalty=cfg.has_penalty,
        norm_group=cfg.norm_group,
    )
    fine_tune(cfg, run, G=generator, D=discriminator)  # --init-from and --freeze
    G, D = make_player(generator, cfg.g_lr, cfg.g_muon_lr), make_player(discriminator, cfg.d_lr)
    regulariser = Regulariser(cfg, run, D)  # how often to augment, and what to log of D
    path_length = PathLengthPenalty(cfg, run, G)
    ema = EMA(G, cfg.ema_half_life)
    evaluator = Evaluator(cfg, run, data, ema, streams["z"], conditions)
    run.track(data=data, G=G, D=D, ema=ema)  # what checkpoints hold

    def show(images: Tensor, micro: MicroBatch, side: int) -> Any:
        """All that D sees goes through DiffAugment (Zhao et al. 2020), and then D's frozen backbone if it has one."""
        if cfg.augment:
            is_applied = micro.coins[:, side] < regulariser.probability if cfg.augment_target else None
            images = diff_augment(images, micro.jitter[:, side], cfg.augment, is_applied)
        return regulariser.project(images)

    show_real, show_fake = partial(show, side=0), partial(show, side=1)  # each side has random numbers of its own

    def discriminator_loss(micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Tell real images from generated ones, given the condition. Returns the loss, and values to log."""
        images, condition = micro.real  # generated images get the real ones' conditions, and so their frequencies
        real, fake = show_real(images, micro), G.shared(micro.z, condition, then=show_fake)
        real_logits, fake_logits = in_one_call(D, real, fake, condition)  # D(real, condition), D(fake, condition)
        return matching_loss(micro, real, real_logits, fake_logits), regulariser.to_log(real_logits, fake_logits)

    def matching_loss(micro: MicroBatch, real: Any, real_logits: Tensor, fake_logits: Tensor) -> Tensor:
        """The adversarial loss. A real image with the wrong condition may be a negative too (Reed et al. 2016)."""
        loss = adversarial.discriminator(real_logits, fake_logits)
        if not cfg.mismatch_share:
            return loss
        _, condition = micro.real
        happens_to_be_right = (micro.other == condition).reshape(len(condition), -1).all(1)
        negative_logits = D(real, micro.other)
        for_each_logit = happens_to_be_right.view(-1, *[1] * (negative_logits.ndim - 1))  # D may judge patches
        negative_logits = torch.where(for_each_logit, fake_logits, negative_logits)
        return torch.lerp(loss, adversarial.discriminator(real_logits, negative_logits), cfg.mismatch_share)

    def generator_loss(micro: MicroBatch, mean_feature_gap: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Have generated images taken for real ones of their condition. Returns the loss, and values to log."""
        images, condition = micro.real
        fake = G.shared(micro.z, condition, then=show_fake)  # reuses the pass of D's turn where it can
        fake_logits, fake_features = D(fake, condition, with_features=True)
        real_logits = D(show_real(images, micro), condition) if adversarial.is_paired else None
        terms = {}
        if mean_feature_gap is not None:
            terms["feature_matching"] = cfg.feature_matching_weight * feature_matching(fake_features, mean_feature_gap)
        if cfg.l1_weight:
            terms["l1"] = cfg.l1_weight * (G.shared(micro.z, condition) - images).abs().mean()
        return adversarial.generator(fake_logits, real_logits) + sum(terms.values()), terms

    # A plain conditional GAN needs none of the next four functions.

    def feature_gap(micro: MicroBatch) -> Tensor:
        """Feature matching brings its mean to 0 (Salimans et al. 2016)."""
        images, condition = micro.real
        _, fake_features = D(G.shared(micro.z, condition, then=show_fake), condition, with_features=True)
        _, real_features = D(show_real(images, micro), condition, with_features=True)
        return fake_features - real_features

    def zero_centred_penalty(gamma: float, logits: Tensor, images: Tensor) -> Tensor:
        """gamma / 2 * |dD/dx|^2 (Mescheder et al. 2018), for all the steps since it was last taken."""
        return cfg.penalty_every * gamma / 2 * slope_penalty(logits, images)

    def penalised_loss(micro: MicroBatch, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """D's loss with gradient penalties. R1 and R2 differentiate the very passes that the loss uses."""
        images, condition = micro.real
        real, fake = show_real(images, micro), G.shared(micro.z, condition, then=show_fake)
        is_due = step.every(cfg.penalty_every)
        with_r1, with_r2 = is_due and cfg.r1_gamma > 0 and not cfg.r1_turn, is_due and cfg.r2_gamma > 0
        real, fake = real.detach().requires_grad_(with_r1), fake.detach().requires_grad_(with_r2)
        real_logits, fake_logits, penalties = D(real, condition), D(fake, condition), {}
        if with_r1:
            penalties["r1"] = zero_centred_penalty(cfg.r1_gamma, real_logits, real)
        if with_r2:
            penalties["r2"] = zero_centred_penalty(cfg.r2_gamma, fake_logits, fake)
        if cfg.loss == "wasserstein":  # (|dD/dx| - 1)^2 between a real and a generated image (Gulrajani et al. 2017)
            between = torch.lerp(fake, real, micro.mix).detach().requires_grad_()
            penalties["gp"] = cfg.gp_weight * slope_penalty(D(between, condition), between, target_norm=1.0)
        loss = matching_loss(micro, real, real_logits, fake_logits) + sum(penalties.values())
        return loss, regulariser.to_log(real_logits, fake_logits) | penalties

    def r1_loss(micro: MicroBatch) -> Tensor:
        """R1 alone, for a turn of its own (Karras et al. 2020)."""
        images, condition = micro.real
        real = show_real(images, micro).detach().requires_grad_()
        return zero_centred_penalty(cfg.r1_gamma, D(real, condition), real)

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
            # Feature matching compares means, which must be those of the global batch and not of a micro-batch.
            mean_feature_gap = batch.mean(feature_gap) if cfg.feature_matching_weight else None
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    loss, logged = generator_loss(micro, mean_feature_gap)
                    G.backward(loss, **logged)

        if cfg.r1_turn and cfg.r1_gamma and step.every(cfg.penalty_every):
            with D.turn(batch, "r1") as micro_batches:
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        D.backward(r1_loss(micro))
        path_length.take_turn(step, streams["other"])  # with --path-length-weight, G takes a further turn too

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
