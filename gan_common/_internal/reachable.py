"""All the Python state that a function can reach, to tell quickly whether any of it has changed."""

import dis
import gc
import sys
from collections.abc import Callable, Iterator
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from gan_common._internal.files import is_in_an_environment

_NOTHING_INSIDE = Tensor, CodeType, str, bytes, int, float, type(None)


class Reachable:
    """Through closures, globals, containers and attributes, but not into the globals and classes of libraries.

    Args:
        function: Where to start.
        instead: For an object that is not to be looked into, what to look at in its place. For any other, None.
    """

    def __init__(self, function: Callable[..., Any], instead: Callable[[Any], list[Any] | None]) -> None:
        self.objects: dict[int, Any] = {}
        self._holders: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        waiting: list[Any] = [function]
        while waiting:
            if id(found := waiting.pop()) not in self.objects:
                self.objects[id(found)] = found
                others = instead(found)
                waiting += self._look_into(found) if others is None else others
        self._tensors = [found for found in self.objects.values() if isinstance(found, Tensor)]
        self._first = self._contents(), self._places()

    def has_changed(self) -> bool:
        """Whether anything was added, removed or rebound. The values inside a tensor don't count."""
        (contents, places), now = self._first, self._contents()
        return len(now) != len(contents) or not all(map(is_, now, contents)) or self._places() != places

    def _contents(self) -> list[Any]:
        return gc.get_referents(*self._holders) + [names.get(name) for names, name in self._globals]

    def _places(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def _look_into(self, found: Any) -> list[Any]:
        if isinstance(found, FunctionType):
            names = [] if _is_a_librarys(found) else list(_global_names(found.__code__))
            self._globals += [(found.__globals__, name) for name in names]
            own = [found.__closure__, found.__defaults__, found.__kwdefaults__, vars(found)]
            return [*own, *map(found.__globals__.get, names)]
        if isinstance(found, _NOTHING_INSIDE) or (isinstance(found, type | ModuleType) and _is_a_librarys(found)):
            return []
        self._holders.append(found)
        return gc.get_referents(found)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (instruction.argval for instruction in dis.get_instructions(code) if "GLOBAL" in instruction.opname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_a_librarys(found: FunctionType | type | ModuleType) -> bool:
    module = found.__name__ if isinstance(found, ModuleType) else str(found.__module__)
    package = module.partition(".")[0]
    if package == "gan_common" or package in sys.stdlib_module_names:
        return True
    return is_in_an_environment(getattr(sys.modules.get(package), "__file__", None) or "")
