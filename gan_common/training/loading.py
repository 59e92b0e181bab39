"""Loading a dataset's items so that neither the workers nor the processes change what a batch holds."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from gan_common.training.randomness import Generators, repeatable, require_repeated, seed_of

_CPU = torch.device("cpu")


def seed_an_item(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class Order(NamedTuple):
    """What to load for one batch."""

    runs: Sequence[tuple[int, Sequence[Any]]]  # of indices, each with the seed that its random transforms start from
    is_checked: bool  # whether its first item is loaded twice, to see that it repeats
    note: Any = None  # comes back with the batch


class OrderedLoader:
    """Gives the note and the collated items of each order. `options` are a `DataLoader`'s, such as `num_workers`."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], **options: Any) -> None:
        source, self._orders = _Source(dataset, collate, options.pop("worker_init_fn")), _Orders()
        options |= {"worker_init_fn": source.start_worker, "generator": torch.Generator(), "collate_fn": _unchanged}
        self._loader = DataLoader(source, batch_size=None, sampler=self._orders, **options)

    def load(self, orders: Iterable[Order]) -> Iterator[tuple[Any, Any]]:
        self._orders.current = orders
        return iter(self._loader)


class _Orders:
    """A loader keeps its sampler for life, and with it any persistent workers."""

    current: Iterable[Order] = ()

    def __iter__(self) -> Iterator[Order]:
        return iter(self.current)


class _Source(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[Any], Any], on_start: Callable[[int], None] | None) -> None:
        self._dataset, self._collate, self._on_start = dataset, collate, on_start

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # a script's own function looks for it there
        if self._on_start:
            self._on_start(number)

    def __getitem__(self, order: Order) -> tuple[Any, Any]:
        if not order.runs:
            return order.note, None
        before, (seed, indices) = Generators(_CPU), order.runs[0]
        if order.is_checked:
            require_repeated(type(self._dataset).__name__, *(self._items(seed, indices[:1]) for _ in range(2)))
        runs = [self._items(*run) for run in order.runs]
        batch = self._collate([item for run in runs for item in run] if runs[1:] else runs[0])
        before.rewind()  # with no workers, these are the script's own generators
        return order.note, batch

    def _items(self, seed: int, indices: Sequence[Any]) -> Any:
        seed_an_item(seed)
        if at_once := getattr(self._dataset, "__getitems__", None):
            return at_once(list(indices))
        return [self._dataset[index] for index in indices]


def _unchanged(value: Any) -> Any:
    return value


def seed_own_generators(source: Any, *key: int | str) -> None:
    """A loader or a sampler may have been given a generator, whose state no checkpoint holds."""
    for owner in (source, getattr(source, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seed_of(*key))


def seeded(source: Iterable[Any], device: torch.device, *key: int | str) -> Iterator[Any]:
    """The items of a loader or a sampler, which depend on the key, and not on what else has been drawn."""
    seed_own_generators(source, *key)
    with repeatable(device, *key):
        items = iter(source)
    for number in count():
        try:
            with repeatable(device, *key, number):
                item = next(items)
        except StopIteration:
            return
        yield item
