"""The check that ends a run whose weights are not finite, or whose processes have drifted apart."""

import zlib
from collections.abc import Mapping

import torch

from gan_common._internal.messages import UserError, some_of
from gan_common._internal.processes import from_all
from gan_common.training import Player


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
