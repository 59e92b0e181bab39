"""Running a script on several layouts, comparing the checkpoints, and saying what the differences point to."""

import math
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from gan_common.checking.trial import Trial
from gan_common.messages import UserError, say, some_of

# Rounding in float64 stays far below this, even where Adam magnifies it, and a real fault lands far above.
_TOLERANCE = 1e-8
_RESUMED = "stopped and resumed"
_SECONDS_OF_GRACE, _MOST_SLOWDOWN = 60, 10  # beyond these, a trial has hung


@dataclass
class Comparison:
    largest: float = 0.0
    first_step: int | None = None
    names: list[str] = field(default_factory=list)  # of what differs at that step
    failure: str | None = None

    @property
    def agrees(self) -> bool:
        return self.first_step is None and self.failure is None


def check_layout(script: str | os.PathLike[str], flags: Sequence[str] = ()) -> bool:
    """Print a table of how far each layout is from one process with no accumulation, and return whether all agree."""
    script = Path(script)
    if not script.is_file():
        raise UserError(f"There is no script {str(script)!r}. Pass its path first, and then its flags.")
    with tempfile.TemporaryDirectory() as scratch:
        base, started = Trial(Path(scratch, "1x1")), time.monotonic()
        if failure := base.run(script, flags):
            raise UserError(f"{script} does not run in float64 on one CPU process. It ended with:\n\n{failure}")
        steps = len(_checkpoints(base))
        if steps < 2:
            raise UserError(
                f"{script} made {steps} step(s). The check needs 2 or more, from `for step in run.steps()`."
            )
        patience = _SECONDS_OF_GRACE + _MOST_SLOWDOWN * (time.monotonic() - started)
        if any(count for name, count in load_file(_checkpoints(base)[-1]).items() if name.endswith("/skipped")):
            raise UserError(f"{script} has losses or gradients that are not finite. Skipped updates can't be compared.")
        trials = {f"{p}x{a}": Trial(Path(scratch, f"{p}x{a}"), p, a) for p, a in [(1, 2), (2, 1), (2, 2)]}
        trials[_RESUMED] = _stopped_copy(base, Path(scratch, "resumed"), steps // 2)

        say(f"{steps} steps in float64, as processes x accumulation. Largest relative difference from 1x1:\n")
        results = {}
        for name, trial in trials.items():
            failure = trial.run(script, flags, patience)
            result = results[name] = Comparison(math.nan, failure=failure) if failure else _compare(base, trial)
            verdict = "failed" if failure else "agrees" if result.agrees else f"differs from step {result.first_step}"
            say(f"  {name:<22}{result.largest:<10.1e}{verdict}")
        say(_diagnosis(results, base.drew_unkeyed))
    return all(result.agrees for result in results.values())


def _checkpoints(trial: Trial) -> list[Path]:
    return sorted(trial.run_folder.glob("checkpoints/step-*"))


def _stopped_copy(base: Trial, folder: Path, step: int) -> Trial:
    """The run folder as a kill after `step` would have left it."""
    trial = Trial(folder)
    shutil.copytree(base.run_folder, trial.run_folder, ignore=shutil.ignore_patterns("export"))
    for later in _checkpoints(trial)[step:]:
        later.unlink()
    return trial


def _compare(base: Trial, trial: Trial) -> Comparison:
    result, last = Comparison(), len(_checkpoints(base))
    for step in range(1, last + 1):
        gaps = _gaps(*(_state(each, step, with_export=step == last) for each in (base, trial)))
        result.largest = max([result.largest, *gaps.values()])
        differing = [name for name, gap in gaps.items() if gap > _TOLERANCE]
        if differing and result.first_step is None:
            result.first_step, result.names = step, list(dict.fromkeys(map(_as_parameter, differing)))
    return result


def _state(trial: Trial, step: int, with_export: bool) -> dict[str, Tensor]:
    state = {name: each for path in _checkpoints(trial)[step - 1 : step] for name, each in load_file(path).items()}
    for path in trial.run_folder.glob("export/model.safetensors") if with_export else ():
        state |= {f"/export/{name}": each for name, each in load_file(path).items()}
    return state


def _gaps(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> dict[str, float]:
    """Relative to the largest value of the same kind. Optimizer state counts, as Adam hides a gradient's scale."""
    expected, scales = (
        {name: each.double() for name, each in expected.items() if each.numel()},
        defaultdict[str, float](float),
    )
    for name, tensor in expected.items():
        scales[_kind(name)] = max(scales[_kind(name)], tensor.abs().max().item())
    return {
        name: (actual[name] - tensor).abs().max().nan_to_num(math.inf).item() / (scales[_kind(name)] or 1)
        if name in actual and actual[name].shape == tensor.shape
        else math.inf
        for name, tensor in expected.items()
    }


def _kind(name: str) -> str:
    """/D/optimizer/main.0.weight/exp_avg is of the kind D/exp_avg, and /D/network/main.0.weight of the kind D."""
    _, owner, *rest = name.split("/")
    return f"{owner}/{rest[-1]}" if rest[:1] == ["optimizer"] else owner


def _as_parameter(name: str) -> str:
    _, owner, *rest = name.split("/")
    return ".".join([owner, *(rest[1:2] if rest[:1] in (["network"], ["optimizer"]) else rest)])


def _diagnosis(results: dict[str, Comparison], drew_unkeyed: bool) -> str:
    wrong = {name: result for name, result in results.items() if not result.agrees}
    if not wrong:
        return "\nEvery layout gives the same run."
    lines = [""]
    for name, result in wrong.items():
        lines.append(
            f"{name} ended with:\n{result.failure}\n"
            if result.failure
            else f"{name}, step {result.first_step}: {some_of(result.names, 6)}"
        )
    differing = {name for name, result in wrong.items() if not result.failure}
    causes = []
    if differing and all(name.startswith("export.") for each in wrong.values() for name in each.names):
        causes.append(
            "training agrees, but the network given to run.finish() does not. "
            "Track whatever it is made from, and measure its statistics on fixed inputs."
        )
        differing = set()
    if differing and drew_unkeyed:
        causes.append(
            "the script draws from a global random generator (torch.randn, numpy, random, or plain dropout). "
            "Draw in step.batch() with normal() or uniform(), and pass networks through layout_safe()."
        )
    if "1x2" in differing and not drew_unkeyed:
        causes.append(
            "something couples the samples of a micro-batch: a batch mean or sum, or BatchNorm that is not converted. "
            "Make each loss a mean over samples, use batch.mean() for batch statistics, and layout_safe() for layers."
        )
    elif differing - {_RESUMED} and not drew_unkeyed:
        causes.append(
            "something depends on the process: its rank, their number, or a network trained round its Player."
        )
    if _RESUMED in differing and not drew_unkeyed:
        causes.append(
            "the script keeps state between steps that checkpoints lack. "
            "Give it a state_dict and load_state_dict and pass it to run.track(), or derive it from step.number."
        )
    return "\n".join(lines + [f"\nLikely cause: {cause}" for cause in causes])
