"""Several run folders side by side: a chart, and a table of their scores and of the settings that differ."""

import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from gan_common.evaluation.plots import curves_picture
from gan_common.messages import UserError, some_of, warn
from gan_common.storage.folder import read_config
from gan_common.storage.metrics_file import MetricsFile

Axis = Literal["step", "images", "time"]

_AXES = {"step": ("step", "step"), "images": ("images_seen", "images seen"), "time": ("perf/elapsed_s", "seconds")}


class _Run:
    """Only the curves that are needed are kept, as packed numbers, so that a run of millions of rows fits."""

    def __init__(self, folder: Path, keys: Sequence[str], along: str) -> None:
        if not (folder / "metrics.jsonl").exists():
            raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl. Check the path.")
        self.config = read_config(folder / "config.json")
        self.final: dict[str, Any] = {}  # the last value of every key
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))
        wanted = {*keys, *self.config["scores"]}
        for row in MetricsFile(folder / "metrics.jsonl").rows():
            self.final |= row
            for key, value in row.items():
                if (key in wanted or (not keys and _is_a_players_loss(key, row))) and isinstance(value, int | float):
                    self._points[key].extend((row[along], value, row["step"]))

    def points(self, key: str) -> np.ndarray:
        """Rows of (position on the axis, value, step)."""
        return np.frombuffer(self._points[key]).reshape(-1, 3)

    def settings(self) -> dict[str, Any]:
        config = self.config
        computing = {name: config["options"].get(name) for name in ("accumulation_steps", "mixed_precision", "compile")}
        layout = {name: config["layout"][name] for name in ("device", "processes")}
        scoring = config["facts"].get("evaluation", {})
        counts = {name: scoring[name] for name in ("generated_samples", "real_samples") if name in scoring}
        named = {name: config[name] for name in ("script", "recipe_hash")}
        return named | config["recipe"] | layout | computing | counts


def compare_runs(
    folders: Sequence[str | os.PathLike[str]], keys: Sequence[str] = (), along: Axis = "step"
) -> tuple[Image.Image, str]:
    """A chart of several runs, and a table as text of their scores and of the settings that differ.

    Args:
        folders: Run folders, finished or not.
        keys: What to plot, as metrics.jsonl names it. By default, the scores that have a direction and the losses.
        along: The horizontal axis: updates, images seen or wall time.
    """
    key_of_axis, label = _AXES[along]
    runs = {str(folder): _Run(Path(folder).expanduser(), keys, key_of_axis) for folder in folders}
    logged = sorted({key for run in runs.values() for key, value in run.final.items() if not isinstance(value, str)})
    reported = {key: each["better"] for run in runs.values() for key, each in run.config["scores"].items()}
    scores = {key: better for key, better in reported.items() if key in logged}
    losses = [key for key in logged if _is_a_players_loss(key, logged)]
    curves = {
        key: {name: run.points(key)[:, :2] for name, run in runs.items() if len(run.points(key))}
        for key in keys or [*(key for key in scores if scores[key]), *losses]
    }
    if not curves:
        raise UserError("There are no scores or losses to plot. Pass run folders that have logged some.")
    if missing := [key for key, lines in curves.items() if not lines]:
        raise UserError(f"No run logged numbers for {some_of(missing)}. Choose --keys from: {some_of(logged, 60)}.")
    _warn_of_unlike_scores(list(runs.values()))
    return curves_picture(curves, label), _table(runs, scores)


def _is_a_players_loss(key: str, keys: Collection[str]) -> bool:
    """As opposed to a part of one, which has no gradient norm beside it."""
    return key.endswith("_loss") and f"{key.removesuffix('loss')}grad_norm" in keys


def _warn_of_unlike_scores(runs: list[_Run]) -> None:
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for facts in (run.config["facts"] for run in runs):
        for topic in (topic for topic in facts if topic.partition("/")[0] == "evaluation"):
            # Format 1 did not pin the real images of a score, which were always the tracked data.
            for key, value in ({"real_images": facts.get("data", {}).get("fingerprint")} | facts[topic]).items():
                seen[topic, key].add(str(value))
    if any(len(values) > 1 for values in seen.values()):
        warn("The scores don't compare: the runs differ in their extractor, sample counts or real images.")


def _table(runs: dict[str, _Run], scores: dict[str, str | None]) -> str:
    rows = [["", *runs], ["last step", *(str(run.final.get("step", "-")) for run in runs.values())]]
    for key, better in scores.items():
        rows.append([f"{key}, final", *(_final(run, key) for run in runs.values())])
        if better:
            rows.append([f"{key}, best", *(_best(run, key, better) for run in runs.values())])
    settings = [run.settings() for run in runs.values()]
    for name in dict.fromkeys(name for each in settings for name in each):
        values = [str(each.get(name, "-")) for each in settings]
        if len(set(values)) > 1:
            rows.append([name, *values])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _final(run: _Run, key: str) -> str:
    if key not in run.final:
        return "-"
    return "not finite" if run.final[key] is None else f"{run.final[key]:.4g}"


def _best(run: _Run, key: str, better: str) -> str:
    _, values, steps = run.points(key).T
    if not len(values):
        return "-"
    best = values.argmin() if better == "lower" else values.argmax()
    return f"{values[best]:.4g} at step {steps[best]:.0f}"
