"""What earlier launches have left in a run folder, and where this launch starts. For the main process."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gan_common._internal.messages import UserError, say, warn
from gan_common.data.image_set import TRAINING_ROWS
from gan_common.run.recipe import Facts, Recipe, require_same_facts
from gan_common.settings.fields import RunSettings
from gan_common.storage.checkpoints import load_newest_checkpoint
from gan_common.storage.export import export_description
from gan_common.storage.folder import RunFolder
from gan_common.storage.migrations import DATA_RULES


@dataclass(frozen=True)
class Earlier:
    """What a script needs to know of them before its loop."""

    horizon: int
    has_trained: bool = False  # whether the weights will come from the run folder
    facts: Facts = field(default_factory=dict)
    data_rules: int = DATA_RULES
    group_size: int = 0


@dataclass(frozen=True)
class Start:
    steps_done: int
    horizon: int
    state: dict[str, Any]  # from the checkpoint of that step, or empty if there is none
    was_finished: bool = False
    evaluations_due: Sequence[str] = ()  # at that step, which an earlier launch did not get to


def earlier_config(folder: RunFolder, settings: RunSettings, sources: set[str] | None) -> dict[str, Any]:
    """Empty for a new run. A run with another recipe is refused."""
    config = folder.config() if settings.output_dir else None
    if config:
        Recipe(settings).require_same(folder.path, config["recipe"], sources)
    return config or {}


def read_earlier(folder: RunFolder, settings: RunSettings) -> Earlier:
    config = earlier_config(folder, settings, sources=None)
    if not config:
        return Earlier(settings.steps)
    has_checkpoint = any(folder.checkpoints.glob("step-*"))
    return Earlier(
        horizon=config["schedule_steps"] if has_checkpoint else settings.steps,
        has_trained=has_checkpoint or _exported_step(folder) >= settings.steps,
        facts=config.get("facts", {}),
        data_rules=config.get("data_rules", 1),
        group_size=config.get("layout", {}).get("group_size", 0),
    )


def require_same_data(folder: RunFolder, earlier: Earlier, facts: Facts) -> None:
    if earlier.data_rules < DATA_RULES and any(TRAINING_ROWS in topic for topic in facts.values()):
        raise UserError(
            f"An earlier release began {folder.path}, and held out other images than this one does.\n"
            "Load the data after the line that makes the Run, and it will keep them."
        )
    require_same_facts(folder.path, earlier.facts, facts)


def find_start(folder: RunFolder, settings: RunSettings, config: dict[str, Any]) -> Start:
    """`config` is that of the earlier launches, if any."""
    if _exported_step(folder) >= settings.steps:
        return _after_the_end(folder, settings, config)
    done, state = load_newest_checkpoint(folder.checkpoints, config.get("recipe_hash"))
    if not done:
        if config:
            _refuse_to_replace_models(folder, config)
            say(f"{folder.path} has no checkpoint: starting it again.")
        return Start(0, settings.steps, {})
    if done > settings.steps:
        raise UserError(f"{folder.path} is at step {done} already. Pass --steps {done} or more.")
    say(f"Continuing {folder.path} after step {done}.")
    if (horizon := config["schedule_steps"]) != settings.steps:
        say(f"The built-in schedules keep the {horizon} steps that the run began with, then hold their last value.")
    if (was_exact := config["options"].get("exact", False)) != settings.exact:
        warn(
            f"This run was trained {'with' if was_exact else 'without'} --exact until now, so it will equal an exact "
            "run only up to rounding."
        )
    return Start(done, horizon, state, evaluations_due=folder.evaluations_due(done))


def _after_the_end(folder: RunFolder, settings: RunSettings, config: dict[str, Any]) -> Start:
    """The last checkpoint is loaded all the same, because the script's lines after the loop are about to run."""
    steps = _exported_step(folder)
    say(f"{folder.path} is finished: it has done {steps} steps. Pass a larger --steps to train on.")
    if settings.wandb_artifact:
        say(f"Nothing is logged now. To add the artifact: wandb artifact put --type model {folder.export}")
    with suppress(UserError):
        done, state = load_newest_checkpoint(folder.checkpoints, config.get("recipe_hash"))
        if done == steps:
            return Start(steps, steps, state, was_finished=True)
    warn("It has no checkpoint of its last step, so any code after the loop sees untrained networks.")
    return Start(steps, steps, {}, was_finished=True)


def _refuse_to_replace_models(folder: RunFolder, config: dict[str, Any]) -> None:
    """For a run that has no checkpoint. One that was killed before its first starts again, and keeps its best."""
    if exported := _exported_step(folder):
        reached, model = exported, folder.path
    elif exports := folder.best_exports() + folder.named_exports():
        steps = [(export_description(export) or {})["step"] for export in exports]
        reached, model = max(*steps, folder.metrics.last_row().get("step", 0)), exports[0]
        if folder.checkpoints.is_dir() and reached <= config["options"]["checkpoint_every"]:
            return
    else:
        return
    raise UserError(
        f"{folder.path} reached step {reached} and has no checkpoint, so it can't train on, and starting again "
        f"would replace its results.\nChoose a new --output-dir. To start from its model, add --init-from {model}."
    )


def _exported_step(folder: RunFolder) -> int:
    return (export_description(folder.export) or {}).get("step", 0)
