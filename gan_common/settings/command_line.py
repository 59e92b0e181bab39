"""From the command line to settings. Later wins: defaults, then --preset, then --config, then flags."""

import io
import json
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from gan_common._internal.files import read_json_object
from gan_common._internal.messages import UserError, say, warn, with_origins
from gan_common._internal.notebook import is_in_a_cell
from gan_common.settings.fields import Preset, RunSettings, check_values, flag, split_settings, with_role
from gan_common.settings.help import help_text
from gan_common.storage.folder import CONFIG_KEYS, RunFolder, read_config
from gan_common.storage.migrations import options_that_stay, preset_of_an_early_run

Settings = TypeVar("Settings", bound=RunSettings)
Presets = Mapping[str, Mapping[str, Any]]

_RESERVED = ("config", "preset", "help")
_PRESET, _ORIGINS = "parsed with preset", "origins of values"  # beside the fields, under names that no field can have


def parse_settings(
    schema: type[Settings],
    presets: Presets | None = None,
    args: Sequence[str] | None = None,
    **values: Any,
) -> Settings:
    """Read the command line into settings. Later wins: the defaults, then `--preset`, then `--config`, then flags.

    A run that is continued keeps its preset as it was when the run began.

    Args:
        schema: A dataclass that extends `RunSettings`. Each field is a flag, and its docstring is the flag's help.
        presets: Named sets of changes to the defaults, which `--preset` chooses from. With no `--preset`, or with
            `--preset auto`, the schema's `auto_preset` method chooses.
        args: The flags to read. By default `sys.argv`, or none in a notebook's cell.
        values: More flags, as keywords: `preset="cifar10", steps=200`. They win over `args`.
    """
    presets, kinds = presets or {}, get_type_hints(schema)
    own_arguments = [] if is_in_a_cell() else sys.argv[1:]
    arguments = own_arguments if args is None else args
    if reserved := [setting.name for setting in fields(schema) if setting.name in _RESERVED]:
        raise UserError(
            f"{schema.__name__} has a setting called {reserved[0]}, but every script has a {flag(reserved[0])} "
            f"already. Give yours another name, such as model_{reserved[0]}."
        )
    if "--help" in arguments or "-h" in arguments:
        say(help_text(schema, {name: " ".join(flags_for(changes)) for name, changes in presets.items()}))
        sys.exit(0)

    typed = _spelt_for_tyro(_without_a_logged_config(arguments), kinds)
    _refuse_lost_values(typed, schema, kinds)
    typed += flags_for(values)
    parsed = _parse(schema, typed)
    config = parsed.config
    saved = _saved_settings(config, kinds) if config else {}
    given = _spelt_for_tyro(flags_for(saved), kinds) + typed
    if saved:
        parsed = _parse(schema, given, origin=config)
    asked, without_preset = parsed.preset, _settings_from(parsed, schema)
    if asked not in (None, "auto", *presets):
        raise UserError(f"There is no preset {asked!r}. Choose from: {', '.join(presets) or 'none'}.")
    preset = _preset_of_run(without_preset, presets, asked, _names_in(typed))
    is_continued = preset is not None
    if not is_continued:
        if asked in presets:
            preset = Preset(asked, presets[asked])
            _require_an_effect(preset, saved, config)
        preset = without_preset.fit_preset(preset, _names_in(given))
    preset = preset or without_preset.auto_preset(_names_in(given)) or Preset("", {})
    older = flags_for(_old_defaults(without_preset, config))
    if preset.settings or older:
        parsed = _parse(schema, flags_for(preset.settings) + older + given, origin=preset.name)

    unnamed = "the run that is continued" if is_continued else "the other settings"
    origins = dict.fromkeys(preset.settings, f"--preset {preset.name}" if preset.name else unnamed)
    notes = _notes_on(origins | dict.fromkeys(saved, f"--config {config}"), parsed, schema, typed)
    try:
        settings = _settings_from(parsed, schema)
    except UserError as error:
        raise UserError(with_origins(str(error), notes)) from None
    vars(settings).update({_PRESET: preset, _ORIGINS: notes})
    return settings


def preset_of(settings: RunSettings) -> Preset:
    """The preset that the settings started from. If there was none, its name is empty.

    Args:
        settings: What `parse_settings` returned.
    """
    return vars(settings).get(_PRESET, Preset("", {}))


def origins_of(settings: RunSettings) -> dict[str, str]:
    """For each flag and value that the user did not type, a note on where it came from."""
    return vars(settings).get(_ORIGINS, {})


def _without_a_logged_config(arguments: Sequence[str]) -> Sequence[str]:
    """A sweep that requeues a run adds all that the run logged as flags. The others began it, and do so again."""
    if not {"format_version", "recipe"} <= _names_in(list(arguments)):
        return arguments
    logged = tuple("--preset={" if key == "preset" else f"--{key}=" for key in CONFIG_KEYS)  # that is a flag too
    return [argument for argument in arguments if not argument.startswith(logged)]


def _refuse_lost_values(flags: list[str], schema: type[RunSettings], kinds: dict[str, Any]) -> None:
    """A later flag replaces an earlier one. That must not pass where the user surely means both."""
    uses: dict[str, list[list[str]]] = defaultdict(list)
    values: list[str] = []
    for part in flags:
        if part.startswith("--"):
            name, *values = part[2:].split("=", 1)
            uses[name.replace("-", "_")].append(values)
        else:
            values.append(part)
    for setting in fields(schema):
        name, given = setting.name, uses[setting.name]
        every_value = list(dict.fromkeys(value for use in given for value in use))
        if "if_several" in setting.metadata and len(every_value) > 1:
            raise UserError(f"{flag(name)} takes one value, not {len(every_value)}. {setting.metadata['if_several']}")
        if ... in get_args(kinds[name]) and given and given[-1] and not set(every_value) <= set(given[-1]):
            raise UserError(
                f"{flag(name)} is given {len(given)} times, and only the last would count. Give it once, as in: "
                f"{flag(name)} {shlex.join(every_value)}"
            )


def _preset_of_run(settings: RunSettings, presets: Presets, asked: str | None, typed: set[str]) -> Preset | None:
    """The preset of the run in --output-dir, unless there is none or another preset is asked for."""
    config = RunFolder(Path(settings.output_dir).expanduser()).config() if settings.output_dir else None
    if config is None:
        return None
    preset = config.get("preset") or preset_of_an_early_run(config, set().union(*presets.values()), asked, typed)
    if asked not in (None, "auto", preset["name"]):
        return None
    return Preset(
        preset["name"], {name: value for name, value in preset["settings"].items() if hasattr(settings, name)}
    )


def _old_defaults(settings: RunSettings, config: str | None) -> dict[str, Any]:
    """Where a script gives an `added` setting a better default, the run in --output-dir or --config keeps the old."""
    earlier = RunFolder(Path(settings.output_dir).expanduser()).config() if settings.output_dir else None
    if earlier is None and config:
        earlier = read_json_object(_config_file(config))
    if not earlier or "recipe" not in earlier:
        return {}
    now, options = split_settings(settings)
    changed = {name: old for name, old in with_role(settings, "added").items() if now.get(name, old) != old}
    kept = {name: old for name, old in options_that_stay(earlier).items() if name in now | options}
    return kept | {name: old for name, old in changed.items() if earlier["recipe"].get(name, old) == old}


def _config_file(path: str) -> Path:
    file = Path(path).expanduser()
    return file / "config.json" if file.is_dir() else file


def _require_an_effect(preset: Preset, saved: dict[str, Any], config: str | None) -> None:
    """A run's config.json has every setting, and so overrides all of a preset."""
    overridden = {name: saved[name] for name in preset.settings if name in saved}
    if len(overridden) == len(preset.settings) and flags_for(overridden) != flags_for(preset.settings):
        raise UserError(f"--config {config} overrides all that --preset {preset.name} sets. Leave one of them out.")


def _parse(schema: type[RunSettings], flags: list[str], origin: str | None = None) -> Any:
    """The schema's fields, with `preset` and `config`. `origin` is to blame for a flag that does not fit."""
    import tyro

    extra: list[Any] = [(name, str | None, field(default=None)) for name in ("preset", "config")]
    command = make_dataclass("Command", extra, bases=(schema,), kw_only=True)
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(command, args=flags, description=schema.__doc__)
    except SystemExit as exit:
        if not exit.code:
            raise
        blame = f"The settings of {origin} don't fit this script.\n" if origin else ""
        raise UserError(blame + _without_frame(complaint.getvalue())) from None


def _settings_from(parsed: Any, schema: type[Settings]) -> Settings:
    settings = schema(**{setting.name: getattr(parsed, setting.name) for setting in fields(schema)})
    check_values(settings)
    return settings


def _saved_settings(path: str, kinds: dict[str, Any]) -> dict[str, Any]:
    file = _config_file(path)
    if "format_version" not in (by_hand := read_json_object(file)):
        saved = {name.removeprefix("--").replace("-", "_"): value for name, value in by_hand.items()}
        for name, value in saved.items():
            _require_a_flag_for(name, value, kinds | {"preset": str | None}, path)
        return saved
    config = read_config(file)
    if config.get("schedule_steps") != config["recipe"].get("steps"):
        warn(
            f"That run was extended from {config.get('schedule_steps')} steps. A new run's schedules span all --steps."
        )
    return {**config["recipe"], **config["options"], "output_dir": None}  # a rerun gets a folder of its own


def _require_a_flag_for(name: str, value: Any, kinds: dict[str, Any], path: str) -> None:
    """Refuse what the parser would misread, such as null as the text "None"."""
    if name in ("config", "help", "h"):
        raise UserError(f"{path} has the key {name!r}, which works only on the command line. Remove it.")
    parts = value if isinstance(value, list) else [value]
    is_nested = any(isinstance(part, dict | list) for part in parts)
    has_a_flag = isinstance(value, list) and any(str(part).startswith("--") for part in parts)
    is_missing = None in parts and name in kinds and NoneType not in get_args(kinds[name])
    if is_nested or has_a_flag or is_missing:
        raise UserError(f"{path} gives {name} the value {json.dumps(value)}, which {flag(name)} can't take. Change it.")


def _names_in(flags: list[str]) -> set[str]:
    names = {part[2:].partition("=")[0].replace("-", "_") for part in flags if part.startswith("--")}
    return names | {name.removeprefix("no_") for name in names}


def flags_for(values: Mapping[str, Any]) -> list[str]:
    return [part for name, value in values.items() for part in _as_flags(name, value)]


def _notes_on(origins: dict[str, str], parsed: Any, schema: type[RunSettings], typed: list[str]) -> dict[str, str]:
    notes, typed_names = {}, _names_in(typed)
    for setting in fields(schema):
        name, value = setting.name, getattr(parsed, setting.name)
        if name in origins and name not in typed_names and value != setting.default:
            undo = flag(f"no_{name}") if value is True else flag(name)
            note = f"({' '.join(_as_flags(name, value))} comes from {origins[name]}. Pass {undo} to change it.)"
            notes[flag(name)] = note
            if isinstance(value, str):
                notes[value] = note
    return notes


def _as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, list | tuple):
        return [flag(name), *map(str, value)]
    return [f"{flag(name)}={value}"]


def _spelt_for_tyro(arguments: Sequence[str], kinds: dict[str, Any]) -> list[str]:
    return [part for argument in arguments for part in _as_typed(argument, kinds)]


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
