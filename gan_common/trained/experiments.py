"""Run folders as they are read for a comparison, and their grouping into experiments whose runs differ by seed."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gan_common._internal.digests import digest
from gan_common._internal.display import setting_text
from gan_common._internal.messages import UserError
from gan_common.storage.folder import MetricsFile, RunFolder, read_config

_LONGEST_NAME = 48


class LoggedRun:
    """Only the curves that are needed are kept, as packed numbers, so that a run of millions of rows fits."""

    def __init__(self, name: str, keys: Sequence[str], along: str) -> None:
        self.name, folder = name, Path(name).expanduser()
        if not (folder / "metrics.jsonl").exists():
            raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl. Check the path.")
        self.config = read_config(folder / "config.json")
        self.seed = self.config["recipe"].get("seed")
        self.kept_scores = RunFolder(folder).kept_scores()
        self._code = self.config.get("code_hash") or RunFolder(folder).hash_of_kept_code()
        self.final: dict[str, Any] = {}  # the last value of every key
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))
        wanted = {*keys, *self.config["scores"]}
        for row in MetricsFile(folder / "metrics.jsonl").rows():
            self.final |= row
            for key, value in row.items():
                if (key in wanted or (not keys and is_a_players_loss(key, row))) and isinstance(value, int | float):
                    self._points[key].extend((row[along], value, row["step"]))
        self.last_step: int = self.final.get("step", 0)

    def points(self, key: str) -> np.ndarray:
        """Rows of (position on the axis, value, step)."""
        return np.frombuffer(self._points[key]).reshape(-1, 3)

    def rename(self, key: str, name: str) -> None:
        """Give a score another key."""
        self.final[name], self._points[name] = self.final.pop(key), self._points.pop(key, array("d"))
        self.config["scores"][name] = self.config["scores"].pop(key)
        self.kept_scores = {name if score == key else score for score in self.kept_scores}

    def layout(self) -> dict[str, Any]:
        config = self.config
        options = {name: config["options"].get(name) for name in ("accumulation_steps", "mixed_precision", "compile")}
        return {name: config["layout"][name] for name in ("device", "processes")} | options

    def protocols(self) -> dict[str, str]:
        """How its scores were taken."""
        facts, found = self.config["facts"], dict[str, str]()
        for topic in (topic for topic in facts if topic.partition("/")[0] == "evaluation"):
            # Format 1 did not pin the real images of a score, which were always the tracked data.
            protocol = {"real_images": facts.get("data", {}).get("fingerprint")} | facts[topic]
            found |= {f"{topic}/{key}": str(value) for key, value in protocol.items()}
        return found

    def settings(self) -> dict[str, Any]:
        scoring = self.config["facts"].get("evaluation", {})
        counts = {name: scoring[name] for name in ("generated_samples", "real_samples") if name in scoring}
        recipe = {name: value for name, value in self.config["recipe"].items() if name != "seed"}
        return {"script": self.config["script"], "code": self._code} | recipe | self.layout() | counts

    def experiment(self) -> str:
        config = self.config
        if "code_hash" in config:
            return config["experiment_hash"]
        # An earlier release left the code out of that hash, or had none. Its runs group with their own kind.
        facts = {topic: facts for topic, facts in config["facts"].items() if topic.partition("/")[0] != "evaluation"}
        recipe = config.get("experiment_hash") or digest(config["recipe"] | {"seed": None}, facts)
        return digest(recipe, self._code)[:12]


@dataclass
class Experiment:
    runs: list[LoggedRun]
    name: str = ""

    def setting(self, name: str, missing: str = "-") -> str | float:
        """A number stays one, if all the runs have it."""
        values = [run.settings().get(name, missing) for run in self.runs]
        texts = dict.fromkeys(map(str, values))
        return values[0] if len(texts) == 1 and isinstance(values[0], int | float) else " / ".join(texts)


def is_a_players_loss(key: str, keys: Collection[str]) -> bool:
    """A player's whole loss is logged with a gradient norm, and a term of it is not."""
    return key.endswith("_loss") and f"{key.removesuffix('loss')}grad_norm" in keys


def as_experiments(runs: list[LoggedRun], *, are_apart: bool) -> list[Experiment]:
    """A mean is of runs that were scored alike and have got equally far.

    No seed counts twice in it: where one repeats, the layouts are kept apart, and failing that the runs.
    """
    groups = _split(runs, id if are_apart else lambda run: (run.experiment(), digest(run.protocols()), run.last_step))
    for key in (lambda run: digest(run.layout()), id):
        groups = [part for group in groups for part in (_split(group, key) if _repeats_a_seed(group) else [group])]
    experiments = [Experiment(sorted(group, key=lambda run: run.seed)) for group in groups]
    _name(experiments)
    return experiments


def differing_settings(experiments: Sequence[Experiment]) -> list[str]:
    names = dict.fromkeys(name for experiment in experiments for run in experiment.runs for name in run.settings())
    return [name for name in names if len({experiment.setting(name) for experiment in experiments}) > 1]


def _split(runs: list[LoggedRun], key: Callable[[LoggedRun], Hashable]) -> list[list[LoggedRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _repeats_a_seed(runs: list[LoggedRun]) -> bool:
    return len({run.seed for run in runs}) < len(runs)


def _name(experiments: list[Experiment]) -> None:
    """A lone run goes by its folder. Several go by the settings that differ, if those are few and tell them apart."""
    differing = differing_settings(experiments)
    settings = [experiment.runs[0].settings() for experiment in experiments]
    described = [
        " ".join(setting_text(name, values[name]) for name in differing if name in values) for values in settings
    ]
    counts = Counter(described)
    for experiment, description in zip(experiments, described, strict=True):
        if len(experiment.runs) == 1:
            experiment.name = experiment.runs[0].name
        elif 0 < len(description) <= _LONGEST_NAME and counts[description] == 1:
            experiment.name = description
        else:
            experiment.name = f"{experiment.runs[0].name} and {len(experiment.runs) - 1} more"
