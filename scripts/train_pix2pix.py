"""Paired image translation: pix2pix (Isola et al. 2017).

    accelerate launch scripts/train_pix2pix.py --data pairs.parquet --input-column drawing --output-column photo
    python scripts/translate.py runs/my-run my_drawings

With no data it learns to colour the bundled flowers. Copy this file anywhere and edit it: all it needs is `gan_common`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from gan_common import plain_errors, say
from gan_common.data import PairSettings, describe_pairs, load_pairs
from gan_common.evaluation import EvalSettings, TranslationEvaluator
from gan_common.losses import AdversarialLoss
from gan_common.models import PatchDiscriminator, ProjectedDiscriminator, Restorer, UNet
from gan_common.run import (
    Count,
    FineTuneSettings,
    Limits,
    Preset,
    Run,
    RunSettings,
    accelerator_options,
    added,
    fine_tune,
    option,
    parse_settings,
)
from gan_common.training import MicroBatch, Player, ScheduleName, layout_safe, lr_schedule

PRESETS: dict[str, dict[str, Any]] = {
    "photos": {"discriminator": "projected", "l1_weight": 5.0},  # the defaults
    "paper": {"discriminator": "patch", "l1_weight": 50.0},  # from scratch: it downloads nothing, and needs hours
    "super-resolution": {"generator": "restorer", "resolution": "stored", "l1_weight": 200.0},
}


@dataclass(kw_only=True)
class Settings(FineTuneSettings, EvalSettings, PairSettings, RunSettings):
    """Train pix2pix."""

    data: str = "flowers-sample"
    """The pairs: a folder, an archive, a parquet file or a Hub dataset id. --input-column says where in it they are."""
    test_data: str | None = option(None)
    """Held-out pairs to score on. By default the data's test split, or else a fifth of the data."""
    image_size: Annotated[int, Limits(16)] = 64
    """The side of the random crops that are trained on."""
    flip: bool = True
    """Mirror pairs at random."""
    width: Count = 16
    """Channels next to the image, and half of the discriminator's. 32 is about the paper's."""
    generator: Literal["unet", "restorer"] = added("unet")
    """The paper's, or one that adds a correction to its input, for outputs that are a better version of the input."""
    discriminator: Literal["patch", "projected"] = "projected"
    """The paper's, or small heads on a frozen ResNet-18, which learn what photographs look like far sooner."""

    batch_size: Count = 8
    """The global batch: pairs per update, over all processes and accumulation steps."""
    norm_group: Count = 1
    """Samples that a loss sees together. Raise it if you add BatchNorm, or a loss that compares samples."""
    steps: Count = 2000
    """Updates of the generator."""
    l1_weight: float = 5.0
    """Weight in G's loss of the mean pixel distance to the target. The paper has 100."""
    adversarial_weight: float = 1.0
    """Weight in G's loss of fooling D. With 0, D is not trained."""
    lr: float = 1e-3
    """The learning rate of both networks. The paper has 2e-4, for far longer runs."""
    lr_schedule: ScheduleName = "linear"
    """How it decays to 0 over the run."""
    freeze: tuple[str, ...] = added(())
    """Layers that stay as they are, such as G.down or 'G.down.[0-2]'."""

    def __post_init__(self) -> None:
        if self.data == "flowers-sample" and not self.make_input:
            self.make_input = "grey"

    def auto_preset(self, given: Collection[str]) -> Preset | None:
        """With no --preset, the pairs pick one. In a copy whose own defaults should always hold, delete this."""
        if "generator" in given or not describe_pairs(self.data, self).is_super_resolution:
            return None
        say("The outputs are larger than the inputs, so this is --preset super-resolution, which has no U-Net.")
        return Preset("super-resolution", PRESETS["super-resolution"])


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' initial weights

    def make_generator(channels: int) -> nn.Module:
        if cfg.generator == "restorer":
            return Restorer(cfg.image_size, channels, cfg.width)
        return UNet(cfg.image_size, channels, cfg.width)

    # Refuses what can't fit, before the data is read. A pair has at least 2 channels.
    run.check_sizes(lambda: make_generator(1), sample_shape=(2, cfg.image_size, cfg.image_size))
    data = load_pairs(cfg.data, cfg.image_size, cfg, test_source=cfg.test_data)
    pairs, channels = data.stream(flip=cfg.flip), data.training.channels  # one crop and flip for both images
    adversarial = AdversarialLoss("non-saturating")

    def make_player(network: nn.Module) -> Player:
        layout_safe(network, cfg.norm_group)  # optional: quicker forms of BatchNorm, dropout and spectral norm
        optimizer = torch.optim.Adam(network.parameters(), cfg.lr, (0.5, 0.999), fused=True)
        return Player(network, optimizer, accelerator, schedule=lr_schedule(cfg.lr_schedule))

    def make_discriminator() -> nn.Module:
        if cfg.discriminator == "patch":
            return PatchDiscriminator(cfg.image_size, 2 * channels, 2 * cfg.width)
        return ProjectedDiscriminator(cfg.image_size, channels, cfg.width, norm="group")

    generator, discriminator = make_generator(channels), make_discriminator()
    fine_tune(cfg, run, G=generator, D=discriminator)  # --init-from and --freeze
    G, D = make_player(generator), make_player(discriminator)
    run.pin_backbone(D.network)  # so that scores come from another network
    evaluator = TranslationEvaluator(cfg, run, G.for_inference, *data.held_out, are_paired=True, examples=data.examples)
    run.track(data=data.training, G=G, D=D)  # what checkpoints hold

    def judge(inputs: Tensor, outputs: Tensor) -> Tensor:
        """D's logits. The paper's D sees the input too. The projected D sees only the output."""
        return D(torch.cat([inputs, outputs], dim=1) if cfg.discriminator == "patch" else outputs)

    def discriminator_loss(micro: MicroBatch) -> Tensor:
        """-log D(x, y) - log(1 - D(x, G(x))), halved as in the paper."""
        inputs, targets = micro.pairs
        return adversarial.discriminator(judge(inputs, targets), judge(inputs, G.shared(inputs))) / 2

    def generator_loss(micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """-log D(x, G(x)) + lambda |y - G(x)|. Returns the loss, and its terms to log."""
        inputs, targets = micro.pairs
        outputs = G.shared(inputs)  # reuses the pass of D's turn where it can, and its dropout masks always
        terms = {"l1": cfg.l1_weight * l1_loss(outputs, targets)}
        if cfg.adversarial_weight:
            terms["adversarial"] = cfg.adversarial_weight * adversarial.generator(judge(inputs, outputs))
        return torch.stack(list(terms.values())).sum(), terms

    for step in run.steps():
        batch = step.batch(pairs=pairs)  # this process's share of the global batch

        if cfg.adversarial_weight:
            with D.turn(batch) as micro_batches:  # G is frozen, and D steps once at the end
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        D.backward(discriminator_loss(micro))

        with G.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    loss, logged = generator_loss(micro)
                    G.backward(loss, **logged)

        if step.every(cfg.sample_every, and_last=True):
            evaluator.log_samples()
        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_score()

    run.finish(G.for_inference())
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings, PRESETS))
