"""The loop behind `Run.steps`: what happens before the first step, and between one step and the next."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
from accelerate import Accelerator

from gan_common._internal.main_process import on_main
from gan_common._internal.messages import warn
from gan_common.run.launch import keep_freed_memory
from gan_common.run.output import Output
from gan_common.run.profile import ASIDE, Profile
from gan_common.run.progress import Progress
from gan_common.run.resuming import Start
from gan_common.run.stopping import Evaluations, StopRequests
from gan_common.run.tracked import Tracked, require_sound_weights
from gan_common.settings.fields import RunSettings
from gan_common.training import Step
from gan_common.training.compiling import Compiled
from gan_common.training.layout import Layout
from gan_common.training.turns import Turns

_SPENT_SCHEDULE = 0.1  # of the full learning rate


class Hooks(Protocol):
    """A way to look into a script's run from outside the script, for check_layout."""

    def on_settings(self, settings: RunSettings, accelerator: Accelerator) -> None:
        """When the run is made. It may change them."""

    def on_start(self, turns: Turns) -> None:
        """Before the first step of the launch."""

    def on_checkpoint(self, step: int, run_folder: Path) -> None:
        """After one has been written."""


hooks: list[Hooks] = []  # for every run in this process


class Loop:
    def __init__(self, settings: RunSettings, accelerator: Accelerator, tracked: Tracked, output: Output) -> None:
        self.stop_requests = StopRequests(accelerator, settings.max_minutes)
        self.evaluations = Evaluations(tracked, self.stop_requests)
        self._settings, self._accelerator, self._tracked, self._output = settings, accelerator, tracked, output
        self._last_step = settings.steps  # of this launch
        self._was_left_early = False
        self._progress: Progress | None = None
        self._profile = Profile(accelerator, 0, Path())

    def steps(self, start: Start, layout: Layout) -> Iterator[Step]:
        settings, device, turns = self._settings, self._accelerator.device, self._tracked.turns
        with self.stop_requests.catching_signals(), ExitStack() as displays:
            if start.evaluations_due:  # the launch before this one ended between a checkpoint and its scores
                self.evaluations.due = list(start.evaluations_due)
                self._evaluate_and_log(is_saved=True)
            if start.steps_done >= settings.steps:
                return
            if device.type == "cpu":
                keep_freed_memory()
            cuda_graphs = self._compile(layout)
            if settings.profile:
                self._profile = Profile(self._accelerator, settings.steps - start.steps_done, self._output.folder.path)
            progress = self._progress = Progress(start.steps_done, settings.steps, settings.batch_size, device)
            for display in (progress, self._profile):
                displays.enter_context(closing(display))
            for number in range(start.steps_done + 1, settings.steps + 1):
                self._output.step = number
                step = turns.step = Step(
                    number,
                    last=self._last_step,
                    horizon=start.horizon,
                    seed=settings.seed,
                    layout=layout,
                    device=device,
                    timed=self._timed,
                    grouping=turns.grouping,
                )
                turns.begin_step(number, settings.seed)
                if cuda_graphs:
                    torch.compiler.cudagraph_mark_step_begin()
                if number == max(start.steps_done, start.horizon) + 1:
                    self._warn_of_extended_schedules(step)
                self.evaluations.are_deferred = self._was_left_early = True
                try:
                    yield step
                finally:
                    self.evaluations.are_deferred = False
                self._was_left_early = False
                self._after(step, progress)
                self._profile.count_step()
                if number == self._last_step:
                    return

    @property
    def ran_out_of_time(self) -> bool:
        return self._last_step < self._settings.steps

    def catch_up(self) -> None:
        """After the loop. If the script broke out of it, the last step has yet to be logged and saved."""
        is_saved = False
        if self._was_left_early:
            self._was_left_early = False
            if self._tracked.turns.last_step_played != self._output.step:  # it left before the step's first turn
                self._output.step -= 1
            self._log_players()
            if is_saved := bool(self._settings.checkpoint_every and self._output.step):
                self._save()
        self._evaluate_and_log(is_saved)

    @contextmanager
    def aside(self, part: str = ASIDE) -> Iterator[None]:
        with self._progress.aside() if self._progress else nullcontext(), self._profile.timed(part):
            yield

    def _compile(self, layout: Layout) -> bool:
        """Returns whether CUDA graphs are used."""
        if not self._settings.compile or self._tracked.turns.grouping.reason:
            return False
        # A CUDA graph replays into the same memory, which earlier micro-batches may still need.
        cuda_graphs = self._accelerator.device.type == "cuda" and layout.processes == len(layout.micro_batches) == 1
        for name, player in self._tracked.by_name.items():
            player.compiled = Compiled(name, player.network, cuda_graphs)
        return cuda_graphs

    def _warn_of_extended_schedules(self, step: Step) -> None:
        players = self._tracked.by_name
        if spent := [name for name, player in players.items() if player.schedule(step) < _SPENT_SCHEDULE]:
            warn(
                f"The learning rate of {' and '.join(spent)} has decayed to almost 0, so further steps will change "
                "little. For a longer schedule, start a new run with the larger --steps."
            )

    def _after(self, step: Step, progress: Progress) -> None:
        settings, is_last = self._settings, step.number == self._last_step
        progress.count_step()
        with self._profile.timed("logging"):
            if step.every(settings.log_every, and_last=True):
                self._log_players()
                self._output.row |= progress.report()
            progress.show(self._output.row)
            self._tracked.end_step()
            has_signal, is_time_up = (False, False) if is_last else self.stop_requests.look(step.number)
        if is_time_up:  # one more step, in which the script does what it does in a last one
            self._last_step = step.number + 1
            self.evaluations.is_out_of_time = self.ran_out_of_time
        is_saved = step.every(settings.checkpoint_every, and_last=True) or (is_last and self.ran_out_of_time)
        if is_saved:
            self._save()
        if has_signal:
            self._stop(is_saved)
        self._evaluate_and_log(is_saved)

    def _log_players(self) -> None:
        if self._settings.log_every:
            for name, player in self._tracked.by_name.items():
                self._output.row |= {f"train/{name.lower()}_{key}": value for key, value in player.report().items()}

    def _evaluate_and_log(self, is_saved: bool) -> None:
        output, had_evaluations = self._output, bool(self.evaluations.due)
        if had_evaluations:
            with self.aside():
                interruption = self.evaluations.run_due(output.step)
            if interruption:
                self._stop(is_saved, interruption.error)
        if output.row:
            with self.aside("logging"):
                output.end_row()
        if had_evaluations and is_saved and output.writes:
            output.folder.note_evaluations_due(output.step, [])

    def _save(self) -> None:
        output = self._output
        with self.aside():
            output.save_row()
            require_sound_weights(self._tracked.by_name, output.step)
            state = self._tracked.state()
            models = self._tracked.models.for_a_checkpoint(output.step, output.origin)
            on_main(lambda: output.save_checkpoint(state, models, self.evaluations.owed))
        for hook in hooks:
            hook.on_checkpoint(output.step, output.folder.path)

    def _stop(self, is_saved: bool, error: BaseException | None = None) -> None:
        """Save, and then leave with the error, or else as the signal asked."""
        if not is_saved and self._settings.checkpoint_every:
            self._save()
        self._output.end_row()
        if self._progress:
            self._progress.close()
        stop_signal = self.stop_requests.agreed_signal()
        on_main(lambda: self._output.stop(None if error else stop_signal))
        if error:
            raise error
        sys.exit(128 + stop_signal)

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        assert self._progress is not None
        with self._progress.waiting_for_data() if part == "data" else nullcontext(), self._profile.timed(part):
            yield
