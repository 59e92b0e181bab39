"""Public names that are imported when they are first used, so that a script loads only what it needs."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def on_demand(package_name: str) -> Callable[[str], Any]:
    """A `__getattr__` for a package, which gives the names that its `__init__` imports under `if TYPE_CHECKING`."""
    package = sys.modules[package_name]
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(package))) if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: str(node.module) for node in imports for alias in node.names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    return get
