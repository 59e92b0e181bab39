"""Domain adaptation for segmentation: learn from a source that has masks, for a target that has none.

    accelerate launch scripts/train_segmentation_adaptation.py --source day --source-masks day_masks --target dusk
    python scripts/predict.py runs/my-run new_images --output-dir masks

Each step has two turns. D learns to tell the domains apart by the maps that the segmenter T makes of them. Then D is
frozen, and T learns the source's masks, to fool D, and its own sure guesses on the target.
Copy this file anywhere and edit it: all it needs is `gan_common`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from gan_common import plain_errors
from gan_common.data import IGNORED, SegmentationSettings, load_segmentation
from gan_common.evaluation import SegmentationEvaluator
from gan_common.models import MapDiscriminator, Segmenter
from gan_common.run import (
    Count,
    FineTuneSettings,
    Limits,
    Preset,
    Run,
    RunSettings,
    accelerator_options,
    fine_tune,
    option,
    parse_settings,
)
from gan_common.training import MicroBatch, Player, ScheduleName, Step, Stream, layout_safe, lr_schedule

PRESETS: dict[str, dict[str, Any]] = {
    "photos": {"backbone": "resnet18"},  # the defaults below
    "small": {"backbone": "small", "image_size": 48, "crop": 1.0, "width": 24, "steps": 300},  # downloads nothing
}
SURE = 0.6  # the probability from which T's guess at a pixel is learned from


@dataclass(kw_only=True)
class Settings(FineTuneSettings, SegmentationSettings, RunSettings):
    """Adapt a segmenter from a source that has masks to a target that has none."""

    first_in_help = ("source", "source_masks", "target")

    method: Literal["source-only", "outputs", "entropy"] = "entropy"
    """What D looks at. source-only is the baseline: T learns nothing from the target, whatever the weights below."""
    adversarial_weight: float = 0.05
    """Weight in T's loss of fooling D, which is ramped up to it. With 0, D is not trained."""
    self_training_weight: float = 1.0
    """Weight of learning from T's own guesses on the target, which begins after a third of the run."""
    match_tones: Annotated[float, Limits(0, 0.99)] = 0.75
    """How far to bring the target's histograms to the source's, with a fixed curve for each channel."""
    class_balance: Annotated[float, Limits(0, 1)] = 0.5
    """A pixel weighs as its class's share to minus this power: 0 treats pixels alike, and 1 classes."""

    backbone: Literal["small", "resnet18", "resnet50"] = "resnet18"
    """small, trained from scratch; or a pretrained ResNet."""
    width: Count = 48
    """Channels of the decoder, and of the first stage of small."""
    crop: Annotated[float, Limits(0, 1)] = 0.5
    """The side of the random crops that are trained on, as a share of the shorter side. 1 keeps images whole."""
    flip: bool = True
    """Mirror images at random. Turn it off if left and right are different classes."""

    batch_size: Count = 8
    """The target's global batch, and the source's unless --source-batch-size says otherwise."""
    norm_group: Count = 1
    """Samples that a loss sees together. Raise it if you add BatchNorm, or a loss that compares samples."""
    source_batch_size: Count | None = None
    """The source's global batch."""
    steps: Count = 1000
    """Updates of T."""
    lr: float = 3e-3
    """T's learning rate."""
    pretrained_lr_factor: float = 0.1
    """A pretrained backbone learns at this share of it."""
    d_lr: float = 1e-3
    """D's learning rate."""
    lr_schedule: ScheduleName = "cosine"
    """How the learning rates decay to 0 over the run. They rise from 0 in its first 20 steps."""
    eval_every: int = option(500)
    """Steps between scores and pictures; 0 for none."""
    freeze: tuple[str, ...] = ()
    """Layers that stay as they are, such as T.backbone."""

    def auto_preset(self, given: Collection[str]) -> Preset | None:
        """The bundled scenes get the small recipe."""
        return None if self.source else Preset("small", PRESETS["small"])


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)  # seeds the networks' initial weights
    check_sizes(cfg, run)  # refuses what can't fit, before the data is read
    data = load_segmentation(cfg)
    adapts = cfg.method != "source-only"
    has_adversary = adapts and cfg.adversarial_weight > 0

    curves = data.tone_curves(cfg.match_tones) if adapts else []
    segmenter = Segmenter(data.classes, cfg.backbone, data.size, cfg.channels, cfg.width, curves)
    segmenter.load_pretrained()
    discriminator = MapDiscriminator(len(data.classes))
    fine_tune(cfg, run, T=segmenter, D=discriminator)  # --init-from and --freeze

    def make_player(network: torch.nn.Module, groups: list[dict[str, Any]], momentum: float) -> Player:
        layout_safe(network, cfg.norm_group)  # optional: quicker forms of BatchNorm, dropout and spectral norm
        optimizer = torch.optim.Adam(groups, betas=(momentum, 0.999), fused=True)
        return Player(network, optimizer, accelerator, schedule=lr_schedule(cfg.lr_schedule, warmup_steps=20))

    backbone_lr = cfg.lr if cfg.backbone == "small" else cfg.lr * cfg.pretrained_lr_factor
    decoder = {"params": segmenter.decoder.parameters(), "lr": cfg.lr}
    T = make_player(segmenter, [decoder, {"params": segmenter.backbone.parameters(), "lr": backbone_lr}], 0.9)
    D = make_player(discriminator, [{"params": discriminator.parameters(), "lr": cfg.d_lr}], 0.5)
    evaluator = SegmentationEvaluator(run, data, T)
    run.track(**data.training_sets, task=T, D=D)  # what checkpoints hold

    def sources(batch_size: int) -> Stream:
        """T takes the target's images as they are, so the source's get the target's tones."""
        return data.source_stream(cfg.crop, flip=cfg.flip, batch_size=batch_size, recolour=segmenter.tones.undo)

    streams = {"source": sources(cfg.source_batch_size or cfg.batch_size)}
    if adapts:
        streams |= {"target": data.target_stream(cfg.crop, flip=cfg.flip), "patches": sources(cfg.batch_size)}
    weights = class_weights(torch.tensor(data.shares.tolist()), cfg.class_balance).to(accelerator.device)

    def discriminator_loss(micro: MicroBatch) -> Tensor:
        """-log D(T(source)) - log(1 - D(T(target))), halved. T.shared lets one pass serve both turns where it can."""
        source, target = (D(what_d_sees(T.shared(images), cfg.method)) for images in (micro.source[0], micro.target))
        return (softplus(-source).mean() + softplus(target).mean()) / 2

    def task_terms(micro: MicroBatch, counted_per_image: Tensor, step: Step) -> dict[str, Tensor]:
        """T's loss is their sum: the source's cross-entropy, -lambda log D(T(target)), and self-training."""
        images, labels = micro.source
        terms = {"source_loss": summed_cross_entropy(T.shared(images), labels, weights).mean() / counted_per_image}
        progress = step.number / step.horizon
        trusts_itself = adapts and cfg.self_training_weight > 0 and progress > 1 / 3
        if has_adversary or trusts_itself:
            target_logits = T.shared(micro.target)
        if has_adversary:
            fooling = softplus(-D(what_d_sees(target_logits, cfg.method))).mean()
            terms["adversarial"] = cfg.adversarial_weight * math.tanh(5 * progress) * fooling
        if trusts_itself:
            loss = self_training_loss(T, micro, target_logits.detach(), weights, covers_top=step.number % 2 == 0)
            terms["self_training"] = cfg.self_training_weight * loss
        return terms

    for step in run.steps([cfg.source_batch_size or cfg.batch_size]):
        batch = step.batch(**streams)  # this process's share of each stream's global batch

        if has_adversary:
            with D.turn(batch) as micro_batches:  # T is frozen, and D steps once at the end
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        D.backward(discriminator_loss(micro))

        # Over the global batch. With a micro-batch's own count, its few labelled pixels would weigh too much.
        counted_per_image = batch.mean(lambda micro: (micro.source[1] != IGNORED).sum((1, 2))).clamp(min=1e-8)
        with T.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(T.model):
                    terms = task_terms(micro, counted_per_image, step)
                    T.backward(torch.stack(list(terms.values())).sum(), **terms)

        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_score()
            evaluator.log_samples()

    run.finish(evaluator.network(), score="target_miou")  # the last model: picking the best would use the test masks
    accelerator.end_training()


def check_sizes(cfg: Settings, run: Run) -> None:
    of_the_source = cfg.source_image_size or cfg.image_size, cfg.source_batch_size
    for size, batch_size in (of_the_source, (cfg.image_size, cfg.batch_size)):
        shape = (cfg.channels, size, size) if isinstance(size, int) else (cfg.channels, *size)
        run.check_sizes(lambda: Segmenter(["0", "1"], cfg.backbone, width=cfg.width), shape, batch_size)


def what_d_sees(logits: Tensor, method: str) -> Tensor:
    """The class probabilities p (Tsai et al. 2018), or each class's part of the entropy, -p log p (Vu et al. 2019)."""
    probabilities = logits.softmax(1)
    return probabilities if method == "outputs" else -probabilities * logits.log_softmax(1)


def self_training_loss(T: Player, micro: MicroBatch, logits: Tensor, weights: Tensor, covers_top: bool) -> Tensor:
    """A patch of the source covers half of each target image, and T keeps to its guesses (Tranheden et al. 2020)."""
    patches, patch_labels = micro.patches
    height, width = map(min, patches.shape[2:], micro.target.shape[2:])
    half = (..., slice(height // 2), slice(width)) if covers_top else (..., slice(height), slice(width // 2))
    confidence, guesses = logits.softmax(1).max(1)
    guesses, mixed = guesses.where(confidence > SURE, IGNORED), micro.target.clone()
    guesses[half], mixed[half] = IGNORED, patches[half]
    mixed_logits = T(mixed)
    on_target = summed_cross_entropy(mixed_logits, guesses)  # class weights would let the rare classes spread
    on_patches = summed_cross_entropy(mixed_logits[half], patch_labels[half], weights)
    return (on_target + on_patches).mean() / guesses[0].numel()


def summed_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each image, the sum over its pixels. They go in as a list, since CUDA can't repeat the loss of a 2-D map."""
    rows = logits.movedim(1, -1).flatten(0, 2)
    per_pixel = cross_entropy(rows, labels.flatten(), weights, ignore_index=IGNORED, reduction="none")
    return per_pixel.view(len(labels), -1).sum(1)


def class_weights(shares: Tensor, balance: float) -> Tensor:
    """Their mean over the source's pixels is 1. The floor keeps a few stray pixels from weighing thousands."""
    weights = shares.clamp(min=1e-3) ** -balance
    return weights / (weights * shares).sum()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings, PRESETS))
