"""Setting up a process and its Accelerator for several players, and refusing launches that would go wrong."""

import ctypes
import os
import platform
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env, patch_environment

from gan_common._internal.machine import cores, require_kernels, set_scoring_threads, why_no_gpu
from gan_common._internal.messages import UserError, say, warn
from gan_common._internal.precision import best_low_precision
from gan_common._internal.private_names import forget_earlier_accelerator
from gan_common._internal.processes import SHARDING, from_all, no_sharding, require_a_working_launch
from gan_common._internal.run_state import current_run
from gan_common.settings.fields import RunSettings, check_values

_SECONDS_BETWEEN_LOOKS = 0.2

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_KEPT_BLOCK = 32 * 2**20  # the most that glibc allows
_MOST_KEPT = 2**30


def accelerator_options(settings: RunSettings) -> dict[str, Any]:
    """The keyword arguments for `Accelerator`. It refuses settings and launches that could not keep the promise.

    It also clears the way for that `Accelerator`: it forgets an earlier one, so that a notebook can change its
    precision, and lets the processes find each other again after a restart.

    Args:
        settings: The script's settings.
    """
    check_values(settings)
    for kind in SHARDING:  # before Accelerate tries to set one up
        if parse_flag_from_env(f"ACCELERATE_USE_{kind}"):
            raise no_sharding(kind)
    if (settings.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        raise UserError(
            f"The launcher asks for fp8, which is not supported. Pass --mixed-precision {best_low_precision()}."
        )
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        warn("The launcher's dynamo backend is not used: it can get gradient penalties wrong. Pass --compile.")
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not settings.output_dir:
        raise UserError("With --max_restarts, pass --output-dir too, so that a restart finds the run to continue.")
    if settings.exact and settings.compile:
        raise UserError(
            "--exact can't be combined with --compile, whose kernels are chosen anew in each launch and may round "
            "differently. Leave one of them out."
        )
    device = _choose_device(int(os.environ.get("WORLD_SIZE", 1)))
    _clear_the_way(device)
    return {
        "cpu": device.type == "cpu",  # without it, several CPU processes train as independent copies
        "mixed_precision": settings.mixed_precision,
        "dynamo_backend": "no",
        "log_with": "wandb",
        # Each turn sets the count for itself.
        "gradient_accumulation_plugin": GradientAccumulationPlugin(num_steps=1, sync_with_dataloader=False),
    }


def set_up_process(accelerator: Accelerator, *, deterministic: bool = False, exact: bool = False) -> None:
    """Check the launch, and choose this process's threads and kernels."""
    check_launch(accelerator)
    stop_with_the_launcher()
    device = accelerator.device
    _share_the_cores(device.type == "cpu", exact)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
        torch.set_float32_matmul_precision("high")  # TF32, which torch's convolutions use already
    if deterministic:
        current_run().undo.enter_context(repeatable_kernels(are_required=False))
    if exact:
        current_run().undo.enter_context(exact_arithmetic(device))


def check_launch(accelerator: Accelerator) -> None:
    require_a_working_launch(accelerator)
    require_kernels(accelerator.device)
    if accelerator.device.type == "cpu" and accelerator.mixed_precision == "fp16":
        warn(
            "Accelerate ignores fp16 on a CPU. This run does compute in fp16, as a GPU would, but most CPUs "
            "emulate it and are many times slower than with --mixed-precision no or bf16."
        )
    if accelerator.device.type == "cuda" and accelerator.mixed_precision == "bf16" and best_low_precision() == "fp16":
        warn("This card only emulates bf16, without cuDNN's fast convolutions. Pass --mixed-precision fp16.")
    if sys.platform == "win32":
        warn("Windows is untested, and several processes are not expected to start there. Use WSL.")


def _choose_device(processes: int) -> torch.device:
    """The kind of device. It is the CPU in silence only where the user has asked for it, or there is nothing else."""
    cpu = torch.device("cpu")
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        return cpu
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        if (problem := why_no_gpu()) and processes > 1:
            raise UserError(f"All {processes} processes would train on the CPU. {problem}")
        if problem:
            warn(f"This runs on the CPU. {problem}")
        return cpu
    if device.type == "mps" and processes > 1:
        warn("Processes can't share Apple's GPU, so these run on the CPU. Launch one, with --accumulation-steps.")
        return cpu
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cuda" and here > (cards := torch.cuda.device_count()):
        raise UserError(
            f"{here} processes were started on a machine where torch sees {cards} GPU(s), and each needs its own.\n"
            f"Launch {cards} on each machine, with --num_processes. The run will be the same."
        )
    return device


def _share_the_cores(is_on_cpu: bool, is_exact: bool) -> None:
    """The launcher's one thread would leave most of the machine idle. A number that the user asked for is kept."""
    is_ours_to_choose = launcher_chose_the_threads() and not is_exact  # the bits of a sum depend on the threads
    set_scoring_threads(cores() if is_ours_to_choose else None)
    if is_ours_to_choose and is_on_cpu:
        torch.set_num_threads(max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))


def _clear_the_way(device: torch.device) -> None:
    forget_earlier_accelerator()
    is_one_machine = os.environ.get("WORLD_SIZE", "1") == os.environ.get("LOCAL_WORLD_SIZE")
    if device.type == "cpu" and is_one_machine and sys.platform != "win32":  # the host's name may not resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if attempt and not dist.is_initialized():
        # The launcher's store outlives a restart, and ranks that read the dead ranks' addresses there can't connect.
        store, rank, processes = next(dist.rendezvous("env://"))
        backend, own_store = dist.get_default_backend_for_device(device), dist.PrefixStore(f"attempt_{attempt}", store)
        dist.init_process_group(backend, store=own_store, rank=rank, world_size=processes)


def _launcher() -> psutil.Process | None:
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if any(re.search(r"accelerate(\S*launch)?$", part) for part in parent.cmdline()[:3]):
            return parent
    return None


def launcher_chose_the_threads() -> bool:
    """It gives each process one thread, unless the user has asked for a number."""
    with suppress(psutil.Error):
        if launcher := _launcher():
            has_flag = any("num_cpu" in part.replace("-", "_") for part in launcher.cmdline())
            return not has_flag and "OMP_NUM_THREADS" not in launcher.environ()
    return False


@cache  # once is enough
def stop_with_the_launcher() -> None:
    """A killed launcher would leave its processes training. Before Accelerate 1.16, so would one that got SIGTERM."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os.kill(os.getpid(), signal.SIGTERM)

    if launcher := _launcher():
        threading.Thread(target=watch, args=[launcher.pid], daemon=True).start()


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, which must then map and zero them again in the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Threads share a sum out among themselves, so their number decides how it rounds. Scores use NumPy's too."""
    from threadpoolctl import threadpool_limits

    _require_one_kind_of_device(device)
    if device.type == "cpu" and torch.get_num_threads() > 1:
        say("--exact computes on one thread in each process. To use more cores, launch more processes.")
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        # For the libraries that are not loaded yet.
        undo.enter_context(patch_environment(OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1, MKL_NUM_THREADS=1))
        if device.type != "cpu":
            undo.enter_context(repeatable_kernels(are_required=True))
        yield


@contextmanager
def repeatable_kernels(*, are_required: bool) -> Iterator[None]:
    """An operation that has no such kernel is an error if they are required, and otherwise gets a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=not are_required)
    yield
    torch.use_deterministic_algorithms(False)


def _require_one_kind_of_device(device: torch.device) -> None:
    if device.type == "mps":
        raise UserError("Apple's MPS has no repeatable kernels. Leave out --exact, or set ACCELERATE_USE_CPU=true.")
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    if len(kinds := sorted(set(from_all(f"{kind} with torch {torch.__version__}")))) > 1:
        raise UserError(
            f"--exact needs one kind of device, and the processes have {' and '.join(kinds)}.\n"
            "Launch on devices of one kind, or leave out --exact."
        )
