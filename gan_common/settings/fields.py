"""The settings that every training script has, which settings make up a recipe, and which values they may take."""

import json
import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from inspect import formatannotation
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_type_hints

import numpy as np

from gan_common._internal.limits import Limits
from gan_common._internal.messages import UserError

Count = Annotated[int, Limits(1)]
"""A setting that is a whole number from 1 up."""


class Preset(NamedTuple):
    """A named recipe."""

    name: str
    """What `--preset` calls it."""
    settings: Mapping[str, Any]
    """Its changes to the defaults."""


def option(default: Any) -> Any:
    """Declare a setting that is no part of the recipe, so that it may change when a run continues.

    Args:
        default: The setting's default, as in `log_every: int = option(50)`.
    """
    return field(default=default, metadata={"role": "option"})


def added(default: Any) -> Any:
    """Declare a setting of the recipe that is newer than some of your runs, which behaved as its default does.

    At that default it stays out of the recipe's hash, so old and new runs still group. An old run continues only at it.
    A subclass may declare the setting again with a better default, which then holds for new runs alone.

    Args:
        default: The value that changes nothing, as in `noise_weight: float = added(0.0)`.
    """
    return field(default=default, metadata={"role": "added"})


def location(default: Any, *, may_move: bool = True) -> Any:
    """Declare a setting that says where something is, when a fact of the run already says what it holds.

    It stays out of the recipe's hash. With `may_move` it may also change when the run continues.
    """
    return field(default=default, metadata={"role": "location" if may_move else "fixed location"})


@dataclass(kw_only=True)
class _Length:
    """Batch, steps and seed."""

    batch_size: Count = 64
    """The global batch: images per update, over all processes and accumulation steps."""
    steps: Count = 3000
    """Updates of the generator."""
    seed: int = 0
    """Decides the initial weights, the data order and all noise."""
    norm_group: Count = 8
    """Samples that BatchNorm and a loss see together. The batch is dealt out in such groups."""


@dataclass(kw_only=True)
class _Computing:
    """Memory and speed."""

    accumulation_steps: Count = option(1)
    """Micro-batches per process and update. More saves memory and gives the same run."""
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(None)
    """By default, the launcher's."""
    cuda_graphs: bool = option(True)
    """On one GPU, replay a step's kernels without its Python, wherever that gives the same run."""
    compile: bool = option(False)
    """Compile the networks with torch.compile, where that is safe. The first steps take a while."""
    deterministic: bool = option(False)
    """Ask a GPU for repeatable kernels, which are slower."""
    exact: bool = option(False)
    """Give the same bits on any layout, on one kind of device. It is slower, and uses one thread in each process."""
    profile: bool = option(False)
    """Time the first steps, say where the time goes, and save a trace. Training goes on."""


@dataclass(kw_only=True)
class _Keeping:
    """The run folder."""

    output_dir: str | None = option(None)
    """The run folder. A run that is already there is continued. By default, a new folder under runs/."""
    log_every: int = option(50)
    """Steps between logged losses; 0 for none."""
    checkpoint_every: int = option(500)
    """Steps between checkpoints; 0 for none."""
    max_minutes: float = option(0.0)
    """End the launch after this long, with a checkpoint and an export. The same command goes on. 0 for no limit."""


@dataclass(kw_only=True)
class WandbSettings:
    """Weights & Biases."""

    wandb: Literal["auto", "online", "offline", "disabled"] = option("auto")
    """auto is online if you are logged in to W&B, else offline."""
    wandb_project: str | None = option(None)
    """By default WANDB_PROJECT, or gan-common."""
    wandb_entity: str | None = option(None)
    """The team or user. By default WANDB_ENTITY, or your account's."""
    wandb_name: str | None = option(None)
    """By default WANDB_NAME, or the script's or folder's name, the settings that you changed, and the seed."""
    wandb_group: str | None = option(None)
    """By default WANDB_RUN_GROUP, or the experiment's hash, which all seeds share."""
    wandb_tags: tuple[str, ...] = option(())
    """By default WANDB_TAGS."""
    wandb_pictures: Literal["generated", "all", "none"] = option("generated")
    """Which pictures W&B gets. generated leaves out any that show your images, or something made from one."""
    wandb_artifact: bool = option(False)
    """Log the export as an artifact at the end."""


@dataclass(kw_only=True)
class RunSettings(WandbSettings, _Keeping, _Computing, _Length):
    """Subclass this in a script. A setting that the script adds is part of the recipe, unless it is an `option`."""

    first_in_help: ClassVar[tuple[str, ...]] = ("data", "image_size")
    """The script's own settings that `--help` begins with."""

    def fit_preset(self, named: Preset | None, given: Collection[str]) -> Preset | None:
        """The preset for a new run, from the one that `--preset` named. Override it to add what a file decides.

        The run stores the result, and continues with it. If it is None, `auto_preset` is asked.

        Args:
            named: What `--preset` named, or None.
            given: The names of the settings that flags or `--config` gave. The others are at their defaults.
        """
        return named

    def auto_preset(self, given: Collection[str]) -> Preset | None:
        """The preset for a new run that names none. Override it to pick one for the data, and `say` which.

        Args:
            given: The names of the settings that flags or `--config` gave. The others are at their defaults.
        """
        return None


def with_role(settings: RunSettings, role: str) -> dict[str, Any]:
    """The defaults that `option`, `added` or `location` declared. A setting keeps its role when it is redeclared."""
    bases = [base for base in type(settings).__mro__ if is_dataclass(base)]
    declared = [setting for base in bases for setting in fields(base) if setting.metadata.get("role") == role]
    return _as_saved({setting.name: setting.default for setting in declared})


def split_settings(settings: RunSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The recipe and the options."""
    names = with_role(settings, "option")
    values = _as_saved(asdict(settings))
    return (
        {name: value for name, value in values.items() if name not in names},
        {name: value for name, value in values.items() if name in names},
    )


def check_values(settings: RunSettings) -> None:
    """Settings that were made in Python are held to the same rules as flags."""
    kinds, annotated = get_type_hints(type(settings)), get_type_hints(type(settings), include_extras=True)
    for setting in fields(settings):
        name, value = setting.name, getattr(settings, setting.name)
        default = setting.default if setting.default_factory is MISSING else setting.default_factory()
        if value is not default and not _is_of_kind(value, kinds[name]):
            kind = formatannotation(kinds[name]).replace("typing.", "")
            raise UserError(f"{flag(name)} can't be {value!r}. It takes: {kind}")
        defaults = _numbers(default)
        limits = _limits_in(annotated[name]) or Limits(-math.inf if any(number < 0 for number in defaults) else 0)
        for number in _numbers(value):
            if not (limits.low <= number <= limits.high and (math.isfinite(number) or number in defaults)):
                raise UserError(f"{flag(name)} can't be {number}. Give {limits}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_saved(values: dict[str, Any]) -> dict[str, Any]:
    """The values as they will read back from config.json."""
    return json.loads(json.dumps(values, default=str))


def _is_of_kind(value: Any, kind: Any) -> bool:
    from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

    for spelling in (value, _plain(value)):
        with suppress(TypeCheckError):
            check_type(spelling, kind, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
            return True
    return False


def _plain(value: Any) -> Any:
    """A path serves as text, a list as a tuple, and NumPy's numbers as Python's."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _numbers(value: Any) -> list[float]:
    parts = value if isinstance(value, list | tuple) else [value]
    return [part for part in parts if isinstance(part, int | float)]


def _limits_in(kind: Any) -> Limits | None:
    return kind if isinstance(kind, Limits) else next(filter(None, map(_limits_in, get_args(kind))), None)
