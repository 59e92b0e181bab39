"""Sums over the micro-batches of all processes."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gan_common._internal.private_names import foreach_add_, foreach_copy_
from gan_common._internal.processes import from_all_hosts
from gan_common.training.layout import Layout

NOTHING = -0.0  # adding it changes no bit of any number, whereas 0.0 would turn -0.0 into 0.0


class GlobalSum:
    """Adds up named tensors. It takes them over, and writes the sums into them."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._sums = layout, dict[Any, Tensor]()

    def add(self, terms: Mapping[Any, Tensor]) -> None:
        """Call it once for each micro-batch, in order."""
        self._sums = plus(self._sums, dict(terms))

    def own(self) -> dict[Any, Tensor]:
        """This process's part."""
        return self._sums

    def total(self, note: Any, device: torch.device) -> tuple[dict[Any, Tensor], list[Any]]:
        """Every process must call it. Each one's `note` goes along, and all of those come back.

        A process may lack a name, as when none of its samples has used a parameter. One that all lack has no total.
        """
        if self._layout.processes == 1:
            return self.own(), [note]
        totals = self._room_for_totals()
        outline = {name: (total.shape, total.stride(), total.dtype) for name, total in sorted(totals.items())}
        outlines, notes = zip(*from_all_hosts((outline, note)), strict=True)
        for theirs in outlines:
            for name in theirs.keys() - totals.keys():
                shape, strides, dtype = theirs[name]
                totals[name] = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        totals = dict(sorted(totals.items()))
        for dtype in dict.fromkeys(total.dtype for total in totals.values()):
            flat = {key: in_memory_order(total) for key, total in totals.items() if total.dtype == dtype}
            foreach_copy_(list(flat.values()), self._over_processes(flat).split([len(part) for part in flat.values()]))
        return totals, list(notes)

    def _room_for_totals(self) -> dict[Any, Tensor]:
        return self._sums

    def _over_processes(self, flat: dict[Any, Tensor]) -> Tensor:
        dist.all_reduce(total := torch.cat(list(flat.values())))
        return total


def plus(left: dict[Any, Tensor], right: dict[Any, Tensor]) -> dict[Any, Tensor]:
    if both := [key for key in left if key in right]:
        foreach_add_([left[key] for key in both], [right[key] for key in both])
    return right | left


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor. `flatten` would copy one that is channels-last."""
    return tensor.as_strided([tensor.numel()], [1])
