"""Named recipes for the GAN scripts. They follow the papers' settings, and are sized for a GPU."""

from typing import Any

__all__ = ["CIFAR10_PRESETS", "DCGAN_PRESETS"]

_CIFAR10 = {"data": "uoft-cs/cifar10", "eval_every": 5000, "eval_samples": 50_000, "sample_every": 1000}

CIFAR10_PRESETS: dict[str, dict[str, Any]] = {
    # The DCGAN pair with the hinge loss and spectral norm of Miyato et al. 2018.
    "cifar10": {
        **_CIFAR10, "width": 128, "latent_dim": 128, "flip": True, "loss": "hinge", "d_norm": "none",
        "d_spectral_norm": True, "g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.5, 0.999), "ema_half_life": 500_000,
        "steps": 100_000,
    },
    # That paper's residual pair.
    "cifar10-sngan": {
        **_CIFAR10, "architecture": "sngan", "width": 128, "latent_dim": 128, "loss": "hinge", "d_updates": 5,
        "g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.0, 0.9), "lr_schedule": "linear", "ema_half_life": 100_000,
        "steps": 50_000,
    },
    # Huang et al. 2024, with constants where they anneal, and DiffAugment in place of their augmentation.
    "cifar10-r3gan": {
        **_CIFAR10, "architecture": "r3gan", "width": 768, "latent_dim": 64, "batch_size": 512, "flip": True,
        "loss": "relativistic", "r1_gamma": 0.05, "r2_gamma": 0.05, "augment": ("color", "translation", "cutout"),
        "g_lr": 2e-4, "d_lr": 2e-4, "betas": (0.0, 0.99), "lr_schedule": "cosine", "ema_half_life": 5_000_000,
        "steps": 200_000,
    },
}  # fmt: skip
"""For both GAN scripts: cifar10, cifar10-sngan and cifar10-r3gan."""

DCGAN_PRESETS: dict[str, dict[str, Any]] = {
    **CIFAR10_PRESETS,
    # Radford et al. 2016. One group is textbook BatchNorm, so this runs on one device; lower --norm-group for more.
    "dcgan-paper": {
        "image_size": 64, "width": 64, "batch_size": 128, "norm_group": 128, "g_lr": 2e-4, "d_lr": 2e-4,
        "betas": (0.5, 0.999), "ema_half_life": 0,
        "steps": 50_000, "eval_every": 5000, "eval_samples": 50_000, "sample_every": 1000,
    },
    # Gulrajani et al. 2017.
    "wgan-gp": {
        "width": 64, "latent_dim": 128, "loss": "wasserstein", "d_norm": "none", "d_updates": 5, "g_lr": 1e-4,
        "d_lr": 1e-4, "betas": (0.0, 0.9), "steps": 100_000, "eval_every": 5000, "sample_every": 1000,
    },
}  # fmt: skip
"""For the unconditional script: those, dcgan-paper and wgan-gp."""
