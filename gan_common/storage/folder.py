"""The run folder. Only the main process touches it."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image

from gan_common.files import encoded, new_folder, read_json, write_atomically, write_json, writing
from gan_common.messages import UserError
from gan_common.storage.migrations import upgraded_config

FORMAT_VERSION = 2  # of config.json, metrics.jsonl and the folder's structure

_LOCK = ".lock"
_SECONDS_FOR_A_KILLED_RUN_TO_LET_GO = 6  # its loader workers hold the lock until they notice


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path, FORMAT_VERSION)
    if not all(isinstance(config.get(section), dict) for section in ("recipe", "options")):
        raise UserError(f"{path} is not the config.json at the top of a run folder. Check the path.")
    return upgraded_config(config)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.code = path / "code"
        self.export = path / "export"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples"
        self._lock = FileLock(path / _LOCK)
        self._last_step: int | None = None  # in metrics.jsonl

    @classmethod
    def make_new(cls, script: str) -> "RunFolder":
        return cls(new_folder(Path("runs"), script.removeprefix("train_")))

    def config(self) -> dict[str, Any] | None:
        """The config of the run that is here, or None if the folder is free."""
        if (self.path / "config.json").exists():
            try:
                return read_config(self.path / "config.json")
            except UserError as error:
                raise UserError(f"{error}\nFor a new run, choose another --output-dir.") from error
        if self.path.is_file() or any(not each.name.startswith(".") for each in self.path.glob("*")):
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
        self.write_config(config)
        rows = [row for row in self.rows() if steps_done and row["step"] <= steps_done]
        self._last_step = rows[-1]["step"] if rows else None
        write_atomically(self.metrics, "".join(map(_as_line, rows)).encode())
        with writing(self.path):
            for best in () if steps_done else self.best_exports():  # a run that starts again earns its best again
                shutil.rmtree(best)
            for folder in (self.samples, self.checkpoints):
                folder.mkdir(exist_ok=True)
            for leftover in self.path.rglob(".*.partial"):
                leftover.unlink()

    def write_config(self, config: dict[str, Any]) -> None:
        write_json(self.path / "config.json", config)

    def keep_code(self, files: dict[Path, bytes], steps_done: int) -> None:
        """A file that was edited between two launches is kept in both forms."""
        for path, source in files.items():
            first = self.code / path
            kept = [each for each in first.parent.glob("*.py") if each.stem.partition("-after-step-")[0] == path.stem]
            if not steps_done or not first.exists():
                write_atomically(first, source)
            elif all(each.read_bytes() != source for each in [first, *kept]):
                write_atomically(first.with_name(f"{path.stem}-after-step-{steps_done}.py"), source)

    def best_exports(self) -> list[Path]:
        return [each for each in self._further_exports() if each.name.partition("-")[0] == "best"]

    def named_exports(self) -> list[Path]:
        return [each for each in self._further_exports() if each not in self.best_exports()]

    def last_row(self) -> dict[str, Any]:
        return (self.rows() or [{}])[-1]

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            try:
                rows.append(json.loads(line))
            except ValueError:  # cut short by a kill
                continue
        return rows

    def history(self, steps_done: int) -> list[dict[str, Any]]:
        """Each step's row with the paths of its pictures."""
        rows = {row["step"]: row for row in self.rows()}
        for path in self.samples.glob("*.png"):
            if (match := re.fullmatch(r"(.+)-(\d{6,})", path.stem)) and (step := int(match[2])) <= steps_done:
                rows.setdefault(step, {"step": step})[f"samples/{match[1]}"] = path
        return [rows[step] for step in sorted(rows)]

    def append(self, row: dict[str, Any]) -> None:
        """A step has one row, so what is logged after the loop joins the last step's."""
        if row["step"] == self._last_step:
            *earlier, last = self.metrics.read_bytes().splitlines(keepends=True)
            write_atomically(self.metrics, b"".join([*earlier, _as_line(json.loads(last) | row).encode()]))
            return
        with writing(self.metrics), self.metrics.open("a") as file:
            file.write(_as_line(row))
        self._last_step = row["step"]

    def save_picture(self, key: str, picture: Image.Image, step: int) -> None:
        name = key.removeprefix("samples/").replace("/", "-")
        write_atomically(self.samples / (f"{name}-{step:06}.png" if step else f"{name}.png"), encoded(picture))

    def _further_exports(self) -> list[Path]:
        return sorted(each.parent for each in self.export.glob("[!.]*/config.json"))


def _as_line(row: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite) + "\n"
