"""Undoing what a script writes during a trial, so that it neither replaces real results nor resumes from a trial's.

A script with flags of its own can't be told where to write. So Python's audit events say what it is about to change,
and each such file is copied first. What a compiled library opens by itself is not seen, unless it is listed here.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch

from gan_common._internal.digests import digest

# Each audit event that changes a path, with the arguments that name it.
_CHANGES = dict.fromkeys(("open", "os.truncate", "os.mkdir", "os.remove", "shutil.rmtree"), slice(1))
_CHANGES |= {"os.rename": slice(2), "os.symlink": slice(1, 2)}


class Journal:
    """A folder with a record of each path that was changed, which has a copy if a file was there before."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.is_on = False

    def start(self) -> None:
        """In the script's process."""
        self._folder.mkdir(exist_ok=True)
        self.is_on = True
        sys.addaudithook(self._on_event)
        torch.save = self._noting_the_second_argument(torch.save)
        for module in (safetensors.torch, safetensors.numpy):  # Accelerate has imported their `save_file` already
            vars(module)["serialize_file"] = self._noting_the_second_argument(module.serialize_file)

    def undo(self) -> None:
        """In the checking process, once the script has ended."""
        paths = {record: Path(os.fsdecode((record / "path").read_bytes())) for record in self._folder.glob("record-*")}
        for path in filter(self._is_new, paths.values()):
            if any(part.strip("._") in ("cache", "pycache") for part in path.parts):  # or each trial would fill it
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for record, path in paths.items():  # only now, since a new folder may have taken an old one's place
            if not self._is_new(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.is_symlink() or (record / "copy").is_symlink():
                    path.unlink(missing_ok=True)
                shutil.copy2(record / "copy", path, follow_symlinks=False)

    def _noting_the_second_argument(self, save: Callable[..., None]) -> Callable[..., None]:
        @wraps(save)
        def saving(*args: Any, **kwargs: Any) -> None:
            self._on_event("os.truncate", (*args[1:], kwargs.get("f") or kwargs.get("filename")))
            save(*args, **kwargs)

        return saving

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.is_on or event not in _CHANGES or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        self.is_on = False  # for the journal's own files
        try:
            for name in args[_CHANGES[event]]:
                if isinstance(name, str | bytes | os.PathLike):
                    path = Path(os.fsdecode(name)).absolute()
                    path = path.resolve() if event in ("open", "os.truncate") else path.parent.resolve() / path.name
                    if event != "os.mkdir" or not path.exists():
                        self._keep(path)
        finally:
            self.is_on = True

    def _keep(self, path: Path) -> None:
        is_file = path.is_file() or path.is_symlink()
        if path.is_relative_to(self._folder.parent) or any(map(self._is_new, path.parents)):
            return
        if path.is_dir() and not is_file:
            for inner in path.iterdir():
                self._keep(inner)
        elif (is_file or not path.exists()) and not self._record_of(path).exists():  # a device is neither
            draft = Path(tempfile.mkdtemp(dir=self._folder))
            (draft / "path").write_bytes(os.fsencode(path))
            if is_file:
                shutil.copy2(path, draft / "copy", follow_symlinks=False)
            with suppress(OSError):  # another process was quicker, and may be writing by now
                draft.rename(self._record_of(path))

    def _is_new(self, path: Path) -> bool:
        return self._record_of(path).exists() and not os.path.lexists(self._record_of(path) / "copy")

    def _record_of(self, path: Path) -> Path:
        return self._folder / f"record-{digest(str(path))}"
