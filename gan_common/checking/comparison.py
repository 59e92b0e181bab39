"""How far two trials are apart, and what to say about the likely cause."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from gan_common._internal.messages import some_of
from gan_common.checking.trial import Trial
from gan_common.run.tracked import PER_PROCESS
from gan_common.settings.fields import flag
from gan_common.storage.checkpoints import load_checkpoint

# Rounding stays far below these, and a real fault lands far above. In float32, one ReLU whose input rounds to the
# other side of 0 can move a gradient by a thousandth.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2}

Path = tuple[str, ...]  # the keys that lead to a value in the state

RESUMED = "stopped and resumed"
ACCUMULATING = "1x2"


@dataclass
class Comparison:
    largest: float = 0.0
    first_step: int | None = None
    names: list[str] = field(default_factory=list)  # of what differs at that step
    failure: str | None = None

    @property
    def agrees(self) -> bool:
        return self.first_step is None and self.failure is None


def compare(base: Trial, trial: Trial, resumed_after: int = 0) -> Comparison:
    result, last = Comparison(), max(base.checkpoints)
    order = {name: index for index, name in enumerate(base.notes()["turn_order"])}
    # In float32, Adam turns the rounding error of a gradient near 0 into a whole step, so weights soon part for no
    # fault. A resumed run has the same layout, and rounds alike.
    first_gradients_only = base.dtype == torch.float32 and not (resumed_after or base.is_exact)
    tolerance = _tolerance(base)
    steps = [1] if first_gradients_only else range(resumed_after + 1, last + 1)
    for step in steps:
        expected, actual = (state_after(launch, step, with_exports=step == last) for launch in (base, trial))
        gaps = {path: gap for path, gap in _gaps(expected, actual).items() if _counts(path, first_gradients_only)}
        result.largest = max([result.largest, *gaps.values()])
        differing = [path for path, gap in gaps.items() if gap > tolerance]
        if differing and result.first_step is None:
            differing.sort(key=lambda path: order.get(path[0], len(order)))  # a later player only follows an earlier
            result.first_step, result.names = step, list(dict.fromkeys(map(_as_parameter, differing)))
    return result


def state_after(trial: Trial, step: int, *, with_exports: bool = False) -> dict[Path, Tensor]:
    """Every number in the step's checkpoint. Where the processes differ, the last one's stand for all."""
    state = load_checkpoint(trial.checkpoints[step])[1] if step in trial.checkpoints else {}
    state |= state.pop(PER_PROCESS, [{}])[-1]
    values = dict(_numbers(state, ()))
    if with_exports:
        for file in trial.run_folder.glob("export/**/model.safetensors"):
            owner = file.parent.relative_to(trial.run_folder).as_posix()
            if "/best" not in owner:
                values |= {(owner, name): tensor.double() for name, tensor in load_file(file).items()}
    return {path: value for path, value in values.items() if value.numel() and path[1:2] != ("signatures",)}


def _tolerance(base: Trial) -> float:
    return 0 if base.is_exact else _TOLERANCES[base.dtype]


def _counts(path: Path, gradients_only: bool) -> bool:
    """Any other value that a player logged matters only if it steers the training, and then the weights show it."""
    if path[1:2] == ("logged",):
        return gradients_only and path[2] == "grad_norm"
    return path[1:2] == ("optimizer",) or not gradients_only


def _numbers(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor | np.ndarray | int | float):
        yield path, torch.as_tensor(value, dtype=torch.float64)
    elif isinstance(value, list | tuple):
        yield from _numbers(dict(enumerate(value)), path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, (*path, str(key)))


def _gaps(expected: dict[Path, Tensor], actual: dict[Path, Tensor]) -> dict[Path, float]:
    """Relative to the largest value of the same kind. Optimizer state counts, as Adam hides a gradient's scale."""
    scales = defaultdict[Path, float](float)
    for path, tensor in expected.items():
        scales[_kind(path)] = max(scales[_kind(path)], tensor.nan_to_num(0, 0, 0).abs().max().item())

    def gap(path: Path, tensor: Tensor) -> float:
        if path not in actual or actual[path].shape != tensor.shape:
            return math.inf
        differences = (actual[path] - tensor).where(actual[path] != tensor, 0)  # infinity equals itself
        return differences.abs().max().nan_to_num(math.inf).item() / (scales[_kind(path)] or 1)

    return {path: gap(path, tensor) for path, tensor in expected.items()}


def _kind(path: Path) -> Path:
    """Values of one kind have one scale: a network's weights, its running statistics, each of Adam's moments."""
    last = path[-1].rpartition(".")[2]
    if path[1:2] in (("optimizer",), ("logged",)) or last == "num_batches_tracked":
        return path[0], last
    if last.startswith("running_"):
        return path[0], "running"
    return path[:2] if len(path) > 2 else (path[0], "")


def _as_parameter(path: Path) -> str:
    return ".".join([path[0], path[2]] if path[1:2] in (("network",), ("optimizer",)) and path[2:] else path)


def _not_reached(base: Trial) -> list[str]:
    """Parts of the training that the trials left out."""
    notes, steps = base.notes(), len(base.checkpoints)
    groups, size, gaps = notes["groups"], notes["group_size"], []
    if base.dtype == torch.float32 and not base.is_exact:
        gaps.append(
            "anything after the first step's gradients, except in resuming, because the script leaves float64. "
            "Make its tensors in torch's default dtype."
        )
    if groups < 3:
        gaps.append(
            f"accumulation on several processes, and uneven shares: the batch is only {groups} group(s) of {size}. "
            f"Pass {notes['words']['batch_size']} {4 * size} or more."
        )
    if idle := notes["idle_players"]:
        gaps.append(
            f"{some_of(idle)} never took a turn. Pass more --steps before the script's name, or the flags that bring "
            "that about sooner."
        )
    if rare := [interval for interval in notes["intervals"] if interval > steps]:
        intervals = " or ".join(map(str, rare))
        gaps.append(f"work that is done every {intervals} steps. Pass --steps {rare[-1]}, or shorter intervals.")
    return gaps


def verdict(results: dict[str, Comparison], base: Trial) -> str:
    notes = base.notes()
    wrong, gaps = {name: result for name, result in results.items() if not result.agrees}, _not_reached(base)
    lines = [""]
    for name, result in wrong.items():
        if result.failure:
            lines.append(f"{name} ended with:\n{result.failure}\n")
        else:
            lines.append(f"{name}, step {result.first_step}: {some_of(result.names, 6)}")
    lines += [f"\nLikely cause: {cause}" for cause in _causes(wrong)]
    if not wrong:
        verdict = "The layouts agree as far as the check reached" if gaps else "Every layout gives the same run"
        lines.append(f"{verdict}, bit for bit." if base.is_exact else f"{verdict}.")
    lines += [f"\nNot reached: {gap}" for gap in gaps]
    if notes["epochs_ended"] == 0:
        lines.append("\nNo epoch ended in these steps. To check that too, pass more --steps before the script's name.")
    if notes["turned_off"]:
        lines.append(f"\nThe check runs with {' and '.join(f'{flag(name)} 0' for name in notes['turned_off'])}.")
    return "\n".join(lines)


def _causes(wrong: dict[str, Comparison]) -> list[str]:
    differing = {name for name, result in wrong.items() if not result.failure}
    if not differing:
        return []
    if all(name.startswith("export") for result in wrong.values() for name in result.names):
        return [
            "training agrees, but the network given to run.finish() does not. "
            "Track whatever it is made from, and measure its statistics on fixed inputs."
        ]
    causes = []
    if ACCUMULATING in differing:
        causes.append(
            "something outside the turns depends on the micro-batches, or a turn mixes samples only in some steps. "
            "Use batch.mean() for batch statistics."
        )
    elif differing - {RESUMED}:
        causes.append("something depends on the process: its rank, their number, or the size of its share.")
    if RESUMED in differing:
        causes.append(
            "the script keeps state between steps that checkpoints lack. "
            "Give it a state_dict and load_state_dict and pass it to run.track(), or derive it from step.number."
        )
    return causes
