"""A batch, its micro-batches, and values over the whole global batch."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gan_common.messages import UserError
from gan_common.training.layout import Layout
from gan_common.training.place import Place, at, current_place
from gan_common.training.streams import Noise


class MicroBatch(SimpleNamespace):
    """The part of a batch that goes through the networks at once. It has an attribute for each stream."""


PerSample = Callable[[MicroBatch], Tensor]


class Batch:
    """This process's share of a global batch. `Step.batch` draws it, and `Player.turn` hands it out in micro-batches.

    `mean`, `sum` and `gather` give the same result on every process and on any layout, without gradients. Every
    process must call them, before or after a loop over micro-batches and not inside it.
    """

    def __init__(
        self, layout: Layout, key: tuple[int, ...], values: dict[str, Any], noises: Sequence[tuple[Tensor, Noise]]
    ) -> None:
        self.layout = layout
        self._key = key
        self._noises = noises
        self._parts = [(groups, self._cut(values, groups)) for groups in layout.micro_batches]

    def mean(self, per_sample: PerSample) -> Tensor:
        """The mean over the global batch.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        parts = self._compute(per_sample)
        return self._add_up(torch.stack([fraction * _inexact(rows).mean(0) for fraction, rows in parts]).sum(0))

    def sum(self, per_sample: PerSample) -> Tensor:
        """The sum over the global batch.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        return self._add_up(torch.stack([rows.sum(0) for _, rows in self._compute(per_sample)]).sum(0))

    def gather(self, per_sample: PerSample) -> Tensor:
        """The rows of the whole global batch, in the order that the stream `positions` numbers them.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        layout, parts = self.layout, [rows for _, rows in self._compute(per_sample)]
        if any(len(rows) % len(groups) for rows, groups in zip(parts, layout.micro_batches, strict=True)):
            raise UserError("batch.gather() needs a row for each sample. Don't reduce or filter them in the function.")
        own = torch.cat(parts)
        if layout.processes == 1:
            return own
        # Shares may be uneven, which all_gather can't handle, so each process fills in its rows of a sum.
        whole = own.new_zeros(len(own) // len(layout.share) * layout.groups, *own.shape[1:])
        whole[layout.rows(len(whole))] = own
        return self._add_up(whole)

    def visit(self, purpose: str, *, learns: bool = False) -> Generator[tuple[float, MicroBatch], None, None]:
        """Internal: each micro-batch with its fraction of the global batch, while the layers know its place."""
        for groups, micro in self._parts:
            tensors = [leaf for leaf in tree_leaves(vars(micro)) if isinstance(leaf, Tensor)]
            with at(Place((*self._key, purpose), groups, self.layout.group_size, tensors, learns)):
                yield len(groups) / self.layout.groups, micro

    def noise_behind(self, tensor: Tensor) -> Noise | None:
        """Internal: the stream of noise that `tensor` is a view of, if any."""
        address = tensor.untyped_storage().data_ptr()
        return next((noise for drawn, noise in self._noises if drawn.untyped_storage().data_ptr() == address), None)

    @torch.no_grad()
    def _compute(self, per_sample: PerSample) -> list[tuple[float, Tensor]]:
        if current_place() is not None and not self.layout.has_equal_micro_batch_counts:
            raise UserError(
                "A value over the global batch was asked for inside a loop over micro-batches. The processes have "
                "different numbers of those, and would wait for each other for ever. Ask before the loop."
            )
        with closing(self.visit("mean")) as parts:  # one purpose, so that all three see the same dropout masks
            computed = [(fraction, per_sample(micro)) for fraction, micro in parts]
        if computed[0][1].ndim == 0:
            raise UserError("The function gave one number for a whole micro-batch. Give a row for each sample.")
        return computed

    def _add_up(self, tensor: Tensor) -> Tensor:
        if self.layout.processes > 1:
            torch.distributed.all_reduce(tensor := tensor.contiguous())
        return tensor

    def _cut(self, values: dict[str, Any], groups: range) -> MicroBatch:
        share = self.layout.share

        def rows(tensor: Tensor) -> Tensor:
            per_group = len(tensor) // len(share)
            return tensor[(groups.start - share.start) * per_group : (groups.stop - share.start) * per_group]

        return MicroBatch(**tree_map_only(Tensor, rows, values))


def _inexact(values: Tensor) -> Tensor:
    """Counts and masks have no mean of their own type."""
    return values if values.is_floating_point() else values.to(torch.get_default_dtype())
