"""Named recipes for the GAN scripts, and the rule that picks one. docs/gans.md describes each."""

from collections.abc import Collection, Mapping
from itertools import count, takewhile
from typing import Any

from torch import Tensor

from gan_common import UserError, say
from gan_common.data import ImageFacts
from gan_common.models.stylegan2_files import NVIDIAS_CLAMP, from_other_code, reaches_the_clamp, sizes_of
from gan_common.run import FineTuneSettings, Preset
from gan_common.run.init_from import saved_shapes
from gan_common.settings.command_line import flags_for
from gan_common.storage.saved_weights import read_weights

__all__ = ["CGAN_PRESETS", "CIFAR10_PRESETS", "DCGAN_PRESETS", "fit_fine_tuning", "fit_stylegan2", "preset_for_images"]

_LONG_RUN = {"architecture": "dcgan", "eval_every": 5000, "sample_every": 1000, "checkpoint_every": 2500}
_CIFAR10 = {**_LONG_RUN, "data": "uoft-cs/cifar10", "eval_samples": 50_000}
_SNGAN = {
    **_CIFAR10, "architecture": "sngan", "width": 128, "latent_dim": 128, "loss": "hinge", "d_updates": 5,
    "g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.0, 0.9), "lr_schedule": "linear", "checkpoint_every": 1000,
}  # fmt: skip
# One group is textbook BatchNorm, so this runs on one device; lower --norm-group for more.
_DCGAN = {
    **_LONG_RUN, "image_size": 64, "batch_size": 128, "norm_group": 128, "g_lr": 2e-4, "d_lr": 2e-4,
    "betas": (0.5, 0.999), "ema_half_life": 0, "steps": 50_000, "eval_samples": 50_000,
}  # fmt: skip
# The discriminator of Projected GAN (Sauer et al. 2021) and one on thumbnails, with adaptive augmentation (Karras et
# al. 2020). Groups of 2 let the small batch start on 8 devices.
_PHOTOS = {
    "data": "flowers-sample", "architecture": "hybrid", "image_size": 64, "width": 16, "latent_dim": 48,
    "g_norm": "group", "batch_size": 16, "norm_group": 2, "loss": "hinge", "g_lr": 6e-3, "d_lr": 4e-3,
    "betas": (0.0, 0.99), "flip": True, "augment": ("translation", "cutout"), "augment_target": 0.6, "steps": 8000,
    "eval_every": 1000, "eval_samples": 1000, "g_muon_lr": 2e-3, "head_factor": 12,
}  # fmt: skip
# Karras et al. 2020, with the sizes that their ADA paper has at 256 px. A penalty's turn is one more update every k
# steps, so the rates are 2.5e-3 times k / (k + 1).
_STYLEGAN2 = {
    "data": "flowers-sample", "architecture": "stylegan2", "image_size": 256, "width": 64, "latent_dim": 512,
    "clamp": 256.0, "batch_size": 16, "norm_group": 2, "g_lr": 2e-3, "d_lr": 2.35e-3, "betas": (0.0, 0.99),
    "r1_gamma": 0.8192, "r1_turn": True, "penalty_every": 16, "path_length_weight": 2.0, "flip": True,
    "augment": ("color", "translation", "cutout"), "augment_target": 0.6, "ema_half_life": 5000, "steps": 50_000,
    "eval_every": 5000, "sample_every": 1000,
}  # fmt: skip
_FOR_YOUR_IMAGES: dict[str, dict[str, Any]] = {
    "photos": _PHOTOS,
    "small-photos": {**_PHOTOS, "image_size": 32, "flip": False},  # such images are often characters
    "stylegan2": _STYLEGAN2,
    "dcgan": {"architecture": "dcgan"},  # the scripts' own defaults
}
_USUAL_PRESETS = {"hybrid": "photos", "dcgan": "dcgan"}  # for each architecture

CIFAR10_PRESETS: dict[str, dict[str, Any]] = {
    # The DCGAN pair with the hinge loss and spectral norm of Miyato et al. 2018.
    "cifar10": {
        **_CIFAR10, "width": 128, "latent_dim": 128, "flip": True, "loss": "hinge", "d_norm": "none",
        "d_spectral_norm": True, "g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.5, 0.999), "ema_half_life": 500_000,
        "steps": 100_000,
    },
    # That paper's residual pair, with an average of G and BatchNorm over groups of 8.
    "cifar10-sngan": {**_SNGAN, "ema_half_life": 100_000, "steps": 50_000},
    # The same pair as Mimicry trains it: twice as long, with no average, and BatchNorm over the batch of one device.
    "cifar10-sngan-mimicry": {**_SNGAN, "ema_half_life": 0, "norm_group": 64, "steps": 100_000},
    # Huang et al. 2024, with constants where they anneal, and DiffAugment in place of their augmentation.
    "cifar10-r3gan": {
        **_CIFAR10, "architecture": "r3gan", "width": 768, "latent_dim": 64, "batch_size": 512, "flip": True,
        "loss": "relativistic", "r1_gamma": 0.05, "r2_gamma": 0.05, "augment": ("color", "translation", "cutout"),
        "g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.0, 0.99), "lr_schedule": "cosine", "ema_half_life": 5_000_000,
        "steps": 200_000, "accumulation_steps": 16, "checkpoint_every": 100,  # its steps are slow
    },
}  # fmt: skip
"""For both GAN scripts: cifar10, cifar10-sngan, cifar10-sngan-mimicry and cifar10-r3gan."""

DCGAN_PRESETS: dict[str, dict[str, Any]] = {
    **_FOR_YOUR_IMAGES,
    **CIFAR10_PRESETS,
    # The training of Radford et al. 2016, at the width of PyTorch's DCGAN tutorial.
    "dcgan-paper": {**_DCGAN, "width": 64},
    # The same at the paper's own width.
    "dcgan-paper-wide": {**_DCGAN, "width": 128},
    # The loss and the optimiser of Gulrajani et al. 2017, on the DCGAN pair.
    "wgan-gp": {
        **_LONG_RUN, "width": 64, "latent_dim": 128, "loss": "wasserstein", "d_norm": "none", "d_updates": 5,
        "g_lr": 1e-4, "d_lr": 1e-4, "betas": (0.0, 0.9), "steps": 100_000,
    },
}  # fmt: skip
"""For the unconditional script: those, photos, small-photos, stylegan2, dcgan, dcgan-paper(-wide) and wgan-gp."""

CGAN_PRESETS: dict[str, dict[str, Any]] = {**_FOR_YOUR_IMAGES, **CIFAR10_PRESETS}
"""For the conditional script: photos, small-photos, stylegan2, dcgan, and those for CIFAR-10."""


def preset_for_images(images: ImageFacts, presets: Mapping[str, Mapping[str, Any]]) -> Preset:
    """The rule of `--preset auto`: photos, unless the images are small; then small-photos, or dcgan if they are grey.

    It says what it picked.

    Args:
        images: What `describe_images` found.
        presets: The script's presets.
    """
    if not images.is_small:
        name = "photos"
    elif images.is_colour:
        name = "small-photos"
    else:
        name = "dcgan"
    kind = f"{'in colour' if images.is_colour else 'grey'} and about {images.side} px"
    flips = " It flips images left to right: for writing, pass --no-flip." if presets[name].get("flip") else ""
    others = "Pass --preset to choose another: --help lists them."
    say(f"The images are {kind}, so this is --preset {name}. {others}{flips}")
    # The data that a preset falls back on must not replace the data that it was picked for.
    return Preset(name, {setting: value for setting, value in presets[name].items() if setting != "data"})


def fit_stylegan2(settings: Any, named: Preset | None, given: Collection[str]) -> Preset | None:
    """Fit a preset to the StyleGAN2 that `--init-from` names, and `--preset stylegan2` to the image size and the batch.

    Such a file picks `--preset stylegan2`, unless another is named.

    Args:
        settings: The script's settings, with the flags and without a preset.
        named: What `--preset` named, or None.
        given: The names of the settings that flags gave.
    """
    of_the_file = stylegan2_sizes(settings, given)
    if named is None:
        if not of_the_file:
            return None
        say("--init-from holds a StyleGAN2, so this is --preset stylegan2.")
        named = Preset("stylegan2", {name: value for name, value in _STYLEGAN2.items() if name != "data"})
    values = dict(named.settings)
    flags = {name: getattr(settings, name) for name in given if hasattr(settings, name)}
    if "image_size" in flags:
        flags["image_size"] = settings.height_and_width[0]

    if of_the_file:
        # At another side, the blocks that both networks have keep their widths.
        side, own_side = flags.get("image_size", of_the_file["image_size"]), of_the_file["image_size"]
        of_the_file["width"] = min(max(of_the_file["width"] * own_side // max(side, 1), 1), of_the_file["max_width"])
        _require_the_files_sizes(of_the_file, {"architecture": values.get("architecture", "dcgan")} | flags)
        values |= of_the_file
    if named.name == "stylegan2":
        side, batch_size = (values | flags)["image_size"], (values | flags)["batch_size"]
        values["r1_gamma"] = round(2e-4 * side**2 / batch_size, 8)  # the ADA paper's rule
        if side == 1024 and not of_the_file:
            values["width"] = 32  # as in the paper
    return Preset(named.name, values)


def fit_fine_tuning(
    settings: Any, named: Preset | None, given: Collection[str], presets: Mapping[str, Mapping[str, Any]]
) -> Preset | None:
    """With `--init-from`, take the file's architecture and sizes, and lower the rates that suit only a fresh start.

    A preset that sets its own rates keeps them, as `photos` needs to. Flags win over all of this.

    Args:
        settings: The script's settings, with the flags and without a preset.
        named: What `--preset` named, or None.
        given: The names of the settings that flags gave.
        presets: The script's presets.
    """
    if not settings.init_from or (named and named.settings.get("architecture") == "stylegan2"):
        return named
    sizes, its_preset = _saved_networks(settings)
    if named is None and "architecture" in given:
        named = Preset("", {})
    elif named is None:
        if not sizes:
            return None
        name = its_preset if its_preset in presets else _USUAL_PRESETS.get(sizes["architecture"], "")
        named = Preset(name, {setting: value for setting, value in presets.get(name, {}).items() if setting != "data"})
        flips = " It flips images left to right: for writing, pass --no-flip." if named.settings.get("flip") else ""
        if name:
            say(f"--init-from holds {sizes['architecture']} networks, so this is --preset {name}.{flips}")
    asked = settings.architecture if "architecture" in given else named.settings.get("architecture")
    changes = sizes if asked in (None, sizes.get("architecture")) else {}
    if not {"g_lr", "d_lr"} & {*named.settings, *given}:
        # Adam starts with no memory, so its first steps move every weight by the full rate.
        changes = changes | {"g_lr": settings.g_lr / 4, "d_lr": settings.d_lr / 4, "warmup_steps": 100}
    usual = {name: named.settings.get(name, getattr(settings, name)) for name in changes}
    if news := {name: value for name, value in changes.items() if name not in given and value != usual[name]}:
        say(f"For fine-tuning it: {' '.join(flags_for(news)).replace('=', ' ')}")
    return Preset(named.name, {**named.settings, **changes})


def _require_the_files_sizes(sizes: dict[str, Any], asked: dict[str, Any]) -> None:
    """Other values would load a part of the weights, into a network that computes something else."""
    if asked["architecture"] != "stylegan2":
        raise UserError(
            f"--init-from holds a StyleGAN2, which does not fit {asked['architecture']}. "
            "Leave out --preset and --architecture."
        )
    for name in ("width", "max_width", "latent_dim", "style_dim", "mapping_layers"):
        if asked.get(name) not in (None, sizes[name]):
            flag = f"--{name.replace('_', '-')}"
            raise UserError(
                f"The StyleGAN2 of --init-from needs {flag} {sizes[name]}, not {asked[name]}. Leave {flag} out."
            )


def stylegan2_sizes(settings: FineTuneSettings, given: Collection[str] = ()) -> dict[str, Any]:
    """The settings that build the StyleGAN2 of `--init-from`, read from its shapes. Empty if it names no such network.

    Args:
        settings: Where to start from.
        given: The names of the settings that flags gave. A file may need `clamp` among them.
    """
    if not settings.init_from:
        return {}
    saved = read_weights(settings.init_files).converted_by(from_other_code)
    sizes = sizes_of(saved.tensors)
    if not sizes:
        return {}
    clamp = saved.settings.get("clamp", 0.0)
    if clamp is None and "clamp" not in given and reaches_the_clamp(saved.tensors, sizes):
        raise UserError(
            "The StyleGAN2 of --init-from computes other results with a clamp than without, and the file does not say "
            f"which it had.\nPass --clamp {NVIDIAS_CLAMP:g} if NVIDIA's ADA code trained it in mixed precision, and "
            "--clamp 0 for a converted config-f or a run with --fp32. docs/gans.md shows how to save this in the file."
        )
    if any(key.endswith("D.last_convolution.weight") for key in saved.tensors):  # D has learnt what its groups show
        sizes |= {name: saved.settings[name] for name in ("norm_group", "batch_size") if name in saved.settings}
    return sizes | {"clamp": clamp or 0.0}


def _saved_networks(settings: FineTuneSettings) -> tuple[dict[str, Any], str]:
    """The settings that build the networks of `--init-from`, as far as they are known, and the preset of their run."""
    saved = read_weights(settings.init_files)
    if "architecture" in saved.settings:
        return saved_shapes(saved, settings), (saved.preset or {}).get("name", "")
    return _dcgan_sizes(saved.tensors), ""


def _dcgan_sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The sizes of a generator like PyTorch's example: transposed 4 x 4 convolutions, three apart in `main`."""
    for first in [key for key in tensors if f".{key}".endswith(".main.0.weight")]:
        keys = (f"{first.removesuffix('0.weight')}{number}.weight" for number in count(0, 3))
        shapes = [tensors[key].shape for key in takewhile(tensors.__contains__, keys)]
        if len(shapes) >= 4 and all(shape[2:] == (4, 4) for shape in shapes):
            sizes = {"image_size": 2 * 2 ** len(shapes), "width": shapes[-1][0], "latent_dim": shapes[0][0]}
            return {"architecture": "dcgan", **sizes}
    return {}
