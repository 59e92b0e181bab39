"""Serving a map-style `Dataset`, decoded lazily by workers, in the same order on any layout."""

import atexit
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from gan_common._internal.main_process import STOP_SIGNALS
from gan_common._internal.messages import UserError
from gan_common._internal.private_names import stop_workers, tree_leaves, tree_map_only, worker_processes
from gan_common.training.columns import map_columns
from gan_common.training.loading import Order, OrderedLoader, seed_own_generators
from gan_common.training.randomness import repeatable, require_repeated
from gan_common.training.streams import Draw, Items, Stream, once_per_share


def dataset_stream(
    dataset: Any,
    *,
    workers: int = 2,
    batch_size: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    sampler: Iterable[int] | None = None,
) -> Stream:
    """A stream of a dataset's items, loaded lazily, collated and on the device.

    The global generators of `random`, NumPy and torch are seeded for each item from its place in the global
    batch, so random transforms are the same on any layout.

    Args:
        dataset: A map-style dataset whose items are tensors, arrays, numbers or text, alone or in tuples and dicts.
        workers: How many processes load items. With 0, the training process does.
        batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
        collate_fn: As for a `DataLoader`, with the samples on the first axis. It gets the global batch, so that padding
            is the same on any layout, and so every process loads all of that.
        sampler: As for a `DataLoader`, such as a `WeightedRandomSampler`. It gives each epoch's order.
    """
    require_map_style(dataset)
    loaders: dict[Draw, Iterator[Any]] = {}  # by the draw that each will give next

    def stream(draw: Draw) -> Any:
        for skipped in [due for due in loaders if due.step < draw.step]:
            del loaders[skipped]
        size, loader = batch_size or draw.batch_size, loaders.pop(draw, None)
        if loader is None:
            orders = _orders(draw, len(dataset), size, sampler, loads_all=collate_fn is not None)
            loader = _start_loader(dataset, collate_fn or default_collate, orders, workers)
        loaders[replace(draw, step=draw.step + 1)] = loader
        rows, value = next(loader)

        def own(column: Any) -> Any:
            column = column[draw.layout.rows(size)] if collate_fn else column
            if isinstance(column, Tensor | np.ndarray):
                return draw.to_device(column)
            return Items(tree_map_only(Tensor, draw.to_device, list(column)))

        return _only_plain_containers(map_columns(own, value, rows))

    return once_per_share(stream)


def require_map_style(dataset: Any) -> None:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise UserError(f"{type(dataset).__name__} is empty or not map-style. It needs __len__ and __getitem__.")


def _start_loader(dataset: Any, collate: Callable[[Any], Any], orders: Iterator[Order], workers: int) -> Iterator[Any]:
    loader = OrderedLoader(dataset, collate, num_workers=workers, worker_init_fn=_ignore_stop_signals).load(orders)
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


def _orders(first: Draw, length: int, size: int, sampler: Any, loads_all: bool) -> Iterator[Order]:
    def sampled(epoch: int) -> np.ndarray:
        key = first.seed, first.stream, first.number, epoch
        seed_own_generators(sampler, *key)
        with repeatable(torch.device("cpu"), *key):
            return np.array(list(sampler))

    if sampler is not None:
        require_repeated("The sampler", sampled(0), sampled(0))
    order_in = lru_cache(maxsize=2)(sampled)
    for step in count(first.step):
        draw = replace(first, step=step)
        indices = draw.indices(length, size) if sampler is None else draw.next_of(order_in, len(sampler), size)
        items = np.stack([draw.rng("items").integers(2**32, size=size), indices], 1)
        runs = [(seed, [index]) for seed, index in (items if loads_all else draw.share(items)).tolist()]
        yield Order(runs, is_checked=step == first.step or step.bit_count() == 1, note=len(runs))


def _only_plain_containers(batch: Any) -> Any:
    for leaf in tree_leaves(batch):
        if not isinstance(leaf, Tensor | Items | int | float | str | None):
            raise UserError(
                f"The batch holds a {type(leaf).__name__}, which can't be cut into micro-batches. "
                "Return tuples, lists and dicts."
            )
    return batch
