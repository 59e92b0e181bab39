"""Serving a map-style `Dataset`, decoded lazily by workers, in the same order on any layout."""

import atexit
import random
import signal
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import stop_workers, tree_leaves, tree_map_only, worker_processes
from gan_common._internal.processes import STOP_SIGNALS
from gan_common.training.randomness import Generators, require_repeated
from gan_common.training.streams import Draw, Stream, once_per_share


def dataset_stream(dataset: Any, *, workers: int = 2, batch_size: int | None = None) -> Stream:
    """A stream of a dataset's items, loaded lazily, collated and on the device.

    The global generators of `random`, NumPy and torch are seeded for each item from its place in the global
    batch, so random transforms are the same on any layout.

    Args:
        dataset: A map-style dataset whose items are tensors, arrays or numbers, alone or in tuples and dicts.
        workers: How many processes load items. With 0, the training process does.
        batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
    """
    require_map_style(dataset)
    loaders: dict[Draw, Iterator[Any]] = {}  # by the draw that each will give next

    def stream(draw: Draw) -> Any:
        for skipped in [each for each in loaders if each.step < draw.step]:
            del loaders[skipped]
        loader = loaders.pop(draw, None)
        if loader is None:
            plan = _plan(draw, len(dataset), batch_size or draw.layout.batch_size)
            loader = _start_loader(dataset, plan, workers)
        loaders[replace(draw, step=draw.step + 1)] = loader
        return tree_map_only(Tensor, draw.to_device, _only_tensors(next(loader)))

    return once_per_share(stream)


def require_map_style(dataset: Any) -> None:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise UserError(f"{type(dataset).__name__} is empty or not map-style. It needs __len__ and __getitem__.")


def _start_loader(dataset: Any, plan: Iterator[list[Any]], workers: int) -> Iterator[Any]:
    options: dict[str, Any] = {"num_workers": workers, "worker_init_fn": _ignore_stop_signals}
    loader: Any = iter(DataLoader(Seeded(dataset), batch_sampler=plan, generator=torch.Generator(), **options))
    if workers:  # at exit Python would send them SIGTERM and wait for ever
        atexit.register(_stop_workers, weakref.ref(loader), worker_processes(loader))
    return loader


def _stop_workers(reference: weakref.ref[Any], processes: list[Any]) -> None:
    if (loader := reference()) is not None:
        stop_workers(loader)
    for process in processes:  # torch sends SIGTERM to one that is stuck, which ours ignore
        process.kill()


def _ignore_stop_signals(worker: int) -> None:
    """Launchers and schedulers signal every process, and the workers must last until the run has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _plan(first: Draw, length: int, batch_size: int) -> Iterator[list[Any]]:
    for step in count(first.step):
        draw = replace(first, step=step)
        indices, seeds = draw.indices(length, batch_size), draw.rng("items").integers(2**32, size=batch_size)
        items = list(zip(draw.share(indices).tolist(), draw.share(seeds).tolist(), strict=True))
        is_checked = step == first.step or step.bit_count() == 1
        yield [_Twice(each) for each in items] if is_checked else items


class _Twice(tuple[int, int]):
    """An index and a seed whose item is loaded twice, to see that it repeats."""


class Seeded(Dataset[Any]):
    """Takes (index, seed), and seeds the global generators for that item alone."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index_and_seed: tuple[int, int]) -> Any:
        item = self._load(*index_and_seed)
        if isinstance(index_and_seed, _Twice):
            require_repeated(type(self._dataset).__name__, item, self._load(*index_and_seed))
        return item

    def _load(self, index: int, seed: int) -> Any:
        before = None if get_worker_info() else Generators(torch.device("cpu"))
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        item = self._dataset[index]
        if before:  # with no workers, these are the script's own generators
            before.rewind()
        return item


def _only_tensors(batch: Any) -> Any:
    for leaf in tree_leaves(batch):
        if not isinstance(leaf, Tensor):
            raise UserError(
                f"The dataset's items hold a {type(leaf).__name__}, which can't be cut into micro-batches. "
                "Return tensors, arrays or numbers only."
            )
    return batch
