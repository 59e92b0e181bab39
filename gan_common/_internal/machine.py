"""The machine: which device torch can use and why not another, which precision suits it, its cores and memory."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from gan_common._internal.messages import UserError, first_line, warn

_BUILDS = "https://pytorch.org/get-started/locally"
_SECONDS_FOR_NVIDIA_SMI = 20
_BYTES_PER_SAMPLE = 64  # every process draws the whole global batch's indices and noise

_scoring_threads: int | None = None

_CPU = torch.device("cpu")


def default_device() -> torch.device:
    """The accelerator if there is one, or else the CPU. It says why if the machine has a GPU that torch can't use."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        if problem := why_no_gpu():
            warn(f"This runs on the CPU. {problem}", once=True)
        return torch.device("cpu")
    require_kernels(device)
    return device


def _nvidia_gpus() -> tuple[list[str], str]:
    """What the driver says, whatever torch makes of it: a name for each card, and its own version or its complaint."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_NVIDIA_SMI)
    except (OSError, subprocess.TimeoutExpired):
        return [], ""
    cards = [line.rsplit(", ", 1) for line in answer.stdout.splitlines() if ", " in line]
    if answer.returncode or not cards:
        return [], " ".join((answer.stdout + answer.stderr).split())
    return [name for name, _ in cards], cards[0][1]


def why_no_gpu() -> str | None:
    """For when torch finds no accelerator. None if there is none to find, or if the user has hidden it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.partition(",")[0].strip() in ("", "-1", "NoDevFiles"):  # the last is SLURM's
        return None
    cards, driver = _nvidia_gpus()
    if not cards:
        is_broken = "NVML" in driver  # and not merely absent, as on a cluster's login node
        return f"NVIDIA's driver does not work: {driver}\nRestart the machine or container." if is_broken else None
    cause = (
        f"{_cudas_complaint()}\nIt is built for CUDA {torch.version.cuda}, and the driver is {driver}. See {_BUILDS}."
    )
    return f'torch can\'t use the {cards[0]}: {cause} To choose the CPU, set CUDA_VISIBLE_DEVICES="".'


def _cudas_complaint() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is of a build without CUDA
        return first_line(error)
    return "it finds no device."


def require_kernels(device: torch.device) -> None:
    """torch lists a card that its build has no code for, and fails only in the first computation."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, which is "
            f"sm_{major}{minor}. It was built for {', '.join(torch.cuda.get_arch_list())}.\n"
            f"Install torch and torchvision for another CUDA from {_BUILDS}: 12.6 has a V100's and a P100's kernels."
        ) from error


def cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def set_scoring_threads(count: int | None) -> None:
    """None leaves them as they are."""
    global _scoring_threads
    _scoring_threads = count


@contextmanager
def scoring_threads() -> Iterator[None]:
    """For the linear algebra that the main process does while the others wait. Much of it is NumPy's."""
    if _scoring_threads is None:
        yield
        return
    from threadpoolctl import threadpool_limits

    before = torch.get_num_threads()
    torch.set_num_threads(_scoring_threads)
    try:
        with threadpool_limits(_scoring_threads, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def require_memory(needed: float, what: str, fix: str, device: torch.device = _CPU) -> None:
    """`needed` is a lower bound in bytes, and is compared with all the memory that there is, free or not."""
    if needed > (limit := _limit(device)):
        raise UserError(f"{what} would take over {needed / 1e9:,.1f} GB, and there are {limit / 1e9:,.1f} GB. {fix}")


def require_room_for_a_batch(size: int, sample_shape: Sequence[int] = (), device: torch.device = _CPU) -> None:
    """`size` is a global batch, of which this process holds its share in float32."""
    require_memory(size * _BYTES_PER_SAMPLE, f"A batch of {size:,}", "Use a smaller --batch-size, for each source too.")
    share = 4 * size * math.prod(sample_shape) / int(os.environ.get("WORLD_SIZE", 1))
    what = f"A batch of {size:,} samples of {' x '.join(f'{side:,}' for side in sample_shape)}"
    require_memory(share, what, "Use a smaller --batch-size or --image-size, for each source too.", device)


def _limit(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf, psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(OSError, ValueError):  # a container's, where it has one
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if sys.platform != "win32":
        import resource

        limits += [cap for cap in resource.getrlimit(resource.RLIMIT_AS)[:1] if cap != resource.RLIM_INFINITY]
    return min(limits)
