"""A network with its optimizer, and the turns in which it learns."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common._internal.logits import require_logits_within
from gan_common._internal.messages import UserError, warn, words
from gan_common._internal.private_names import foreach_mul, is_in_backward, tree_map_only
from gan_common.training import attributes
from gan_common.training.batch import Batch
from gan_common.training.batch_norm import Measured, RunningStatistics
from gan_common.training.context import PassContext, current_context
from gan_common.training.layer_state import keep_unchanged
from gan_common.training.networks import AFTER_AN_UPDATE, check_parts, choose_memory_format, plain_copy, prepare
from gan_common.training.passes import Pass, Totals, seeded_at
from gan_common.training.turns import (
    MicroBatches,
    Turn,
    Turns,
    check_backward,
    check_finished,
    check_gradients,
    check_one_backward,
    check_untouched,
    explained,
    gradient_versions,
)
from gan_common.training.updater import Updater

if TYPE_CHECKING:
    from gan_common.training.compiling import Compiled
    from gan_common.training.schedules import Schedule

Then = Callable[[Any, Any], Any]  # of an output and its micro-batch


class _SharedCall(NamedTuple):
    positions: tuple[int, ...]  # of the inputs, among the micro-batch's tensors
    then: Then | None = None


class Player:
    """A network with its optimizer. Call it as you would the network. It learns only in its own `turn`.

    Args:
        network: Any module. It is moved to the accelerator's device.
        optimizer: Any torch optimizer over the network's parameters. A fused one skips a non-finite update on the
            device; with any other, the host waits to find out. A torch scheduler may change its learning rates.
        accelerator: The script's `Accelerator`.
        schedule: In a `Run`, a function from the step to a factor on the learning rates, as `lr_schedule` gives.
        max_grad_norm: Above 0, the gradient is clipped to this norm.
        channels_last: Whether to store convolutions channels-last, which is faster but breaks `.view`. By default, only
            for gan_common's own networks, and not if one has been given a layer that is neither torch's nor ours.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        accelerator: Accelerator,
        *,
        schedule: "Schedule | None" = None,
        max_grad_norm: float = 0.0,
        channels_last: bool | None = None,
    ) -> None:
        check_parts(network, optimizer)
        self.network = choose_memory_format(network.to(accelerator.device), channels_last)
        """The plain module."""
        self.model: nn.Module = prepare(network, accelerator)
        """The module as Accelerate prepared it, to give to `accelerator.accumulate`."""
        self.optimizer = optimizer
        """The optimizer, as it was given."""
        self.schedule = schedule or (lambda step: 1.0)
        self.updater = Updater(
            network, optimizer, accelerator.device, accelerator.mixed_precision == "fp16", max_grad_norm
        )
        self.averages: list[Any] = []  # its EMAs, which checkpoints hold even if the script does not track them
        self._accelerator = accelerator
        self._began_in_train_mode = network.training
        tables = [layer for layer in network.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {table.weight for table in tables if table.sparse}  # their gradients are added up as dense ones
        self._name, self.turns = "", Turns(accelerator)  # until it is tracked
        self.compiled: Compiled | None = None  # with --compile
        self._statistics = RunningStatistics(network)
        self._kept: dict[_SharedCall, tuple[Any, Measured]] = {}
        self._kept_batch: tuple[int | str, ...] = ()
        self.latest: dict[str, Tensor] = {}  # of each value that is logged
        self.unreported: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the network.

        Args:
            args: The network's arguments.
            kwargs: The network's keyword arguments.
        """
        turn, context = self.turns.current, current_context()
        if turn is not None:
            self.turns.on_call(self.network, args, kwargs, turn.batch)
        learns = torch.is_grad_enabled() and not is_in_backward() and (context is None or context.learns)
        if turn is None or turn.name != self._name or not learns:
            return self._forward(*args, **kwargs)
        with self.compiled.while_learning((args, kwargs)) if self.compiled else nullcontext():
            output = self._forward(*args, **kwargs)
        self._statistics.collect()
        return output

    def turn(self, batch: Batch, name: str = "") -> MicroBatches:
        """Freeze the other players, hand out the micro-batches, and step once when each has had a `backward`.

        Write `for micro in player.turn(batch):`. Or open it as `with player.turn(batch) as micro_batches:` and loop
        over those, which also explains errors such as running out of memory.

        Parameters that this network shares with another player's learn in both turns. One that no micro-batch uses is
        left as it is. Now and then the loop hands the samples out again, to check that groups may be joined.

        Args:
            batch: What `Players.batches` or `Step.batch` gave. One batch may serve several turns.
            name: For a further turn, such as a lazy penalty's. With "r1", it logs `r1_loss` and `r1_grad_norm`, and
                leaves the usual turn's values alone.
        """
        player = self._name
        if not player:
            raise UserError(f"The player of {type(self.network).__name__} is not tracked. Pass it to {words().track}.")
        if not isinstance(batch, Batch):
            raise UserError(f"A turn can't take a {type(batch).__name__}. Loop over players.batches(loader) for it.")
        if self.optimizer is not self.updater.optimizer:
            raise UserError(f"{player} keeps the optimizer that it was made with. Change that one's param_groups.")
        if self._began_in_train_mode and not self.network.training:
            warn(
                f"{player} takes its turn in eval mode. If that is left over from validation, call .train().", once=True
            )
        return MicroBatches(self.turns, self._turn(batch, name))

    def backward(self, loss: Tensor, **logged: Tensor) -> None:
        """Add one micro-batch's gradient. Call it once for each.

        Args:
            loss: The mean over the micro-batch's samples, with any penalties added.
            logged: Values to log, each per sample or as a mean over samples. The method `logged` gives the global
                batch's mean of each, and a `Run` logs that as `train/<player>_<keyword>`.
        """
        turn, accelerator = self.turns.current, self._accelerator
        if turn is None or turn.name != self._name:
            raise UserError("backward() was called outside that player's turn. Put it in the loop over player.turn().")
        check_backward(turn, loss, self.model)
        if turn.name not in self.turns.has_played:
            require_logits_within(loss)
        # Accelerate divides by the number of micro-batches, as if all were equal.
        weight = turn.fraction * accelerator.gradient_accumulation_steps
        # 0 times a non-finite loss is NaN, which reaches every rank through the gradient and makes all of them skip.
        weight_or_nan = torch.rsub(loss.detach(), weight, alpha=0)  # weight - 0 * loss, in one operation
        if loss.requires_grad:  # a group may take a branch in which nothing learns
            accelerator.backward(loss, gradient=self.updater.scaler.scale(weight_or_nan))
        turn.finished += 1
        if (context := current_context()) and context.is_trial:
            turn.gradient_versions = gradient_versions(self.network)
        values = {key: value.detach().to(torch.get_default_dtype()) for key, value in {"loss": loss, **logged}.items()}
        means = foreach_mul([value.mean() if value.ndim else value for value in values.values()], turn.fraction)
        turn.logged = dict(zip(values, means, strict=True))

    def logged(self, key: str) -> Tensor:
        """The global batch's mean of a value in the latest finished turn that logged it, as a tensor on the device.

        It is the same on every process and survives resuming, so it may steer the training.

        Args:
            key: "loss", "grad_norm", or a keyword of `backward`.
        """
        if key not in self.latest:
            known = ", ".join(self.latest) or "nothing, because it has not finished a turn"
            raise UserError(f"{self._name} has not logged {key!r}. It has logged {known}.")
        return self.latest[key]

    def shared(self, *inputs: Tensor, then: Then | None = None) -> Any:
        """A forward pass that another player's turn and then this player's own both need.

        The other player gets the output detached. Without accumulation the pass runs once, and its graph is kept
        for this player's turn. With accumulation, or one group at a time, it runs again with the same random numbers.

        Args:
            inputs: The network's arguments. They must be the micro-batch's own tensors, unchanged.
            then: A function of the output and the micro-batch, such as augmentation or a frozen network. Its result is
                returned, and shared in the same way. It must not depend on anything that changes between the turns.
        """
        turns, turn, context = self.turns, self.turns.current, current_context()
        if context is None or context.is_inference:
            raise UserError("shared() is for use inside a turn. Elsewhere, call the player itself.")
        call = _SharedCall(context.positions_of(inputs), then)
        is_own_turn = turn is not None and turn.name == self._name
        if context.key[:-1] != self._kept_batch:
            self._kept, self._kept_batch = {}, context.key[:-1]
        # A kept pass would go stale if layers change their state, or if the other player shares a parameter.
        stays_valid = not turns.grouping.changing and self._name not in turns.share_parameters
        is_one_pass = turns.grouping.parts == [context.groups] and not turns.grouping.layout.is_exact
        if stays_valid and is_one_pass and not context.is_trial and (call in self._kept or (turn and not is_own_turn)):
            if turn:
                turns.on_call(self.network, inputs, {}, turn.batch)
            output, measured = self._pass_with_graph(context, call)
            if turn and is_own_turn and context.learns:
                self._statistics.collect(measured)
        else:
            with self._same_in_both_turns(context, *call.positions):
                output = self(*inputs)
            output = self._followed(output, context, call)
        return output if is_own_turn else tree_map_only(Tensor, Tensor.detach, output)

    def for_inference(self, inputs: Iterable[Sequence[Tensor]] = ()) -> nn.Module:
        """A copy of the network as it is now, in eval mode. The player itself stays as it is.

        Args:
            inputs: Batches of the network's arguments, on which BatchNorm's statistics are measured afresh. They must
                be the same on every process. With none, the copy has the running statistics.
        """
        return self.copy_for_inference(inputs, {})

    def state_dict(self) -> dict[str, Any]:
        """The state of the network and its optimizer, with what is frozen or in eval mode. Checkpoints hold it."""
        return {
            "network": self.network.state_dict(),
            **self.updater.state_dict(),
            "logged": {key: value.item() for key, value in self.latest.items()},
            "frozen": self.frozen_names(),
            "in_eval_mode": [name for name, layer in self.network.named_modules() if not layer.training],
            "changed_in_forward": self._changing(),
            "attributes": attributes.changed(self.network),
            "one_group_at_a_time": self.turns.grouping.reason,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved state.

        Args:
            state: What `state_dict` returned.
        """
        device, grouping = self._accelerator.device, self.turns.grouping
        # First, since a buffer may have grown.
        grouping.note_changes(attributes.restore(self.network, state.get("changed_in_forward", {}), device))
        attributes.restore(self.network, state.get("attributes", {}), device)
        left_out = set(state.get("frozen", ())) - state["network"].keys()
        self.network.load_state_dict({name: self.network.get_parameter(name) for name in left_out} | state["network"])
        self.updater.load_state_dict(state)
        if state.get("one_group_at_a_time") and self._name:
            grouping.switch(state["one_group_at_a_time"])
        self.latest = {key: torch.tensor(value, device=device) for key, value in state.get("logged", {}).items()}
        if "frozen" in state:  # format 1 has none of these
            frozen, in_eval_mode = set(state["frozen"]), set(state["in_eval_mode"])
            for name, parameter in self.network.named_parameters():
                parameter.requires_grad_(name not in frozen)
            for name, layer in self.network.named_modules():
                layer.training = name not in in_eval_mode

    def copy_for_inference(self, inputs: Iterable[Sequence[Tensor]], weights: Mapping[str, Tensor]) -> nn.Module:
        """Internal: `for_inference`, with other weights in place of those that are not a layer's running state."""
        from gan_common.training.inference import settle_for_inference

        network, changing = plain_copy(self.network), self._changing()
        for name, weight in weights.items():
            if name not in changing or self.network.get_parameter(name).requires_grad:
                network.get_parameter(name).copy_(weight)
        settle_for_inference(network, inputs, self.turns.inference_rows)
        if changing:
            keep_unchanged(network)
        return network

    def join(self, turns: Turns, name: str) -> None:
        """Internal: tracking calls it."""
        self.turns, self._name = turns, name
        turns.add(name, self.network)
        turns.grouping.on_switch.append(self._stop_joining)
        attributes.watch(self.network)

    def without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        """Internal: of what `state_dict` gave."""
        frozen = set(self.frozen_names())
        return state | {"network": {name: value for name, value in state["network"].items() if name not in frozen}}

    def frozen_names(self) -> list[str]:
        """Internal."""
        return [
            name for name, weight in self.network.named_parameters(remove_duplicate=False) if not weight.requires_grad
        ]

    def report(self) -> dict[str, float]:
        """Internal: the latest of each value that was logged since the last report."""
        keys, self.unreported = sorted(self.unreported), set()
        if not keys:
            return {}
        values = torch.stack([self.latest[key] for key in keys]).tolist()
        return dict(zip(keys, values, strict=True)) | self.updater.report()

    @contextmanager
    def _turn(self, batch: Batch, name: str) -> Iterator[Iterator[Any]]:
        turns, player = self.turns, self._name
        try:
            with (
                explained(player, turns.grouping, is_compiled=self.compiled is not None),
                turns.begin(player, batch) as turn,
                turns.step.timed(f"{player}'s turn") if turns.step else nullcontext(),
            ):
                batch.scaler = self.updater.scaler
                with (
                    nullcontext() if player in turns.has_played else turns.around_a_first_turn(batch),
                    closing(self._hand_out(turn, f"{name} turn of {player}".strip())) as micro_batches,
                ):
                    yield micro_batches
                self._update(turn, check_finished(turn), f"{name}_" if name else "")
        finally:
            self._kept, batch.scaler = {}, None

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.turns.autocast.watching(False):  # Accelerate has prepared this network
            return self.network(*args, **kwargs)

    def _stop_joining(self) -> None:
        if self.compiled:
            self.compiled.stop()
        self._kept, self.compiled = {}, None

    def _changing(self) -> dict[str, Any]:
        """What forward passes have changed in this network, by path."""
        paths = {layer: f"{path}." if path else "" for path, layer in self.network.named_modules()}
        changing = [(layer, key) for layer, key in self.turns.grouping.changing if layer in paths]
        values = {paths[layer] + key: getattr(layer, key, None) for layer, key in changing}
        return {path: values[path] for path in sorted(values)}

    def _hand_out(self, turn: Turn, purpose: str) -> Generator[Any, None, None]:
        turn.totals = yield from turn.batch.run(f"the {purpose}", partial(self._one_pass, turn, purpose))
        for number, parameter in enumerate(self.network.parameters()):  # one that no group has used gets none
            gradient = turn.totals["gradient"].get(number)
            parameter.grad = gradient.to_sparse(1) if gradient is not None and parameter in self._sparse else gradient

    def _one_pass(self, turn: Turn, purpose: str, a_pass: Pass) -> Generator[Any, None, None]:
        layout, accelerator, weights = turn.batch.layout, self._accelerator, list(self.network.parameters())
        turn.length, turn.started, turn.finished, turn.has_gradient = len(a_pass.parts), 0, 0, False
        with (
            # Accelerate divides by this count, and an exact run must round alike whatever it is.
            _lent(accelerator, steps=1 if layout.is_exact else max(turn.length, 1)),
            closing(turn.batch.visit(a_pass, purpose, learns=True)) as parts,
        ):
            for groups, micro in parts:
                turn.started, turn.fraction = turn.started + 1, layout.fraction(groups)
                with self._statistics.recording() as measured, self.turns.autocast.for_any_network():
                    yield micro
                check_one_backward(turn, so_far=turn.started)
                if a_pass.is_trial:
                    check_untouched(turn, self.network)
                a_pass.add("logged", turn.logged)
                a_pass.add("statistics", self._statistics.gaps(measured, turn.fraction))
                gradients = {n: grad for n, weight in enumerate(weights) if (grad := weight.grad) is not None}
                turn.has_gradient = bool(gradients)
                if layout.is_exact or turn.started == turn.length:  # or else they add up in `.grad`
                    a_pass.add("gradient", {number: gradient.to_dense() for number, gradient in gradients.items()})
                    self.network.zero_grad()
                    turn.has_gradient = False
        self._kept = {}  # the kept graphs are spent

    def _pass_with_graph(self, context: PassContext, call: _SharedCall) -> tuple[Any, Measured]:
        if call in self._kept:
            return self._kept[call]
        if call.then:
            output, measured = self._pass_with_graph(context, _SharedCall(call.positions))
            with torch.enable_grad():
                output = self._followed(output, context, call)
        else:
            with (
                self._same_in_both_turns(replace(context, learns=True), *call.positions),
                self.turns.thawed(self._name),
                torch.enable_grad(),
                self._statistics.recording() as measured,
            ):
                output = self._forward(*(context.tensors[position] for position in call.positions))
        self._kept[call] = output, measured
        return output, measured

    def _followed(self, output: Any, context: PassContext, call: _SharedCall) -> Any:
        if call.then is None:
            return output
        with self._same_in_both_turns(context, *call.positions, "then"):
            return call.then(output, context.micro)

    def _same_in_both_turns(self, context: PassContext, *names: int | str) -> AbstractContextManager[None]:
        """The key decides the random numbers."""
        return seeded_at(replace(context, key=(*context.key[:-1], "shared", *names), turn=0), self._accelerator.device)

    def _update(self, turn: Turn, totals: Totals, prefix: str) -> None:
        check_gradients(turn, self.network)
        norm = self.updater.step(self.schedule(self.turns.step) if self.turns.step else 1.0)
        if waiting := [layer for layer in self.network.modules() if AFTER_AN_UPDATE in vars(layer)]:
            vars(waiting[0])[AFTER_AN_UPDATE](waiting)
        self._statistics.update(totals["statistics"])
        logged = dict(sorted(totals["logged"].items())) | {"grad_norm": norm}
        logged = {prefix + key if key in ("loss", "grad_norm") else key: value for key, value in logged.items()}
        self.latest |= logged
        self.unreported |= logged.keys()


@contextmanager
def _lent(accelerator: Accelerator, steps: int) -> Iterator[None]:
    """Its count of micro-batches is the pass's. Its one loss scale is off, or D's overflow would shrink G's."""
    usual = accelerator.gradient_accumulation_steps, accelerator.step, accelerator.scaler
    accelerator.gradient_accumulation_steps, accelerator.step, accelerator.scaler = steps, 0, None
    try:
        yield
    finally:
        accelerator.gradient_accumulation_steps, accelerator.step, accelerator.scaler = usual
