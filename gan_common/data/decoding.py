"""Decoding a listing in parallel, with little of it in memory at a time: once into a file, or whenever it is needed."""

import hashlib
import math
import os
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from gan_common._internal.display import waiting
from gan_common._internal.messages import UserError, some_of
from gan_common.data.eviction import make_room
from gan_common.data.sources.image_files import MAX_PIXELS, explain_failure, readable_formats
from gan_common.data.sources.listing import Item, Listing

# For each readable image: its place in the listing, the checksum of its pixels, and its size.
INDEX = np.dtype([(name, np.uint32) for name in ("item", "checksum", "height", "width")])

_IMAGES_PER_TASK, _PIXELS_PER_TASK = 32, 2**22
_THREADS = min(os.cpu_count() or 1, 16)  # threads will do, because Pillow works without the interpreter lock

Render = Callable[[Item], np.ndarray]
Outcome = tuple[Item, np.ndarray | str]  # its pixels, or why there are none


@dataclass
class Decoded:
    channels: int = 0
    fingerprint: str = ""
    room_wanted: int = 0  # in bytes
    is_stored: bool = True
    unreadable: list[str] = field(default_factory=list)


def decode(
    listing: Listing,
    render: Render,
    folder: Path,
    size: tuple[int, int] | None,
    max_unreadable: float,
    keep: Callable[[Item], None],
) -> Decoded:
    """Write the files `index` and `pixels`. If the cache has no room for the pixels, that file is left empty."""
    decoded, fingerprint, index, area = Decoded(), hashlib.sha256(), array("I"), 0
    is_one_size = size is not None
    per_task = min(math.ceil(_PIXELS_PER_TASK / math.prod(size)), _IMAGES_PER_TASK) if size else 1
    work = _in_parallel(listing.items, render, per_task)
    with (
        warnings.catch_warnings(),
        (folder / "pixels").open("w+b") as output,
        closing(work),
        waiting("Decoding images", listing.count) as count,
    ):
        warnings.filterwarnings("ignore", module="PIL")  # about large images and odd EXIF tags, without a file name
        for number, (item, pixels) in enumerate(work):
            count(1)
            if isinstance(pixels, str):
                decoded.unreadable.append(f"{item.name} ({pixels})")
                require_readable(decoded.unreadable, listing.count, max_unreadable)
                continue
            keep(item)
            channels, sides = max(len(pixels), decoded.channels), pixels.shape[1:]
            area += math.prod(sides)
            if decoded.is_stored and (channels * area > decoded.room_wanted or channels > decoded.channels):
                decoded.room_wanted = channels * (listing.count * math.prod(sides) if is_one_size else area * 5 // 4)
                decoded.is_stored = make_room(folder, decoded.room_wanted)
                if decoded.is_stored and channels > decoded.channels:  # all were grey until this one
                    _widen_to_colour(output, np.frombuffer(index.tobytes(), INDEX))
            decoded.channels = channels
            content = np.broadcast_to(pixels, (channels, *sides)).tobytes()
            if decoded.is_stored:
                output.write(content)
            fingerprint.update(content if is_one_size else repr(sides).encode() + content)
            index.extend([number, zlib.crc32(pixels.tobytes()), *sides])
        if not decoded.is_stored:
            output.truncate(0)
            decoded.room_wanted = max(decoded.room_wanted, decoded.channels * area)
        output.flush()
        os.fsync(output.fileno())
    (folder / "index").write_bytes(index.tobytes())
    decoded.fingerprint = fingerprint.hexdigest()[:32]
    return decoded


def areas(index: np.ndarray) -> np.ndarray:
    return index["height"].astype(np.int64) * index["width"]


def require_readable(unreadable: list[str], count: int, max_share: float) -> None:
    if len(unreadable) > max_share * count or len(unreadable) == count:
        raise UserError(
            f"More than {max_share:.0%} of the {count:,} images can't be read: {some_of(unreadable, 5)}.\n"
            "Repair or remove them, or raise --max-unreadable to go on without them."
        )


class ImagesOnDemand:
    """Stands in for an array of N x C x H x W. Indexing it reads those images in parallel, and gives a real array."""

    dtype, ndim = np.dtype(np.uint8), 4

    def __init__(self, shape: tuple[int, ...], read: Callable[[int], np.ndarray]) -> None:
        self.shape, self.nbytes, self._read = shape, math.prod(shape), read
        self._numbers = np.arange(shape[0])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *others = key if isinstance(key, tuple) else (key,)
        numbers = self._numbers[first]
        if numbers.ndim == 0:
            return self._read(int(numbers))[tuple(others)]
        images = np.empty((numbers.size, *self.shape[1:]), np.uint8)
        with ThreadPoolExecutor(_THREADS) as pool:
            for row, image in enumerate(pool.map(self._read, numbers.ravel().tolist())):
                images[row] = image
        return images.reshape(*numbers.shape, *self.shape[1:])[(slice(None),) * numbers.ndim + tuple(others)]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._read, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def reader_of_source(listing: Listing, render: Render, index: np.ndarray, channels: int) -> Callable[[int], np.ndarray]:
    """A function that decodes an image again, and checks that it is the one that `decode` saw."""
    items = [item.reread or item for item in listing.items]

    def read(number: int) -> np.ndarray:
        item = items[index["item"][number]]
        ((item, pixels),) = _decode_each([item if isinstance(item, Item) else item()], render)
        if isinstance(pixels, str) or zlib.crc32(pixels.tobytes()) != index["checksum"][number]:
            problem = f"can no longer be read ({pixels})" if isinstance(pixels, str) else "has changed"
            raise UserError(f"{item.name} {problem}. Put it back as it was, and run the command again to continue.")
        return np.broadcast_to(pixels, (channels, *pixels.shape[1:])).copy()

    return read


def reader_of_file(pixels: np.ndarray, index: np.ndarray, channels: int) -> Callable[[int], np.ndarray]:
    """A function that finds an image among those of different sizes that `decode` wrote."""
    starts = channels * np.concatenate([[0], areas(index).cumsum()])
    return lambda number: pixels[starts[number] : starts[number + 1]].reshape(channels, index["height"][number], -1)


def _in_parallel(items: Iterable[Item], render: Render, per_task: int) -> Generator[Outcome, None, None]:
    readable_formats()  # registers the decoders before the threads need them
    remaining, pool = iter(items), ThreadPoolExecutor(_THREADS)
    pending: deque[Future[list[Outcome]]] = deque()
    try:
        while (task := list(islice(remaining, per_task))) or pending:
            if task:
                pending.append(pool.submit(_decode_each, task, render))
            if not task or len(pending) > 2 * _THREADS:
                yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _decode_each(items: list[Item], render: Render) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for item in items:
        try:
            outcomes.append((item, render(item)))
        except Image.DecompressionBombError:
            raise UserError(f"{item.name} is past the limit of {MAX_PIXELS:,} pixels. Shrink or remove it.") from None
        except UserError as error:
            raise UserError(f"Can't use {item.name}: {error}") from error
        except MemoryError:
            raise
        except Exception as error:  # damaged files make decoders raise almost anything
            outcomes.append((item, explain_failure(item.name, error)))
    return outcomes


def _widen_to_colour(file: IO[bytes], index: np.ndarray) -> None:
    """Repeat each grey plane three times, in place, from the last to the first."""
    start = file.tell()
    for area in reversed(areas(index).tolist()):
        start -= area
        file.seek(start)
        plane = file.read(area)
        file.seek(3 * start)
        file.write(3 * plane)
    file.seek(0, os.SEEK_END)
