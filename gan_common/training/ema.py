"""An exponential moving average of a player's weights."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import foreach_lerp_
from gan_common.training.networks import plain_copy
from gan_common.training.player import Player

# The half-life is at most this share of the images seen, so the initial weights fade quickly (Karras et al. 2020).
_RAMP_UP = 0.05


class EMA:
    """An exponential moving average of a player's weights. Make it before the loop, and `update` it in every step.

    Args:
        player: Whose weights to average.
        half_life: In images, so that it means the same at any batch size. It is at most 5% of the images seen so far.
            With 0 the average is the player's own weights.
    """

    def __init__(self, player: Player, half_life: float) -> None:
        self._is_late = player.turns.step is not None  # a run has restored its state by then
        self._player, self._source = player, player.network
        self._half_life = half_life
        self._average = plain_copy(player.network)  # the player has been prepared, so all ranks copy the same weights
        player.averages.append(self)

    @torch.no_grad()
    def update(self, step: object = None) -> None:
        """Move the average towards the player's weights, after its turn.

        Args:
            step: The step, for readability. The player knows it.
        """
        if self._is_late:
            raise UserError("This EMA was made too late for the checkpoints to hold it. Make it before the loop.")
        batch_size = self._player.turns.grouping.layout.batch_size
        half_life = min(self._half_life, _RAMP_UP * self._player.turns.step_number * batch_size)
        kept = 0.5 ** (batch_size / half_life) if half_life else 0.0
        foreach_lerp_(_weights(self._average), _weights(self._source), 1 - kept)

    def for_inference(self, inputs: Iterable[Sequence[Tensor]] = ()) -> nn.Module:
        """A copy of the network with the averaged weights, in eval mode.

        Args:
            inputs: Batches of the network's arguments, on which BatchNorm's statistics are measured for these weights.
                They must be the same on every process. With none, the copy gets the player's running statistics.
        """
        return self._player.copy_for_inference(inputs, dict(self._average.named_parameters()))

    def state_dict(self) -> dict[str, Tensor]:
        """The averaged parameters, which checkpoints hold."""
        return dict(self._average.named_parameters())

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Go back to a saved state.

        Args:
            state: What `state_dict` returned.
        """
        frozen = set(self._player.frozen_names())
        for name, parameter in self._average.named_parameters():
            parameter.copy_(
                state[name] if name in state or name not in frozen else self._source.get_parameter(name).data
            )

    def without_frozen(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Internal: of what `state_dict` gave."""
        frozen = set(self._player.frozen_names())
        return {name: value for name, value in state.items() if name not in frozen}


def _weights(network: nn.Module) -> list[Tensor]:
    """A parameter that holds whole numbers has no average."""
    return [parameter for parameter in network.parameters() if parameter.is_floating_point() or parameter.is_complex()]
