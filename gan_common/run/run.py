"""A run: the steps of a training script, and everything that is kept of them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from PIL import Image
from torch import nn

from gan_common.data import Domains, ImageSet
from gan_common.messages import UserError, say, warn
from gan_common.processes import on_main
from gan_common.run.launch import check_launch
from gan_common.run.profile import ASIDE, Profile
from gan_common.run.progress import Progress
from gan_common.run.record import Record
from gan_common.run.watch import Watch
from gan_common.settings.fields import RunSettings
from gan_common.training import Player, Step
from gan_common.training.compiling import Compiled
from gan_common.training.conversion import group_size
from gan_common.training.layout import Layout, group_for_sources

_SPENT_SCHEDULE = 0.1  # of the full learning rate


class Run:
    """Make it before the networks: it seeds their weights. Every process calls every method."""

    def __init__(self, settings: RunSettings, accelerator: Accelerator) -> None:
        check_launch(accelerator)
        set_seed(settings.seed % 2**32)
        self._settings = settings
        self._accelerator = accelerator
        self._record = Record(settings, accelerator)
        self._earlier_facts = on_main(self._record.earlier_facts)
        self._has_trained = on_main(self._record.has_trained)
        self._facts: dict[str, dict[str, Any]] = {}
        self._players: dict[str, Player] = {}
        self._stateful: dict[str, Any] = {}
        self._data_paths: list[Path] = []
        self._progress: Progress | None = None
        self._profile = Profile(accelerator, 0, Path())
        self._row: dict[str, Any] = {}
        self._step = 0

    def track(self, **objects: Any) -> None:
        """Name the players, the data, and anything else with a `state_dict` that checkpoints must hold.

        A player tracked as `G` logs `train/g_loss`. A run continues only on the data that it tracked.
        """
        for name, tracked in objects.items():
            if isinstance(tracked, ImageSet | Domains):
                self._facts[name] = tracked.describe()
                self._data_paths += tracked.paths
            elif hasattr(tracked, "state_dict") and hasattr(tracked, "load_state_dict"):
                self._stateful[name] = tracked
            else:
                raise UserError(f"Can't track {name}: give {type(tracked).__name__} a state_dict and load_state_dict.")
            if isinstance(tracked, Player):
                self._players[name] = tracked

    def steps(self, batch_sizes: Sequence[int] = ()) -> Iterator[Step]:
        """The steps that are still to do. After each, this logs, saves and stops as the settings and signals ask.

        `batch_sizes` are those of any streams that have their own, so that every group can hold a part of each.
        """
        settings, device = self._settings, self._accelerator.device
        layout = self._layout(batch_sizes)
        self._facts["networks"] = {"players": ", ".join(_outline(*each) for each in sorted(self._players.items()))}
        start = on_main(lambda: self._record.begin(self._facts, layout, self._data_paths))
        self._step = start.steps_done
        self._restore(start.state)
        if self._step >= settings.steps:
            return
        self._write_row(0)
        # A CUDA graph replays into the same memory, which DDP and earlier micro-batches may still need.
        cuda_graphs = settings.compile and device.type == "cuda" and layout.processes == 1 and not layout.accumulates
        for name, player in self._players.items() if settings.compile else ():
            player._compiled = Compiled(name, player.network, cuda_graphs)
        if settings.profile:
            self._profile = Profile(self._accelerator, settings.steps - self._step, self._record.path)
        progress = self._progress = Progress(self._step, settings.steps, settings.batch_size, device)
        watch = Watch(self._accelerator, self._players)
        with watch.catching_signals(), closing(progress), closing(self._profile):
            for number in range(start.steps_done + 1, settings.steps + 1):
                self._step = number
                step = Step(
                    number,
                    last=settings.steps,
                    horizon=start.horizon,
                    seed=settings.seed,
                    layout=layout,
                    device=device,
                    players=self._players,
                    timed=self._profile.timed,
                )
                if cuda_graphs:
                    torch.compiler.cudagraph_mark_step_begin()
                if number == max(start.steps_done, start.horizon) + 1:
                    self._warn_of_spent_schedules(step)
                yield step
                self._after(step, progress, watch)
                self._profile.count_step()

    def log(self, values: Mapping[str, float | str | torch.Tensor | Image.Image]) -> None:
        """Add to this step's row in metrics.jsonl and W&B. Pictures go to `samples/`. Only rank 0's values count."""
        self._row |= {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}

    def finish(self, network: nn.Module) -> None:
        """Export the trained network, say where everything is, and let go of the run folder."""
        if self._progress is not None:
            self._write_row(self._step)
            for name, player in self._players.items():
                if skipped := int(player._updater.skipped):
                    usual = " A few are usual in fp16." * player._updater.scaler.is_enabled()
                    warn(f"{name} skipped {skipped:,} update(s) whose gradient was not finite.{usual}")
        on_main(lambda: self._record.finish(network, self._step))

    @contextmanager
    def _aside(self, part: str = ASIDE) -> Iterator[None]:
        with self._progress.aside() if self._progress else nullcontext(), self._profile.timed(part):
            yield

    def _layout(self, batch_sizes: Sequence[int]) -> Layout:
        settings, accelerator = self._settings, self._accelerator
        group = group_size(player.network for player in self._players.values())
        if group == 1:
            shares = accelerator.num_processes * settings.accumulation_steps
            group = group_for_sources(settings.batch_size, batch_sizes, shares)
        layout = Layout(
            settings.batch_size,
            group,
            accelerator.num_processes,
            accelerator.process_index,
            settings.accumulation_steps,
        )
        for size in batch_sizes:
            layout.rows(size)  # refuses one that does not divide
        sizes = " + ".join(str(len(groups) * group) for groups in layout.micro_batches[:16])
        precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
        say(
            f"Batch of {layout.batch_size} on {layout.processes} {accelerator.device.type} process(es) in {precision}; "
            f"this one takes {sizes}{' + ...' * (len(layout.micro_batches) > 16)}."
        )
        if len(layout.micro_batches) < settings.accumulation_steps:
            say(
                f"That is fewer than --accumulation-steps {settings.accumulation_steps}, because a group of {group} "
                "can't be split. The run is the same."
            )
        return layout

    def _restore(self, state: dict[str, Any]) -> None:
        for name, tracked in self._stateful.items() if state else ():
            try:
                tracked.load_state_dict(state[name])
            except (KeyError, RuntimeError) as error:
                raise UserError(
                    f"The checkpoint does not fit {name}, so the script has changed since: {error!s:.300}\n"
                    "Undo the change, or choose a new --output-dir."
                ) from error

    def _warn_of_spent_schedules(self, step: Step) -> None:
        if spent := [name for name, player in self._players.items() if player._schedule(step) < _SPENT_SCHEDULE]:
            warn(
                f"The learning rate of {' and '.join(spent)} has decayed to almost 0, so further steps will change "
                "little. For a longer schedule, start a new run with the larger --steps."
            )

    def _after(self, step: Step, progress: Progress, watch: Watch) -> None:
        settings = self._settings
        progress.count_step(step._data_seconds)
        with self._profile.timed("logging"):
            if step.every(settings.log_every, and_last=True):
                for name, player in self._players.items():
                    self.log({f"train/{name.lower()}_{key}": value for key, value in player._report().items()})
                self.log(progress.report())
            progress.show(self._row)
            watch.require_healthy(step.number)
            signal = watch.agreed_signal(step.number) if step.number < settings.steps else 0
        if self._row:
            with self._aside("logging"):
                self._write_row(step.number)
        if step.every(settings.checkpoint_every, and_last=True) or (signal and settings.checkpoint_every):
            with self._aside():
                watch.require_fit_to_save(step.number)
                state = {name: tracked.state_dict() for name, tracked in self._stateful.items()}
                on_main(lambda: self._record.save_checkpoint(step.number, state))
        if signal:
            progress.close()
            on_main(lambda: self._record.stop(step.number))
            sys.exit(128 + signal)

    def _write_row(self, step: int) -> None:
        row, self._row = self._row, {}
        if row and self._accelerator.is_main_process:
            self._record.write(step, row)


def _outline(name: str, player: Player) -> str:
    return f"{name} ({type(player.network).__name__} of {sum(map(torch.numel, player.network.parameters()))} weights)"
