"""The text of --help: a group for each class of settings, with the docstrings of its fields."""

import argparse
import ast
import inspect
import textwrap
from dataclasses import MISSING, fields
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from gan_common.settings.fields import flag


def help_text(schema: type, leading: dict[str, str]) -> str:
    """`leading` are flags to list before the settings, with their help."""
    parser = argparse.ArgumentParser(usage="accelerate launch %(prog)s [flags]", description=_title(schema))
    for name, help in leading.items():
        parser.add_argument(flag(name), help=help.replace("%", "%%"))
    kinds, defaults = get_type_hints(schema), {each.name: each.default for each in fields(schema)}
    # A field that a script declares again stays in its first group, with the script's words if it has any.
    owners = {name: owner for owner in schema.__mro__ for name in inspect.get_annotations(owner) if name in defaults}
    helps = {name: help for owner in reversed(schema.__mro__) for name, help in _docstrings(owner).items()}
    for owner in schema.__mro__:
        group = parser.add_argument_group("This script's settings" if owner is schema else _title(owner).rstrip("."))
        for name in [name for name in defaults if owners[name] is owner]:
            help = " ".join([helps.get(name, ""), _default(defaults[name])]).replace("%", "%%")
            if kinds[name] is bool:
                group.add_argument(flag(name), flag(f"no_{name}"), action="store_true", help=help)
            else:
                group.add_argument(flag(name), metavar=placeholder(kinds[name]), help=help)
    return parser.format_help()


def _title(settings: type) -> str:
    return (settings.__doc__ or "").strip().partition("\n")[0]


def _docstrings(settings: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    except (OSError, TypeError):  # there is no source to read
        return {}
    assert isinstance(definition, ast.ClassDef)
    helps = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(help))):
                helps[name] = help
    return helps


def _default(value: Any) -> str:
    if value is None or value is MISSING or value is False or value == ():
        return ""
    return f"(default: {' '.join(map(str, value)) if isinstance(value, tuple) else value})"


def placeholder(kind: Any, *, spelt_out: bool = False) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "{" + ",".join(map(str, parts)) + "}"
    inner = ["..." if part is ... else placeholder(part, spelt_out=spelt_out) for part in parts if part is not NoneType]
    if origin in (Union, UnionType):
        return "|".join(inner)
    if origin in (tuple, list):
        inner += ["..."] * (origin is list)
        return f"({', '.join(inner)})" if spelt_out else " ".join(inner)
    return getattr(kind, "__name__", str(kind)) if spelt_out else {int: "N", float: "X"}.get(kind, "TEXT")
