"""What a run writes, to its folder and to W&B: its config, a row for each step, checkpoints, exports and a summary."""

import math
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from PIL import Image
from torch import nn

from gan_common._internal.digests import digest
from gan_common._internal.display import score_text
from gan_common._internal.files import refuse_inside_data
from gan_common._internal.messages import UserError, say, warn
from gan_common._internal.notebook import InlinePictures, if_this_cell_fails
from gan_common._internal.run_state import RunState, fail_current_run
from gan_common._internal.source_code import code_hash
from gan_common.run.environment import code_files, git_commit, other_code, running_script, versions
from gan_common.run.recipe import Facts, Recipe, changes_to
from gan_common.run.resuming import Earlier, Start, earlier_config, find_start, require_same_data
from gan_common.run.tracked import Tracked
from gan_common.run.wandb_log import FREE_OF_DATA, Outcome, WandbLog, is_wandb_media, run_name
from gan_common.settings.command_line import preset_of
from gan_common.settings.fields import RunSettings
from gan_common.storage.checkpoints import pinned_digest, save_checkpoint
from gan_common.storage.export import our_description, write_export
from gan_common.storage.folder import FORMAT_VERSION, RunFolder
from gan_common.storage.migrations import earlier_wandb_id
from gan_common.training.layout import Layout

Score = dict[str, Any]
"""As an export stores it: its `key`, `value`, which way is `better`, words `about` it, and how it was taken."""

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class Output:
    """Every process collects rows, and the main one writes. Nothing is written before `begin`."""

    def __init__(self, settings: RunSettings, accelerator: Accelerator, tracked: Tracked, state: RunState) -> None:
        self.folder = RunFolder(Path(settings.output_dir or "runs").expanduser())
        self.step = 0
        self.row: dict[str, Any] = {}  # what the step has logged so far
        self.is_open = False  # not before the loop, and not in a run that an earlier launch finished
        self._scores: dict[str, Score] = {}  # those in the row
        self._latest_scores: dict[str, tuple[int, Score]] = {}  # each with its step
        self._config: dict[str, Any] = {}
        self.origin: dict[str, Any] = {}  # what exports say of the run
        self._settings, self._accelerator, self._tracked, self._state = settings, accelerator, tracked, state
        self._script = running_script(settings)
        self._wandb = WandbLog(settings, accelerator)
        self._inline = InlinePictures()
        self._clock_zero = 0.0

    @property
    def writes(self) -> bool:
        return self.is_open and self._accelerator.is_main_process

    def begin(self, earlier: Earlier, facts: Facts, protocols: Facts, layout: Layout) -> Start:
        """On the main process. `facts` decide the training and enter its hash, and `protocols` say how it is scored."""
        settings, tracked, script = self._settings, self._tracked, self._script.stem
        self._claim_folder()
        before = self._config = earlier_config(self.folder, settings, tracked.sources)
        require_same_data(self.folder, earlier, facts | protocols)
        recipe = Recipe(settings)
        self.origin = {"script": script, "recipe": recipe.public(tracked.sources), **tracked.data_for_exports()}
        start = find_start(self.folder, settings, before)
        if start.was_finished:
            return start
        kept = before if start.steps_done else {}
        files = code_files(self._script)
        code = code_hash([*files.values(), *other_code(settings)])
        hashes = recipe.hashes(code, start.horizon, facts, tracked.sources)
        hashes = {name: kept.get(name, value) for name, value in hashes.items()}
        if kept and code != (kept.get("code_hash") or self.folder.hash_of_kept_code()):
            say(f"The code has changed since step {start.steps_done}, and the run goes on with the new code.")
            if "code_hash" in kept:  # it is no longer what other seeds did, nor what a new run would do
                hashes["experiment_hash"] = digest(hashes["experiment_hash"], start.steps_done, code)[:12]
        self._config = {
            "format_version": FORMAT_VERSION,
            "script": script,
            **hashes,
            "code_hash": code,
            "preset": preset_of(settings)._asdict(),
            "recipe": recipe.values,
            "options": {**recipe.options, "mixed_precision": self._accelerator.mixed_precision},
            "layout": {
                "device": self._accelerator.device.type,
                "processes": layout.processes,
                "micro_batches": len(layout.micro_batches),
                "group_size": layout.group_size,
                "inference_rows": tracked.turns.inference_rows,
            },
            "schedule_steps": start.horizon,
            "data_rules": earlier.data_rules,
            "facts": earlier.facts | facts | protocols,
            "scores": kept.get("scores", {}),
            "wandb_id": (kept and (kept.get("wandb_id") or earlier_wandb_id(self.folder.path))) or secrets.token_hex(6),
            "versions": versions(),
            "git_commit": git_commit(self._script),
        }
        self.folder.begin(self._config_on_disk(), start.steps_done)
        self.folder.keep_code(files, start.steps_done)
        say(f"Run folder: {self.folder.path}")
        self._wandb.start(self.folder, self._config, run_name(settings, self._config, layout), start.steps_done)
        self._clock_zero = time.perf_counter() - self.folder.metrics.last_row().get("perf/elapsed_s", 0)
        return start

    def open(self, start: Start) -> None:
        """On every process. What was logged before the loop becomes step 0, unless an earlier launch wrote that."""
        self.is_open = not start.was_finished
        if start.steps_done:
            self.row, self._scores = {}, {}
        if self.writes:
            for score in self._scores.values():
                self._note_score(score, None)
        self.end_row()
        self.step = start.steps_done

    def update_config(self, section: str, name: str, value: dict[str, Any]) -> None:
        if self.writes and self._config[section].get(name) != value:
            self._config[section][name] = value
            self.folder.write_config(self._config_on_disk())
            self._wandb.update_config(self._config)

    def add_to_row(self, key: str, value: Any, *, shows_data: bool) -> None:
        """What could not be saved is refused now, and not on the way to a checkpoint."""
        if key in ("step", "images_seen", "_step"):
            raise UserError(f"The run logs {key!r} itself, and draws every chart against it. Choose another key.")
        if isinstance(value, Image.Image):
            value = value.copy() if value.mode in _PNG_MODES else value.convert("RGB")
            value.info[FREE_OF_DATA] = not shows_data
        elif hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()
        is_known = isinstance(value, int | float | str | Image.Image) or is_wandb_media(value)
        if not (is_known and isinstance(key, str)):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise UserError(
                f"run.log can't take {key!r}, a {type(value).__name__}{shape}. Under a key that is text, it takes one "
                "number, text, a Pillow picture such as picture_grid() gives, or one of W&B's media types."
            )
        self.row[key] = value

    def add_score(self, score: Score, network: nn.Module | None, *, competes: bool) -> None:
        """`network` is the one that was scored, if the best is to be kept. It can be that only if it `competes`."""
        key = score["key"]
        if key in self._scores:
            warn(f"{key} is reported twice in a step, and only the last is logged. Use two names.", once=True)
        self._scores[key], self.row[key] = score, score["value"]
        if math.isfinite(score["value"]):
            self._latest_scores[key] = self.step, score
        if self.writes:
            self._note_score(score, network)
            if network is not None and competes and math.isfinite(score["value"]):
                self._keep_if_best(score, network)

    def save_row(self) -> dict[str, Any]:
        """Put the row so far on disk, and return it with its step and time. More may join it."""
        if not (self.row and self.writes):
            return {}
        axes = self._axes()
        pictures = {key: value for key, value in self.row.items() if isinstance(value, Image.Image)}
        for key, picture in pictures.items():
            self.folder.save_picture(key, picture, self.step)
        if numbers := {key: value for key, value in self.row.items() if isinstance(value, int | float | str)}:
            self.folder.metrics.add(axes | numbers)
        return axes | self.row

    def end_row(self) -> None:
        if self._scores:
            say(f"step {self.step}: " + "  ".join(f"{key} {score_text(self.row[key])}" for key in self._scores))
        if saved := self.save_row():
            for key, value in saved.items():
                if isinstance(value, Image.Image):
                    self._inline.show(key, value)
            self._wandb.log(saved)
        self.row, self._scores = {}, {}

    def save_checkpoint(self, state: dict[str, Any], models: Any, evaluations_due: list[str]) -> None:
        self.folder.note_evaluations_due(self.step, evaluations_due)
        recipe_hash, first = self._config["recipe_hash"], self._tracked.first_tensors
        save_checkpoint(self.folder.checkpoints, self.step, state, recipe_hash, models, first)

    def export(self, network: nn.Module, name: str, score_key: str) -> None:
        """It gets the named score, or else one taken of these weights. A finished run gains only a missing export."""
        folder = self.folder.export / name
        if self.is_open or our_description(folder) is None:
            weights, scores = _weights_digest(network), self._config["scores"]
            score = next((score["latest"] for score in scores.values() if score.get("latest_weights") == weights), None)
            if (named := self._latest_scores.get(score_key)) and named[0] == self.step:
                score = named[1]
            write_export(folder, network, self.step, score, self.origin)

    def stop(self, stop_signal: int | None) -> None:
        """Without a signal, an error has ended the run."""
        if self._settings.checkpoint_every:
            say(f"Stopped and saved after step {self.step}. {self._how_to_continue()}")
        else:
            say(f"Stopped after step {self.step}. Nothing was saved, because --checkpoint-every is 0.")
        self._close(self._wandb.outcome_of(stop_signal) if stop_signal else "failed")

    def finish(self, *, ran_out_of_time: bool) -> None:
        """Print the summary, give it to W&B, and let go of the run folder."""
        folder = self.folder
        lines, summary = self._summarise_scores()
        self._wandb.add_results(summary, folder.export)
        self._close("finished")
        places = [("last model", folder.export), *(("also", export) for export in folder.named_exports())]
        places += [("best model", export) for export in folder.best_exports()]
        if any(folder.samples.glob("*.png")):
            places.append(("pictures", folder.samples))
        lines += [f"  {name + ':':<12}{place}" for name, place in [*places, ("metrics", folder.metrics.path)]]
        if self._wandb.whereabouts:
            lines.append(f"  {'W&B:':<12}{self._wandb.whereabouts}")
        title = f"Finished {self.step} steps."
        if ran_out_of_time:
            title = f"The time is up after {self.step} of {self._settings.steps} steps. {self._how_to_continue()}"
        say("\n".join(["", title, *lines]))

    def _summarise_scores(self) -> tuple[list[str], dict[str, float]]:
        """Lines to print, and values for W&B's summary."""
        best = {
            description["score"]["key"]: description
            for description in map(our_description, self.folder.best_exports())
            if description
        }
        last_row, lines, summary = self.folder.metrics.last_row(), [], dict[str, float]()
        final = last_row if last_row.get("step") == self.step else {}
        for key in dict.fromkeys([*self._config["scores"], *best]):
            if key in best:
                score, step = best[key]["score"], best[key]["step"]
                summary[f"best/{key.removeprefix('eval/')}"] = score["value"]
                summary.setdefault("best/step", step)
                last = f"final {score_text(final[key])}, " if key in final else ""
                text = f"{last}best {score_text(score['value'])} at step {step} ({score['better']} is better)"
            elif key in final:
                score, text = self._config["scores"][key], score_text(final[key])
            else:
                continue
            lines.append(f"  {key}: {text}")
            if score.get("about"):
                lines.append(f"    {score['about']}")
        return lines, summary

    def _note_score(self, score: Score, network: nn.Module | None) -> None:
        """config.json says which keys are scores, and which weights each was last taken of."""
        entry: dict[str, Any] = {"better": score["better"]}
        if score["about"]:
            entry["about"] = score["about"]
        if network is not None:
            entry["keeps_best"] = True
        if network is not None and math.isfinite(score["value"]):
            entry |= {"latest": score, "latest_weights": _weights_digest(network)}
        self.update_config("scores", score["key"], entry)

    def _keep_if_best(self, score: Score, network: nn.Module) -> None:
        """The export itself remembers the best score, so the two can't disagree after a kill."""
        folder = self.folder.best_export_for(score["key"])
        best = our_description(folder)
        sign = 1 if score["better"] == "lower" else -1
        if best is None or sign * score["value"] <= sign * best["score"]["value"]:
            write_export(folder, network, self.step, score, self.origin)

    def _axes(self) -> dict[str, float]:
        elapsed = time.perf_counter() - self._clock_zero
        return {"step": self.step, "images_seen": self.step * self._settings.batch_size, "perf/elapsed_s": elapsed}

    def _config_on_disk(self) -> dict[str, Any]:
        """The data's paths keep sample.py and the others from writing there. They never leave this machine."""
        return self._config | {"data_paths": list(dict.fromkeys(map(str, self._tracked.data_paths)))}

    def _how_to_continue(self) -> str:
        return f"To continue, run the same command with --output-dir {shlex.quote(str(self.folder.path))}"

    def _claim_folder(self) -> None:
        refuse_inside_data(self.folder.path, self._tracked.data_paths, "--output-dir")
        if not self._settings.output_dir:
            seed = [f"seed={self._settings.seed}"] if self._settings.seed else []
            changes = changes_to(self._settings, self._settings.steps) + seed
            self.folder = RunFolder.make_new(self._script.stem, changes)
        self.folder.claim()
        self._state.close_as_failed = lambda: self._close("failed")
        if_this_cell_fails(fail_current_run)

    def _close(self, outcome: Outcome) -> None:
        self._state.close_as_failed = None
        self._wandb.finish(outcome)
        self.folder.release()


def _weights_digest(network: nn.Module) -> str:
    return pinned_digest(dict(network.named_parameters()))
