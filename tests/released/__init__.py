"""Tiny run folders that the releases wrote. Never edit them."""

from pathlib import Path

FOLDER = Path(__file__).parent

_GAN = "--width 2 --latent-dim 4 --batch-size 8 --norm-group 2 --eval-samples 16 --eval-every 2 --sample-every 2"
_COMMON = "--log-every 1 --wandb disabled"
FLAGS = {
    "train_dcgan": f"{_COMMON} {_GAN} --d-spectral-norm --r1-gamma 1 --flip --augment color --warmup-steps 3",
    "train_cgan": f"{_COMMON} {_GAN} --mismatch-weight 0.3 --feature-matching-weight 1",
    "train_domain_adaptation": f"{_COMMON} --width 2 --image-size 12 --batch-size 8 --method dann --lr 0.3 "
    "--d-lr 0.01 --lr-schedule constant --eval-every 2",
}
"""Commit 1a5e1a8 did 2 steps of each run in `runs/` with these flags. `continued/` has what it made of 2 more."""

_TINY = f"{_COMMON} --width 2 --sample-every 0"
_SCORED = "--eval-every 2 --eval-samples 16 --eval-real-samples 16"
_TINY_GAN = f"{_TINY} --latent-dim 4 --batch-size 8 --norm-group 2 --data flowers-sample"
_TINY_TRANSLATOR = f"{_TINY} --image-size 32 --batch-size 2"
FORMAT_2 = {
    "dcgan": ("train_dcgan", f"{_TINY_GAN} {_SCORED}"),
    "photos": ("train_dcgan", f"{_TINY_GAN} --preset photos --width 1 --image-size 32 --eval-every 0"),
    "cgan": ("train_cgan", f"{_TINY_GAN} --eval-every 0"),
    "adaptation": ("train_domain_adaptation", FLAGS["train_domain_adaptation"]),
    "pix2pix": ("train_pix2pix", f"{_TINY_TRANSLATOR} {_SCORED}"),
    "cyclegan": ("train_cyclegan", f"{_TINY_TRANSLATOR} {_SCORED} --blocks 1 --pool-size 2"),
    "autoencoder": ("train_autoencoder", f"{_TINY_TRANSLATOR} --eval-every 0 --d-start 1 --codes 8"),
}
"""The same for commit bb1a192, in `format_2/`: the script and the flags of each run."""

_STYLEGAN2 = "--preset stylegan2 --image-size 8 --max-width 4 --mapping-layers 2 --penalty-every 2"
_ADAPTING = f"{_COMMON} --lr 0.3 --lr-schedule constant"
FORMAT_2_WITH_PRESETS = {
    "photos": ("train_dcgan", f"{_TINY_GAN} {_SCORED} --fid-features resnet18 --width 1 --image-size 32"),
    "stylegan2": ("train_dcgan", f"{_TINY_GAN} {_STYLEGAN2} --path-length-every 2 --eval-every 0"),
    "cgan": ("train_cgan", f"{_TINY} {_SCORED} --latent-dim 4 --batch-size 8 --norm-group 2 --data uci-digits-train"),
    "adaptation": ("train_domain_adaptation", f"{_ADAPTING} --width 2 --image-size 12 --batch-size 8"),
    "segmentation": ("train_segmentation_adaptation", f"{_ADAPTING} --width 4 --image-size 16 --batch-size 2"),
    "pix2pix": ("train_pix2pix", f"{_TINY_TRANSLATOR} --preset paper --eval-every 0"),
}
"""The same for commit 9b7bbfb, in `format_2_with_presets/`."""
