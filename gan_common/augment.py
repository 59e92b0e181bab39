"""Augmentations, as pure functions of images and noise, so that any layout gives the same result."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = ["AUGMENT_NOISE", "Augmentation", "Repaint", "Warp", "diff_augment"]

Augmentation = Literal["color", "translation", "cutout"]
"""One of color, translation and cutout."""

AUGMENT_NOISE = 7
"""How many uniform numbers `diff_augment` needs for each image."""


@dataclass(frozen=True)
class Warp:
    """A random zoom, stretch, turn and shift of each image, for training a classifier."""

    NOISE: ClassVar[int] = 5
    """How many uniform numbers a warp needs for each image."""

    zoom: tuple[float, float] = (1.0, 1.0)
    """The smallest and the largest factor. Above 1 crops the image, and below 1 shrinks it."""
    stretch: float = 1.0
    """The width changes by up to this factor, either way."""
    degrees: float = 0.0
    """The image turns by up to this angle, either way."""
    shift: float = 0.0
    """The image moves by up to this share of its size, on top of the room that a crop leaves."""
    outside: Literal["edge", "black"] = "edge"
    """What shows beyond the image: its edges, repeated, or black."""

    def __call__(self, images: Tensor, noise: Tensor) -> Tensor:
        """The warped images.

        Args:
            images: N x C x H x W.
            noise: N x `Warp.NOISE` numbers in [0, 1), which decide each image's warp.
        """
        zoom, stretch, turn, right, down = (2 * noise - 1).unbind(1)
        height = 1 / (self.zoom[0] * (self.zoom[1] / self.zoom[0]) ** ((zoom + 1) / 2))  # of the view, in images
        width, angle = height * self.stretch**stretch, torch.deg2rad(self.degrees * turn)
        room_x, room_y = ((1 - side).clamp(min=0) + 2 * self.shift for side in (width, height))
        cos, sin = angle.cos(), angle.sin()
        rows = [width * cos, -height * sin, room_x * right, width * sin, height * cos, room_y * down]
        grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
        if self.outside == "black":
            return F.grid_sample(images + 1, grid, align_corners=False) - 1
        for axis, size in enumerate(images.shape[:1:-1]):  # MPS has no border padding
            grid[..., axis].clamp_(1 / size - 1, 1 - 1 / size)
        return F.grid_sample(images, grid, align_corners=False)


@dataclass(frozen=True)
class Repaint:
    """Multiplies images by a random colour and a random texture, of either sign, so that only their shapes remain."""

    _TEXTURE_SIDES: ClassVar[tuple[int, ...]] = (4, 9, 20)
    NOISE: ClassVar[int] = 5 + sum(1 + side**2 for side in _TEXTURE_SIDES)
    """How many uniform numbers it needs for each image."""

    share: float = 1.0
    """The share of the images that it changes."""

    def __call__(self, images: Tensor, noise: Tensor) -> Tensor:
        """The repainted images.

        Args:
            images: N x C x H x W, in [-1, 1].
            noise: N x `Repaint.NOISE` numbers in [0, 1), which decide each image's paint.
        """
        sizes = [1, 1, 3, *(1 + side**2 for side in self._TEXTURE_SIDES)]
        coin, grey, tint, *textures = noise[:, :, None, None].split(sizes, 1)
        tint = tint.repeat(1, 2, 1, 1)[:, : images.shape[1]]  # a fourth channel gets the first one's
        paint = 0.8 * (2 * grey - 1) + 0.4 * (2 * tint - 1)
        for side, texture in zip(self._TEXTURE_SIDES, textures, strict=True):
            strength, pattern = texture[:, :1], 2 * texture[:, 1:].reshape(-1, 1, side, side) - 1
            paint = paint + strength * F.interpolate(pattern, images.shape[2:], mode="bilinear")
        return torch.where(coin < self.share, (images * paint).clamp(-1, 1), images)


def diff_augment(
    images: Tensor, noise: Tensor, policy: Collection[Augmentation], is_applied: Tensor | None = None
) -> Tensor:
    """DiffAugment (Zhao et al. 2020). Apply it to all that the discriminator sees, in both turns.

    Args:
        images: N x C x H x W, in [-1, 1].
        noise: N x `AUGMENT_NOISE` numbers in [0, 1), such as `uniform(AUGMENT_NOISE)` draws.
        policy: Which augmentations to apply.
        is_applied: N x 3 booleans: whether an image gets color, translation and cutout. By default, all images do.
    """
    brightness, saturation, contrast, *positions = noise.reshape(len(images), AUGMENT_NOISE, 1, 1, 1).unbind(1)

    def where_applied(column: int, changed: Tensor, unchanged: Tensor) -> Tensor:
        if is_applied is None:
            return changed
        return torch.where(is_applied[:, column].view(-1, 1, 1, 1), changed, unchanged)

    if "color" in policy:
        changed = images + (brightness - 0.5)
        changed = _stretch(changed, changed.mean(1, keepdim=True), 2 * saturation)
        changed = _stretch(changed, changed.mean((1, 2, 3), keepdim=True), contrast + 0.5)
        images = where_applied(0, changed, images)
    if "translation" in policy:
        images = where_applied(1, _shifted(images, positions[0], positions[1]), images)
    if "cutout" in policy:
        hole = _band(images, 2, positions[2]) & _band(images, 3, positions[3])
        images = images.masked_fill(hole if is_applied is None else hole & is_applied[:, 2].view(-1, 1, 1, 1), 0)
    return images


def _stretch(images: Tensor, centre: Tensor, factor: Tensor) -> Tensor:
    return centre + factor * (images - centre)


def _shifted(images: Tensor, down: Tensor, right: Tensor) -> Tensor:
    """By up to an eighth of the size either way, filling with 0."""
    reaches = [round(size / 8) for size in images.shape[2:]]
    moved = F.pad(images, [reaches[1]] * 2 + [reaches[0]] * 2)
    for axis, reach, noise in zip((2, 3), reaches, (down, right), strict=True):
        sources = _coordinates(images, axis) + (noise * (2 * reach + 1)).long()
        moved = moved.gather(axis, sources.expand(-1, *(-1 if at == axis else moved.shape[at] for at in (1, 2, 3))))
    return moved


def _band(images: Tensor, axis: int, noise: Tensor) -> Tensor:
    """A mask of half the size, centred anywhere in the image."""
    size = images.shape[axis]
    offsets = _coordinates(images, axis, start=size // 4) - (noise * (size + 1)).long()
    return offsets == offsets.clamp(0, size // 2 - 1)


def _coordinates(images: Tensor, axis: int, start: int = 0) -> Tensor:
    return torch.arange(start, start + images.shape[axis], device=images.device).view(-1, *[1] * (3 - axis))
