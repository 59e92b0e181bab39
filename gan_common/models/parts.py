"""What the architectures share: sizes, normalisation, and the ways in which a condition enters a network."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from gan_common._internal.messages import UserError
from gan_common._internal.precision import group_norm

Norm = Literal["batch", "group", "none"]

CODE_SIZE = 128  # of the condition inside a generator


class Rebuildable(nn.Module):
    """Remembers its constructor's arguments, which an export stores to build it again."""

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Rebuildable":
        network = super().__new__(cls)
        arguments = inspect.signature(cls.__init__).bind_partial(network, *args, **kwargs)
        arguments.apply_defaults()
        vars(network)["arguments"] = dict(list(arguments.arguments.items())[1:])
        return network


def doublings(image_size: int) -> int:
    """How often 4 x 4 is doubled to reach the image."""
    if image_size not in (32, 64, 128, 256):
        raise UserError(
            f"These networks can't make {image_size} px images. Use --image-size 32, 64, 128 or 256, "
            "or --preset photos, which makes any size from 32 to 512."
        )
    return int(math.log2(image_size)) - 2


def residual_widths(image_size: int, width: int) -> list[int]:
    """Channels at each resolution from the image's down to 4 x 4. They double down to 32 px, then stay."""
    return [width * min(2**halvings, image_size // 32) for halvings in range(doublings(image_size) + 1)]


class GroupNorm(nn.GroupNorm):
    """torch's layer, with the memory that mixed precision should save."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def in_the_format_of(weight: Tensor, features: Tensor) -> Tensor:
    """Channels-last only beside a weight that is, since some devices get that format wrong."""
    return features.contiguous() if weight.is_contiguous() else features


def normalisation(norm: Norm, channels: int) -> nn.Module:
    match norm:
        case "batch":
            return nn.BatchNorm2d(channels)
        case "group":
            # At least 4 channels to a group: on a 1 x 1 map, a group of one would be a constant.
            return GroupNorm(math.gcd(channels, 8, channels // 4 or 1), channels)
        case "none":
            return nn.Identity()
    raise UserError(f"There is no normalisation called {norm!r}. Choose from {', '.join(get_args(Norm))}.")


def add_spectral_norm(network: nn.Module) -> None:
    for layer in list(network.modules()):
        # On the meta device only sizes matter, and its first iterations would take seconds.
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) and not layer.weight.is_meta:
            parametrizations.spectral_norm(layer)


class ClassCode(nn.Module):
    """Class indices to vectors. The weight has a column for each of `names`."""

    def __init__(self, names: Sequence[str], size: int, std: float) -> None:
        super().__init__()
        self.names = list(names)
        self.classes = nn.Linear(len(names), size, bias=False)
        nn.init.normal_(self.classes.weight, std=std)

    def forward(self, labels: Tensor) -> Tensor:
        return F.embedding(labels, self.classes.weight.T)


class EmbeddingCode(nn.Module):
    """Embeddings to vectors. They are centred and scaled first, so that their own scale does not matter."""

    centre: Tensor
    spread: Tensor

    def __init__(self, embedding_dim: int, size: int, std: float) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(embedding_dim))
        self.register_buffer("spread", torch.ones(()))
        self.embedding = nn.Linear(embedding_dim, size, bias=False)
        nn.init.normal_(self.embedding.weight, std=std)

    def forward(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.embedding((embeddings - self.centre) / self.spread)


def condition_code(classes: Sequence[str], embedding_dim: int, size: int, std: float) -> nn.Module | None:
    if classes and embedding_dim:
        raise UserError("A network is conditioned on classes or on embeddings, not on both.")
    if classes:
        return ClassCode(classes, size, std)
    return EmbeddingCode(embedding_dim, size, std) if embedding_dim else None


def encode(code: nn.Module | None, condition: Tensor | None) -> Tensor | None:
    if (code is None) != (condition is None):
        raise UserError("This network takes no condition." if code is None else "This network needs a condition too.")
    return None if code is None else code(condition)


class Modulation(nn.Module):
    """A gain and a shift for each channel. After a normalisation, that is conditional normalisation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2 * channels, CODE_SIZE))  # at first the network is unconditional

    def forward(self, features: Tensor, code: Tensor) -> Tensor:
        gain, shift = F.linear(code, self.weight)[:, :, None, None].chunk(2, dim=1)
        return torch.addcmul(shift, features, 1 + gain)


class Discriminator(nn.Module):
    """Images in [-1, 1] to one logit each. A condition adds its projection on the features (Miyato and Koyama 2018)."""

    condition: nn.Module | None

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def forward(self, images: Tensor, condition: Tensor | None = None, *, with_features: bool = False) -> Any:
        """One logit for each image.

        Args:
            images: N x C x H x W, in [-1, 1].
            condition: Class indices or embeddings, if the network was built for them.
            with_features: Whether to return (logits, features), where the features are those before the last layer.
        """
        logits, features = self.logits_and_features(images)
        if (code := encode(self.condition, condition)) is not None:
            logits = logits + (code * features).sum(1)
        return (logits, features) if with_features else logits
