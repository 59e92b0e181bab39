"""An epoch of a script's own loaders, as global batches of which each process keeps its share."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import partial
from inspect import GEN_CREATED, getgeneratorstate, isgenerator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from gan_common._internal.digests import state_digest
from gan_common._internal.messages import UserError
from gan_common._internal.private_names import tree_leaves, tree_map_only
from gan_common._internal.processes import from_all
from gan_common.training.batch import Batch
from gan_common.training.columns import cannot_cut, columns_of, first_array, map_columns
from gan_common.training.grouping import Grouping
from gan_common.training.layout import Layout
from gan_common.training.loading import Order, OrderedLoader, seeded
from gan_common.training.randomness import require_repeated, seed_of

_OPTIONS = (
    "num_workers", "worker_init_fn", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor",
    "persistent_workers",
)  # fmt: skip


class Share:
    """This process's rows of one loader's batch, on the device. `value` is the global batch, or else those rows."""

    def __init__(self, value: Any, layout: Layout, is_whole: bool, device: torch.device) -> None:
        self.layout, self._value, self._device = layout, value, device
        self._own = layout.rows(layout.batch_size)
        self._rows = layout.batch_size if is_whole else layout.samples_in(layout.share)
        if layout.groups == 1:  # nothing is cut, so any structure will do
            own = [value]
        else:
            own = [column[self._own] if is_whole else column for column in columns_of(value, self._rows)]
        self.columns = tree_map_only(Tensor, self._on_the_device, own)

    def cut(self, groups: range) -> tuple[Any, list[Any]]:
        """Some groups in the loader's own structure, and the columns in that."""
        if self.layout.groups == 1:
            return send_to_device(self.columns[0], self._device), self.columns
        rows = self.layout.rows(self.layout.batch_size, groups)
        columns = [column[rows.start - self._own.start : rows.stop - self._own.start] for column in self.columns]
        remaining = iter(columns)
        return map_columns(lambda _: next(remaining), self._value, self._rows), columns

    def _on_the_device(self, tensor: Tensor) -> Tensor:
        dtype = torch.get_default_dtype() if tensor.dtype == torch.float32 else tensor.dtype  # check_layout's is wider
        return tensor.to(self._device, dtype, non_blocking=self._device.type == "cuda")


class LoadedBatch(Batch):
    """A batch of one or more loaders."""

    def __init__(self, grouping: Grouping, key: tuple[int, ...], shares: Sequence[Share]) -> None:
        super().__init__(grouping, key, shares[0].layout)
        self._shares = shares

    def _micro_batch(self, groups: range, is_trial: bool) -> tuple[Any, list[Any]]:
        values, columns = zip(*(share.cut(groups) for share in self._shares), strict=True)
        return values if values[1:] else values[0], tree_leaves(columns)

    def _begin_a_run(self) -> list[Any]:
        return tree_leaves([share.columns for share in self._shares])


class Epochs:
    """Reads one loader. Of a plain `DataLoader` it takes the order and the options, and does the loading itself."""

    def __init__(self, loader: Iterable[Any], layout: Layout, device: torch.device) -> None:
        self.loader, self._layout, self._device = loader, layout, device
        self._ordered: OrderedLoader | None = None
        self._batches: Iterable[Any] = loader  # of indices, or else of data
        if isinstance(loader, DataLoaderStateMixin):
            raise UserError("players.batches() deals out the batches itself. Leave out accelerator.prepare(loader).")
        if isinstance(loader, Iterator) and not (isgenerator(loader) and getgeneratorstate(loader) == GEN_CREATED):
            raise UserError(
                f"A {type(loader).__name__} goes on where it was, so a resumed run would see other batches.\n"
                "Give players.batches() the loaders themselves, side by side and without zip(), islice() or iter()."
            )
        is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        source: Any = loader
        if is_plain and source.batch_sampler is not None and not isinstance(source.dataset, IterableDataset):
            options = {name: getattr(loader, name) for name in _OPTIONS}
            self._ordered = OrderedLoader(source.dataset, source.collate_fn, **options)
            self._batches = source.batch_sampler
        # Any other function may look at the whole batch, as padding does.
        self._loads_all = not self._ordered or source.collate_fn is not default_collate
        self._is_new = True

    def read(self, key: tuple[int | str, ...], start: int) -> Iterator[Share]:
        """The batches of the epoch that the key stands for, from the one numbered `start`."""
        is_new, self._is_new = self._is_new, False
        batches = partial(seeded, self._batches, self._device, *key)
        if is_new and not isinstance(self._batches, Iterator):  # which can be read only once
            what = "The sampler" if self._ordered else "The loader"
            require_repeated(what, next(batches(), None), next(batches(), None))
        remaining: Iterator[tuple[int, Any]] = islice(enumerate(batches()), start, None)
        if first := next(remaining, None):
            remaining = chain([first], remaining)
        if is_new:
            _require_the_same_everywhere(first)
        if self._ordered is None:
            return (self._share_of_all(value, 0) for _, value in remaining)
        orders = (self._order(key, number, indices, is_new and number == start) for number, indices in remaining)
        return (self._share(value, size) for size, value in self._ordered.load(orders))

    def _order(self, key: tuple[int | str, ...], number: int, indices: Sequence[Any], is_first: bool) -> Order:
        size, layout = len(indices), replace(self._layout, batch_size=len(indices))
        runs = [indices] if self._loads_all else [indices[layout.rows(size, group)] for group in layout.single_groups]
        first = 0 if self._loads_all else layout.share.start
        seeds = [seed_of(*key, number, group) for group in range(first, first + len(runs))]
        return Order(list(zip(seeds, runs, strict=True)), is_first or number.bit_count() == 1, size)

    def _share(self, value: Any, size: int) -> Share:
        if self._loads_all:
            return self._share_of_all(value, size)
        return Share(value, replace(self._layout, batch_size=size), False, self._device)

    def _share_of_all(self, value: Any, items: int) -> Share:
        """`items` is the number that were collated, or 0 if that is unknown. The function may have dropped some."""
        array = first_array(value)
        if items and (items <= self._layout.group_size or _has_rows(value, items)):
            rows = items
        elif array is None:
            raise UserError("A batch holds no tensor or array, so its size is unknown. Give a DataLoader.")
        elif array.shape[1:2] == (items,):
            raise cannot_cut(array, items)
        else:
            rows = len(array)
        return Share(value, replace(self._layout, batch_size=rows), True, self._device)


def _has_rows(value: Any, rows: int) -> bool:
    try:
        return bool(columns_of(value, rows))
    except UserError:
        return False


def _require_the_same_everywhere(value: Any) -> None:
    known = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor | np.ndarray | int | str)]
    if len(set(from_all(state_digest(known)))) > 1:
        raise UserError(
            "The loader gives each process other batches, and it must give all of them the global batch.\n"
            "Leave out DistributedSampler and any other split by rank: players.batches() deals the batches out."
        )


def side_by_side(loaders: Sequence[Any], layout: Layout) -> list[Layout]:
    """A layout for each loader, with the first one's number of groups, so that each group holds a part of all."""
    sizes: list[Any] = [getattr(loader, "batch_size", None) for loader in loaders]
    if not loaders[1:]:
        if sizes[0]:
            replace(layout, batch_size=sizes[0]).require_a_group_for_each_process()
        return [layout]
    if not all(sizes) or not all(isinstance(loader, DataLoader) for loader in loaders):
        raise UserError("Of several loaders, each must be a DataLoader with a batch_size.")
    lengths = {loader: len(loader.sampler) for loader in loaders if isinstance(loader.sampler, Sized)}
    batches = min((len(loader) for loader in lengths), default=0)
    for number, loader in enumerate(loaders, 1):
        if lengths.get(loader, math.inf) < batches * loader.batch_size:
            raise UserError(
                f"Loader {number} ends in a short batch, which can't be spread evenly over the others' groups. "
                "Give it drop_last=True."
            )
    layout = replace(layout, batch_size=sizes[0], group_size=min(layout.group_size, sizes[0]))
    layout.require_whole_groups()
    layout.require_a_group_for_each_process()
    return [replace(layout, group_size=layout.rows(size, range(1)).stop) for size in sizes]
