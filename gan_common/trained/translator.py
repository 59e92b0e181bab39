"""From one picture to its translation, prepared as the training inputs were."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gan_common._internal.messages import UserError, is_out_of_memory
from gan_common.data.pixels import Converter, to_pixels
from gan_common.data.serving import to_unit_range
from gan_common.trained.inputs import require_task
from gan_common.trained.tiles import TILE_SIZE, Tiles
from gan_common.training.randomness import repeatable
from gan_common.translation.pairs import ENLARGEMENT, SAME_SHAPE, as_grey, read_as, resize_pixels, with_reversed_bits

MOST_PIXELS = 250_000_000  # of a result. It takes 1 GB as a picture, and up to as much again while it is written.

_ROWS_AT_ONCE = 64
_WIDEST_PHOTOGRAPH = 16 / 9


class RefusedPicture(UserError):
    """The caller knows the picture's name, and adds it."""


class Translator:
    """`pixels` gives the network's images as uint8, as `TrainedModel.pixels` does."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        network: nn.Module,
        pixels: Callable[[Sequence[Tensor]], Tensor],
        tile_size: int = TILE_SIZE,
    ) -> None:
        shape = _input_shape(folder, config)
        self._channels, self._recipe, self._facts = shape[0], config["recipe"], config["data"]
        self._input_kind, self._output_kind = self._facts.get("kinds", ("picture", "picture"))
        weight = next(network.parameters())

        def apply(image: np.ndarray) -> np.ndarray:
            return pixels([to_unit_range(torch.tensor(image)[None]).to(weight)])[0].cpu().numpy()

        self._device = weight.device
        with repeatable(self._device, "translate"):
            self._tiles = Tiles(apply, shape, tile_size)

    def read(self, stored: Image.Image, converter: Converter) -> Image.Image:
        return read_as(self._input_kind, stored, converter)

    def input_half(self, picture: Image.Image) -> str:
        """left or right for a side-by-side picture, and none for an input alone. Its proportions must tell which."""
        side = self._recipe.get("input_column")
        if {side, self._recipe.get("output_column")} != {"left", "right"}:
            return "none"
        least, most = self._facts.get("side_by_side") or (2, 2)  # two squares, where the export does not say
        proportions = picture.width / picture.height
        fits_a_pair = least * (1 - SAME_SHAPE) <= proportions <= most * (1 + SAME_SHAPE)
        fits_an_input = proportions <= max(most / 2, _WIDEST_PHOTOGRAPH) * (1 + SAME_SHAPE)
        if fits_a_pair == fits_an_input:
            raise RefusedPicture(
                f"The run trained on side-by-side pictures, and at {picture.width} x {picture.height} px this may be "
                f"one of those or an input alone.\nPass --input-half {side} to translate the {side} half of each "
                "picture, or --input-half none to translate the whole."
            )
        return side if fits_a_pair else "none"

    def __call__(self, picture: Image.Image, shorter_side: int | None = None) -> Image.Image:
        """`picture` is from `read`."""
        make_input = self._recipe.get("make_input")
        enlargement = self._facts.get("enlargement", ENLARGEMENT if make_input == "small" else 1)
        scale = (shorter_side or min(picture.size)) / min(picture.size)
        given = round(scale * picture.height), round(scale * picture.width)
        height, width = (max(round(enlargement * side), 1) for side in given)
        self._require_within_limit(self._tiles.scale * width, self._tiles.scale * height, min(given))
        pixels = np.ascontiguousarray(
            to_pixels(picture, given, self._channels, label_map=self._input_kind != "picture")
        )
        if make_input == "grey":
            pixels = as_grey(pixels)

        def read(rows: slice, columns: slice) -> np.ndarray:
            """Each tile is enlarged by itself, so the enlarged picture is never in memory."""
            left, right = (edge * given[1] / width for edge in (columns.start, columns.stop))
            top, bottom = (edge * given[0] / height for edge in (rows.start, rows.stop))
            size = rows.stop - rows.start, columns.stop - columns.start
            return resize_pixels(pixels, size, self._input_kind, box=(left, top, right, bottom))

        try:
            with repeatable(self._device, "translate"):  # for noise inside the network
                result = self._tiles(read, (height, width))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise UserError("A tile does not fit in memory. Lower --tile-size.") from error
            raise
        if colours := self._facts.get("output_colours"):
            _round_to_colours(result, torch.tensor(colours, dtype=torch.float32))
            if all(len(set(colour[:3])) == 1 for colour in colours):
                result = result.convert("L")
        return with_reversed_bits(result) if self._output_kind == "class numbers" else result

    def _require_within_limit(self, width: int, height: int, shorter_side: int) -> None:
        if width * height > MOST_PIXELS:
            fitting = int(shorter_side * (MOST_PIXELS / (width * height)) ** 0.5) - 1
            raise RefusedPicture(
                f"The result would be {width:,} x {height:,} px, and the limit is {MOST_PIXELS // 10**6} megapixels. "
                f"Pass --image-size {fitting} or less, or cut the picture into parts."
            )


def _input_shape(folder: Path, config: dict[str, Any]) -> list[int]:
    require_task(folder, config, "translation")
    match config["signature"]:
        case {"args": [{"shape": [1 | 3 | 4, _, _] as shape, "dtype": "float"} as first, *_]} if "noise" not in first:
            return shape
    raise UserError(
        f"{folder} holds a {config['architecture']}, which does not turn images into images. Use sample.py with a "
        "generator, and predict.py with a classifier."
    )


def _round_to_colours(picture: Image.Image, colours: Tensor) -> None:
    """In place. Pillow's own `quantize` takes colours that are close together, such as class numbers, for one."""
    for top in range(0, picture.height, _ROWS_AT_ONCE):
        strip = np.array(picture.crop((0, top, picture.width, min(top + _ROWS_AT_ONCE, picture.height))))
        values = torch.from_numpy(strip).view(-1, colours.shape[1])
        values.copy_(colours[torch.cdist(values.float(), colours).argmin(1)])
        picture.paste(Image.fromarray(strip), (0, top))
