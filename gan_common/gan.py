"""What the two GAN scripts have in common: their less usual settings, penalties and augmentation."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from gan_common import UserError
from gan_common.augment import AUGMENT_NOISE, Augmentation, diff_augment
from gan_common.data import DataSettings
from gan_common.evaluation import EvalSettings, check_scoring
from gan_common.losses import LossName, gradient_penalty
from gan_common.models import NetworkSettings, build_networks
from gan_common.run import Count, FineTuneSettings, Limits, Run, RunSettings
from gan_common.training import MicroBatch, ScheduleName, Step, Stream, uniform

__all__ = ["GANSettings", "Regulariser", "check_settings"]


@dataclass(kw_only=True)
class _Objective:
    """The loss, penalties and augmentation."""

    loss: LossName = "non-saturating"
    """The adversarial objective. wasserstein comes with its gradient penalty."""
    label_smoothing: Annotated[float, Limits(0, 0.5)] = 0.0
    """Real images get the label 1 minus this."""
    gp_weight: float = 10.0
    """Weight of the wasserstein loss's gradient penalty."""
    r1_gamma: float = 0.0
    """Adds gamma / 2 times D's squared gradient on real images."""
    r2_gamma: float = 0.0
    """Adds gamma / 2 times D's squared gradient on generated images."""
    penalty_every: Count = 1
    """Apply R1 and R2 only every so many steps, that many times stronger."""
    flip: bool = False
    """Mirror real images at random."""
    augment: tuple[Augmentation, ...] = ()
    """DiffAugment on all that D sees. It helps most with few images."""


@dataclass(kw_only=True)
class _Optimisation:
    """Optimisation."""

    betas: tuple[Annotated[float, Limits(0, 0.99999)], float] = (0.3, 0.95)
    """Adam's decay rates."""
    lr_schedule: ScheduleName = "constant"
    """How both learning rates decay to 0 over the run."""
    warmup_steps: int = 0
    """Steps over which the learning rates rise from 0."""
    max_grad_norm: float = 0.0
    """Clip each player's gradient to this norm; 0 for no clipping."""


@dataclass(kw_only=True)
class GANSettings(
    _Optimisation, _Objective, EvalSettings, FineTuneSettings, NetworkSettings, DataSettings, RunSettings
):
    """All the settings that the two GAN scripts have in common. A script may declare any of them again."""


def check_settings(settings: GANSettings, run: Run) -> None:
    """Refuse what is wrong whatever the data is, so that nobody waits for images to be decoded first.

    Args:
        settings: The script's settings.
        run: The run.
    """
    check_scoring(settings, settings.eval_samples)
    for file in () if run.has_trained else settings.init_files:
        if not Path(file).expanduser().exists():
            raise UserError(
                f"There is no file or folder {file!r} for --init-from. Pass a run, an export or a state dict."
            )
    channels, has_penalty = settings.channels or 1, Regulariser(settings).has_penalty
    shape = (channels, settings.image_size, settings.image_size)
    run.check_sizes(lambda: build_networks(settings, channels, has_penalty=has_penalty), shape)


class Regulariser:
    """The augmentation and the gradient penalties that the settings ask for. By default there are none.

    Args:
        settings: The script's settings.
    """

    def __init__(self, settings: GANSettings) -> None:
        self._settings = settings
        self.has_penalty = bool(settings.loss == "wasserstein" or settings.r1_gamma or settings.r2_gamma)
        """Whether any penalty is on. `build_networks` then keeps BatchNorm out of the discriminator."""
        self.streams: dict[str, Stream] = {}
        """The random numbers that it needs. Pass them to `Step.batch` as keywords."""
        if settings.loss == "wasserstein":
            self.streams["mix"] = uniform(1, 1, 1)
        if settings.augment:
            self.streams["jitter"] = uniform(2, AUGMENT_NOISE)

    def augment(self, real: Tensor, fake: Tensor, micro: MicroBatch) -> tuple[Tensor, Tensor]:
        """Both sets of images as D should see them. A micro-batch gets the same augmentation in every turn.

        Args:
            real: The real images.
            fake: The generated images.
            micro: The micro-batch that they belong to.
        """
        policy = self._settings.augment
        if not policy:
            return real, fake
        return diff_augment(real, micro.jitter[:, 0], policy), diff_augment(fake, micro.jitter[:, 1], policy)

    def logits_and_penalties(
        self, D: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, micro: MicroBatch, step: Step
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """D(real), D(fake), and the weighted penalties that are due in this step, by name. Add those to D's loss.

        R1 and R2 differentiate the same passes that the loss uses, which is why this makes them.

        Args:
            D: The discriminator, as a function of images alone.
            real: The real images.
            fake: The generated images.
            micro: The micro-batch that they belong to.
            step: The step.
        """
        settings, penalties = self._settings, {}
        steps_covered = settings.penalty_every if step.every(settings.penalty_every) else 0
        r1, r2 = steps_covered * settings.r1_gamma / 2, steps_covered * settings.r2_gamma / 2
        real, fake = real.detach().requires_grad_(r1 > 0), fake.detach().requires_grad_(r2 > 0)
        real_logits, fake_logits = D(real), D(fake)
        if r1:
            penalties["r1"] = r1 * gradient_penalty(real_logits, real)
        if r2:
            penalties["r2"] = r2 * gradient_penalty(fake_logits, fake)
        if settings.loss == "wasserstein":
            between = torch.lerp(fake, real, micro.mix).detach().requires_grad_()
            penalties["gp"] = settings.gp_weight * gradient_penalty(D(between), between, target_norm=1.0)
        return real_logits, fake_logits, penalties
