"""W&B through Accelerate's tracker. It never prompts, and no failure of it ends training."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from PIL import Image

from gan_common.messages import first_line, say, warn
from gan_common.settings.fields import WandbSettings
from gan_common.storage.folder import RunFolder

_PROJECT = "gan-common"
_SECONDS_TO_CONNECT = 30


class WandbLog:
    """For the main process. Until `start` has succeeded, every method does nothing."""

    def __init__(self, settings: WandbSettings, accelerator: Accelerator) -> None:
        self._settings = settings
        self._recipe_name = ""
        self._accelerator = accelerator
        self._run: Any = None
        self.whereabouts: str | None = None

    @property
    def is_on(self) -> bool:
        return self._run is not None

    def start(self, folder: RunFolder, config: dict[str, Any]) -> None:
        mode: str = self._settings.wandb
        if mode == "auto":
            mode = {"dryrun": "offline"}.get(chosen := os.environ.get("WANDB_MODE") or mode, chosen)
        if mode == "disabled":
            return
        with self._forgiving():
            if mode != "offline" and _is_logged_in():
                try:
                    self.whereabouts = self._open("online", folder, config).url
                except Exception as error:
                    warn(f"W&B can't go online, so it logs offline: {first_line(error)}")
            elif mode == "online":
                warn("You are not logged in to W&B, so it logs offline. Run `wandb login` first next time.")
            if self._run is None:
                where = shlex.quote(os.path.relpath(Path(self._open("offline", folder, config).dir).parent))
                self.whereabouts = f"offline; upload with: wandb sync {where}"
            say(f"W&B: {self.whereabouts}")
            if folder.code.exists():
                self._run.log_code(str(folder.code.resolve()), f"code-{self._recipe_name}")

    def log(self, row: dict[str, Any]) -> None:
        if self._run is not None:
            with self._forgiving():
                import wandb

                pictures = {
                    key: wandb.Image(each, caption=getattr(each, "info", {}).get("caption"))
                    for key, each in row.items()
                    if isinstance(each, Image.Image | Path)
                }
                # No `step=`: charts use the row's own step, and W&B would drop a row whose step goes back.
                self._accelerator.log(row | pictures)

    def update_config(self, config: dict[str, Any]) -> None:
        if self._run is not None:
            with self._forgiving():
                self._run.config.update(config, allow_val_change=True)

    def finish(self, summary: dict[str, Any], export: Path | None = None) -> None:
        if self._run is not None:
            with self._forgiving():
                self._run.summary.update(summary)
                if export and self._settings.wandb_artifact:
                    self._run.log_artifact(str(export.resolve()), self._recipe_name, "model")
                self._run.finish()
            self._run = None
            self._accelerator.trackers.clear()

    def _open(self, mode: str, folder: RunFolder, config: dict[str, Any]) -> Any:
        import wandb

        self._accelerator.trackers.clear()
        asked, path = self._settings, folder.path.resolve()
        self._recipe_name = re.sub(r"[^\w.-]", "-", f"{config['script'][:80]}-{config['recipe_hash']}", flags=re.A)
        options = {
            "mode": mode,
            "dir": str(path),  # W&B's service may have another working directory, as under a sweep agent
            "settings": wandb.Settings(silent=True, console="off", init_timeout=_SECONDS_TO_CONNECT),
            "config": config,
            "entity": asked.wandb_entity,
            "name": asked.wandb_name or os.environ.get("WANDB_NAME") or path.name,
            "group": asked.wandb_group or os.environ.get("WANDB_RUN_GROUP") or self._recipe_name,
            "tags": asked.wandb_tags or None,
        }
        project = asked.wandb_project or os.environ.get("WANDB_PROJECT") or _PROJECT
        self._accelerator.init_trackers(project, init_kwargs={"wandb": options})
        self._run = self._accelerator.get_tracker("wandb", unwrap=True)
        self._run.define_metric("*", step_metric="step")
        return self._run

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"W&B failed and is turned off. Training and metrics.jsonl are not affected. ({first_line(error)})")
            self._run = None
            self._accelerator.trackers.clear()
            with suppress(Exception):  # or it is tried again at exit, and fails there with a traceback
                sys.modules["wandb"].teardown(exit_code=1)


def _is_logged_in() -> bool:
    import wandb

    try:
        return bool(wandb.login(prompt=False, verify=False))
    except wandb.Error:
        return False
