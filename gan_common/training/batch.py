"""A batch, its micro-batches, and values over the whole global batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from gan_common._internal.messages import UserError
from gan_common.training.context import PassContext, current_context
from gan_common.training.grouping import Grouping, Work
from gan_common.training.layout import Layout
from gan_common.training.passes import Pass, Totals
from gan_common.training.sums import NOTHING

PerSample = Callable[[Any], Tensor]


class Batch(ABC):
    """This process's share of a global batch, which `Player.turn` hands out in micro-batches. Its `len` is global.

    `mean`, `sum`, `gather` and `gradients` give the same result on every process and on any layout, without a graph.
    Every process must call them, before or after a loop over micro-batches and not inside it.
    """

    def __init__(self, grouping: Grouping, key: tuple[int, ...], layout: Layout) -> None:
        self.scaler: torch.amp.GradScaler | None = None  # of the player whose turn it is
        self.turns = 0  # that have begun on it
        self.layout, self._grouping, self._key = layout, grouping, key

    def __len__(self) -> int:
        return self.layout.batch_size

    def __getitem__(self, key: Any) -> Any:
        raise UserError("A batch has only its len(). Unpack it in a turn: `for images, labels in D.turn(batch):`.")

    def mean(self, per_sample: PerSample) -> Tensor:
        """The mean over the global batch.

        Args:
            per_sample: A function from a micro-batch to a tensor with a row for each of its samples.
        """
        return self._add_up(per_sample, lambda groups, rows: self.layout.fraction(groups) * _inexact(rows).mean(0))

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
            everyones = own.new_full((len(own) * len(self) // layout.samples_in(layout.share), *own.shape[1:]), NOTHING)
            everyones[layout.rows(len(everyones))] = own
            return everyones

        return self._add_up(per_sample, whole)

    def gradients(self, losses: Callable[[Any], Sequence[Tensor]], parameter: Tensor) -> list[Tensor]:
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

        def gradients(groups: range, micro: Any) -> list[Tensor]:
            return [_gradient(loss, parameter, self.layout.fraction(groups) * scale) for loss in losses(micro)]

        # A compiled graph allows only one backward pass.
        with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            totals = self._totals(gradients)
        return [(total / scale).where(total.isfinite().all(), torch.nan) for total in totals]

    def run(self, purpose: str, work: Work) -> Generator[Any, None, Totals]:
        """Internal: `Grouping.run` on this batch."""
        if current_context() is not None:
            raise UserError(
                "A value over the global batch was asked for inside a loop over micro-batches. The processes may have "
                "different numbers of those, and would wait for each other for ever. Ask before the loop."
            )
        self._grouping.layout = self.layout
        return self._grouping.run(purpose, work, _tensors(self._begin_a_run()))

    def visit(self, a_pass: Pass, name: str, *, learns: bool = False) -> Generator[tuple[range, Any], None, None]:
        """Internal: each micro-batch of a pass with its groups, while the layers know its place."""
        for groups in a_pass.parts:
            micro, leaves = self._micro_batch(groups, a_pass.is_trial)
            context = PassContext((*self._key, name), groups, self.layout.group_size, _tensors(leaves), learns)
            context.micro, context.weights = micro, a_pass.weights
            context.is_trial, context.turn = a_pass.is_trial, self.turns if learns else 0
            with a_pass.micro_batch(context):
                yield groups, micro

    @abstractmethod
    def _begin_a_run(self) -> list[Any]:
        """Returns the leaves of this process's share."""

    @abstractmethod
    def _micro_batch(self, groups: range, is_trial: bool) -> tuple[Any, list[Any]]:
        """What the script gets for some groups, in containers that no other pass has changed, and its leaves."""

    def _totals(self, terms: Callable[[range, Any], Sequence[Tensor]]) -> list[Tensor]:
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

        def terms(groups: range, micro: Any) -> list[Tensor]:
            if (rows := per_sample(micro)).ndim == 0:
                raise UserError("The function gave one number for a whole micro-batch. Give a row for each sample.")
            if (term := reduce(groups, rows)) is None:
                return []
            dtypes.append(term.dtype)
            return [(term.float() if term.dtype in (torch.float16, torch.bfloat16) else term).contiguous()]

        (total,) = self._totals(terms)
        return total.to(dtypes[0]) if dtypes else total  # a short batch may leave a process idle


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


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
