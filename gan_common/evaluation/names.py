"""Class names as they are drawn in grids and charts: short, in a font that has their letters, and never alike."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from gan_common.data import matching_name

_LONGEST = 32


def font_file() -> str:
    """Matplotlib's own DejaVu Sans, which has accented Latin, Greek and Cyrillic letters."""
    import matplotlib

    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def legible_names(classes: Sequence[str]) -> list[str]:
    """A name that can't be told from another, or that the font can't spell, starts with its class's index."""
    from matplotlib.ft2font import FT2Font

    font, names = FT2Font(font_file()), [" ".join(matching_name(name).split()) for name in classes]
    shared = (
        len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False)))) if len(names) > 1 else 0
    )
    shown = [_shortened(name, shared) for name in names]
    counts = Counter(shown)
    return [
        name if counts[name] == 1 and all(font.get_char_index(ord(each)) for each in name) else f"{index}: {name}"
        for index, name in enumerate(shown)
    ]


def _shortened(name: str, shared: int) -> str:
    """First the start that all names share goes, and then the middle."""
    if len(name) > _LONGEST and shared > 1:
        name = "…" + name[min(shared, len(name) - _LONGEST + 1) :]
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST // 2 - 1]}…{name[-_LONGEST // 2 :]}"
