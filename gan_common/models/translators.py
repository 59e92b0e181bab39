"""Networks from images to images, and the discriminator that judges their patches."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common.models.parts import GroupNorm, Rebuildable

_WIDEST = 8  # times the width
_LAYERS_WITH_DROPOUT = 2


class UNet(Rebuildable):
    """The generator of pix2pix (Isola et al. 2017). It turns images in [-1, 1], of any size, into others of that size.

    Unlike the paper's, it has a level at the image's own size, without which details of a few pixels are lost.

    Args:
        image_size: The side of the images that it trains on. It halves them until they are 4 to 7 px.
        channels: 1 for grey and 3 for colour.
        width: The number of channels next to the image.
    """

    def __init__(self, image_size: int = 256, channels: int = 3, width: int = 64) -> None:
        super().__init__()
        widths = [width * min(2**level, _WIDEST) for level in range(image_size.bit_length() - 2)]
        self.down = nn.ModuleList([nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.LeakyReLU(0.2))])
        self.up = nn.ModuleList()
        for narrow, wide in pairwise(widths):
            self.down.append(_normalised(nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)))
        for level, (wide, narrow) in enumerate(pairwise(reversed(widths))):
            inputs = 2 * wide if level else wide  # all but the innermost also get the way down's features
            layers = _normalised(nn.ConvTranspose2d(inputs, narrow, 4, 2, 1, bias=False), nn.ReLU())
            if level < _LAYERS_WITH_DROPOUT:
                layers.append(nn.Dropout(0.5))
            self.up.append(layers)
        self.to_image = nn.Sequential(
            nn.Conv2d(2 * width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, channels, 3, padding=1), nn.Tanh()
        )
        self.apply(_initialise)

    def forward(self, images: Tensor) -> Tensor:
        return at_any_size(self._translate, images, 2 ** len(self.up))

    def _translate(self, features: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            features = layer(features)
            skips.append(features)
        for layer, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            features = torch.cat([layer(features), skip], 1)
        return self.to_image(features)


class ResidualTranslator(Rebuildable):
    """The generator of CycleGAN (Zhu et al. 2017). It turns images in [-1, 1], of any size, into others of that size.

    Unlike the paper's, it adds its output to its input. So it need not learn to copy what stays the same, and it does
    not settle on swapping light and dark, which the cycle loss allows.

    Args:
        image_size: The side of the images that it trains on.
        channels: 1 for grey and 3 for colour.
        width: The number of channels next to the image.
        blocks: The number of residual blocks, which work at a quarter of the size.
    """

    def __init__(self, image_size: int = 256, channels: int = 3, width: int = 64, blocks: int = 9) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _normalised(nn.Conv2d(channels, width, 7, padding=3, bias=False), nn.ReLU()),
            _normalised(nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False), nn.ReLU()),
            _normalised(nn.Conv2d(2 * width, 4 * width, 3, 2, 1, bias=False), nn.ReLU()),
            *(_Residual(4 * width) for _ in range(blocks)),
            nn.Upsample(scale_factor=2),  # a transposed convolution would leave a checkerboard
            _normalised(nn.Conv2d(4 * width, 2 * width, 3, padding=1, bias=False), nn.ReLU()),
            nn.Upsample(scale_factor=2),
            _normalised(nn.Conv2d(2 * width, width, 3, padding=1, bias=False), nn.ReLU()),
            nn.Conv2d(width, channels, 3, padding=1),
        )
        self.apply(_initialise)

    def forward(self, images: Tensor) -> Tensor:
        return (images + at_any_size(self.main, images, 4)).clamp(-1, 1)


class Restorer(Rebuildable):
    """A generator for super-resolution and restoration. It adds a correction to images in [-1, 1], of any size.

    It starts as the identity. Like EDSR (Lim et al. 2017) it has no normalisation, which would lose the brightness
    and the contrast of the input.

    Args:
        image_size: The side of the images that it trains on.
        channels: 1 for grey and 3 for colour.
        width: A quarter of the channels of its residual blocks, which work at a quarter of the size.
        blocks: The number of those blocks.
    """

    def __init__(self, image_size: int = 256, channels: int = 3, width: int = 16, blocks: int = 4) -> None:
        super().__init__()
        wide = 4 * width
        self.down = nn.Conv2d(channels, wide, 8, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(wide, wide, 3, padding=1), nn.ReLU(), nn.Conv2d(wide, wide, 3, padding=1))
            for _ in range(blocks)
        )
        self.up = nn.Conv2d(wide, 16 * channels, 3, padding=1)  # 4 x 4 pixels for each place
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return (images + at_any_size(self._correction, images, 4)).clamp(-1, 1)

    def _correction(self, images: Tensor) -> Tensor:
        # Each filter has a mean of 0, so it sees edges and not colours. The network then learns faster.
        weight = self.down.weight - self.down.weight.mean((2, 3), keepdim=True)
        features = F.conv2d(F.pad(images, (2, 2, 2, 2), mode="replicate"), 4 * weight, self.down.bias, stride=4)
        for block in self.blocks:
            features = features + block(features)
        return F.pixel_shuffle(self.up(features), 4) / 4


class PatchDiscriminator(nn.Sequential):
    """Images to a map of logits, N x 1 x H x W, each for one patch (Isola et al. 2017).

    Args:
        image_size: The side of the images. A patch is about a quarter of it: 70 px from 256 up, 34 px from 128, and
            16 px below.
        channels: Of its input. To judge pairs, give it both images, joined along the channels.
        width: The number of channels next to the image.
    """

    def __init__(self, image_size: int = 256, channels: int = 3, width: int = 64) -> None:
        layers: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        halvings = [2 for least_size in (128, 256) if image_size >= least_size]
        for stride in [*halvings, 1]:
            layers.append(_normalised(nn.Conv2d(width, 2 * width, 4, stride, 1, bias=False), nn.LeakyReLU(0.2)))
            width *= 2
        super().__init__(*layers, nn.Conv2d(width, 1, 4, 1, 1))
        self.apply(_initialise)


class Both(nn.Module):
    """Two networks that learn together as one player. `both(x, y)` is `(first(x), second(y))`.

    Args:
        first: One network.
        second: The other.
    """

    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first = first
        """As it was given."""
        self.second = second
        """As it was given."""

    def forward(self, x: Tensor, y: Tensor) -> tuple[Any, Any]:
        return self.first(x), self.second(y)


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(
            _normalised(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.ReLU()),
            _normalised(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.Identity()),
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def at_any_size(translate: Callable[[Tensor], Tensor], images: Tensor, multiple: int) -> Tensor:
    """For a network that takes multiples of a size: repeat the images' edges, and cut them off again afterwards."""
    padded = padded_to_a_multiple(images, multiple)
    if padded is images:
        return translate(images)
    return translate(padded)[:, :, : images.shape[2], : images.shape[3]]


def padded_to_a_multiple(images: Tensor, multiple: int) -> Tensor:
    """Repeat the edges up to a multiple. It pads to twice the multiple at least, as one pixel can't be normalised."""
    below, right = (max(-side % multiple, 2 * multiple - side) for side in images.shape[2:])
    return F.pad(images, (0, right, 0, below), mode="replicate") if below or right else images


def _initialise(layer: nn.Module) -> None:
    """Small normal weights, as in the papers of pix2pix and CycleGAN."""
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, std=0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def _normalised(convolution: nn.Conv2d | nn.ConvTranspose2d, activation: nn.Module) -> nn.Sequential:
    """It uses instance norm, which looks at one image, so a batch can be split anywhere."""
    return nn.Sequential(convolution, GroupNorm(convolution.out_channels, convolution.out_channels), activation)
