"""Replaying a step's kernels as one CUDA graph, since launching them one by one takes longer than running them.

A replay runs none of the step's Python. So a step is replayed only while that Python would do the same again: nothing
that it can reach has changed since it was recorded, and `step.every` gives the same answers.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from gan_common._internal.messages import first_line, say
from gan_common._internal.private_names import can_skip_on_device, foreach_copy_, foreach_mul, tree_leaves, tree_map
from gan_common._internal.reachable import Reachable
from gan_common.run.tracked import Tracked
from gan_common.training import EMA, Batch, Player, Step
from gan_common.training.randomness import Generators
from gan_common.training.recording import NotRecordable, recorders
from gan_common.training.step import DrawnBatch
from gan_common.training.updater import Updater

_TRIES = 8  # between one power of two and the next, since each costs several steps' time


class CudaGraph:
    """torch's side of it."""

    @staticmethod
    def can_serve(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, stream: torch.cuda.Stream, earlier: "CudaGraph | None") -> None:
        self._graph, self._stream, self._usual_stream = torch.cuda.CUDAGraph(), stream, torch.cuda.current_stream()
        self.pool: Any = earlier.pool if earlier else torch.cuda.graph_pool_handle()  # no two run at once

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Nothing in the block is computed."""
        with warnings.catch_warnings(), torch.cuda.graph(self._graph, self.pool, self._stream, "relaxed"):
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            usual = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")  # torch's error leaves the device usable, and CUDA's may not
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(usual)
        if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():  # checks and scores need as much again
            raise NotRecordable("needs over half of the GPU's memory")

    @contextmanager
    def paused(self) -> Iterator[None]:
        with torch.cuda.stream(self._usual_stream):
            yield

    def replay(self) -> None:
        self._graph.replay()


class Graphed:
    """A function of the step. Each of its branches runs once as it is, and is then recorded and replayed."""

    def __init__(self, function: Callable[[Step], None], tracked: Tracked, run: object) -> None:
        self._unwatchable = type(run), EMA, np.ndarray, Iterator  # they count steps, or change out of Python's sight
        self._function, self._tracked, self._device = function, tracked, tracked.accelerator.device
        # Its own, because graphs of one CUDA stream share cuBLAS's workspace, which is freed with the first of them.
        self._cuda_stream = torch.get_device_module(self._device).Stream()
        self._branches: list[_Branch] = []
        self._streams: list[Any] = []  # they are called in every step, so their state may change
        self._doublings = self._tries = 0
        self._said: set[str] = set()

    def __call__(self, step: Step) -> None:
        if step.number.bit_length() != self._doublings:  # the groups are checked again at each power of two
            self._doublings, self._tries, self._branches = step.number.bit_length(), _TRIES, []
        if self._branches and self._reachable.has_changed():
            self._branches = []
        branch = next((branch for branch in self._branches if branch.fits(step)), None)
        if branch is None:
            self._rehearse(step)
        elif not self._replay(branch, step):
            self._function(step)

    def _rehearse(self, step: Step) -> None:
        """Run the function, and remember its branch if it has left Python as it found it."""
        branch = _Branch(step)
        if self._streams and not self._branches:
            if not self._tries:
                return self._function(step)
            self._tries -= 1
            self._reachable = Reachable(self._function, self._instead_of)
        is_first, generators = not self._streams, Generators(self._device)
        self._function(cast(Step, _StandIn(step, branch, self._streams)))
        if is_first or generators.have_drawn() or self._reachable.has_changed():
            self._branches = []
            if not self._tries:
                self._give_up("changes a Python value, or draws from a global generator")
        else:
            self._branches.append(branch)

    def _replay(self, branch: "_Branch", step: Step) -> bool:
        """Returns whether it could. If not, nothing has changed."""
        draws = step.draws.copy()
        try:
            if branch.graph is None:
                self._require_watchable()
                earlier = next((other.graph for other in self._branches if other.graph), None)
                branch.record(self._function, step, self._tracked, CudaGraph(self._cuda_stream, earlier))
                step.draws = draws.copy()
            branch.fill_inputs(step)
        except Exception as error:  # the function's own errors come again when it is called
            is_waiting = "synchronizing" in str(error)
            reason = "waits for the GPU, as .item() does" if is_waiting else f"fails with: {first_line(error)}"
            self._give_up(str(error) if isinstance(error, NotRecordable) else reason)
            step.draws, self._tracked.turns.unfinished = draws, None
            return False
        branch.replay(step)
        self._say_once("Steps are replayed as CUDA graphs.")
        return True

    def _require_watchable(self) -> None:
        for found in self._reachable.objects.values():
            is_on_the_host = isinstance(found, Tensor) and found.device.type != self._device.type
            if is_on_the_host or isinstance(found, self._unwatchable):
                raise NotRecordable(f"refers to a value on the host that may change unseen ({type(found).__name__})")
            if isinstance(found, torch.optim.Optimizer) and not can_skip_on_device(found):
                raise NotRecordable("has an optimizer without fused=True")

    def _instead_of(self, found: Any) -> list[Any] | None:
        if isinstance(found, Player):
            return [found.network, found.optimizer]
        is_stream = callable(found) and any(found is stream for stream in self._streams)
        return [] if is_stream or isinstance(found, (Accelerator, Updater, *self._unwatchable)) else None

    def _give_up(self, reason: str) -> None:
        self._branches, self._tries = [], 0
        self._say_once(f"The step runs without a CUDA graph, which is slower, because it {reason}.")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)


class _Branch:
    """One way through the function, such as the one with a lazy penalty."""

    def __init__(self, step: Step) -> None:
        self.graph: CudaGraph | None = None
        self.answers: dict[tuple[int, bool], bool] = {}  # of `step.every`
        self._draws_before = step.draws.copy()
        self._inputs: list[tuple[Callable[[Step], Any], list[Tensor]]] = []  # how each is made, and where it goes
        self._logged: dict[Player, dict[str, Tensor]] = {}

    def fits(self, step: Step) -> bool:
        answers = {(interval, last): step.every(interval, and_last=last) for interval, last in self.answers}
        return answers == self.answers and step.draws == self._draws_before

    def record(self, function: Callable[[Step], None], step: Step, tracked: Tracked, graph: CudaGraph) -> None:
        def add_input(make: Callable[[Step], Any]) -> Any:
            with graph.paused():
                self._inputs.append((make, tree_leaves(value := make(step))))
            return value

        def draw_batch(**streams: Any) -> Batch:
            with graph.paused():
                batch = cast(DrawnBatch, step.batch(**streams))
                for micro in batch.micro_batches:
                    vars(micro).update(_copies(vars(micro), tracked.accelerator.device))
            self._inputs.append((lambda step: _values_of(step.batch(**streams)), _values_of(batch)))
            return batch

        with ExitStack() as undo:
            before = {player: _give_inputs(player, add_input, undo) for player in tracked.by_name.values()}
            recorders.append(lambda make: add_input(lambda step: make(step.number)))
            undo.callback(recorders.pop)
            with graph.recording():
                function(cast(Step, _StandIn(step, self, [], draw_batch)))
            for player, earlier in before.items():
                if new := {key: value for key, value in player.latest.items() if value is not earlier.get(key)}:
                    self._logged[player] = new
        self.graph = graph

    def fill_inputs(self, step: Step) -> None:
        places = [place for _, places in self._inputs for place in places]
        values = tree_leaves([make(step) for make, _ in self._inputs])
        if [(value.shape, value.dtype) for value in values] != [(place.shape, place.dtype) for place in places]:
            raise NotRecordable("gets batches of several shapes")
        foreach_copy_(places, values)

    def replay(self, step: Step) -> None:
        """With what the players' turns would have noted on the host."""
        assert self.graph is not None
        self.graph.replay()
        for player, logged in self._logged.items():
            player.latest |= zip(logged, foreach_mul(list(logged.values()), 1), strict=True)  # copies
            player.unreported |= logged.keys()
            player.updater.latest_rate = player.optimizer.param_groups[0]["lr"] * player.schedule(step)
            player.turns.last_step_played = step.number


class _StandIn:
    """The step as the function sees it. It notes what is asked, and gives a recording nothing that would go stale."""

    def __init__(self, step: Step, branch: _Branch, streams: list[Any], draw: Callable[..., Batch] | None = None):
        self._step, self._branch, self._streams, self._draw = step, branch, streams, draw or step.batch

    def every(self, interval: int, *, and_last: bool = False) -> bool:
        return self._branch.answers.setdefault((interval, and_last), self._step.every(interval, and_last=and_last))

    def batch(self, **streams: Any) -> Batch:
        self._streams += tree_leaves(streams)
        return self._draw(**streams)

    def __getattr__(self, name: str) -> Any:
        if recorders:
            raise NotRecordable(f"reads step.{name}")
        return getattr(self._step, name)


def _give_inputs(player: Player, add_input: Callable[..., Any], undo: ExitStack) -> dict[str, Tensor]:
    """For a recording, a player's rates and logged values are inputs of the graph. Returns the latter."""
    schedule, latest, device = player.schedule, player.latest, player.updater.skipped.device

    def scheduled(rate: float, step: Step) -> Tensor:
        return torch.full((), float(rate * schedule(step)), device=device)

    for group in player.optimizer.param_groups:
        undo.callback(group.update, dict(group))
        group["lr"] = add_input(partial(scheduled, group["lr"]))
        if "capturable" in group:
            group["capturable"] = True
    undo.callback(vars(player).update, schedule=schedule, latest=latest)
    keys, player.schedule, player.latest = list(latest), lambda step: 1.0, _copies(latest, device)
    player.latest = add_input(lambda step: {key: player.latest[key] for key in keys})
    return dict(player.latest)


def _values_of(batch: Batch) -> list[Tensor]:
    return tree_leaves([vars(micro) for micro in cast(DrawnBatch, batch).micro_batches])


def _copies(values: Any, device: torch.device) -> Any:
    """Each replay overwrites its inputs, and a stream may have given a view of its data."""
    if not all(isinstance(leaf, Tensor) and leaf.device.type == device.type for leaf in tree_leaves(values)):
        raise NotRecordable("gets a batch with values that are not on the GPU")
    return tree_map(Tensor.clone, values)
