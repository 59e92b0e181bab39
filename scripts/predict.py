"""Label images with an exported classifier, as CSV.

python scripts/predict.py runs/my-run my_images > labels.csv
"""

import csv
import io
import sys
from contextlib import redirect_stdout
from pathlib import Path

import tyro

from gan_common import UserError, plain_errors, write_atomically
from gan_common.data import DataSettings, load_images
from gan_common.run import default_device
from gan_common.trained import TrainedModel


def main(
    run: Path,
    source: str,
    /,
    output: Path | None = None,
    split: str | None = None,
    data_config: str | None = None,
    image_column: str | None = None,
    max_unreadable: float = 0.1,
    network: str | None = None,
    label_file: str | None = None,
    encoding: str | None = None,
) -> None:
    """Write a row of image, label and confidence for each image.

    Args:
        run: A run folder, or its export.
        source: An image, or any source of images, such as a folder, an archive or a parquet file.
        output: A new file for the CSV. By default it is printed.
        split: The split to label. By default the test split, if there is one.
        data_config: The config of a Hub dataset.
        image_column: The column with the images, where a table has several.
        max_unreadable: The share of images that may be unreadable and skipped.
        network: For a classifier of your own: FILE.py:NAME of the class or function that builds it.
        label_file: A table or list that names the images to label; none ignores all tables.
        encoding: The encoding of tables, lists and file names that are not UTF-8.
    """
    model = TrainedModel(run, default_device(), network=network)
    channels, height, width = model.image_shape
    if output and (output.exists() or not output.parent.is_dir()):
        raise UserError(f"{output} exists already, or its folder does not. Choose another --output.")
    reading = DataSettings(
        channels=channels,
        split=split,
        data_config=data_config,
        image_column=image_column,
        label_file=label_file,
        encoding=encoding,
        max_unreadable=max_unreadable,
    )
    with redirect_stdout(sys.stderr):  # the summary is no part of the CSV
        data = load_images(source, (height, width), reading, prefer_test=True)

    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["image", "label", "confidence"])
    for name, (label, confidence) in zip(data.names, model.classify(data.images), strict=True):
        writer.writerow([as_text(name), as_text(label), f"{confidence:.4f}"])

    content = table.getvalue().encode(errors="backslashreplace")
    if output:
        write_atomically(output, content)
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the locale
        sys.stdout.buffer.write(content)
    else:  # a notebook's takes only text
        sys.stdout.write(content.decode())


def as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main)
