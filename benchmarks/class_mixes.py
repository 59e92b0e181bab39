"""`--preset photos` against `--method source-only` on targets whose classes are mixed at random, in whole runs.

    python benchmarks/class_mixes.py FOLDER SOURCE:TARGET [SOURCE:TARGET ...] [--mixes 4] [--seed 0]

Each domain is a folder of class folders. A pair's mixes take turns at being even, skewed, of one to three classes, and
led by one class. Features are cached, so each image goes through the backbone once.
"""

import io
import json
import runpy
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import tyro

from gan_common.run import parse_settings

SCRIPT = Path(__file__).parent.parent / "scripts" / "train_domain_adaptation.py"
KINDS = ("even", "skewed", "few", "one large")
FLAGS = "--preset photos --wandb disabled --checkpoint-every 0"


def shares_of(kind: str, classes: int, rng: np.random.Generator) -> np.ndarray:
    ranks = rng.permutation(classes)
    weights = {
        "even": np.ones(classes),
        "skewed": rng.dirichlet(np.full(classes, rng.choice([0.3, 1, 3]))),
        "few": ranks < rng.integers(1, 4),
        "one large": np.where(ranks == 0, rng.choice([5, 20]), 1),
    }[kind]
    return weights / weights.sum()


def link_some(domain: Path, counts: np.ndarray, folder: Path, rng: np.random.Generator) -> Path:
    for class_folder, count in zip(sorted(domain.iterdir()), counts, strict=True):
        files = sorted(class_folder.iterdir())
        for row in rng.permutation(len(files))[:count]:
            link = folder / class_folder.name / files[row].name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(files[row].resolve())
    return folder


def accuracy(run: Path, flags: str) -> float:
    """A run that has ended is not trained again."""
    if not (run / "export").exists():
        script = runpy.run_path(str(SCRIPT))
        arguments = f"{FLAGS} {flags} --output-dir {run}".split()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            script["main"](parse_settings(script["Settings"], script["PRESETS"], arguments))
        (run / "export" / "model.safetensors").unlink()  # 88 MB
    return 100 * json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval/target_accuracy"]


def main(
    folder: Path, pairs: list[str], /, mixes: int = 4, seed: int = 0, source_images: int = 300, flags: str = ""
) -> None:
    gains: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for number, pair in enumerate(pairs):
        source, target = map(Path, pair.split(":"))
        classes = len(list(source.iterdir()))
        for mix in range(mixes):
            rng, kind = np.random.default_rng([seed, number, mix]), KINDS[mix % len(KINDS)]
            here, counts = (
                folder / f"{seed}-{number}-{mix}",
                rng.multinomial(rng.choice([120, 300]), shares_of(kind, classes, rng)),
            )
            task = f"--source {link_some(source, np.full(classes, source_images // classes), here / 'source', rng)}"
            task += f" --target {link_some(target, counts, here / 'target', rng)}"
            plain, adapted = (
                accuracy(here / "plain", f"{task} --method source-only"),
                accuracy(here / f"adapted{flags}".replace(" ", "_"), f"{task} {flags}"),
            )
            gains[kind].append(adapted - plain)
            print(f"{source.name} to {target.name}, {kind} {counts}: {plain:.1f} to {adapted:.1f}", flush=True)
    for kind, values in [*gains.items(), ("all", [gain for of_a_kind in gains.values() for gain in of_a_kind])]:
        if values:
            print(f"{kind}: {len(values)} mixes, mean gain {np.mean(values):+.1f}, worst {min(values):+.1f}")


if __name__ == "__main__":
    tyro.cli(main)
