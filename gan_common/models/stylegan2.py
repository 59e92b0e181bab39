"""StyleGAN2 (Karras et al. 2020): the generator with skip connections and the residual discriminator."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.messages import UserError
from gan_common._internal.noise import GaussianNoise
from gan_common.models.parts import Discriminator, Rebuildable, condition_code, encode

MAPPING_RATE = 0.01  # the mapping network learns this much slower than the rest
SLOPE, GAIN = 0.2, math.sqrt(2)  # of the leaky ReLU, and the factor that makes up for what it takes away
_EPSILON = 1e-8
_SIDES = [2**power for power in range(3, 11)]
_CODE_STD = 0.2  # small, so that a network from an unconditional file starts out nearly as it was
_SAMPLES_IN_A_MEAN_STYLE = 1024


class _KnowsOtherCode:
    @staticmethod
    def from_other_code(tensors: dict[str, Tensor]) -> Any:
        """Internal: for `fine_tune`."""
        return import_module("gan_common.models.stylegan2_files").from_other_code(tensors)


class StyleGAN2Generator(_KnowsOtherCode, Rebuildable):
    """The generator of Karras et al. 2020. Nothing holds its images inside [-1, 1].

    In train mode it mixes styles and draws new noise for each image. In eval mode it does not mix, and its noise is
    fixed, so an image depends on the arguments alone.

    Args:
        image_size: The side of the images: a power of two from 8 to 1,024.
        channels: 1 for grey and 3 for colour.
        width: The number of channels next to the image. It doubles whenever the side halves.
        latent_dim: The length of the noise vector z.
        style_dim: The length of the style vector w. By default, that of z.
        mapping_layers: The depth of the network from z to w.
        style_mixing: The share of training images whose finer layers get the style of a second z.
        classes: The names of the classes to condition on, if any.
        embedding_dim: The length of the embeddings to condition on, if any.
        max_width: The most channels that a layer has.
        clamp: Above 0, activations are held within plus or minus this, which keeps fp16 from overflowing.
    """

    def __init__(
        self,
        image_size: int = 256,
        channels: int = 3,
        width: int = 64,
        latent_dim: int = 512,
        style_dim: int | None = None,
        mapping_layers: int = 8,
        style_mixing: float = 0.9,
        classes: Sequence[str] = (),
        embedding_dim: int = 0,
        max_width: int = 512,
        clamp: float = 0.0,
    ) -> None:
        super().__init__()
        widths, style_dim = _widths(image_size, width, max_width), style_dim or latent_dim
        self.condition = condition_code(classes, embedding_dim, style_dim, std=_CODE_STD)
        lengths = [latent_dim] + [style_dim] * mapping_layers
        self.mapping = nn.ModuleList(_Linear(inputs, outputs, MAPPING_RATE) for inputs, outputs in pairwise(lengths))
        self.constant = nn.Parameter(torch.randn(widths[4], 4, 4))
        self.blocks = nn.ModuleDict(
            {
                str(side): _GeneratorBlock(side, widths.get(side // 2), widths[side], channels, style_dim, clamp)
                for side in widths
            }
        )
        self.noise, self._style_mixing = GaussianNoise(), style_mixing
        self.style_shape = (2 * len(widths), style_dim)
        """The number of styles that one image has, and their length."""
        self.truncation = 1.0
        """Below 1, styles move towards the mean style of their condition: images get more typical and less varied."""

    def forward(self, z: Tensor, condition: Tensor | None = None, style_shift: Tensor | None = None) -> Tensor:
        """Images, N x C x H x W.

        Args:
            z: Noise, N x latent_dim.
            condition: Class indices or embeddings, if the network was built for them.
            style_shift: N x `style_shape`, added to the styles. Its gradient is the gradient at the styles.
        """
        code = encode(self.condition, condition)
        style = self._map(z, code)
        if self.truncation != 1:
            style = torch.lerp(self._mean_style(z, code), style, self.truncation)
        styles = style[:, None].expand(-1, *self.style_shape)
        if self.training and self._style_mixing:
            styles = self._mix(styles, self._map(self.noise(z), code))
        if style_shift is not None:
            styles = styles + style_shift

        # A block's last style, which makes its image, is also the first style of the next block.
        first, *others = self.blocks.values()
        features, image = first(self.constant, None, styles[:, :2])
        for index, block in enumerate(others):
            features, image = block(features, image, styles[:, 2 * index + 1 : 2 * index + 4])
        return image

    def _map(self, z: Tensor, code: Tensor | None) -> Tensor:
        first, *others = self.mapping
        with _full_precision(z):
            hidden = first(unit_scale(z.to(self.constant.dtype)))
            if code is not None:  # the same as giving the first layer z and the condition side by side
                hidden = hidden + code
            for layer in others:
                hidden = layer(GAIN * F.leaky_relu(hidden, SLOPE))
        return GAIN * F.leaky_relu(hidden, SLOPE)

    def _mix(self, styles: Tensor, second: Tensor) -> Tensor:
        """From a random layer on, an image takes the second style."""
        coin, place = torch.special.ndtr(self.noise(self.constant.new_empty(len(styles), 2))).unbind(1)  # uniform
        layers = torch.arange(styles.shape[1], device=styles.device)
        takes_second = (coin < self._style_mixing)[:, None] & (layers > place[:, None] * (len(layers) - 1))
        return torch.where(takes_second[:, :, None], second[:, None], styles)

    def _mean_style(self, z: Tensor, code: Tensor | None) -> Tensor:
        """Measured from fixed noise, so that it fits the present weights and there is no running mean to keep."""
        many = torch.randn(_SAMPLES_IN_A_MEAN_STYLE, z.shape[1], generator=torch.Generator().manual_seed(0)).to(z)
        if code is None:
            return self._map(many, None).mean(0)
        distinct, rows = code.unique(dim=0, return_inverse=True)
        return torch.stack([self._map(many, row).mean(0) for row in distinct])[rows]


class StyleGAN2Discriminator(_KnowsOtherCode, Discriminator):
    """The residual discriminator of Karras et al. 2020. `blocks` are named by the side of their input.

    Args:
        image_size: The side of the images: a power of two from 8 to 1,024.
        channels: 1 for grey and 3 for colour.
        width: The number of channels next to the image. It doubles whenever the side halves.
        classes: The names of the classes to condition on, if any.
        embedding_dim: The length of the embeddings to condition on, if any.
        max_width: The most channels that a layer has.
        samples_per_group: How many consecutive samples share a minibatch standard deviation.
        clamp: Above 0, activations are held within plus or minus this, which keeps fp16 from overflowing.
    """

    def __init__(
        self,
        image_size: int = 256,
        channels: int = 3,
        width: int = 64,
        classes: Sequence[str] = (),
        embedding_dim: int = 0,
        max_width: int = 512,
        samples_per_group: int = 4,
        clamp: float = 0.0,
    ) -> None:
        super().__init__()
        widths = _widths(image_size, width, max_width)
        self.from_image = _Convolution(channels, widths[image_size], 1, clamp)
        self.blocks = nn.ModuleDict(
            {
                str(side): _DiscriminatorBlock(widths[side], widths[half], clamp)
                for side, half in pairwise(reversed(widths))
            }
        )
        self.last_convolution = _Convolution(widths[4] + 1, widths[4], 3, clamp)
        self.hidden, self.head = _Linear(widths[4] * 4 * 4, widths[4]), _Linear(widths[4], 1)
        self.condition = condition_code(classes, embedding_dim, widths[4] + 1, std=_CODE_STD)
        self.samples_per_group = samples_per_group
        """A run never splits such a group."""

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.from_image(images)
        for block in self.blocks.values():
            features = block(features)
        features = self.last_convolution(torch.cat([features, self._spread_in_groups(features)], 1))
        features = GAIN * F.leaky_relu(self.hidden(features.flatten(1)), SLOPE)
        # For the projection of a condition. The added 1 gives each class a bias.
        with_one = F.pad(features, (0, 1), value=1.0) / math.sqrt(features.shape[1])
        return self.head(features).flatten(), with_one

    def _spread_in_groups(self, features: Tensor) -> Tensor:
        """Minibatch standard deviation (Karras et al. 2018): a channel that says how much a group's samples differ."""
        size = len(features) if len(features) % self.samples_per_group else self.samples_per_group  # outside a run
        groups = features.to(self.head.weight.dtype).unflatten(0, (-1, size))
        variance = (groups - groups.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        spread = (variance + _EPSILON).sqrt().mean((2, 3, 4), keepdim=True)
        return spread.expand(-1, size, 1, 4, 4).flatten(0, 1).to(features.dtype)


def unit_scale(vectors: Tensor) -> Tensor:
    """Each row, scaled to a mean square of 1."""
    return vectors * torch.rsqrt(vectors.square().mean(1, keepdim=True) + _EPSILON)


def _widths(image_size: int, width: int, max_width: int) -> dict[int, int]:
    """The number of channels at each side, from 4 up to the image's."""
    if image_size not in _SIDES:
        raise UserError(f"stylegan2 can't make {image_size} px images. Use a power of two from 8 to 1024.")
    return {side: min(width * image_size // side, max_width) for side in [4, *_SIDES] if side <= image_size}


class _GeneratorBlock(nn.Module):
    """Doubles the side of the features, and adds to the image. The first block, which has no `inputs`, stays at 4."""

    def __init__(self, side: int, inputs: int | None, outputs: int, channels: int, style_dim: int, clamp: float):
        super().__init__()
        self.up = _StyledConvolution(inputs, outputs, side, style_dim, clamp, doubles=True) if inputs else None
        self.convolution = _StyledConvolution(outputs, outputs, side, style_dim, clamp, doubles=False)
        self.to_image = _ToImage(outputs, channels, style_dim, clamp)
        self.blur = _Blur()

    def forward(self, features: Tensor, image: Tensor | None, styles: Tensor) -> tuple[Tensor, Tensor]:
        if self.up is not None:
            features = self.up(features, styles[:, 0])
        features = self.convolution(features, styles[:, -2])
        detail = self.to_image(features, styles[:, -1]).to(styles.dtype)
        with _full_precision(detail):
            return features, detail if image is None else self.blur.doubled(image) + detail


class _DiscriminatorBlock(nn.Module):
    """Halves the side. Both branches are scaled by 1 / sqrt(2), so that their sum keeps the variance."""

    def __init__(self, inputs: int, outputs: int, clamp: float) -> None:
        super().__init__()
        self.convolution = _Convolution(inputs, inputs, 3, clamp)
        self.down = _Convolution(inputs, outputs, 3, clamp, halves=True, scale=math.sqrt(0.5))
        self.skip = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.blur = _Blur()

    def forward(self, features: Tensor) -> Tensor:
        skipped = F.conv2d(self.blur(features, padding=1), _equalised(self.skip, math.sqrt(0.5)), stride=2)
        return skipped + self.down(self.blur(self.convolution(features), padding=2))


class _StyledConvolution(nn.Module):
    """A modulated and demodulated convolution, then noise, a bias and the activation.

    The paper scales the weights for each sample. Scaling the input's and the output's channels gives the same result
    with one ordinary convolution.
    """

    fixed_noise: Tensor

    def __init__(self, inputs: int, outputs: int, side: int, style_dim: int, clamp: float, doubles: bool) -> None:
        super().__init__()
        self.style = _Linear(style_dim, inputs, initial_bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(1))
        self.register_buffer("fixed_noise", torch.randn(side, side))
        self.noise, self.blur, self._clamp = GaussianNoise(), _Blur() if doubles else None, clamp

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        with _full_precision(style):
            weight, modulation = _equalised(self.weight), self.style(style)
            # Demodulation cancels any common factor, so this one changes nothing. It keeps fp16 from overflowing.
            modulation = modulation / modulation.detach().abs().amax(1, keepdim=True)
            variance = F.linear(modulation.square(), weight.square().sum((2, 3)))
        features = features * _per_channel(modulation, features)
        if self.blur is None:
            features = F.conv2d(features, weight, padding=1)
        else:  # 4, because three quarters of the doubled grid are zeros
            features = self.blur(F.conv_transpose2d(features, weight.transpose(0, 1), stride=2), padding=1, gain=4.0)

        # The activation's gain goes into these small tensors, which saves a pass over the large one.
        bias, demodulation = GAIN * self.bias, GAIN * torch.rsqrt(variance + _EPSILON)
        features = torch.addcmul(_per_channel(bias, features), features, _per_channel(demodulation, features))
        noise = self.noise(features[:, :1]) if self.training else self.fixed_noise
        features += (GAIN * self.noise_strength * noise).to(features.dtype)
        return _clamped(F.leaky_relu_(features, SLOPE), self._clamp)


class _ToImage(nn.Module):
    """A modulated 1 x 1 convolution, without demodulation."""

    def __init__(self, inputs: int, channels: int, style_dim: int, clamp: float) -> None:
        super().__init__()
        self.style = _Linear(style_dim, inputs, initial_bias=1.0)
        self.weight = nn.Parameter(torch.randn(channels, inputs))
        self.bias = nn.Parameter(torch.zeros(channels))
        self._clamp = clamp

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        with _full_precision(style):
            weights = _equalised(self.weight) * self.style(style)[:, None]  # for each sample
        pixels = features.flatten(2).mT @ weights.mT + self.bias
        return _clamped(pixels.mT.unflatten(2, features.shape[2:]), self._clamp)


class _Convolution(nn.Module):
    """A convolution with a bias and the activation. Its output is multiplied by `scale`."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, clamp: float, halves: bool = False, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self._stride, self._padding = (2, 0) if halves else (1, kernel // 2)  # the blur before a halving pads
        self._gain, self._clamp = GAIN * scale, clamp * scale

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = _equalised(self.weight, self._gain), self._gain * self.bias
        features = F.conv2d(features, weight, bias, self._stride, self._padding)
        return _clamped(F.leaky_relu_(features, SLOPE), self._clamp)


class _Linear(nn.Module):
    """It learns `rate` times as fast as other layers do."""

    def __init__(self, inputs: int, outputs: int, rate: float = 1.0, initial_bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], initial_bias))
        self._rate = rate

    def forward(self, vectors: Tensor) -> Tensor:
        return F.linear(vectors, _equalised(self.weight, self._rate), self._rate * self.bias)


class _Blur(nn.Module):
    """The low-pass filter 1, 3, 3, 1 along both axes, which goes with every change of size."""

    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        taps = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
        self.register_buffer("kernel", torch.outer(taps, taps), persistent=False)

    def forward(self, features: Tensor, padding: int, gain: float = 1.0) -> Tensor:
        return _Filter.apply(features, self._kernels(features, gain), padding)

    def doubled(self, image: Tensor) -> Tensor:
        return F.conv_transpose2d(image, self._kernels(image, 4.0), stride=2, padding=1, groups=image.shape[1])

    def _kernels(self, features: Tensor, gain: float) -> Tensor:
        return (gain * self.kernel).repeat(features.shape[1], 1, 1, 1)


class _Filter(torch.autograd.Function):
    """Filters each channel with a symmetric 4 x 4 kernel. Its gradient is the same filter, with other padding.

    Torch's own second derivative of this convolution, which both penalties need, goes one channel at a time.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, kernels: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(kernels)
        ctx.padding = padding
        return F.conv2d(features, kernels.to(features.dtype), padding=padding, groups=len(kernels))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Filter.apply(gradient, *ctx.saved_tensors, 3 - ctx.padding), None, None


def _full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Styles and the summed image are small, and published networks computed them without mixed precision."""
    device = like.device.type  # torch.export can't save a block that turns off what is off already
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _equalised(weight: Tensor, gain: float = 1.0) -> Tensor:
    """Weights are stored with a variance of 1 and scaled when used, so Adam moves all layers equally fast."""
    return weight * (gain / math.sqrt(math.prod(weight.shape[1:])))


def _per_channel(values: Tensor, features: Tensor) -> Tensor:
    return values[..., None, None].to(features.dtype)


def _clamped(features: Tensor, limit: float) -> Tensor:
    return F.hardtanh(features, -limit, limit) if limit else features
