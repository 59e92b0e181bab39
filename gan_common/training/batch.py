"""A batch, its micro-batches, and values over the whole global batch."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import tree_leaves
from gan_common.training.context import PassContext, current_context
from gan_common.training.exact import NOTHING
from gan_common.training.grouping import Grouping, Work
from gan_common.training.layout import cut
from gan_common.training.passes import Pass, Totals
from gan_common.training.streams import Noise


class MicroBatch(SimpleNamespace):
    """The part of a batch that goes through the networks at once. It has an attribute for each stream."""


PerSample = Callable[[MicroBatch], Tensor]


class Batch:
    """This process's share of a global batch. `Step.batch` draws it, and `Player.turn` hands it out in micro-batches.

    `mean`, `sum`, `gather` and `gradients` give the same result on every process and on any layout, without a graph.
    Every process must call them, before or after a loop over micro-batches and not inside it.
    """

    def __init__(
        self,
        grouping: Grouping,
        key: tuple[int, ...],
        micro_batches: Sequence[MicroBatch],
        noises: Sequence[tuple[Tensor, Noise]],
    ) -> None:
        self.scaler: torch.amp.GradScaler | None = None  # of the player whose turn it is
        self.turns = 0  # that have begun on it
        self.layout, self.micro_batches = grouping.layout, micro_batches
        self._grouping, self._key, self._noises = grouping, key, noises
        self._by_groups = dict(zip(self.layout.micro_batches, micro_batches, strict=True))
        self._before: dict[range, dict[str, Any]] = {}  # their attributes before a pass, which the script may replace

    def mean(self, per_sample: PerSample) -> Tensor:
        """The mean over the global batch.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        return self._add_up(per_sample, lambda groups, rows: len(groups) / self.layout.groups * _inexact(rows).mean(0))

    def sum(self, per_sample: PerSample) -> Tensor:
        """The sum over the global batch.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        return self._add_up(per_sample, lambda groups, rows: rows.sum(0))

    def gather(self, per_sample: PerSample) -> Tensor:
        """The rows of the whole global batch, in the order that the stream `positions` numbers them.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        layout, parts = self.layout, list[Tensor]()

        def whole(groups: range, rows: Tensor) -> Tensor | None:
            """Shares may be uneven, which all_gather can't handle, so each process fills in its rows of a sum."""
            if len(rows) % len(groups):
                raise UserError(
                    "batch.gather() needs a row for each sample. Don't reduce or filter them in the function."
                )
            parts.append(rows)
            if groups.stop < layout.share.stop:
                return None
            own, parts[:] = torch.cat(parts), []
            if layout.processes == 1:
                return own
            everyones = own.new_full((len(own) // len(layout.share) * layout.groups, *own.shape[1:]), NOTHING)
            everyones[layout.rows(len(everyones))] = own
            return everyones

        return self._add_up(per_sample, whole)

    def gradients(self, losses: Callable[[MicroBatch], Sequence[Tensor]], parameter: Tensor) -> list[Tensor]:
        """The gradient of each of some losses over the global batch, such as an adaptive weight compares.

        Call it in a turn, before the loop over micro-batches. It costs a forward pass, and changes no `.grad`, running
        statistic or log. If fp16 overflows, that gradient is all NaN, so an update that depends on it is skipped and
        the loss scale falls.

        Args:
            losses: A function from a micro-batch to a list of losses, each a mean over its samples.
            parameter: A parameter of the player whose turn it is.
        """
        if self.scaler is None or not parameter.requires_grad:
            raise UserError("Call batch.gradients() in a player's turn, with a parameter that learns in that turn.")
        scale = self.scaler.scale(parameter.new_ones(()))  # or small gradients would vanish in fp16

        def gradients(groups: range, micro: MicroBatch) -> list[Tensor]:
            return [_gradient(loss, parameter, len(groups) / self.layout.groups * scale) for loss in losses(micro)]

        # A compiled graph allows only one backward pass.
        with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            totals = self._totals(gradients)
        return [(each / scale).where(each.isfinite().all(), torch.nan) for each in totals]

    def run(self, purpose: str, work: Work) -> Generator[Any, None, Totals]:
        """Internal: `Grouping.run` on this batch."""
        if current_context() is not None:
            raise UserError(
                "A value over the global batch was asked for inside a loop over micro-batches. The processes may have "
                "different numbers of those, and would wait for each other for ever. Ask before the loop."
            )
        self._before = {groups: dict(vars(micro)) for groups, micro in self._by_groups.items()}
        return self._grouping.run(purpose, work, [tensor for each in self.micro_batches for tensor in _tensors(each)])

    def visit(
        self, a_pass: Pass, name: str, *, learns: bool = False
    ) -> Generator[tuple[range, MicroBatch], None, None]:
        """Internal: each micro-batch of a pass with its groups, while the layers know its place."""
        for groups in a_pass.parts:
            if groups in self._before:
                micro = MicroBatch(**self._before[groups])
            else:
                around = next(each for each in self.layout.micro_batches if groups.start in each)
                micro = MicroBatch(**cut(self._before[around], around, groups))
            if not a_pass.is_trial:
                self._by_groups[groups] = micro
            context = PassContext((*self._key, name), groups, self.layout.group_size, _tensors(micro), learns)
            context.micro, context.is_trial, context.turn = micro, a_pass.is_trial, self.turns if learns else 0
            with a_pass.micro_batch(context):
                yield groups, micro

    def noise_behind(self, tensor: Tensor) -> Noise | None:
        """Internal: the stream of noise that `tensor` is a view of, if any."""
        address = tensor.untyped_storage().data_ptr()
        return next((noise for drawn, noise in self._noises if drawn.untyped_storage().data_ptr() == address), None)

    def _totals(self, terms: Callable[[range, MicroBatch], Sequence[Tensor]]) -> list[Tensor]:
        totals: Totals = {}

        def work(a_pass: Pass) -> Iterator[None]:
            with closing(self.visit(a_pass, "mean")) as parts:  # one name, so that all see the same random numbers
                for groups, micro in parts:
                    a_pass.add("result", dict(enumerate(terms(groups, micro))))
            yield from ()

        def run() -> Iterator[None]:
            totals.update((yield from self.run("a value over the global batch", work)))

        with self._grouping.naming_the_group():
            list(run())
        return list(totals["result"].values())

    @torch.no_grad()
    def _add_up(self, per_sample: PerSample, reduce: Callable[[range, Tensor], Tensor | None]) -> Tensor:
        dtypes = []

        def terms(groups: range, micro: MicroBatch) -> list[Tensor]:
            if (rows := per_sample(micro)).ndim == 0:
                raise UserError("The function gave one number for a whole micro-batch. Give a row for each sample.")
            if (term := reduce(groups, rows)) is None:
                return []
            dtypes.append(term.dtype)
            return [(term.float() if term.dtype in (torch.float16, torch.bfloat16) else term).contiguous()]

        return self._totals(terms)[0].to(dtypes[0])


def _tensors(micro: MicroBatch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(vars(micro)) if isinstance(leaf, Tensor)]


def _gradient(loss: Tensor, parameter: Tensor, weight: Tensor) -> Tensor:
    if loss.ndim:
        raise UserError("batch.gradients() needs a list of losses, each one number: a mean over the micro-batch.")
    gradient = None
    if loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss * weight, parameter, retain_graph=True, allow_unused=True)
    if gradient is None:
        raise UserError(
            "A loss given to batch.gradients() does not depend on the parameter. Look for a stray detach()."
        )
    return gradient.clone(memory_format=torch.contiguous_format)


def _inexact(values: Tensor) -> Tensor:
    """Counts and masks have no mean of their own type."""
    return values if values.is_floating_point() else values.to(torch.get_default_dtype())
