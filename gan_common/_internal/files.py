"""Writing files so that each is whole or absent and none is lost, and the folder for what can be rebuilt."""

import codecs
import csv
import io
import json
import os
import re
import shutil
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image

from gan_common._internal.messages import UserError, say

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # the last four are the wide forms of the first


class WriteError(UserError):
    """A full disk, or a missing permission."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Can't write {path}: {error.strerror or error}.\n"
            "Free some space or choose a folder that you can write to, then run the command again."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, whatever kills the process or fills the disk.

    Args:
        path: The file, which is replaced if it exists.
        content: What it should hold.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path}: {getattr(error, 'strerror', error)}. Check the path and file.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, of names and their values. Check the path and file.")
    return content


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read one of our JSON files, refusing a format from a later release."""
    content = read_json_object(path)
    require_format(path, content.get("format_version"), newest_format)
    return content


def require_format(path: Path, found: object, newest_format: int) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} was not written by gan_common: it has no format_version. Check the path.")
    if found > newest_format:
        raise UserError(f"{path} has format {found}, and this release reads up to {newest_format}. Upgrade gan_common.")


def new_folder(parent: Path, name: str, ending: str = "") -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}{ending}"
    for attempt in count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with writing(path), suppress(FileExistsError):  # a sweep starts several in one second
            path.mkdir(parents=True)
            return path
    raise AssertionError


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gan_common"
    folder = Path(os.environ.get("GAN_COMMON_CACHE") or default) / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(
            f"Can't make the cache folder {folder}: {error.strerror}. Set GAN_COMMON_CACHE to a writable folder."
        ) from error
    return folder


def write_new(path: Path, content: bytes) -> Path:
    """For results that users keep: a file that is there already is left alone, and must be the same."""
    with writing(path):
        if not os.path.lexists(path):
            write_atomically(path, content)
        elif not _holds(path, content):
            raise UserError(f"{path} exists already, and holds something else. Move it, or write to another place.")
    return path


def write_and_keep_old(path: Path, content: bytes) -> None:
    """For a file that a run must write: anything else that has its name is set aside first."""
    with writing(path):
        if not _holds(path, content):
            set_aside(path)
            write_atomically(path, content)


def set_aside(path: Path, *, as_a_copy: bool = False) -> None:
    """Move whatever is at `path` into a folder `replaced` beside it, with a number if its name is taken there."""
    if not os.path.lexists(path):
        return
    folder = path.with_name("replaced")
    places = (folder / (path.name if number == 1 else f"{path.stem}-{number}{path.suffix}") for number in count(1))
    with writing(folder):
        folder.mkdir(exist_ok=True)
        place = next(place for place in places if not os.path.lexists(place))
        if as_a_copy:
            shutil.copy2(path, place)
        else:
            path.rename(place)
    say(f"The earlier {path.name} is kept as {place}.")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def remove_partial_files(folder: Path, names: str) -> None:
    """What a kill left of `write_atomically`, for the files whose names match the regular expression `names`."""
    for file in folder.glob(".*.partial"):
        if re.fullmatch(rf"\.({names})\.\d+\.partial", file.name) and file.is_file():
            file.unlink()


def refuse_inside_data(path: Path, data_paths: Iterable[Path], flag: str) -> None:
    """What is written there would be read as data next time. Links count, both into the data and out of it."""
    as_written = Path(os.path.abspath(path))  # noqa: PTH100 (it takes out `..`, and follows no link)
    places = [folder.resolve() for folder in (path, *as_written.parents)]
    for data in data_paths:
        if any(place.is_relative_to(data.resolve()) for place in places):
            raise UserError(
                f"{path} is inside {data}. What is written would be inside the data, and a later run would read it.\n"
                f"Choose a place outside it with {flag}."
            )


def refuse_a_failed_download(path: Path) -> None:
    """What a link or a clone gives in place of a large file."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(100).removeprefix(codecs.BOM_UTF8).lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Download it again, with `git lfs pull`.")
        if start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
            raise UserError(
                f"{path} is a web page, not the weights. Download it again, from a link to the file itself."
            )


def encoded(picture: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    content = io.BytesIO()
    picture.save(content, kind, **options)
    return content.getvalue()


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Rows as CSV, with a line feed after each. Text stays text, and is never run as a spreadsheet's formula.

    Args:
        rows: Their cells are text, numbers or None. Text that starts like a formula gets an apostrophe before it.
    """
    lines = []
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(map(_as_cell, row))  # it quotes only the line breaks that its own line end has
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _as_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def is_in_an_environment(file: str) -> bool:
    """Whether it is Python's or an installed package's. A script in a home folder may have a whole Python below it."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib") + os.sep)
