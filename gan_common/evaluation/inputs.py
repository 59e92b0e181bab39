"""What a generator is given when it is scored or pictured: the same every time, in training and after it."""

import math

import numpy as np
import torch
from torch import Tensor

from gan_common.data import array_stream
from gan_common.evaluation.features import CHUNK
from gan_common.training import Stream
from gan_common.training.layout import Layout
from gan_common.training.streams import Draw


class FixedInputs:
    def __init__(self, seed: int, noise: Stream, conditions: np.ndarray | None, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._streams = {"noise": noise} | ({} if conditions is None else {"condition": array_stream(conditions)})

    def chunk(self, number: int, purpose: str = "samples") -> list[Tensor]:
        """The generator's arguments for CHUNK images."""
        return [stream(self._draw(f"{purpose}/{name}", number)) for name, stream in self._streams.items()]

    def labels(self, labels: np.ndarray, count: int) -> Tensor:
        """The labels of the real images whose conditions the first `count` samples were given."""
        stream, chunks = array_stream(labels), range(math.ceil(count / CHUNK))
        return torch.cat([stream(self._draw("samples/condition", number)) for number in chunks])[:count].cpu()

    def _draw(self, name: str, number: int) -> Draw:
        return Draw(self._seed, f"evaluation/{name}", number + 1, 0, Layout(CHUNK), self._device)
