"""A network with its optimizer, and the turns in which it learns."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gan_common.messages import UserError, first_line, warn
from gan_common.training.batch import Batch, MicroBatch
from gan_common.training.compiling import Compiled, is_compilers
from gan_common.training.conversion import needs_converting
from gan_common.training.place import at, current_place
from gan_common.training.preparing import prepare
from gan_common.training.schedules import Schedule, lr_schedule
from gan_common.training.spectral import iterate_spectral_norms
from gan_common.training.updater import Updater


@dataclass
class _Turn:
    name: str
    length: int
    started: int = 0
    finished: int = 0
    weight: float = 0.0  # the current micro-batch's fraction of the global batch
    logged: dict[str, Tensor] = field(default_factory=dict)


class Player:
    """Call it as you would the network. It learns only in its own `turn`.

    `schedule` gives a factor on the optimizer's learning rates, and a `max_grad_norm` above 0 clips the gradient.
    A fused optimizer skips a non-finite update on the device; with any other, the host waits to find out.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        accelerator: Accelerator,
        *,
        schedule: Schedule | None = None,
        max_grad_norm: float = 0.0,
    ) -> None:
        own = set(network.parameters())
        if any(each not in own for group in optimizer.param_groups for each in group["params"]):
            raise UserError(
                f"The optimizer given with {type(network).__name__} holds parameters of another network. "
                "Build it from this network's parameters, and join modules that learn together in one nn.Module."
            )
        if needs_converting(network):
            warn(
                f"{type(network).__name__} has plain BatchNorm, dropout or spectral norm, so the run depends on the "
                "layout. Pass it through layout_safe() first."
            )
        self.network = network
        """The plain module."""
        self.model: nn.Module = prepare(network, accelerator)
        """The module as Accelerate prepared it, to give to `accelerator.accumulate`."""
        self._accelerator = accelerator
        self._updater = Updater(
            network, optimizer, accelerator.device, accelerator.mixed_precision == "fp16", max_grad_norm
        )
        self._schedule = schedule or lr_schedule()
        self._compiled: Compiled | None = None
        self._turn: _Turn | None = None
        self._held: list[nn.Parameter] = []  # frozen for another player's turn
        self._may_keep_graph = False
        self._kept: dict[tuple[int, ...], Any] = {}  # outputs of `shared`, by its inputs' positions in the batch
        self._kept_batch: tuple[int | str, ...] = ()
        self._logged: dict[str, Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._turn is None or not torch.is_grad_enabled():
            return self.network(*args, **kwargs)
        with self._compiled.while_learning((args, kwargs)) if self._compiled else nullcontext():
            return self.model(*args, **kwargs)

    def shared(self, *inputs: Tensor) -> Any:
        """A forward pass that another player's turn and then this player's own both need, on the same tensors.

        The other player gets the output detached. Without accumulation the pass runs once and its graph is kept
        for this player's turn. With accumulation it runs again, to the same result.
        """
        place = current_place()
        if place is None:
            raise UserError("shared() is for use inside a turn. Elsewhere, call the player itself.")
        positions = {id(tensor): position for position, tensor in enumerate(place.tensors)}
        if not all(id(each) in positions for each in inputs):
            raise UserError("shared() takes a micro-batch's own tensors, unchanged. Otherwise, call the player itself.")
        batch_key, call = place.key[:-1], tuple(positions[id(each)] for each in inputs)
        if batch_key != self._kept_batch:
            self._kept, self._kept_batch = {}, batch_key
        if call not in self._kept:
            with at(replace(place, key=(*batch_key, "shared", *call))):  # the same dropout masks in both turns
                if not self._may_keep_graph:
                    return self(*inputs)
                self._kept[call] = self._forward_with_graph(inputs)
        return self._kept[call] if self._turn else tree_map_only(Tensor, Tensor.detach, self._kept[call])

    @contextmanager
    def turn(self, batch: Batch) -> Iterator[Iterator[MicroBatch]]:
        """Freeze the other players, hand out the micro-batches, and step once when all have had a `backward`."""
        players = batch._step._players
        turn = self._turn = _Turn(self._name_if_ready(batch), len(batch._parts))
        self._accelerator.gradient_accumulation_steps = turn.length
        self._accelerator.step = 0
        try:
            with batch._step._timed(f"{turn.name}'s turn"):
                with ExitStack() as stack:
                    for other in players.values():
                        if other is not self:
                            stack.enter_context(other._frozen(may_keep_graph=not batch._layout.accumulates))
                    yield _hand_out(turn, stack.enter_context(closing(batch._visit(f"turn of {turn.name}"))))
                self._require_finished(turn)
                norm = self._updater.step(self._schedule(batch._step))
                iterate_spectral_norms(self.network)
                self._logged |= {**turn.logged, "grad_norm": norm / batch._layout.processes}
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise UserError(f"Out of memory in {turn.name}'s turn. {batch._layout.memory_advice()}") from error
            if self._compiled and is_compilers(error):
                raise UserError(
                    f"Compiling failed: {first_line(error)}\nThe run is the same without --compile."
                ) from error
            raise
        finally:
            self.network.zero_grad()
            self._turn, self._kept = None, {}

    def backward(self, loss: Tensor, **logged: Tensor) -> None:
        """Add a micro-batch's gradient. `loss` is a mean over its samples, penalties included.

        The global batch's mean of each keyword is logged as `train/<player>_<keyword>`.
        """
        turn, accelerator = self._turn, self._accelerator
        if turn is None:
            raise UserError("backward() was called outside that player's turn. Put it inside `with player.turn(...)`.")
        if turn.finished != turn.started - 1:
            raise UserError(
                f"Each micro-batch of {turn.name}'s turn needs exactly one backward(). Add penalties to the loss."
            )
        is_last = turn.started == turn.length
        if accelerator.step != turn.started or getattr(self.model, "require_backward_grad_sync", is_last) != is_last:
            raise UserError(
                f"Run each micro-batch of {turn.name}'s turn, forward and backward, inside one "
                f"`with accelerator.accumulate({turn.name}.model)`."
            )
        # Accelerate divides by the number of micro-batches and DDP by the number of processes, as if all were equal.
        weight = turn.weight * turn.length * accelerator.num_processes
        # 0 times a non-finite loss is NaN, which reaches every rank through the gradient and makes all of them skip.
        accelerator.backward(self._updater.scaler.scale(loss * (weight + 0 * loss.detach())))
        turn.finished += 1
        for key, values in {"loss": loss, **logged}.items():
            mean = values.detach().to(torch.get_default_dtype()).mean()
            turn.logged[key] = turn.logged.get(key, 0.0) + turn.weight * mean

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), **self._updater.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._updater.load_state_dict(state)

    def _report(self) -> dict[str, float]:
        """The latest of each value logged since the last report, for the global batch. Every process must call it."""
        logged, self._logged = self._logged, {}
        if not logged:
            return {}
        keys = sorted(logged)
        totals = self._accelerator.reduce(torch.stack([logged[key] for key in keys]), "sum").tolist()
        report = dict(zip(keys, totals, strict=True))
        report["lr"] = float(self._updater.optimizer.param_groups[0]["lr"])
        report["skipped"] = int(self._updater.skipped)
        if self._updater.scaler.is_enabled():
            report["loss_scale"] = self._updater.scaler.get_scale()
        return report

    @contextmanager
    def _frozen(self, may_keep_graph: bool) -> Iterator[None]:
        self._held = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self._may_keep_graph = may_keep_graph
        _require_grad(self._held, False)
        try:
            yield
        finally:
            _require_grad(self._held, True)
            self._held, self._may_keep_graph = [], False

    def _forward_with_graph(self, inputs: tuple[Tensor, ...]) -> Any:
        _require_grad(self._held, True)
        try:
            with torch.enable_grad():
                return self.model(*inputs)  # through DDP, or the ranks' gradients stay apart
        finally:
            _require_grad(self._held, False)

    def _name_if_ready(self, batch: Batch) -> str:
        players = batch._step._players
        for name, player in players.items():
            if player._turn is not None:
                raise UserError(f"A turn began inside {name}'s turn. Finish one `with ... turn` before the next.")
            if any(parameter.grad is not None for parameter in player.network.parameters()):
                raise UserError(f"{name} got a gradient outside its turn. Use {name}.backward() inside {name}.turn().")
        for name, player in players.items():
            if player is self:
                return name
        raise UserError(f"The player of {type(self.network).__name__} is not tracked. Pass it to run.track().")

    def _require_finished(self, turn: _Turn) -> None:
        if turn.finished != turn.length:
            raise UserError(
                f"{turn.name}'s turn ended after {turn.finished} of {turn.length} micro-batches, so it did not step. "
                f"Loop over all of them and call {turn.name}.backward() in each."
            )
        trainable = {name: each for name, each in self.network.named_parameters() if each.requires_grad}
        unused = [name for name, parameter in trainable.items() if parameter.grad is None]
        if len(unused) == len(trainable) or (unused and self._accelerator.num_processes > 1):
            raise UserError(
                f"{turn.name}'s loss does not depend on {', '.join(unused)}. DDP would wait for these gradients.\n"
                "Use the parameters in the loss, or call requires_grad_(False) on them before making the Player."
            )


def _hand_out(turn: _Turn, parts: Iterator[tuple[float, MicroBatch]]) -> Iterator[MicroBatch]:
    for turn.weight, micro in parts:
        turn.started += 1
        yield micro


def _require_grad(parameters: list[nn.Parameter], required: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(required)
