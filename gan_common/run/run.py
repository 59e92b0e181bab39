"""A run: the steps of a training script, and everything that is kept of them."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel, set_seed
from PIL import Image
from torch import Tensor, nn

from gan_common.messages import UserError, already_warned, say, score_text, warn
from gan_common.processes import on_main
from gan_common.run.dealing import choose_layout
from gan_common.run.launch import check_launch
from gan_common.run.observer import observers
from gan_common.run.profile import ASIDE, Profile
from gan_common.run.progress import Progress
from gan_common.run.recipe import Facts, require_same_facts
from gan_common.run.record import Record, Start
from gan_common.run.results import Better, Results, Score
from gan_common.run.tracked import Tracked
from gan_common.run.watch import Watch
from gan_common.settings.fields import RunSettings
from gan_common.storage.checkpoints import save_checkpoint
from gan_common.training import EMA, Player, Step, signature
from gan_common.training.layout import Layout

Exportable = nn.Module | Player | EMA


class Run:
    """The steps of a training script, with its folder, logs, checkpoints and exports. Every process calls every method.

    Make it before the networks, because it seeds their initial weights.

    Args:
        settings: The script's settings.
        accelerator: An `Accelerator(**accelerator_options(settings))`.
    """

    def __init__(self, settings: RunSettings, accelerator: Accelerator) -> None:
        for observer in observers:
            observer.on_settings(settings)
        already_warned.clear()
        check_launch(accelerator)
        set_seed(settings.seed % 2**32)
        self.settings = settings
        """The script's settings."""
        self.accelerator = accelerator
        """The script's `Accelerator`."""
        self.step_number = 0
        """The number of the step in progress: 0 before the loop, and the last step's after it."""
        self._record = Record(settings, accelerator)
        self._results = Results(self._record)
        self._earlier_facts = on_main(self._record.earlier_facts)
        self.has_trained: bool = on_main(self._record.has_trained)
        """Whether this launch continues an earlier one, so that the weights will come from the run folder."""
        self._tracked = Tracked(accelerator.process_index, accelerator.num_processes)
        self._facts: Facts = {}
        self._protocols: Facts = {}
        self._evaluators: set[str] = set()
        self._start: Start | None = None  # known once the loop has begun
        self._progress: Progress | None = None
        self._profile = Profile(accelerator, 0, Path())
        self._row: dict[str, Any] = {}
        self._scores: dict[str, Score] = {}  # those in the row
        self._finishes = 0

    def track(self, **objects: Any) -> None:
        """Name what the run must keep. Call it before the loop.

        Args:
            objects: Players, data from `load_images` or `load_domains`, and anything else with a `state_dict` and a
                `load_state_dict`, such as an `EMA` or a scheduler. A player tracked as `G` logs `train/g_loss`. A run
                continues only on the data that it tracked, wherever that data has moved to.
        """
        if self._start is not None:
            raise UserError(f"Track {', '.join(objects)} before the loop, or a resumed run can't restore it.")
        for name, tracked in objects.items():
            self._tracked.add(name, tracked)

    def pin(self, topic: str, facts: Mapping[str, Any], *, in_recipe: bool = True) -> None:
        """Record facts in config.json, and refuse to continue the run if any of them has changed.

        Args:
            topic: A name for this set of facts.
            facts: Values that JSON can hold, such as the length and version of your own dataset.
            in_recipe: Whether they decide the training, and so enter the recipe's hash. How a score is taken does not.
        """
        facts, before = json.loads(json.dumps(facts)), self.pinned(topic)
        require_same_facts(self._record.folder.path, {topic: before}, {topic: facts})
        (self._facts if in_recipe else self._protocols)[topic] = before | facts
        if self._is_recording and self.accelerator.is_main_process:
            self._record.update_config("facts", topic, before | facts)

    def pinned(self, topic: str) -> dict[str, Any]:
        """What this launch or an earlier one gave to `pin`, or an empty dict.

        Args:
            topic: The name of the facts.
        """
        return (self._earlier_facts | self._facts | self._protocols).get(topic, {})

    def steps(self, batch_sizes: Sequence[int] = ()) -> Iterator[Step]:
        """The steps that are still to do. After each, the run logs, saves and stops as its settings and signals ask.

        Tracked state is restored from the newest checkpoint when the loop begins.

        Args:
            batch_sizes: The sizes of any streams that have a batch size of their own, so that every group of the
                batch can hold an equal part of each.
        """
        settings, device, tracked = self.settings, self.accelerator.device, self._tracked
        layout = choose_layout(settings, self.accelerator, tracked.game.networks.values(), batch_sizes)
        start = self._begin(layout)
        if start.steps_done >= settings.steps:
            return
        # A CUDA graph replays into the same memory, which DDP and earlier micro-batches may still need.
        cuda_graphs = settings.compile and device.type == "cuda" and layout.processes == 1 and not layout.accumulates
        for player in tracked.players.values() if settings.compile else ():
            player.compile(cuda_graphs)
        if settings.profile:
            self._profile = Profile(self.accelerator, settings.steps - start.steps_done, self._record.folder.path)
        progress = self._progress = Progress(start.steps_done, settings.steps, settings.batch_size, device)
        watch = Watch(self.accelerator, tracked.players)
        with watch.catching_signals(), closing(progress), closing(self._profile):
            for number in range(start.steps_done + 1, settings.steps + 1):
                self.step_number = number
                step = tracked.game.step = Step(
                    number,
                    last=settings.steps,
                    horizon=start.horizon,
                    seed=settings.seed,
                    layout=layout,
                    device=device,
                    timed=self._timed,
                )
                if cuda_graphs:
                    torch.compiler.cudagraph_mark_step_begin()
                if number == max(start.steps_done, start.horizon) + 1:
                    watch.warn_of_spent_schedules(step)
                yield step
                self._after(step, progress, watch)
                self._profile.count_step()

    def log(self, values: Mapping[str, float | str | Tensor | Image.Image]) -> None:
        """Add to this step's row in metrics.jsonl and W&B. Only the main process's values count.

        Args:
            values: Numbers, text and Pillow pictures by key. Pictures are saved in `samples/`.
        """
        self._row |= {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}

    def report_score(
        self,
        name: str,
        value: float | Tensor,
        *,
        better: Better,
        keep_best: Exportable | None = None,
        about: str = "",
        protocol: Mapping[str, Any] | None = None,
    ) -> None:
        """Print a score, log it as `eval/<name>`, and include it in the summary and in `compare.py`.

        Only the main process's value counts. A score before the loop is logged once, as step 0, and keeps no model.

        Args:
            name: Such as "miou".
            value: The score.
            better: "lower" or "higher", or None for a figure that has no direction.
            keep_best: The network that was scored, to export whenever its score is the best so far. The first score to
                ask gets `export/best`, and any other gets `export/best-<name>`.
            about: A few words on how it was taken, for the summary and the model card.
            protocol: The same for programs, as values that JSON can hold. They are saved with the export's score.
        """
        if better not in ("lower", "higher", None) or (better is None and keep_best is not None):
            raise UserError(f'The score {name} needs better="lower" or "higher", not {better!r}.')
        score = Score(f"eval/{name.removeprefix('eval/')}", float(value), better, about, dict(protocol or {}))
        if score.key in self._scores:
            warn(f"{score.key} is reported twice in a step, and only the last is logged. Use two names.", once=True)
        self._scores[score.key], self._row[score.key] = score, score.value
        if self._is_recording and self.accelerator.is_main_process:
            with self.aside():
                self._results.add_score(self.step_number, score, None if keep_best is None else _network(keep_best))

    def evaluator_name(self, wanted: str = "") -> str:
        """A name that no other evaluator of this run has, to put into the keys of an evaluator's scores and pictures.

        Args:
            wanted: The name to take if it is free. Otherwise it gets a number, from 2.
        """
        name, number = wanted, 1
        while name in self._evaluators:
            number += 1
            name = f"{wanted}{number}"
        self._evaluators.add(name)
        return name

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A block of work that is not training, such as validation. Its time is left out of the logged speed."""
        with self._progress.aside() if self._progress else nullcontext(), self._profile.timed(ASIDE):
            yield

    def export(self, name: str, network: Exportable, *, example: Sequence[Any] | None = None) -> None:
        """Export one more network, to `export/<name>`. Call it before `finish`.

        Args:
            name: The folder's name: letters, digits, "-" and "_".
            network: As for `finish`.
            example: As for `finish`.
        """
        if not re.fullmatch(r"(?!best($|-))[\w-]+", name, re.IGNORECASE):
            raise UserError(f"An export can't be called {name!r}. Use letters, digits, - and _, and avoid `best`.")
        self._export(name, network, example)

    def finish(self, network: Exportable, *, example: Sequence[Any] | None = None) -> None:
        """Export the trained network to `export/`, print the summary, and let go of the run folder.

        Args:
            network: A module, a `Player` or an `EMA`.
            example: A batch of the network's arguments, of which only the shapes and types are kept. The export's check
                needs it if the network was never called as a player, as with a part of one.
        """
        self._finishes += 1
        if self._finishes > 1:
            warn(f"The run has finished already, so this goes to export/{self._finishes}. Name it with run.export().")
            self._export(str(self._finishes), network, example)
            return
        self._export(None, network, example)
        for name, player in self._tracked.players.items() if self._is_recording else ():
            if skipped := int(player.updater.skipped):
                usual = " A few are usual in fp16." * player.updater.scaler.is_enabled()
                warn(f"{name} skipped {skipped:,} update(s) whose gradient was not finite.{usual}")
        on_main(lambda: self._results.summarise(self.step_number))

    @property
    def _is_recording(self) -> bool:
        """Not before the loop, and not in a run that an earlier launch finished, which is left as it is."""
        return self._start is not None and not self._start.was_finished

    def _begin(self, layout: Layout) -> Start:
        if self._start is not None:
            raise UserError("A run has one loop over run.steps(). For phases of training, test step.number inside it.")
        tracked = self._tracked
        tracked.check()
        facts = self._facts | tracked.facts()
        start, state = on_main(lambda: self._record.begin(tracked, facts, self._protocols, layout))
        self._start = start
        if start.has_state:
            tracked.restore(state)
        if start.steps_done:  # what was logged before the loop is of untrained networks, and step 0 has it already
            self._row, self._scores = {}, {}
        for score in self._scores.values() if self.accelerator.is_main_process else ():
            self._results.add_score(0, score, None)
        self._write_row()
        self.step_number = start.steps_done
        for observer in observers:
            observer.on_start(tracked.game, layout)
        return start

    def _after(self, step: Step, progress: Progress, watch: Watch) -> None:
        settings = self.settings
        progress.count_step()
        with self._profile.timed("logging"):
            if step.every(settings.log_every, and_last=True):
                for name, player in self._tracked.players.items():
                    self.log({f"train/{name.lower()}_{key}": value for key, value in player.report().items()})
                self.log(progress.report())
            progress.show(self._row)
            watch.require_healthy(step.number)
            signal = watch.agreed_signal(step.number) if step.number < settings.steps else 0
        if self._row:
            with progress.aside(), self._profile.timed("logging"):
                self._write_row()
        if step.every(settings.checkpoint_every, and_last=True) or (signal and settings.checkpoint_every):
            with self.aside():
                watch.require_fit_to_save(step.number)
                self._save()
        if signal:
            progress.close()
            on_main(lambda: self._record.stop(step.number))
            sys.exit(128 + signal)

    def _save(self) -> None:
        state, folder = self._tracked.state(), self._record.folder
        on_main(lambda: save_checkpoint(folder.checkpoints, self.step_number, state))
        for observer in observers:
            observer.on_checkpoint(self.step_number, folder.path)

    def _write_row(self) -> None:
        row, scores, self._row, self._scores = self._row, self._scores, {}, {}
        if scores:
            say(f"step {self.step_number}: " + "  ".join(f"{key} {score_text(row[key])}" for key in scores))
        if row and self._is_recording and self.accelerator.is_main_process:
            self._record.write(self.step_number, row)

    def _export(self, name: str | None, exportable: Exportable, example: Sequence[Any] | None) -> None:
        if self._start is None:
            raise UserError("There is nothing to export before the loop over run.steps().")
        self._write_row()
        network = _network(exportable)
        if example is not None:
            signature.attach(network, signature.describe(example, {}))
        if self._is_recording or self._start.has_state:  # a finished run may still gain an export that it lacks
            on_main(lambda: self._results.export(self.step_number, network, name, replace=self._is_recording))

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        assert self._progress is not None
        with self._progress.waiting_for_data() if part == "data" else nullcontext(), self._profile.timed(part):
            yield


def _network(exportable: Exportable) -> nn.Module:
    if isinstance(exportable, EMA):
        return exportable.for_inference()
    return exportable.network if isinstance(exportable, Player) else extract_model_from_parallel(exportable)
