"""--exact: the same bits on any layout. It needs three things.

1. Groups are never joined, so the micro-batches are the same on every layout.
2. They are added up in one order, because (a + b) + c and a + (b + c) round differently. The order is that of a binary
   tree, ((0 + 1) + (2 + 3)) + (4 + 5). Each process adds up the whole branches in its share, and they finish the tree
   together.
3. Each operation rounds alike every time: one thread, repeatable kernels, and one kind of device. The run
   sees to that, in run/arithmetic.py.
"""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gan_common.training.layout import Layout
from gan_common.training.sums import NOTHING, GlobalSum, in_memory_order, plus


class ExactSum(GlobalSum):
    """Each term is one group's."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._tree = PairwiseSum(layout.share.start)

    def add(self, terms: Mapping[Any, Tensor]) -> None:
        self._tree.add(dict(terms))

    def own(self) -> dict[Any, Tensor]:
        if self._layout.processes == 1:
            return self._tree.collapse()
        totals, *others = self._tree.sums()  # which stay apart until the processes finish the tree
        for terms in others:
            totals = totals | {name: totals[name] + term if name in totals else term for name, term in terms.items()}
        return totals

    def _over_processes(self, flat: dict[Any, Tensor]) -> Tensor:
        return add_across_processes([_joined(terms, flat) for terms in self._tree.sums()], self._layout)

    def _room_for_totals(self) -> dict[Any, Tensor]:
        return {name: term for terms in self._tree.sums() for name, term in terms.items()}


class PairwiseSum:
    """Adds terms up in the order of the tree. Two neighbouring branches of equal size are joined as soon as it can."""

    def __init__(self, first_leaf: int) -> None:
        self.branches: list[tuple[int, dict[Any, Tensor]]] = []  # the number of leaves in each, and their sum
        self._next_leaf = first_leaf

    def add(self, terms: dict[Any, Tensor], leaves: int = 1) -> None:
        self._next_leaf += leaves
        while self.branches and self.branches[-1][0] == leaves and self._next_leaf % (2 * leaves) == 0:
            leaves, terms = 2 * leaves, plus(self.branches.pop()[1], terms)
        self.branches.append((leaves, terms))

    def sums(self) -> list[dict[Any, Tensor]]:
        return [terms for _, terms in self.branches]

    def collapse(self) -> dict[Any, Tensor]:
        while len(self.branches) > 1:
            (left_leaves, left), (right_leaves, right) = self.branches[-2:]
            self.branches[-2:] = [(left_leaves + right_leaves, plus(left, right))]
        return self.branches[0][1]


def add_across_processes(branches: list[Tensor], layout: Layout) -> Tensor:
    """Finish the tree. Each process adds up one stretch of all branches, which sends as much as an all-reduce."""
    processes, length = layout.processes, len(branches[0])
    stretch = math.ceil(length / processes)
    if padding := processes * stretch - length:
        branches = [torch.cat([branch, branch.new_zeros(padding)]) for branch in branches]
    sent = torch.stack([branch.view(processes, stretch) for branch in branches], 1) if branches[1:] else branches[0]
    sizes = [_branch_sizes(layout.share_of(rank)) for rank in range(processes)]
    received = sent.new_empty(sum(map(len, sizes)), stretch)
    dist.all_to_all_single(received, sent.view(-1, stretch), list(map(len, sizes)), [len(branches)] * processes)
    tree = PairwiseSum(0)
    for leaves, branch in zip(chain.from_iterable(sizes), received, strict=True):
        tree.add({0: branch}, leaves)
    total = branches[0]
    dist.all_gather(list(total.view(processes, stretch)), tree.collapse()[0])
    return total[:length]


def _branch_sizes(leaves: range) -> list[int]:
    tree = PairwiseSum(leaves.start)
    for _ in leaves:
        tree.add({})
    return [size for size, _ in tree.branches]


def _joined(terms: dict[Any, Tensor], like: dict[Any, Tensor]) -> Tensor:
    return torch.cat(
        [
            in_memory_order(terms[key]) if key in terms else torch.full_like(tensor, NOTHING)
            for key, tensor in like.items()
        ]
    )
