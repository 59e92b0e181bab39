"""Several run folders side by side: a chart, and a table of their scores and of the settings that differ."""

import html
import io
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from gan_common._internal.files import csv_text, encoded, refuse_inside_data, write_new
from gan_common._internal.messages import UserError, on_one_line, some_of, warn
from gan_common.storage.folder import data_paths_of_run, read_config
from gan_common.trained.experiments import (
    Experiment,
    LoggedRun,
    as_experiments,
    differing_settings,
    is_a_players_loss,
)

Axis = Literal["step", "images", "time"]

_AXES = {"step": ("step", "step"), "images": ("images_seen", "images seen"), "time": ("perf/elapsed_s", "seconds")}

TableFormat = Literal["text", "markdown", "csv"]
Rows = Sequence[Sequence[str]]

_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word means nothing

Curves = Sequence[np.ndarray]  # one for each run, as rows of (x, y)

_MOST_POINTS = 400
_MOST_MARKED_POINTS = 40
_PANELS_IN_A_ROW, _INCHES = 3, 4.5
_LETTERS_PER_INCH = 12


def compare_runs(
    folders: Sequence[str | os.PathLike[str]],
    keys: Sequence[str] = (),
    along: Axis = "step",
    *,
    by: Literal["experiment", "run"] = "experiment",
    format: TableFormat = "text",
) -> tuple[Image.Image, str]:
    """A chart of several runs, and a table of their scores and of the settings that differ.

    Args:
        folders: Run folders, finished or not.
        keys: What to plot, as metrics.jsonl names it. By default, the scores that have a direction and the losses.
        along: The horizontal axis: updates, images seen or wall time.
        by: "experiment" gives the mean and the standard deviation of runs that differ only by seed, and "run" each run.
        format: How to write the table: "text", "markdown" or "csv".
    """
    key_of_axis, label = _AXES[along]
    names = {Path(folder).expanduser().resolve(): str(folder) for folder in folders}  # each counts once
    runs = [LoggedRun(name, keys, key_of_axis) for name in names.values()]
    keys = _keep_unlike_fids_apart(runs, keys)
    logged = sorted({key for run in runs for key, value in run.final.items() if not isinstance(value, str)})
    reported = {key: score["better"] for run in runs for key, score in run.config["scores"].items()}
    scores = {key: better for key, better in reported.items() if key in logged}
    losses = [key for key in logged if is_a_players_loss(key, logged)]
    experiments = as_experiments(runs, are_apart=by == "run")
    panels = {key: _panel(experiments, key) for key in keys or [*(key for key in scores if scores[key]), *losses]}
    if missing := [key for key in keys if not panels[key]]:
        raise UserError(f"No run logged numbers for {some_of(missing)}. Choose --keys from: {some_of(logged, 60)}.")
    panels = {key: panel for key, panel in panels.items() if panel}  # a score may never have been finite
    if not panels:
        raise UserError("There are no scores or losses to plot. Pass run folders that have logged some.")
    _warn_of_unlike_runs(experiments)
    return comparison_chart(panels, label), comparison_table(experiments, scores, format)


def save_comparison(chart: Image.Image, folders: Sequence[str | os.PathLike[str]], output: Path | None = None) -> Path:
    """Write a chart as a new PNG, outside the runs' data. Returns its path.

    Args:
        chart: From `compare_runs`.
        folders: The run folders that it shows.
        output: The file. By default comparison.png, with a number if that is taken.
    """
    if output and output.exists():
        raise UserError(f"{output} exists already. Choose another --output.")
    numbered = (Path("comparison.png" if number == 1 else f"comparison-{number}.png") for number in count(1))
    path = output or next(candidate for candidate in numbered if not os.path.lexists(candidate))
    configs = [read_config(Path(folder, "config.json").expanduser()) for folder in folders]
    refuse_inside_data(path, [data for config in configs for data in data_paths_of_run(config)], "--output")
    write_new(path, encoded(chart))
    return path


def _keep_unlike_fids_apart(runs: list[LoggedRun], keys: Sequence[str]) -> list[str]:
    """A CPU takes FID from fewer images than a GPU, so each count gets a key of its own. Returns `keys` with those."""
    keys = list(keys)
    for key in {key for run in runs for key in run.final if key.endswith("/fid")}:
        taken = {run: run.config["scores"].get(key, {}).get("about", "") for run in runs if key in run.final}
        names = {run: f"{key} ({about.removeprefix('FID ')})" for run, about in taken.items() if about}
        if len(set(names.values())) > 1:
            for run, name in names.items():
                run.rename(key, name)
            if key in keys:
                keys.remove(key)
                keys += sorted({names.get(run, key) for run in taken})
    return keys


def _panel(experiments: list[Experiment], key: str) -> dict[str, list]:
    panel = {}
    for experiment in experiments:
        if curves := [run.points(key)[:, :2] for run in experiment.runs if len(run.points(key))]:
            panel[experiment.name + (f" ({len(experiment.runs)} seeds)" if len(experiment.runs) > 1 else "")] = curves
    return panel


def _warn_of_unlike_runs(experiments: list[Experiment]) -> None:
    seen: dict[str, set[str]] = defaultdict(set)
    for run in (run for experiment in experiments for run in experiment.runs):
        for key, value in run.protocols().items():
            seen[key].add(value)
    differing = {key.rpartition("/")[2].replace("_", " ") for key, values in seen.items() if len(values) > 1}
    if differing:
        warn(
            f"The Frechet distances don't compare: the runs differ in their {', '.join(sorted(differing))}. "
            "Train them with the same --fid-features, --eval-samples and data to score against."
        )


def comparison_table(experiments: list[Experiment], scores: Mapping[str, str | None], format: TableFormat) -> str:
    """A best value is shown only for a score by which a run chose a model to keep. The best of any other, such as an
    accuracy on test labels, belongs to no model that the user has, and would flatter the method."""
    kept = {key for experiment in experiments for run in experiment.runs for key in run.kept_scores}
    differing, rows = differing_settings(experiments), []
    for experiment in experiments:
        runs = experiment.runs
        row: dict[str, Any] = {
            "experiment": experiment.name,
            "runs": str(len(runs)),
            "seeds": runs[0].seed if len(runs) == 1 else " ".join(str(run.seed) for run in runs),
            "last step": runs[0].last_step,
        }
        for key, better in scores.items():
            finals = [math.nan if run.final[key] is None else run.final[key] for run in runs if key in run.final]
            row |= _cells(f"{key}, final", finals, len(runs), format)
            if better and key in kept:
                bests = [best for run in runs if (best := _best(run, key, better))]
                row |= _cells(f"{key}, best", [value for value, _ in bests], len(runs), format)
                if len(runs) == len(bests) == 1 and format != "csv":
                    row[f"{key}, best"] += f" at step {bests[0][1]:.0f}"
        missing = "" if format == "csv" else "-"
        rows.append(row | {name: experiment.setting(name, missing) for name in differing if name not in row})
    if len({experiment.runs[0].experiment() for experiment in experiments}) > 1:
        for row, experiment in zip(rows, experiments, strict=True):
            row["experiment_hash"] = experiment.runs[0].experiment()
    table: list[list[Any]] = [list(rows[0]), *(list(row.values()) for row in rows)]
    if format == "csv":
        return csv_text(table).removesuffix("\n").encode(errors="backslashreplace").decode()
    texts = [[on_one_line(str(cell)) for cell in row] for row in table]
    return _as_markdown(texts) if format == "markdown" else _as_text(texts)


def _best(run: LoggedRun, key: str, better: str) -> tuple[float, float] | None:
    """The value and its step. A score from before the first step kept no model."""
    points = run.points(key)
    _, values, steps = points[points[:, 2] > 0].T
    if key not in run.kept_scores or not len(values):
        return None
    best = values.argmin() if better == "lower" else values.argmax()
    return values[best], steps[best]


def _cells(name: str, values: list[float], runs: int, format: TableFormat) -> dict[str, Any]:
    """The spread is the sample standard deviation. One seed that has diverged makes the mean not finite."""
    mean = float(np.mean(values)) if values else None
    spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
    if format == "csv":
        parts = {"mean": mean, "std": spread, "runs": len(values)}
        return {f"{name} {part}": value for part, value in parts.items()}
    if mean is None:
        return {name: "-"}
    if broken := sum(not math.isfinite(value) for value in values):
        return {name: f"not finite in {broken} of {runs}" if runs > 1 else "not finite"}
    text = f"{mean:.4g}" if spread is None else f"{mean:.4g} ± {float(f'{spread:.2g}'):g}"
    return {name: f"{text} ({len(values)} of {runs})" if len(values) < runs else text}


def _as_text(rows: Rows) -> str:
    """The table has a column for each experiment, or a row for each if that is narrower."""
    narrower = min(list(zip(*rows, strict=True)), rows, key=lambda rows: sum(width + 2 for width in _widths(rows)))
    return "\n".join("  ".join(map(str.ljust, row, _widths(narrower))).rstrip() for row in narrower)


def _as_markdown(rows: Rows) -> str:
    head, *body = rows = [[html.escape(_MARKUP.sub(r"\\\g<0>", cell), quote=False) for cell in row] for row in rows]
    widths = _widths(rows)
    lines = [head, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in lines)


def _widths(rows: Rows) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def comparison_chart(panels: Mapping[str, Mapping[str, Curves]], x_label: str) -> Image.Image:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    rows = math.ceil(len(panels) / _PANELS_IN_A_ROW)
    columns, entry_inches = math.ceil(len(panels) / rows), max(map(len, names)) / _LETTERS_PER_INCH + 0.8
    width = max(columns * _INCHES, entry_inches)
    legend_columns = int(width / entry_inches)
    figure = Figure((width, rows * 3.8 + 0.25 * math.ceil(len(names) / legend_columns)), layout="constrained")
    lines = {}
    for number, (key, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for name, curves in panel.items():
            x, mean, spread = mean_and_spread(curves)
            style, colour = divmod(names.index(name), 10)
            (lines[name],) = axes.plot(
                x,
                mean,
                color=f"C{colour}",
                linestyle=["-", "--", ":", "-."][style % 4],
                marker="." if len(x) < _MOST_MARKED_POINTS else None,
            )
            if len(x) == 1:
                axes.errorbar(x, mean, spread, color=f"C{colour}")
            axes.fill_between(x, mean - spread, mean + spread, color=f"C{colour}", alpha=0.2, linewidth=0)
        lowest, highest = axes.dataLim.intervaly
        if highest > 20 * lowest > 0:  # or the first steps would flatten the differences at the end
            axes.set_yscale("log")
        axes.set_title(on_one_line(key), parse_math=False, usetex=False)
        axes.set_xlabel(x_label)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    handles, blanks = [lines[name] for name in names], [" "] * len(names)  # it would drop a name that starts with _
    legend = figure.legend(handles, blanks, loc="outside lower center", ncols=legend_columns)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=on_one_line(name), parse_math=False, usetex=False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a folder's name in a script that the font lacks
        figure.savefig(picture, format="png")
    return Image.open(picture)


def mean_and_spread(curves: Curves) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions, and the runs' mean and sample standard deviation at each, as far as the shortest run has got.

    Further on, the mean would jump wherever a run ends. Between its own points a run is interpolated.
    """
    curves = [_smoothed(curve) for curve in curves]
    x = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    x = x[(first <= x) & (x <= last)] if first <= last else np.array([(first + last) / 2])  # one score each, by time
    values = np.stack([np.interp(x, *curve.T) for curve in curves])
    return x, values.mean(0), values.std(0, ddof=min(len(curves) - 1, 1))


def _smoothed(curve: np.ndarray) -> np.ndarray:
    if len(curve) <= _MOST_POINTS:
        return curve
    return np.stack([part.mean(0) for part in np.array_split(curve, _MOST_POINTS)])
