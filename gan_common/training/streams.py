"""Data order and random numbers as functions of (seed, stream, step, draw), so that there is no state to save."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gan_common.files import digest
from gan_common.training.layout import Layout


def keyed_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(int(digest(*key), 16))


@dataclass(frozen=True)
class Draw:
    """The `number`-th request (from 0) to the stream called `stream` in a step."""

    seed: int
    stream: str
    step: int
    number: int
    layout: Layout
    device: torch.device

    def rng(self, purpose: str) -> np.random.Generator:
        """The same generator on every process. Draw for the global batch, then take a `share`."""
        return keyed_rng(self.seed, self.stream, self.step, self.number, purpose)

    def indices(self, length: int, batch_size: int) -> np.ndarray:
        """The global batch's places in a source. It runs over an epoch's end into the next, so it is never short."""
        start = (self.step - 1) * batch_size
        stop = start + batch_size
        pieces = [
            _permutation(self.seed, self.stream, self.number, epoch, length)[
                max(start - epoch * length, 0) : stop - epoch * length
            ]
            for epoch in range(start // length, (stop - 1) // length + 1)
        ]
        return np.concatenate(pieces)

    def share(self, values: np.ndarray) -> np.ndarray:
        return values[self.layout.rows(len(values))]

    def to_device(self, values: np.ndarray | Tensor) -> Tensor:
        tensor = torch.as_tensor(values)
        if tensor.is_floating_point():
            tensor = tensor.to(torch.get_default_dtype())
        if self.device.type == "cuda" and not tensor.is_cuda:
            # A copy from pageable memory would make the host wait for the device.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


Stream = Callable[[Draw], Any]
"""Gives this process's rows of a draw: a tensor, or a tuple or dict of tensors."""


def normal(*shape: int, batch_size: int | None = None) -> Stream:
    """Standard normal noise of this shape for each sample."""
    return _noise(np.random.Generator.standard_normal, shape, batch_size)


def uniform(*shape: int, batch_size: int | None = None) -> Stream:
    """Noise in [0, 1) of this shape for each sample."""
    return _noise(np.random.Generator.random, shape, batch_size)


def _noise(sample: Callable[..., np.ndarray], shape: tuple[int, ...], batch_size: int | None) -> Stream:
    def stream(draw: Draw) -> Tensor:
        values = sample(draw.rng("noise"), (batch_size or draw.layout.batch_size, *shape), dtype=np.float32)
        return draw.to_device(draw.share(values))

    return stream


@lru_cache(maxsize=32)
def _permutation(seed: int, stream: str, number: int, epoch: int, length: int) -> np.ndarray:
    return keyed_rng(seed, stream, number, epoch, "order").permutation(length)
