"""The cases of the DCGAN script."""

from unittest.mock import patch

import train_dcgan
from equivalence.gan import FLAGS, IMAGES_TO_ADAPT, reference
from train_dcgan import Settings

__all__ = ["FLAGS", "Settings", "main", "reference"]

main = patch("gan_common.gan.regulariser._IMAGES_TO_ADAPT", IMAGES_TO_ADAPT)(train_dcgan.main)

CASES = {
    "defaults": "",
    "four-groups": "--norm-group 4 --seed 7",  # 3 x 2 gives one rank two micro-batches and the others one
    "flip-and-smoothing": "--flip --label-smoothing 0.1 --ema-half-life 2",
    "hinge-spectral": "--loss hinge --d-norm none --d-spectral-norm --g-spectral-norm",
    "least-squares-groupnorm": "--loss least-squares --label-smoothing 0.2 --g-norm group --d-norm group",
    "wasserstein-3-updates": "--loss wasserstein --d-norm none --d-updates 3 --betas 0 0.9 --flip",
    "relativistic-r1-r2": "--loss relativistic --g-norm none --d-norm none --r1-gamma 3 --r2-gamma 5 --batch-size 13",
    "lazy-r1-spectral": "--r1-gamma 2 --penalty-every 2 --d-norm group --d-spectral-norm",
    "r1-through-batchnorm": "--r1-gamma 1 --d-norm batch",
    "clipped-cosine": "--max-grad-norm 0.05 --lr-schedule cosine --warmup-steps 2 --g-lr 1e-3 --d-lr 4e-3",
    "linear-grey-64": "--lr-schedule linear --channels 1 --image-size 64 --width 2 --ema-half-life 0",
    "augmented": "--augment color translation cutout --loss relativistic --d-updates 2",
    "adaptive-augmentation": "--augment color translation cutout --augment-target 0.05 --d-lr 1e-2",
    "sngan": "--architecture sngan --loss hinge --width 2",
    "r3gan": "--architecture r3gan --loss relativistic --r1-gamma 1 --r2-gamma 1 --width 2 --batch-size 5",
}
