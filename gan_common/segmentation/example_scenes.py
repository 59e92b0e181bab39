"""Small scenes with masks, made from the bundled samples, so that segmentation can be tried with no data."""

from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from gan_common._internal.files import cache_folder, encoded, write_atomically
from gan_common.data.load import open_source
from gan_common.training.streams import keyed_rng

_CLOTHES = ("Trouser", "Sneaker", "Bag")  # the classes 1 to 3, and 0 is the background
_COUNTS = {"source": 96, "target": 48, "target_test": 24}
_HEIGHT, _WIDTH = 48, 64
_IN_A_SCENE = 3
_DUSK = np.array([0.6, 0.7, 1.0])  # the light's colour


def example_scenes() -> Path:
    """A folder in the cache, with a subfolder for each setting of the data. The target is dark, blue and noisy."""
    folder = cache_folder("scenes") / "1"
    with FileLock(folder.with_suffix(".lock")):  # every process asks for it
        if not (folder / "complete").exists():
            _write_scenes(folder)
            write_atomically(folder / "complete", b"")
    return folder


def _write_scenes(folder: Path) -> None:
    rng, backgrounds = keyed_rng("scenes"), iter(open_source("flowers-sample").read().items)
    clothes = (item for item in open_source("fashion-mnist-sample").read().items if item.label in _CLOTHES)
    for part, count in _COUNTS.items():
        for number in range(count):
            scene = np.asarray(next(backgrounds).open().convert("RGB").resize((_WIDTH, _HEIGHT))) / 255
            mask = np.zeros((_HEIGHT, _WIDTH), np.uint8)
            for item in islice(clothes, _IN_A_SCENE):
                grey = np.asarray(item.open()) / 255
                top, left = rng.integers([_HEIGHT - len(grey), _WIDTH - len(grey)], endpoint=True)
                rows, columns = np.nonzero(grey > 0.1)
                scene[top + rows, left + columns] = 0.3 + 0.7 * grey[rows, columns, None]
                mask[top + rows, left + columns] = 1 + _CLOTHES.index(str(item.label))
            if part != "source":
                scene = 0.4 * _DUSK * scene**2 + rng.normal(0, 0.01, scene.shape)
            pixels = np.rint(255 * scene.clip(0, 1)).astype(np.uint8)
            _write(folder / part / f"{number}.png", pixels)
            if part != "target":
                _write(folder / f"{part}_masks" / f"{number}.png", mask)


def _write(file: Path, pixels: np.ndarray) -> None:
    write_atomically(file, encoded(Image.fromarray(pixels)))
