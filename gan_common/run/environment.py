"""What a run is made with: the user's files or cells, the versions of the libraries, and the machine."""

import inspect
import linecache
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gan_common._internal.files import cache_folder, is_in_an_environment
from gan_common._internal.machine import why_no_gpu
from gan_common._internal.notebook import is_in_a_cell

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
    """The commit of the repository that the script is in, with -dirty if tracked files have changed."""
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


def running_script(settings: object) -> Path:
    """A notebook runs the script that it imported its settings from, or else is the script, and has no file."""
    if not is_in_a_cell():
        return Path(sys.argv[0]).absolute()
    return (_file_with_main(settings) or Path("notebook")).absolute()


def is_shipped(script: Path) -> bool:
    """Whether it is one of our scripts, in a clone or as installed, and no copy."""
    package = Path(__file__).resolve().parents[1]
    return script.resolve().parent in (package / "scripts", package.parent / "scripts")


def code_files(script: Path) -> dict[Path, bytes]:
    """The script and the modules that it has imported from its own folder or below, by their paths from there."""
    if not script.is_file():
        return {}
    folder = script.resolve().parent
    files = {Path(script.name): script.read_bytes()}
    for name, module in list(sys.modules.items()):
        location = getattr(module, "__dict__", {}).get("__file__") or ""
        if not location.endswith(".py") or name.partition(".")[0] == "gan_common" or is_in_an_environment(location):
            continue
        file = Path(location).resolve()
        if file.is_file() and file.is_relative_to(folder):
            files[file.relative_to(folder)] = file.read_bytes()
    return files


def other_code(settings: object) -> list[bytes]:
    """What `code_files` may lack: a script that was imported for its `main`, or the cells of a notebook."""
    if file := _file_with_main(settings):
        return [file.read_bytes()]
    return _cells() if is_in_a_cell() else []


def _cells() -> list[bytes]:
    """The cells that define the notebook's functions and classes, and the one that is running."""
    names = vars(sys.modules["__main__"])
    classes = [value for value in names.values() if inspect.isclass(value) and value.__module__ == "__main__"]
    defined = [*names.values(), *(member for kind in classes for member in vars(kind).values())]
    cells = {
        value.__code__.co_filename for value in defined if inspect.isfunction(value) and value.__globals__ is names
    }
    cells |= {caller.filename for caller in inspect.stack(0) if caller.frame.f_globals is names}
    return ["".join(linecache.getlines(cell)).encode() for cell in cells]


def _file_with_main(settings: object) -> Path | None:
    module = sys.modules.get(type(settings).__module__)
    file = getattr(module, "__file__", None) if hasattr(module, "main") else None
    return Path(file) if file and Path(file).is_file() else None
