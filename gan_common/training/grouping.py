"""A pass over a batch *is* its groups, one by one. They go through together only where that gives the same result.

Each group starts from generators that are seeded by its place, and from the state that the pass began with, so it
computes the same wherever it runs. A process finds out whether it may join its groups by making the pass both ways on
its real batch. It needs nobody's agreement, since both ways are the same run.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common._internal.messages import UserError, first_line, is_out_of_memory, say, warn, words
from gan_common._internal.private_names import times_changed
from gan_common.training import trials
from gan_common.training.layer_state import Place, Snapshot
from gan_common.training.layout import Layout, split
from gan_common.training.networks import is_known
from gan_common.training.passes import Pass, Totals
from gan_common.training.sums import GlobalSum

Work = Callable[[Pass], Iterator[Any]]  # goes through a pass's micro-batches, and may hand each out to the script


class Grouping:
    """How this process puts its groups through the networks."""

    layout: Layout  # of the latest batch

    def __init__(self, device: torch.device, accelerator: Accelerator | None = None) -> None:
        self.device, self._accelerator = device, accelerator
        self.reason = ""  # why it goes one group at a time, if it does
        self.networks: dict[str, nn.Module] = {}  # all that are tracked
        self.unknown: dict[str, nn.Module] = {}  # those with code that is neither torch's nor ours, or with state
        self.changing: set[Place] = set()  # what forward passes change
        self.frozen_for_the_turn: set[Tensor] = set()
        self.drawing_streams: set[str] = set()  # those that draw from a global generator
        self.kind_of_sum = GlobalSum  # an exact run has its own
        self.on_switch: list[Callable[[], None]] = []
        self.digests: Callable[[], Mapping[str, str]] = dict  # of the tracked objects that are no networks
        self.is_compiled = self._edits_batches = self._tries_groups = False
        self._doublings = 0  # of the step's number
        self._checked: set[str | int] = set()  # since then: the purposes of passes, and hashes of what they called
        self._first_numbers: dict[int, list[float]] = {}  # by that hash
        self._stages: set[tuple[Any, ...]] = set()  # that those numbers have been checked at

    def begin_step(self, number: int) -> None:
        """Everything is checked again at each power of two."""
        if number.bit_length() != self._doublings:
            self._doublings, self._checked = number.bit_length(), set()

    def is_due(self, purpose: str) -> bool:
        """Whether something is to be checked now. The next answer is no."""
        was_checked = purpose in self._checked
        self._checked.add(purpose)
        return not was_checked

    def add(self, name: str, network: nn.Module) -> None:
        self.networks[name] = network
        if not is_known(network):
            self.unknown[name] = network

    def note_changes(self, places: Iterable[Place]) -> None:
        if new := set(places) - self.changing:
            self.changing |= new
            layers = {layer for layer, _ in new}
            self.unknown |= {name: net for name, net in self.networks.items() if layers & set(net.modules())}

    @property
    def parts(self) -> list[range]:
        return self.layout.single_groups if self.reason else self.layout.micro_batches

    def switch(self, reason: str) -> None:
        """Go one group at a time from now on."""
        if self.reason:
            return
        before, self.reason = len(self.parts) if hasattr(self, "layout") else 0, reason
        for listener in self.on_switch:
            listener()
        if not before or before == len(self.parts):  # resumed, before any batch or with single groups anyway
            return
        say(
            f"Going one group of {self.layout.group_size} at a time{', uncompiled' if self.is_compiled else ''}, so "
            f"that the layout does not matter: {reason}.\n"
            f"That makes {len(self.parts)} passes in place of {before}. A larger {words().group_size} makes fewer, "
            "and a loss that should see the whole batch can use batch.mean() or batch.gather()."
        )
        self.is_compiled = False  # compiled code draws other numbers, and a CUDA graph serves one micro-batch

    def run(self, purpose: str, work: Work, batch: Sequence[Tensor]) -> Generator[Any, None, Totals]:
        """Do the work as often as the checks need, and return its sums over all processes. Each must call it."""
        is_due, versions = self.is_due(purpose), list(map(times_changed, batch))
        originals = [tensor.detach().clone() for tensor in batch] if is_due or self._edits_batches else []
        digests = self.digests() if is_due else None
        real = yield from self._attempt(work, self.parts, is_careful=is_due)
        self._edits_batches |= versions != list(map(times_changed, batch))

        def again(a_pass: Pass) -> Iterator[Any]:
            for tensor, original in zip(batch, originals if self._edits_batches else [], strict=False):
                tensor.data.copy_(original)
            return work(a_pass)

        if self.parts and (self._does_something_new(real) or is_due or real.obstacle):
            digests = digests or self.digests()
            if not is_due and (missed := real.start.changes(may_wait=True)):  # written through `.data`, on a GPU
                real.start.rewind(missed)
                real = yield from self._attempt(again, self.parts)
            if reason := (yield from self._check(purpose, again, real, digests)):
                self.switch(f"{purpose} {reason}")
                real = yield from self._attempt(again, self.parts)
        totals, changed, reasons = real.finish(self.reason)
        self.note_changes(map(real.start.place_of, changed))
        if reason := next(filter(None, reasons), ""):  # what one process has seen in its batch, another's may hold next
            self.switch(reason)
            self.reason = reason
        return totals

    @contextmanager
    def naming_the_group(self) -> Iterator[None]:
        """Explain the error of code that has just worked on a larger micro-batch."""
        try:
            yield
        except GeneratorExit:  # all that a plain `for` loop lets us see of an error
            if self._tries_groups:
                size, name = self.layout.group_size, words().group_size
                warn(f"The loop ended on one group of {size} samples. If it can't take so few, choose another {name}.")
            raise
        except Exception as error:
            if not self._tries_groups or isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"The code works on a whole micro-batch, and fails on one group of {self.layout.group_size} samples: "
                f"{first_line(error)}\nA batch is dealt out in such groups. "
                f"Choose a {words().group_size} that it can take."
            ) from error
        finally:
            self._tries_groups = False

    def _check(self, purpose: str, work: Work, real: Pass, digests: Mapping[str, str]) -> Generator[Any, None, str]:
        """Returns why the groups can't be joined, if they can't. Refuses work that no way of running would repeat."""
        groups, is_joint = self.layout.single_groups, real.is_joint
        is_mixed = self._accelerator is not None and self._accelerator.mixed_precision != "no"
        is_plain = self.device.type == "cpu" and not is_mixed
        gates = trials.opened_gates(self.unknown.values()) if is_joint else {}
        # Full precision takes twice the memory.
        parts = [piece for part in real.parts for piece in split(part, 2 if is_mixed and len(part) > 2 else 1)]

        def trial(parts: list[range], values: Mapping[Tensor, Tensor]) -> Generator[Any, None, trials.Results]:
            with trials.with_values(values), torch.profiler.record_function(trials.TITLE), ExitStack() as modes:
                if self.is_compiled:  # or each size would be compiled
                    modes.enter_context(torch.compiler.set_stance("force_eager"))
                if is_joint and self._accelerator:
                    modes.enter_context(trials.in_full_precision(self.networks.values(), self._accelerator))
                self._tries_groups = is_joint and parts is groups
                attempt = yield from self._attempt(work, parts, is_trial=True)
                self._tries_groups = False
                results = attempt.results()
            self._require_unchanged(digests)
            return results

        alone, suspects = (yield from trial(groups, gates)) if is_joint else real.results(), {}
        if is_joint and not real.obstacle:
            joint = real.results() if is_plain and not gates else (yield from trial(parts, gates))
            if not alone.get(trials.GRADIENT, torch.zeros(())).isfinite().all():
                self._checked.discard(purpose)  # nothing can be told from this batch
            if not (suspects := trials.gaps(joint, alone)):
                return ""
        if unrepeated := trials.gaps((yield from trial(groups, gates)), alone, 0 if is_plain else trials.OBVIOUS):
            raise _does_not_repeat(purpose, next(iter(unrepeated)))
        if suspects and max(suspects.values()) < trials.OBVIOUS:
            values = trials.nudged_weights(self.networks.values()) | gates
            nudged = (yield from trial(parts, values)), (yield from trial(groups, values))
            suspects = {name: gap for name, gap in suspects.items() if trials.is_repeated(name, (joint, alone), nudged)}
        for name, gap in suspects.items():
            by = f" by {gap:.1g}" if gap < 100 else ""
            return f"mixes the samples of a batch, or their random numbers ({name} changes{by} when groups are joined)"
        return real.obstacle

    def _attempt(
        self, work: Work, parts: list[range], *, is_careful: bool = True, is_trial: bool = False
    ) -> Generator[Any, None, Pass]:
        """Only a careful pass watches every network, copies the weights that learn, and may wait for the device."""
        networks = self.networks if is_careful else self.unknown
        parameters = [] if is_careful else [weight for network in networks.values() for weight in network.parameters()]
        not_copied = {weight for weight in parameters if weight.requires_grad or weight in self.frozen_for_the_turn}
        start = Snapshot(not_copied, self.changing, may_wait=is_careful)
        for name, network in networks.items():
            start.add(name, network)
        a_pass = Pass(parts, start, self.layout, self.kind_of_sum(self.layout), self.device, is_trial)
        yield from work(a_pass)
        return a_pass

    def _does_something_new(self, real: Pass) -> bool:
        """Whether it called another sequence of functions, or gave them a number at another stage, as in a fade."""
        known = len(self._checked) + len(self._stages)
        attributes = real.start.numbers_of(self.unknown)
        for joint in real.watched:
            numbers = joint.numbers + attributes
            self._checked.add(calls := hash((*joint.functions, len(numbers), real.is_joint)))
            first = self._first_numbers.setdefault(calls, numbers)
            if numbers != first:
                moved = [(place, number) for place, number in enumerate(numbers) if number != first[place]]
                self._stages |= {(calls, place, _stage_of(value)) for place, value in moved}
        return len(self._checked) + len(self._stages) > known

    def _require_unchanged(self, digests: Mapping[str, str]) -> None:
        for name, now in self.digests().items():
            if now != digests[name]:
                raise UserError(
                    f"{name} changes inside a loop over micro-batches, so it would depend on the layout.\n"
                    "Update it after the loop, from batch.mean() or player.logged(). Or make it an nn.Module with "
                    "buffers, which then end each turn as the mean over the groups."
                )


def _stage_of(number: float) -> tuple[int, int]:
    """A number's distances from 0 and 1, as powers of 8. Rounding may hide a faint branch, but not for long."""
    return math.frexp(number)[1] // 3, math.frexp(max(abs(1 - number), 1e-4))[1] // 3


def _does_not_repeat(purpose: str, name: str) -> UserError:
    return UserError(
        f"When {purpose} is repeated from the same seeds and state, {name} is another, so the run would depend on the "
        "layout. It draws from a generator of its own, such as np.random.default_rng(), or keeps state where the run "
        "can't see it: in a list, a plain object, a global variable or a network that is not tracked.\n"
        "Draw from the global generator of torch, Python or NumPy, and keep state in the buffers of a network that is "
        f"given to {words().track}."
    )
