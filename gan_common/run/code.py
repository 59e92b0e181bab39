"""The user's code in a run: the files or cells that it is in."""

import inspect
import linecache
import os
import sys
import sysconfig
from pathlib import Path

from gan_common._internal.notebook import is_in_a_cell

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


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
        if not location.endswith(".py") or name.partition(".")[0] == "gan_common" or _in_an_environment(location):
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
    """Those that define the notebook's functions and classes, and the one that is running."""
    names = vars(sys.modules["__main__"])
    classes = [each for each in names.values() if inspect.isclass(each) and each.__module__ == "__main__"]
    defined = [*names.values(), *(member for each in classes for member in vars(each).values())]
    cells = {each.__code__.co_filename for each in defined if inspect.isfunction(each) and each.__globals__ is names}
    cells |= {each.filename for each in inspect.stack(0) if each.frame.f_globals is names}
    return ["".join(linecache.getlines(cell)).encode() for cell in cells]


def _file_with_main(settings: object) -> Path | None:
    module = sys.modules.get(type(settings).__module__)
    file = getattr(module, "__file__", None) if hasattr(module, "main") else None
    return Path(file) if file and Path(file).is_file() else None


def _in_an_environment(file: str) -> bool:
    """A script in a home folder may have a whole Python below it."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY + os.sep)
