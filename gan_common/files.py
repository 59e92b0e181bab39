"""Files that are whole or absent, and the folder for what can be rebuilt."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image

from gan_common.messages import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Can't write {path}: {error.strerror or error}.\n"
            "Free some space or choose a folder that you can write to, then run the command again."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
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


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read one of our JSON files, refusing a format from a later release."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path}: {getattr(error, 'strerror', error)}. Check the path and file.") from error
    require_format(path, content.get("format_version") if isinstance(content, dict) else None, newest_format)
    return content


def require_format(path: Path, found: object, newest_format: int) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} was not written by gan_common: it has no format_version. Check the path.")
    if found > newest_format:
        raise UserError(f"{path} has format {found}, and this release reads up to {newest_format}. Upgrade gan_common.")


def new_folder(parent: Path, name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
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
        raise UserError(
            f"Can't make the cache folder {folder}: {error.strerror}. Set GAN_COMMON_CACHE to a writable folder."
        ) from error
    return folder


def digest(*parts: object) -> str:
    """A name for values that JSON can hold, the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def write_new(path: Path, content: bytes) -> None:
    """For results that users keep: a file that is there already is left alone, and must be the same."""
    with writing(path):
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} exists already, and holds something else. Move it, or write to another place.")
    write_atomically(path, content)


def encoded(picture: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    content = io.BytesIO()
    picture.save(content, kind, **options)
    return content.getvalue()
