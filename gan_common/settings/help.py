"""--help: the flags that most people need on the first screen, and then the others by topic."""

import argparse
import inspect
import textwrap
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from gan_common.settings.fields import RunSettings, flag

_FIRST = (
    "preset", "output_dir", "steps", "batch_size", "accumulation_steps", "mixed_precision", "norm_group", "init_from",
    "seed", "wandb",
)  # fmt: skip
_WIDTH = 120


def help_text(schema: type[RunSettings], presets: Mapping[str, str]) -> str:
    """`presets` has the flags that each stands for."""
    from docstring_parser import parse_from_object

    owners = [owner for owner in schema.__mro__ if is_dataclass(owner)]
    # A setting that a script declares again stays under its first topic, with the script's words and default.
    owner_of = {name: owner for owner in owners for name in inspect.get_annotations(owner)}
    about = {param.arg_name: param.description for owner in owners[::-1] for param in parse_from_object(owner).params}
    kinds, flags = get_type_hints(schema), {}
    for setting in fields(schema):
        default = setting.default if setting.default_factory is MISSING else setting.default_factory()
        flags[setting.name] = kinds[setting.name], _first_paragraph(about.get(setting.name)) + _about_default(default)
    is_picked = schema.auto_preset is not RunSettings.auto_preset
    picked = " By default, the data picks one." if is_picked else ""
    if presets:
        flags["preset"] = str, f"Start from a named recipe. They are listed at the end.{picked}"
    flags["config"] = str, "Start from the settings in a run's config.json, or in any JSON file."

    topics = {"The main settings": [*schema.first_in_help, *_FIRST]}
    for owner in owners:
        title = "More of this script's" if owner is schema else _first_paragraph(owner.__doc__).removesuffix(".")
        topics.setdefault(title, []).extend(name for name in flags if owner_of.get(name, schema) is owner)
    layout = partial(argparse.HelpFormatter, width=_WIDTH, max_help_position=30)
    description = _first_paragraph(schema.__doc__).replace("%", "%%")
    parser = argparse.ArgumentParser(None, argparse.SUPPRESS, description, formatter_class=layout, add_help=False)
    for title, names in topics.items():
        topic = parser.add_argument_group(title)
        for name in filter(flags.__contains__, names):
            kind, text = flags.pop(name)
            form: Any = {"action": argparse.BooleanOptionalAction} if kind is bool else {"metavar": _placeholder(kind)}
            topic.add_argument(flag(name), help=text.replace("%", "%%"), **form)
    wrap = partial(textwrap.fill, width=_WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(
        [parser.format_help(), *(wrap(f"--preset {name} stands for: {presets[name]}") for name in presets)]
    )


def _about_default(default: Any) -> str:
    if default is None or default is MISSING or default is False or default in ((), [], ""):
        return ""
    return f" (default: {' '.join(map(str, default)) if isinstance(default, list | tuple) else default})"


def _placeholder(kind: Any) -> str:
    parts = [part for part in get_args(kind) if part is not NoneType]
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, parts)) + "}"
    words = ["..." if part is ... else _placeholder(part) for part in parts]
    separator = " " if get_origin(kind) in (tuple, list) else " | "
    return separator.join(words) or {int: "N", float: "X"}.get(kind, "TEXT")


def _first_paragraph(docstring: str | None) -> str:
    return " ".join((docstring or "").split("\n\n")[0].split())
