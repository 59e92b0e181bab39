"""Serving decoded images to the training step: from the device when they fit, else from disk, a step ahead."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gan_common._internal.messages import UserError
from gan_common.data.image_set import ImageSet
from gan_common.training.streams import Draw, Stream

if TYPE_CHECKING:
    from gan_common.augment import Repaint, Warp

_SHARE_OF_FREE_GPU_MEMORY = 0.25
_MOST_BYTES_IN_RAM = 2**28  # above this, processes share the page cache in place of holding a copy each
_STEPS_AHEAD = 4


def array_stream(array: np.ndarray) -> Stream:
    """A stream of an array's rows, reshuffled each epoch.

    Args:
        array: Anything with a row for each item, such as labels or embeddings.
    """
    rows = _Rows([array], None, None)
    return lambda draw: rows(draw)[0]


def image_stream(
    data: ImageSet,
    *,
    flip: bool = False,
    warp: "Warp | None" = None,
    repaint: "Repaint | None" = None,
    paired_with: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    batch_size: int | None = None,
) -> Stream:
    """A stream of images in [-1, 1], reshuffled each epoch.

    Args:
        data: The images.
        flip: Whether to mirror a random half of them.
        warp: A random distortion to apply to each.
        repaint: A random change of colours and texture, which comes before the warp.
        paired_with: An array with a row for each image, such as its label. The stream then gives (images, rows).
        rows: The indices of the images to use. By default, all.
        batch_size: A global batch of the stream's own, in place of the run's. Pass it to `Run.steps` too.
    """
    if paired_with is not None and len(paired_with) != len(data):
        raise UserError(f"paired_with has {len(paired_with)} rows for {len(data)} images. It needs one for each.")
    if paired_with is not None and paired_with is data.labels:
        data.served.add("labels")
    served = _Rows([data.images] if paired_with is None else [data.images, paired_with], batch_size, rows)

    def stream(draw: Draw) -> Tensor | tuple[Tensor, ...]:
        def noise(purpose: str, *shape: int) -> np.ndarray:
            return draw.share(draw.rng(purpose).random((batch_size or draw.layout.batch_size, *shape)))

        pixels, *others = served(draw)
        if flip:
            pixels = torch.where(draw.to_device(noise("flip", 1, 1, 1) < 0.5), pixels.flip(3), pixels)
        images = to_unit_range(pixels)
        if repaint and repaint.share:
            images = repaint(images, draw.to_device(noise("repaint", repaint.NOISE)))
        if warp:
            images = warp(images, draw.to_device(noise("warp", warp.NOISE)))
        return (images, *others) if others else images

    return stream


def random_crops(
    tensors: Sequence[Tensor], size: Sequence[int], draw: Draw, *, flip: bool, batch_size: int | None = None
) -> list[Tensor]:
    """The same crop of each tensor, of this height and width. With `flip`, a random half of them are mirrored."""
    (height, width), samples = size, batch_size or draw.batch_size
    room = np.subtract(tensors[0].shape[2:], size)
    top, left = draw.share(draw.rng("crop").integers(room + 1, size=(samples, 2))).T
    is_flipped = flip & (draw.share(draw.rng("flip").random((samples, 1))) < 0.5)
    across = np.where(is_flipped, np.arange(width)[::-1], np.arange(width))
    rows = draw.to_device(top[:, None] + np.arange(height))[:, None, :, None]
    columns = draw.to_device(left[:, None] + across)[:, None, None, :]
    return [tensor.take_along_dim(rows, 2).take_along_dim(columns, 3) for tensor in tensors]


def to_unit_range(pixels: Tensor) -> Tensor:
    return pixels.to(torch.get_default_dtype()).div_(127.5).sub_(1)


class _Rows:
    """This process's rows of a draw, from arrays of equal length."""

    def __init__(self, arrays: Sequence[np.ndarray], batch_size: int | None, subset: np.ndarray | None) -> None:
        self._subset = np.arange(len(arrays[0])) if subset is None else subset
        self._arrays = arrays
        self._batch_size = batch_size
        self._resident: list[Tensor] | None = None
        self._reader: ThreadPoolExecutor | None = None
        self._ahead: dict[Draw, Future[list[np.ndarray]]] = {}

    def __call__(self, draw: Draw) -> list[Tensor]:
        if self._resident is None and self._reader is None:
            if sum(array.nbytes for array in self._arrays) <= _room_on(draw.device):
                self._resident = [_copy_to(draw, array) for array in self._arrays]
            else:
                self._reader = ThreadPoolExecutor(_STEPS_AHEAD)
        if self._reader is None:
            indices = draw.to_device(self._indices(draw))
            return [tensor.index_select(0, indices) for tensor in self._resident or []]
        self._ahead = {due: rows for due, rows in self._ahead.items() if due.step >= draw.step}
        for coming in (replace(draw, step=draw.step + ahead) for ahead in range(_STEPS_AHEAD + 1)):
            if coming not in self._ahead:
                self._ahead[coming] = self._reader.submit(self._read, coming)
        return [draw.to_device(rows) for rows in self._ahead.pop(draw).result()]

    def _indices(self, draw: Draw) -> np.ndarray:
        return self._subset[draw.share(draw.indices(len(self._subset), self._batch_size or draw.layout.batch_size))]

    def _read(self, draw: Draw) -> list[np.ndarray]:
        indices = self._indices(draw)
        return [np.asarray(array[indices]) for array in self._arrays]


def _room_on(device: torch.device) -> float:
    if device.type == "cuda":
        return _SHARE_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
    return _MOST_BYTES_IN_RAM


def _copy_to(draw: Draw, array: np.ndarray) -> Tensor:
    """In pieces, so that the host never holds a copy of the whole."""
    tensor = draw.to_device(np.array(array[:1])).new_empty(array.shape)
    rows_at_once = max(2**26 // array[:1].nbytes, 1)
    for start in range(0, len(array), rows_at_once):
        tensor[start : start + rows_at_once] = torch.from_numpy(np.array(array[start : start + rows_at_once]))
    return tensor
