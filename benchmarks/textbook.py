"""The baseline: a DCGAN in plain PyTorch, with the recipe and the habits of the loop that most tutorials teach.

    python benchmarks/textbook.py CLASS_FOLDERS [--image-size 64 --width 64 --batch-size 64 --steps 1500]

It decodes with ImageFolder on two workers, trains in float32 with Adam at 2e-4, leaves D unfrozen in G's update,
and prints its losses at every step. It uses nothing of gan_common.
"""

import argparse
import math
import os
from collections.abc import Iterable
from itertools import chain, count, islice, pairwise, repeat
from typing import Any

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

LATENT_DIM = 100


def networks(image_size: int, channels: int, width: int) -> tuple[nn.Module, nn.Module]:
    widths = [width * 2**stage for stage in range(int(math.log2(image_size)) - 2)]
    G = nn.Sequential(nn.ConvTranspose2d(LATENT_DIM, widths[-1], 4, bias=False))
    for wide, narrow in pairwise([*reversed(widths), channels]):
        G += nn.Sequential(nn.BatchNorm2d(wide), nn.ReLU(True), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False))
    G.append(nn.Tanh())
    D = nn.Sequential(nn.Conv2d(channels, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True))
    for narrow, wide in pairwise(widths):
        D += nn.Sequential(nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2, True))
    D += nn.Sequential(nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0))
    for name, weight in chain(G.named_parameters(), D.named_parameters()):
        if name.endswith("weight"):
            nn.init.normal_(weight, 1.0 if weight.ndim == 1 else 0.0, 0.02)
    return G, D


def train(
    data: str,
    image_size: int = 64,
    channels: int = 3,
    width: int = 64,
    batch_size: int = 64,
    steps: int = 1500,
    seed: int = 0,
    resident: bool = False,
) -> nn.Module:
    """The trained generator. With `resident` the images are decoded once and kept on the device."""
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    preparation = [transforms.Resize(image_size), transforms.CenterCrop(image_size)]
    if channels == 1:
        preparation.append(transforms.Grayscale())
    preparation += [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    images = datasets.ImageFolder(data, transforms.Compose(preparation))
    epochs: Iterable[Iterable[Any]] = repeat(DataLoader(images, batch_size, shuffle=True, num_workers=2))
    if resident:
        pixels = torch.cat([batch for batch, _ in DataLoader(images, 256, num_workers=os.cpu_count() or 0)]).to(device)
        orders = (torch.randperm(len(pixels), device=device) for _ in count())
        epochs = (((pixels[rows], None) for rows in order.split(batch_size)) for order in orders)
    G, D = (network.to(device) for network in networks(image_size, channels, width))
    g_adam, d_adam = (torch.optim.Adam(network.parameters(), 2e-4, (0.5, 0.999)) for network in (G, D))

    def learn(pictures: torch.Tensor, label: float) -> float:
        verdicts = D(pictures)
        loss = binary_cross_entropy(verdicts, torch.full_like(verdicts, label))
        loss.backward()
        return loss.item()

    for step, (real, _) in enumerate(islice(chain.from_iterable(epochs), steps), 1):
        d_adam.zero_grad()
        d_loss = learn(real.to(device), 1.0)
        fake = G(torch.randn(len(real), LATENT_DIM, 1, 1, device=device))
        d_loss += learn(fake.detach(), 0.0)
        d_adam.step()

        g_adam.zero_grad()
        g_loss = learn(fake, 1.0)
        g_adam.step()
        print(f"step {step}/{steps}  d_loss {d_loss:.3f}  g_loss {g_loss:.3f}", flush=True)
    return G


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("data")
    for name in ("image-size", "channels", "width", "batch-size", "steps", "seed"):
        parser.add_argument(f"--{name}", type=int)
    train(**vars(parser.parse_args()))
