"""What a script has asked its run to keep: players, data, and anything else with a state."""

import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from gan_common._internal.digests import state_digest
from gan_common._internal.messages import UserError, some_of, warn
from gan_common._internal.private_names import tree_leaves
from gan_common._internal.processes import from_all
from gan_common.data import ImageSet
from gan_common.storage.checkpoints import pack, unpack
from gan_common.storage.kept_models import KeptModels
from gan_common.training import Batch, Player, Players, signature

PER_PROCESS = "per process"  # no keyword has a space, so this is no tracked name


class Tracked(Players):
    """A run's players. It also knows the run's data, and how each network is called, for the exports."""

    def __init__(self, accelerator: Accelerator, seed: int) -> None:
        super().__init__(accelerator, seed=seed)
        self.models = KeptModels(self.by_name)
        self.data: dict[str, Any] = {}  # each an `ImageSet`, or several in one, such as `Domains`
        self.first_tensors: set[str] = set()  # the digests of those that this launch began with
        self.turns.on_call, self.turns.around_a_first_turn = signature.remember, self._remembering_parts

    def track(self, **objects: Any) -> None:
        for name, tracked in objects.items():
            if (self.tracked() | self.data).get(name, tracked) is not tracked:
                raise UserError(f"Something else is tracked as {name} already. Give each object a name of its own.")
            if hasattr(tracked, "describe") and hasattr(tracked, "paths"):
                self.data[name] = tracked
            else:
                super().track(**{name: tracked})

    @property
    def data_paths(self) -> list[Path]:
        return [path for data in self.data.values() for path in data.paths]

    @property
    def sources(self) -> set[str]:
        """The sources' names, as they were given to `load_images`."""
        return {data.source for data in self.data.values() if isinstance(data, ImageSet)}

    def data_for_exports(self) -> dict[str, Any]:
        """Describes the data whose labels are trained on. If several sets could be it, no classes are named."""
        sets = list(self.data.values())
        labelled = [data for data in sets if data.classes]
        likely = [data for data in labelled if not isinstance(data, ImageSet) or data.served] or labelled
        is_clear = len({tuple(data.classes or ()) for data in likely}) == 1
        main = likely[0] if is_clear else next(iter(sets), None)
        facts = main.export_facts if isinstance(main, ImageSet) else {}
        return {
            "value_range": sets[0].value_range if sets else None,
            "data_fingerprint": main.fingerprint if isinstance(main, ImageSet) else None,
            "data": {"channels": main and main.channels, "classes": likely[0].classes if is_clear else None, **facts},
        }

    def facts(self) -> dict[str, dict[str, Any]]:
        outlines = [
            f"{name} ({type(network).__name__} of {sum(weight.numel() for weight in network.parameters())} weights)"
            for name, network in sorted(self.turns.networks.items())
        ]
        return {name: data.describe() for name, data in self.data.items()} | {
            "networks": {"players": ", ".join(outlines)}
        }

    def check(self) -> None:
        """Before step 1: what would otherwise show only at the first checkpoint, or after resuming."""
        for name, tracked in self.tracked().items():
            pack({name: tracked.state_dict()})
        others = [tracked for name, tracked in self.tracked().items() if name not in self.by_name]
        scheduled = [getattr(tracked, "optimizer", None) for tracked in others]
        optimised = {parameter for player in self.by_name.values() for parameter in player.updater.parameters}
        for name, player in self.by_name.items():
            parameters = player.network.named_parameters(prefix=name)
            if idle := [key for key, parameter in parameters if parameter.requires_grad and parameter not in optimised]:
                warn(
                    f"No optimizer holds {some_of(idle)}, so they will never learn. Add them to {name}'s, or call "
                    "requires_grad_(False) on them."
                )
            if player.updater.has_scheduler and player.optimizer not in scheduled:
                raise UserError(
                    f"{name}'s optimizer has a scheduler that is not in the checkpoints, so a resumed run would start "
                    "its schedule again. Pass it to run.track()."
                )

    def note_first_tensors(self) -> None:
        leaves = tree_leaves([tracked.state_dict() for tracked in self.tracked().values()])
        self.first_tensors = {state_digest(leaf) for leaf in leaves if isinstance(leaf, Tensor)}

    def state(self) -> dict[str, Any]:
        """Every process must call it. State on which the processes differ is kept for each of them."""
        compared = {name: tracked.state_dict() for name, tracked in self.tracked().items()}
        # A player's signatures describe one call, and each process may have drawn another. The first one's are kept.
        state = compared | {
            name: compared[name] | {"signatures": signature.of_parts(player.network)}
            for name, player in self.by_name.items()
        }
        processes = self.accelerator.num_processes
        if processes == 1:
            return state
        digests = from_all({name: state_digest(value) for name, value in compared.items()})
        if differing := [name for name in state if len({of_a_process[name] for of_a_process in digests}) > 1]:
            warn(
                f"The processes hold different state in {some_of(differing)}, so the run depends on the layout. Each "
                f"one's is saved, and the run can continue on {processes} processes only.\n"
                "To keep the promise, update state from batch.mean(), batch.gather() or player.logged().",
                once=True,
            )
            own = pack({name: state[name] for name in differing})
            state[PER_PROCESS] = [unpack(*packed) for packed in from_all(own)]
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        if per_process := state.get(PER_PROCESS):
            if len(per_process) != (processes := self.accelerator.num_processes):
                raise UserError(
                    f"The checkpoint holds a different {some_of(list(per_process[0]))} for each of {len(per_process)} "
                    f"processes, and this launch has {processes}. Continue on {len(per_process)} processes."
                )
            state = {**state, **per_process[self.accelerator.process_index]}
        super().restore(state)
        for name, player in self.by_name.items():
            for path, layer in player.network.named_modules():
                signature.attach(layer, state[name].get("signatures", {}).get(path))

    def _remembering_parts(self, batch: Batch) -> AbstractContextManager[None]:
        is_compiled = any(player.compiled for player in self.by_name.values())  # hooks would be compiled too
        return signature.remembering_parts([] if is_compiled else self.turns.networks.values(), batch)


def require_sound_weights(players: Mapping[str, Player], step: int) -> None:
    """Every process must call it. Each parameter must be finite, and the same on all of them."""
    mine = {}
    for name, player in players.items():
        for key, parameter in player.network.named_parameters(prefix=name):
            values = parameter.detach().cpu().reshape(-1)
            mine[key] = zlib.crc32(values.view(torch.uint8).numpy().data), bool(values.isfinite().all())
    replicas = from_all(mine)
    if broken := [key for key in mine if not all(replica[key][1] for replica in replicas)]:
        raise UserError(
            f"Stopped at step {step} without saving: {some_of(broken)} are not finite. Earlier checkpoints are "
            "intact.\nTry a lower learning rate, and look for code that changes weights outside a turn."
        )
    if drifted := [key for key in mine if len({replica[key] for replica in replicas}) > 1]:
        raise UserError(
            f"Stopped at step {step} without saving: the processes have drifted apart in {some_of(drifted)}.\n"
            "Change weights only in turns, and let every parameter that will ever learn require grad when its "
            "Player is made."
        )
