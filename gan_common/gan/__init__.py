"""What the two GAN scripts have in common: their less usual settings, penalties and augmentation."""

from gan_common.gan.penalties import PathLengthPenalty, slope_penalty
from gan_common.gan.regulariser import Regulariser
from gan_common.gan.settings import GANSettings, LazyPenaltySettings, advise_on_data, check_settings

__all__ = [
    "GANSettings",
    "LazyPenaltySettings",
    "PathLengthPenalty",
    "Regulariser",
    "advise_on_data",
    "check_settings",
    "slope_penalty",
]
