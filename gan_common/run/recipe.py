"""The settings that decide a run: how they compare with an earlier launch's, their hash, and their public form."""

import os
import re
from collections.abc import Collection
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from gan_common._internal.digests import digest
from gan_common._internal.display import setting_text
from gan_common._internal.messages import UserError
from gan_common.settings.command_line import preset_of
from gan_common.settings.fields import RunSettings, flag, split_settings, with_role

Facts = dict[str, dict[str, Any]]
"""What is true of a run beyond its settings, by topic: the data's content, the networks, how scores are taken."""

# The folders of an absolute path inside a longer text. Those of a URL on the web don't count.
_FOLDERS_IN_TEXT = re.compile(r"""(?:(?<=[\s=,(\['"])~?|file://|(?<=\w:)(?!//))/(?:[^\s,'"/]+/)+""")


class Recipe:
    """A setting that names tracked data counts by that data's content, so the data may move."""

    def __init__(self, settings: RunSettings) -> None:
        self.values, self.options = split_settings(settings)
        self._locations = set(with_role(settings, "location"))
        self._fixed_locations = set(with_role(settings, "fixed location"))
        self._before_they_were_added = with_role(settings, "added")

    def require_same(self, folder: Path, before: dict[str, Any], sources: Collection[str] | None) -> None:
        """`sources` name the tracked data. While they are None, any text might turn out to be one."""
        may_differ = {"steps", *self._data_settings(sources)}
        before = self._before_they_were_added | before
        # Any other setting that one side lacks was added to the script or removed from it, and can't be compared.
        compared = {name: value for name, value in self.values.items() if name in before and name not in may_differ}
        _refuse(
            folder,
            [f"{flag(name)} was {before[name]} and is {now}" for name, now in compared.items() if before[name] != now],
        )

    def shared_by_all_processes(self, sources: Collection[str] | None) -> Facts:
        """Data may be at another path on each machine. Of the options, these decide what the processes do together."""
        paths = self._data_settings(sources) | self._fixed_locations
        recipe = {name: "given" if name in paths and value else value for name, value in self.values.items()}
        options = {
            name: value
            for name, value in self.options.items()
            if name.endswith("_every") or name in ("accumulation_steps", "exact")
        }
        return {"settings": {flag(name): value for name, value in (recipe | options).items()}}

    def hashes(self, code: str, horizon: int, facts: Facts, sources: Collection[str]) -> dict[str, str]:
        """The recipe's is the same for runs that make the same updates: on any layout, wherever the data is, extended
        or not. The experiment's is the same for all its seeds too."""
        unused = {name for name, default in self._before_they_were_added.items() if self.values[name] == default}
        left_out = self._data_settings(sources) | self._fixed_locations | unused
        settings = {name: value for name, value in self.values.items() if name not in left_out} | {"steps": horizon}
        return {
            "recipe_hash": digest(code, settings, facts)[:12],
            "experiment_hash": digest(code, settings | {"seed": None}, facts)[:12],
        }

    def public(self, sources: Collection[str]) -> dict[str, Any]:
        """The recipe without the user's paths. Local data is left out, and any other path is cut to its name."""
        data, public = self._data_settings(sources), {}
        for name, value in self.values.items():
            is_path = name in self._fixed_locations or any(map(_is_local, _texts(value)))
            if not is_path:
                public[name] = without_absolute_paths(value)
            elif name not in data:
                public[name] = _without_folders(value)
        return public

    def _data_settings(self, sources: Collection[str] | None) -> set[str]:
        texts = {name: _texts(value) for name, value in self.values.items()}
        named = {name for name, parts in texts.items() if parts and (sources is None or set(parts) <= set(sources))}
        return self._locations | named


def changes_to(settings: RunSettings, steps: int) -> list[str]:
    """Words for a run's name: its preset, and each setting of the recipe but the seed that differs from that."""
    preset, of_the_preset = preset_of(settings)
    usual = {
        setting.name: setting.default if setting.default_factory is MISSING else setting.default_factory()
        for setting in fields(settings)
    }
    recipe = split_settings(settings)[0] | {"steps": steps}
    is_the_default = all(usual[name] == value for name, value in of_the_preset.items() if name in recipe)
    words, usual = [] if is_the_default else [preset], usual | dict(of_the_preset)
    for name, value in recipe.items():
        if name != "seed" and setting_text(name, value) != setting_text(name, usual[name]):
            words.append(setting_text(name, value))
    return list(filter(None, words))


def without_absolute_paths(value: Any) -> Any:
    """A value that JSON can hold, with each absolute path in it cut to its last part."""
    if isinstance(value, dict):
        return {without_absolute_paths(key): without_absolute_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_absolute_paths, value))
    if not isinstance(value, str):
        return value
    return Path(value).name if value.startswith("~/") or Path(value).is_absolute() else _FOLDERS_IN_TEXT.sub("", value)


def require_same_facts(folder: Path, before: Facts, now: Facts) -> None:
    _refuse(
        folder,
        [
            f"{name}: {key} was {before[name][key]!s:.200} and is {value!s:.200}"
            for name in now.keys() & before.keys()
            for key, value in now[name].items()
            if before[name].get(key, value) != value
        ],
    )


def _refuse(folder: Path, differences: list[str]) -> None:
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise UserError(
            f"{folder} holds a different run:{listed}\n"
            f"Continue it with its script, its data and --config {folder / 'config.json'}.\n"
            f"Or choose a new --output-dir, and add --init-from {folder} to start from its weights."
        )


def _texts(value: Any) -> list[str]:
    parts = value if isinstance(value, list) else [value]
    return [part for part in parts if isinstance(part, str) and part]


def _is_local(text: str) -> bool:
    return text.startswith(("~", "./", "../")) or Path(text).is_absolute() or os.path.exists(text)  # noqa: PTH110


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) else value
