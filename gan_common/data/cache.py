"""The cache of decoded images: one entry for each source and preprocessing, rebuilt when the source changes."""

import json
import math
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from gan_common.data.decoding import DARK, decode
from gan_common.data.embeddings import EmbeddingWriter
from gan_common.data.pixels import Size
from gan_common.data.sources.image_files import readable_formats
from gan_common.data.sources.listing import Selection, Source, natural_key
from gan_common.data.sources.trees import Stamp, stamp
from gan_common.files import cache_folder, digest, write_json, writing
from gan_common.messages import UserError, say

# Raise this when the same files would give other pixels or labels. Entries of other versions are rebuilt.
_FORMAT_VERSION = 1
_TOO_DARK = "every image is almost black. Files of 16 or 32 bits are read as 0 to 65,535: rescale any that use less"


@dataclass
class Entry:
    format_version: int
    identity: str
    shape: list[int]
    fingerprint: str
    embedding_dim: int
    classes: list[str] | None
    labels: list[int]
    names: list[str]
    unreadable: list[str]
    notes: list[str]
    outside_files: list[tuple[str, Stamp]]

    def unlabelled(self) -> list[str]:
        return [name for name, label in zip(self.names, self.labels, strict=True) if label < 0]


def cached_images(
    name: str, source: Source, selection: Selection, size: Size, channels: int | None, max_unreadable: float
) -> tuple[np.ndarray, np.ndarray | None, Entry]:
    """The images and any embeddings, mapped from disk, and what else is known of them."""
    folder = cache_folder("images") / digest(str(source.path or name), asdict(selection), size, channels)
    identity = digest(_FORMAT_VERSION, readable_formats(), source.identity)
    # Processes wait on a file lock, not in a collective, which would time out. A killed holder releases it.
    lock = FileLock(folder.with_suffix(".lock"))
    with writing(folder):
        try:
            lock.acquire(timeout=5)
        except Timeout:
            say(f"Waiting for another process to decode {name}.")
            lock.acquire()
        try:
            entry = _read_entry(folder, identity)
            if entry is None:
                entry = _build(folder, identity, name, source, selection, size, channels, max_unreadable)
            shape = (entry.shape[0], entry.embedding_dim)
            embeddings = np.memmap(folder / "embeddings", np.float32, "r", shape=shape) if entry.embedding_dim else None
            return np.memmap(folder / "pixels", np.uint8, "r", shape=tuple(entry.shape)), embeddings, entry
        finally:
            lock.release()


def _read_entry(folder: Path, identity: str) -> Entry | None:
    try:
        entry = Entry(**json.loads((folder / "entry.json").read_bytes()))
        sizes = [(folder / name).stat().st_size for name in ("pixels", "embeddings")]
        is_whole = sizes == [math.prod(entry.shape), 4 * entry.shape[0] * entry.embedding_dim]
    except (OSError, ValueError, TypeError):
        return None
    is_current = entry.identity == identity and all(
        stamp(Path(file)) == tuple(old) for file, old in entry.outside_files
    )
    return entry if is_whole and is_current else None


def _build(
    folder: Path,
    identity: str,
    name: str,
    source: Source,
    selection: Selection,
    size: Size,
    channels: int | None,
    max_unreadable: float,
) -> Entry:
    listing = source.read()
    if not listing.count:
        found = "".join(f"\n  {note}" for note in listing.notes)
        raise UserError(f"There are no images in {name}. It should hold files such as .jpg, .png or .webp.{found}")
    shutil.rmtree(folder, ignore_errors=True)  # a run that has the old pixels mapped keeps them
    folder.mkdir(exist_ok=True)
    embeddings = EmbeddingWriter(folder / "embeddings")
    try:
        with embeddings.file:
            on_kept = embeddings.add if selection.embedding_column else None
            decoded = decode(listing, folder / "pixels", size, channels, max_unreadable, on_kept)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    present = {label for label in decoded.labels if label is not None}
    classes = (listing.classes or sorted(present, key=natural_key)) if present else None
    indices: dict[str | None, int] = {label: index for index, label in enumerate(classes or [])}
    entry = Entry(
        format_version=_FORMAT_VERSION,
        identity=identity,
        shape=[len(decoded.names), decoded.channels, *size],
        fingerprint=decoded.fingerprint,
        embedding_dim=embeddings.length,
        classes=classes,
        labels=[indices.get(label, -1) for label in decoded.labels],
        names=decoded.names,
        unreadable=decoded.unreadable,
        notes=listing.notes + ([_TOO_DARK] if decoded.brightest < DARK else []),
        outside_files=listing.outside_files,
    )
    write_json(folder / "entry.json", vars(entry))  # last, so an entry that has it is whole
    return entry
