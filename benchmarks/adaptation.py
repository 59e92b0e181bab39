"""Target accuracy of the last model on one task, for variants of a recipe, and how well the validators rank them.

    python benchmarks/adaptation.py FOLDER SOURCE TARGET TEST --flags="--preset digits" --variants whole source-only

Give each task, shift and set of flags a FOLDER of its own. Runs that it already holds are not trained again.
--shift makes the target and its test images uneven, and stores them at --size.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from PIL import Image
from scipy.stats import spearmanr

from gan_common.data import load_images

TRAIN = Path(__file__).parent.parent / "scripts" / "train_domain_adaptation.py"
VARIANTS = {
    "whole": "",
    "source-only": "--method source-only",
    "no-repaint": "--method source-only --repaint 0",
    "adversary-alone": "--mcc-weight 0",
    "no-adversary": "--adversarial-weight 0",
    "unweighted": "--no-match-shares",
    **{method: f"--method {method}" for method in ("minimax", "inverted", "dann", "cdan")},
}
ACCURACY = "eval/target_accuracy"
VALIDATORS = ["eval/target_bnm", "eval/target_class_ami", "eval/source_accuracy"]


def uneven_rows(labels: np.ndarray, shift: str, seed: int) -> np.ndarray:
    """In a random order of the classes, skew keeps from all down to a tenth of each, and half keeps the first half."""
    rng, classes = np.random.default_rng(seed), labels.max() + 1
    ranks = rng.permutation(classes)
    kept = 0.1 ** (ranks / (classes - 1)) if shift == "skew" else ranks < classes // 2
    return np.flatnonzero(rng.random(len(labels)) < kept[labels])


def write_uneven(source: Path, folder: Path, size: int, shift: str, seed: int) -> Path:
    data = load_images(str(source), size)
    assert data.labels is not None and data.classes is not None
    for row in uneven_rows(data.labels, shift, seed):
        file = folder / data.classes[data.labels[row]] / f"{row}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.images[row].transpose(1, 2, 0).squeeze()).save(file, compress_level=1)
    return folder


def evaluations(run: Path, flags: list[str]) -> list[dict[str, float]]:
    if not (run / "export").exists():
        command = [sys.executable, str(TRAIN), "--wandb=disabled", *flags, f"--output-dir={run}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env={**os.environ, "OMP_NUM_THREADS": "1"})
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if ACCURACY in row]


def main(
    folder: Path,
    source: Path,
    target: Path,
    test: Path,
    /,
    flags: str = "",
    variants: tuple[str, ...] = ("whole", "source-only"),
    seeds: int = 3,
    shift: Literal["none", "skew", "half"] = "none",
    shift_seed: int = 0,
    size: int = 32,
) -> None:
    if shift != "none":
        target = write_uneven(target, folder / "target", size, shift, shift_seed)
        test = write_uneven(test, folder / "test", size, shift, shift_seed)
    task = [f"--source={source}", f"--target={target}", f"--target-test={test}", *shlex.split(flags)]
    rows = []
    for variant in variants:
        runs = [
            evaluations(folder / f"{variant}-{seed}", [*task, *VARIANTS[variant].split(), f"--seed={seed}"])
            for seed in range(seeds)
        ]
        last = [100 * run[-1][ACCURACY] for run in runs]
        spread = (
            f" +- {statistics.stdev(last):.1f} ({', '.join(f'{score:.2f}' for score in last)})" if seeds > 1 else ""
        )
        print(f"{variant}: {statistics.mean(last):.1f}{spread}", flush=True)
        rows += [row for run in runs for row in run]

    accuracies = [row[ACCURACY] for row in rows]
    print(f"Of {len(rows)} evaluations, an oracle with the target's labels picks {100 * max(accuracies):.1f}.")
    for key in VALIDATORS:
        rank = spearmanr([row[key] for row in rows], accuracies).statistic
        picked = max(rows, key=lambda row: row[key])[ACCURACY]
        print(f"{key} picks {100 * picked:.1f}, and has a rank correlation of {rank:.2f} with the accuracy.")


if __name__ == "__main__":
    tyro.cli(main)
