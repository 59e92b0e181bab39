"""Whether a launch may continue the run in its folder."""

from pathlib import Path
from typing import Any

from gan_common.messages import UserError
from gan_common.run.provenance import DATA_SETTINGS
from gan_common.settings.fields import flag

# More steps extend a run, and data is known by its content, wherever it has moved to.
_MAY_DIFFER = ("steps", *DATA_SETTINGS)


def require_same_recipe(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    # A setting that one side lacks was added to the script or removed from it, and can't be compared.
    names = [name for name in now if name in before and name not in _MAY_DIFFER]
    _refuse(
        folder, [f"{flag(name)} was {before[name]} and is {now[name]}" for name in names if before[name] != now[name]]
    )


def require_same_facts(folder: Path, before: dict[str, dict[str, Any]], now: dict[str, dict[str, Any]]) -> None:
    """Facts are what tracked objects say of themselves: the data's content, the networks, and how scores are taken."""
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
            f"Continue it with its script, its data and --config {folder / 'config.json'}, "
            "or choose a new --output-dir."
        )
