"""The players of a training script: what makes a loop of your own the same run on any layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from torch import nn

from gan_common._internal.digests import state_digest
from gan_common._internal.messages import UserError, some_of, words
from gan_common._internal.private_names import tree_map, tree_map_only
from gan_common._internal.processes import from_all, require_a_working_launch
from gan_common.training import attributes
from gan_common.training.batch import Batch
from gan_common.training.ema import EMA
from gan_common.training.epochs import Epochs, LoadedBatch, side_by_side
from gan_common.training.layout import Layout
from gan_common.training.player import Player
from gan_common.training.turns import Turns

_FORMAT_VERSION = 1
# No keyword has a space, so these are no tracked names.
AVERAGE = "average "  # begins the name of an EMA that the script did not track
ATTRIBUTES = "attributes of "
_ARRAY = "numpy array"

when_made: list[Callable[["Players"], None]] = []  # a way into a script from outside, for check_layout


class Players:
    """Networks that learn in turns, and give the same run on any number of processes, with any accumulation.

    Args:
        accelerator: Your `Accelerator`. Its `gradient_accumulation_steps` splits each batch into that many
            micro-batches, and its `mixed_precision` reaches every network that a turn calls.
        group_size: How many consecutive samples BatchNorm and a loss see together, as on one GPU of a data-parallel
            run. Batches are dealt out in whole groups. It is part of the recipe.
        seed: Decides the order of the data, and every draw in the loop over batches. By default, the one that
            `torch.manual_seed` was given on the main process.
    """

    def __init__(self, accelerator: Accelerator, group_size: int = 8, seed: int | None = None) -> None:
        require_a_working_launch(accelerator)
        if not isinstance(group_size, int) or group_size < 1:
            raise UserError(f"group_size can't be {group_size!r}. Give a whole number from 1 up.")
        self.epoch = 0
        """The number of the epoch in progress, or else of the next, from 0. It counts the calls of `batches`."""
        self.accelerator, self.turns = accelerator, Turns(accelerator)
        self.seed = from_all(torch.initial_seed() if seed is None else int(seed))[0]
        self.by_name: dict[str, Player] = {}
        self._group_size = group_size
        self._tracked: dict[str, Any] = {}
        self._readers: list[Epochs] = []
        self._batch: Batch | None = None  # the latest of an epoch that has not ended
        self._handed_out = 0  # in that epoch
        self._batch_sizes: list[int | None] = []  # of its loaders
        self._reading: object = None  # stands for the latest call of `batches`
        self.turns.grouping.digests = self.small_state_digests
        for hook in when_made:
            hook(self)

    @property
    def step(self) -> int:
        """How many batches have been handed out in the whole run, with the current one."""
        return self.turns.step_number

    def add(
        self,
        network: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer,
        *,
        name: str = "",
        max_grad_norm: float = 0.0,
    ) -> Player:
        """Make a player. Every process gets the main one's weights. You can go on calling the network by its own name.

        Args:
            network: Any module, or a list of those that share the optimizer. Don't give it to `accelerator.prepare`.
            optimizer: Any torch optimizer over its parameters. It steps at the end of each of the player's turns.
            name: For messages and `state_dict`. By default, the network's class.
            max_grad_norm: Above 0, the gradient is clipped to this norm.
        """
        module = network if isinstance(network, nn.Module) else nn.ModuleList(network)
        kind = type(module).__name__
        name = name or (f"{kind}{len(self.by_name) + 1}" if kind in self._tracked else kind)
        player = Player(module, optimizer, self.accelerator, max_grad_norm=max_grad_norm)
        self.track(**{name: player})
        return player

    def track(self, **objects: Any) -> None:
        """Keep more in `state_dict`. Every player is kept already, with its optimizer and any `EMA`.

        Args:
            objects: By name, anything with a `state_dict` and a `load_state_dict`, such as a scheduler, or a network
                that has no optimizer and whose buffers change.
        """
        for name, tracked in objects.items():
            if self._tracked.get(name, tracked) is not tracked:
                raise UserError(f"Something else is tracked as {name} already. Give each object a name of its own.")
            if isinstance(tracked, AcceleratedScheduler):
                raise UserError(f"{name} would step once for each process. Leave out accelerator.prepare() for it.")
            if not (hasattr(tracked, "state_dict") and hasattr(tracked, "load_state_dict")):
                raise UserError(
                    f"Can't track {name}: give {type(tracked).__name__} a state_dict and load_state_dict. "
                    + words().if_it_never_changes
                )
            self._tracked[name] = tracked
            if isinstance(tracked, Player):
                self.by_name[name] = tracked
                tracked.join(self.turns, name)
            elif isinstance(tracked, nn.Module):
                self.turns.grouping.add(name, tracked)
                self._tracked[ATTRIBUTES + name] = attributes.Attributes(tracked, self.accelerator.device)

    def batches(self, *loaders: Iterable[Any]) -> Iterator[Batch]:
        """One epoch of global batches, for `Player.turn`. After `load_state_dict`, the rest of the saved epoch.

        Args:
            loaders: A `DataLoader` whose batch size is the global batch, or any other source of batches, which each
                process then reads in full. Several loaders are read side by side until one ends, and a micro-batch
                is then a tuple with a part of each.
        """
        accelerator, turns = self.accelerator, self.turns
        if not loaders:
            raise UserError("Give players.batches() a DataLoader.")
        if self._reading:  # the script has left that epoch early
            self._end_the_epoch()
        reading = self._reading = object()
        if list(map(id, loaders)) != [id(reader.loader) for reader in self._readers]:
            place = accelerator.num_processes, accelerator.process_index, accelerator.gradient_accumulation_steps
            layouts = side_by_side(loaders, Layout(self._group_size, self._group_size, *place))
            self._readers = [Epochs(*pair, accelerator.device) for pair in zip(loaders, layouts, strict=True)]
        sizes = [getattr(loader, "batch_size", None) for loader in loaders]
        if self._handed_out and sizes != self._batch_sizes:
            raise UserError(f"The state is from the middle of an epoch in batches of {self._batch_sizes}. Use those.")
        self._batch_sizes = sizes
        key, start = (self.seed, "epoch", self.epoch), self._handed_out
        epochs = [reader.read((*key, number), start) for number, reader in enumerate(self._readers)]
        for shares in zip(*epochs, strict=False):
            if not self.step:
                shares[0].layout.require_a_group_for_each_process()
                shares[0].layout.say_if_accumulation_is_limited()
            turns.begin_step(self.step + 1, self.seed)
            self._handed_out += 1
            self._batch = LoadedBatch(turns.grouping, (self.seed, self.step, 1), shares)
            yield self._batch
            if self._reading is not reading:
                raise UserError(
                    "players.batches() or load_state_dict() was called in the middle of an epoch that then went on.\n"
                    "Give loaders that train together to one call, and read a validation loader by itself."
                )
            self._batch = None
            self.end_step()
        self._end_the_epoch()

    def state_dict(self, *, with_frozen: bool = True) -> dict[str, Any]:
        """All that is needed to go on from here on any layout, as tensors and plain values. One process may call it.

        Args:
            with_frozen: False leaves out the players' parameters that are frozen now, such as the model under a LoRA.
                The script that continues must then load those itself.
        """
        if self.turns.current:
            raise UserError("The state was asked for inside a turn. Save between turns, after the batch's last.")
        state = {name: tracked.state_dict() for name, tracked in self.tracked().items()}
        for name, tracked in self.tracked().items():
            if isinstance(tracked, Player | EMA) and not with_frozen:
                state[name] = tracked.without_frozen(state[name])
        is_untouched = self._batch is not None and not self._batch.turns  # then it is still to be trained on
        place = {"step": self.step - is_untouched, "epoch": self.epoch, "batch": self._handed_out - is_untouched}
        recipe = {"seed": self.seed, "group_size": self._group_size, "batch_sizes": self._batch_sizes}
        return {"format_version": _FORMAT_VERSION, **recipe, **place, "tracked": tree_map(_plain, state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. Every process calls it, once all has been added and tracked.

        Args:
            state: What `state_dict` returned.
        """
        if state.get("format_version") != _FORMAT_VERSION:
            raise UserError("This is not what players.state_dict() gives, or it is from a later release.")
        if unknown := sorted(state["tracked"].keys() - self.tracked().keys()):
            raise UserError(f"The state holds {some_of(unknown)}, which the players lack. Make those before loading.")
        if state["group_size"] != self._group_size:
            raise UserError(f"The state is of a run with group_size={state['group_size']}. Another is another recipe.")
        self.restore(tree_map(_as_it_was, state["tracked"], is_leaf=_is_an_array))
        self.seed, self.epoch, self.turns.step_number = state["seed"], state["epoch"], state["step"]
        self._handed_out, self._batch_sizes = state["batch"], state["batch_sizes"]
        self._batch = self._reading = None

    def end_step(self) -> None:
        """Internal."""
        self.turns.require_finished()
        for name, player in self.by_name.items():
            player.updater.require_working(name, self.step)

    def tracked(self) -> dict[str, Any]:
        """Internal: everything with a state, by name."""
        tracked = dict(self._tracked)
        for name, player in self.by_name.items():
            others = [ema for ema in player.averages if all(ema is not known for known in self._tracked.values())]
            tracked |= {f"{AVERAGE}{number} of {name}": ema for number, ema in enumerate(others, 1)}
        return tracked

    def restore(self, state: Mapping[str, Any]) -> None:
        """Internal: of all that is tracked."""
        for name, tracked in self.tracked().items():
            if name.startswith((AVERAGE, ATTRIBUTES)) and name not in state:
                continue
            try:
                # Other objects may keep what they are given, and a file's tensors start where products round otherwise.
                copies = isinstance(tracked, Player | EMA | nn.Module)
                tracked.load_state_dict(
                    state[name] if copies else tree_map_only(torch.Tensor, torch.clone, state[name])
                )
            except (AttributeError, KeyError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"The checkpoint does not fit {name}, so the script has changed since: {error!s:.300}\n"
                    f"Undo the change, or {words().start_anew}."
                ) from error

    def small_state_digests(self) -> dict[str, str]:
        """Internal: of all but the networks, which would take long."""
        networks = Player | EMA | nn.Module | attributes.Attributes
        small = {name: tracked for name, tracked in self._tracked.items() if not isinstance(tracked, networks)}
        return {name: state_digest(tracked.state_dict()) for name, tracked in small.items()}

    def _end_the_epoch(self) -> None:
        self.epoch, self._handed_out, self._batch, self._reading = self.epoch + 1, 0, None, None


def _plain(value: Any) -> Any:
    """`torch.load` refuses NumPy's types."""
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.tensor(value)}
    return value.item() if isinstance(value, np.generic) else value


def _is_an_array(value: Any) -> bool:
    return isinstance(value, dict) and _ARRAY in value


def _as_it_was(value: Any) -> Any:
    return value[_ARRAY].cpu().numpy() if _is_an_array(value) else value
