"""From the command line to settings. Later wins: defaults, then --preset, then --config, then flags."""

import io
import json
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from gan_common.files import read_json_object
from gan_common.messages import UserError, say, set_elsewhere, warn
from gan_common.notebook import is_in_a_cell
from gan_common.settings.fields import RunSettings, flag
from gan_common.settings.help import help_text
from gan_common.settings.validation import check_values
from gan_common.storage.folder import read_config

Settings = TypeVar("Settings", bound=RunSettings)

_PRESET = "parsed with preset"  # beside the fields, under a name that none of them can have


def parse_settings(
    schema: type[Settings],
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    args: Sequence[str] | None = None,
    **values: Any,
) -> Settings:
    """Read the command line into settings. Later wins: the defaults, then `--preset`, then `--config`, then flags.

    Args:
        schema: A dataclass that extends `RunSettings`. Each field is a flag, and its docstring is the flag's help.
        presets: Named sets of changes to the defaults, which `--preset` chooses from.
        args: The flags to read. By default `sys.argv`, or none in a notebook's cell.
        values: More flags, as keywords: `preset="cifar10", steps=200`. They win over `args`.
    """
    presets, kinds = presets or {}, get_type_hints(schema)
    arguments = args if args is not None else [] if is_in_a_cell() else sys.argv[1:]
    starting_points = {
        "preset": f"Start from a named recipe: {', '.join(presets) or 'there are none'}.",
        "config": 'Start from the settings in a run\'s config.json, or in a JSON file such as {"steps": 8}.',
    }
    if "--help" in arguments or "-h" in arguments:
        say(help_text(schema, starting_points))
        for name, changes in presets.items():
            flags = " ".join(part for setting, value in changes.items() for part in _as_flags(setting, value))
            say(textwrap.fill(f"--preset {name} stands for: {flags}", subsequent_indent="    ", break_on_hyphens=False))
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
    given += [part for name, value in values.items() for part in _as_flags(name, value)]
    parsed = parse(given)
    set_elsewhere.clear()
    if parsed.preset is not None or parsed.config is not None:
        if parsed.preset is not None and parsed.preset not in presets:
            raise UserError(f"There is no preset {parsed.preset!r}. Choose from: {', '.join(presets) or 'none'}.")
        saved = _saved_settings(parsed.config) if parsed.config else {}
        base = {**presets.get(parsed.preset, {}), **saved}
        origins = {name: f"--config {parsed.config}" if name in saved else f"--preset {parsed.preset}" for name in base}
        written = [part for name, value in base.items() for part in _as_flags(name, value)]
        parsed = parse(written + given, f"The settings of {parsed.config or parsed.preset} don't fit this script.\n")
        _note_origins(origins, parsed, schema, given)
    settings = schema(**{each.name: getattr(parsed, each.name) for each in fields(schema)})
    check_values(settings)
    if parsed.preset is not None:
        vars(settings)[_PRESET] = parsed.preset, presets[parsed.preset]
    return settings


def preset_of(settings: RunSettings) -> tuple[str, Mapping[str, Any]]:
    """The name and the values of the preset that the settings started from, if they did."""
    return vars(settings).get(_PRESET, ("", {}))


def _saved_settings(path: str) -> dict[str, Any]:
    file = Path(path).expanduser()
    file = file / "config.json" if file.is_dir() else file
    if "format_version" not in (by_hand := read_json_object(file)):
        return {name.removeprefix("--").replace("-", "_"): value for name, value in by_hand.items()}
    config = read_config(file)
    if config.get("schedule_steps") != config["recipe"].get("steps"):
        warn(
            f"That run was extended from {config.get('schedule_steps')} steps. A new run's schedules span all --steps."
        )
    return {**config["recipe"], **config["options"], "output_dir": None}  # a rerun gets a folder of its own


def _note_origins(origins: dict[str, str], parsed: Any, schema: type[RunSettings], typed: list[str]) -> None:
    """An error that names a flag or a value which the user never typed will say where it came from."""
    typed_names = {part.partition("=")[0].removeprefix("--").replace("-", "_").removeprefix("no_") for part in typed}
    for setting in fields(schema):
        name, value = setting.name, getattr(parsed, setting.name)
        if name in origins and name not in typed_names and value != setting.default:
            undo = flag(f"no_{name}") if value is True else flag(name)
            note = f"({' '.join(_as_flags(name, value))} comes from {origins[name]}. Pass {undo} to change it.)"
            set_elsewhere.update(dict.fromkeys([flag(name), *([value] if isinstance(value, str) else [])], note))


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
