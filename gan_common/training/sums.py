"""Sums over the micro-batches of all processes."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gan_common._internal.private_names import foreach_copy_
from gan_common._internal.processes import from_all_hosts
from gan_common.training.exact import PairwiseSum, add_across_processes, in_memory_order, joined
from gan_common.training.layout import Layout


class GlobalSum:
    """Adds up named tensors. It takes them over, and writes the sums into them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._tree = PairwiseSum(layout.share.start if layout.is_exact else 0)

    def add(self, terms: Mapping[Any, Tensor]) -> None:
        """Call it once for each micro-batch, in order."""
        self._tree.add(dict(terms))
        if not self._layout.is_exact:
            self._tree.collapse()

    def own(self) -> dict[Any, Tensor]:
        """This process's part."""
        totals, *others = self._tree.sums()
        for terms in others:
            totals = totals | {name: totals[name] + each if name in totals else each for name, each in terms.items()}
        return totals

    def total(self, note: Any, device: torch.device) -> tuple[dict[Any, Tensor], list[Any]]:
        """Every process must call it. Each one's `note` goes along, and all of those come back.

        A process may lack a name, as when none of its samples has used a parameter. One that all lack has no total.
        """
        if self._layout.processes == 1:
            return self._tree.collapse(), [note]
        branches = self._tree.sums()
        totals = {name: each for terms in branches for name, each in terms.items()}
        outline = {name: (each.shape, each.stride(), each.dtype) for name, each in sorted(totals.items())}
        outlines, notes = zip(*from_all_hosts((outline, note)), strict=True)
        for theirs in outlines:
            for name in theirs.keys() - totals.keys():
                shape, strides, dtype = theirs[name]
                totals[name] = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        totals = dict(sorted(totals.items()))
        for dtype in dict.fromkeys(each.dtype for each in totals.values()):
            flat = {key: in_memory_order(each) for key, each in totals.items() if each.dtype == dtype}
            if self._layout.is_exact:
                total = add_across_processes([joined(terms, flat) for terms in branches], self._layout)
            else:
                dist.all_reduce(total := torch.cat(list(flat.values())))
            foreach_copy_(list(flat.values()), total.split([len(each) for each in flat.values()]))
        return totals, list(notes)
