"""A pair that learns photographs from few images and steps, because its discriminator starts out able to see."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.messages import UserError
from gan_common.models.backbones import ResNetStages
from gan_common.models.parts import (
    Discriminator,
    Norm,
    Rebuildable,
    add_spectral_norm,
    condition_code,
    encode,
    in_the_format_of,
    normalisation,
)

_SMALLEST_SIDE, _LARGEST_SIDE = 32, 512
_COARSEST_SIDE = 5  # the generator starts, and the discriminator ends, on a grid whose shorter side is at most this
_WIDEST = 16  # times the width
_FINEST_GRAIN = 128  # at larger scales its patterns would outweigh the rest of the network
# Both keep the first images pale and alike, so that the tanh does not saturate and every scale gets a gradient.
_MODULATION_GAIN, _COLOUR_GAIN = 0.3, 0.3
_PIXEL_GAIN = 3  # brings pixels to about the spread of the backbone's features


class SkipGenerator(Rebuildable):
    """A generator of any size, whose images are in [-1, 1].

    The image is a sum of one from every scale, as in StyleGAN2 (Karras et al. 2020), and the noise scales and shifts
    the channels at each (Chen et al. 2019) and adds a grain to them. Call it with noise, N x latent_dim, and with
    class indices or embeddings if it was built for them.

    Args:
        image_size: The side of the images, or their height and width, from 32 to 512.
        channels: 1 for grey and 3 for colour.
        width: The number of channels next to the image.
        latent_dim: The length of the noise vector.
        norm: batch, group or none.
        spectral_norm: Whether the convolutions get spectral norm.
        classes: The names of the classes to condition on, if any.
        embedding_dim: The length of the embeddings to condition on, if any.
        upsampling: bilinear, followed by 3 x 3 convolutions; or transposed convolutions and a blur, which are
            faster and learn thin shapes sooner.
    """

    def __init__(
        self,
        image_size: int | Sequence[int] = 64,
        channels: int = 3,
        width: int = 16,
        latent_dim: int = 64,
        norm: Norm = "batch",
        spectral_norm: bool = False,
        classes: Sequence[str] = (),
        embedding_dim: int = 0,
        upsampling: Literal["bilinear", "transposed"] = "bilinear",
    ) -> None:
        super().__init__()
        self.sizes = _halvings(image_size)[::-1]
        widths = [width * min(2**halvings, _WIDEST) for halvings in reversed(range(len(self.sizes)))]
        self.condition = condition_code(classes, embedding_dim, latent_dim, std=0.2)  # a larger code drowns the noise
        style_size = 2 * latent_dim if self.condition else latent_dim
        self.start = nn.Linear(style_size, widths[0] * math.prod(self.sizes[0]))
        self.convolutions = nn.ModuleList(
            nn.ConvTranspose2d(wide, narrow, 4, 2, 1, output_padding=1, bias=norm == "none")
            if upsampling == "transposed"
            else nn.Conv2d(wide, narrow, 3, padding=1, bias=norm == "none")
            for wide, narrow in pairwise(widths)
        )
        self.norms = nn.ModuleList(normalisation(norm, size) for size in widths)
        self.grains = nn.ModuleDict(
            {
                str(scale): _Grain(latent_dim, widths[scale], size, strength=0.5**scale)
                for scale, size in enumerate(self.sizes)
                if scale > 0 and min(size) <= _FINEST_GRAIN
            }
        )
        self.modulations = nn.ParameterList(torch.zeros(2 * size, style_size) for size in widths)
        self.to_image = nn.ModuleList(nn.Conv2d(size, channels, 1) for size in widths)
        if spectral_norm:
            add_spectral_norm(self.convolutions)

    def forward(self, z: Tensor, condition: Tensor | None = None) -> Tensor:
        code = encode(self.condition, condition)
        style = z if code is None else torch.cat([z, code], 1)
        weights = torch.cat(list(self.modulations))
        styles = (_MODULATION_GAIN * F.linear(style, weights)).split([len(rows) for rows in self.modulations], 1)
        grid = self.start(style).unflatten(1, (*self.sizes[0], -1)).movedim(3, 1)
        features = self._activated(0, in_the_format_of(next(self.convolutions.parameters()), grid), z, styles[0])
        image = self.to_image[0](features)
        for scale in range(1, len(self.sizes)):
            features = self._activated(scale, self._upsampled(features, scale), z, styles[scale])
            image = self._enlarged(image, scale) + self.to_image[scale](features)
        return torch.tanh(_COLOUR_GAIN * image)

    def _upsampled(self, features: Tensor, scale: int) -> Tensor:
        convolution, (height, width) = self.convolutions[scale - 1], self.sizes[scale]
        if isinstance(convolution, nn.ConvTranspose2d):
            features = convolution(features)
            # The mean of each 2 x 2 takes out the checkerboard. On a CPU, avg_pool2d is several times slower.
            box = features.new_full((convolution.out_channels, 1, 2, 2), 1 / 4)
            blurred = F.conv2d(features, box, groups=convolution.out_channels)
            return blurred[:, :, :height, :width]  # an odd side is one less than twice the last
        return convolution(self._enlarged(features, scale))

    def _enlarged(self, features: Tensor, scale: int) -> Tensor:
        return F.interpolate(features, self.sizes[scale], mode="bilinear")

    def _activated(self, scale: int, features: Tensor, z: Tensor, style: Tensor) -> Tensor:
        features = self.norms[scale](features)
        if str(scale) in self.grains:
            features = self.grains[str(scale)](features, z)
        gain, shift = style[:, :, None, None].chunk(2, 1)
        return F.leaky_relu_(torch.addcmul(shift, features, 1 + gain), 0.2)


class _Grain(nn.Module):
    """StyleGAN's noise for each pixel, without which textures come out as smooth contours.

    It is a fixed random projection of z, so an image still depends on z alone, and changes smoothly with it.
    """

    patterns: Tensor

    def __init__(self, latent_dim: int, channels: int, size: tuple[int, int], strength: float) -> None:
        super().__init__()
        self.register_buffer("patterns", torch.randn(latent_dim, math.prod(size)) / math.sqrt(latent_dim))
        self.strength = nn.Parameter(strength * torch.randn(channels, 1, 1))

    def forward(self, features: Tensor, z: Tensor) -> Tensor:
        grain = (z @ self.patterns).unflatten(1, (*features.shape[2:], 1))
        # A product of matrices, because a CPU is slow to broadcast bf16 along the channels.
        return features + (grain @ self.strength.view(1, -1)).movedim(3, 1)


class ProjectedDiscriminator(Discriminator):
    """Small heads on a frozen ResNet-18 (Sauer et al. 2021, Kumari et al. 2022), and one on the pixels.

    Each head judges patches, so the logits are N x patches. Call it with images, or with what `project` made of them.
    Making it fetches the ResNet's weights, which stay out of its parameters and its `state_dict`.

    Args:
        image_size: The side of the images, or their height and width, from 32 to 512.
        channels: 1 for grey and 3 for colour.
        width: A quarter of the number of channels in the heads on the pixels.
        norm: batch, group or none, for the heads on the ResNet.
        classes: The names of the classes to condition on, if any.
        embedding_dim: The length of the embeddings to condition on, if any.
        thumbnail: Whether one more head judges the whole image, shrunk to about 16 px. Patches say nothing of where
            things are, so without it textures come out well and objects badly.
        head_factor: The heads on the ResNet's deeper stages have this many times `width` channels. That on the first
            stage, whose map is large and plain, has half as many, and at least 4 times.
    """

    def __init__(
        self,
        image_size: int | Sequence[int] = 64,
        channels: int = 3,
        width: int = 16,
        norm: Norm = "batch",
        classes: Sequence[str] = (),
        embedding_dim: int = 0,
        thumbnail: bool = False,
        head_factor: int = 4,
    ) -> None:
        super().__init__()
        self.backbone = ResNetStages(
            alternative="train without it: --preset dcgan for a GAN, or --preset paper for translation"
        )
        """The frozen `ResNetStages`."""
        hidden, last = 4 * width, max(len(_halvings(image_size)) - 1, 4)  # all heads end on the image halved so often
        widths = [max(head_factor // 2, 4) * width, head_factor * width, head_factor * width]
        heads = [_head(ResNetStages.CHANNELS[stage], widths[stage], last - stage - 2, norm) for stage in range(3)]
        # BatchNorm takes the mean and the contrast out of what a head sees, so this one, which has none, judges colour.
        self.heads = nn.ModuleList([*heads, _head(channels, hidden, last - 2, "none")])
        self._thumbnail_factor = 2 ** (len(_halvings(image_size)) - 3) if thumbnail else None
        if thumbnail:
            self.heads.append(_whole_image_head(channels, hidden, _halvings(image_size)[-1]))
        self._widths = widths + [hidden] * (len(self.heads) - len(widths))
        self.to_logits = nn.ModuleList(nn.Conv2d(size, 1, 1) for size in self._widths)
        add_spectral_norm(self.heads)
        add_spectral_norm(self.to_logits)
        self.condition = condition_code(classes, embedding_dim, sum(self._widths), std=0.02)

    def project(self, images: Tensor) -> list[Tensor]:
        """What each head looks at. It depends on nothing that learns, so one result can serve several turns.

        Args:
            images: N x C x H x W, in [-1, 1].
        """
        factors = [4, self._thumbnail_factor] if self._thumbnail_factor else [4]
        return [
            *self.backbone(images),
            *(_PIXEL_GAIN * F.avg_pool2d(images, factor, ceil_mode=True) for factor in factors),
        ]

    def forward(
        self, images: Tensor | list[Tensor], condition: Tensor | None = None, *, with_features: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        views = self.project(images) if isinstance(images, Tensor) else images
        features = [head(view) for head, view in zip(self.heads, views, strict=True)]
        lasts: list[Any] = list(self.to_logits)
        logits = [F.conv2d(maps, last.weight).squeeze(1) for last, maps in zip(lasts, features, strict=True)]
        if (code := encode(self.condition, condition)) is not None:
            codes = code[:, :, None, None].split(self._widths, 1)
            logits = [logit + (part * maps).sum(1) for logit, part, maps in zip(logits, codes, features, strict=True)]
        # The thumbnail's one logit stands for every patch, so that all heads weigh the same.
        stacked = torch.stack(torch.broadcast_tensors(*logits), 1)
        # Under the hinge loss, real and generated images pull equally on these biases. Summed half by half, that gives
        # exactly 0 when both come in one call. Adam would make a step out of a rounding error.
        biases = torch.cat([last.bias for last in lasts]).view(-1, 1, 1)
        patch_logits = torch.cat([half + biases for half in stacked.chunk(2)]).flatten(1)
        if with_features:
            return patch_logits, torch.cat([maps.mean((2, 3)) for maps in features], 1)
        return patch_logits


def _head(inputs: int, hidden: int, halvings: int, norm: Norm) -> nn.Sequential:
    head = nn.Sequential()
    strides = [2] * halvings if halvings else [1]
    for stride in strides:
        convolution = nn.Conv2d(inputs, hidden, 3, stride, padding=1, bias=norm == "none")
        head.extend([convolution, normalisation(norm, hidden), nn.LeakyReLU(0.2, True)])
        inputs = hidden
    return head


def _whole_image_head(channels: int, hidden: int, grid: tuple[int, int]) -> nn.Sequential:
    """From a thumbnail that is `grid` when halved twice, to one vector."""
    return nn.Sequential(
        nn.Conv2d(channels, hidden // 2, 5, 2, padding=2), nn.LeakyReLU(0.2, True),
        nn.Conv2d(hidden // 2, hidden, 3, 2, padding=1), nn.LeakyReLU(0.2, True),
        nn.Conv2d(hidden, hidden, grid), nn.LeakyReLU(0.2, True),
    )  # fmt: skip


def _halvings(image_size: int | Sequence[int]) -> list[tuple[int, int]]:
    """The image's height and width, and those of each coarser scale. Halves round up, as a convolution's do."""
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    if not _SMALLEST_SIDE <= min(height, width) <= max(height, width) <= _LARGEST_SIDE:
        raise UserError(
            f"These networks can't make images {height} px high and {width} px wide. "
            f"Use an --image-size from {_SMALLEST_SIDE} to {_LARGEST_SIDE}."
        )
    sizes = [(height, width)]
    while min(height, width) > _COARSEST_SIDE:
        height, width = math.ceil(height / 2), math.ceil(width / 2)
        sizes.append((height, width))
    return sizes
