"""What to refuse before the data is read, and what to suggest once it has been."""

from gan_common import UserError, say
from gan_common.data import ImageSet
from gan_common.evaluation import check_scoring
from gan_common.gan.settings import GANSettings
from gan_common.models import build_networks
from gan_common.run import Run, preset_of

_FEW_IMAGES = 1000
_OBLONG = 1.1  # the longer side over the shorter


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
    """As a run begins, say if another recipe suits its images better.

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
    recipe = ("architecture", "loss", "g_lr", "d_lr")
    has_defaults = all(getattr(settings, name) == getattr(type(settings), name) for name in recipe)
    if has_defaults and data.channels == 3 and not preset_of(settings).name:
        say("The plain DCGAN is tuned on small grey images. For photographs, --preset photos does far better.")
    if settings.architecture != "stylegan2":
        return
    if not preset_of(settings).name and not settings.has_penalty:
        say("--architecture names only the networks. --preset stylegan2 adds the paper's rates and penalties.")
    if len(data) < _FEW_IMAGES:
        say(
            f"{len(data):,} images are few for a StyleGAN2 that starts from nothing. "
            "Pass a trained one as --init-from, or use --preset photos."
        )
