"""Replacing an export's files as a whole, although the folder stays, with other exports and the user's files in it."""

import shutil
from contextlib import suppress
from pathlib import Path

from gan_common.files import write_atomically, writing

_CONFIG = "config.json"  # an export is whole once it has this
_NEXT = ".next"  # a whole new export, whose files have yet to move into place


def replace_export(folder: Path, files: dict[str, bytes]) -> None:
    """A kill at any moment leaves the old export or the new one, and never new weights beside an old config."""
    staging = folder / f"{_NEXT}.partial"
    with writing(folder):
        _move_in(folder)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for name, content in files.items():
                write_atomically(staging / name, content)
            staging.replace(folder / _NEXT)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        (folder / _CONFIG).unlink(missing_ok=True)
        _move_in(folder)


def has_export(folder: Path) -> bool:
    """It first finishes a replacement that a kill interrupted."""
    with suppress(OSError):  # the folder is read-only
        _move_in(folder)
    return (folder / _CONFIG).exists()


def _move_in(folder: Path) -> None:
    with suppress(FileNotFoundError):  # there is nothing to move, or another process is moving it
        for file in sorted((folder / _NEXT).iterdir(), key=lambda file: file.name == _CONFIG):
            with suppress(FileNotFoundError):
                file.replace(folder / file.name)
        (folder / _NEXT).rmdir()
