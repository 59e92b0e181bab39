"""Running a network on a picture of any size: padded to a size that it takes, and in tiles if the picture is large.

Tiles leave no seams for three reasons. Each is read with a margin, which is thrown away. Instance and group norm use
the statistics of the whole picture in every tile. And neighbours fade into each other, for networks that see further
than the margin.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gan_common._internal.display import waiting
from gan_common._internal.messages import is_out_of_memory
from gan_common.data.pixels import Size, as_picture

TILE_SIZE = 1024

_LEAST_MARGIN, _FADE = 64, 32
_MOST_TILES_MEASURED = 24  # enough for all of a 12-megapixel picture

Network = Callable[[np.ndarray], np.ndarray]  # from uint8 pixels, C x H x W, to others
Read = Callable[[slice, slice], np.ndarray]  # the pixels in some rows and columns of the picture


class _Span(NamedTuple):
    """A tile's place along one side of the picture."""

    read: slice  # what goes into the network
    kept: slice  # the part of the result that is used, counted from the start of `read`
    own: slice  # the same, without the part in which the next tile fades in


class _Moments(NamedTuple):
    """For each channel, the mean and the variance of its group, over a number of places."""

    mean: Tensor
    variance: Tensor
    places: int


class Tiles:
    """Finds out which sizes a network takes, by trying a few, and then applies it to pictures."""

    def __init__(self, network: Network, trained_shape: Sequence[int], tile_size: int) -> None:
        self._network, self._tile_size = network, tile_size
        self._channels, height, width = trained_shape
        self._trained = height, width
        made = self._size_of_result(self._trained)
        self.scale = max(made[0] // height, 1)
        """How many times the network itself enlarges a picture."""
        self._keeps_places = made == (self.scale * height, self.scale * width)
        self._multiples = [self._multiple_along(axis) for axis in (0, 1)]

    def __call__(self, read: Read, size: Size) -> Image.Image:
        if not self._keeps_places:  # such as convolutions without padding, whose tiles would not fit together
            return as_picture(self._network(read(slice(0, size[0]), slice(0, size[1]))))
        is_small = math.prod(size) <= self._tile_size**2 and all(self._multiples)
        rows, columns = ([_whole(size[axis])] if is_small else self._spans(axis, size[axis]) for axis in (0, 1))
        statistics = _SharedStatistics()
        if len(rows) * len(columns) > 1 and all(self._multiples):
            self._measure(statistics, read, list(product(rows, columns)))

        def tile(row: _Span, column: _Span) -> Image.Image:
            pixels = read(row.read, column.read)
            with statistics.for_tile(row, column):
                result = self._padded_and_cut_back(pixels)
            count(1)
            return as_picture(result[:, self._scaled(row.kept), self._scaled(column.kept)])

        def strip(row: _Span) -> Image.Image:
            return self._joined(lambda column: tile(row, column), columns, axis=1)

        with waiting("Translating tiles", len(rows) * len(columns)) as count:
            return self._joined(strip, rows, axis=0)

    def _size_of_result(self, size: Size) -> tuple[int, ...]:
        pixels = np.random.default_rng(0).integers(0, 256, (self._channels, *size), dtype=np.uint8)
        return self._network(pixels).shape[1:]

    def _multiple_along(self, axis: int) -> int | None:
        """The number that a side must be a multiple of. None if the network takes only the size that it trained at."""
        side = self._trained[axis]
        for multiple in (divisor for divisor in range(1, side + 1) if side % divisor == 0):
            if self._takes(axis, side + multiple) and self._takes(axis, side + 2 * multiple):
                return multiple
        return None

    def _takes(self, axis: int, side: int) -> bool:
        size = (self._trained[0], side) if axis else (side, self._trained[1])
        try:
            return self._size_of_result(size) == (self.scale * size[0], self.scale * size[1])
        except Exception:  # a network may refuse a size in any way
            return False

    def _spans(self, axis: int, length: int) -> list[_Span]:
        trained, multiple = self._trained[axis], self._multiples[axis]
        if multiple is None:
            longest, margin, fade = trained, trained // 8, trained // 4
            step = longest - 2 * margin - fade
        else:
            # Tiles start at multiples of the network's stride, so that it halves each as it would the whole picture.
            stride = math.lcm(multiple, 2 ** int(math.log2(max(trained // 4, 32))))
            wanted = min(max(trained, 2 * multiple, _LEAST_MARGIN), self._tile_size // 4)
            longest, margin, fade = self._tile_size, math.ceil(wanted / stride) * stride, _FADE
            step = max((longest - 2 * margin - fade) // stride, 1) * stride
        if length <= longest:
            return [_whole(length)]
        spans = []
        for start in range(0, length, step):
            first, last = max(start - margin, 0), min(start + step + fade + margin, length)
            kept, own = (slice(start - first, min(start + step + more, length) - first) for more in (fade, 0))
            spans.append(_Span(slice(first, last), kept, own))
        return spans

    def _padded_and_cut_back(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[1:]
        multiples = [multiple or trained for multiple, trained in zip(self._multiples, self._trained, strict=True)]
        size = height + -height % multiples[0], width + -width % multiples[1]
        try:
            result = self._network(_padded(pixels, size))
        except (RuntimeError, ValueError) as error:  # it may be too small to halve so often
            larger = max(size[0], self._trained[0]), max(size[1], self._trained[1])
            if larger == size or is_out_of_memory(error):
                raise
            result = self._network(_padded(pixels, larger))
        return result[:, : self.scale * height, : self.scale * width]

    def _measure(self, statistics: "_SharedStatistics", read: Read, tiles: list[tuple[_Span, _Span]]) -> None:
        """One pass for each normalisation layer, up to that layer, since its input depends on the layers before it."""
        chosen = np.linspace(0, len(tiles) - 1, min(len(tiles), _MOST_TILES_MEASURED)).round().astype(int)
        with waiting("Measuring the picture for the normalisation layers"):
            while True:
                parts = []
                for row, column in (tiles[index] for index in chosen):
                    pixels = read(row.read, column.read)
                    try:
                        with statistics.for_tile(row, column, is_measuring=True):
                            self._padded_and_cut_back(pixels)
                    except _Measured as measured:
                        parts.append(measured.args[0])
                    else:
                        return
                statistics.known.append(_pooled(parts))

    def _joined(self, make: Callable[[_Span], Image.Image], spans: list[_Span], axis: int) -> Image.Image:
        """The pieces in a row or a column. Each fades in over the end of the one before."""
        first = make(spans[0])
        length = self.scale * spans[-1].read.stop
        joined = Image.new(first.mode, (length, first.height) if axis else (first.width, length))
        joined.paste(first)
        overlap = self.scale * (spans[0].kept.stop - spans[0].own.stop)
        for span in spans[1:]:
            piece, start = make(span), self.scale * (span.read.start + span.kept.start)
            shape = piece.height, piece.width
            weights = np.minimum(255 * np.arange(1, shape[axis] + 1) // (overlap + 1), 255).astype(np.uint8)
            mask = Image.fromarray(np.broadcast_to(weights if axis else weights[:, None], shape))
            joined.paste(piece, (start, 0) if axis else (0, start), mask)
        return joined

    def _scaled(self, span: slice) -> slice:
        return slice(self.scale * span.start, self.scale * span.stop)


class _Measured(Exception):
    """Ends a forward pass at the layer that is being measured, and carries its `_Moments`."""


class _SharedStatistics(TorchFunctionMode):
    """Makes each layer that normalises by its input's own statistics use those of the whole picture."""

    def __init__(self) -> None:
        super().__init__()
        self.known: list[_Moments] = []  # in the order of the layers' calls

    def for_tile(self, row: _Span, column: _Span, *, is_measuring: bool = False) -> "_SharedStatistics":
        self._spans, self._is_measuring, self._calls = (row, column), is_measuring, 0
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (F.group_norm, F.instance_norm, F.batch_norm):
            return func(*args, **kwargs)
        bound = inspect.signature(func).bind(*args, **kwargs)
        bound.apply_defaults()
        given, features = bound.arguments, bound.arguments["input"]
        uses_own_statistics = given.get("use_input_stats", given.get("training", True))
        if uses_own_statistics and features.ndim == 4 and len(features) == 1:
            self._calls += 1
            if self._calls <= len(self.known):
                mean, variance = (moment.to(features) for moment in self.known[self._calls - 1][:2])
                return F.batch_norm(features, mean, variance, given["weight"], given["bias"], eps=given["eps"])
            if self._is_measuring:
                raise _Measured(self._moments(features[0], given.get("num_groups", features.shape[1])))
        return func(*args, **kwargs)

    def _moments(self, features: Tensor, groups: int) -> _Moments:
        """The statistics of the tile without its margin, so that no pixel counts twice."""
        rows, columns = map(_at_size, self._spans, features.shape[1:])
        own = features[:, rows, columns].reshape(groups, -1)
        variance, mean = (
            moment.cpu().double().repeat_interleave(len(features) // groups)
            for moment in torch.var_mean(own, 1, correction=0)
        )
        return _Moments(mean, variance, own.shape[1])


def _whole(length: int) -> _Span:
    return _Span(slice(0, length), slice(0, length), slice(0, length))


def _at_size(span: _Span, side: int) -> slice:
    """A tile's own part in a feature map, which may have been halved or doubled."""
    length = span.read.stop - span.read.start
    scale = 2.0 ** round(math.log2(side / length))
    start = min(int(scale * span.own.start), side - 1)
    return slice(start, side if span.own.stop == length else max(int(scale * span.own.stop), start + 1))


def _pooled(parts: list[_Moments]) -> _Moments:
    total = sum(part.places for part in parts)
    mean = torch.stack([part.mean * part.places for part in parts]).sum(0) / total
    variance = torch.stack([(part.variance + (part.mean - mean) ** 2) * part.places for part in parts]).sum(0) / total
    return _Moments(mean, variance, total)


def _padded(pixels: np.ndarray, size: Size) -> np.ndarray:
    return np.pad(pixels, [(0, 0), (0, size[0] - pixels.shape[1]), (0, size[1] - pixels.shape[2])], mode="edge")
