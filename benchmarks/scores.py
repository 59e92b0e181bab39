"""Training a script as a user would, and reading its score curves."""

import subprocess
import sys
from pathlib import Path

from gan_common.storage.folder import RunFolder

SCRIPTS = Path(__file__).parent.parent / "scripts"
DINO = "eval/fd_dinov2_small"


def train(script: str, run: Path, *flags: str | Path) -> Path:
    """A finished run is not repeated, and one that was stopped is continued. Its output goes to a log beside it."""
    command = [sys.executable, SCRIPTS / f"{script}.py", "--wandb=disabled", f"--output-dir={run}", *flags]
    run.parent.mkdir(parents=True, exist_ok=True)
    with run.with_name(f"{run.name}.log").open("a") as log:
        subprocess.run(command, check=True, stdout=log, stderr=log)
    return run


def curve(run: Path, key: str = "eval/fd_resnet18") -> dict[int, float]:
    return {row["step"]: row[key] for row in RunFolder(run).metrics.rows() if key in row}


def last(run: Path, key: str) -> float:
    return list(curve(run, key).values())[-1]


def as_text(scores: dict[int, float], digits: int = 0) -> str:
    return ", ".join(f"{score:.{digits}f} at {step}" for step, score in scores.items())
