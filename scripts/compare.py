"""Compare run folders without W&B.

python scripts/compare.py runs/*
python scripts/compare.py runs/* --format csv > results.csv
"""

import sys
from pathlib import Path
from typing import Literal

import tyro

from gan_common import UserError, plain_errors
from gan_common.trained import compare_runs, save_comparison


def main(
    runs: list[Path],
    /,
    output: Path | None = None,
    keys: tuple[str, ...] = (),
    along: Literal["step", "images", "time"] = "step",
    by: Literal["experiment", "run"] = "experiment",
    format: Literal["text", "markdown", "csv"] = "text",
) -> None:
    """Plot runs into one PNG, and print a table of their scores and of the settings that differ.

    Args:
        runs: Run folders, finished or not.
        output: A new PNG file. By default comparison.png, with a number if that is taken.
        keys: What to plot, as metrics.jsonl names it. By default, the scores and the losses.
        along: The horizontal axis: updates, images seen or wall time.
        by: experiment gives the mean and the standard deviation of runs that differ only by seed.
        format: How to write the table.
    """
    if output and output.suffix.lower() != ".png":
        raise UserError(f"The chart is a PNG. Pass --output {output.with_suffix('.png')}.")
    chart, table = compare_runs(runs, keys, along, by=by, format=format)
    print(table)
    path = save_comparison(chart, runs, output)
    print(f"\nChart: {path}", file=sys.stdout if format == "text" else sys.stderr)  # no part of a table to be saved


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main)
