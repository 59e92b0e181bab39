"""What the players of a run have in common: the step that they are in, and whose turn it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from gan_common.messages import UserError
from gan_common.training.batch import Batch
from gan_common.training.running_statistics import Measured
from gan_common.training.step import Step
from gan_common.training.sums import GlobalSum


@dataclass
class Turn:
    name: str  # of the player
    batch: Batch
    started: int = 0  # micro-batches handed out
    finished: int = 0  # micro-batches that have had their backward pass
    fraction: float = 0.0  # the current micro-batch's, of the global batch
    was_called: bool = False  # whether the current micro-batch called the player, and not only parts of its network
    through_ddp: bool = False  # whether DDP saw that call, and so averages the gradients

    def __post_init__(self) -> None:
        self.logged = GlobalSum[str](self.batch.layout)
        self.gradients = GlobalSum[int](self.batch.layout)  # an exact run adds them up here, and not in `.grad`
        self.measured: list[Measured] = []  # by BatchNorm, in each micro-batch

    @property
    def length(self) -> int:
        return len(self.batch.layout.micro_batches)


class Game:
    step: Step  # the run sets it

    def __init__(self, inference_rows: int = 64) -> None:
        self.inference_rows = inference_rows  # the most samples to evaluate at once
        self.networks: dict[str, nn.Module] = {}  # by player
        self.turn: Turn | None = None
        self.has_played: list[str] = []  # the players that have finished a turn in this launch, in that order
        self.last_step_played = 0
        self.share_parameters: set[str] = set()  # the players that have a parameter in common with another
        self.first_state: set[tuple[str, str]] = set()  # the names of what the layers held before any pass
        self.named: set[tuple[str, str]] = set()  # the players and kinds of layer that a warning has named
        self._frozen: dict[str, list[nn.Parameter]] = {}  # for the turn in progress, by player

    def add(self, name: str, network: nn.Module) -> None:
        parameters = set(network.parameters())
        for other, theirs in self.networks.items():
            if other != name and not parameters.isdisjoint(theirs.parameters()):
                self.share_parameters |= {name, other}
        self.networks[name] = network

    @contextmanager
    def turn_of(self, name: str, batch: Batch) -> Iterator[Turn]:
        """Freeze every parameter that is not in this player's network."""
        self._require_a_clean_start()
        own = set(self.networks[name].parameters())
        self._frozen = {
            player: [each for each in network.parameters() if each.requires_grad and each not in own]
            for player, network in self.networks.items()
        }
        frozen = [each for parameters in self._frozen.values() for each in parameters]
        self.turn = Turn(name, batch)
        _require_grad(frozen, False)
        try:
            yield self.turn
            self.last_step_played = self.step.number
            if name not in self.has_played:
                self.has_played.append(name)
        finally:
            _require_grad(frozen, True)
            self.networks[name].zero_grad()
            self.turn, self._frozen = None, {}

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
        if self.turn is not None:
            raise UserError(f"A turn began inside {self.turn.name}'s turn. Finish one `with ... turn` before the next.")
        for name, network in self.networks.items():
            if any(parameter.grad is not None for parameter in network.parameters()):
                raise UserError(f"{name} got a gradient outside its turn. Use {name}.backward() inside {name}.turn().")


def _require_grad(parameters: list[nn.Parameter], required: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(required)
