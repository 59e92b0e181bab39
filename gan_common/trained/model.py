"""A trained model from a run, an export or the Hub, and what it makes."""

import math
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from gan_common._internal.display import waiting
from gan_common._internal.files import refuse_inside_data, write_new
from gan_common._internal.hub import locate
from gan_common._internal.messages import UserError, first_line
from gan_common.data import TextModel
from gan_common.data.cache import places_of
from gan_common.data.load import checked_range
from gan_common.data.pixels import Converter, Range, as_picture
from gan_common.data.serving import to_unit_range
from gan_common.evaluation.pictures import to_uint8
from gan_common.storage.export import EXPORT_FILES, export_content, weights_of
from gan_common.storage.folder import config_of_run_around, data_paths_of_run
from gan_common.storage.rebuilding import OwnNetwork, signature_of_ours
from gan_common.trained.inputs import GeneratorInputs, classes_of, require_task
from gan_common.trained.locating import load_model
from gan_common.trained.tiles import TILE_SIZE
from gan_common.trained.translator import Translator
from gan_common.training import generate
from gan_common.training.layer_state import unchanged
from gan_common.training.randomness import repeatable
from gan_common.training.streams import Noise, keyed_rng

# Rounding depends on the batch's size and on the row, so an image is always made in the same row of a full chunk.
_CHUNK = 16
_CLASSIFIED_AT_ONCE = 64


class TrainedModel:
    """A trained network, rebuilt and checked. `from_pretrained` also takes a model's id on the Hub.

    Args:
        folder: A run, an export or a checkpoint. A run that was stopped or is still going gives its last checkpoint.
        device: Where to put the network.
        network: A network of your own, as for `load_export`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], device: str | torch.device = "cpu", *, network: OwnNetwork | None = None
    ) -> None:
        with redirect_stdout(sys.stderr), waiting("Loading the model"):  # stdout is for results, such as a CSV
            path, module, config = load_model(Path(folder).expanduser(), network, device)
        self.folder = path
        """The export's folder, or the checkpoint's file."""
        self.config: dict[str, Any] = config
        """The export's config.json: the network's arguments, the recipe and the score."""
        self.network = module
        """The plain module, in eval mode."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        device: str | torch.device = "cpu",
        network: OwnNetwork | None = None,
    ) -> "TrainedModel":
        """Load a model from a folder if there is one of that name, and otherwise from the Hub.

        Args:
            name: A run, an export, a checkpoint, or a model's id on the Hub.
            revision: A branch, tag or commit on the Hub.
            token: A token for the Hub. By default, that of `hf auth login`.
            device: Where to put the network.
            network: A network of your own, as for `load_export`. No downloaded file ever names or holds code.
        """
        return cls(locate(os.fspath(name), EXPORT_FILES, revision=revision, token=token), device, network=network)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as an export: its weights, config and model card. No file is ever replaced.

        Args:
            folder: Where to put the files.
        """
        for name, content in self.files().items():
            write_new(Path(folder).expanduser() / name, content)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload what `save_pretrained` writes, making the repository if need be. Returns the commit's address.

        Args:
            repo_id: Such as "me/my-gan".
            private: Whether a new repository is private. One that exists stays as it is.
            token: A token for the Hub. By default, that of `hf auth login`.
        """
        from huggingface_hub import HfApi

        hub = HfApi(token=token)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            try:
                repository = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
                message = f"Upload step {self.config['step']}"
                return hub.upload_folder(repo_id=repository, folder_path=folder, commit_message=message).commit_url
            except Exception as error:
                raise UserError(
                    f"Can't upload to {repo_id}: {first_line(error)}\nCheck the id, and `hf auth login`."
                ) from error

    def sample(
        self,
        count: int = 1,
        *,
        seed: int = 0,
        start: int = 0,
        classes: str | Sequence[str] | None = None,
        embeddings: ArrayLike | None = None,
        truncation: float = 1.0,
    ) -> list[Image.Image]:
        """A generator's images. Each depends on the seed, its own number and its condition alone.

        Args:
            count: How many images to make.
            seed: Decides the noise.
            start: The number of the first image.
            classes: For a generator of classes, the names that the images take in turn. By default, all of them.
            embeddings: For a generator of embeddings, one vector, or several that the images take in turn.
            truncation: From 0 to 1. Below 1, images are more typical and less varied.
        """
        conditions = self.inputs.conditions(classes, embeddings)
        _require_numbers(count, start)
        numbers = range(start - start % _CHUNK, start + count)
        noises = self._noises([(seed, number) for number in numbers])
        return self._pictures(noises, conditions, numbers, seed, truncation)[start % _CHUNK :]

    def text_model(self, name: str | None = None) -> TextModel:
        """The model that embedded a generator's captions. Its `embed` turns prompts into `embeddings` for `sample`.

        Args:
            name: Its id or its folder, if it is no longer where the run found it.
        """
        if not (stored := self.config["data"].get("text_model")):
            raise UserError(f"{self.folder} was not trained with --captions, so it takes no prompts. Leave them out.")
        return TextModel(
            name or self.run_config.get("recipe", {}).get("text_model") or stored["name"], stored["weights"]
        )

    def interpolate(
        self,
        frames: int = 24,
        *,
        seed: int = 0,
        number: int = 0,
        stops: int = 4,
        classes: str | Sequence[str] | None = None,
        embeddings: ArrayLike | None = None,
        truncation: float = 1.0,
    ) -> list[Image.Image]:
        """The frames of a loop through a generator's noise space.

        Args:
            frames: How many images lead from one noise vector to the next.
            seed: Decides the noise.
            number: The image of `sample` that the loop starts at.
            stops: How many noise vectors it passes through.
            classes: As for `sample`.
            embeddings: As for `sample`.
            truncation: As for `sample`.
        """
        conditions = self.inputs.conditions(classes, embeddings)
        _require_numbers(min(frames, stops), number)
        points = self._noises([(seed, number), *((seed, number, stop) for stop in range(1, stops))])
        paths = [_loop(stops, frames, noise) for stops, noise in zip(points, self.inputs.noises, strict=True)]
        return self._pictures(paths, conditions, [number] * (stops * frames), seed, truncation)

    def translate(self, picture: Image.Image) -> Image.Image:
        """What a network from images to images makes of a whole picture, of any size.

        The result has the picture's size, or a multiple of it if the network learned super-resolution.

        Args:
            picture: Of any mode. One of more than 8 bits is read in the range of the training images.
        """
        return self._translator(self._translator.read(picture, self.converter()))

    def translator(self, tile_size: int = TILE_SIZE) -> Translator:
        """Internal: what translates its pictures."""
        return Translator(self.folder, self.config, self.network, self.pixels, tile_size)

    @cached_property
    def _translator(self) -> Translator:
        return self.translator()

    def converter(self, value_range: Range | None = None) -> Converter:
        """Internal: reads pixels as its run did, unless a range is given."""
        value_range = checked_range(value_range or self.config.get("value_range"))
        has_four = self.config["data"].get("channels") == 4
        return Converter(value_range, four_channels=has_four)

    @property
    def image_shape(self) -> tuple[Literal[1, 3], int, int]:
        """The channels, height and width of the images that a classifier takes."""
        require_task(self.folder, self.config, "classification")
        arguments = self.config["arguments"]
        called_with = signature_of_ours(arguments) if arguments else self.config["signature"]
        match called_with:
            case {"args": [{"shape": [1 | 3 | 4 as channels, height, width], "dtype": "float"}]} if self._classes:
                return channels, height, width
        raise UserError(
            f"{self.folder} holds a {self.config['architecture']}, which is no classifier: one is called with a batch "
            "of images alone, in a run that tracks one set of classes. Pass a run such as train_domain_adaptation.py's."
        )

    @torch.no_grad()
    def classify(self, images: np.ndarray) -> list[tuple[str, float]]:
        """A classifier's class for each image, with its softmax probability.

        Args:
            images: uint8, N x C x H x W, such as `load_images` gives at `image_shape`.
        """
        found: list[tuple[str, float]] = []
        with redirect_stdout(sys.stderr), waiting("Classifying", len(images)) as count:
            for start in range(0, len(images), _CLASSIFIED_AT_ONCE):
                pixels = torch.tensor(images[start : start + _CLASSIFIED_AT_ONCE], device=self._weight.device)
                confidences, labels = self._logits(pixels).softmax(1).max(1)
                found += zip([self._classes[label] for label in labels.tolist()], confidences.tolist(), strict=True)
                count(len(pixels))
        return found

    def refuse_inside_data(self, path: Path, flag: str, other_data: Iterable[Path] = ()) -> None:
        """Internal: its own data is known from its run, if it is still in one, and from the cache."""
        in_the_cache = filter(os.path.isdir, places_of(self.config.get("data_fingerprint")))
        refuse_inside_data(path, [*other_data, *data_paths_of_run(self.run_config), *in_the_cache], flag)

    def files(self) -> dict[str, bytes]:
        """Internal: the files of its export, by name."""
        if self.folder.is_file():  # a checkpoint
            return export_content(self.config, weights_of(self.network))
        return {name: (self.folder / name).read_bytes() for name in EXPORT_FILES if (self.folder / name).exists()}

    @cached_property
    def run_config(self) -> dict[str, Any]:
        """Internal: the config.json of the run that it is still in, or {}."""
        return config_of_run_around(self.folder)

    @cached_property
    def inputs(self) -> GeneratorInputs:
        """Internal: what the network takes, if it is a generator."""
        return GeneratorInputs.of(self.folder, self.config)

    @torch.no_grad()
    def pixels(self, inputs: Sequence[Tensor]) -> Tensor:
        """Internal: the generator's images for its arguments, as uint8."""
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True), unchanged(self.network):
            images = generate(self.network, inputs)
        if images.ndim != 4 or images.shape[1] not in (1, 3, 4):
            raise UserError(
                f"The network in {self.folder} gives the shape {tuple(images.shape)}, and images are N x C x H x W "
                "with 1, 3 or 4 channels. Call TrainedModel.network yourself."
            )
        if not images.isfinite().all():
            raise UserError(f"The generator in {self.folder} gives values that are not finite. Use export/best.")
        return to_uint8(images)

    @property
    def _classes(self) -> list[str]:
        return classes_of(self.config)

    @property
    def _weight(self) -> Tensor:
        """Any one, for its device and type."""
        return next(self.network.parameters())

    def _logits(self, pixels: Tensor) -> Tensor:
        logits = generate(self.network, [to_unit_range(pixels)])
        if logits.shape[1:] != (len(self._classes),):
            raise UserError(
                f"The network in {self.folder} gives the shape {tuple(logits.shape)}, and not a logit for each of "
                f"its {len(self._classes)} classes. Call TrainedModel.network yourself."
            )
        if not logits.isfinite().all():
            raise UserError(
                f"The classifier in {self.folder} gives outputs that are not finite. Train it at a lower rate."
            )
        return logits

    def _noises(self, keys: list[tuple[int, ...]]) -> list[Tensor]:
        """For each of the generator's noises, a row for each key."""
        rngs = [keyed_rng("sample", *map(int, key)) for key in keys]
        return [
            torch.from_numpy(np.concatenate([noise.sample(rng, 1) for rng in rngs])) for noise in self.inputs.noises
        ]

    @contextmanager
    def _truncated(self, noises: list[Tensor], truncation: float) -> Iterator[list[Tensor]]:
        """A generator with a `truncation` attribute, such as StyleGAN2's, does it itself. Others get smaller noise."""
        if not 0 <= truncation <= 1:
            raise UserError(f"--truncation must be from 0 to 1, not {truncation}. 1 changes nothing; try 0.7.")
        if truncation == 1:
            yield noises
        elif isinstance(getattr(self.network, "truncation", None), float):
            network: Any = self.network
            usual, network.truncation = network.truncation, truncation
            try:
                yield noises
            finally:
                network.truncation = usual
        else:
            centres = [0.5 if noise.distribution == "uniform" else 0.0 for noise in self.inputs.noises]
            yield [centre + truncation * (noise - centre) for noise, centre in zip(noises, centres, strict=True)]

    def _pictures(
        self, noises: list[Tensor], conditions: Tensor | None, numbers: Sequence[int], seed: int, truncation: float
    ) -> list[Image.Image]:
        weight, pictures = self._weight, list[Image.Image]()
        with self._truncated(noises, truncation) as inputs:
            if conditions is not None:
                inputs = [*inputs, conditions[torch.tensor(numbers) % len(conditions)]]
            for start in range(0, len(numbers), _CHUNK):
                rows = torch.arange(start, start + _CHUNK).clamp(max=len(numbers) - 1)
                chunk = [tensor[rows].to(weight if tensor.is_floating_point() else weight.device) for tensor in inputs]
                with repeatable(weight.device, "sample", int(seed), int(numbers[start])):  # for noise in the network
                    pictures += map(as_picture, self.pixels(chunk).cpu().numpy())
        return pictures[: len(numbers)]


def _loop(points: Tensor, frames: int, noise: Noise) -> Tensor:
    """`frames` rows from each point to the next, and from the last back to the first."""
    shares = (torch.arange(frames) / frames).view(-1, *[1] * len(noise.shape))
    here, there = points[:, None], points.roll(-1, 0)[:, None]
    if noise.distribution == "uniform":
        return torch.lerp(here, there, shares).flatten(0, 1)
    # A straight line would pass through vectors that are shorter than any seen in training.
    angles = shares * math.pi / 2
    return (here * angles.cos() + there * angles.sin()).flatten(0, 1)


def _require_numbers(count: int, start: int) -> None:
    if count < 1 or start < 0:
        raise UserError(f"Can't make {count} image(s) from number {start}. Ask for 1 or more, from number 0 up.")
