"""What the three translation scripts' references share: their data, one image at a time, and their discriminators."""

import torch

from equivalence import plain
from gan_common.models import PatchDiscriminator, ProjectedDiscriminator

FLAGS = "--image-size 16 --width 2 --batch-size 6 --steps 3 --log-every 1 --eval-every 0 --sample-every 0 --lr 1e-2"
PROJECTED = "--discriminator projected --image-size 32 --batch-size 3 --steps 2"


def discriminator(cfg, channels):
    if cfg.discriminator == "patch":
        return PatchDiscriminator(cfg.image_size, channels, 4)
    return plain.with_reference_layers(ProjectedDiscriminator(cfg.image_size, 3, 2, norm="group"), groups=1)


def crops(data, cfg, stream, step):
    """A list with a batch for each part of a pair."""
    order = data.rows[plain.order(cfg.seed, stream, step, 0, len(data.rows), cfg.batch_size)]
    size, margin = cfg.image_size, cfg.image_size // 8
    corners = plain.rng(cfg.seed, stream, step, 0, "crop").integers(margin + 1, size=(cfg.batch_size, 2))
    coins = plain.rng(cfg.seed, stream, step, 0, "flip").random(cfg.batch_size)
    batch = []
    for row, (top, left), coin in zip(order, corners, coins, strict=True):
        parts = (torch.tensor(data.training.images[row]).double() / 127.5 - 1).split(size + margin, dim=2)
        parts = [each[:, top : top + size, left : left + size] for each in parts]
        batch.append([each.flip(2) if cfg.flip and coin < 0.5 else each for each in parts])
    return [torch.stack(each) for each in zip(*batch, strict=True)]


def lr_factor(cfg, step):
    return 1 - (step - 1) / cfg.steps
