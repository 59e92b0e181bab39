"""Running a script on several layouts, and comparing each with one process that does not accumulate."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from gan_common._internal.messages import UserError, say, some_of
from gan_common.checking.comparison import ACCUMULATING, RESUMED, Comparison, compare, state_after, verdict
from gan_common.checking.trial import Trial

_SECONDS_OF_GRACE, _MOST_SLOWDOWN = 60, 10  # beyond these, a trial has hung


def check_layout(script: str | os.PathLike[str], flags: Sequence[str] = (), steps: int = 4) -> bool:
    """Train a script briefly on several layouts, and return whether they all agree.

    It prints how far each is from one process without accumulation, what is at fault, and what it did not reach.

    Args:
        script: The path of a training script, which makes a `Run` or `Players`.
        flags: The script's own flags. With `--exact`, the layouts must agree bit for bit, in the script's precision.
        steps: How many to compare. A `Run`'s own `--steps` comes first.
    """
    script = Path(script)
    if not script.is_file():
        raise UserError(f"There is no script {str(script)!r}. Pass its path first, and then its flags.")
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        base = _run_the_base(Path(scratch), script, flags, steps)
        steps = len(base.checkpoints)
        patience = _SECONDS_OF_GRACE + _MOST_SLOWDOWN * (time.monotonic() - started)
        layouts = _layouts(base.notes()["groups"])
        trials = {name: Trial(Path(scratch, name), *layout, base.dtype, steps) for name, layout in layouts.items()}
        trials[RESUMED] = _stopped_copy(base, Path(scratch, "resumed"), steps // 2)

        for warning in base.warnings():
            say(f"{warning}\n")
        if reason := base.notes()["reason"]:
            say(f"The run goes one group of {base.notes()['group_size']} at a time: {reason}.\n")
        precision = base.notes()["precision"] + (" with --exact" if base.is_exact else "")
        say(f"{steps} steps in {precision}, as processes x accumulation. Largest relative difference from 1x1:\n")
        results = {}
        for name, trial in trials.items():
            if failure := trial.run(script, flags, patience):
                result, outcome = Comparison(math.nan, failure=failure), "failed"
            else:
                result = compare(base, trial, resumed_after=steps // 2 if name == RESUMED else 0)
                outcome = "agrees" if result.agrees else f"differs from step {result.first_step}"
            results[name] = result
            shutil.rmtree(trial.folder)  # large networks would fill the disk
            say(f"  {name:<22}{result.largest:<10.1e}{outcome}")
        if not (base.notes()["has_a_run"] or results[RESUMED].agrees):  # its own checkpoints may well hold the rest
            resumed = results.pop(RESUMED)
            last_line = (resumed.failure or "").rpartition("\n")[2]
            how = f"ends with {last_line}" if resumed.failure else f"differs in {some_of(resumed.names)}"
            say(
                f"\nNot checked: your own checkpoints. Resumed from players.state_dict() alone, the run {how}.\n"
                "So the script has more state: a scheduler, a counter, an iterator, or a draw above the loop over "
                "batches. Save that too, or give it to players.track(), or derive it from players.step."
            )
        say(verdict(results, base))
    return all(result.agrees for result in results.values())


def _run_the_base(scratch: Path, script: Path, flags: Sequence[str], steps: int) -> Trial:
    """In float64 if the script allows it. Some networks, such as StyleGAN's, insist on float32."""
    base = Trial(scratch / "1x1", steps=steps)
    if "--exact" in flags or base.run(script, flags) or (base.checkpoints and _needs_float32(base)):
        base = Trial(scratch / "1x1 in float32", dtype=torch.float32, steps=steps)
        if failure := base.run(script, flags):
            raise UserError(f"{script} does not run on one CPU process. It ended with:\n\n{failure}")
    steps = len(base.checkpoints)
    if steps < 2:
        raise UserError(
            f"{script} made {steps} step(s). The check needs 2 or more, from run.steps() or players.batches()."
        )
    skipped = max([0, *(int(count) for path, count in state_after(base, steps).items() if path[1:] == ("skipped",))])
    if base.notes()["precision"] == "fp16" and skipped >= steps:
        raise UserError(f"In fp16, {script} is still looking for its loss scale after {steps} steps. Pass --steps 20.")
    if base.notes()["precision"] != "fp16" and skipped:
        raise UserError(f"{script} has losses or gradients that are not finite. Skipped updates can't be compared.")
    return base


def _needs_float32(base: Trial) -> bool:
    return base.notes()["left_the_dtype"] or base.is_exact  # an exact run is checked as it would really be trained


def _layouts(groups: int) -> dict[str, tuple[int, int]]:
    """Processes and accumulation steps, leaving out any layout that would only repeat another."""
    layouts = {ACCUMULATING: (1, 2)} if groups > 1 else {}
    layouts["2x1"] = (2, 1)  # a batch of one group fails here, which the user should hear
    if groups > 2:
        layouts["2x2"] = (2, 2)
    if groups > 2 and groups % 2 == 0:  # an odd number has been dealt unevenly already
        shares = next(count for count in range(3, groups + 1) if groups % count)
        processes, accumulation = (shares, 1) if shares == 3 else (1, shares)
        layouts[f"{processes}x{accumulation}, uneven"] = (processes, accumulation)
    return layouts


def _stopped_copy(base: Trial, folder: Path, step: int) -> Trial:
    """The run folder as a kill after `step` would have left it."""
    trial = Trial(folder, dtype=base.dtype, steps=base.steps)
    shutil.copytree(base.run_folder, trial.run_folder, ignore=shutil.ignore_patterns("export", "step-*"))
    shutil.copy(base.checkpoints[step], trial.run_folder / "checkpoints")
    return trial
