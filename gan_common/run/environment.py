"""What a run was made with: the versions of its libraries, and the machine."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gan_common._internal.files import cache_folder
from gan_common._internal.machine import why_no_gpu

_PACKAGES = (
    "gan-common", "torch", "torchvision", "accelerate", "datasets", "huggingface-hub", "torch-fidelity", "wandb",
    "numpy", "pillow",
)  # fmt: skip


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def git_commit(script: Path) -> str | None:
    """Of the repository that the script is in, with -dirty if tracked files have changed."""
    command = ["git", "-C", str(script.parent), "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def describe_machine() -> str:
    """torch's report on the machine and its GPUs, with our versions, as text for a bug report."""
    from torch.utils.collect_env import get_pretty_env_info

    ours = versions() | {"commit": git_commit(Path(__file__)), "cache": cache_folder("")}
    lines = [get_pretty_env_info(), "", *(f"{name}: {value}" for name, value in ours.items()), why_no_gpu() or ""]
    return "\n".join(lines).replace(f"{Path.home()}{os.sep}", f"~{os.sep}")
