"""Whose turn it is, who is frozen meanwhile, and the mistakes that a hand-written turn can make."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch import Tensor, nn

from gan_common._internal.messages import UserError, first_line, is_out_of_memory
from gan_common._internal.private_names import is_compiler_error, times_changed
from gan_common.training.autocast import Autocast
from gan_common.training.batch import Batch
from gan_common.training.grouping import Grouping
from gan_common.training.layer_state import copy_from_main
from gan_common.training.passes import Totals
from gan_common.training.randomness import seed_generators

if TYPE_CHECKING:
    from gan_common.training.step import Step

INFERENCE_ROWS_PER_TRAINING_ROW = 4  # a pass without gradients keeps no activations


class Turn:
    """How far one player has got through the micro-batches of its turn."""

    def __init__(self, name: str, batch: Batch) -> None:
        self.name, self.batch = name, batch  # the name is the player's
        self.length = 0  # the number of micro-batches in the current pass
        self.started = 0  # of those, how many were handed out
        self.finished = 0  # and how many have had their backward pass
        self.fraction = 0.0  # the current micro-batch's, of the global batch
        self.logged: dict[str, Tensor] = {}  # the current micro-batch's part of each mean
        self.has_gradient = False  # whether an earlier micro-batch has left one in `.grad`
        self.gradient_versions: list[int] = []  # after the latest backward pass of a trial
        self.totals: Totals | None = None  # over the global batch, once the last pass has ended


class MicroBatches:
    """What `Player.turn` returns: a `with` block that gives the micro-batches, or a `for` loop over them."""

    def __init__(self, turns: "Turns", block: AbstractContextManager[Iterator[Any]]) -> None:
        self._turns, self._block = turns, block

    def __enter__(self) -> Iterator[Any]:
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)

    def __iter__(self) -> Iterator[Any]:
        with self._block as micro_batches:
            turn = self._turns.current
            try:
                yield from micro_batches
            except GeneratorExit:  # nothing can be raised from here, so the next turn or batch does that
                self._turns.unfinished = turn
                raise


class Turns:
    """What the players of a run share: the step that they are in, their networks, and the turn in progress."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.step_number = 0
        self.step: Step | None = None  # in a `Run`
        self.rows_that_fit = 0  # in an evaluation, in about the memory that training takes, if a `Run` has said
        self.grouping, self.autocast = Grouping(accelerator.device, accelerator), Autocast(accelerator)
        # For a `Run`, whose exports say how their networks were called.
        self.on_call: Callable[..., None] = lambda network, args, kwargs, batch: None
        self.around_a_first_turn: Callable[[Batch], AbstractContextManager[Any]] = nullcontext
        self.unfinished: Turn | None = None  # whose plain `for` loop was left early
        self.networks: dict[str, nn.Module] = {}  # by player
        self.current: Turn | None = None
        self.has_played: list[str] = []  # the players that have finished a turn in this launch, in that order
        self.last_step_played = 0
        self.share_parameters: set[str] = set()  # the players that have a parameter in common with another
        self._frozen: dict[str, list[nn.Parameter]] = {}  # for the turn in progress, by player

    @property
    def inference_rows(self) -> int:
        """The most samples to evaluate at once. What other people's networks draw depends on that, so it is fixed."""
        grouping = self.grouping
        if (grouping.unknown or grouping.reason or not self.rows_that_fit) and hasattr(grouping, "layout"):
            return INFERENCE_ROWS_PER_TRAINING_ROW * grouping.layout.group_size
        return self.rows_that_fit or INFERENCE_ROWS_PER_TRAINING_ROW

    def begin_step(self, number: int, seed: int) -> None:
        self.step_number = number
        self.grouping.begin_step(number)
        seed_generators(self.grouping.device, seed, number)  # for draws outside turns, alike on all processes
        copy_from_main(self.grouping.networks, self.grouping.changing)

    def require_finished(self) -> None:
        turn, self.unfinished = self.unfinished, None
        if turn:
            check_finished(turn)

    def add(self, name: str, network: nn.Module) -> None:
        parameters = set(network.parameters())
        for other, theirs in self.networks.items():
            if other != name and not parameters.isdisjoint(theirs.parameters()):
                self.share_parameters |= {name, other}
        self.networks[name] = network
        self.grouping.add(name, network)

    @contextmanager
    def begin(self, name: str, batch: Batch) -> Iterator[Turn]:
        """Freeze every parameter that is not in this player's network."""
        self._require_a_clean_start()
        own = set(self.networks[name].parameters())
        self._frozen = {
            player: [weight for weight in network.parameters() if weight.requires_grad and weight not in own]
            for player, network in self.networks.items()
        }
        frozen = [parameter for parameters in self._frozen.values() for parameter in parameters]
        self.current, self.grouping.frozen_for_the_turn = Turn(name, batch), set(frozen)
        batch.turns += 1
        _require_grad(frozen, False)
        try:
            yield self.current
            self.last_step_played = self.step_number
            if name not in self.has_played:
                self.has_played.append(name)
        finally:
            _require_grad(frozen, True)
            self.networks[name].zero_grad()
            self.current, self._frozen, self.grouping.frozen_for_the_turn = None, {}, set()

    @contextmanager
    def thawed(self, name: str) -> Iterator[None]:
        """Let a frozen player build a graph for its own turn."""
        frozen = self._frozen.get(name, [])
        _require_grad(frozen, True)
        try:
            yield
        finally:
            _require_grad(frozen, required=False)

    def _require_a_clean_start(self) -> None:
        self.require_finished()
        if self.current is not None:
            raise UserError(f"A turn began inside {self.current.name}'s turn. Finish one turn before the next.")
        for name, network in self.networks.items():
            if any(parameter.grad is not None for parameter in network.parameters()):
                raise UserError(f"{name} got a gradient outside its turn. Use {name}.backward() inside {name}.turn().")


def _require_grad(parameters: list[nn.Parameter], required: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(required)


def check_backward(turn: Turn, loss: Tensor, model: nn.Module) -> None:
    if loss.numel() != 1:
        raise UserError(f"{turn.name}'s loss has the shape {tuple(loss.shape)}. Give backward() its .mean().")
    check_one_backward(turn, so_far=turn.started - 1)
    has_gradient = any(parameter.grad is not None for parameter in model.parameters())
    if turn.has_gradient and not has_gradient:
        raise UserError(f"{turn.name}'s gradient was cleared between two micro-batches. Remove the zero_grad() call.")
    if has_gradient and not turn.has_gradient:
        raise UserError(f"A loss's own backward() gave {turn.name} a gradient. Add it to the player's loss instead.")


def check_one_backward(turn: Turn, so_far: int) -> None:
    if turn.finished != so_far:
        raise UserError(
            f"Each micro-batch of {turn.name}'s turn needs exactly one backward() before the next. "
            "Call the player's, not the loss's own, and add penalties to the loss."
        )


def gradient_versions(network: nn.Module) -> list[int]:
    return [times_changed(parameter.grad) for parameter in network.parameters() if parameter.grad is not None]


def check_untouched(turn: Turn, network: nn.Module) -> None:
    if gradient_versions(network) != turn.gradient_versions:
        raise UserError(
            f"{turn.name}'s gradient was cleared, clipped or added to inside the loop, where a process has only its "
            "own part. Remove the zero_grad() or the further backward(), or give the player a max_grad_norm."
        )


def check_finished(turn: Turn) -> Totals:
    if turn.totals is None:
        raise UserError(
            f"{turn.name}'s turn ended after {turn.finished} of {turn.length} micro-batches, so it did not step. "
            f"Let the loop run to its end, and call {turn.name}.backward() in each."
        )
    return turn.totals


def check_gradients(turn: Turn, network: nn.Module) -> None:
    if all(parameter.grad is None for parameter in network.parameters()):
        raise UserError(
            f"{turn.name}'s loss does not depend on any of its parameters that require grad, so nothing would learn.\n"
            f"Call {turn.name} in its turn, and don't detach what it gives."
        )


@contextmanager
def explained(name: str, grouping: Grouping, is_compiled: bool) -> Iterator[None]:
    """Turn the errors of a turn that have a known fix into a message."""
    try:
        with grouping.naming_the_group():
            yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            advice = grouping.layout.memory_advice(grouping.parts)
            raise UserError(f"Out of memory in {name}'s turn. {advice}") from error
        if is_compiled and is_compiler_error(error):
            raise UserError(f"Compiling failed: {first_line(error)}\nThe run is the same without --compile.") from error
        if grouping.layout.is_exact and "does not have a deterministic implementation" in str(error):
            raise UserError(
                f"{name}'s turn can't be exact on this device, because torch has no repeatable kernel for "
                f"{str(error).split()[0]}.\nReplace that operation, or leave out --exact."
            ) from error
        if "view size is not compatible" in str(error):
            raise RuntimeError(
                f"{error}\nIf the tensor is channels-last, give its Player channels_last=False, and don't convert the "
                "network to that format yourself."
            ) from error
        raise
