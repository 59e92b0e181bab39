"""Work that the main process does for all, and giving up such work together."""

import signal
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gan_common._internal.messages import UserError
from gan_common._internal.processes import GaveUp, Result, from_all, is_alone

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def on_main(work: Callable[[], Result]) -> Result:
    """Do `work` on the main process, and give its result or its `UserError` to all."""
    if is_alone():
        return work()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[0] = error
    from_all(None)
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def give_up_together(reason: GaveUp) -> GaveUp:
    """End the other processes' wait in their next `from_all` or `on_main`. Returns the reason that all agree on."""
    try:
        from_all(reason)
    except GaveUp as agreed:
        return agreed
    return reason
