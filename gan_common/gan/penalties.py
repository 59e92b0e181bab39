"""Penalties on the gradients of the two networks."""

import math

import torch
from torch import Tensor

from gan_common import UserError
from gan_common.gan.settings import LazyPenaltySettings
from gan_common.losses import gradient_penalty
from gan_common.models import StyleGAN2Generator
from gan_common.run import Run
from gan_common.training import KeyedNoise, MicroBatch, Player, Step, Stream, normal

_SLOWEST_RATE = 0.01  # of the running mean of path lengths


def slope_penalty(logits: Tensor, images: Tensor, target_norm: float = 0.0) -> Tensor:
    """The mean of (|dD/dx| - target_norm)^2. If D judges patches, D(x) is the mean over an image's patches.

    Args:
        logits: The discriminator's output for `images`.
        images: They must have required grad when the discriminator saw them.
        target_norm: 0 for R1 and R2, and 1 for WGAN-GP.
    """
    per_image = logits.flatten(1).mean(1) if logits.ndim > 1 else logits
    return gradient_penalty(per_image, images, target_norm)


class PathLengthPenalty:
    """Makes a step in any direction of style space change the image equally much (Karras et al. 2020, equation 4).

    Args:
        settings: The script's settings. With a `path_length_weight` of 0, this does nothing.
        run: The run, which is given the running mean of the lengths to track.
        G: The player of a `StyleGAN2Generator`.
    """

    def __init__(self, settings: LazyPenaltySettings, run: Run, G: Player) -> None:
        self._settings, self._accelerator, self._G = settings, run.accelerator, G
        self._mean, self._count = (torch.zeros((), device=run.accelerator.device) for _ in range(2))
        if not settings.path_length_weight:
            return
        if not isinstance(G.network, StyleGAN2Generator):
            raise UserError("--path-length-weight needs the styles of --architecture stylegan2. Set it to 0.")
        self._style_shape = G.network.style_shape
        self._z = _halved(normal(G.network.arguments["latent_dim"]))
        run.track(path_length=self)

    def take_turn(self, step: Step, conditions: Stream | None = None) -> None:
        """If it is due, update G on half of a new batch, in a turn named "path". Call it once in every step.

        Args:
            step: The step.
            conditions: A stream of class indices or embeddings, if G takes them.
        """
        G, weight, every = self._G, self._settings.path_length_weight, self._settings.path_length_every
        if not weight or not step.every(every):
            return
        batch = step.batch(z=self._z, conditions=[_halved(conditions)] if conditions else [])
        has_mean = self._count > 0  # the first turn only measures: a target of 0 would shrink a pretrained G's variety
        with G.turn(batch, "path") as micro_batches:
            for micro in micro_batches:
                with self._accelerator.accumulate(G.model):
                    lengths = self._lengths(micro)
                    G.backward(every * weight * has_mean * (lengths - self._mean).square().mean(), path_length=lengths)

        # The mean moves after the turn, by the global batch's value. It is a plain mean for the first 100 turns.
        measured = G.logged("path_length")
        self._count += measured.isfinite()  # fp16 may overflow
        moved = torch.lerp(self._mean, measured, (1 / self._count).clamp(min=_SLOWEST_RATE))
        torch.where(measured.isfinite(), moved, self._mean, out=self._mean)

    def state_dict(self) -> dict[str, Tensor]:
        """The running mean of the lengths, which checkpoints hold."""
        return {"mean": self._mean, "count": self._count}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Go back to a saved state.

        Args:
            state: What `state_dict` returned.
        """
        self._mean.copy_(state["mean"])
        self._count.copy_(state["count"])

    def _lengths(self, micro: MicroBatch) -> Tensor:
        """|d(image . direction) / d styles| for each sample."""
        shift = micro.z.new_zeros(len(micro.z), *self._style_shape, requires_grad=True)
        images = self._G(micro.z, *micro.conditions, style_shift=shift)
        direction = KeyedNoise()(images)  # drawn on the device: at 1,024 px a stream would keep it waiting
        along_direction = (images * direction).sum() / math.sqrt(images[0, 0].numel())
        (gradient,) = torch.autograd.grad(along_direction, shift, create_graph=True)
        return gradient.square().sum(2).mean(1).sqrt()


def _halved(stream: Stream) -> Stream:
    """Every second row, which halves the turn's memory. A group of an odd size can't be halved on every layout."""
    return lambda draw: stream(draw) if draw.layout.group_size % 2 else stream(draw)[::2]
