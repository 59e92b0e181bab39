"""Reading what earlier releases wrote as if it were today's format. Files on disk are left as they are."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from gan_common._internal.files import read_json_object
from gan_common._internal.messages import warn
from gan_common._internal.private_names import tree_leaves
from gan_common.training.streams import keyed_rng

DATA_RULES = 2  # in config.json. With 1, or with none, images were held out by their position


def split_by_position(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that trained, and the `count` that were held out."""
    warn("An earlier release began this run, so it keeps its held-out images, copies of which may train.", once=True)
    order = keyed_rng("held out").permutation(rows)
    return np.sort(order[count:]), np.sort(order[:count])


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    if config["format_version"] == 1:  # it had a fixed set of scores
        lower, higher = ("fid", "fd_resnet18"), ("condition_accuracy", "target_accuracy", "source_accuracy")
        scores = {f"eval/{name}": {"better": "lower" if name in lower else "higher"} for name in lower + higher}
        facts = config.get("facts", {})
        if "data" in facts and (not facts["data"].get("classes") or config.get("script") == "train_dcgan"):
            # The run used no labels, so it does not matter that more kinds of label are found now.
            facts = facts | {
                "data": {key: value for key, value in facts["data"].items() if key not in ("classes", "labels")}
            }
        return config | {"scores": scores, "facts": facts}
    return config


def earlier_wandb_id(run_folder: Path) -> str | None:
    file = run_folder / "wandb" / "trail.json"
    return read_json_object(file).get("id") if file.exists() else None


def typed_data_paths(config: dict[str, Any]) -> list[str]:
    """Earlier releases kept only the flags, whose paths are right from the folder that the run was launched in."""
    settings = config.get("recipe", {}) | config.get("options", {})
    names = ("data", "test_data", "data_a", "data_b", "source", "target", "target_test")
    values = [settings.get(name) for name in names]
    return [leaf for leaf in tree_leaves(values) if leaf and isinstance(leaf, str)]


def preset_of_an_early_run(
    config: dict[str, Any], names: Collection[str], asked: str | None, typed: Collection[str]
) -> dict[str, Any]:
    """A run that recorded no preset keeps its own value of each setting in `names`, which today's presets change.

    That is under the name that this launch has `asked` for, if the same command can have begun the run. `typed` names
    the flags of its command line.
    """
    was_ignored = "preset" not in typed  # as it was in a --config file
    networks_fit = "projected" in config["recipe"].values() or "architecture" in typed or "discriminator" in typed
    is_adaptation = "backbone" in config["recipe"] and "method" in config["recipe"]
    has_changed = asked == "photos" and (networks_fit or is_adaptation)  # the other presets are as they were
    return {
        "name": asked if asked not in (None, "auto") and (was_ignored or has_changed) else "",
        "settings": {name: value for name, value in (config["recipe"] | config["options"]).items() if name in names},
    }


def options_that_stay(config: dict[str, Any]) -> dict[str, Any]:
    """Defaults of earlier releases, which a run can't change once it has trained or taken a score with them."""
    settings = config.get("options", {}) | config.get("recipe", {})
    return {name: old for name, old in {"eval_samples": 2000, "norm_group": 8}.items() if settings.get(name) == old}


def upgraded_export(description: dict[str, Any]) -> dict[str, Any]:
    if description["format_version"] == 1:  # it had no check, and its only scores were Frechet distances
        score = description.get("score")
        if score:
            about = f"from {score['generated_samples']:,} generated and {score['real_samples']:,} real images"
            score = score | {"better": "lower", "about": about}
        description = description | {"score": score, "signature": None, "check": None, "data": {}}
    return {"task": task_of(description)} | description if "architecture" in description else description


def task_of(description: dict[str, Any]) -> str | None:
    """What an export's network does. It is None for a network of the user's own, whose signature tells."""
    arguments = description["arguments"]
    if "masks" in description.get("data", {}):
        return "segmentation"
    if not arguments:
        return None
    return "generation" if "latent_dim" in arguments else "classification" if "classes" in arguments else "translation"
