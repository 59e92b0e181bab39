"""Setting up Accelerate for several players, and refusing launches that would go wrong silently."""

import os
import re
import sys
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, parse_flag_from_env

from gan_common.messages import UserError, warn
from gan_common.settings.fields import RunSettings

_UNSUPPORTED = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_PROCESS_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def accelerator_options(settings: RunSettings) -> dict[str, Any]:
    """The keyword arguments for `Accelerator`. It refuses a launch that could not keep the promise.

    Args:
        settings: The script's settings.
    """
    for key in _UNSUPPORTED:  # before Accelerate tries to set one up
        if parse_flag_from_env(f"ACCELERATE_USE_{key}"):
            raise _unsupported(key)
    if (settings.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        raise UserError("The launcher asks for fp8, which is not supported. Pass --mixed-precision bf16.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        warn("The launcher's dynamo backend is not used: it can get gradient penalties wrong. Pass --compile.")
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not settings.output_dir:
        raise UserError("With --max_restarts, pass --output-dir too, so that a restart finds the run to continue.")
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts
        torch.use_deterministic_algorithms(True, warn_only=True)  # torch names any operation that has no such kernel
    processes = int(os.environ.get("WORLD_SIZE", 1))
    device = torch.accelerator.current_accelerator(check_available=True)
    cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or device is None or (device.type == "mps" and processes > 1)
    if not cpu and device is not None and device.type == "cuda":
        torch.backends.cudnn.benchmark = not settings.deterministic  # every step has the same shapes
        torch.set_float32_matmul_precision("high")  # TF32, which torch's convolutions use already
    if cpu and processes == int(os.environ.get("LOCAL_WORLD_SIZE", 0)) and sys.platform != "win32":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if attempt := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        _connect_again(attempt, "gloo" if cpu or device is None else dist.get_default_backend_for_device(device))
    return {
        "cpu": cpu,  # without it, several CPU processes train as independent copies
        "mixed_precision": settings.mixed_precision,
        "dynamo_backend": "no",
        "log_with": "wandb",
        # Each turn sets the count for itself.
        "gradient_accumulation_plugin": GradientAccumulationPlugin(num_steps=1, sync_with_dataloader=False),
        # Ranks may run different numbers of forward passes, so a forward pass must not be collective.
        "kwargs_handlers": [DistributedDataParallelKwargs(broadcast_buffers=False)],
    }


def check_launch(accelerator: Accelerator) -> None:
    if accelerator.distributed_type.value in _UNSUPPORTED:
        raise _unsupported(accelerator.distributed_type.value)
    launched = next((int(os.environ[name]) for name in _PROCESS_COUNTS if name in os.environ), 1)
    if launched > 1 and (accelerator.distributed_type == DistributedType.NO or accelerator.num_processes == 1):
        raise UserError(
            f"{launched} processes were started, but they are not connected and would train independent copies.\n"
            "Use Accelerator(**accelerator_options(settings)), and launch with accelerate_configs/multi_gpu.yaml "
            "or cpu_2_processes.yaml."
        )
    if accelerator.num_processes > 1 and getattr(accelerator.ddp_handler, "broadcast_buffers", True):
        raise UserError(
            "DDP would send buffers at each forward pass. Use Accelerator(**accelerator_options(settings))."
        )
    if accelerator.device.type == "cpu":
        _use_all_cores()
        if accelerator.mixed_precision == "fp16":
            warn(
                "Accelerate ignores fp16 on a CPU. This run does compute in fp16, as a GPU would, but most CPUs "
                "emulate it and are many times slower than with --mixed-precision no or bf16."
            )


def _connect_again(attempt: int, backend: str) -> None:
    """The launcher's store outlives a restart, and ranks that read the dead ranks' addresses there can't connect."""
    if not dist.is_initialized():
        store, rank, processes = next(dist.rendezvous("env://"))
        dist.init_process_group(
            backend, store=dist.PrefixStore(f"attempt_{attempt}", store), rank=rank, world_size=processes
        )


def _unsupported(key: str) -> UserError:
    return UserError(
        f"{_UNSUPPORTED[key]} is not supported: players take turns on whole replicas, under DDP.\n"
        "Launch with --config_file accelerate_configs/multi_gpu.yaml, and save memory with --accumulation-steps."
    )


def _use_all_cores() -> None:
    """`accelerate launch` gives each process one thread by default. A number that the user asked for is kept."""
    try:
        parent = psutil.Process(os.getppid())
        command, environment = parent.cmdline(), parent.environ()
    except psutil.Error:
        return
    is_launcher = any(re.search(r"accelerate(\S*launch)?$", part) for part in command[:3])
    asked = "OMP_NUM_THREADS" in environment or any("num_cpu" in part.replace("-", "_") for part in command)
    if is_launcher and not asked:
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
