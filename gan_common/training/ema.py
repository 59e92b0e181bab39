"""An exponential moving average of a player's weights."""

import copy
from collections.abc import Iterable, Sequence

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from gan_common.training.batch import Step
from gan_common.training.conversion import settle_for_inference
from gan_common.training.player import Player

# The half-life is at most this share of the images seen, so the initial weights fade quickly (Karras et al. 2020).
_RAMP_UP = 0.05


class EMA:
    """`half_life` counts images, so it means the same at any batch size. With 0 the average is the player itself."""

    def __init__(self, player: Player, half_life: float) -> None:
        self._source = player.network
        self._half_life = half_life
        # The player has been prepared, so every rank copies the same weights. The copy runs without autocast.
        self._average = extract_model_from_parallel(copy.deepcopy(player.network), keep_fp32_wrapper=False)
        self._average.requires_grad_(False)

    @torch.no_grad()
    def update(self, step: Step) -> None:
        batch_size = step._layout.batch_size
        half_life = min(self._half_life, _RAMP_UP * step.number * batch_size)
        kept = 0.5 ** (batch_size / half_life) if half_life else 0.0
        torch._foreach_lerp_(list(self._average.parameters()), list(self._source.parameters()), 1 - kept)

    def for_inference(self, inputs: Iterable[Sequence[Tensor]]) -> nn.Module:
        """A copy in eval mode, with BatchNorm statistics measured on `inputs`, batches of the network's arguments."""
        network = copy.deepcopy(self._average)
        for buffer, source in zip(network.buffers(), self._source.buffers(), strict=True):
            buffer.copy_(source)
        for layer, source_layer in zip(network.modules(), self._source.modules(), strict=True):
            layer.training = source_layer.training
        settle_for_inference(network, inputs)
        return network

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._average.named_parameters())

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, parameter in self._average.named_parameters():
            parameter.copy_(state[name])
