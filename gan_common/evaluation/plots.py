"""Charts, as pictures for `Run.log`, and class names as they are drawn. Matplotlib is imported on first use."""

import gc
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gan_common.data import matching_name

Curve = Sequence[tuple[float, float]] | np.ndarray  # points of (x, y)

_MOST_NAMES = 70
_MOST_NUMBERED_CLASSES = 15

_LONGEST = 32


def confusion_picture(counts: np.ndarray, classes: Sequence[str], domain: str) -> Image.Image:
    names = legible_names(classes) if len(classes) <= _MOST_NAMES else []
    with _chart(inches=min(4 + len(classes) / 6 + max(map(len, names), default=0) / 12, 16)) as (axes, picture):
        axes.imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1)
        axes.set(title=f"Confusion on the {domain}", xlabel="predicted", ylabel="true")
        if names:
            axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
            axes.set_yticks(range(len(names)), names, parse_math=False)
        if len(classes) <= _MOST_NUMBERED_CLASSES:
            for row, column in np.argwhere(counts):
                colour = "white" if 2 * counts[row, column] > counts[row].sum() else "black"
                axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    return Image.open(picture)


def feature_picture(source: Tensor, target: Tensor) -> Image.Image:
    """Both domains on the first two principal components of their features."""
    features = torch.cat([source, target]).double()
    features -= features.mean(0)
    points = features @ torch.linalg.eigh(features.T @ features).eigenvectors[:, -2:]
    with _chart(inches=5.5) as (axes, picture):
        for name, domain in zip(("source", "target"), points.split([len(source), len(target)]), strict=True):
            axes.scatter(*domain.T.numpy(), s=5, alpha=0.5, linewidths=0, label=name)
        axes.set(title="Features, on two principal components", xticks=[], yticks=[])
        axes.legend(markerscale=3, loc="upper right")
    return Image.open(picture)


def curves_picture(curves: Mapping[str, Mapping[str, Curve]], x_label: str) -> Image.Image:
    """A panel for each key of `curves`, with a line for each of its runs."""
    runs = list(dict.fromkeys(run for panel in curves.values() for run in panel))
    with _chart(inches=4.5, panels=len(curves)) as (panels, picture):
        lines = {}
        for axes, (key, panel) in zip(np.ravel(panels), curves.items(), strict=True):
            for run, points in panel.items():
                style, colour = divmod(runs.index(run), 10)
                (lines[run],) = axes.plot(
                    *np.transpose(points),
                    color=f"C{colour}",
                    linestyle=["-", "--", ":", "-."][style % 4],
                    marker="." if len(points) < 40 else None,
                )
            axes.set_title(key, parse_math=False)
            axes.set_xlabel(x_label)
            axes.grid(alpha=0.3)
        legend = axes.figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=len(curves))
        for text in legend.get_texts():
            text.set_parse_math(False)
    return Image.open(picture)


@contextmanager
def _chart(inches: float, panels: int = 1) -> Iterator[tuple[Any, io.BytesIO]]:
    from matplotlib.figure import Figure

    gc.collect()  # a figure is a web of reference cycles, and dozens would pile up before Python looked for them
    figure, picture = Figure((inches * panels, inches), layout="constrained"), io.BytesIO()
    yield figure.subplots(1, panels), picture
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        figure.savefig(picture, format="png")


def font_file() -> str:
    """Matplotlib's own DejaVu Sans, which has accented Latin, Greek and Cyrillic letters."""
    import matplotlib

    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def legible_names(classes: Sequence[str]) -> list[str]:
    """A name that can't be told from another, or that the font can't spell, starts with its class's index."""
    from matplotlib.ft2font import FT2Font

    font, names = FT2Font(font_file()), [" ".join(matching_name(name).split()) for name in classes]
    shared = len(commonprefix(names)) if len(names) > 1 else 0  # noqa: RUF071 (they are no paths)
    shown = [_shortened(name, shared) for name in names]
    counts = Counter(shown)
    return [
        name if counts[name] == 1 and all(font.get_char_index(ord(letter)) for letter in name) else f"{index}: {name}"
        for index, name in enumerate(shown)
    ]


def _shortened(name: str, shared: int) -> str:
    """First the start that all names share goes, and then the middle."""
    if len(name) > _LONGEST and shared > 1:
        name = "…" + name[min(shared, len(name) - _LONGEST + 1) :]
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST // 2 - 1]}…{name[-_LONGEST // 2 :]}"
