"""Unpaired image translation: CycleGAN (Zhu et al. 2017).

    accelerate launch scripts/train_cyclegan.py --data-a horses --data-b zebras
    accelerate launch scripts/train_cyclegan.py --data-a horse2zebra    # a folder with trainA and trainB
    python scripts/translate.py runs/my-run my_horses

With no data it turns the bundled daisies into sunflowers. Copy this file anywhere and edit it.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from gan_common import plain_errors
from gan_common.data import Crops, CropSettings, load_crops
from gan_common.evaluation import EvalSettings, TranslationEvaluator
from gan_common.losses import AdversarialLoss
from gan_common.models import Both, PatchDiscriminator, ProjectedDiscriminator, ResidualTranslator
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
from gan_common.training import (
    HistoryPool,
    MicroBatch,
    Player,
    ScheduleName,
    keyed_rng,
    layout_safe,
    lr_schedule,
    positions,
)

PRESETS: dict[str, dict[str, Any]] = {
    # The defaults.
    "photos": {"discriminator": "projected", "cycle_weight": 1.0, "identity_weight": 0.0, "batch_size": 8},
    # From scratch: it downloads nothing, and needs hours.
    "paper": {"discriminator": "patch", "cycle_weight": 10.0, "identity_weight": 5.0},
}


@dataclass(kw_only=True)
class Settings(FineTuneSettings, EvalSettings, CropSettings, RunSettings):
    """Train a CycleGAN."""

    first_in_help = ("data_a", "data_b", "image_size")

    data_a: str = "flowers-sample"
    """The images of one kind: a folder, an archive, a parquet file or a Hub dataset id."""
    data_b: str | None = None
    """The images of the other kind. By default, both kinds are classes of --data-a."""
    class_a: str | None = None
    """The class of --data-a to use. With one source it is A by default, as in trainA."""
    class_b: str | None = None
    """The class of the other kind. With one source it is B by default."""
    test_data: str | tuple[str, str] | None = option(None)
    """Held-out images: a source for each kind, or one that has both classes. By default the test split, or a fifth."""
    image_size: Annotated[int, Limits(16)] = 64
    """The side of the random crops that are trained on."""
    flip: bool = True
    """Mirror images at random."""
    width: Count = 16
    """Channels next to the image in the generators, and half of the discriminators'. The paper has 64."""
    blocks: Count = 3
    """Residual blocks in each generator. The paper has 9 at 256 px."""
    discriminator: Literal["patch", "projected"] = "projected"
    """The paper's, or small heads on a frozen ResNet-18, which learn what photographs look like far sooner."""

    batch_size: Count = 8
    """The global batch: images of each kind per update, over all processes and accumulation steps."""
    norm_group: Count = 1
    """Samples that a loss sees together. Raise it if you add BatchNorm, or a loss that compares samples."""
    steps: Count = 2000
    """Updates of the generators."""
    cycle_weight: float = 1.0
    """Weight of the mean pixel distance from an image to its translation there and back."""
    identity_weight: float = 0.0
    """Weight of the identity loss: a generator should not change an image that is of its output's kind already."""
    pool_size: int = 50
    """Earlier fakes that the discriminators are shown again; 0 for none."""
    lr: float = 1e-3
    """The learning rate of all networks. The paper has 2e-4, for far longer runs."""
    lr_schedule: ScheduleName = "linear"
    """How it decays to 0 over the run."""
    freeze: tuple[str, ...] = added(())
    """Layers that stay as they are, such as G.first.main.0. G.first goes from A to B, and G.second back."""


def load_both(cfg: Settings) -> tuple[Crops, Crops]:
    class_a, class_b = cfg.class_a, cfg.class_b
    if not cfg.data_b:  # both kinds are classes of one source
        usual_a, usual_b = ("daisy", "sunflowers") if cfg.data_a == "flowers-sample" else ("A", "B")
        class_a, class_b = class_a or usual_a, class_b or usual_b
    reading = replace(cfg, channels=cfg.channels or 3)  # one kind may be grey and the other not
    load = partial(load_crops, size=cfg.image_size, settings=reading)
    data_b = cfg.data_b or cfg.data_a
    if isinstance(cfg.test_data, str):  # both kinds are classes of it
        return (
            load(cfg.data_a, only_class=class_a, test_source=cfg.test_data, test_class=class_a or "A"),
            load(data_b, only_class=class_b, test_source=cfg.test_data, test_class=class_b or "B"),
        )
    test_a, test_b = cfg.test_data or (None, None)
    return load(cfg.data_a, only_class=class_a, test_source=test_a), load(
        data_b, only_class=class_b, test_source=test_b
    )


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' initial weights
    size, channels = cfg.image_size, cfg.channels or 3

    def make_generator() -> nn.Module:
        return ResidualTranslator(size, channels, cfg.width, cfg.blocks)

    # Refuses what can't fit, before the data is read. A sample is an image of each kind.
    run.check_sizes(make_generator, sample_shape=(2 * channels, size, size))
    a, b = load_both(cfg)
    streams = {"a": a.stream(flip=cfg.flip), "b": b.stream(flip=cfg.flip), "place": positions()}
    adversarial = AdversarialLoss("least-squares")

    def make_player(network: nn.Module) -> Player:
        layout_safe(network, cfg.norm_group)
        optimizer = torch.optim.Adam(network.parameters(), cfg.lr, (0.5, 0.999), fused=True)
        return Player(network, optimizer, accelerator, schedule=lr_schedule(cfg.lr_schedule))

    def make_discriminator() -> nn.Module:
        if cfg.discriminator == "patch":
            return PatchDiscriminator(size, channels, 2 * cfg.width)
        return ProjectedDiscriminator(size, channels, cfg.width, norm="group")

    # G(a, b) translates a into the kind b, and b into the kind a. D(a, b) judges one image of each kind.
    generators = Both(make_generator(), make_generator())
    discriminators = Both(make_discriminator(), make_discriminator())
    fine_tune(cfg, run, G=generators, D=discriminators)  # --init-from and --freeze
    G, D = make_player(generators), make_player(discriminators)
    run.pin_backbone(D.network)  # so that scores come from another network
    run.note_inputs(generators.second, b.training)  # the first takes the first data that is tracked
    pool = HistoryPool(cfg.pool_size)
    run.track(a=a.training, b=b.training, G=G, D=D, pool=pool)  # what checkpoints hold

    def a_to_b() -> nn.Module:
        return G.for_inference().get_submodule("first")

    def b_to_a() -> nn.Module:
        return G.for_inference().get_submodule("second")

    make_evaluator = partial(TranslationEvaluator, cfg, run, are_paired=False)
    evaluators = [
        make_evaluator(a_to_b, a.held_out[0], b.held_out[0], name="a_to_b", examples=a.examples),
        make_evaluator(b_to_a, b.held_out[0], a.held_out[0], name="b_to_a", examples=b.examples),
    ]

    def discriminator_loss(micro: MicroBatch, fakes: Tensor) -> Tensor:
        """((D(real) - 1)^2 + D(fake)^2) / 2 for each kind. The least-squares loss has the half in it."""
        fake_b, fake_a = fakes.unbind(1)
        (on_real_a, on_real_b), (on_fake_a, on_fake_b) = D(micro.a, micro.b), D(fake_a, fake_b)
        return adversarial.discriminator(on_real_a, on_fake_a) + adversarial.discriminator(on_real_b, on_fake_b)

    def generator_loss(micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """(D(fake) - 1)^2 + lambda |back - real| + mu |same - real|, for each kind. Also returns the terms, to log."""
        fake_b, fake_a = G.shared(micro.a, micro.b)  # reuses the pass of D's turn where it can
        back_b, back_a = G(fake_a, fake_b)
        on_fake_a, on_fake_b = D(fake_a, fake_b)
        fooling = adversarial.generator(on_fake_a) + adversarial.generator(on_fake_b)
        terms = {
            "adversarial": 2 * fooling,  # undoes the half, which the paper has only in D's loss
            "cycle": cfg.cycle_weight * (l1_loss(back_a, micro.a) + l1_loss(back_b, micro.b)),
        }
        if cfg.identity_weight:
            same_b, same_a = G(micro.b, micro.a)
            terms["identity"] = cfg.identity_weight * (l1_loss(same_a, micro.a) + l1_loss(same_b, micro.b))
        return torch.stack(list(terms.values())).sum(), terms

    for step in run.steps():
        batch = step.batch(**streams)  # this process's share of the global batch

        with D.turn(batch) as micro_batches:  # G is frozen, and D steps once at the end
            # Every process passes the whole global batch through the pool, and then takes its own rows.
            new_fakes = batch.gather(lambda micro: torch.stack(G.shared(micro.a, micro.b), dim=1))
            fakes = pool.exchange(new_fakes, keyed_rng(cfg.seed, step.number, "pool"))
            for micro in micro_batches:
                with accelerator.accumulate(D.model):
                    D.backward(discriminator_loss(micro, fakes[micro.place]))

        with G.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(G.model):
                    loss, logged = generator_loss(micro)
                    G.backward(loss, **logged)

        for evaluator in evaluators:
            if step.every(cfg.sample_every, and_last=True):
                evaluator.log_samples()
            if step.every(cfg.eval_every, and_last=True):
                evaluator.log_score()

    run.export("b-to-a", b_to_a())
    run.finish(a_to_b())
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings, PRESETS))
