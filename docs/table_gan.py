"""A GAN for a table of numbers, in plain PyTorch. porting.md turns it into one that runs alike on any layout."""

import argparse

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", help="a CSV file of numbers, with a row of headings")
parser.add_argument("--epochs", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"

rows = torch.tensor(np.loadtxt(args.table, delimiter=",", skiprows=1, ndmin=2), dtype=torch.get_default_dtype())
rows = ((rows - rows.mean(0)) / rows.std(0))[torch.randperm(len(rows))]
held_out, training = rows.tensor_split([len(rows) // 5])
loader = DataLoader(TensorDataset(training), args.batch_size, shuffle=True)


def perceptron(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2), nn.Linear(128, outputs)
    return nn.Sequential(*layers).to(device)


netG, netD = perceptron(16, rows.shape[1]), perceptron(rows.shape[1], 1)
optG = torch.optim.Adam(netG.parameters(), 1e-3, betas=(0.5, 0.9))
optD = torch.optim.Adam(netD.parameters(), 1e-3, betas=(0.5, 0.9))


def generate(count: int) -> Tensor:
    return netG(torch.randn(count, 16, device=device))


def d_loss(real: Tensor) -> Tensor:
    return softplus(-netD(real.to(device))).mean() + softplus(netD(generate(len(real)).detach())).mean()


def g_loss(count: int) -> Tensor:
    return softplus(-netD(generate(count))).mean()


for _ in range(args.epochs):
    for (real,) in loader:
        optD.zero_grad()
        d_loss(real).backward()
        optD.step()
        optG.zero_grad()
        g_loss(len(real)).backward()
        optG.step()


def distance(samples: Tensor) -> float:
    """From each sample to its nearest held-out row, plus the reverse. Strays and lost modes both raise it."""
    distances = torch.cdist(samples.detach().cpu(), held_out)
    return float(distances.amin(1).mean() + distances.amin(0).mean())


count = len(held_out)
gaussian = torch.randn(count, rows.shape[1]) @ torch.linalg.cholesky(torch.atleast_2d(training.T.cov())).T
print(f"Distance to held-out rows: GAN {distance(generate(count)):.3f}, Gaussian {distance(gaussian):.3f}, ", end="")
print(f"real rows {distance(training[:count]):.3f}")
