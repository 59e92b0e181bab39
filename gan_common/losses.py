"""Adversarial losses and penalties: pure functions of logits, each a mean over samples, in at least float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from gan_common._internal.logits import require_logits
from gan_common._internal.messages import UserError

__all__ = [
    "AdversarialLoss",
    "LossName",
    "class_confusion",
    "confusion_terms",
    "entropy_weight",
    "feature_matching",
    "gradient_penalty",
    "outer_product",
    "weighted_mean",
]

LossName = Literal["non-saturating", "hinge", "least-squares", "wasserstein", "relativistic"]
"""One of non-saturating, hinge, least-squares, wasserstein and relativistic."""

_LONGEST_OUTER_PRODUCT = 2**18  # a discriminator for it takes 1 GB to train
_PROJECTED_LENGTH = 1024


@dataclass(frozen=True)
class AdversarialLoss:
    """The two sides of a GAN objective. Both take logits, and refuse the output of a sigmoid."""

    name: LossName = "non-saturating"
    """Which objective."""
    label_smoothing: float = 0.0
    """Real images get the target 1 minus this. Only the non-saturating and least-squares losses have a target."""

    def __post_init__(self) -> None:
        if self.name not in get_args(LossName):
            raise UserError(f"There is no loss called {self.name!r}. Choose from {', '.join(get_args(LossName))}.")
        if self.label_smoothing and self.name not in ("non-saturating", "least-squares"):
            raise UserError(
                f"The {self.name} loss has no label to smooth. "
                "Use --label-smoothing 0, or the non-saturating or least-squares loss."
            )

    @property
    def is_paired(self) -> bool:
        """Whether the generator's loss needs the logits of real images too."""
        return self.name == "relativistic"

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        """The discriminator's loss.

        Args:
            real: Its logits on real images.
            fake: Its logits on generated images.
        """
        self._require_logits(real, fake)
        real, fake, target = _widen(real), _widen(fake), 1 - self.label_smoothing
        match self.name:
            case "non-saturating":  # Goodfellow et al. 2014; softplus(-x) is -log sigmoid(x)
                on_real = softplus(-real)
                if self.label_smoothing:
                    on_real = target * on_real + (1 - target) * softplus(real)
                return on_real.mean() + softplus(fake).mean()
            case "hinge":  # Lim and Ye 2017
                return relu(1 - real).mean() + relu(1 + fake).mean()
            case "least-squares":  # Mao et al. 2017
                return ((real - target).square().mean() + fake.square().mean()) / 2
            case "wasserstein":  # Arjovsky et al. 2017
                return fake.mean() - real.mean()
            case "relativistic":  # Jolicoeur-Martineau 2019
                return softplus(fake - real).mean()

    def generator(self, fake: Tensor, real: Tensor | None = None) -> Tensor:
        """The generator's loss.

        Args:
            fake: The discriminator's logits on generated images.
            real: Its logits on real images, which only a loss that `is_paired` needs.
        """
        self._require_logits(fake)
        fake = _widen(fake)
        match self.name:
            case "non-saturating":
                return softplus(-fake).mean()
            case "hinge" | "wasserstein":
                return -fake.mean()
            case "least-squares":
                return (fake - 1).square().mean() / 2
            case "relativistic":
                if real is None:
                    raise UserError("The relativistic loss compares pairs: pass the real logits to generator() too.")
                return softplus(_widen(real) - fake).mean()

    def _require_logits(self, *outputs: Tensor) -> None:
        if self.name != "least-squares":  # its targets, 0 and 1, suit a probability too
            require_logits(*outputs)


def gradient_penalty(logits: Tensor, images: Tensor, target_norm: float = 0.0) -> Tensor:
    """The mean of (|d logit / d image| - target_norm)^2.

    Args:
        logits: The discriminator's output for `images`.
        images: They must have required grad when the discriminator saw them.
        target_norm: With 0 this is R1 on real images and R2 on generated ones (Mescheder et al. 2018). With 1, on
            points between the two, it is the penalty of WGAN-GP (Gulrajani et al. 2017).
    """
    (gradient,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    norm = torch.linalg.vector_norm(_widen(gradient).flatten(1), dim=1)
    return (norm - target_norm).square().mean()


def feature_matching(fake_features: Tensor, gap: Tensor) -> Tensor:
    """The mean square of `gap`, with the gradient that this micro-batch contributes to it.

    A micro-batch can't see the global mean, so it gets that value and the gradient of its own linear term.

    Args:
        fake_features: The discriminator's features of this micro-batch's generated images.
        gap: The global batch's mean of generated minus real features, from `Batch.mean`.
    """
    linear = 2 * (gap * _widen(fake_features).mean(0)).mean()
    return gap.square().mean() + (linear - linear.detach())


def entropy_weight(logits: Tensor) -> Tensor:
    """1 + exp(-entropy) for each sample, without gradient: CDAN (Long et al. 2018) trusts sure predictions more.

    Args:
        logits: A classifier's output, N x classes.
    """
    return 1 + torch.exp(-torch.special.entr(_widen(logits.detach()).softmax(1)).sum(1))


def outer_product(logits: Tensor, features: Tensor) -> Tensor:
    """What CDAN's discriminator sees: each class's probability, without gradient, times each feature.

    Above 262,144 products it is the paper's randomised map of 1,024 numbers, which keeps inner products on average.

    Args:
        logits: A classifier's output, N x classes.
        features: What it computed them from, N x D.
    """
    probabilities = logits.detach().softmax(1)
    if logits.shape[1] * features.shape[1] <= _LONGEST_OUTER_PRODUCT:
        return (probabilities[:, :, None] * features[:, None, :]).flatten(1)
    of_classes, of_features = _projections(logits.shape[1], features.shape[1], features.device, features.dtype)
    return (probabilities @ of_classes) * (features @ of_features) / _PROJECTED_LENGTH**0.5


def confusion_terms(logits: Tensor, temperature: float = 2.5) -> Tensor:
    """What each sample adds to the diagonal and to the row sums of MCC's confusion matrix, as N x 2 x classes.

    The loss needs no more of that matrix, which would grow with the square of the classes.

    Args:
        logits: A classifier's output, N x classes.
        temperature: The logits are divided by it, which softens overconfident predictions.
    """
    softened = _widen(logits) / temperature
    probabilities = softened.softmax(1)
    return entropy_weight(softened)[:, None, None] * torch.stack([probabilities.square(), probabilities], 1)


def class_confusion(terms: Tensor, global_mean: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """MCC (Jin et al. 2020): the share of each class's row of the confusion matrix that is off the diagonal, averaged.

    It has the value of the global batch, and the gradient that this micro-batch contributes to that.

    Args:
        terms: The `confusion_terms` of this micro-batch.
        global_mean: Their mean over the global batch, from `Batch.mean`.
        class_weights: The weight of each class's row. With equal weights, the loss asks for every class to be used.
    """
    own = terms.mean(0)
    diagonal, row_sums = global_mean + (own - own.detach())
    purity = diagonal / (row_sums + 1e-12)  # a class's probabilities may all round to 0
    if class_weights is None:
        return 1 - purity.mean()
    return 1 - purity.dot(class_weights) / class_weights.sum()


def weighted_mean(losses: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """One loss from several sources, whatever their batch sizes.

    Args:
        losses: Each source's mean loss.
        weights: Each source's weight. They need not add up to 1.
    """
    terms = [weight * _widen(loss) for loss, weight in zip(losses, weights, strict=True)]
    return torch.stack(terms).sum() / sum(weights)


@cache
def _projections(classes: int, features: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """They are the same in every process and launch, so no checkpoint needs to hold them."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(classes + features, _PROJECTED_LENGTH, generator=generator, dtype=torch.float32)
    return values.to(device, dtype).split([classes, features])


def _widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
