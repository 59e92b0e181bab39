"""From a network's images to pixels and to grids."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from gan_common.data import ImageSet
from gan_common.evaluation.features import real_subset

_GAP = 2
_COLUMNS = 8
_MOST_CLASSES = 100
_EMBEDDING_ROWS = 10
_NAME_WIDTH = 72
_NEIGHBOURS = 5
_PIXELS_AT_ONCE = 2**24


def to_uint8(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return images.detach().float().add(1).mul(127.5).round().clamp(0, 255).nan_to_num().to(torch.uint8)


def picture_grid(images: Tensor, columns: int = _COLUMNS) -> Image.Image:
    """One picture of N x C x H x W images, which are uint8 or in [-1, 1]. `Run.log` takes it."""
    pixels = to_uint8(images).cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    columns = min(columns, len(pixels))
    height, width = pixels.shape[1] + _GAP, pixels.shape[2] + _GAP
    grid = Image.new("RGB", (columns * width + _GAP, math.ceil(len(pixels) / columns) * height + _GAP), "grey")
    for index, image in enumerate(pixels):
        grid.paste(Image.fromarray(image), (index % columns * width + _GAP, index // columns * height + _GAP))
    return grid


def conditional_grid(generator: nn.Module, z: Tensor, data: ImageSet, conditions: np.ndarray) -> Image.Image:
    """A row for each class, or for the embeddings of a few images. Every row has the same noise."""
    by_class = conditions.ndim == 1
    candidates = np.arange(len(data)) if by_class else real_subset(data, 1000)
    distinct = candidates[np.unique(conditions[candidates], axis=0, return_index=True)[1]]
    rows = distinct[:_MOST_CLASSES] if by_class else np.sort(distinct)[:_EMBEDDING_ROWS]
    z, tiles = z[:_COLUMNS], []
    for row in rows:
        condition = torch.tensor(conditions[[row] * len(z)], device=z.device, dtype=None if by_class else z.dtype)
        tiles += [torch.tensor(data.images[[row]]), to_uint8(generator(z, condition)).cpu()]
    grid = picture_grid(torch.cat(tiles), len(z) + 1)
    caption = "The first column is real, and the others are generated for its " + (
        "class." if by_class else "embedding."
    )
    if by_class and len(rows) < len(distinct):
        caption += f" These are the first {len(rows)} of {len(distinct)} classes."
    if data.classes and data.labels is not None:
        names = [data.classes[label] if label >= 0 else "" for label in data.labels[rows]]
        grid, caption = _with_row_names(grid, names), f"{caption} Rows: {', '.join(names)}"
    grid.info["caption"] = caption
    return grid


def nearest_grid(samples: Tensor, real: np.ndarray) -> Image.Image:
    """A row for each uint8 sample: itself, then the real images that are nearest to it or its mirror, by pixels."""
    samples = samples.cpu().expand(-1, max(samples.shape[1], real.shape[1]), -1, -1)
    both_ways = torch.cat([samples, samples.flip(3)]).flatten(1).float()
    distances, at_once = [], max(_PIXELS_AT_ONCE // both_ways.shape[1], 1)
    for start in range(0, len(real), at_once):
        chunk = torch.tensor(real[start : start + at_once]).expand(-1, *samples.shape[1:])
        distances.append(torch.minimum(*torch.cdist(both_ways, chunk.flatten(1).float()).chunk(2)))
    nearest = torch.cat(distances, 1).topk(min(_NEIGHBOURS, len(real)), largest=False).indices
    neighbours = torch.tensor(real[nearest.numpy()]).expand(-1, -1, *samples.shape[1:])
    return picture_grid(torch.cat([samples[:, None], neighbours], 1).flatten(0, 1), nearest.shape[1] + 1)


def _with_row_names(grid: Image.Image, names: list[str]) -> Image.Image:
    named = Image.new("RGB", (grid.width + _NAME_WIDTH, grid.height), "white")
    for row, name in enumerate(names):
        middle = (row + 0.5) * grid.height / len(names)
        ImageDraw.Draw(named).text((_GAP, middle - 6), " ".join(name.split()), "black")
    named.paste(grid, (_NAME_WIDTH, 0))
    return named
