"""Where a run came from: the code that ran it, and the versions of what that code uses."""

import platform
import subprocess
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGES = ("gan-common", "torch", "torchvision", "accelerate", "datasets", "torch-fidelity", "wandb", "numpy")


def code_files(script: Path) -> dict[Path, bytes]:
    """The script and the modules that it has imported from its own folder or below, by their paths from there."""
    if not script.is_file():
        return {}
    folder = script.resolve().parent
    files = {Path(script.name): script.read_bytes()}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_installed = name.partition(".")[0] == "gan_common" or _in_an_environment(file)
        if file.suffix == ".py" and not is_installed and file.is_file() and file.resolve().is_relative_to(folder):
            files[file.resolve().relative_to(folder)] = file.read_bytes()
    return files


def _in_an_environment(file: Path) -> bool:
    """A script in a home folder may have a whole Python below it."""
    return "site-packages" in file.parts or "dist-packages" in file.parts or file.is_relative_to(_STANDARD_LIBRARY)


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
