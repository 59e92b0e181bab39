"""W&B through Accelerate's tracker. It never prompts, and no failure of it ends training."""

import inspect
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import relpath
from pathlib import Path
from typing import Any, Literal

from accelerate import Accelerator
from accelerate.utils import patch_environment
from PIL import Image

from gan_common._internal.messages import first_line, say, warn
from gan_common.run.environment import is_shipped, running_script
from gan_common.run.recipe import changes_to, without_absolute_paths
from gan_common.settings.fields import RunSettings, WandbSettings
from gan_common.storage.export import files_of_exports
from gan_common.storage.folder import RunFolder
from gan_common.training.layout import Layout

Outcome = Literal["finished", "failed", "stopped", "preempted"]

FREE_OF_DATA = "free of data"  # in a picture's `info`: it shows nothing of the user's images
_PROJECT = "gan-common"
_SECONDS_TO_CONNECT = 30
_SECONDS_TO_FINISH = 120  # the other processes wait meanwhile, and NCCL gives up on them after 600
_EXIT_CODES = {"finished": 0, "failed": 1, "preempted": 1, "stopped": 255}  # the last is W&B's own, for Ctrl-C
_LONGEST = 128  # W&B's limit


class WandbLog:
    """For the main process. Until `start` has succeeded, every method does nothing."""

    def __init__(self, settings: WandbSettings, accelerator: Accelerator) -> None:
        self._settings = settings
        self._recipe_name = ""
        self._destination = ""
        self._logged_export: Path | None = None
        self._accelerator = accelerator
        self._run: Any = None
        self._folder = Path()  # W&B's own, in the run folder
        self._steps_done = 0  # when this launch began
        self._last_on_the_server = 0  # after a kill, the steps up to it are done again
        self._has_kept_a_picture = False
        self.whereabouts: str | None = None

    def start(self, folder: RunFolder, config: dict[str, Any], name: str, steps_done: int) -> None:
        """A run that continues adds to the W&B run that it had."""
        mode = chosen_mode(self._settings.wandb)
        if mode == "disabled":
            return
        with self._forgiving():
            asked, self._folder = self._settings, folder.path.resolve() / "wandb"
            project = asked.wandb_project or os.environ.get("WANDB_PROJECT") or _PROJECT
            self._destination = f"{asked.wandb_entity or os.environ.get('WANDB_ENTITY', '')}/{project}"
            self._steps_done = steps_done
            script = re.sub(r"[^\w.-]", "-", config["script"][:80], flags=re.A)
            self._recipe_name = f"{script}-{config['recipe_hash']}"
            options = {
                "dir": str(folder.path.resolve()),  # W&B's service may have another working directory, as in a sweep
                "config": without_absolute_paths(config),
                "id": os.environ.get("WANDB_RUN_ID") or config["wandb_id"],
                "resume": "allow" if steps_done else None,
                "entity": asked.wandb_entity,
                "name": asked.wandb_name or os.environ.get("WANDB_NAME") or name,
                "group": asked.wandb_group
                or os.environ.get("WANDB_RUN_GROUP")
                or f"experiment-{config['experiment_hash']}",
                "tags": asked.wandb_tags or None,
            }
            self._connect(mode, project, options)
            self._last_on_the_server = 0 if self._run.offline else self._run.summary.get("step", 0)
            self.whereabouts = f"offline; upload with: {self._sync_command()}" if self._run.offline else self._run.url
            say(f"W&B: {self.whereabouts}")
            if folder.code.exists():
                with self._staging_in_the_run_folder():
                    self._run.log_code(str(folder.code.resolve()), f"code-{self._recipe_name}")

    def log(self, row: dict[str, Any]) -> None:
        if self._run is not None and not self._steps_done < row["step"] <= self._last_on_the_server:
            with self._forgiving(), self._staging_in_the_run_folder():  # a table is an artifact
                sent = {key: self._to_send(value) for key, value in row.items()}
                sent = {key: value for key, value in sent.items() if value is not None or row[key] is None}
                # W&B's own step is ours, unless it is further on: a row whose step goes back would be dropped.
                step = max(row["step"], self._run.step, self._steps_done and self._steps_done + 1)
                self._accelerator.log(sent, step, log_kwargs={"wandb": {"commit": True}})

    def update_config(self, config: dict[str, Any]) -> None:
        if self._run is not None:
            with self._forgiving():
                self._run.config.update(without_absolute_paths(config), allow_val_change=True)

    def add_results(self, summary: dict[str, Any], export: Path) -> None:
        if self._run is not None:
            with self._forgiving():
                self._run.summary.update(summary)
                if self._settings.wandb_artifact:
                    self._log_export(export)

    def finish(self, outcome: Outcome) -> None:
        if self._run is not None:
            with self._forgiving():
                if outcome == "preempted":  # a sweep then queues the run again
                    self._run.mark_preempting()
                self._finish_in_time(self._run, exit_code=_EXIT_CODES[outcome])
            self._run = None
            self._accelerator.trackers.clear()

    def outcome_of(self, stop_signal: int) -> Outcome:
        """W&B's Stop button sends SIGINT. A sweep ends a bad run with SIGTERM, and would requeue a preempted one."""
        is_in_a_sweep = os.environ.get("WANDB_SWEEP_ID") or (self._run is not None and self._run.sweep_id)
        return "stopped" if stop_signal == signal.SIGINT or is_in_a_sweep else "preempted"

    def _to_send(self, value: Any) -> Any:
        """A picture becomes W&B's own type, or None if it must stay on this machine."""
        import wandb

        if not isinstance(value, Image.Image):
            return value
        allowed, info = self._settings.wandb_pictures, value.info
        if allowed == "all" or (allowed == "generated" and info.get(FREE_OF_DATA)):
            return wandb.Image(value, caption=info.get("caption"))
        if allowed == "generated" and not self._has_kept_a_picture:
            self._has_kept_a_picture = True
            say("Pictures that may show your images stay in the run folder. --wandb-pictures all sends them to W&B.")
        return None

    def _unsynced_launches(self) -> list[Path]:
        name = re.compile(rf"offline-run-[\d_]+-{re.escape(self._run.id)}(-\d+)?")
        launches = (path for path in self._folder.glob("offline-run-*") if name.fullmatch(path.name))
        return sorted(launch for launch in launches if not any(launch.glob("*.synced")))

    def _sync_command(self) -> str:
        append = ["--append"] if self._steps_done and not can_resume_offline() else []
        return shlex.join(["wandb", "sync", *append, *map(relpath, self._unsynced_launches())])

    def _log_export(self, export: Path) -> None:
        """Online it asks the server first. If that fails, the run has finished all the same."""
        import wandb

        try:
            with self._staging_in_the_run_folder():
                artifact = wandb.Artifact(self._recipe_name, "model")
                for file in files_of_exports(export):
                    artifact.add_file(str(file), file.relative_to(export).as_posix(), skip_cache=True)
                self._run.log_artifact(artifact)
            self._logged_export = export
        except (wandb.Error, OSError) as error:
            warn(f"The export is not in W&B: {first_line(error)}\nTo add it: {self._artifact_command(export)}")

    def _artifact_command(self, export: Path) -> str:
        name = f"{self._destination.removeprefix('/')}/{self._recipe_name}"
        return shlex.join(["wandb", "artifact", "put", "--type", "model", "--name", name, str(export)])

    def _finish_in_time(self, run: Any, exit_code: int) -> None:
        """A machine that has lost its network must still let go of its GPUs."""
        try:
            run.finish(exit_code=exit_code)
        except TimeoutError:
            command = shlex.join(["wandb", "sync", "--include-online", relpath(self._folder / _folder_name(run))])
            self.whereabouts = f"not complete; upload the rest with: {command}"
            warn(f"W&B did not finish in time. Nothing is lost. To upload the rest: {command}")
            if self._logged_export:  # an online run keeps no note of its artifacts for `wandb sync`
                say(f"To add the export too: {self._artifact_command(self._logged_export)}")

    @contextmanager
    def _staging_in_the_run_folder(self) -> Iterator[None]:
        """W&B copies an artifact's files until they are uploaded, by default into the home folder."""
        with patch_environment(WANDB_DATA_DIR=str(self._folder)):
            yield

    def _connect(self, mode: str, project: str, options: dict[str, Any]) -> None:
        import wandb

        if mode != "offline" and is_logged_in():
            try:
                # Ask first: in W&B 0.28, a run that could not connect keeps trying, and the process never exits.
                wandb.login(verify=True)
                self._open("online", project, options)
                return
            except Exception as error:
                warn(f"W&B can't go online, so it logs offline: {first_line(error)}")
                # Its service still holds the failed run, and would give that the rows that come under this id.
                wandb.setup().ensure_service().inform_finish(options["id"])
        elif mode == "online":
            warn("You are not logged in to W&B, so it logs offline. Run `wandb login` first next time.")
        self._open("offline", project, options if can_resume_offline() else options | {"resume": None})

    def _open(self, mode: str, project: str, options: dict[str, Any]) -> None:
        import wandb

        self._accelerator.trackers.clear()
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_SECONDS_TO_CONNECT,
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT") or _SECONDS_TO_FINISH),
            finish_timeout_raises=True,
            # W&B's own notes on the command and the repository have this machine's paths. The config has the rest.
            x_disable_meta=True,
            x_save_requirements=False,
            host=os.environ.get("WANDB_HOST", ""),
            disable_git=True,
            save_code=False,
            program=f"{options['config']['script']}.py",
            git_commit=options["config"]["git_commit"],
        )
        self._accelerator.init_trackers(project, init_kwargs={"wandb": options | {"mode": mode, "settings": settings}})
        self._run = self._accelerator.get_tracker("wandb", unwrap=True)
        self._run.define_metric("*", step_metric="step")

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"W&B failed and is turned off. Training and metrics.jsonl are not affected. ({first_line(error)})")
            run, self._run = self._run, None
            self._accelerator.trackers.clear()
            try:
                self._finish_in_time(run, exit_code=1)
            except Exception:  # its service is dead, and would be tried again at exit and fail there with a traceback
                with suppress(Exception, SystemExit):  # not for a live one, which old releases may wait on for ever
                    sys.modules["wandb"].teardown(exit_code=1)


def is_wandb_media(value: Any) -> bool:
    """Such as a `wandb.Audio`, a `wandb.Table`, a chart of `wandb.plot`, or a list of them."""
    if "wandb" not in sys.modules:
        return False
    from wandb.plot.custom_chart import CustomChart
    from wandb.sdk.data_types.base_types.wb_value import WBValue

    items = value if isinstance(value, list) and value else [value]
    return all(isinstance(item, WBValue | CustomChart) for item in items)


def chosen_mode(asked: str) -> str:
    """What --wandb comes to, given WANDB_MODE."""
    mode = os.environ.get("WANDB_MODE") or asked if asked == "auto" else asked
    return "offline" if mode == "dryrun" else mode


def is_logged_in() -> bool:
    """It never prompts, and asks no server."""
    import wandb

    try:
        if "prompt" in inspect.signature(wandb.login).parameters:
            return bool(wandb.login(prompt=False, verify=False))
        api = vars(wandb)["InternalApi"]()  # before W&B 0.30, whose login could not be kept from prompting
        return bool(api.api_key or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"))
    except wandb.Error:
        return False


def can_resume_offline() -> bool:
    """Recent releases of W&B record that an offline launch continues a run. Earlier ones must be told when syncing."""
    from wandb.proto.wandb_internal_pb2 import RunRecord  # type: ignore[attr-defined]

    return "resume" in RunRecord.DESCRIPTOR.fields_by_name


def _folder_name(run: Any) -> str:
    return Path(run.dir).parent.name


def run_name(settings: RunSettings, config: dict[str, Any], layout: Layout) -> str:
    """Such as `dcgan cifar10 g_lr=0.001 seed=1 8x1 bf16`. The script's or the preset's own values are left out."""
    subject = (
        Path(settings.output_dir).resolve().name if settings.output_dir else config["script"].removeprefix("train_")
    )
    start = " ".join([subject, *changes_to(settings, config["schedule_steps"])])  # one that is extended keeps its name
    has_own_code = "code_hash" in config and not is_shipped(running_script(settings))
    code = f"code={config['code_hash'][:6]}" if has_own_code else ""
    shape, precision = f"{layout.processes}x{settings.accumulation_steps}", config["options"]["mixed_precision"]
    end = " ".join(word for word in (code, f"seed={settings.seed}", shape, precision) if word not in ("", "1x1", "no"))
    room = _LONGEST - len(end) - 1
    return f"{start if len(start) <= room else start[: room - 1] + '…'} {end}"
