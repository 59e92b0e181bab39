"""Agreement among processes. Every process must call each of these, or none."""

import atexit
import itertools
import json
import os
import pickle
import signal
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import process_group_store

Result = TypeVar("Result")

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

_meetings = itertools.count()

_MOST_LISTED = 8


class GaveUp(Exception):
    """A process has abandoned the work that all were sharing. Of several such reasons, the highest `rank` counts."""

    def __init__(self, reason: str, rank: int = 0) -> None:
        super().__init__(reason)
        self.rank = rank


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())


def on_main(work: Callable[[], Result]) -> Result:
    """Do `work` on the main process, and give its result or its `UserError` to all."""
    if _is_alone():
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


def from_all(value: Result) -> list[Result]:
    """Raises GaveUp if another process has called `give_up_together` in place of this."""
    if _is_alone():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    if reasons := [each for each in values if isinstance(each, GaveUp)]:
        raise max(reasons, key=lambda reason: reason.rank)
    return values


def from_all_hosts(value: Result) -> list[Result]:
    """`from_all` for every step. It does not wait for a GPU, and where all have the same value it sends two numbers."""
    group, checksum = _host_group(dist.group.WORLD), int.from_bytes(sha256(pickle.dumps(value)).digest()[:7], "big")
    dist.all_reduce(extremes := torch.tensor([checksum, -checksum]), dist.ReduceOp.MAX, group)
    values = [value] * dist.get_world_size()
    if extremes.tolist() != [checksum, -checksum]:
        dist.all_gather_object(values, value, group)
    return values


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def give_up_together(reason: GaveUp) -> GaveUp:
    """End the other processes' wait in their next `from_all` or `on_main`. Returns the reason that all agree on."""
    try:
        from_all(reason)
    except GaveUp as agreed:
        return agreed
    return reason


def wait_patiently() -> None:
    """A barrier that outlasts the process group's timeout, for when one machine is still decoding or downloading."""
    if _is_alone():
        return
    store, meeting = process_group_store(), f"gan_common/meeting/{next(_meetings)}"
    store.set(f"{meeting}/{dist.get_rank()}", "here")
    store.wait([f"{meeting}/{rank}" for rank in range(dist.get_world_size())], timedelta(days=1))


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to drop the last collective's tensors, and abort the process if Python has begun to
    shut down by then. They can't be joined while anything holds the group (pytorch/pytorch#190489)."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        time.sleep(0.25)


def require_agreement(facts: Mapping[str, Mapping[str, Any]]) -> None:
    """Every process calls it with what it has, as values that JSON can hold, by topic and name."""
    wait_patiently()  # another machine may still be decoding its data
    mine = {
        f"{topic}: {name}": json.dumps(value, sort_keys=True, ensure_ascii=False)
        for topic, values in facts.items()
        for name, value in values.items()
    }
    first, *others = from_all(mine)
    for rank, other in enumerate(others, 1):
        differences = [
            f"\n  {name} is {first.get(name, 'missing'):.200} on process 0 "
            f"and {other.get(name, 'missing'):.200} on process {rank}"
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise UserError(
                f"The processes were not given the same run:{''.join(differences[:_MOST_LISTED])}\n"
                "Give every machine the same script, the same flags and a whole copy of the same data. "
                "The run divides each batch among the processes by itself."
            )
