"""What a trial notes from inside the script's processes: every checkpoint, each layer's work, and what never ran."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gan_common._internal.messages import UserError, words
from gan_common._internal.private_names import tree_leaves, turn_mixed_precision_off
from gan_common._internal.processes import from_all
from gan_common.checking.undoing import Journal
from gan_common.settings.fields import RunSettings
from gan_common.storage.checkpoints import load_newest_checkpoint, save_checkpoint
from gan_common.training import Batch, Players
from gan_common.training.context import PassContext, current_context
from gan_common.training.turns import Turns

_EVALUATION_INTERVALS = ("eval_every", "sample_every")  # scoring after 4 steps would take most of the check's time
_PLACE = "place in the data"


class _PrecisionWatch(TorchFunctionMode):
    """Notices a gradient's path through a narrower type than the default, whose rounding would look like a fault."""

    has_seen_narrower = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.requires_grad and result.is_floating_point():
            self.has_seen_narrower |= result.dtype != torch.get_default_dtype()
        return result


class _Hook:
    """A script may copy or pickle a whole network, and its hooks with it. The copy of this one does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function:
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Inspector:
    """Hooks into a script's `Run`, or else its `Players`. They set the layout, and write what they see into `folder`.

    Args:
        folder: The trial's.
        rank: This process's.
        settings: Those of a `Run` that the trial decides. Players get the same steps and accumulation.
        journal: Of the files that the script writes.
    """

    def __init__(self, folder: Path, rank: int, settings: dict[str, Any], journal: Journal) -> None:
        self._folder, self._rank, self._settings, self._journal = folder, rank, settings, journal
        self._notes: dict[str, Any] = {"has_a_run": False, "turned_off": [], "is_exact": False}
        self._turns: Turns | None = None  # from the first step on
        self._epochs_ended: int | None = None  # a run has none
        self._has_read = False  # a loader
        self._intervals: set[int] = set()
        self._in_the_first_step = ExitStack()  # enough to find a layer, and later steps differ everywhere
        self._precision = _PrecisionWatch()
        self._passes: list[dict[str, Any]] = []
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._weights: dict[tuple[Any, ...], list[float]] = {}

    def on_settings(self, settings: RunSettings, accelerator: Accelerator) -> None:
        self._journal.is_on = False  # a run writes where it is told to
        turned_off = [name for name in _EVALUATION_INTERVALS if getattr(settings, name, 0)]
        has_own_steps = any(flag.partition("=")[0] == "--steps" for flag in sys.argv)
        steps = {"steps": settings.steps} if has_own_steps else {}
        vars(settings).update(self._settings | steps | dict.fromkeys(turned_off, 0))
        self._notes |= {"has_a_run": True, "turned_off": turned_off, "is_exact": settings.exact}
        if not settings.exact:  # low precision's rounding would hide a fault
            turn_mixed_precision_off(accelerator)

    def on_players(self, players: Players) -> None:
        if not self._notes["has_a_run"]:
            turn_mixed_precision_off(players.accelerator)
            players.accelerator.gradient_accumulation_steps = self._settings["accumulation_steps"]
            vars(players)["batches"] = partial(self._watched_batches, players)

    def on_start(self, turns: Turns) -> None:
        self._turns = turns
        low_precision = AcceleratorState().mixed_precision
        precision = str(torch.get_default_dtype()).removeprefix("torch.") if low_precision == "no" else low_precision
        self._notes |= {"precision": precision, "words": asdict(words())}
        for player, network in turns.networks.items():
            for path, layer in network.named_modules(prefix=player):
                hook = _Hook(partial(self._note_pass, f"{path} ({type(layer).__name__})"))
                self._in_the_first_step.enter_context(layer.register_forward_hook(hook))
        self._in_the_first_step.enter_context(self._precision)

    def on_checkpoint(self, step: int, run_folder: Path) -> None:
        turns = self._turns
        assert turns is not None
        self._in_the_first_step.close()
        if step == 1:
            (self._folder / f"passes-{self._rank}.json").write_text(json.dumps(self._passes))
        layout = turns.grouping.layout
        self._notes = {"groups": layout.groups, "group_size": layout.group_size} | self._notes  # of a full batch
        self._intervals |= turns.step.intervals if turns.step else set()
        self._notes |= {
            "left_the_dtype": self._precision.has_seen_narrower,
            "epochs_ended": self._epochs_ended,
            "reason": turns.grouping.reason,
            "intervals": sorted(self._intervals),
            "idle_players": sorted(turns.networks.keys() - set(turns.has_played)),
            "turn_order": turns.has_played,
        }
        if self._rank == 0:
            (self._folder / "notes.json").write_text(json.dumps(self._notes))
            (kept := self._folder / "checkpoints").mkdir(exist_ok=True)
            for file in (max(run_folder.glob("checkpoints/step-*")), *run_folder.glob("checkpoints/unchanged-*")):
                with suppress(FileExistsError):
                    os.link(file, kept / file.name)

    def _watched_batches(self, players: Players, *loaders: Iterable[Any]) -> Iterator[Batch]:
        """Does for players what a run does by itself: it resumes, saves after each step, and ends."""
        run_folder = Path(self._settings["output_dir"])
        if not self._has_read:
            self._has_read = True
            if players.step:
                raise UserError("The script continues from a checkpoint. Move that away, or give it a new folder.")
            if state := load_newest_checkpoint(run_folder / "checkpoints")[1]:
                players.load_state_dict(state.pop(_PLACE) | {"tracked": state})
        for batch in Players.batches(players, *loaders):
            if self._turns is None:
                self.on_start(players.turns)
            try:
                yield batch
            finally:  # also when the script leaves its loop
                state, self._epochs_ended = players.state_dict(), players.epoch
                if self._rank == 0:
                    save_checkpoint(run_folder / "checkpoints", players.step, state.pop("tracked") | {_PLACE: state})
                self.on_checkpoint(players.step, run_folder)
            if players.step == self._settings["steps"]:
                from_all(None)
                raise SystemExit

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
