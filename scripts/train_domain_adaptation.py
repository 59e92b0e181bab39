"""Adversarial domain adaptation: learn a classifier from labelled sources that works on an unlabelled target.

    accelerate launch scripts/train_domain_adaptation.py --source drawings paintings --target photos

Each step has two turns. D learns to tell the domains apart by the outputs of the task network T. Then D is frozen,
and T learns the sources' labels and to fool D. Copy this file anywhere and edit it: all it needs is `gan_common`.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from gan_common import UserError, plain_errors, say
from gan_common.adaptation import ClassShares, ShareSettings, feature_stream, with_features, with_guessed_labels
from gan_common.augment import Repaint, Warp
from gan_common.data import DomainSettings, Part, describe_domains, image_stream, load_domains
from gan_common.evaluation import AdaptationEvaluator
from gan_common.losses import class_confusion, confusion_terms, entropy_weight, outer_product
from gan_common.models import Backbone, Classifier, ClassifierTop, DomainDiscriminator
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
from gan_common.training import Batch, MicroBatch, Player, ScheduleName, Step, Stream, layout_safe, lr_schedule

PRESETS: dict[str, dict[str, Any]] = {
    "digits": {
        "channels": 3, "augment": "framed-digits", "repaint": 0.6, "steps": 4000, "lr": 3e-3, "momentum": 0.9,
        "adversarial_weight": 0.3, "mcc_weight": 1.0, "align_after": 0.65,
    },
    "small": {"backbone": "small", "align_after": 0.65},
    "photos": {
        "backbone": "dinov2-small-pooled", "frozen_backbone": True, "steps": 400, "momentum": 0.9,
        "self_training_weight": 1.0, "method": "cdan", "adversarial_weight": 0.3,
    },
}  # fmt: skip
TARGET = -1  # in a list of the domains, it comes after the sources
WARPS = {
    "digits": Warp(zoom=(0.7, 1.4), stretch=1.25, degrees=15, shift=0.06),
    "framed-digits": Warp(zoom=(0.7, 1.4), stretch=1.25, degrees=15, shift=0.06, outside="black"),
    "photos": Warp(zoom=(1.0, 1.5)),
}


@dataclass(kw_only=True)
class Settings(FineTuneSettings, ShareSettings, DomainSettings, RunSettings):
    """Adapt a classifier from labelled sources to an unlabelled target. A preset changes these defaults."""

    first_in_help = ("source", "target", "target_test")

    source: tuple[str, ...] = ()
    """One or more labelled sources. By default mnist-sample, and then the target is uci-digits-train."""
    target: str | None = None
    """The unlabelled images to adapt to. Any labels that they have are used for reporting alone."""

    method: Literal["source-only", "minimax", "inverted", "dann", "cdan"] = "inverted"
    """How T uses D. source-only is the baseline: T learns nothing from the target, whatever the weights below."""
    d_input: Literal["features", "probabilities"] = "features"
    """What D looks at. With cdan it looks at the outer product of the two."""
    adversarial_weight: float = 1.0
    """Weight of the adversarial term in T's loss. dann and cdan ramp up to it."""
    mcc_weight: float = added(0.0)
    """Weight of the confusion between classes on the target (MCC, Jin et al. 2020), which is ramped up to it."""
    self_training_weight: float = added(0.0)
    """Weight of the cross-entropy on the target, with labels that are guessed from a pretrained backbone's features."""
    match_shares: bool = True
    """Weight each class by its estimated share of the target, in D's loss and in MCC."""

    backbone: Backbone = "small"
    """small, trained from scratch; or resnet18, resnet50, dinov2-small(-pooled) or timm/NAME, pretrained."""
    frozen_backbone: bool = added(False)
    """Compute a pretrained backbone's features once, without augmentation, and train only the layers above it."""
    image_size: Annotated[int, Limits(8)] | None = None
    """By default 32 from scratch and 224 for a pretrained backbone."""
    width: Count = 32
    """Channels of the first layers of small."""
    augment: Literal["digits", "framed-digits", "photos", "none"] | None = None
    """Warps, warps on black, or crops and flips. By default digits from scratch and photos if pretrained."""
    repaint: Annotated[float, Limits(0, 1)] = added(0.0)
    """The share of the sources' images that get a random colour and texture."""

    batch_size: Count = 64
    """The target's global batch, and that of each source unless --source-batch-sizes says otherwise."""
    steps: Count = 2000
    """Updates of T."""
    lr: float = 1e-3
    """T's learning rate."""
    pretrained_lr_factor: float = 0.1
    """A pretrained backbone learns at this share of it."""
    momentum: Annotated[float, Limits(0, 0.999)] = added(0.5)
    """The first beta of T's Adam."""
    d_lr: float = 1e-3
    """D's learning rate."""
    lr_schedule: ScheduleName = "cosine"
    """How the learning rates decay to 0 over the run. They rise from 0 in its first 100 steps."""
    eval_every: int = option(500)
    """Steps between evaluations; 0 for none."""

    def auto_preset(self, given: Collection[str]) -> Preset | None:
        """With no --preset, the images pick one. In a copy whose own defaults should always hold, delete this."""
        if "backbone" in given:
            return None
        small_and_grey = [
            facts.is_small and not facts.is_colour for facts in describe_domains(self)
        ]  # the sources first
        if all(small_and_grey[: len(self.source) or 1]):
            name, reason = "digits", "The sources are small and grey"
        elif any(small_and_grey):  # repainting a source that has textures of its own would hide its shapes
            name, reason = "small", "A domain is small and grey, and a source is not"
        else:
            name, reason = "photos", "No domain is both small and grey"
        say(f"{reason}, so this is --preset {name}. Pass --preset to choose another: {', '.join(PRESETS)}.")
        return Preset(name, PRESETS[name])


class Domain(NamedTuple):
    """What T makes of one domain's images in a micro-batch."""

    logits: Tensor
    seen: Tensor  # what D looks at
    labels: Tensor  # the target's are guesses, or -1
    share: float  # the sources' shares add up to 1, and the target's is 1
    weights: Tensor | None  # of each image in D's loss


# The methods. D's logit is high for a source. With p = sigmoid(logit),
# softplus(-logit) is -log p, and softplus(logit) is -log(1 - p).


def domain_loss(D: Player, sources: list[Domain], target: Domain) -> tuple[Tensor, Tensor]:
    """D's loss, -(E_source[log p] + E_target[log(1 - p)]) / 2, and its accuracy."""
    margins = [*(D(source.seen) for source in sources), -D(target.seen)]  # above 0 where D is right
    losses, accuracies = [], []
    for domain, margin in zip([*sources, target], margins, strict=True):
        per_image = softplus(-margin) if domain.weights is None else domain.weights * softplus(-margin)
        losses.append(domain.share / 2 * per_image.mean())
        accuracies.append(domain.share / 2 * (margin > 0).to(margin.dtype).mean())
    return torch.stack(losses).sum(), torch.stack(accuracies).sum()


def minimax(D: Player, sources: list[Domain], target: Domain, ramp: float) -> Tensor:
    """T minimises E_target[log(1 - p)], as the generator of Goodfellow et al. 2014 does."""
    return -softplus(D(target.seen)).mean()


def inverted(D: Player, sources: list[Domain], target: Domain, ramp: float) -> Tensor:
    """T minimises -E_target[log p]: the target, labelled as a source (Tzeng et al. 2017)."""
    return softplus(-D(target.seen)).mean()


def dann(D: Player, sources: list[Domain], target: Domain, ramp: float) -> Tensor:
    """T maximises D's loss on both domains (Ganin et al. 2016)."""
    loss, _ = domain_loss(D, sources, target)
    return -ramp * loss


# cdan (Long et al. 2018) is dann with another input to D and a weight for each image: see what_d_sees and predict.
ADVERSARIAL_TERMS = {"minimax": minimax, "inverted": inverted, "dann": dann, "cdan": dann}


def supervised_loss(sources: list[Domain]) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted mean of the sources' cross-entropies, and each of those."""
    losses = [cross_entropy(source.logits, source.labels) for source in sources]
    total = torch.stack([source.share * loss for source, loss in zip(sources, losses, strict=True)]).sum()
    return total, {f"source_{index}_loss": loss for index, loss in enumerate(losses)}


def self_training_loss(target: Domain) -> Tensor:
    """The cross-entropy against guessed labels. An image without a guess counts as 0."""
    return cross_entropy(target.logits, target.labels, ignore_index=-1, reduction="none").mean()


def alignment_ramp(cfg: Settings, step: Step) -> float:
    """0 until --align-after, and then 2 / (1 + exp(-10 p)) - 1, of Ganin et al. 2016."""
    progress = (step.number / step.horizon - cfg.align_after) / (1 - cfg.align_after)
    return math.tanh(5 * min(max(progress, 0), 1))


def what_d_sees(cfg: Settings, logits: Tensor, features: Tensor) -> Tensor:
    if cfg.method == "cdan":
        return outer_product(logits, features)
    return features if cfg.d_input == "features" else logits.softmax(1)


def check(cfg: Settings) -> None:
    if cfg.method != "source-only" and cfg.source and not cfg.target:
        raise UserError(f"--method {cfg.method} needs a --target. Pass one, or use --method source-only.")
    if cfg.backbone == "small" and (cfg.frozen_backbone or cfg.self_training_weight):
        raise UserError("--frozen-backbone and --self-training-weight need a pretrained backbone. Use --preset small.")
    if cfg.frozen_backbone and (cfg.repaint or cfg.augment not in (None, "none")):
        raise UserError("--frozen-backbone sees each image once, so it can't augment. Pass --no-frozen-backbone.")


def main(cfg: Settings) -> None:
    accelerator = Accelerator(**accelerator_options(cfg))
    run = Run(cfg, accelerator)
    check(cfg)
    adapts, is_small = cfg.method != "source-only", cfg.backbone == "small"
    self_trains = adapts and cfg.self_training_weight > 0
    image_size = cfg.image_size or (32 if is_small else 224)
    augment = cfg.augment or ("digits" if is_small else "photos")
    # Refuses what can't fit, before the data is read.
    run.check_sizes(lambda: Classifier(["a", "b"], cfg.backbone, image_size, 3, cfg.width), (1, image_size, image_size))

    domains = load_domains(cfg, image_size, cfg.batch_size)
    classifier = Classifier(domains.classes, cfg.backbone, image_size, domains.channels, cfg.width)
    classifier.load_pretrained()
    if cfg.frozen_backbone or cfg.self_training_weight:
        domains = with_features(run, domains, classifier.backbone)
    if self_trains:
        domains = with_guessed_labels(domains, abstain=True)
        adapts = self_trains = bool(domains.target and domains.target.labels.max() >= 0)  # or else adapting may hurt

    def stream(part: Part, batch_size: int, repaint: float = 0.0) -> Stream:
        if cfg.frozen_backbone:
            return feature_stream(part, batch_size)
        changes: dict[str, Any] = {"flip": augment == "photos", "warp": WARPS.get(augment), "repaint": Repaint(repaint)}
        return image_stream(part.data, rows=part.rows, paired_with=part.labels, batch_size=batch_size, **changes)

    sizes = domains.batch_sizes
    source_streams = [stream(part, size, cfg.repaint) for part, size in zip(domains.sources, sizes, strict=True)]
    target_streams = [stream(domains.target, cfg.batch_size)] if domains.target else []
    shares = [weight / sum(domains.weights) for weight in domains.weights] + [1.0]

    def make_player(network: nn.Module, groups: list[dict[str, Any]], momentum: float = 0.5) -> Player:
        layout_safe(network, cfg.norm_group)  # optional: quicker forms of BatchNorm, dropout and spectral norm
        optimizer = torch.optim.Adam(groups, betas=(momentum, 0.999), fused=True)
        return Player(network, optimizer, accelerator, schedule=lr_schedule(cfg.lr_schedule, warmup_steps=100))

    task_network = ClassifierTop(classifier) if cfg.frozen_backbone else classifier
    example = what_d_sees(cfg, torch.ones(1, len(domains.classes)), torch.ones(1, classifier.feature_size))
    discriminator = DomainDiscriminator(example.shape[1])
    fine_tune(cfg, run, T=task_network, D=discriminator)  # --init-from and --freeze

    groups = [{"params": [*classifier.neck.parameters(), *classifier.head.parameters()], "lr": cfg.lr}]
    if not cfg.frozen_backbone:
        backbone_lr = cfg.lr if is_small else cfg.lr * cfg.pretrained_lr_factor
        groups.append({"params": classifier.backbone.parameters(), "lr": backbone_lr})
    T = make_player(task_network, groups, cfg.momentum)
    D = make_player(discriminator, [{"params": discriminator.parameters(), "lr": cfg.d_lr}])
    evaluator = AdaptationEvaluator(run, domains, T, whole=classifier if cfg.frozen_backbone else None)
    run.track(domains=domains, task=T, D=D)
    class_shares = None
    if adapts and cfg.match_shares:
        class_shares = ClassShares(domains, cfg.batch_size, accelerator.device)
        run.track(class_shares=class_shares)

    def global_mean(of_logits: Callable[[Tensor], Tensor], batch: Batch, domain: int) -> Tensor:
        """Over a domain's global batch. A micro-batch's own mean would make the run depend on the layout."""

        def per_image(micro: MicroBatch) -> Tensor:
            images, _ = (micro.sources + micro.targets)[domain]
            logits, _ = T.shared(images)
            return of_logits(logits)

        return batch.mean(per_image)

    def predict(inputs: list[tuple[Tensor, Tensor]], mean_trust: list[Tensor]) -> list[Domain]:
        """T.shared lets one pass serve both turns where it can."""
        predictions = []
        for index, (images, labels) in enumerate(inputs):
            logits, features = T.shared(images)
            weights = entropy_weight(logits) / mean_trust[index] if mean_trust else None  # cdan trusts sure predictions
            if class_shares and index < len(source_streams):  # D sees the sources with the target's class shares
                weights = class_shares.weights[labels] if weights is None else weights * class_shares.weights[labels]
            predictions.append(Domain(logits, what_d_sees(cfg, logits, features), labels, shares[index], weights))
        return predictions

    def task_loss(
        micro: MicroBatch, ramp: float, mean_trust: list[Tensor], mean_confusion: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The sources' cross-entropy, plus the terms on the target that are on. Also returns each part, to log."""
        predictions = predict(micro.sources + (micro.targets if ramp or self_trains else []), mean_trust)
        sources, target = predictions[: len(micro.sources)], predictions[TARGET]
        loss, parts = supervised_loss(sources)
        if ramp:
            parts["adversarial"] = ADVERSARIAL_TERMS[cfg.method](D, sources, target, ramp)
            loss = loss + cfg.adversarial_weight * parts["adversarial"]
        if mean_confusion is not None:
            class_weights = class_shares.weights if class_shares else None
            parts["mcc"] = class_confusion(confusion_terms(target.logits), mean_confusion, class_weights)
            loss = loss + ramp * cfg.mcc_weight * parts["mcc"]
        if self_trains:
            parts["self_training"] = self_training_loss(target)
            loss = loss + cfg.self_training_weight * parts["self_training"]
        return loss, parts

    def discriminator_turn(batch: Batch) -> list[Tensor]:
        """T is frozen, and D steps once at the end. Returns cdan's mean trust in each domain, for T's turn."""
        with D.turn(batch) as micro_batches:
            if class_shares:
                class_shares.update(batch, T)
            trusted = range(len(shares)) if cfg.method == "cdan" else ()
            mean_trust = [global_mean(entropy_weight, batch, domain) for domain in trusted]
            for micro in micro_batches:
                with accelerator.accumulate(D.model):
                    *sources, target = predict(micro.sources + micro.targets, mean_trust)
                    loss, accuracy = domain_loss(D, sources, target)
                    D.backward(loss, accuracy=accuracy)
        return mean_trust

    for step in run.steps(domains.batch_sizes):
        batch = step.batch(sources=source_streams, targets=target_streams)  # this process's share of each domain's
        mean_trust = discriminator_turn(batch) if domains.target else []  # with source-only, D only watches

        ramp = alignment_ramp(cfg, step) if adapts else 0.0
        with T.turn(batch) as micro_batches:
            mean_confusion = global_mean(confusion_terms, batch, TARGET) if ramp and cfg.mcc_weight else None
            for micro in micro_batches:
                with accelerator.accumulate(T.model):
                    loss, parts = task_loss(micro, ramp, mean_trust, mean_confusion)
                    T.backward(loss, **parts)

        if step.every(cfg.eval_every, and_last=True):
            evaluator.log_scores()

    # The last model, because picking the best would use the target's labels.
    run.finish(evaluator.classifier(), score="source_accuracy")
    accelerator.end_training()


if __name__ == "__main__":
    with plain_errors():
        main(parse_settings(Settings, PRESETS))
