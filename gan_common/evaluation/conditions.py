"""Whether a conditional generator obeys its conditions: a grid to look at, and a probe to count with."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from gan_common.data import ImageSet
from gan_common.evaluation.items import fixed_subset
from gan_common.evaluation.pictures import picture_grid
from gan_common.training import generate, keyed_rng

_COLUMNS = 8
_MOST_CLASSES = 100
_EMBEDDING_ROWS = 10
_NAME_WIDTH = 72
_MARGIN = 2
_HELD_OUT_SHARE = 0.2
_RIDGE = 0.1


def conditional_grid(generator: nn.Module, noise: list[Tensor], data: ImageSet, conditions: np.ndarray) -> Image.Image:
    """A row for each class, or for the embeddings of a few images. Every row has the same noise."""
    by_class = conditions.ndim == 1
    candidates = np.arange(len(data)) if by_class else fixed_subset(len(data), 1000)
    distinct = candidates[np.unique(conditions[candidates], axis=0, return_index=True)[1]]
    rows = distinct[:_MOST_CLASSES] if by_class else np.sort(distinct)[:_EMBEDDING_ROWS]
    noise, tiles = [each[:_COLUMNS] for each in noise], []
    device, dtype = noise[0].device, torch.get_default_dtype()
    for row in rows:
        condition = torch.tensor(conditions[[row] * _COLUMNS], device=device, dtype=None if by_class else dtype)
        tiles += [torch.tensor(data.images[[row]]) / 127.5 - 1, generate(generator, [*noise, condition]).float().cpu()]
    grid = picture_grid(torch.cat(tiles), _COLUMNS + 1)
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


class LinearProbe:
    """Ridge regression from real features to classes. It has a closed form, so it depends on no seed or optimizer."""

    def __init__(self, real: Tensor, labels: Tensor, classes: int) -> None:
        order = torch.from_numpy(keyed_rng("probe").permutation(len(real)))
        held_out, fitted = order.tensor_split([math.ceil(_HELD_OUT_SHARE * len(real))])
        features, targets = real[fitted].double(), torch.nn.functional.one_hot(labels[fitted], classes).double()
        self._centre, self._prior = features.mean(0), targets.mean(0)
        features -= self._centre
        gram = features.T @ features
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        self._weights = torch.linalg.solve(gram, features.T @ targets)
        self.held_out_accuracy = self.accuracy(real[held_out], labels[held_out])

    def accuracy(self, features: Tensor, labels: Tensor) -> float:
        guesses = ((features - self._centre) @ self._weights + self._prior).argmax(1)
        return (guesses == labels).double().mean().item()


def _with_row_names(grid: Image.Image, names: list[str]) -> Image.Image:
    named = Image.new("RGB", (grid.width + _NAME_WIDTH, grid.height), "white")
    for row, name in enumerate(names):
        middle = (row + 0.5) * grid.height / len(names)
        ImageDraw.Draw(named).text((_MARGIN, middle - 6), " ".join(name.split()), "black")
    named.paste(grid, (_NAME_WIDTH, 0))
    return named
