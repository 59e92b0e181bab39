"""What the usual mistakes cost: score curves for those of scaling, and gradient errors for the others.

    python benchmarks/pitfalls.py [FOLDER]

The curves are means of three seeds of train_dcgan.py at a batch of 16, and go to FOLDER/pitfalls.png. Eight shares
of 2 are computed by accumulation, which the tests show to equal eight processes. FOLDER keeps the runs.
Without one, the curves are left out, and the rest takes seconds.
"""

import multiprocessing
import os
import runpy
import statistics
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

import torch
import tyro
from scores import curve
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, l1_loss

from gan_common.data import load_images
from gan_common.evaluation.plots import curves_picture
from gan_common.losses import AdversarialLoss, weighted_mean
from gan_common.models import Autoencoder, Classifier, DCGANDiscriminator, DCGANGenerator, PatchDiscriminator
from gan_common.training import HistoryPool, keyed_rng, streams

TRAIN = Path(__file__).parent.parent / "scripts" / "train_dcgan.py"
RECIPE = "--batch-size 16 --norm-group 2 --steps 1500 --fid-features resnet18 --eval-samples 1000 --wandb disabled"
SEEDS = range(3)
VARIANTS = {
    "1x16": "1 x 16",
    "8x2": "8 x 2",
    "alike": "8 x 2, every process seeded alike",
    "unshuffled": "8 x 2, no reshuffle between epochs",
    "plain": "1 x 16 with plain BatchNorm",
}


def scores(folder: Path, variant: str, seed: int) -> dict[int, float]:
    """For a process of its own: it plants the mistake in the streams."""
    run, share, permutation = folder / f"{variant}-{seed}", streams.Draw.share, vars(streams)["_permutation"]
    if variant == "alike":
        streams.Draw.share = lambda draw, values: share(draw, values[[0, 1] * 8] if draw.stream == "z" else values)  # type: ignore[method-assign, assignment]
    if variant == "unshuffled":
        vars(streams)["_permutation"] = lambda seed, stream, draw, _, length: permutation(seed, stream, draw, 0, length)
    extra = {"8x2": ["--accumulation-steps=8"], "plain": ["--norm-group=16"]}.get(variant, [])
    sys.argv = [str(TRAIN), *RECIPE.split(), *extra, f"--seed={seed}", f"--output-dir={run}"]
    torch.set_num_threads(1)
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        runpy.run_path(str(TRAIN), run_name="__main__")
    return curve(run)


def gradient_errors() -> dict[str, float]:
    """|wrong - right| / |right| for one update's gradient, in float64, on freshly initialised networks."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    data, loss = load_images("fashion-mnist-sample", 32), AdversarialLoss()
    real, z = torch.tensor(data.images[:64]) / 127.5 - 1, torch.randn(64, 100)
    G, D = DCGANGenerator(32, 1, 32, norm="group"), DCGANDiscriminator(32, 1, 32, norm="group")

    def gradient(network: nn.Module, losses: Iterable[Tensor]) -> Tensor:
        total = torch.stack(list(losses)).sum()
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(total, list(network.parameters()))])

    def d_loss(rows: slice) -> Tensor:
        return loss.discriminator(D(real[rows]), D(G(z[rows])))

    quarters = [slice(start, start + 16) for start in range(0, 64, 16)]
    leaked = [d_loss(rows) / 4 for rows in quarters] + [loss.generator(D(G(z[rows]))) / 4 for rows in quarters[:-1]]

    digits, classifier = load_images("mnist-sample", 32), Classifier(list("0123456789"), channels=1).eval()
    assert data.labels is not None and digits.labels is not None
    sources = [(real[:48], data.labels[:48]), (torch.tensor(digits.images[::313]) / 127.5 - 1, digits.labels[::313])]
    means = [[cross_entropy(classifier(x)[0], torch.tensor(y)) for x, y in sources] for _ in range(2)]
    pairs = {
        "G's backward pass leaks into D, over 4 micro-batches": (gradient(D, leaked), gradient(D, [d_loss(slice(64))])),
        "a network called round DDP, on 1 of 8 processes": (
            gradient(D, [d_loss(slice(8))]),
            gradient(D, [d_loss(slice(64))]),
        ),
        "batches of 48 and 16 pooled, not weighted equally": (
            gradient(classifier, [weighted_mean(means[0], [48, 16])]),
            gradient(classifier, [weighted_mean(means[1], [1, 1])]),
        ),
    }
    return {name: float((wrong - right).norm() / right.norm()) for name, (wrong, right) in pairs.items()}


def adaptive_weights() -> tuple[float, float, float]:
    """The weight of a batch of 8, the mean of its single images', and the error of the gradient that those give."""
    torch.manual_seed(0)
    real = torch.tensor(load_images("flowers-sample", 64).images[:8]) / 127.5 - 1
    G, D = Autoencoder(64, 3, 16, halvings=2), PatchDiscriminator(64, 3, 32)

    def weight_and_gradient(images: Tensor) -> tuple[Tensor, Tensor]:
        made = G(images).images
        terms = l1_loss(made, images), -D(made).mean()
        norms = [torch.autograd.grad(term, G.last_weight, retain_graph=True)[0].norm() for term in terms]
        weight = norms[0] / (norms[1] + 1e-4)
        gradients = torch.autograd.grad(terms[0] + 0.5 * weight * terms[1], list(G.parameters()))
        return weight, torch.cat([gradient.flatten() for gradient in gradients])

    weight, right = weight_and_gradient(real)
    weights, wrong = (
        torch.stack(column).mean(0) for column in zip(*map(weight_and_gradient, real.split(1)), strict=True)
    )
    return float(weight), float(weights), float((wrong - right).norm() / right.norm())


def age_of_replayed_fakes(processes: int) -> float:
    """In steps, with a batch of 8 and a pool of 50 on each process. A fake is the number of the step that made it."""
    pool, rng = HistoryPool(50), keyed_rng(0)
    ages = torch.cat([step - pool.exchange(torch.full((8 // processes,), step), rng) for step in range(20_000)])
    return float(ages[ages > 0].double().mean())


def compare_curves(folder: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        jobs = {
            name: [pool.apply_async(scores, (folder, key, seed)) for seed in SEEDS] for key, name in VARIANTS.items()
        }
        curves = {}
        for name, results in jobs.items():
            runs = [result.get() for result in results]
            curves[name] = [(step, statistics.mean(run[step] for run in runs)) for step in runs[0]]
            last = ", ".join(f"{run[max(run)]:.1f}" for run in runs)
            print(f"{name}: {curves[name][-1][1]:.1f} ({last})", flush=True)
    curves_picture({"ResNet-18 distance, mean of three seeds": curves}, "step").save(folder / "pitfalls.png")


def main(folder: Path | None = None, /) -> None:
    if folder:
        compare_curves(folder)
    for name, error in gradient_errors().items():
        print(f"{name}: the gradient is off by {error:.0%}")
    print(
        "adaptive weight {:.3f}, and {:.3f} from single images: the gradient is off by {:.0%}".format(
            *adaptive_weights()
        )
    )
    for processes in (1, 8):
        age = age_of_replayed_fakes(processes)
        print(f"a pool on each of {processes} process(es): replayed fakes are {age:.0f} steps old")


if __name__ == "__main__":
    tyro.cli(main)
