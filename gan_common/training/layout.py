"""Dividing a global batch among processes and micro-batches.

A batch of 64 with BatchNorm over groups of 8 is 8 groups. Three processes get 3, 3 and 2 of them. With two accumulation
steps, their micro-batches have 2 + 1, 2 + 1 and 1 + 1 groups. A group is never split.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gan_common._internal.messages import UserError, say, words
from gan_common._internal.precision import best_low_precision


@dataclass(frozen=True)
class Layout:
    """One process's view of the global batch, which is a row of groups that are never split.

    In a loader's batch the last group may be short, and there may be fewer groups than processes.
    """

    batch_size: int
    group_size: int = 1
    processes: int = 1
    rank: int = 0
    accumulation_steps: int = 1
    is_exact: bool = False

    def require_whole_groups(self) -> None:
        if self.batch_size % self.group_size:
            raise UserError(
                f"{words().batch_size} {self.batch_size} does not divide into groups of {self.group_size}, the samples "
                f"that the networks' layers take statistics over.\nUse a multiple of {self.group_size}, or "
                f"{words().group_size} {' or '.join(map(str, divisors(self.batch_size)))}."
            )

    def require_a_group_for_each_process(self) -> None:
        if self.processes > self.groups:
            sizes = [size for size in divisors(self.batch_size) if size * self.processes <= self.batch_size]
            fixes = [f"at most {self.groups} processes", f"{words().batch_size} {self.processes * self.group_size}"]
            fixes += [f"{words().group_size} {size}" for size in sizes[-1:]]
            raise UserError(
                f"{self.processes} processes can't share a batch of {self.batch_size}: it splits into "
                f"{self.groups} group(s) of {self.group_size} and no further.\n"
                f"Use {', or '.join(fixes)}. Fewer processes give the same run; the other changes give another."
            )

    @cached_property
    def groups(self) -> int:
        """One sample that is left over joins the group before it, because BatchNorm can't take it alone."""
        whole, left_over = divmod(self.batch_size, self.group_size)
        return max(whole + (left_over > 1), 1)

    @cached_property
    def share(self) -> range:
        """The groups that this process computes."""
        return self.share_of(self.rank)

    def share_of(self, rank: int) -> range:
        return split(range(self.groups), self.processes)[rank]

    @cached_property
    def single_groups(self) -> list[range]:
        return [range(group, group + 1) for group in self.share]

    @cached_property
    def micro_batches(self) -> list[range]:
        """Where groups may be joined. That takes groups of one size."""
        if self.is_exact or len(self.share) <= self.accumulation_steps:
            return self.single_groups
        *parts, last = split(self.share, self.accumulation_steps)
        is_even = self.samples_in(last) == len(last) * self.group_size
        return [*parts, last] if is_even or len(last) == 1 else [*parts, last[:-1], last[-1:]]

    def samples_in(self, groups: range) -> int:
        return self._edge(groups.stop) - self._edge(groups.start)

    def fraction(self, groups: range) -> float:
        """Their weight in a mean over the global batch."""
        return self.samples_in(groups) / self.batch_size

    def _edge(self, group: int) -> int:
        return group * self.group_size if group < self.groups else self.batch_size

    def say_if_accumulation_is_limited(self) -> None:
        if len(self.share) < self.accumulation_steps and not self.is_exact:
            shares = self.processes * self.accumulation_steps
            sizes = [size for size in divisors(self.batch_size) if size * shares <= self.batch_size]
            smaller = f" {words().group_size} {sizes[-1]} allows that many, and is another recipe." if sizes else ""
            say(
                f"The batch is split into fewer parts than {words().accumulation_steps} {self.accumulation_steps}, "
                f"because a group of {self.group_size} can't be split. The run is the same.{smaller}"
            )

    def memory_advice(self, parts: list[range]) -> str:
        if (at_once := max(map(len, parts))) > 1:
            most = math.ceil(self.groups / self.processes)  # groups on any one process
            steps = math.ceil(most / (at_once // 2))
            return (
                f"Use {words().accumulation_steps} {steps} (at most {most}). The run will be the same, and can be "
                "continued."
            )
        smaller_group = f"a smaller {words().group_size}, " if self.group_size > 1 else ""
        return (
            f"A micro-batch is one group of {self.group_size} already, so the batch can't be split further.\nTry "
            f"{words().mixed_precision} {best_low_precision()}, or change the recipe: {smaller_group}smaller networks "
            "or images."
        )

    def rows(self, batch_size: int, groups: range | None = None) -> slice:
        """The rows in some groups, by default this process's, of a stream with `batch_size` in the global batch."""
        groups = self.share if groups is None else groups
        if batch_size == self.batch_size:
            return slice(self._edge(groups.start), self._edge(groups.stop))
        per_group, remainder = divmod(batch_size, self.groups)
        if remainder or per_group < 1:
            fits = [count * self.groups for count in (per_group, per_group + 1) if count > 0]
            raise UserError(
                f"A source's batch of {batch_size} can't be spread evenly over the {self.groups} groups of the "
                f"global batch. Use {' or '.join(map(str, fits))}."
            )
        return slice(groups.start * per_group, groups.stop * per_group)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def split(groups: range, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, longest first."""
    size, extra = divmod(len(groups), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [groups[start:stop] for start, stop in pairwise(edges)]
