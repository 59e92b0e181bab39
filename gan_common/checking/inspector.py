"""What a trial notes from inside the script's processes: every checkpoint, each layer's work, and what never ran."""

import json
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gan_common._internal.private_names import tree_leaves
from gan_common.settings.fields import RunSettings
from gan_common.training.context import PassContext, current_context
from gan_common.training.turns import Turns

_EVALUATION_INTERVALS = ("eval_every", "sample_every")  # scoring after 4 steps would take most of the check's time


class _PrecisionWatch(TorchFunctionMode):
    """Notices a gradient's path through a narrower type than the default, whose rounding would look like a fault."""

    has_seen_narrower = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.requires_grad and result.is_floating_point():
            self.has_seen_narrower |= result.dtype != torch.get_default_dtype()
        return result


class Inspector:
    """Hooks into the run, which write what they see into `folder`."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._notes: dict[str, Any] = {}
        self._intervals: set[int] = set()
        self._in_the_first_step = ExitStack()  # enough to find a layer, and later steps differ everywhere
        self._precision = _PrecisionWatch()
        self._passes: list[dict[str, Any]] = []
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._weights: dict[tuple[Any, ...], list[float]] = {}

    def on_settings(self, settings: RunSettings) -> None:
        turned_off = [name for name in _EVALUATION_INTERVALS if getattr(settings, name, 0)]
        vars(settings).update(dict.fromkeys(turned_off, 0))
        self._notes |= {"turned_off": turned_off, "is_exact": settings.exact}

    def on_start(self, turns: Turns) -> None:
        self._turns = turns
        low_precision = AcceleratorState().mixed_precision
        precision = str(torch.get_default_dtype()).removeprefix("torch.") if low_precision == "no" else low_precision
        self._notes["precision"] = precision
        for player, network in turns.networks.items():
            for path, layer in network.named_modules(prefix=player):
                hook = self._hook_for(f"{path} ({type(layer).__name__})")
                self._in_the_first_step.enter_context(layer.register_forward_hook(hook))
        self._in_the_first_step.enter_context(self._precision)

    def on_checkpoint(self, step: int, run_folder: Path) -> None:
        self._in_the_first_step.close()
        if step == 1:
            (self._folder / f"passes-{self._rank}.json").write_text(json.dumps(self._passes))
        self._notes["left_the_dtype"] = self._precision.has_seen_narrower
        layout, reason = self._turns.grouping.layout, self._turns.grouping.reason
        self._notes |= {"groups": layout.groups, "group_size": layout.group_size, "reason": reason}
        self._intervals |= self._turns.step.intervals
        self._notes["intervals"] = sorted(self._intervals)
        self._notes["idle_players"] = sorted(self._turns.networks.keys() - set(self._turns.has_played))
        self._notes["turn_order"] = self._turns.has_played
        if self._rank == 0:
            (self._folder / "notes.json").write_text(json.dumps(self._notes))
            (kept := self._folder / "checkpoints").mkdir(exist_ok=True)
            shutil.copy(max(run_folder.glob("checkpoints/step-*")), kept)

    def _hook_for(self, name: str) -> Callable[..., None]:
        """A plain function, because copying a network would copy the owner of a method too."""
        return lambda layer, inputs, output: self._note_pass(name, layer, inputs, output)

    @torch.no_grad()
    def _note_pass(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Checksums of what went into a layer and what came out, for each group of the micro-batch."""
        context = current_context()
        if context is None or not context.learns or context.is_trial:
            return
        this_pass = (context.key, context.groups.start, name)
        self._calls[this_pass] += 1
        # As they were at the turn's first call, so that a layer which then changes its own is still blamed.
        weights = self._weights.setdefault((context.key, name), _checksum(list(layer.parameters())))
        given, made = _by_group(inputs, context), _by_group(output, context)
        for group, own_inputs, own_outputs in zip(context.groups, given, made, strict=True):
            if own_inputs and own_outputs:
                self._passes.append(
                    {
                        "layer": name,
                        "call": repr((context.key, self._calls[this_pass], group)),
                        "causes": [weights, _checksum(own_inputs)],
                        "result": _checksum(own_outputs),
                    }
                )


def _by_group(values: Any, context: PassContext) -> list[list[Tensor]]:
    rows = {len(each) for each in context.tensors}
    tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.ndim and len(each) in rows]
    return [[each.tensor_split(context.group_count)[index] for each in tensors] for index in range(context.group_count)]


def _checksum(tensors: list[Tensor]) -> list[float]:
    """A weighted sum, and the scale against which two such sums are compared."""
    values = torch.cat([torch.zeros(0), *(each.flatten() for each in tensors)]).double()
    return [float(values @ torch.arange(len(values), dtype=torch.float64).cos()), float(values.norm())]
