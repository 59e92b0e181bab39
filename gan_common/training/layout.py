"""Dividing a global batch among processes and micro-batches.

A batch of 64 with BatchNorm over groups of 8 is 8 groups. Three processes get 3, 3 and 2 of them. With two accumulation
steps, their micro-batches have 2 + 1, 2 + 1 and 1 + 1 groups. A group is never split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from torch import Tensor

from gan_common._internal.machine import best_low_precision
from gan_common._internal.messages import UserError
from gan_common._internal.private_names import tree_map_only


@dataclass(frozen=True)
class Layout:
    """One process's view of the global batch, which is a row of equal groups that are never split."""

    batch_size: int
    group_size: int = 1
    processes: int = 1
    rank: int = 0
    accumulation_steps: int = 1
    is_exact: bool = False

    def __post_init__(self) -> None:
        if self.batch_size % self.group_size:
            sizes = _divisors(self.batch_size)
            raise UserError(
                f"--batch-size {self.batch_size} does not divide into groups of {self.group_size}, the samples that "
                "the networks' layers take statistics over.\n"
                f"Use a multiple of {self.group_size}, or --norm-group {' or '.join(map(str, sizes))}."
            )
        if self.processes > self.groups:
            sizes = _divisors(self.batch_size)
            fixes = [f"at most {self.groups} processes", f"--batch-size {self.processes * self.group_size}"]
            fixes += [f"--norm-group {size}" for size in sizes if size * self.processes <= self.batch_size][-1:]
            raise UserError(
                f"{self.processes} processes can't share a batch of {self.batch_size}: it splits into "
                f"{self.groups} group(s) of {self.group_size} and no further.\n"
                f"Use {', or '.join(fixes)}. Fewer processes give the same run; the other changes give another."
            )

    @property
    def groups(self) -> int:
        return self.batch_size // self.group_size

    @cached_property
    def share(self) -> range:
        """The groups that this process computes."""
        return self.share_of(self.rank)

    def share_of(self, rank: int) -> range:
        return split(range(self.groups), self.processes)[rank]

    @cached_property
    def single_groups(self) -> list[range]:
        return split(self.share, len(self.share))

    @cached_property
    def micro_batches(self) -> list[range]:
        """Where groups may be joined."""
        return split(self.share, len(self.share) if self.is_exact else min(self.accumulation_steps, len(self.share)))

    def memory_advice(self, parts: list[range]) -> str:
        if (at_once := max(map(len, parts))) > 1:
            most = math.ceil(self.groups / self.processes)  # groups on any one process
            steps = math.ceil(most / (at_once // 2))
            return f"Use --accumulation-steps {steps} (at most {most}). The run will be the same, and can be continued."
        smaller_group = "a smaller --norm-group, " if self.group_size > 1 else ""
        return (
            f"A micro-batch is one group of {self.group_size} already, so the batch can't be split further.\n"
            f"Try --mixed-precision {best_low_precision()}, or change the recipe: {smaller_group}smaller networks or "
            "images."
        )

    def rows(self, batch_size: int, groups: range | None = None) -> slice:
        """The rows in some groups, by default this process's, of a stream with `batch_size` in the global batch."""
        per_group, remainder = divmod(batch_size, self.groups)
        if remainder or per_group < 1:
            fits = [count * self.groups for count in (per_group, per_group + 1) if count > 0]
            raise UserError(
                f"A source's batch of {batch_size} can't be spread evenly over the {self.groups} groups of the "
                f"global batch. Use {' or '.join(map(str, fits))}."
            )
        groups = groups or self.share
        return slice(groups.start * per_group, groups.stop * per_group)


def cut(values: Any, whole: range, part: range) -> Any:
    """Of tensors that hold some groups, the rows in a part of those."""

    def rows(tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            return tensor
        per_group = len(tensor) // len(whole)
        return tensor[(part.start - whole.start) * per_group : (part.stop - whole.start) * per_group]

    return tree_map_only(Tensor, rows, values)


def group_size_for(batch_size: int, norm_group: int, least: int) -> int:
    """`norm_group`, or the nearest smaller number that divides the batch. It is a multiple of `least`."""
    sizes = [each for each in _divisors(batch_size) if each % least == 0 and each <= norm_group] or [least]
    # Of a batch of 12, minibatch standard deviation takes groups of 4 and fails on groups of 6.
    return norm_group // 2 if norm_group not in sizes and norm_group / 2 in sizes else sizes[-1]


def group_for_sources(batch_size: int, source_sizes: Sequence[int], shares: int) -> int:
    """The smallest group of the main batch that can be joined by an equal part of each source's batch."""
    groups = math.gcd(batch_size, *source_sizes)
    if groups < min(shares, batch_size):
        unit = next(count for count in _divisors(batch_size) if count >= min(shares, batch_size))
        fitting = " ".join(str(max(round(size / unit), 1) * unit) for size in source_sizes)
        raise UserError(
            f"A batch of {batch_size} with source batches of {' '.join(map(str, source_sizes))} divides into only "
            f"{groups} equal group(s), and this layout has {shares} shares to fill.\n"
            f"Use source batch sizes such as {fitting}, or fewer processes and accumulation steps."
        )
    return batch_size // groups


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def split(groups: range, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, longest first."""
    each, extra = divmod(len(groups), parts)
    edges = [part * each + min(part, extra) for part in range(parts + 1)]
    return [groups[start:stop] for start, stop in pairwise(edges)]
