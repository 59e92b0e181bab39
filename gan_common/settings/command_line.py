"""From the command line to settings. Later wins: defaults, then --preset, then --config, then flags."""

import io
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from gan_common.limits import Limits
from gan_common.messages import UserError, say, warn
from gan_common.settings.fields import RunSettings, flag
from gan_common.settings.help import help_text
from gan_common.storage.folder import read_config

Settings = TypeVar("Settings", bound=RunSettings)


def parse_settings(
    schema: type[Settings], presets: Mapping[str, Mapping[str, Any]] | None = None, args: Sequence[str] | None = None
) -> Settings:
    """Parse a dataclass of settings. `presets` are named changes to its defaults; `args` default to `sys.argv`."""
    presets, kinds = presets or {}, get_type_hints(schema)
    arguments = sys.argv[1:] if args is None else args
    starting_points = {
        "preset": f"Start from a named recipe: {', '.join(presets) or 'there are none'}.",
        "config": "Start from the settings in a run's config.json.",
    }
    if "--help" in arguments or "-h" in arguments:
        say(help_text(schema, starting_points))
        sys.exit(0)

    import tyro

    extra: list[Any] = [(name, str | None, field(default=None)) for name in starting_points]
    command = make_dataclass("Command", extra, bases=(schema,), kw_only=True)

    def parse(arguments: list[str], origin: str = "") -> Any:
        complaint = io.StringIO()
        try:
            with redirect_stderr(complaint):
                return tyro.cli(command, args=arguments, description=schema.__doc__)
        except SystemExit as exit:
            if not exit.code:
                raise
            raise UserError(origin + _without_frame(complaint.getvalue())) from None

    given = [part for argument in arguments for part in _as_typed(argument, kinds)]
    parsed = parse(given)
    if parsed.preset is not None or parsed.config is not None:
        if parsed.preset is not None and parsed.preset not in presets:
            raise UserError(f"There is no preset {parsed.preset!r}. Choose from: {', '.join(presets) or 'none'}.")
        base = {**presets.get(parsed.preset, {}), **(_saved_settings(parsed.config) if parsed.config else {})}
        written = [part for name, value in base.items() for part in _as_flags(name, value)]
        parsed = parse(written + given, f"The settings of {parsed.config or parsed.preset} don't fit this script.\n")
    settings = schema(**{each.name: getattr(parsed, each.name) for each in fields(schema)})
    _check_limits(settings)
    return settings


def _saved_settings(path: str) -> dict[str, Any]:
    file = Path(path).expanduser()
    config = read_config(file / "config.json" if file.is_dir() else file)
    if config.get("schedule_steps") != config["recipe"].get("steps"):
        warn(
            f"That run was extended from {config.get('schedule_steps')} steps. A new run's schedules span all --steps."
        )
    return {**config["recipe"], **config["options"], "output_dir": None}  # a rerun gets a folder of its own


def _as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, list | tuple):
        return [flag(name), *map(str, value)]
    return [f"{flag(name)}={value}"]


def _as_typed(argument: str, kinds: dict[str, Any]) -> list[str]:
    """W&B sweeps write `--flip=True` and `--betas=[0.5, 0.999]`."""
    if match := re.fullmatch(r"--([\w-]+)=(.*)", argument):
        name, text = match[1].replace("-", "_"), match[2]
        if kinds.get(name) is bool and text.lower() in ("true", "false"):
            return _as_flags(name, text.lower() == "true")
        if text.startswith("[") and _is_sequence(kinds.get(name)):
            with suppress(ValueError):
                return _as_flags(name, json.loads(text.replace("'", '"')))
    return [argument]


def _is_sequence(kind: Any) -> bool:
    return get_origin(kind) in (list, tuple) or any(map(_is_sequence, get_args(kind)))


def _without_frame(complaint: str) -> str:
    lines = (line.strip("╭╮╰╯│─ ") for line in re.sub(r"\x1b\[[\d;]*m", "", complaint).splitlines())
    return "\n".join(filter(None, lines))


def _check_limits(settings: RunSettings) -> None:
    for name, kind in get_type_hints(type(settings), include_extras=True).items():
        limits, value = _limits_in(kind) or Limits(), getattr(settings, name)
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, int | float) and not (math.isfinite(number) and limits.low <= number <= limits.high):
                bounds = f"from {limits.low} to {limits.high}" if limits.high < math.inf else f"of {limits.low} or more"
                raise UserError(f"{flag(name)} can't be {number}. Give a number {bounds}.")


def _limits_in(kind: Any) -> Limits | None:
    return kind if isinstance(kind, Limits) else next(filter(None, map(_limits_in, get_args(kind))), None)
