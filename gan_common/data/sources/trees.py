"""The files of a folder or of a zip, behind one interface. Neither is written to or unpacked."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from gan_common.data.sources.image_files import open_image
from gan_common.messages import UserError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db"}
_ZIP_FREE_BYTES = 10**9  # a zip may unpack to this, or to this many times its size if that is more
_ZIP_MAX_RATIO = 100

Stamp = tuple[int, ...]


@dataclass
class Tree:
    stamps: dict[str, Stamp]  # by relative path, with forward slashes
    read_bytes: Callable[[str], bytes]
    open_image: Callable[[str], Image.Image]
    hidden: list[str] = field(default_factory=list)
    absolute_prefix: str = ""  # what an absolute path to one of the files starts with


def stamp(path: Path | os.DirEntry[str]) -> Stamp:
    """Changes when a file does. The change time catches an edit that keeps both size and modification time."""
    try:
        status = path.stat()
    except OSError:  # a broken link, which is named when it is read
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def folder_tree(root: Path) -> Tree:
    tree = Tree({}, lambda name: (root / name).read_bytes(), lambda name: open_image(root / name))
    tree.absolute_prefix = root.resolve().as_posix() + "/"
    tree.stamps = dict(_walk(root, "", {root.resolve()}, tree.hidden))
    return tree


def _walk(folder: Path, prefix: str, above: set[Path], hidden: list[str]) -> Iterator[tuple[str, Stamp]]:
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}. Make it readable, or move it away.") from error
    for entry in entries:
        if _is_hidden(entry.name):
            hidden.append(prefix + entry.name)
        elif not os.path.isdir(entry) if entry.is_symlink() else not entry.is_dir():  # noqa: PTH112
            yield prefix + entry.name, stamp(entry)
        elif (target := Path(entry).resolve()) not in above:  # a link to a folder above would never end
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {target}, hidden)


def zip_tree(path: Path) -> Tree:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"Can't open {path} as a zip: {error}. Download or make it again.") from error
    members = {_member_name(member): member for member in archive.infolist() if not member.is_dir()}
    if any(member.flag_bits & 1 for member in members.values()):
        raise UserError(f"{path} needs a password. Unpack it and pass the folder.")
    unpacked = sum(member.file_size for member in members.values())
    if unpacked > max(_ZIP_FREE_BYTES, _ZIP_MAX_RATIO * path.stat().st_size):
        raise UserError(
            f"{path} unpacks to {unpacked / 1e9:,.1f} GB. The limit is {_ZIP_FREE_BYTES / 1e9:.0f} GB, or "
            f"{_ZIP_MAX_RATIO} times the zip's size if that is more. If you trust it, unpack it and pass the folder."
        )

    def read_bytes(name: str) -> bytes:
        try:
            return archive.read(members[name])
        except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise OSError(str(error)) from error

    hidden = {name for name in members if any(map(_is_hidden, name.split("/")))}
    stamps: dict[str, Stamp] = {name: (each.CRC,) for name, each in members.items() if name not in hidden}
    return Tree(stamps, read_bytes, lambda name: open_image(io.BytesIO(read_bytes(name))), sorted(hidden))


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    try:
        name = name if member.flag_bits & 0x800 else name.encode("cp437").decode()  # macOS writes UTF-8 unannounced
    except UnicodeError:
        name = member.filename
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES
