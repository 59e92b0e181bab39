"""The random numbers and the state behind augmentation and the gradient penalties."""

from typing import Any, get_args

import torch
from torch import Tensor

from gan_common.augment import AUGMENT_NOISE, Augmentation
from gan_common.gan.settings import GANSettings
from gan_common.models import ProjectedDiscriminator
from gan_common.run import Run
from gan_common.training import Player, Stream, uniform

# If nearly all images are augmented, G learns to put the augmentation into its own.
_HIGHEST_PROBABILITY = 0.8
# The speed of adapting: an error of 1 in the mean sign moves the probability by 1 in this many images.
_IMAGES_TO_ADAPT = 10_000


class AdaptiveAugmentation:
    """The probability of each kind of augmentation, which follows D's confidence (Karras et al. 2020)."""

    def __init__(self, target: float, device: torch.device) -> None:
        self._target = target
        self.probability = torch.zeros((), device=device)

    def update(self, real_sign: Tensor, batch_size: int) -> None:
        """`real_sign` is the global batch's mean sign of D's logits on real images. It nears 1 as D memorises them.

        The paper moves up or down by a fixed step. Ours follows the error, so rounding can't reverse it.
        """
        change = (real_sign - self._target) * (batch_size / _IMAGES_TO_ADAPT)
        self.probability.add_(change).clamp_(0, _HIGHEST_PROBABILITY)

    def state_dict(self) -> dict[str, Tensor]:
        return {"probability": self.probability}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.probability.copy_(state["probability"])


class Regulariser:
    """What the settings' augmentation and penalties need: their random numbers, and the probability that adapts.

    Args:
        settings: The script's settings.
        run: The run, which is given the state of adaptive augmentation to track.
        D: The discriminator's player.
    """

    def __init__(self, settings: GANSettings, run: Run, D: Player) -> None:
        self._settings, self._accelerator, self._D = settings, run.accelerator, D
        self.streams: dict[str, Stream] = {}
        """To pass to `Step.batch` as keywords. `jitter` and `coins` have a column for real images and one for fakes."""
        if settings.loss == "wasserstein":
            self.streams["mix"] = uniform(1, 1, 1)
        if settings.augment:
            self.streams["jitter"] = uniform(2, AUGMENT_NOISE)
        self._adaptive: AdaptiveAugmentation | None = None
        if settings.augment_target:
            self.streams["coins"] = uniform(2, len(get_args(Augmentation)))
            self._adaptive = AdaptiveAugmentation(settings.augment_target, run.accelerator.device)
            run.track(augmentation=self._adaptive)
        run.pin_backbone(D.network)

    @property
    def probability(self) -> Tensor | float:
        """How often each kind of augmentation is applied. It is 1 unless `--augment-target` adapts it."""
        return self._adaptive.probability if self._adaptive else 1.0

    def project(self, images: Tensor) -> Any:
        """The features of D's frozen backbone, which D takes in place of images. If it has none, the images.

        Args:
            images: N x C x H x W.
        """
        network = self._D.network
        if not isinstance(network, ProjectedDiscriminator) or self._settings.has_penalty:  # a penalty needs the pixels
            return images
        with self._accelerator.autocast():
            return network.project(images)

    def to_log(self, real_logits: Tensor, fake_logits: Tensor) -> dict[str, Tensor]:
        """Values for D's `backward` to log. `adapt` reads one of them back.

        Args:
            real_logits: D's output on real images.
            fake_logits: D's output on generated images.
        """
        logged = {"real_logit": real_logits, "fake_logit": fake_logits}
        if self._adaptive:
            logged |= {"real_sign": torch.where(real_logits > 0, 1, -1), "augment_p": self._adaptive.probability}
        return logged

    def adapt(self) -> None:
        """Move the probability of adaptive augmentation, if that is on. Call it once in each step, after the turns."""
        if self._adaptive:
            self._adaptive.update(self._D.logged("real_sign"), self._settings.batch_size)
