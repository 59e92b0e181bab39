"""A hash of what Python source does, whatever its comments, docstrings, layout and files' names."""

import ast
from collections.abc import Iterable
from typing import Any

from gan_common._internal.digests import digest


def code_hash(sources: Iterable[bytes]) -> str:
    return digest(sorted({digest(_outline_of(source)) for source in sources}))[:12]


def _outline_of(source: bytes) -> Any:
    try:
        return _outline(ast.parse(source))
    except (SyntaxError, ValueError):  # a notebook's cell with magics, or a file that is being edited
        return source.hex()


def _outline(node: Any) -> Any:
    """Unlike `ast.dump`, it leaves out empty fields, of which newer releases of Python have more."""
    if isinstance(node, list):
        return [_outline(child) for child in node if not _does_nothing(child)]
    if not isinstance(node, ast.AST):
        return repr(node)
    parts = {name: _outline(child) for name, child in ast.iter_fields(node) if child is not None}
    return [type(node).__name__, {name: part for name, part in parts.items() if part != []}]


def _does_nothing(node: Any) -> bool:
    """Such as a docstring."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
