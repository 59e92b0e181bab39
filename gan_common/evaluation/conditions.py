"""Whether a conditional generator obeys its conditions: a grid to look at, and a probe to count with."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from gan_common.data import ImageSet, matching_name
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.plots import font_file, legible_names
from gan_common.evaluation.validation import fixed_subset
from gan_common.models import fit_ridge
from gan_common.training import keyed_rng

_COLUMNS = 8
_MOST_CLASSES = 100
_EMBEDDING_ROWS = 10
_FONT_SIZE = 12
_MARGIN = 4
_HELD_OUT_SHARE = 0.2
_RIDGE = 0.1


def conditional_grid(
    make_images: Callable[[list[Any]], Tensor], noise: list[Tensor], data: ImageSet, conditions: np.ndarray
) -> Image.Image:
    """A row for each class, or for the embeddings of a few images. Every row has the same noise.

    An embedding's row begins with the real image that it belongs to.
    `make_images` takes a list with the generator's arguments for each image.
    """
    by_class = conditions.ndim == 1
    candidates = np.arange(len(data)) if by_class else fixed_subset(len(data), 1000)
    distinct = candidates[np.unique(conditions[candidates], axis=0, return_index=True)[1]]
    rows = distinct[:_MOST_CLASSES] if by_class else np.sort(distinct)[:_EMBEDDING_ROWS]
    noise = [tensor[:_COLUMNS].cpu() for tensor in noise]
    inputs = [
        [*(tensor[column] for tensor in noise), np.array(conditions[row])] for row in rows for column in range(_COLUMNS)
    ]
    generated = make_images(inputs).float().unflatten(0, (len(rows), _COLUMNS))
    if not by_class:
        generated = torch.cat([torch.tensor(data.images[rows])[:, None] / 127.5 - 1, generated], dim=1)
    grid = picture_grid(generated.flatten(0, 1), generated.shape[1], enlarge=True)
    caption = "Each row is generated for " + ("one class." if by_class else "the embedding of its first, real image.")
    if by_class and len(rows) < len(distinct):
        caption += f" These are the first {len(rows)} of {len(distinct)} classes."
    if data.captions:
        grid = _with_row_names(grid, legible_names([data.captions[row] for row in rows]))
    elif data.classes and data.labels is not None:
        labels, legible = data.labels[rows], legible_names(data.classes)
        grid = _with_row_names(grid, [legible[label] if label >= 0 else "" for label in labels])
        caption += " Rows: " + ", ".join(matching_name(data.classes[label]) if label >= 0 else "" for label in labels)
    grid.info["caption"] = caption
    return grid


class LinearProbe:
    """Tells the classes apart by the real images' features."""

    def __init__(self, real: Tensor, labels: Tensor, classes: int) -> None:
        held_out, fitted = np.split(keyed_rng("probe").permutation(len(real)), [math.ceil(_HELD_OUT_SHARE * len(real))])
        features = real[fitted].double().numpy()
        penalty = _RIDGE * len(features) * features.var(0).mean() + 1e-12
        self._scores = fit_ridge(features, np.eye(classes)[labels[fitted].numpy()], penalty)
        self.held_out_accuracy = self.is_right(real[held_out], labels[held_out]).mean().item()
        self.known_classes = labels[fitted].bincount(minlength=classes) > 0

    def is_right(self, features: Tensor, labels: Tensor) -> Tensor:
        """1 or 0 for each row."""
        return (torch.from_numpy(self._scores(features.numpy()).argmax(1)) == labels).double()


def _with_row_names(grid: Image.Image, names: list[str]) -> Image.Image:
    font = ImageFont.truetype(font_file(), _FONT_SIZE)
    width = math.ceil(max(map(font.getlength, names))) + 2 * _MARGIN
    named = Image.new(grid.mode, (grid.width + width, grid.height), "white")
    for row, name in enumerate(names):
        ImageDraw.Draw(named).text((_MARGIN, (row + 0.5) * grid.height / len(names)), name, "black", font, anchor="lm")
    named.paste(grid, (width, 0))
    return named
