"""Labelling a user's images with a trained classifier, or their pixels with a segmenter."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gan_common._internal.files import csv_text, write_new
from gan_common._internal.messages import UserError, printable, say
from gan_common.data import DataSettings, load_images
from gan_common.data.pixels import MODES, to_pixels
from gan_common.data.serving import to_unit_range
from gan_common.models import likeliest_classes
from gan_common.segmentation.masks import as_pixels
from gan_common.trained.model import TrainedModel
from gan_common.trained.translating import write_pictures
from gan_common.training import generate


def write_predictions(
    model: TrainedModel, source: str, settings: DataSettings, output: Path | None = None, output_dir: Path | None = None
) -> None:
    """Write a classifier's CSV of image, label and confidence, or a segmenter's mask of each image as a PNG.

    Args:
        model: A classifier or a segmenter.
        source: An image, or any source that `load_images` takes.
        settings: Which images to read. By default all of a folder or archive, and the test split of a table.
        output: A new file for a classifier's CSV, outside the data. By default it is printed.
        output_dir: A folder for a segmenter's masks, outside the data. By default masks/.
    """
    if model.config["task"] == "segmentation":
        if output:
            raise UserError("A segmenter writes a PNG for each image. Pass --output-dir FOLDER in place of --output.")
        paths = write_pictures(model, source, settings, output_dir or Path("masks"), partial(_mask_of, model))
        say(f"Wrote {len(paths):,} mask(s), such as {paths[0]}")
    elif output_dir:
        raise UserError("A classifier writes one CSV file. Pass --output FILE.csv in place of --output-dir.")
    else:
        _write_labels(model, source, settings, output)


@torch.no_grad()
def _mask_of(model: TrainedModel, picture: Image.Image) -> Image.Image:
    """At the picture's own size, and written as the source's masks were."""
    data, weight = model.config["data"], next(model.network.parameters())
    pixels = to_pixels(picture, tuple(data["masks"]["image_size"]), data["channels"], stretch=True)
    logits = generate(model.network, [to_unit_range(torch.tensor(pixels)[None]).to(weight)])
    if not logits.isfinite().all():
        raise UserError(f"The segmenter in {model.folder} gives outputs that are not finite. Train it at a lower rate.")
    labels = likeliest_classes(logits, (picture.height, picture.width))[0].cpu().numpy()
    colours = as_pixels(data["masks"]["colours"])
    if data["classes"][0].startswith("#"):
        return Image.fromarray(colours[labels])
    numbers = np.array(data["classes"], int)
    mask = Image.fromarray(numbers.astype(np.uint8 if numbers.max() < 256 else np.uint16)[labels])
    if len(colours):
        palette = np.zeros((256, colours.shape[1]), np.uint8)
        palette[numbers] = colours
        mask.putpalette(palette.tobytes(), MODES[colours.shape[1]])
    return mask


def _write_labels(model: TrainedModel, source: str, settings: DataSettings, output: Path | None) -> None:
    channels, height, width = model.image_shape
    output = output and output.expanduser()
    if output:
        if os.path.lexists(output) or not output.parent.is_dir():
            raise UserError(f"{output} exists already, or its folder does not. Choose another --output.")
        model.refuse_inside_data(output, "--output", [Path(source).expanduser()])
    with redirect_stdout(sys.stderr):  # the summary is no part of the CSV
        reading = replace(settings, channels=channels, value_range=model.converter(settings.value_range).value_range)
        data = load_images(source, (height, width), reading, prefer_test=True, every_file=True)

    answers = zip(data.names, model.classify(data.images), strict=True)
    rows = [[name, label, f"{confidence:.4f}"] for name, (label, confidence) in answers]
    text = csv_text([["image", "label", "confidence"], *rows])
    content = (printable(text) if not output and sys.stdout.isatty() else text).encode(errors="backslashreplace")
    if output:
        write_new(output, content)
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the locale
        sys.stdout.buffer.write(content)
    else:  # a notebook's takes only text
        sys.stdout.write(content.decode())
