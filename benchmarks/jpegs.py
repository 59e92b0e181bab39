"""Generated JPEGs of CelebA's size, so that benchmarks need no download."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def write_jpegs(folder: Path, total: int) -> None:
    """Smooth shapes with a little grain, which compress about as photographs do. The first 500 differ."""
    rng, files = np.random.default_rng(0), []
    for _ in range(500):
        shapes = Image.fromarray(rng.integers(0, 256, (11, 9, 3), np.uint8)).resize((178, 218))
        content = io.BytesIO()
        grainy = np.asarray(shapes) + rng.normal(0, 4, (218, 178, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(content, "JPEG")
        files.append(content.getvalue())
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
    for number in range(total):
        (folder / str(number % 10) / f"{number}.jpg").write_bytes(files[number % len(files)])
