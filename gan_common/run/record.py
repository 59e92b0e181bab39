"""What the main process keeps of a run, in its folder and in W&B, from the first launch to the export."""

import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from PIL import Image
from torch import nn

from gan_common.messages import UserError, say
from gan_common.run.continuing import require_same_facts, require_same_recipe
from gan_common.run.provenance import git_commit, public_recipe, recipe_hash, versions
from gan_common.run.wandb_log import WandbLog
from gan_common.settings.fields import RunSettings, split_settings
from gan_common.storage.checkpoints import load_newest_checkpoint, save_checkpoint
from gan_common.storage.export import export_description, write_export
from gan_common.storage.folder import FORMAT_VERSION, RunFolder
from gan_common.training.layout import Layout

Facts = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Start:
    steps_done: int
    horizon: int
    state: dict[str, Any]


class Record:
    """Nothing is written before `begin`, so a mistake found by then leaves no trace."""

    def __init__(self, settings: RunSettings, accelerator: Accelerator) -> None:
        self._settings = settings
        self._accelerator = accelerator
        self._recipe, self._options = split_settings(settings)
        self._script = Path(sys.argv[0]).absolute()
        self._folder = RunFolder(Path(settings.output_dir or "runs").expanduser())
        self._wandb = WandbLog(settings, accelerator)
        self._origin: dict[str, Any] = {}  # what exports say of the run
        self._clock_zero = 0.0
        self._was_finished = False
        self.headline: dict[str, float] = {}  # the latest scores, to repeat at the end

    def earlier_facts(self) -> Facts:
        return self._earlier_config().get("facts", {})

    def has_trained(self) -> bool:
        """Whether the weights will come from the run folder."""
        if not self._settings.output_dir:
            return False
        return any(self._folder.checkpoints.glob("step-*")) or self._exported_step() >= self._settings.steps

    def begin(self, facts: Facts, layout: Layout, data_paths: list[Path]) -> Start:
        self._claim_folder(data_paths)
        steps, folder, earlier = self._settings.steps, self._folder, self._earlier_config()
        require_same_facts(folder.path, earlier.get("facts", {}), facts)
        exported = self._exported_step()
        if exported >= steps:
            say(f"{folder.path} is finished: it has done {exported} steps. Pass a larger --steps to train on.")
            if self._settings.wandb_artifact:
                say(f"Nothing is logged now. To add the artifact: wandb artifact put --type model {folder.export}")
            self._was_finished = True
            return Start(exported, steps, {})
        done, state = load_newest_checkpoint(folder.checkpoints)
        if done > steps:
            raise UserError(f"{folder.path} is at step {done} already. Pass --steps {done} or more.")
        horizon = earlier["schedule_steps"] if done else steps
        if earlier:
            say(
                f"Continuing {folder.path} after step {done}."
                if done
                else f"{folder.path} has no checkpoint: starting it again."
            )
        if horizon != steps:
            say(
                f"Learning-rate schedules keep the {horizon} steps that the run began with, then hold their last value."
            )
        facts, script = {**earlier.get("facts", {}), **facts}, self._script.stem
        self._origin = {"script": script, "recipe": public_recipe(self._recipe, bool(data_paths))}
        self._origin["data_fingerprint"] = facts.get("data", {}).get("fingerprint")
        config = {
            "format_version": FORMAT_VERSION,
            "script": script,
            "recipe_hash": recipe_hash(script, self._recipe, horizon, facts),
            "recipe": self._recipe,
            "options": {**self._options, "mixed_precision": self._accelerator.mixed_precision},
            "layout": {
                "device": self._accelerator.device.type,
                "processes": layout.processes,
                "micro_batches": len(layout.micro_batches),
                "group_size": layout.group_size,
            },
            "schedule_steps": horizon,
            "facts": facts,
            "versions": versions(),
            "git_commit": git_commit(self._script),
        }
        folder.begin(config, done)
        if self._script.is_file():
            folder.keep_script(self._script, done)
        say(f"Run folder: {folder.path}")
        self._wandb.start(folder, config)
        history = folder.history(done)
        for row in history:  # each launch is a W&B run of its own, with the whole history
            self._wandb.log(row)
        self._clock_zero = time.perf_counter() - max((row.get("perf/elapsed_s", 0) for row in history), default=0)
        return Start(done, horizon, state)

    @property
    def path(self) -> Path:
        return self._folder.path

    def write(self, step: int, row: dict[str, Any]) -> None:
        numbers = {key: value for key, value in row.items() if not isinstance(value, Image.Image)}
        for key in row.keys() - numbers.keys():
            self._folder.save_picture(key, row[key], step)
        axes = {
            "step": step,
            "images_seen": step * self._settings.batch_size,
            "perf/elapsed_s": time.perf_counter() - self._clock_zero,
        }
        if numbers and step:
            self._folder.append(axes | numbers)
        self._wandb.log(axes | row)

    def save_checkpoint(self, step: int, state: dict[str, Any]) -> None:
        save_checkpoint(self._folder.checkpoints, step, state)

    def keep_if_best(self, network: nn.Module, step: int, score: dict[str, Any]) -> None:
        """Lower is better. The export itself remembers the best score, so the two can't disagree after a kill."""
        best = export_description(self._folder.best)
        if best is None or score["value"] <= best["score"]["value"]:
            write_export(self._folder.best, network, step, score, self._origin)

    def stop(self, step: int) -> None:
        if self._settings.checkpoint_every:
            where = shlex.quote(str(self._folder.path))
            say(f"Stopped and saved after step {step}. To continue, run the same command with --output-dir {where}")
        else:
            say(f"Stopped after step {step}. Nothing was saved, because --checkpoint-every is 0.")
        self._wandb.finish({})
        self._folder.release()

    def finish(self, network: nn.Module, step: int) -> None:
        folder, best, final = self._folder, export_description(self._folder.best), None
        lines, summary = [f"\nFinished {step} steps."], {}
        lines += [f"  {key}: {value:.3f}" for key, value in self.headline.items()]
        if best:
            score, key = best["score"], best["score"]["key"]
            value = next((row.get(key) for row in folder.rows() if row["step"] == step), None)
            final = None if value is None else {**score, "value": value}
            summary = {f"best/{key.removeprefix('eval/')}": score["value"], "best/step": best["step"]}
            last = f"final {value:.2f}, " if final else ""
            lines.append(f"  {key}: {last}best {score['value']:.2f} at step {best['step']} (lower is better)")
            lines.append(f"    from {score['generated_samples']:,} generated and {score['real_samples']:,} real images")
        if not self._was_finished:
            write_export(folder.export, network, step, final, self._origin)
        self._wandb.finish(summary, folder.export)
        places = {
            "last model": folder.export,
            "best model": best and folder.best,
            "pictures": any(folder.samples.glob("*.png")) and folder.samples,
            "metrics": folder.metrics,
            "W&B": self._wandb.whereabouts,
        }
        say("\n".join(lines + [f"  {name + ':':<12}{place}" for name, place in places.items() if place]))
        folder.release()

    def _exported_step(self) -> int:
        return (export_description(self._folder.export) or {}).get("step", 0)

    def _earlier_config(self) -> dict[str, Any]:
        config = self._folder.config() if self._settings.output_dir else None
        if config:
            require_same_recipe(self._folder.path, config["recipe"], self._recipe)
        return config or {}

    def _claim_folder(self, data_paths: list[Path]) -> None:
        for data in data_paths:
            if self._folder.path.resolve().is_relative_to(data):
                raise UserError(
                    f"The run folder would be inside the data, {data}, where its pictures would be trained on.\n"
                    "Choose an --output-dir outside it."
                )
        if not self._settings.output_dir:
            self._folder = RunFolder.make_new(self._script.stem)
        self._folder.claim()
