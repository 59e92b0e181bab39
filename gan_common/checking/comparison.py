"""How far two trials are apart, and which layer parted them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from gan_common.checking.trial import Trial
from gan_common.run.tracked import PER_PROCESS
from gan_common.storage.checkpoints import load_checkpoint

# Rounding in float64 stays far below this, even where Adam magnifies it, and a real fault lands far above.
_TOLERANCE = 1e-8

Path = tuple[str, ...]  # the keys that lead to a value in the state


@dataclass
class Comparison:
    largest: float = 0.0
    first_step: int | None = None
    names: list[str] = field(default_factory=list)  # of what differs at that step
    layer: str | None = None  # the first that gave other outputs from the same inputs and weights
    failure: str | None = None

    @property
    def agrees(self) -> bool:
        return self.first_step is None and self.failure is None


def compare(base: Trial, trial: Trial, first_step: int = 1) -> Comparison:
    result, last = Comparison(), max(base.checkpoints)
    for step in range(first_step, last + 1):
        expected, actual = (state_after(each, step, with_exports=step == last) for each in (base, trial))
        gaps = _gaps(expected, actual)
        result.largest = max([result.largest, *gaps.values()])
        differing = [path for path, gap in gaps.items() if gap > _TOLERANCE]
        if differing and result.first_step is None:
            result.first_step, result.names = step, list(dict.fromkeys(map(_as_parameter, differing)))
    if result.first_step is not None and first_step == 1:
        result.layer = _layer_at_fault(base, trial)
    return result


def state_after(trial: Trial, step: int, *, with_exports: bool = False) -> dict[Path, Tensor]:
    """Every number in the step's checkpoint. Where the processes differ, the last one's stand for all."""
    state = load_checkpoint(trial.checkpoints[step])[1] if step in trial.checkpoints else {}
    state |= state.pop(PER_PROCESS, [{}])[-1]
    values = dict(_numbers(state, ()))
    for file in trial.run_folder.glob("export/**/model.safetensors") if with_exports else ():
        owner = file.parent.relative_to(trial.run_folder).as_posix()
        values |= {(owner, name): each.double() for name, each in load_file(file).items() if "/best" not in owner}
    # What a player logged matters only if it steers the training, and then the weights show it.
    return {path: each for path, each in values.items() if each.numel() and path[1:2] != ("logged",)}


def _numbers(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor | np.ndarray | int | float):
        yield path, torch.as_tensor(value, dtype=torch.float64)
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(each, (*path, str(key)))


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
    if path[1:2] == ("optimizer",) or last == "num_batches_tracked":
        return path[0], last
    return path[0], "running" if last.startswith("running_") else path[1] if len(path) > 2 else ""


def _as_parameter(path: Path) -> str:
    return ".".join([path[0], path[2]] if path[1:2] in (("network",), ("optimizer",)) and path[2:] else path)


def _layer_at_fault(base: Trial, trial: Trial) -> str | None:
    """Passes are noted as they end, so a layer comes before the modules that hold it."""
    passes = {(each["layer"], each["call"]): each for each in trial.passes()}
    for expected in base.passes():
        actual = passes.get((expected["layer"], expected["call"]))
        if actual is None or _match(expected["result"], actual["result"]):
            continue
        if all(map(_match, expected["causes"], actual["causes"])):
            return expected["layer"]
    return None


def _match(expected: list[float], actual: list[float]) -> bool:
    (checksum, scale), (other, _) = expected, actual
    return abs(checksum - other) <= _TOLERANCE * scale
