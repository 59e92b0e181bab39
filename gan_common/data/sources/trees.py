"""The files of a folder, a zip or a tar behind one interface. Nothing is written to them, or unpacked by name."""

import io
import lzma
import os
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from PIL import Image

from gan_common._internal.display import waiting
from gan_common._internal.files import cache_folder
from gan_common._internal.messages import UserError, first_line
from gan_common.data.sources.image_files import open_image
from gan_common.data.sources.listing import decoded_name, valid_text

_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db"}

Stamp = tuple[int, ...]  # the file's size comes first

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")

_FREE_BYTES = 10**9  # a zip or a tar may unpack to this, or to this many times its size if that is more
_MAX_RATIO = 100
_DAMAGED_TAR = (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError)


@dataclass
class Tree:
    stamps: dict[str, Stamp]  # by relative path, with forward slashes
    read_bytes: Callable[[str], bytes]
    _open: Callable[[str], Image.Image]
    hidden: list[str] = field(default_factory=list)
    absolute_prefix: str = ""  # what an absolute path to one of the files starts with

    def open_image(self, name: str) -> Image.Image:
        if name not in self.stamps:
            raise ValueError(f"there is no image {name!r}")
        return self._open(name)


def stamp(path: Path | os.DirEntry[str]) -> Stamp:
    """Changes when a file does. The change time catches an edit that keeps both size and modification time."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # a broken link or an impossible name, which is named when it is read
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def folder_tree(root: Path) -> Tree:
    tree = Tree({}, lambda name: (root / name).read_bytes(), lambda name: open_image(root / name))
    tree.absolute_prefix = root.resolve().as_posix() + "/"
    with waiting("Listing the files"):
        tree.stamps = dict(_walk(root, "", {root.resolve()}, tree.hidden))
    return tree


def _walk(folder: Path, prefix: str, above: set[Path], hidden: list[str]) -> Iterator[tuple[str, Stamp]]:
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}. Make it readable, or move it away.") from error
    for entry in entries:
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (a link may loop)
        if is_hidden(entry.name):
            hidden.append(prefix + entry.name)
        elif not is_folder:
            yield prefix + entry.name, stamp(entry)
        elif (target := Path(entry).resolve()) not in above:  # a link to a folder above would never end
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {target}, hidden)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def zip_tree(path: Path, encoding: str | None) -> Tree:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(f"Can't open {path} as a zip: {error}. Download or make it again.") from error
    members = {_inner_path(_zip_name(member, encoding)): member for member in archive.infolist() if not member.is_dir()}
    if any(member.flag_bits & 1 for member in members.values()):
        raise UserError(f"{path} needs a password. Unpack it and pass the folder.")
    _require_within_limit(path, sum(member.file_size for member in members.values()))

    def read_bytes(name: str) -> bytes:
        try:
            return archive.read(members[name])
        except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise OSError(str(error)) from error

    return _archive_tree({name: (member.file_size, member.CRC) for name, member in members.items()}, read_bytes)


def _zip_name(member: zipfile.ZipInfo, encoding: str | None) -> str:
    if member.flag_bits & 0x800 or member.filename != member.orig_filename:  # Unicode, by a flag or an extra field
        return member.filename
    as_utf_8 = member.filename.encode("cp437").decode(errors="surrogateescape")  # macOS writes UTF-8 unannounced
    name = decoded_name(as_utf_8, encoding)
    return name if valid_text(name) == name else member.filename


def tar_tree(path: Path) -> Tree:
    file = _uncompressed(path)
    try:
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")
        weakref.finalize(archive, file.close)
        members = {
            _inner_path(entry.name): entry for entry in archive if entry.isfile() or entry.islnk() or entry.issym()
        }
    except _DAMAGED_TAR as error:
        raise _damaged_tar(path, error) from error
    _require_within_limit(path, sum(member.size for member in members.values()))
    one_reader = threading.Lock()  # the members share a position in the file

    def read_bytes(name: str) -> bytes:
        try:
            with one_reader:
                if content := archive.extractfile(members[name]):
                    return content.read()
        except (tarfile.TarError, KeyError, RecursionError) as error:  # the last two are links that lead nowhere
            raise OSError(first_line(error)) from error
        raise OSError("it is a link to a folder")

    return _archive_tree({name: (member.size,) for name, member in members.items()}, read_bytes)


def _uncompressed(path: Path) -> IO[bytes]:
    """A compressed tar can't be read out of order, so it is copied to a nameless file, which even a kill removes."""
    try:
        with tarfile.open(path) as archive:
            if isinstance(archive.fileobj, io.BufferedReader):
                return path.open("rb")
    except _DAMAGED_TAR as error:
        raise _damaged_tar(path, error) from error
    copy = tempfile.TemporaryFile(dir=cache_folder("scratch"))  # noqa: SIM115
    for piece in _decompressed_pieces(path):
        copy.write(piece)
        _require_within_limit(path, copy.tell())
    copy.seek(0)
    return copy


def _decompressed_pieces(path: Path) -> Iterator[bytes]:
    try:
        with tarfile.open(path) as archive:
            assert archive.fileobj
            archive.fileobj.seek(0)
            while piece := archive.fileobj.read(2**20):
                yield piece
    except _DAMAGED_TAR as error:
        raise _damaged_tar(path, error) from error


def _damaged_tar(path: Path, error: BaseException) -> UserError:
    return UserError(f"Can't open {path} as a tar: {first_line(error).rstrip(':')}. Download or make it again.")


def _require_within_limit(path: Path, unpacked: int) -> None:
    kind = "tar" if path.name.lower().endswith(TAR_SUFFIXES) else "zip"
    if unpacked > max(_FREE_BYTES, _MAX_RATIO * path.stat().st_size):
        raise UserError(
            f"{path} unpacks to {unpacked / 1e9:,.1f} GB or more. The limit is {_FREE_BYTES / 1e9:.0f} GB, or "
            f"{_MAX_RATIO} times the {kind}'s size if that is more. If you trust it, unpack it yourself."
        )


def _archive_tree(stamps: dict[str, Stamp], read_bytes: Callable[[str], bytes]) -> Tree:
    hidden = {name for name in stamps if any(map(is_hidden, name.split("/")))}
    shown = {name: signature for name, signature in stamps.items() if name not in hidden}
    return Tree(shown, read_bytes, lambda name: open_image(io.BytesIO(read_bytes(name))), sorted(hidden))


def _inner_path(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))
