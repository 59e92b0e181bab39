"""The run folder. Only the main process touches it."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image

from gan_common._internal.digests import digest
from gan_common._internal.files import (
    encoded,
    new_folder,
    read_json,
    remove_partial_files,
    set_aside,
    write_and_keep_old,
    write_json,
    writing,
)
from gan_common._internal.messages import UserError
from gan_common._internal.source_code import code_hash
from gan_common.storage.export import our_description, remove_partial_exports
from gan_common.storage.migrations import typed_data_paths, upgraded_config

FORMAT_VERSION = 2  # of config.json, metrics.jsonl and the folder's structure

CONFIG_KEYS = (
    "format_version", "script", "recipe_hash", "experiment_hash", "code_hash", "preset", "recipe", "options", "layout",
    "schedule_steps", "data_rules", "facts", "scores", "versions", "git_commit", "wandb_id",
)  # fmt: skip
"""The keys of config.json that W&B gets too."""


_LOCK = ".lock"
_LONGEST_ENDING = 80
_DUE_FILES = r"\.evaluations-due-\d+\.json"
_SECONDS_FOR_A_KILLED_RUN_TO_LET_GO = 6  # its loader workers hold the lock until they notice

Row = dict[str, Any]


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path, FORMAT_VERSION)
    if not all(isinstance(config.get(section), dict) for section in ("recipe", "options")):
        raise UserError(f"{path} is not the config.json at the top of a run folder. Check the path.")
    return upgraded_config(config)


def config_of_run_around(model: Path) -> dict[str, Any]:
    """The config of the run that an export or a checkpoint is still in, or {}."""
    model = model.resolve()
    for part in (model, model.parent):
        if part.name in ("export", "checkpoints"):
            with suppress(UserError):  # the folder above is not a run
                return read_config(part.parent / "config.json")
    return {}


def data_paths_of_run(config: dict[str, Any]) -> list[Path]:
    """The folders of its data that are on this machine."""
    paths = [Path(typed).expanduser() for typed in config.get("data_paths") or typed_data_paths(config)]
    return list(filter(os.path.isdir, paths))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.code = path / "code"
        self.export = path / "export"
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.samples = path / "samples"
        self._lock = FileLock(path / _LOCK)

    @classmethod
    def make_new(cls, script: str, changes: list[str]) -> "RunFolder":
        """Such as runs/dcgan-20270102-115000-g_lr=0.001-seed=1."""
        ending = re.sub(r"[^\w.,=-]", "_", "".join(f"-{change}" for change in changes), flags=re.ASCII)[
            :_LONGEST_ENDING
        ]
        return cls(new_folder(Path("runs"), script.removeprefix("train_"), ending.rstrip(".")))

    def config(self) -> dict[str, Any] | None:
        """The config of the run that is here, or None if the folder is free."""
        if (self.path / "config.json").exists():
            try:
                return read_config(self.path / "config.json")
            except UserError as error:
                raise UserError(f"{error}\nFor a new run, choose another --output-dir.") from error
        if self.path.is_file() or any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise UserError(f"{self.path} holds something that is not a run. Choose a new or empty --output-dir.")
        return None

    def claim(self) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=_SECONDS_FOR_A_KILLED_RUN_TO_LET_GO)
            except Timeout:
                raise UserError(f"Another run is using {self.path}. Stop it, or choose another --output-dir.") from None

    def release(self) -> None:
        self._lock.release()

    def begin(self, config: dict[str, Any], steps_done: int) -> None:
        """Write the config, and drop the rows that an earlier launch logged after its checkpoint."""
        lost_to_a_kill = config["options"]["checkpoint_every"] if steps_done else 0
        if self.metrics.last_row().get("step", 0) > steps_done + lost_to_a_kill:  # later checkpoints are gone
            set_aside(self.metrics.path, as_a_copy=True)
        self.write_config(config)
        self.metrics.cut_after(steps_done or None)
        with writing(self.path):
            for folder in (self.samples, self.checkpoints):
                folder.mkdir(exist_ok=True)
            remove_partial_files(self.path, rf"config\.json|{_DUE_FILES}")
            remove_partial_files(self.checkpoints, r"(step-\d+|unchanged-\w+)\.safetensors")
            remove_partial_files(self.samples, r".+\.png")
            for export in (self.export, *self.export.glob("[!.]*")):
                remove_partial_exports(export)
            for file in list(self.path.iterdir()):
                if re.fullmatch(_DUE_FILES, file.name) and file != self._due_file(steps_done):
                    file.unlink()

    def write_config(self, config: dict[str, Any]) -> None:
        write_json(self.path / "config.json", config)

    def keep_code(self, files: dict[Path, bytes], steps_done: int) -> None:
        """A file that was edited between two launches is kept in both forms."""
        for path, source in files.items():
            first = self.code / path
            kept = [file for file in first.parent.glob("*.py") if file.stem.partition("-after-step-")[0] == path.stem]
            if not steps_done or not first.exists():
                write_and_keep_old(first, source)
            elif all(file.read_bytes() != source for file in [first, *kept]):
                write_and_keep_old(first.with_name(f"{path.stem}-after-step-{steps_done}.py"), source)

    def hash_of_kept_code(self) -> str:
        """For a run of an earlier release, whose config has no `code_hash`."""
        return code_hash(path.read_bytes() for path in self.code.rglob("*.py") if path.parent.name != "replaced")

    def best_exports(self) -> list[Path]:
        """The exports of the best models. A copy that the user has made under another name is not one."""
        folders = filter(Path.is_dir, self.export.glob("best*"))
        scores = {folder: (our_description(folder) or {}).get("score") for folder in folders}
        return sorted(folder for folder, score in scores.items() if score and folder.name in _best_names(score["key"]))

    def kept_scores(self) -> set[str]:
        """The keys of the scores by which the run has chosen a model to keep. A copy of a run may lack its exports."""
        declared = {key for key, score in (self.config() or {}).get("scores", {}).items() if score.get("keeps_best")}
        return declared | {(our_description(export) or {})["score"]["key"] for export in self.best_exports()}

    def best_export_for(self, key: str) -> Path:
        """The first score to ask gets export/best, and each later one a folder with its name."""
        for folder in (self.export / name for name in _best_names(key)):
            there = our_description(folder)
            if there is None or (there["score"] or {}).get("key") == key:
                break
        return folder

    def named_exports(self) -> list[Path]:
        folders = set(filter(Path.is_dir, self.export.glob("[!.]*"))) - set(self.best_exports())
        return sorted(filter(our_description, folders))

    def note_evaluations_due(self, step: int, names: list[str]) -> None:
        """Note the evaluations that this step has yet to do, so that a launch which continues from it does them."""
        if names:
            write_json(self._due_file(step), {"format_version": FORMAT_VERSION, "evaluations": names})
        else:
            self._due_file(step).unlink(missing_ok=True)

    def evaluations_due(self, step: int) -> list[str]:
        file = self._due_file(step)
        return read_json(file, FORMAT_VERSION)["evaluations"] if file.exists() else []

    def save_picture(self, key: str, picture: Image.Image, step: int) -> None:
        name = key.removeprefix("samples/").replace("/", "-")
        file = self.samples / (f"{name}-{step:06}.png" if step else f"{name}.png")
        write_and_keep_old(file, encoded(picture))

    def _due_file(self, step: int) -> Path:
        return self.path / f".evaluations-due-{step}.json"


def _best_names(key: str) -> list[str]:
    name = re.sub(r"[^\w.-]", "-", key.removeprefix("eval/"))
    return ["best", f"best-{name}", f"best-{name}-{digest(key)[:8]}"]  # a/b and a-b would get the same name


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: tuple[int, Row] | None = None  # where the last row starts, and the row

    def rows(self) -> Iterator[Row]:
        return (row for _, row in self._rows_with_offsets())

    def last_row(self) -> Row:
        if self._last is None:
            self._last = max(self._rows_with_offsets(), key=itemgetter(0), default=None)
        return self._last[1] if self._last else {}

    def cut_after(self, step: int | None) -> None:
        """Drop the rows of later steps, or with None all rows, and any line that a kill cut short."""
        self._last = None
        for offset, row in self._rows_with_offsets():
            if step is not None and row["step"] <= step:
                self._last = offset, row
        self._write_last(*self._last or (0, None))

    def add(self, row: Row) -> None:
        """A step has one row, so more for the last step joins it."""
        if self._last and self._last[1]["step"] == row["step"]:
            offset, row = self._last[0], self._last[1] | row
        else:
            offset = self.path.stat().st_size if self.path.exists() else 0
        self._write_last(offset, row)
        self._last = offset, row

    def _write_last(self, offset: int, row: Row | None) -> None:
        with writing(self.path):
            self.path.touch()
            with self.path.open("r+b") as file:
                file.seek(offset)
                file.write(_as_line(row) if row else b"")
                file.truncate()

    def _rows_with_offsets(self) -> Iterator[tuple[int, Row]]:
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:  # cut short by a kill
                    row = None
                if row:
                    yield offset, row
                offset += len(line)


def _as_line(row: Row) -> bytes:
    """JSON has no NaN or infinity, so they become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return f"{json.dumps(finite)}\n".encode()
