"""A run: the steps of a training script, and everything that is kept of them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel, set_seed
from torch import Tensor, nn

from gan_common._internal.machine import require_room_for_a_batch
from gan_common._internal.main_process import on_main
from gan_common._internal.messages import UserError, warn
from gan_common._internal.processes import require_agreement
from gan_common._internal.run_state import RunState, Words, make_current
from gan_common.data import ImageSet
from gan_common.models.backbones import ResNetStages
from gan_common.run.batch_layout import (
    choose_layout,
    inference_rows,
    require_possible_networks,
)
from gan_common.run.cuda_graphs import CudaGraph, Graphed
from gan_common.run.launch import set_up_process
from gan_common.run.loop import Loop, hooks
from gan_common.run.output import Output
from gan_common.run.recipe import Facts, Recipe, require_same_facts
from gan_common.run.resuming import Start, read_earlier
from gan_common.run.tracked import Tracked
from gan_common.settings.command_line import origins_of
from gan_common.settings.fields import RunSettings
from gan_common.storage.export import OWN_FACTS
from gan_common.storage.kept_models import Model
from gan_common.storage.migrations import DATA_RULES
from gan_common.training import EMA, Player, Step, signature
from gan_common.training.layout import Layout

Exportable = nn.Module | Player | EMA

_WORDS = Words(
    batch_size="--batch-size",
    group_size="--norm-group",
    accumulation_steps="--accumulation-steps",
    mixed_precision="--mixed-precision",
    accelerator="Accelerator(**accelerator_options(settings))",
    track="run.track()",
    start_anew="choose a new --output-dir",
    if_it_never_changes="If it never changes, as a Dataset does not, describe it to run.pin() instead.",
)


class Run:
    """The steps of a training script, with its folder, logs, checkpoints and exports. Every process calls every method.

    Make it before the networks, because it seeds their initial weights.

    Args:
        settings: The script's settings.
        accelerator: An `Accelerator(**accelerator_options(settings))`.
    """

    def __init__(self, settings: RunSettings, accelerator: Accelerator) -> None:
        for hook in hooks:
            hook.on_settings(settings, accelerator)
        self._state = RunState(origins_of(settings), _WORDS)
        make_current(self._state)
        launch = {"launch": {"mixed precision": accelerator.mixed_precision}}
        require_agreement(Recipe(settings).shared_by_all_processes(sources=None) | launch)
        set_up_process(accelerator, deterministic=settings.deterministic, exact=settings.exact)
        require_room_for_a_batch(settings.batch_size)
        set_seed(settings.seed % 2**32)
        self.settings = settings
        """The script's settings."""
        self.accelerator = accelerator
        """The script's `Accelerator`."""
        self._tracked = Tracked(accelerator, settings.seed)
        self._tracked.turns.rows_that_fit = inference_rows(settings, accelerator)
        self._output = Output(settings, accelerator, self._tracked, self._state)
        self._loop = Loop(settings, accelerator, self._tracked, self._output)
        self._earlier = on_main(lambda: read_earlier(self._output.folder, settings))
        self._state.holds_out_by_position = self._earlier.data_rules < DATA_RULES
        self.has_trained: bool = self._earlier.has_trained
        """Whether this launch continues an earlier one, so that the weights will come from the run folder."""
        self.horizon: int = self._earlier.horizon
        """`--steps` as it was when the run began. Give a torch scheduler this, so that more steps don't bend it."""
        self._facts: Facts = {}
        self._protocols: Facts = {}
        self._evaluators: set[str] = set()
        self._start: Start | None = None  # known once the loop has begun
        self._has_weights = True  # not in a finished run that has lost its last checkpoint
        self._finishes = 0

    @property
    def step_number(self) -> int:
        """The number of the step in progress: 0 before the loop, and the last step's after it."""
        return self._output.step

    def check_sizes(
        self, build_networks: Callable[[], Any], sample_shape: Sequence[int], batch_size: int | None = None
    ) -> None:
        """Refuse at once what can't fit in memory or can't be dealt to the processes. Call it before loading the data.

        Args:
            build_networks: A function that returns the networks, or one of them. It runs on the meta device.
            sample_shape: The shape of one sample of the data, or a lower bound on it.
            batch_size: That data's global batch, if it has one of its own.
        """
        require_room_for_a_batch(batch_size or self.settings.batch_size, sample_shape, self.accelerator.device)
        require_possible_networks(self.settings, self.accelerator, build_networks)

    def track(self, **objects: Any) -> None:
        """Name what the run must keep. Call it before the loop.

        Args:
            objects: Players, data from `load_images` or `load_domains`, and anything else with a `state_dict` and a
                `load_state_dict`, such as an `EMA` or a scheduler. A player tracked as `G` logs `train/g_loss`. A run
                continues only on the data that it tracked, wherever that data has moved to.
        """
        if self._start is not None:
            raise UserError(f"Track {', '.join(objects)} before the loop, or a resumed run can't restore it.")
        self._tracked.track(**objects)

    def pin(self, topic: str, facts: Mapping[str, Any], *, in_recipe: bool = True) -> None:
        """Record facts in config.json, and refuse to continue the run if any of them has changed.

        Args:
            topic: A name for this set of facts.
            facts: Values that JSON can hold, such as the length and version of your own dataset.
            in_recipe: Whether they decide the training, and so enter the recipe's hash. How a score is taken does not.
        """
        facts, before = json.loads(json.dumps(facts)), self.pinned(topic)
        require_same_facts(self._output.folder.path, {topic: before}, {topic: facts})
        (self._facts if in_recipe else self._protocols)[topic] = before | facts
        self._output.update_config("facts", topic, before | facts)

    def pin_backbone(self, network: nn.Module) -> None:
        """Note the frozen `ResNetStages` that the run trains against, if any. Call it before making an evaluator.

        No checkpoint holds its weights, so the run refuses to continue with others. And `--fid-features auto` does
        not judge the run by the same network.

        Args:
            network: One that may be, or hold, a `ResNetStages`.
        """
        for part in network.modules():
            if isinstance(part, ResNetStages):
                self.pin("backbone", {"weights": part.digest})

    def pinned(self, topic: str) -> dict[str, Any]:
        """What this launch or an earlier one gave to `pin`, or an empty dict.

        Args:
            topic: The name of the facts.
        """
        return (self._earlier.facts | self._facts | self._protocols).get(topic, {})

    def steps(self, batch_sizes: Sequence[int] = ()) -> Iterator[Step]:
        """The steps that are still to do. After each, the run logs, saves and stops as its settings and signals ask.

        Tracked state is restored from the newest checkpoint when the loop begins. To stop early, `break` on every
        process, and `finish` saves a checkpoint too.

        Args:
            batch_sizes: The sizes of any streams that have a batch size of their own, so that every group of the
                batch can hold an equal part of each.
        """
        turns, earlier_group = self._tracked.turns, self._earlier.group_size
        layout = choose_layout(self.settings, self.accelerator, turns, batch_sizes, earlier_group)
        start = self._begin(layout)
        if not start.was_finished:
            yield from self._loop.steps(start, layout)

    def graphed(self, function: Callable[[Step], None]) -> Callable[[Step], None]:
        """Wrap the function that takes a step's turns, so that one GPU can replay its kernels as a CUDA graph.

        The run is the same. The function is called as it is wherever a replay might differ, and the run says why: if it
        reads `step.number`, waits for the GPU, or changes a Python value. Elsewhere its Python runs only now and then,
        so leave `print`, the clock and files out of it. Averages, logs and scores belong after it.

        Args:
            function: It takes the step, and draws its own batches.
        """
        settings, accelerator = self.settings, self.accelerator
        is_wanted = settings.cuda_graphs and not (settings.compile or settings.exact or settings.profile)
        is_possible = accelerator.num_processes == 1 and torch.get_default_dtype() == torch.float32
        if not (is_wanted and is_possible and CudaGraph.can_serve(accelerator.device)):
            return function
        return Graphed(function, self._tracked, self)

    def log(self, values: Mapping[str, Any], *, shows_data: bool = True) -> None:
        """Add to this step's row in metrics.jsonl and W&B. Only the main process's values count.

        Args:
            values: By key: numbers, text, Pillow pictures, which are saved in `samples/`, and W&B's media types, such
                as `wandb.Audio`, which go to W&B alone. Anything else is refused.
            shows_data: Whether the Pillow pictures may show your images, or something made from one of them. W&B then
                gets them only with `--wandb-pictures all`.
        """
        for key, value in values.items():
            self._output.add_to_row(key, value, shows_data=shows_data)

    def report_score(
        self,
        name: str,
        value: float | Tensor,
        *,
        better: Literal["lower", "higher"] | None,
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
                ask gets `export/best`, and any other gets `export/best-<name>`. One that is taken only because
                `--max-minutes` ends the launch keeps no model.
            about: A few words on how it was taken, for the summary and the model card.
            protocol: The same for programs, as values that JSON can hold. They are saved with the export's score.
        """
        if better not in ("lower", "higher", None) or (better is None and keep_best is not None):
            raise UserError(f'The score {name} needs better="lower" or "higher", not {better!r}.')
        key = f"eval/{name.removeprefix('eval/')}"
        score = {**(protocol or {}), "key": key, "value": float(value), "better": better, "about": about}
        with self.aside():
            network = _network(keep_best) if keep_best is not None and self._output.writes else None
            self._output.add_score(score, network, competes=not self._loop.evaluations.is_extra)

    def evaluation(self, function: Callable[[], object]) -> Callable[[], None]:
        """Wrap a function that scores or pictures the networks, so that trouble in it never costs any training.

        Called in a step, the wrapped function runs when the step has ended, after any checkpoint that is due. If it
        runs out of memory or disk space, the run warns and goes on. If a signal or an error ends it, the run saves
        first, and the next launch runs it again. Wrap it before the loop, for example as a decorator.

        Args:
            function: It takes no arguments, reads the tracked networks, and changes no tracked state.
        """
        return self._loop.evaluations.add(function)

    def keep_model(self, model: Model, *, name: str = "", statistics_inputs: Iterable[Sequence[Tensor]] = ()) -> None:
        """Say which network `sample.py` and the others take from a checkpoint, before the run has exported one.

        Evaluators call it. Without a call it is the first player that has an `EMA`, or else the first player.

        Args:
            model: A `Player`, an `EMA`, or a quick function that gives the network as it is now, in eval mode.
            name: The run folder stands for the first model, and `RUN/export/<name>` for any other.
            statistics_inputs: For a `Player` or an `EMA`: batches of its arguments, to measure BatchNorm's statistics.
        """
        self._tracked.models.add(name, model, statistics_inputs)

    def note_inputs(self, network: nn.Module, data: ImageSet) -> None:
        """Say which images a network takes, so that its exports read new ones in their range of values.

        Without it, they are the first that the run tracks.

        Args:
            network: A player's network, or a part of one.
            data: The images.
        """
        vars(network)[OWN_FACTS] = {"value_range": data.value_range}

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
        with self._loop.aside():
            yield

    def export(self, name: str, network: Exportable, *, example: Sequence[Any] | Tensor | None = None) -> None:
        """Export one more network, to `export/<name>`. Call it before `finish`.

        Args:
            name: The folder's name: letters, digits, "-" and "_".
            network: As for `finish`.
            example: As for `finish`.
        """
        if not re.fullmatch(r"(?!best($|-))[\w-]+", name, re.IGNORECASE):
            raise UserError(f"An export can't be called {name!r}. Use letters, digits, - and _, and avoid `best`.")
        self._export(name, network, example)

    def finish(self, network: Exportable, *, example: Sequence[Any] | Tensor | None = None, score: str = "") -> None:
        """Export the trained network to `export/`, print the summary, and let go of the run folder.

        Args:
            network: A module, a `Player` or an `EMA`.
            example: A list of arguments for one call of the network, of which only the shapes and types are kept. The
                export's check needs it if the network is neither a player's nor a direct part of one.
            score: The name of a score that was reported of this network in the last step, for the export and its model
                card. One that was reported with `keep_best` needs no naming.
        """
        self._finishes += 1
        if self._finishes > 1:
            warn(f"The run has finished already, so this goes to export/{self._finishes}. Name it with run.export().")
            self._export(str(self._finishes), network, example)
            return
        self._export("", network, example, score)
        for name, player in self._tracked.by_name.items():
            if self._output.is_open and (skipped := int(player.updater.skipped)):
                usual = " A few are usual in fp16." if player.updater.scaler.is_enabled() else ""
                warn(f"{name} skipped {skipped:,} update(s) whose gradient was not finite.{usual}")
        on_main(lambda: self._output.finish(ran_out_of_time=self._loop.ran_out_of_time))
        self._state.holds_out_by_position = False

    @property
    def inference_rows(self) -> int:
        """Internal: the most samples to evaluate at once."""
        return self._tracked.turns.inference_rows

    def stop_if_asked(self) -> None:
        """Internal: a moment in an evaluation at which a signal may end it."""
        self._loop.stop_requests.stop_if_asked()

    def _begin(self, layout: Layout) -> Start:
        if self._start is not None:
            raise UserError("A run has one loop over run.steps(). For phases of training, test step.number inside it.")
        tracked = self._tracked
        tracked.check()
        facts = self._facts | tracked.facts()
        require_agreement(facts | self._protocols | Recipe(self.settings).shared_by_all_processes(tracked.sources))
        start = on_main(lambda: self._output.begin(self._earlier, facts, self._protocols, layout))
        if start.state:
            tracked.restore(start.state)
        if self.accelerator.is_main_process and self.settings.checkpoint_every:
            tracked.note_first_tensors()
        self._has_weights = bool(start.state) or not start.was_finished
        start = self._start = replace(start, state={})  # which frees the checkpoint's memory
        is_extended = start.horizon != self.settings.steps and not start.was_finished
        if is_extended and any(player.updater.has_scheduler for player in tracked.by_name.values()):
            warn(
                f"A torch scheduler follows its own formula past step {start.horizon}: a cosine rises again, and one "
                "that is built from --steps jumps. Build it from run.horizon, and stop stepping it there."
            )
        self._output.open(start)
        for hook in hooks:
            hook.on_start(tracked.turns)
        return start

    def _export(
        self, name: str, exportable: Exportable, example: Sequence[Any] | Tensor | None, score: str = ""
    ) -> None:
        if self._start is None:
            raise UserError("There is nothing to export before the loop over run.steps().")
        if not name or not self._loop.evaluations.are_deferred:  # a step may export, and go on
            self._loop.catch_up()
        network = _network(exportable)
        if example is not None:
            signature.attach(network, signature.describe([example] if isinstance(example, Tensor) else example, {}))
        if self._has_weights:
            on_main(lambda: self._output.export(network, name, f"eval/{score}"))


def _network(exportable: Exportable) -> nn.Module:
    if isinstance(exportable, EMA):
        return exportable.for_inference()
    return exportable.network if isinstance(exportable, Player) else extract_model_from_parallel(exportable)
