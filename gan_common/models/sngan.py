"""The residual networks of Miyato et al. 2018. At 32 px and a width of 128 they are the paper's for CIFAR-10."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from gan_common.models.parts import (
    CODE_SIZE,
    Discriminator,
    Modulation,
    Norm,
    Rebuildable,
    add_spectral_norm,
    condition_code,
    encode,
    normalisation,
    residual_widths,
)


class SNGANGenerator(Rebuildable):
    """The residual generator of Miyato et al. 2018. It gives images in [-1, 1].

    Call it with noise, N x latent_dim, and with class indices or embeddings if it was built for them.

    Args:
        image_size: The side of the images: 32, 64, 128 or 256.
        channels: 1 for grey and 3 for colour.
        width: The discriminator's width. The generator is twice as wide.
        latent_dim: The length of the noise vector.
        norm: batch, group or none.
        spectral_norm: Whether the weights get spectral norm.
        classes: The names of the classes to condition on, if any.
        embedding_dim: The length of the embeddings to condition on, if any.
    """

    def __init__(
        self,
        image_size: int = 32,
        channels: int = 3,
        width: int = 128,
        latent_dim: int = 128,
        norm: Norm = "batch",
        spectral_norm: bool = False,
        classes: Sequence[str] = (),
        embedding_dim: int = 0,
    ) -> None:
        super().__init__()
        widths = residual_widths(image_size, 2 * width)[::-1]
        self.condition = condition_code(classes, embedding_dim, CODE_SIZE, std=1.0)
        self.project = _xavier(nn.Linear(latent_dim, widths[0] * 4 * 4))
        self.blocks = nn.ModuleList(_Up(wide, narrow, norm, bool(self.condition)) for wide, narrow in pairwise(widths))
        self.to_image = nn.Sequential(
            normalisation(norm, widths[-1]),
            nn.ReLU(),
            _xavier(nn.Conv2d(widths[-1], channels, 3, padding=1)),
            nn.Tanh(),
        )
        if spectral_norm:
            for part in (self.project, self.blocks, self.to_image):
                add_spectral_norm(part)

    def forward(self, z: Tensor, condition: Tensor | None = None) -> Tensor:
        code, x = encode(self.condition, condition), self.project(z).unflatten(1, (-1, 4, 4))
        for block in self.blocks:
            x = block(x, code)
        return self.to_image(x)


class SNGANDiscriminator(Discriminator):
    """The residual discriminator of Miyato et al. 2018, with spectral norm.

    Args:
        image_size: The side of the images: 32, 64, 128 or 256.
        channels: 1 for grey and 3 for colour.
        width: The number of channels next to the image.
        classes: The names of the classes to condition on, if any.
        embedding_dim: The length of the embeddings to condition on, if any.
    """

    def __init__(
        self,
        image_size: int = 32,
        channels: int = 3,
        width: int = 128,
        classes: Sequence[str] = (),
        embedding_dim: int = 0,
    ) -> None:
        super().__init__()
        widths = residual_widths(image_size, width)[:-2]  # it halves the size down to 8 x 8
        blocks = [_Down(channels, width, halve=True, first=True)]
        blocks += [_Down(narrow, wide, halve=True) for narrow, wide in pairwise(widths)]
        self.blocks = nn.Sequential(*blocks, *(_Down(widths[-1], widths[-1], halve=False) for _ in range(2)))
        self.head = _xavier(nn.Linear(widths[-1], 1, bias=False))
        self.condition = condition_code(classes, embedding_dim, widths[-1], std=widths[-1] ** -0.5)
        add_spectral_norm(self)

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = F.relu(self.blocks(images)).sum((2, 3))
        return self.head(features).flatten(), features


class _Up(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm, conditional: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(normalisation(norm, channels) for channels in (inputs, outputs))
        self.modulations = nn.ModuleList([Modulation(inputs), Modulation(outputs)] if conditional else None)
        # BatchNorm would cancel these biases, and Adam would then move them by their gradients' rounding errors.
        bias = norm != "batch"
        self.first, self.second = _conv3(inputs, outputs, bias), _conv3(outputs, outputs, bias)
        self.shortcut = _xavier(nn.Conv2d(inputs, outputs, 1, bias=bias))

    def forward(self, x: Tensor, code: Tensor | None) -> Tensor:
        residual = self.first(F.interpolate(self._activate(0, x, code), scale_factor=2))
        return self.second(self._activate(1, residual, code)) + F.interpolate(self.shortcut(x), scale_factor=2)

    def _activate(self, index: int, x: Tensor, code: Tensor | None) -> Tensor:
        x = self.norms[index](x)
        return F.relu(x if code is None else self.modulations[index](x, code))


class _Down(nn.Module):
    def __init__(self, inputs: int, outputs: int, halve: bool, first: bool = False) -> None:
        super().__init__()
        pool = nn.AvgPool2d(2) if halve else nn.Identity()
        entry = nn.Identity() if first else nn.ReLU()  # a ReLU on the image would erase its dark half
        self.residual = nn.Sequential(entry, _conv3(inputs, outputs), nn.ReLU(), _conv3(outputs, outputs), pool)
        self.shortcut = (
            nn.Sequential(nn.AvgPool2d(2), _xavier(nn.Conv2d(inputs, outputs, 1))) if halve else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x) + self.shortcut(x)


def _conv3(inputs: int, outputs: int, bias: bool = True) -> nn.Module:
    return _xavier(nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias), gain=2**0.5)


def _xavier(layer: nn.Linear | nn.Conv2d, gain: float = 1.0) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
