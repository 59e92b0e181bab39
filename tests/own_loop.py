"""A script of a user's own, on `Players`, with loaders of many kinds. Launched, it saves each kind's final state."""

import random
import sys
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from gan_common.training import EMA, Players


class Points(Dataset):
    """With a random transform from each of the three global generators."""

    def __init__(self, length, jitter=0.1):
        self.rows, self.jitter, self.loaded = np.random.default_rng(length).normal(size=(length, 3)), jitter, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.randn(3) + random.random() + np.random.rand()
        return {"x": torch.tensor(self.rows[index]) + self.jitter * noise, "name": f"row {index}"}


class Endless(IterableDataset):
    def __iter__(self):
        return iter(Points(21)[index] for index in torch.randperm(21).tolist())


@dataclass
class Padded:
    sequences: torch.Tensor
    names: list
    longest: int


def pad(items):
    sequences = [item["x"].repeat(1 + int(item["name"][4:]) % 5, 1) for item in items]
    padded = pad_sequence(sequences, batch_first=True)
    return Padded(padded, [item["name"] for item in items], padded.shape[1])


def plain(micro):
    return micro["x"] + torch.tensor([len(name) for name in micro["name"]])[:, None]


def weighted():
    sampler = WeightedRandomSampler(torch.arange(1.0, 21), 19, generator=torch.Generator().manual_seed(1))
    return DataLoader(Points(20), 8, sampler=sampler)


# The loaders, and a function from a micro-batch to its real rows. Every epoch but those of "two" ends in a short batch.
KINDS = {
    "shuffled": (lambda: [DataLoader(Points(23), 8, shuffle=True)], plain),
    "one-left-over": (lambda: [DataLoader(Points(19), 8, shuffle=True, num_workers=1)], plain),
    "persistent": (lambda: [DataLoader(Points(18), 8, shuffle=True, num_workers=2, persistent_workers=True)], plain),
    "weighted": (lambda: [weighted()], plain),
    "padded": (
        lambda: [DataLoader(Points(22), 8, shuffle=True, collate_fn=pad)],
        lambda micro: micro.sequences.mean(1),
    ),
    "iterable": (lambda: [DataLoader(Endless(), 8)], plain),
    "two": (
        lambda: [DataLoader(Points(24), 8, shuffle=True), DataLoader(Points(70), 16, shuffle=True)],
        lambda micro: torch.cat([plain(micro[0]), plain(micro[1])[::2] - plain(micro[1])[1::2]], 1)[:, 2:5],
    ),
}


def networks():
    torch.manual_seed(5)
    netG = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    netD = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 8)), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
    return netG, netD


def train(kind, accelerator, state=None, stop=None, epochs=3):
    """Returns the state at the end, or after the step `stop`."""
    make_loaders, real_of = KINDS[kind]
    loaders, (netG, netD) = make_loaders(), networks()
    players = Players(accelerator, group_size=2, seed=3)
    G, D = (players.add(network, torch.optim.Adam(network.parameters(), 0.01)) for network in (netG, netD))
    ema, decay = EMA(G, half_life=20), torch.optim.lr_scheduler.CosineAnnealingLR(G.optimizer, 4)
    players.track(decay=decay)
    if state:
        players.load_state_dict(state)
    for _ in range(players.epoch, epochs):
        for batch in players.batches(*loaders):
            centre = batch.mean(real_of) + batch.gather(real_of)[-1] / len(batch)
            for micro in D.turn(batch):
                real = real_of(micro) - centre
                D.backward(softplus(-D(real)).mean() + softplus(D(G(torch.randn(len(real), 4)))).mean())
            for micro in G.turn(batch):
                G.backward(softplus(-netD(netG(torch.randn(len(real_of(micro)), 4)))).mean())
            ema.update()
            if accelerator.is_main_process:  # as people make pictures: in train mode, which moves BatchNorm's buffers
                netG(torch.randn(5, 4))
            if players.step == stop:
                return players.state_dict()
        decay.step()
    return players.state_dict()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=int(sys.argv[1]))
    results = {kind: train(kind, accelerator) for kind in KINDS}
    results |= {f"{kind} resumed": train(kind, accelerator, torch.load(f"{kind}.pt")) for kind in KINDS}
    accelerator.save(results, "results.pt")

    dataset, players = Points(64), Players(accelerator, group_size=2)
    list(players.batches(DataLoader(dataset, 16, shuffle=True)))
    torch.save((dataset.loaded, players.seed), f"loaded-{accelerator.process_index}.pt")
