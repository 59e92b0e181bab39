"""--exact: the same bits on any layout. It needs three things.

1. Groups are never joined, so the micro-batches are the same on every layout.
2. They are added up in one order, because (a + b) + c and a + (b + c) round differently. The order is that of a binary
   tree, ((0 + 1) + (2 + 3)) + (4 + 5). Each process adds up the whole branches in its share, and they finish the tree
   together.
3. Each operation rounds alike every time: one thread, repeatable kernels, and one kind of device.
"""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor

from gan_common._internal.messages import UserError, say
from gan_common._internal.private_names import foreach_add_
from gan_common._internal.processes import from_all
from gan_common.training.layout import Layout

NOTHING = -0.0  # adding it changes no bit of any number, whereas 0.0 would turn -0.0 into 0.0


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Threads share a sum out among themselves, so their number decides how it rounds. Scores use NumPy's too."""
    from threadpoolctl import threadpool_limits

    _require_one_kind_of_device(device)
    if device.type == "cpu" and torch.get_num_threads() > 1:
        say("--exact computes on one thread in each process. To use more cores, launch more processes.")
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        # For the libraries that are not loaded yet.
        undo.enter_context(patch_environment(OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1, MKL_NUM_THREADS=1))
        if device.type != "cpu":
            undo.enter_context(repeatable_kernels(are_required=True))
        yield


@contextmanager
def repeatable_kernels(*, are_required: bool) -> Iterator[None]:
    """An operation that has no such kernel is an error if they are required, and otherwise gets a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=not are_required)
    yield
    torch.use_deterministic_algorithms(False)


def _require_one_kind_of_device(device: torch.device) -> None:
    if device.type == "mps":
        raise UserError("Apple's MPS has no repeatable kernels. Leave out --exact, or set ACCELERATE_USE_CPU=true.")
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    if len(kinds := sorted(set(from_all(f"{kind} with torch {torch.__version__}")))) > 1:
        raise UserError(
            f"--exact needs one kind of device, and the processes have {' and '.join(kinds)}.\n"
            "Launch on devices of one kind, or leave out --exact."
        )


class PairwiseSum:
    """Adds terms up in the order of the tree. Two neighbouring branches of equal size are joined as soon as it can."""

    def __init__(self, first_leaf: int) -> None:
        self.branches: list[tuple[int, dict[Any, Tensor]]] = []  # the number of leaves in each, and their sum
        self._next_leaf = first_leaf

    def add(self, terms: dict[Any, Tensor], leaves: int = 1) -> None:
        self._next_leaf += leaves
        while self.branches and self.branches[-1][0] == leaves and self._next_leaf % (2 * leaves) == 0:
            leaves, terms = 2 * leaves, _plus(self.branches.pop()[1], terms)
        self.branches.append((leaves, terms))

    def sums(self) -> list[dict[Any, Tensor]]:
        return [terms for _, terms in self.branches]

    def collapse(self) -> dict[Any, Tensor]:
        while len(self.branches) > 1:
            (left_leaves, left), (right_leaves, right) = self.branches[-2:]
            self.branches[-2:] = [(left_leaves + right_leaves, _plus(left, right))]
        return self.branches[0][1]


def _plus(left: dict[Any, Tensor], right: dict[Any, Tensor]) -> dict[Any, Tensor]:
    if both := [key for key in left if key in right]:
        foreach_add_([left[key] for key in both], [right[key] for key in both])
    return right | left


def add_across_processes(branches: list[Tensor], layout: Layout) -> Tensor:
    """Finish the tree. Each process adds up one stretch of all branches, which sends as much as an all-reduce."""
    processes, length = layout.processes, len(branches[0])
    stretch = math.ceil(length / processes)
    if padding := processes * stretch - length:
        branches = [torch.cat([each, each.new_zeros(padding)]) for each in branches]
    sent = torch.stack([each.view(processes, stretch) for each in branches], 1) if branches[1:] else branches[0]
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


def joined(terms: dict[Any, Tensor], like: dict[Any, Tensor]) -> Tensor:
    return torch.cat(
        [in_memory_order(terms[key]) if key in terms else torch.full_like(each, NOTHING) for key, each in like.items()]
    )


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor. `flatten` would copy one that is channels-last."""
    return tensor.as_strided([tensor.numel()], [1])
