"""The settings that the two GAN scripts have in common, and what to refuse of them before the data is read."""

from dataclasses import dataclass
from typing import Annotated

from gan_common import UserError, say
from gan_common.augment import Augmentation
from gan_common.data import DataSettings, ImageSet
from gan_common.evaluation import EvalSettings, check_scoring
from gan_common.losses import LossName
from gan_common.models import NetworkSettings, build_networks
from gan_common.run import Count, FineTuneSettings, Limits, Run, RunSettings, added
from gan_common.training import ScheduleName

_OBLONG = 1.1  # the longer side over the shorter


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
    augment_target: Annotated[float, Limits(0, 1)] = added(0.0)
    """Above 0, --augment is applied more often while the mean sign of D's real logits is above this. Try 0.6."""


@dataclass(kw_only=True)
class _Optimisation:
    """Optimisation."""

    betas: tuple[Annotated[float, Limits(0, 0.99999)], float] = (0.3, 0.95)
    """Adam's decay rates."""
    g_muon_lr: float = added(0.0)
    """Above 0, G's hidden layers learn at this rate from orthogonalised gradients (Muon), in place of --g-lr."""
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

    @property
    def has_penalty(self) -> bool:
        """Whether a gradient penalty is on. `build_networks` then keeps BatchNorm out of the discriminator."""
        return bool(self.loss == "wasserstein" or self.r1_gamma or self.r2_gamma)


@dataclass(kw_only=True)
class LazyPenaltySettings:
    """Penalties that take a turn of their own every few steps, as in StyleGAN2."""

    r1_turn: bool = added(False)
    """Give R1 an update of its own every --penalty-every steps, in place of adding it to D's loss."""
    path_length_weight: float = added(0.0)
    """stylegan2: weight of the penalty that makes every step in style space change the image equally much."""
    path_length_every: Count = added(4)
    """Steps between the updates of the path-length penalty."""


def check_settings(settings: GANSettings, run: Run) -> None:
    """Refuse what is wrong whatever the data is, so that nobody waits for images to be decoded first.

    Args:
        settings: The script's settings.
        run: The run.
    """
    check_scoring(settings, settings.eval_samples)
    if settings.augment_target and not settings.augment:
        raise UserError(
            "--augment-target has no augmentation to adapt. Pass --augment color translation cutout, "
            "or --augment-target 0."
        )
    channels = settings.channels or 1
    shape = (channels, *settings.height_and_width)
    run.check_sizes(lambda: build_networks(settings, channels, has_penalty=settings.has_penalty), shape)


def advise_on_data(settings: GANSettings, run: Run, data: ImageSet) -> None:
    """As a run begins, offer an oblong size if that would keep much more of each picture.

    Args:
        settings: The script's settings.
        run: The run.
        data: The images.
    """
    if run.has_trained or settings.init_from:
        return
    side, stretch = min(settings.height_and_width), max(data.proportions, 1 / data.proportions)
    whole = (side, round(side * stretch))[:: 1 if data.proportions > 1 else -1]
    if isinstance(settings.image_size, int) and stretch >= _OBLONG:
        preset = "" if settings.architecture in ("projected", "hybrid") else " --preset photos"
        say(f"To train on the whole of each picture, pass --image-size {whole[0]} {whole[1]}{preset}.")
