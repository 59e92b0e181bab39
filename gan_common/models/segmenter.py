"""The two players of segmentation. Neither takes statistics over a batch, so both domains are treated alike."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common.models.backbones import ResNetFeatures
from gan_common.models.parts import Rebuildable, normalisation

_CLASSES_AT_ONCE = 8


class Segmenter(Rebuildable):
    """Images in [-1, 1], of any size, to logits for each pixel: N x classes x H x W.

    The backbone gives features at 1/4, 1/8 and 1/16 of the size, which a feature pyramid joins (Lin et al. 2017).

    Args:
        classes: What stands for each class in a mask: a number such as "7", or a colour such as "#804080".
        backbone: small, or the first three stages of a ResNet, with random weights until `load_pretrained` is called.
        image_size: The height and width that `predict.py` brings images to.
        channels: 1 for grey and 3 for colour.
        width: The number of channels in the decoder, and in the first stage of small.
        tone_curves: As for `ToneCurves`, which is its first layer.
    """

    def __init__(
        self,
        classes: Sequence[str],
        backbone: Literal["small", "resnet18", "resnet50"] = "small",
        image_size: Sequence[int] = (64, 64),
        channels: int = 3,
        width: int = 48,
        tone_curves: Sequence[Sequence[float]] = (),
    ) -> None:
        super().__init__()
        self.tones = ToneCurves(tone_curves)
        """Brings the target's images to the tones that the other layers have learned."""
        self.backbone = _SmallStages(channels, width) if backbone == "small" else _ResNetStages(backbone)
        """Its BatchNorm keeps ImageNet's statistics."""
        self.decoder = _Pyramid(self.backbone.widths, width, len(classes))
        """All the other layers."""

    def forward(self, images: Tensor) -> Tensor:
        return _resized(self.decoder(self.backbone(self.tones(images))), images.shape[2:])

    def load_pretrained(self) -> None:
        """Fetch the backbone's pretrained weights, if it is one that has any."""
        if isinstance(self.backbone, _ResNetStages):
            self.backbone.load_pretrained()


class ToneCurves(nn.Module):
    """A fixed, rising curve for each channel of images in [-1, 1], as in a photo editor.

    Args:
        curves: For each channel, the outputs for evenly spaced inputs from -1 to 1. With none, nothing changes.
    """

    curves: Tensor
    inverse: Tensor

    def __init__(self, curves: Sequence[Sequence[float]] = ()) -> None:
        super().__init__()
        levels = np.linspace(-1, 1, 256)
        inverse = [np.interp(levels, curve, np.linspace(-1, 1, len(curve))).tolist() for curve in curves]
        self.register_buffer("curves", torch.tensor(curves), persistent=False)
        self.register_buffer("inverse", torch.tensor(inverse), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return _through(self.curves, images)

    def undo(self, images: Tensor) -> Tensor:
        """The images that the curves turn into these. It gives the source's images the target's tones.

        Args:
            images: N x C x H x W, of 256 levels from -1 to 1.
        """
        return _through(self.inverse, images)


def _through(curves: Tensor, images: Tensor) -> Tensor:
    if not curves.numel():
        return images
    channels, points = curves.shape
    places = (images.clamp(-1, 1) + 1) * ((points - 1) / 2)
    below = places.floor().clamp(max=points - 2)
    indices = below.long() + points * torch.arange(channels, device=images.device)[:, None, None]
    table = curves.flatten().to(images.dtype)
    return torch.lerp(table[indices], table[indices + 1], places - below)


class MapDiscriminator(nn.Sequential):
    """Maps of 16 px or more, a channel for each class, to maps of logits: high for the source, low for the target.

    Args:
        classes: The number of classes.
        width: The number of channels in the first layer.
    """

    def __init__(self, classes: int, width: int = 32) -> None:
        pooling = nn.AvgPool2d(4)  # a Segmenter's own logits are no finer
        first = [pooling, nn.Conv2d(classes, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        second = [nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2)]
        super().__init__(*first, *second, nn.Conv2d(2 * width, 1, 3, 1, 1))


def likeliest_classes(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Each pixel's class, N x height x width, after the logits are resized. It needs memory for only a few classes.

    Args:
        logits: N x classes x H x W.
        size: The height and width of the result.
    """
    best = logits.new_full((len(logits), *size), -torch.inf)
    classes = torch.zeros_like(best, dtype=torch.long)
    for first in range(0, logits.shape[1], _CLASSES_AT_ONCE):
        values, indices = _resized(logits[:, first : first + _CLASSES_AT_ONCE], size).max(1)
        classes = torch.where(values > best, first + indices, classes)
        best = torch.maximum(values, best)
    return classes


class _Pyramid(nn.Module):
    def __init__(self, inputs: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        self.sides = nn.ModuleList(_block(channels, width, kernel=1) for channels in inputs)
        self.head = nn.Sequential(_block(width, width), nn.Conv2d(width, classes, 1))

    def forward(self, maps: list[Tensor]) -> Tensor:
        fine, middle, coarse = (side(stage) for side, stage in zip(self.sides, maps, strict=True))
        middle = middle + _resized(coarse, middle.shape[2:])
        return self.head(fine + _resized(middle, fine.shape[2:]))


class _SmallStages(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.widths = (width, 2 * width, 2 * width)
        self.first = nn.Sequential(_block(channels, width, stride=2), _block(width, width, stride=2))
        self.second = nn.Sequential(_block(width, 2 * width, stride=2), _block(2 * width, 2 * width))
        self.third = nn.Sequential(_block(2 * width, 2 * width, stride=2), _block(2 * width, 2 * width))

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.first(images)
        middle = self.second(fine)
        return [fine, middle, self.third(middle)]


class _ResNetStages(nn.Module):
    """Always in eval mode. The first stage is frozen, which saves much of the backward pass."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, whole = name, ResNetFeatures(name)
        self.widths = (whole.size // 8, whole.size // 4, whole.size // 2)
        self.first, self.second, self.third = _stages_of(whole)
        self.first.requires_grad_(False)
        self.register_buffer("mean", whole.mean, persistent=False)
        self.register_buffer("std", whole.std, persistent=False)
        self.train()

    def train(self, mode: bool = True) -> "_ResNetStages":
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.first(((images + 1) / 2 - self.mean) / self.std)
        middle = self.second(fine)
        return [fine, middle, self.third(middle)]

    def load_pretrained(self) -> None:
        whole = ResNetFeatures(self._name)
        whole.load_pretrained("train from scratch, with --backbone small")
        for stage, pretrained in zip(self.children(), _stages_of(whole), strict=True):
            stage.load_state_dict(pretrained.state_dict())


def _stages_of(whole: ResNetFeatures) -> list[nn.Module]:
    net = whole.resnet
    return [nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1), net.layer2, net.layer3]


def _block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, normalisation("group", outputs), nn.ReLU())


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")
