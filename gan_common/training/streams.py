"""Data order and random numbers as functions of (seed, stream, step, draw), so that there is no state to save."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gan_common._internal.digests import digest
from gan_common._internal.private_names import tree_map
from gan_common.training.layout import Layout


def keyed_rng(*key: int | str) -> np.random.Generator:
    """A NumPy generator that depends on its key alone, so it is the same on every process and in every launch.

    Args:
        key: Any numbers and names, such as the seed, the step's number and a purpose.
    """
    return np.random.default_rng(int(digest(*key), 16))


@dataclass(frozen=True)
class Draw:
    """One request to a stream. A stream of your own is a function that takes one and returns this process's rows."""

    seed: int
    stream: str
    step: int
    """The step's number, counted from 1."""
    number: int  # counts the step's requests to this stream, from 0
    layout: Layout
    device: torch.device
    groups: range | None = None  # if one group is asked for by itself, and not the whole share

    @property
    def batch_size(self) -> int:
        """The size of the global batch."""
        return self.layout.batch_size

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that is the same on every process. Draw for the global batch, and then take a `share`.

        Args:
            purpose: Any name. Two names give independent generators.
        """
        return keyed_rng(self.seed, self.stream, self.step, self.number, purpose)

    def indices(self, length: int, batch_size: int) -> np.ndarray:
        """Which items of a source make up the global batch. It runs on into the next epoch, so it is never short.

        Args:
            length: The number of items in the source.
            batch_size: How many to take.
        """
        return self.next_of(partial(_permutation, self.seed, self.stream, self.number, length), length, batch_size)

    def next_of(self, order_in: Callable[[int], np.ndarray], length: int, batch_size: int) -> np.ndarray:
        """Internal: `indices`, with another order in each epoch than a permutation."""
        start = (self.step - 1) * batch_size
        stop = start + batch_size
        epochs = range(start // length, (stop - 1) // length + 1)
        return np.concatenate([order_in(n)[max(start - n * length, 0) : stop - n * length] for n in epochs])

    def share(self, values: np.ndarray) -> np.ndarray:
        """The rows that are asked for: this process's, or those of one of its groups.

        Args:
            values: An array with a row for each sample of the global batch.
        """
        return values[self.layout.rows(len(values), self.groups)]

    def to_device(self, values: np.ndarray | Tensor) -> Tensor:
        """A tensor on the run's device, sent without making the host wait. Floats get torch's default dtype.

        Args:
            values: This process's rows.
        """
        # A copy, because NumPy's arrays start at any address, and matrix products round differently at some.
        tensor = values if isinstance(values, Tensor) else torch.tensor(values)
        if tensor.is_floating_point():
            tensor = tensor.to(torch.get_default_dtype())
        if self.device.type == "cuda" and not tensor.is_cuda:
            # A copy from pageable memory would make the host wait for the device.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


Stream = Callable[[Draw], Any]
"""A function from a `Draw` to this process's rows: a tensor, or a tuple or dict of tensors."""


class Items(list[Any]):
    """A list with an item for each sample, such as a caption. Any other list in a stream's value is its structure."""


def once_per_share(stream: Stream) -> Stream:
    """For a stream that makes each row by itself, and would start workers for each group of an exact run."""
    latest = lru_cache(maxsize=1)(stream)

    def rows(draw: Draw) -> Any:
        if draw.groups is None:
            return stream(draw)
        return cut(latest(replace(draw, groups=None)), draw.layout.share, draw.groups)

    return rows


@dataclass(frozen=True)
class Noise:
    """A stream that can say what it is, so that an export can tell how to sample from its generator."""

    distribution: Literal["normal", "uniform"]
    shape: tuple[int, ...]
    batch_size: int | None = None

    def __call__(self, draw: Draw) -> Tensor:
        return draw.to_device(draw.share(self.sample(draw.rng("noise"), self.batch_size or draw.batch_size)))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        sample = rng.standard_normal if self.distribution == "normal" else rng.random
        return sample((count, *self.shape), dtype=np.float32)


def normal(*shape: int, batch_size: int | None = None) -> Stream:
    """A stream of standard normal noise.

    Args:
        shape: The shape of one sample's noise.
        batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
    """
    return Noise("normal", shape, batch_size)


def uniform(*shape: int, batch_size: int | None = None) -> Stream:
    """A stream of noise in [0, 1).

    Args:
        shape: The shape of one sample's noise.
        batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
    """
    return Noise("uniform", shape, batch_size)


def positions(*, batch_size: int | None = None) -> Stream:
    """A stream of each sample's place in the global batch, from 0. It indexes what `Batch.gather` returns.

    Args:
        batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
    """
    return lambda draw: draw.to_device(draw.share(np.arange(batch_size or draw.batch_size)))


@lru_cache(maxsize=32)
def _permutation(seed: int, stream: str, number: int, length: int, epoch: int) -> np.ndarray:
    return keyed_rng(seed, stream, number, epoch, "order").permutation(length)


def cut(values: Any, whole: range, part: range) -> Any:
    """From values that hold some groups, take the rows of a part of those groups."""

    def rows(column: Any) -> Any:
        if not (isinstance(column, Items) or (isinstance(column, Tensor) and column.ndim)):
            return column
        per_group = len(column) // len(whole)
        taken = column[(part.start - whole.start) * per_group : (part.stop - whole.start) * per_group]
        return Items(taken) if isinstance(column, Items) else taken

    return tree_map(rows, values)
