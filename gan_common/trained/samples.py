"""A generator's pictures as files."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from gan_common._internal.digests import digest
from gan_common._internal.display import waiting
from gan_common._internal.files import encoded, write_new, writing
from gan_common._internal.messages import UserError, first_line, say
from gan_common.data import matching_name
from gan_common.data.sources.splits import split_name
from gan_common.evaluation import picture_grid
from gan_common.trained.model import TrainedModel

_AT_ONCE = 64
_MOST_PIXELS_IN_A_FILE = 2**28
_MOST_COLUMNS = 20
_STOPS = 4
_MILLISECONDS_A_FRAME = 50


@dataclass(kw_only=True)
class SampleSettings:
    """Which pictures to make."""

    count: int = 16
    """How many images."""
    seed: int = 0
    """An image depends on this, its number and its condition alone."""
    format: Literal["png", "grid", "gif"] = "png"
    """A PNG for each image, one grid of them, or a grid in which each moves through the noise space."""
    class_name: tuple[str, ...] = ()
    """The classes to make. The images take them in turn. By default, all classes."""
    class_folders: bool = False
    """Put each PNG into a folder with the name of its class, so that the output can be trained on as labelled data."""
    truncation: float = 1.0
    """Below 1, images are more typical and less varied: try 0.7. StyleGAN2 shrinks styles, and others noise."""
    prompt: tuple[str, ...] = ()
    """For a generator that was trained with --captions: one text in quotes, or several that the images take in turn."""
    text_model: str | None = None
    """The folder of the model that embedded the captions, if it has moved."""
    embedding: Path | None = None
    """A .npy or JSON file with one embedding, or with several that the images take in turn."""
    frames: int = 24
    """The GIF loops through four noise vectors, with this many frames from one to the next."""
    output_dir: Path | None = None
    """By default generated/, which takes the images of one model, or previews/ for a grid or a GIF."""


def write_samples(model: TrainedModel, settings: SampleSettings) -> list[Path]:
    """Write a generator's pictures, and return their paths. A file that exists and differs is never replaced.

    Args:
        model: The generator.
        settings: Which pictures to make, and where to put them.
    """
    choice: dict[str, Any] = {"seed": settings.seed, "classes": settings.class_name, "truncation": settings.truncation}
    choice["embeddings"] = _read_embeddings(settings.embedding) if settings.embedding else None
    if settings.prompt:
        choice["embeddings"] = _embed_prompts(model, settings)
    with waiting("Sampling"):
        size = model.sample(min(settings.count, 1), **choice)[0].size  # shows a mistake before anything is written
    if settings.class_folders and not (model.inputs.classes and settings.format == "png"):
        raise UserError("--class-folders is for the PNGs of a generator that was trained on classes. Leave it out.")
    stem = f"seed-{settings.seed}"
    if settings.embedding:
        stem += _as_suffix(settings.embedding.stem)
    if settings.truncation != 1:
        stem += f"-truncation-{settings.truncation:g}"
    if settings.format == "png":
        return _write_pngs(model, settings, choice, stem)
    return [_write_preview(model, settings, choice, stem, size)]


def _write_pngs(model: TrainedModel, settings: SampleSettings, choice: dict[str, Any], stem: str) -> list[Path]:
    output_dir = (settings.output_dir or Path("generated")).expanduser()
    model.refuse_inside_data(output_dir, "--output-dir")
    classes, paths, labels = model.inputs.classes, list[Path](), dict[str, str]()
    indices = [model.inputs.index(name) for name in settings.class_name or classes]
    needs_table = settings.class_folders and not _can_be_folders(classes)
    with waiting("Sampling", settings.count) as count:
        for start in range(0, settings.count, _AT_ONCE):
            pictures = model.sample(min(_AT_ONCE, settings.count - start), start=start, **choice)
            for number, picture in enumerate(pictures, start):
                name = f"{stem}-{number:06}.png"
                if classes:
                    index = indices[number % len(indices)]
                    name = f"{stem}-{number:06}{_as_suffix(classes[index])}.png"
                    if settings.class_folders:
                        name = f"class-{index}/{name}" if needs_table else f"{classes[index]}/{name}"
                        labels[name] = classes[index]
                elif settings.prompt:
                    name = f"{stem}-{number:06}{_prompt_suffix(settings.prompt[number % len(settings.prompt)])}.png"
                paths.append(write_new(output_dir / name, encoded(picture)))
                count(1)
    if needs_table:
        _add_to_table(output_dir / "metadata.jsonl", labels)
    return paths


def _can_be_folders(classes: list[str]) -> bool:
    """Whether folders with these names would be read back as these classes, on any system."""
    are_plain = all(re.fullmatch(r"[^\W_]([\w ,.'()&+-]{0,60}[\w)])?", name) for name in classes)
    are_distinct = len({matching_name(name).casefold() for name in classes}) == len(classes)
    return are_plain and are_distinct and sum(split_name(name) is not None for name in classes) < 2


def _add_to_table(file: Path, labels: dict[str, str]) -> None:
    """Its earlier rows stay, since the folder may hold the images of other seeds."""
    with writing(file), file.open("a+", encoding="utf-8") as table:
        table.seek(0)
        present = set(table)
        rows = [json.dumps({"file_name": name, "label": label}) + "\n" for name, label in labels.items()]
        table.writelines(row for row in rows if row not in present)
    say(f"Not all the classes' names suit a folder, so the folders have numbers and {file} has the names.")


def _write_preview(
    model: TrainedModel, settings: SampleSettings, choice: dict[str, Any], stem: str, size: tuple[int, int]
) -> Path:
    count, folder = settings.count, (settings.output_dir or Path("previews")).expanduser()
    model.refuse_inside_data(folder, "--output-dir")
    frames = 1 if settings.format == "grid" else _STOPS * max(settings.frames, 1)
    if count > (most := _MOST_PIXELS_IN_A_FILE // math.prod(size) // frames):
        raise UserError(f"One {settings.format} holds {most:,} of these images at most. Lower --count.")
    if settings.class_name:
        stem += _as_suffix(" ".join(settings.class_name))
    if settings.prompt:
        stem += _prompt_suffix(" ".join(settings.prompt))
    if model.folder.is_file():  # a checkpoint: the next one's preview must not find its name taken
        stem += f"-step-{model.config['step']}"
    classes = len(settings.class_name or settings.prompt or model.inputs.classes)
    columns = classes if 1 < classes <= min(count, _MOST_COLUMNS) else math.ceil(math.sqrt(count))
    with waiting(f"Making the {settings.format}"):
        if settings.format == "grid":
            grid = _grid(model.sample(count, **choice), columns)
            return write_new(folder / f"{stem}-grid-of-{count}.png", encoded(grid))
        loops = [model.interpolate(settings.frames, number=number, stops=_STOPS, **choice) for number in range(count)]
        first, *others = (_over_white(_grid(list(tiles), columns)) for tiles in zip(*loops, strict=True))
        options = {"save_all": True, "append_images": others, "duration": _MILLISECONDS_A_FRAME, "loop": 0}
        return write_new(folder / f"{stem}-loop-of-{count}.gif", encoded(first, "GIF", **options))


def _as_suffix(name: str) -> str:
    return "-" + re.sub(r"\W+", "_", matching_name(name))[:40]


def _prompt_suffix(prompt: str) -> str:
    """Prompts often begin alike, so a digest stands for the whole."""
    return f"{_as_suffix(prompt)}-{digest(prompt)[:6]}"


def _embed_prompts(model: TrainedModel, settings: SampleSettings) -> np.ndarray:
    if settings.embedding or not all(map(str.strip, settings.prompt)):
        raise UserError('--prompt needs some text, as in --prompt "a red tulip", and no --embedding beside it.')
    if len(settings.prompt) > 1:
        say(f"The images take these prompts in turn: {', '.join(map(repr, settings.prompt))}")
    return model.text_model(settings.text_model).embed([" ".join(prompt.split()) for prompt in settings.prompt])


def _grid(pictures: list[Image.Image], columns: int) -> Image.Image:
    pixels = torch.from_numpy(np.stack([np.atleast_3d(np.asarray(picture)) for picture in pictures]))
    return picture_grid(pixels.permute(0, 3, 1, 2), columns)


def _over_white(frame: Image.Image) -> Image.Image:
    """A GIF's pixel is clear or opaque, and a generator's alpha is mostly in between."""
    return Image.alpha_composite(Image.new("RGBA", frame.size, "white"), frame.convert("RGBA")).convert("RGB")


def _read_embeddings(file: Path) -> Any:
    try:
        return np.load(file, allow_pickle=False) if file.suffix.lower() == ".npy" else json.loads(file.read_bytes())
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"Can't read {file}: {first_line(error)}\nPass a .npy file of numbers, or a JSON list."
        ) from error
