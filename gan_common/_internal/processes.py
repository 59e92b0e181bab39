"""Agreement among processes. Every process must call each of these, or none."""

import atexit
import itertools
import json
import os
import pickle
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType

from gan_common._internal.messages import UserError, words
from gan_common._internal.private_names import foreach_copy_, process_group_store

Result = TypeVar("Result")


SHARDING = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_meetings = itertools.count()

_MOST_LISTED = 8


class GaveUp(Exception):
    """A process has abandoned the work that all were sharing. Of several such reasons, the highest `rank` counts."""

    def __init__(self, reason: str, rank: int = 0) -> None:
        super().__init__(reason)
        self.rank = rank


def require_a_working_launch(accelerator: Accelerator) -> None:
    if accelerator.distributed_type.value in SHARDING:
        raise no_sharding(accelerator.distributed_type.value)
    if accelerator.mixed_precision == "fp8":
        raise UserError("fp8 is not supported. Use bf16 or fp16.")
    # In the shell of `srun -n 4 --pty`, the variables count tasks that run nothing of ours.
    is_interactive = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID", "0") == "0"
    names = ("WORLD_SIZE", *(() if is_interactive else _TASK_COUNTS))
    started = next((int(os.environ[name]) for name in names if name in os.environ), 1)
    if started > 1 and (accelerator.distributed_type == DistributedType.NO or accelerator.num_processes == 1):
        raise UserError(
            f"{started} processes were started, but they are not connected and would train independent copies.\n"
            f"Use {words().accelerator}, and launch with accelerate_configs/multi_gpu.yaml or cpu_2_processes.yaml."
        )


def no_sharding(kind: str) -> UserError:
    return UserError(
        f"{SHARDING[kind]} is not supported: players take turns on whole replicas.\n"
        "Launch with --config_file accelerate_configs/multi_gpu.yaml, and save memory with accumulation."
    )


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())


def from_all(value: Result) -> list[Result]:
    """Raises GaveUp if another process has called `give_up_together` in place of this."""
    if is_alone():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    if reasons := [value for value in values if isinstance(value, GaveUp)]:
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


def copy_from_process_0(tensors: Sequence[torch.Tensor]) -> None:
    """In place, with one message for each type."""
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        alike = [tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind]
        dist.broadcast(flat := torch.cat([tensor.reshape(-1) for tensor in alike]), 0)
        parts = flat.split([tensor.numel() for tensor in alike])
        foreach_copy_(alike, [part.view(tensor.shape) for part, tensor in zip(parts, alike, strict=True)])


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def wait_patiently() -> None:
    """A barrier that outlasts the process group's timeout, for when one machine is still decoding or downloading."""
    if is_alone():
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
