"""A run's score curve."""

from pathlib import Path

from gan_common.storage.folder import RunFolder


def distances_by_step(run: Path) -> dict[int, float]:
    return {row["step"]: row["eval/fd_resnet18"] for row in RunFolder(run).metrics.rows() if "eval/fd_resnet18" in row}
