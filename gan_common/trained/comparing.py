"""Several run folders side by side: a chart, and a table of their scores and of the settings that differ."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from gan_common.evaluation.plots import curves_picture
from gan_common.messages import UserError, some_of, warn
from gan_common.storage.folder import RunFolder, read_config

Axis = Literal["step", "images", "time"]

_AXES = {"step": ("step", "step"), "images": ("images_seen", "images seen"), "time": ("perf/elapsed_s", "seconds")}


@dataclass(frozen=True)
class _Run:
    config: dict[str, Any]
    rows: list[dict[str, Any]]

    def curve(self, key: str, along: str = "step") -> list[tuple[float, float]]:
        return [(row[along], row[key]) for row in self.rows if isinstance(row.get(key), int | float)]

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
    runs = {str(folder): _read(Path(folder).expanduser()) for folder in folders}
    logged = sorted({key for run in runs.values() for row in run.rows for key in row if not isinstance(row[key], str)})
    reported = {key: each["better"] for run in runs.values() for key, each in run.config["scores"].items()}
    scores = {key: better for key, better in reported.items() if key in logged}
    losses = [key for key in logged if key.endswith("_loss") and key.removesuffix("loss") + "grad_norm" in logged]
    key_of_axis, label = _AXES[along]
    curves = {
        key: {name: points for name, run in runs.items() if (points := run.curve(key, key_of_axis))}
        for key in keys or [*(key for key in scores if scores[key]), *losses]
    }
    if not curves:
        raise UserError("There are no scores or losses to plot. Pass run folders that have logged some.")
    if missing := [key for key, lines in curves.items() if not lines]:
        raise UserError(f"No run logged numbers for {some_of(missing)}. Choose --keys from: {some_of(logged, 60)}.")
    _warn_of_unlike_scores(list(runs.values()))
    return curves_picture(curves, label), _table(runs, scores)


def _read(folder: Path) -> _Run:
    if not (folder / "metrics.jsonl").exists():
        raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl. Check the path.")
    return _Run(read_config(folder / "config.json"), RunFolder(folder).rows())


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
    rows = [["", *runs], ["last step", *(str(run.rows[-1]["step"]) if run.rows else "-" for run in runs.values())]]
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
    values = [row[key] for row in run.rows if key in row]
    return "-" if not values else "not finite" if values[-1] is None else f"{values[-1]:.4g}"


def _best(run: _Run, key: str, better: str) -> str:
    point = (min if better == "lower" else max)(run.curve(key), key=lambda point: point[1], default=None)
    return f"{point[1]:.4g} at step {point[0]}" if point else "-"
