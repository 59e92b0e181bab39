"""Adversarial domain adaptation: learn a classifier from labelled sources that works on an unlabelled target.

    accelerate launch scripts/train_domain_adaptation.py --source drawings paintings --target photos --backbone resnet18

Each step has two turns. D learns to tell the domains apart by the outputs of the task network T. Then D is frozen,
and T learns the sources' labels and to fool D. Copy this file anywhere and edit it: all it needs is `gan_common`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from gan_common import UserError, plain_errors
from gan_common.augment import Warp
from gan_common.data import DomainSettings, image_stream, load_domains
from gan_common.evaluation import AdaptationEvaluator
from gan_common.losses import entropy_weight, weighted_mean
from gan_common.models import Backbone, Classifier, DomainDiscriminator
from gan_common.run import Count, Limits, Run, RunSettings, accelerator_options, option, parse_settings
from gan_common.training import MicroBatch, Player, ScheduleName, Step, layout_safe, lr_schedule


@dataclass(kw_only=True)
class Settings(DomainSettings, RunSettings):
    """Adapt a classifier from labelled sources to an unlabelled target."""

    method: Literal["source-only", "minimax", "inverted", "dann", "cdan"] = "inverted"
    """How T uses D. With source-only it does not, and the target is optional."""
    d_input: Literal["features", "probabilities"] = "features"
    """What D looks at. With cdan it looks at the outer product of the two."""
    adversarial_weight: float = 1.0
    """Weight of the adversarial term in T's loss. dann and cdan ramp up to it."""

    backbone: Backbone = "small"
    """A small network for digits, trained from scratch, or a ResNet pretrained on ImageNet."""
    image_size: Annotated[int, Limits(8)] | None = None
    """By default 32 for the small backbone and 224 for a ResNet."""
    width: Count = 32
    """Channels of the small backbone's first layers."""
    augment: Literal["digits", "photos", "none"] | None = None
    """Random warps, or random crops and flips. By default digits for the small backbone and photos for a ResNet."""

    steps: Count = 2000
    """Updates of T."""
    lr: float = 1e-3
    """T's learning rate."""
    pretrained_lr_factor: float = 0.1
    """A pretrained backbone learns at this share of it."""
    d_lr: float = 1e-3
    """D's learning rate."""
    lr_schedule: ScheduleName = "cosine"
    """How the learning rates decay to 0 over the run."""
    eval_every: int = option(500)
    """Steps between evaluations; 0 for none."""


Outputs = list[tuple[Tensor, Tensor]]  # T's logits and features

WARPS = {"digits": Warp(zoom=(0.7, 1.4), stretch=1.25, degrees=15, shift=0.06), "photos": Warp(zoom=(1.0, 1.5))}


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)
    is_small = cfg.backbone == "small"
    image_size = cfg.image_size or (32 if is_small else 224)
    augment = cfg.augment or ("digits" if is_small else "photos")

    domains = load_domains(cfg, image_size, cfg.batch_size)
    if domains.target is None and cfg.method != "source-only":
        raise UserError(f"--method {cfg.method} needs a --target. Pass one, or use --method source-only.")
    flip, warp = augment == "photos", WARPS.get(augment)
    sources = [
        image_stream(part.data, flip=flip, warp=warp, rows=part.rows, paired_with=part.labels, batch_size=size)
        for part, size in zip(domains.sources, domains.batch_sizes, strict=True)
    ]
    targets = [image_stream(part.data, flip=flip, warp=warp, rows=part.rows) for part in [domains.target] if part]

    def player(network: nn.Module, groups: list[dict[str, Any]]) -> Player:
        layout_safe(network, cfg.norm_group).to(accelerator.device).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(groups, betas=(0.5, 0.999), fused=True)
        return Player(network, optimizer, accelerator, schedule=lr_schedule(cfg.lr_schedule, warmup_steps=100))

    classifier = Classifier(domains.classes, cfg.backbone, image_size, domains.channels, cfg.width)
    classifier.load_pretrained()
    top = {"params": [*classifier.neck.parameters(), *classifier.head.parameters()], "lr": cfg.lr}
    backbone = {
        "params": classifier.backbone.parameters(),
        "lr": cfg.lr * (1 if is_small else cfg.pretrained_lr_factor),
    }
    T = player(classifier, [top, backbone])

    example = d_view(cfg, torch.ones(1, len(domains.classes)), torch.ones(1, classifier.feature_size))
    discriminator = DomainDiscriminator(example.shape[1])
    D = player(discriminator, [{"params": discriminator.parameters(), "lr": cfg.d_lr}])

    evaluator = AdaptationEvaluator(run, domains, T)
    run.track(domains=domains, task=T, D=D)

    for step in run.steps(domains.batch_sizes):
        batch = step.batch(sources=sources, targets=targets)  # this process's share of every domain's batch
        mean_weights = None

        if targets:  # with source-only, D only watches
            with D.turn(batch) as micro_batches:  # T is frozen, and D steps once at the end
                if cfg.method == "cdan":  # its weights are scaled to a mean of 1 over each domain's global batch
                    mean_weights = batch.mean(lambda micro: domain_mean_weights(T, micro))
                for micro in micro_batches:
                    with accelerator.accumulate(D.model):
                        outputs = [T.shared(images) for images in images_of(micro)]
                        verdicts = [D(d_view(cfg, *output)) for output in outputs]
                        d_loss = domain_loss(verdicts, outputs, domains.weights, mean_weights)
                        D.backward(d_loss, accuracy=domain_accuracy(verdicts, domains.weights))

        with T.turn(batch) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(T.model):
                    outputs = [T.shared(images) for images, _ in micro.sources]  # the passes of D's turn, if it can
                    losses = [
                        cross_entropy(logits, labels)
                        for (logits, _), (_, labels) in zip(outputs, micro.sources, strict=True)
                    ]
                    logged = {f"source_{index}_loss": loss for index, loss in enumerate(losses)}
                    task_loss = weighted_mean(losses, domains.weights)
                    if cfg.method != "source-only":
                        outputs += [T.shared(images) for images in micro.targets]
                        logged["adversarial"] = adversarial_term(cfg, D, outputs, domains.weights, mean_weights, step)
                        task_loss = task_loss + cfg.adversarial_weight * logged["adversarial"]
                    T.backward(task_loss, **logged)

        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_scores()

    run.finish(evaluator.classifier())  # the last model: picking the best would use the target's labels
    accelerator.end_training()


def images_of(micro: MicroBatch) -> list[Tensor]:
    """Here and below, a list has an entry for each source and then one for the target."""
    return [images for images, _ in micro.sources] + micro.targets


def d_view(cfg: Settings, logits: Tensor, features: Tensor) -> Tensor:
    if cfg.method == "cdan":  # Long et al. 2018
        return (logits.detach().softmax(1)[:, :, None] * features[:, None, :]).flatten(1)
    return features if cfg.d_input == "features" else logits.softmax(1)


def domain_mean_weights(T: Player, micro: MicroBatch) -> Tensor:
    return torch.stack([entropy_weight(T.shared(images)[0]).mean() for images in images_of(micro)])[None]


def domain_loss(
    verdicts: list[Tensor], outputs: Outputs, source_weights: list[float], mean_weights: Tensor | None
) -> Tensor:
    """D's cross-entropy, with the sources as 1 and the target as 0, each side counting half."""
    losses = [*(softplus(-verdict) for verdict in verdicts[:-1]), softplus(verdicts[-1])]
    if mean_weights is not None:
        losses = [
            loss * entropy_weight(logits) / mean
            for loss, (logits, _), mean in zip(losses, outputs, mean_weights, strict=True)
        ]
    return (weighted_mean([loss.mean() for loss in losses[:-1]], source_weights) + losses[-1].mean()) / 2


def domain_accuracy(verdicts: list[Tensor], source_weights: list[float]) -> Tensor:
    called_source = [(verdict > 0).to(verdict.dtype).mean() for verdict in verdicts]
    return (weighted_mean(called_source[:-1], source_weights) + 1 - called_source[-1]) / 2


def adversarial_term(
    cfg: Settings, D: Player, outputs: Outputs, source_weights: list[float], mean_weights: Tensor | None, step: Step
) -> Tensor:
    if cfg.method == "minimax":  # minus D's loss on the target
        return -softplus(D(d_view(cfg, *outputs[-1]))).mean()
    if cfg.method == "inverted":  # the target, labelled as a source (Tzeng et al. 2017)
        return softplus(-D(d_view(cfg, *outputs[-1]))).mean()
    ramp = math.tanh(5 * min(step.number / step.horizon, 1))  # 2 / (1 + exp(-10 p)) - 1, of Ganin et al. 2016
    return -ramp * domain_loss([D(d_view(cfg, *output)) for output in outputs], outputs, source_weights, mean_weights)


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings))
