"""Where a run came from: its recipe under a name and in a form fit to publish, and the code that ran it."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from gan_common.files import digest

DATA_SETTINGS = ("data", "source", "target", "target_test")  # they say where data is; facts say what it is

_PACKAGES = ("gan-common", "torch", "torchvision", "accelerate", "datasets", "torch-fidelity", "wandb", "numpy")


def recipe_hash(script: str, recipe: dict[str, Any], horizon: int, facts: dict[str, dict[str, Any]]) -> str:
    """The same for runs that make the same updates: on any layout, wherever the data is, extended or not."""
    paths = (*DATA_SETTINGS, "init_from")
    settings = {name: value for name, value in recipe.items() if name not in paths} | {"steps": horizon}
    return digest(script, settings, {name: each for name, each in facts.items() if name != "evaluation"})[:12]


def public_recipe(recipe: dict[str, Any], has_local_data: bool) -> dict[str, Any]:
    """Without the paths of the user's machine."""
    public = {name: value for name, value in recipe.items() if not (has_local_data and name in DATA_SETTINGS)}
    return public | ({"init_from": Path(recipe["init_from"]).name} if recipe.get("init_from") else {})


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def git_commit(script: Path) -> str | None:
    """Of the repository that the script is in, with -dirty if tracked files have changed."""
    command = ["git", "-C", str(script.parent), "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
