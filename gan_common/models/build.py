"""From settings to a generator and a discriminator."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import nn

from gan_common._internal.limits import Limits
from gan_common._internal.messages import UserError, warn
from gan_common.models.dcgan import DCGANDiscriminator, DCGANGenerator
from gan_common.models.parts import EmbeddingCode, Norm
from gan_common.models.projected import ProjectedDiscriminator, SkipGenerator
from gan_common.models.r3gan import R3GANDiscriminator, R3GANGenerator
from gan_common.models.sngan import SNGANDiscriminator, SNGANGenerator
from gan_common.models.stylegan2 import StyleGAN2Discriminator, StyleGAN2Generator

_ADDED = {"role": "added"}  # what `gan_common.run.added` declares, which models can't import
_OF_STYLEGAN2 = ("max_width", "style_dim", "mapping_layers", "style_mixing", "clamp")


@dataclass(kw_only=True)
class NetworkSettings:
    """Which networks to train."""

    architecture: Literal["dcgan", "sngan", "r3gan", "projected", "hybrid", "stylegan2"] = "dcgan"
    """The pair of networks. The D of projected and hybrid is on a frozen ResNet-18; hybrid is the one for photos."""
    image_size: int | tuple[int, int] = 32
    """32, 64, 128 or 256; for stylegan2, 8 to 1024. For projected and hybrid, any height and width from 32 to 512."""
    width: Annotated[int, Limits(1)] = 32
    """Channels next to the image."""
    latent_dim: Annotated[int, Limits(1)] = 100
    """Length of the noise vector."""
    g_norm: Norm | None = None
    """Normalisation in the generator. By default batch; r3gan and stylegan2 have none."""
    d_norm: Norm | None = None
    """Normalisation in D, for dcgan, projected and hybrid. By default batch, or none with a gradient penalty."""
    g_spectral_norm: bool = False
    """Spectral norm on the generator's weights."""
    d_spectral_norm: bool = False
    """Spectral norm on the discriminator's weights. sngan, projected and hybrid always have it."""
    head_factor: Annotated[int, Limits(1)] = field(default=4, metadata=_ADDED)
    """projected and hybrid: D's heads on the ResNet's deeper stages have this many times --width channels."""
    max_width: Annotated[int, Limits(1)] = field(default=512, metadata=_ADDED)
    """stylegan2: channels double at each halving of the image, up to this many."""
    style_dim: Annotated[int, Limits(1)] | None = field(default=None, metadata=_ADDED)
    """stylegan2: length of the style vector. By default, --latent-dim."""
    mapping_layers: Annotated[int, Limits(1)] = field(default=8, metadata=_ADDED)
    """stylegan2: depth of the network from noise to style."""
    style_mixing: Annotated[float, Limits(0, 1)] = field(default=0.9, metadata=_ADDED)
    """stylegan2: the share of generated images in training whose finer layers take a second style."""
    clamp: float = field(default=0.0, metadata=_ADDED)
    """stylegan2: hold activations within plus or minus this, so that fp16 can't overflow; 0 for no limit."""

    @property
    def height_and_width(self) -> tuple[int, int]:
        """The images' height and width, however `image_size` was given."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else (size[0], size[1])


def build_networks(
    settings: NetworkSettings,
    channels: int,
    *,
    classes: Sequence[str] | None = None,
    embeddings: np.ndarray | None = None,
    has_penalty: bool = False,
    norm_group: int = 4,
) -> tuple[nn.Module, nn.Module]:
    """The generator and the discriminator that the settings ask for.

    Args:
        settings: The architecture and its sizes.
        channels: 1 for grey and 3 for colour.
        classes: The names of the classes to condition on, if any.
        embeddings: The data's embeddings, to condition on them. They set how the networks centre and scale one.
        has_penalty: Whether a gradient penalty will be taken. The discriminator then has no BatchNorm unless the
            settings ask for it.
        norm_group: How many consecutive samples share the minibatch standard deviation of stylegan2.
    """
    condition: dict[str, Any] = {
        "classes": list(classes or ()),
        "embedding_dim": 0 if embeddings is None else embeddings.shape[1],
    }
    g_options = (settings.latent_dim, settings.g_norm or "batch", settings.g_spectral_norm)
    if settings.architecture != "stylegan2":
        _refuse(settings, *_OF_STYLEGAN2)
    networks: tuple[nn.Module, nn.Module]
    match settings.architecture:
        case "dcgan":
            shape = (_side(settings), channels, settings.width)
            networks = (
                DCGANGenerator(*shape, *g_options, **condition),
                DCGANDiscriminator(*shape, _d_norm(settings, has_penalty), settings.d_spectral_norm, **condition),
            )
        case "sngan":
            _refuse(settings, "d_norm")
            shape = (_side(settings), channels, settings.width)
            networks = SNGANGenerator(*shape, *g_options, **condition), SNGANDiscriminator(*shape, **condition)
        case "r3gan":
            _refuse(settings, "g_norm", "d_norm", "g_spectral_norm", "d_spectral_norm")
            shape = (_side(settings), channels, settings.width)
            networks = R3GANGenerator(*shape, settings.latent_dim, **condition), R3GANDiscriminator(*shape, **condition)
        case "projected" | "hybrid":
            sizes, is_hybrid = (settings.image_size, channels, settings.width), settings.architecture == "hybrid"
            d_norm, factor = _d_norm(settings, has_penalty), settings.head_factor
            networks = (
                SkipGenerator(*sizes, *g_options, **condition, upsampling="transposed" if is_hybrid else "bilinear"),
                ProjectedDiscriminator(*sizes, d_norm, **condition, thumbnail=is_hybrid, head_factor=factor),
            )
        case "stylegan2":
            _refuse(settings, "g_norm", "d_norm", "g_spectral_norm", "d_spectral_norm")
            shape = (_side(settings), channels, settings.width)
            both: dict[str, Any] = condition | {"max_width": settings.max_width, "clamp": settings.clamp}
            styles = (settings.style_dim, settings.mapping_layers, settings.style_mixing)
            networks = (
                StyleGAN2Generator(*shape, settings.latent_dim, *styles, **both),
                StyleGAN2Discriminator(*shape, samples_per_group=norm_group, **both),
            )
    if embeddings is not None:
        spread, centre = torch.std_mean(
            torch.tensor(embeddings[:: len(embeddings) // 50_000 + 1]).double(), 0, correction=0
        )
        for network in networks:
            assert isinstance(network.condition, EmbeddingCode)
            network.condition.centre.copy_(centre)
            network.condition.spread.copy_(spread.norm() or torch.ones(()))  # to a mean squared length of 1
    return networks


def _side(settings: NetworkSettings) -> int:
    height, width = settings.height_and_width
    if height != width:
        raise UserError(f"{settings.architecture} makes only squares. Give one --image-size, or use --preset photos.")
    return height


def _d_norm(settings: NetworkSettings, has_penalty: bool) -> Norm:
    if has_penalty and settings.d_norm == "batch":
        warn("Through BatchNorm, a gradient penalty is not per sample. Consider --d-norm group or none.", once=True)
    return settings.d_norm or ("none" if has_penalty else "batch")


def _refuse(settings: NetworkSettings, *names: str) -> None:
    for name in names:
        if getattr(settings, name) not in ("none", getattr(NetworkSettings, name)):
            raise UserError(f"--{name.replace('_', '-')} does not apply to {settings.architecture}. Leave it out.")
