"""--exact and --deterministic: making each operation round alike every time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate.utils import patch_environment

from gan_common._internal.messages import UserError, say
from gan_common._internal.processes import from_all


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
