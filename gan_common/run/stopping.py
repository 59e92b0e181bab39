"""Ending a run early without losing work: on a signal, when the time is up, or when an evaluation goes wrong."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from accelerate import Accelerator

from gan_common._internal.files import WriteError
from gan_common._internal.main_process import STOP_SIGNALS, give_up_together
from gan_common._internal.messages import UserError, first_line, is_out_of_memory, warn
from gan_common._internal.processes import GaveUp, from_all
from gan_common.run.tracked import Tracked

_MOST_STEPS_BETWEEN_LOOKS = 10  # each look at the other processes waits for the device
_SECONDS_BETWEEN_LOOKS = 2

_SHORTAGE, _SIGNAL, _FAULT = range(3)  # where the processes give up for several reasons, the last of these counts


class Stopping(BaseException):
    """Like KeyboardInterrupt, it must get past any `except Exception`."""


class StopRequests:
    """Signals and --max-minutes. They are only noted, so that all processes can stop together between two steps."""

    def __init__(self, accelerator: Accelerator, max_minutes: float) -> None:
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else math.inf
        self._accelerator = accelerator
        self._signal = 0
        self._is_interruptible = False
        self._next_look = 0
        self._last_look: tuple[int, float] | None = None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self._signal = number
            if self._accelerator.num_processes == 1:  # with others, it might be in the middle of a collective
                self.stop_if_asked()

        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        # Under nohup, SIGHUP must stay ignored.
        numbers = [
            number for number in numbers if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
        ]
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that a signal may end with `Stopping`, because it can be done again in the next launch."""
        self._is_interruptible = True
        try:
            self.stop_if_asked()
            yield
        finally:
            self._is_interruptible = False

    def stop_if_asked(self) -> None:
        if self._signal and self._is_interruptible:
            self._is_interruptible = False
            raise Stopping

    def agreed_signal(self) -> int:
        """The signal that any process has had, or 0."""
        return max(from_all(self._signal))

    def look(self, step: int) -> tuple[bool, bool]:
        """Whether any process has had a signal, and whether the time is up. All get one answer at the same step."""
        now = time.monotonic()
        if self._accelerator.num_processes == 1:
            return bool(self._signal), now >= self._deadline
        if step < self._next_look:
            return False, False
        # Look more often when steps are slow, because a launcher kills its processes soon after its signal.
        last_step, last_time = self._last_look or (step - 1, 0.0)
        self._last_look = step, now
        milliseconds = int(1000 * min((now - last_time) / (step - last_step), _SECONDS_BETWEEN_LOOKS))
        news = torch.tensor([self._signal, now >= self._deadline, milliseconds], device=self._accelerator.device)
        torch.distributed.all_reduce(news, torch.distributed.ReduceOp.MAX)
        number, is_late, milliseconds = news.tolist()
        self._next_look = step + min(1000 * _SECONDS_BETWEEN_LOOKS // max(milliseconds, 1), _MOST_STEPS_BETWEEN_LOOKS)
        return bool(number), bool(is_late)


@dataclass(frozen=True)
class Interruption:
    """Why the run must end, with the remaining evaluations still to do. Without an error, a signal asked for it."""

    error: BaseException | None


class Evaluations:
    """They run between steps, after the checkpoint, so that trouble in one never costs any training."""

    def __init__(self, tracked: Tracked, stop_requests: StopRequests) -> None:
        self.due: list[str] = []
        self.are_deferred = False  # whether the script is inside a step
        self.is_out_of_time = False  # whether --max-minutes has made this step the launch's last
        self._extra: set[str] = set()  # those of `due` that only this has brought about
        self._running: str | None = None
        self._functions: dict[str, Callable[[], object]] = {}
        self._tracked, self._stop_requests = tracked, stop_requests

    def add(self, function: Callable[[], object]) -> Callable[[], None]:
        name = f"{len(self._functions) + 1}: {getattr(function, '__name__', 'evaluation').strip('_')}"
        self._functions[name] = function

        def ask() -> None:
            if not self.are_deferred:
                function()
            elif name not in self.due:
                self.due.append(name)
                if self.is_extra:
                    self._extra.add(name)

        return ask

    @property
    def is_extra(self) -> bool:
        """Whether the work at hand would not be done in a run that was never stopped. It must then choose no model."""
        if self._running:
            return self._running in self._extra
        step = self._tracked.turns.step
        return self.is_out_of_time and (not self.are_deferred or bool(step and step.was_due_only_as_last))

    @property
    def owed(self) -> list[str]:
        """The evaluations that the next launch must do if this one is killed first."""
        return [name for name in self.due if name not in self._extra]

    def run_due(self, step: int) -> Interruption | None:
        """Every process must call it, and all get the same outcome."""
        self.are_deferred = False
        self.due = [name for name in self.due if name in self._functions]  # the script may have changed since a kill
        while self.due:
            name, state = self.due[0], self._tracked.small_state_digests()
            modes = {
                layer: layer.training
                for network in self._tracked.turns.networks.values()
                for layer in network.modules()
            }
            self._running = name
            trouble, error = self._attempt(name)
            self._running = None
            for layer, was_training in modes.items():  # one that is cut short never gets to its .train()
                layer.training = was_training
            if trouble and trouble.rank == _SHORTAGE:
                warn(f"Step {step} goes without {name.partition(' ')[2]}(), and training is not affected. {trouble}")
            elif trouble:
                return Interruption(None if trouble.rank == _SIGNAL else error or UserError(str(trouble)))
            if self._tracked.small_state_digests() != state:
                raise UserError(
                    f"The evaluation {name.partition(' ')[2]}() changed tracked state, after the checkpoint that "
                    "should hold the change. Call it directly in the loop, without run.evaluation()."
                )
            self.due.pop(0)
        return None

    def _attempt(self, name: str) -> tuple[GaveUp | None, BaseException | None]:
        """The reason that all processes agree on, and this process's own error if that is a fault."""
        try:
            with self._stop_requests.interruptible():
                self._functions[name]()
            from_all(None)  # where a process hears that another gave up after their last meeting
        except GaveUp as trouble:
            return trouble, None
        except Stopping:
            return give_up_together(GaveUp("A signal stopped it.", _SIGNAL)), None
        except Exception as error:
            if is_out_of_memory(error):
                advice = "It ran out of memory. More --accumulation-steps make it work on fewer samples at once."
                return give_up_together(GaveUp(advice, _SHORTAGE)), None
            if isinstance(error, WriteError | OSError):
                return give_up_together(GaveUp(first_line(error), _SHORTAGE)), None
            return give_up_together(GaveUp(f"Another process failed: {first_line(error)}", _FAULT)), error
        return None, None
