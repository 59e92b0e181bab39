"""An autoencoder with a perceptual loss and a patch discriminator: VQGAN (Esser et al. 2021), or its KL form.

    accelerate launch scripts/train_autoencoder.py --data my_images --latent kl
    python scripts/translate.py runs/my-run my_images

Copy this file anywhere and edit it: all it needs is the `gan_common` package.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import l1_loss, normalize

from gan_common import UserError, plain_errors
from gan_common.data import CropSettings, load_crops
from gan_common.evaluation import EvalSettings, TranslationEvaluator, validate
from gan_common.losses import AdversarialLoss
from gan_common.models import Autoencoder, PatchDiscriminator, ResNetStages
from gan_common.run import (
    Count,
    FineTuneSettings,
    Limits,
    Run,
    RunSettings,
    accelerator_options,
    added,
    fine_tune,
    option,
    parse_settings,
)
from gan_common.training import MicroBatch, Player, ScheduleName, lr_schedule, normal


@dataclass(kw_only=True)
class Settings(FineTuneSettings, EvalSettings, CropSettings, RunSettings):
    """Train an adversarial autoencoder."""

    data: str = "flowers-sample"
    """The images: a folder, an archive, a parquet or NumPy file, a Hub dataset id or a bundled sample."""
    test_data: str | None = option(None)
    """Held-out images to score on. By default the data's test split, or else a fifth of the data."""
    image_size: Annotated[int, Limits(16)] = 64
    """The side of the random crops that are trained on."""
    flip: bool = True
    """Mirror images at random."""
    width: Count = 16
    """Channels next to the image, and half of the discriminator's. The paper has 128."""
    latent: Literal["kl", "vq"] = "vq"
    """A Gaussian, or the nearest of --codes vectors."""
    latent_channels: Count = 8
    """Channels of the latent."""
    halvings: Annotated[int, Limits(1, 8)] = 2
    """How often the encoder halves the image."""
    codes: Count = 256
    """The size of the codebook."""

    batch_size: Count = 8
    """The global batch: images per update, over all processes and accumulation steps."""
    norm_group: Count = 1
    """Samples that a loss sees together. Raise it if you add BatchNorm, or a loss that compares samples."""
    steps: Count = 2000
    """Updates of the autoencoder."""
    d_start: int = 250
    """The steps to take before the discriminator joins."""
    perceptual_weight: float = 1.0
    """Weight of the distance in ResNet-18's features, beside the mean pixel distance."""
    latent_weight: float | None = None
    """Weight of the latent's loss. By default 0.25 for the commitment to the codes, and 1e-3 for KL."""
    adversarial_weight: float = 0.5
    """The norm of the adversarial term's gradient at the last layer, as a share of the reconstruction term's."""
    lr: float = 1e-3
    """The learning rate of both networks."""
    lr_schedule: ScheduleName = "linear"
    """How it decays to 0 over the run."""
    freeze: tuple[str, ...] = added(())
    """Layers that stay as they are, such as G.encoder. If the whole encoder stays, so do the codes."""


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' initial weights
    size = cfg.image_size

    def make_autoencoder(channels: int) -> Autoencoder:
        return Autoencoder(size, channels, cfg.width, cfg.latent, cfg.latent_channels, cfg.halvings, cfg.codes)

    run.check_sizes(lambda: make_autoencoder(1), sample_shape=(1, size, size))  # refuses what can't fit, at once
    backbone = None
    if cfg.perceptual_weight:
        backbone = ResNetStages(alternative="pass --perceptual-weight 0").to(accelerator.device)
        run.pin_backbone(backbone)  # so that scores come from another network
    data = load_crops(cfg.data, size, cfg, test_source=cfg.test_data)
    latent_side = max(math.ceil(size / 2**cfg.halvings), 2)
    images, noise = data.stream(flip=cfg.flip), normal(cfg.latent_channels, latent_side, latent_side)
    latent_weight = {"vq": 0.25, "kl": 1e-3}[cfg.latent] if cfg.latent_weight is None else cfg.latent_weight
    adversarial = AdversarialLoss("hinge")

    def make_player(network: nn.Module) -> Player:
        optimizer = torch.optim.Adam(network.parameters(), cfg.lr, (0.5, 0.9), fused=True)
        return Player(network, optimizer, accelerator, schedule=lr_schedule(cfg.lr_schedule))

    autoencoder = make_autoencoder(data.training.channels)
    discriminator = PatchDiscriminator(size, data.training.channels, 2 * cfg.width)
    fine_tune(cfg, run, G=autoencoder, D=discriminator)  # --init-from and --freeze
    if cfg.d_start < cfg.steps and not autoencoder.last_weight.requires_grad:
        raise UserError("The adversarial term is weighed at the decoder's last layer. Leave that out of --freeze.")
    encoder_learns = any(parameter.requires_grad for parameter in autoencoder.encoder.parameters())
    G, D = make_player(autoencoder), make_player(discriminator)
    (held_out,), codebook = data.held_out, autoencoder.codebook
    evaluator = TranslationEvaluator(
        cfg, run, G.for_inference, held_out, held_out, are_paired=True, examples=data.examples
    )
    run.track(data=data.training, G=G, D=D)  # what checkpoints hold

    def discriminator_loss(micro: MicroBatch) -> Tensor:
        return adversarial.discriminator(D(micro.real), D(G.shared(micro.real, micro.noise).images))

    def reconstruction_loss(real: Tensor, reconstructed: Tensor) -> Tensor:
        """The mean pixel distance, plus the squared distance between unit feature vectors (Zhang et al. 2018)."""
        loss = l1_loss(reconstructed, real)
        if backbone:
            for ours, theirs in zip(backbone(reconstructed), backbone(real), strict=True):
                loss = loss + cfg.perceptual_weight * (normalize(ours) - normalize(theirs)).square().sum(1).mean()
        return loss

    def generator_terms(micro: MicroBatch, with_d: bool) -> dict[str, Tensor]:
        result = G.shared(micro.real, micro.noise)  # reuses the pass of D's turn where it can
        terms = {"reconstruction": reconstruction_loss(micro.real, result.images), "latent": result.latent_loss.mean()}
        if with_d:
            terms["adversarial"] = adversarial.generator(D(result.images))
        return terms

    def terms_to_balance(micro: MicroBatch) -> list[Tensor]:
        terms = generator_terms(micro, with_d=True)
        return [terms["reconstruction"], terms["adversarial"]]

    @run.evaluation
    def report_codebook_usage() -> None:
        if codebook and len(held_out):
            tokens = validate(run, held_out, lambda pixels: codebook.tokens(G(pixels / 127.5 - 1).encoded))
            run.report_score("codebook_usage", len(tokens.unique()) / cfg.codes, better="higher")

    for step in run.steps():
        batch, with_d = step.batch(real=images, noise=noise), step.number > cfg.d_start

        if with_d:
            with D.turn(batch) as micro_batches:  # G is frozen, and D steps once at the end
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        D.backward(discriminator_loss(micro))

        with G.turn(batch) as micro_batches:
            # Both of these come from the global batch. Taken in each micro-batch, they would depend on the layout.
            if codebook:
                assigned = batch.mean(lambda micro: codebook.assigned(G.shared(micro.real, micro.noise).encoded))
            if with_d:
                to_reconstruct, to_fool = batch.gradients(terms_to_balance, autoencoder.last_weight)
                adaptive_weight = (to_reconstruct.norm() / (to_fool.norm() + 1e-4)).clamp(max=1e4)
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    terms = generator_terms(micro, with_d)
                    loss = terms["reconstruction"] + latent_weight * terms["latent"]
                    if with_d:
                        loss = loss + cfg.adversarial_weight * adaptive_weight * terms["adversarial"]
                        terms["adaptive_weight"] = adaptive_weight  # to be logged with them
                    G.backward(loss, **terms)
        if codebook and encoder_learns:
            codebook.update(assigned)

        if step.every(cfg.sample_every, and_last=True):
            evaluator.log_samples()
        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_score()
            report_codebook_usage()

    run.finish(G.for_inference())
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings))
