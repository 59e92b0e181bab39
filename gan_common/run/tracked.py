"""What a script has asked its run to keep: players, data, and anything else with a state."""

from pathlib import Path
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn

from gan_common._internal.messages import UserError, some_of, warn
from gan_common._internal.private_names import tree_map_only
from gan_common._internal.processes import from_all
from gan_common.data import Domains, ImageSet
from gan_common.data.serving import is_served
from gan_common.storage.checkpoints import pack, state_digest, unpack
from gan_common.storage.kept_models import KeptModels
from gan_common.training import EMA, Player, attributes
from gan_common.training.turns import Turns

PER_PROCESS = "per process"  # no keyword has a space, so this is no tracked name
_AVERAGE = "average "  # begins the name of an EMA that the script did not track
_ATTRIBUTES = "attributes of "


class _Attributes:
    """Those of a network that is no player's."""

    def __init__(self, network: nn.Module, turns: Turns) -> None:
        self._network, self._turns = network, turns
        attributes.watch(network)

    def state_dict(self) -> dict[str, Any]:
        return attributes.changed(self._network)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        attributes.restore(self._network, state, self._turns.grouping.device)


class Tracked:
    def __init__(self, rank: int, processes: int, inference_rows: int) -> None:
        self.turns = Turns(inference_rows)
        self.players: dict[str, Player] = {}
        self.models = KeptModels(self.players)
        self.data: dict[str, ImageSet | Domains] = {}
        self._stateful: dict[str, Any] = {}
        self._rank, self._processes = rank, processes
        self.turns.grouping.digests = self.small_state_digests

    def add(self, name: str, tracked: Any) -> None:
        if (self._stateful | self.data).get(name, tracked) is not tracked:
            raise UserError(f"Something else is tracked as {name} already. Give each object a name of its own.")
        if isinstance(tracked, AcceleratedScheduler):
            raise UserError(f"{name} would step once for each process. Leave out accelerator.prepare() for it.")
        if isinstance(tracked, ImageSet | Domains):
            self.data[name] = tracked
        elif hasattr(tracked, "state_dict") and hasattr(tracked, "load_state_dict"):
            self._stateful[name] = tracked
        else:
            raise UserError(
                f"Can't track {name}: give {type(tracked).__name__} a state_dict and load_state_dict. "
                "If it never changes, as a Dataset does not, describe it to run.pin() instead."
            )
        if isinstance(tracked, Player):
            self.players[name] = tracked
            tracked.join(self.turns, name)
        elif isinstance(tracked, nn.Module):
            self.turns.grouping.add(name, tracked)
            self._stateful[f"{_ATTRIBUTES}{name}"] = _Attributes(tracked, self.turns)

    @property
    def data_paths(self) -> list[Path]:
        return [path for data in self.data.values() for path in data.paths]

    @property
    def sources(self) -> set[str]:
        """As they were given to `load_images`."""
        return {data.source for data in self.data.values() if isinstance(data, ImageSet)}

    def data_for_exports(self) -> dict[str, Any]:
        """Of several sets, the one whose labels are trained on. Where that is in doubt, no classes are named."""
        sets = list(self.data.values())
        labelled = [each for each in sets if each.classes]
        likely = [each for each in labelled if isinstance(each, Domains) or is_served(each.labels)] or labelled
        is_clear = len({tuple(each.classes or ()) for each in likely}) == 1
        main = likely[0] if is_clear else next(iter(sets), None)
        facts = main.export_facts if isinstance(main, ImageSet) else {}
        return {
            "data_fingerprint": main.fingerprint if isinstance(main, ImageSet) else None,
            "data": {"channels": main and main.channels, "classes": likely[0].classes if is_clear else None, **facts},
        }

    def facts(self) -> dict[str, dict[str, Any]]:
        outlines = [
            f"{name} ({type(network).__name__} of {sum(each.numel() for each in network.parameters())} weights)"
            for name, network in sorted(self.turns.networks.items())
        ]
        return {name: data.describe() for name, data in self.data.items()} | {
            "networks": {"players": ", ".join(outlines)}
        }

    def check(self) -> None:
        """Before step 1: what would otherwise show only at the first checkpoint, or after resuming."""
        for name, player in self.players.items():
            forgotten = [each for each in player.averages if all(each is not own for own in self._stateful.values())]
            self._stateful |= {f"{_AVERAGE}{number} of {name}": each for number, each in enumerate(forgotten, 1)}
        for name, tracked in self._stateful.items():
            pack({name: tracked.state_dict()})
        scheduled = [
            getattr(each, "optimizer", None) for name, each in self._stateful.items() if name not in self.players
        ]
        optimised = {each for player in self.players.values() for each in player.updater.parameters}
        for name, player in self.players.items():
            parameters = player.network.named_parameters(prefix=name)
            if idle := [key for key, each in parameters if each.requires_grad and each not in optimised]:
                warn(
                    f"No optimizer holds {some_of(idle)}, so they will never learn. Add them to {name}'s, or call "
                    "requires_grad_(False) on them."
                )
            if player.updater.has_scheduler and player.optimizer not in scheduled:
                raise UserError(
                    f"{name}'s optimizer has a scheduler that is not in the checkpoints, so a resumed run would start "
                    "its schedule again. Pass it to run.track()."
                )

    def small_state_digests(self) -> dict[str, str]:
        """Of all but the networks, which would take long."""
        networks = Player | EMA | nn.Module | _Attributes
        return {
            name: state_digest(each.state_dict())
            for name, each in self._stateful.items()
            if not isinstance(each, networks)
        }

    def state(self) -> dict[str, Any]:
        """Every process must call it. State on which the processes differ is kept for each of them."""
        state = {name: tracked.state_dict() for name, tracked in self._stateful.items()}
        if self._processes == 1:
            return state
        # A player's signatures describe one call, and each process may have drawn another. The first one's are kept.
        compared = state | {name: state[name] | {"signatures": None} for name in self.players}
        digests = from_all({name: state_digest(each) for name, each in compared.items()})
        if differing := [name for name in state if len({each[name] for each in digests}) > 1]:
            warn(
                f"The processes hold different state in {some_of(differing)}, so the run depends on the layout. Each "
                f"one's is saved, and the run can continue on {self._processes} processes only.\n"
                "To keep the promise, update state from batch.mean(), batch.gather() or player.logged().",
                once=True,
            )
            own = pack({name: state[name] for name in differing})
            state[PER_PROCESS] = [unpack(*each) for each in from_all(own)]
        return state

    def restore(self, state: dict[str, Any]) -> None:
        if per_process := state.get(PER_PROCESS):
            if len(per_process) != self._processes:
                raise UserError(
                    f"The checkpoint holds a different {some_of(list(per_process[0]))} for each of {len(per_process)} "
                    f"processes, and this launch has {self._processes}. Continue on {len(per_process)} processes."
                )
            state = state | per_process[self._rank]
        for name, tracked in self._stateful.items():
            if name.startswith((_AVERAGE, _ATTRIBUTES)) and name not in state:
                continue
            try:
                # Other objects may keep what they are given, and a file's tensors start where products round otherwise.
                copies = isinstance(tracked, Player | EMA | nn.Module)
                tracked.load_state_dict(state[name] if copies else tree_map_only(Tensor, Tensor.clone, state[name]))
            except (AttributeError, KeyError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"The checkpoint does not fit {name}, so the script has changed since: {error!s:.300}\n"
                    "Undo the change, or choose a new --output-dir."
                ) from error
