"""Replacing an export's files as a whole, although the folder stays, with other exports and the user's files in it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gan_common._internal.files import remove_partial_files, write_atomically, writing

_CONFIG = "config.json"  # an export is whole once it has this
_OUR_NAMES = r"config\.json|model\.safetensors|README\.md"
_NEXT = ".next"  # a whole new export, whose files have yet to move into place


def replace_export(folder: Path, files: dict[str, bytes]) -> None:
    """A kill at any moment leaves the old export or the new one, and never new weights beside an old config."""
    staging = folder / f"{_NEXT}.{os.getpid()}.partial"
    with writing(folder):
        _move_in(folder, is_writer=True)
        try:
            for name, content in files.items():
                write_atomically(staging / name, content)
            staging.replace(folder / _NEXT)
        finally:
            remove_partial_exports(folder)
        _move_in(folder, is_writer=True)


def remove_partial_exports(folder: Path) -> None:
    """What a kill or a full disk left of new exports that were never whole."""
    for staging in folder.glob(f"{_NEXT}*.partial"):
        if re.fullmatch(r"\.next(\.\d+)?\.partial", staging.name) and staging.is_dir() and not staging.is_symlink():
            remove_partial_files(staging, _OUR_NAMES)
            for file in _our_files(staging):
                file.unlink()
            with suppress(OSError):  # it holds something else too
                staging.rmdir()


def has_export(folder: Path) -> bool:
    """Whether the folder holds a whole export, after finishing any replacement that a kill interrupted."""
    if not (folder / _CONFIG).exists():  # until the old config has gone, a run that is still going may remove it
        with suppress(OSError):  # the folder is read-only
            _move_in(folder, is_writer=False)
    return (folder / _CONFIG).exists()


def _move_in(folder: Path, *, is_writer: bool) -> None:
    with suppress(FileNotFoundError):  # there is nothing to move, or another process is moving it
        files = _our_files(folder / _NEXT)
        if set((folder / _NEXT).iterdir()) - set(files):  # other programs have a .next too
            return
        if is_writer and folder / _NEXT / _CONFIG in files:
            (folder / _CONFIG).unlink(missing_ok=True)
        for file in sorted(files, key=lambda file: file.name == _CONFIG):
            with suppress(FileNotFoundError):
                file.replace(folder / file.name)
        (folder / _NEXT).rmdir()


def _our_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if re.fullmatch(_OUR_NAMES, file.name)]
