"""What a trial notes from inside the script's processes: every checkpoint, and what never ran."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gan_common._internal.messages import UserError, words
from gan_common._internal.private_names import turn_mixed_precision_off
from gan_common._internal.processes import from_all
from gan_common.checking.undoing import Journal
from gan_common.settings.fields import RunSettings
from gan_common.storage.checkpoints import load_newest_checkpoint, save_checkpoint
from gan_common.training import Batch, Players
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
        self._in_the_first_step = ExitStack()
        self._precision = _PrecisionWatch()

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
        self._in_the_first_step.enter_context(self._precision)

    def on_checkpoint(self, step: int, run_folder: Path) -> None:
        turns = self._turns
        assert turns is not None
        self._in_the_first_step.close()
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
