"""The cases of the adaptation script, and a hand-coded update for each method."""

import math
import zlib

import numpy as np
import torch
from torch.nn import functional as F

from equivalence import plain
from equivalence.edited import MaskedDropout
from gan_common.augment import Repaint
from gan_common.data import load_domains, load_images
from gan_common.models import Classifier, DomainDiscriminator
from train_domain_adaptation import WARPS, Settings, main

__all__ = ["Settings", "main"]

FLAGS = (
    "--backbone small --width 2 --batch-size 8 --norm-group 2 --image-size 12 --steps 5 --log-every 1 --eval-every 0"
)
FLAGS += " --lr 0.2 --d-lr 0.2 --align-after 0.25 --source {pictures}"
_TARGET = "--target {pictures}/c"
_THREE = "{pictures} {pictures} --source-batch-sizes 16 8 24 --source-image-sizes 8 12 16 --source-weights 1 0.5 3"
CASES = {
    "source-only": f"{_THREE} --method source-only",
    "minimax": f"{_TARGET} --method minimax --augment none --adversarial-weight 0.5",
    "inverted": f"{_TARGET} --method inverted --d-input probabilities --augment photos",
    "dann": f"{_THREE} {_TARGET} --method dann --align-after 0",
    "cdan": f"{_TARGET} --method cdan --no-match-shares",
    "cdan-three-sources": f"{_THREE} {_TARGET} --method cdan --batch-size 16",
    "mcc": f"{_THREE} {_TARGET} --method dann --mcc-weight 0.7 --momentum 0.9",
    "repainted": f"{_TARGET} --augment framed-digits --repaint 0.5 --method cdan --mcc-weight 0.7",
}


def papers_mcc(logits, class_weights=1):
    """With the whole matrix, as Jin et al. 2020 write it. The weights have a mean of 1."""
    soft = (logits / 2.5).softmax(1)
    weights = 1 + (-torch.distributions.Categorical(soft.detach()).entropy()).exp()
    matrix = soft.T @ torch.diag(len(soft) * weights / weights.sum()) @ soft
    matrix = matrix / matrix.sum(1, keepdim=True)
    return (class_weights * (matrix.sum(1) - matrix.diag())).mean()


def target_over_source_shares(confusion, predicted_in_target, of_sources):
    """From the whole matrix of true by predicted classes, with each class against the rest."""
    true, predicted = confusion.sum(1), confusion.sum(0)
    gaps = confusion.diag() / true - (predicted - confusion.diag()) / (1 - true)
    shares = (of_sources + (predicted_in_target - predicted) / gaps.clamp(min=0.1)).relu()
    return shares / shares.sum() / of_sources


def reference(cfg):
    count, sizes = len(cfg.source), [*(cfg.source_batch_sizes or [cfg.batch_size]), cfg.batch_size]
    shares = np.array(cfg.source_weights or [1.0]) / sum(cfg.source_weights or [1.0])
    sources = [load_images(name, size) for name, size in zip(cfg.source, cfg.source_image_sizes or [12], strict=True)]
    kept = load_domains(cfg, 12, cfg.batch_size).sources[0].rows  # test_held_out.py checks that choice
    pixels = {f"sources/{index}": each.images[kept] for index, each in enumerate(sources)}
    if cfg.target:
        pixels["targets/0"] = np.stack(sorted(load_images(cfg.target, 12).images, key=zlib.crc32))

    torch.manual_seed(cfg.seed)
    T = Classifier(["a", "b", "c"], cfg.backbone, 12, 3, cfg.width)
    T.head[0] = dropout = MaskedDropout(0.3 * (cfg.backbone == "small"), False, groups=cfg.batch_size // 2)
    D = DomainDiscriminator(24 if cfg.method == "cdan" else 8 if cfg.d_input == "features" else 3)
    gradients, rows = [], []
    t_learner = plain.Learner(
        torch.nn.ModuleList([T.neck, T.head, T.backbone]), cfg.lr, (cfg.momentum, 0.999), gradients
    )
    d_learner = plain.Learner(D, cfg.d_lr, (0.5, 0.999), gradients)

    def bce(verdicts, label, weights=None):
        losses = F.binary_cross_entropy_with_logits(verdicts, torch.full_like(verdicts, label), reduction="none")
        return losses.mean() if weights is None else (weights * losses).mean()

    def domain_loss(views, trust):
        on_sources = sum(share * bce(D(views[index]), 1, trust[index]) for index, share in enumerate(shares))
        return 0.5 * on_sources + 0.5 * bce(D(views[-1]), 0, trust[-1])

    of_sources = torch.tensor(np.bincount(sources[0].labels[kept]) / len(kept))
    confusion, predicted_in_target, class_weights = of_sources.diag(), of_sources, torch.ones(3)

    for step in range(1, cfg.steps + 1):
        factor = step / 100 * math.cos((step - 1) / cfg.steps * math.pi / 2) ** 2
        supervised, views, trust, labels, guesses, row = 0, [], [], [], [], {}
        for index, (stream, images) in enumerate(pixels.items()):
            images, chosen = plain.real_images(images, cfg.seed, stream, step, 0, sizes[index], cfg.augment == "photos")
            if cfg.repaint and index < count:
                noise = plain.rng(cfg.seed, stream, step, 0, "repaint").random((sizes[index], Repaint.NOISE))
                images = Repaint(cfg.repaint)(images, torch.tensor(noise))
            if cfg.augment != "none":
                noise = plain.rng(cfg.seed, stream, step, 0, "warp").random((sizes[index], 5))
                images = WARPS[cfg.augment or "digits"](images, torch.tensor(noise))
            dropout.key = (cfg.seed, step, 1, "shared", 2 * index, 0)
            logits, features = T(images)
            probabilities = logits.softmax(1)
            guesses.append(F.one_hot(logits.argmax(1), 3).double())
            if index < count:
                labels.append(torch.tensor(sources[index].labels[kept][chosen]))
                loss = F.cross_entropy(logits, labels[-1])
                supervised, row[f"train/task_source_{index}_loss"] = supervised + shares[index] * loss, loss.item()
            if cfg.method == "cdan":
                views.append(torch.einsum("nc,nf->ncf", probabilities.detach(), features).flatten(1))
                sure = 1 + (-torch.distributions.Categorical(probabilities.detach()).entropy()).exp()
                trust.append(sure / sure.mean())
            else:
                views.append(features if cfg.d_input == "features" else probabilities)
                trust.append(1)

        if cfg.match_shares and cfg.method != "source-only":
            confusion, predicted_in_target = 0.98 * confusion, 0.98 * predicted_in_target + 0.02 * guesses[-1].mean(0)
            for index, share in enumerate(shares):
                confusion += 0.02 * share * F.one_hot(labels[index], 3).double().T @ guesses[index] / sizes[index]
            class_weights = target_over_source_shares(confusion, predicted_in_target, of_sources)
            trust[:count] = [trust[index] * class_weights[labels[index]] for index in range(count)]
        if cfg.target:
            right = sum(share * (D(views[index]) > 0).double().mean() for index, share in enumerate(shares))
            row["train/d_accuracy"] = (right + (D(views[-1]) <= 0).double().mean()).item() / 2
            row |= plain.prefixed(
                "train/d_", d_learner.update(domain_loss([each.detach() for each in views], trust), factor)
            )
        progress = (step - cfg.align_after * cfg.steps) / (cfg.steps - cfg.align_after * cfg.steps)
        ramp = 2 / (1 + math.exp(-10 * progress)) - 1
        if progress <= 0:
            adversarial = 0
        elif cfg.method in ("dann", "cdan"):
            adversarial = -ramp * domain_loss(views, trust)
        elif cfg.target:
            adversarial = -bce(D(views[-1]), 0) if cfg.method == "minimax" else bce(D(views[-1]), 1)
        else:
            adversarial = 0
        loss = supervised + cfg.adversarial_weight * adversarial
        if cfg.mcc_weight and progress > 0:  # the target came last, so `logits` are its own
            mcc = papers_mcc(logits, class_weights / class_weights.mean())
            loss, row["train/task_mcc"] = loss + ramp * cfg.mcc_weight * mcc, mcc.item()
        rows.append(row | plain.prefixed("train/task_", t_learner.update(loss, factor)))

    return gradients, {"/task/network/": plain.weights(T), "/D/network/": plain.weights(D)}, rows
