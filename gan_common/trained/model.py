"""An export, with the methods that the Hub's models have, and pictures from its generator."""

import difflib
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from gan_common.data.sources.finding import could_be_hub_id
from gan_common.evaluation.pictures import to_uint8
from gan_common.files import write_new
from gan_common.messages import UserError, first_line, some_of
from gan_common.storage.export import EXPORT_FILES, find_export, load_export
from gan_common.training.streams import keyed_rng

# Kernels round by the batch's shape and the row, so an image is always made in the same row of a full chunk.
_CHUNK = 16


class TrainedModel:
    """Make it with `from_pretrained`."""

    def __init__(self, folder: str | os.PathLike[str], device: str | torch.device = "cpu") -> None:
        self._folder, config = find_export(folder)
        self.config: dict[str, Any] = config
        """The export's config.json: the network's arguments, the recipe and the score."""
        self.network = load_export(self._folder).to(device)
        """The plain module, in eval mode."""

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        device: str | torch.device = "cpu",
    ) -> "TrainedModel":
        """`name` is a finished run, an export, or a model's id on the Hub."""
        path = Path(name).expanduser()
        if path.exists() or not could_be_hub_id(os.fspath(name)):
            return cls(path, device)
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(str(name), revision=revision, token=token, allow_patterns=list(EXPORT_FILES))
        except Exception as error:  # the Hub's client raises many kinds
            raise UserError(
                f"There is no folder {str(name)!r}.\n"
                f"If you meant a model on the Hub, check its id and `hf auth login`: {first_line(error)}"
            ) from error
        return cls(folder, device)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Copy the export as it was loaded: its weights, config and model card. Other files are never replaced."""
        for name in EXPORT_FILES:
            if (self._folder / name).exists():
                write_new(Path(folder).expanduser() / name, (self._folder / name).read_bytes())

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
        """Upload what `save_pretrained` writes, making the repository if need be. Returns the commit's address."""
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
    ) -> list[Image.Image]:
        """The images numbered from `start`. Each depends on `seed`, its number and its condition alone.

        A conditional generator goes round the names in `classes` (by default all its own) or the rows of `embeddings`.
        """
        conditions = self._conditions(classes, embeddings)
        _require_numbers(count, start)
        numbers = range(start - start % _CHUNK, start + count)
        z = torch.stack([self._noise(seed, number) for number in numbers])
        return self._pictures(z, conditions, numbers)[start % _CHUNK :]

    def interpolate(
        self,
        frames: int = 24,
        *,
        seed: int = 0,
        number: int = 0,
        stops: int = 4,
        classes: str | Sequence[str] | None = None,
        embeddings: ArrayLike | None = None,
    ) -> list[Image.Image]:
        """A loop through `stops` noise vectors, the first image `number`'s, with `frames` images between two."""
        conditions = self._conditions(classes, embeddings)
        _require_numbers(min(frames, stops), number)
        points = torch.stack([self._noise(seed, number), *(self._noise(seed, number, n) for n in range(1, stops))])
        angles = torch.arange(frames)[:, None] / frames * math.pi / 2
        # A straight line would pass through vectors that are shorter than any seen in training.
        z = points[:, None] * angles.cos() + points.roll(-1, 0)[:, None] * angles.sin()
        return self._pictures(z.flatten(0, 1), conditions, [number] * (stops * frames))

    @property
    def _generator_arguments(self) -> dict[str, Any]:
        if "latent_dim" not in self.config["arguments"]:
            raise UserError(f"{self._folder} holds a classifier, which makes no images. Use predict.py with it.")
        return self.config["arguments"]

    def _noise(self, *key: int) -> Tensor:
        noise = keyed_rng("sample", *map(int, key)).standard_normal(self._generator_arguments["latent_dim"], np.float32)
        return torch.from_numpy(noise)

    @torch.no_grad()
    def _pictures(self, z: Tensor, conditions: Tensor | None, numbers: Sequence[int]) -> list[Image.Image]:
        inputs = [z] if conditions is None else [z, conditions[torch.tensor(numbers) % len(conditions)]]
        weight = next(self.network.parameters())
        pictures: list[Image.Image] = []
        for start in range(0, len(z), _CHUNK):
            rows = torch.arange(start, start + _CHUNK).clamp(max=len(z) - 1)
            chunk = [each[rows].to(weight if each.is_floating_point() else weight.device) for each in inputs]
            pixels = self._pixels(chunk).cpu().permute(0, 2, 3, 1).squeeze(3)
            pictures += map(Image.fromarray, pixels.numpy())
        return pictures[: len(z)]

    def _pixels(self, inputs: Sequence[Tensor]) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            images = self.network(*inputs)
        if not images.isfinite().all():
            raise UserError(f"The generator in {self._folder} gives values that are not finite. Use export/best.")
        return to_uint8(images)

    def _conditions(self, classes: str | Sequence[str] | None, embeddings: ArrayLike | None) -> Tensor | None:
        names, length = (self._generator_arguments[key] for key in ("classes", "embedding_dim"))
        if classes and not names:
            raise UserError("This generator was not trained on classes. Leave the class names out.")
        if embeddings is not None and not length:
            raise UserError("This generator was not trained on embeddings. Leave the embedding out.")
        if names:
            asked = [classes] if isinstance(classes, str) else classes or names
            return torch.tensor([_class_index(name, names) for name in asked])
        return _as_embeddings(embeddings, length) if length else None


def _require_numbers(count: int, start: int) -> None:
    if count < 1 or start < 0:
        raise UserError(f"Can't make {count} image(s) from number {start}. Ask for 1 or more, from number 0 up.")


def _class_index(name: str, names: list[str]) -> int:
    if name not in names:
        close = difflib.get_close_matches(str(name), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"There is no class {name!r}.{hint} The classes are: {some_of(list(map(repr, names)), 30)}.")
    return names.index(name)


def _as_embeddings(embeddings: ArrayLike | None, length: int) -> Tensor:
    wanted = f"This generator needs an embedding: {length} finite numbers, or several rows of them."
    if embeddings is None:
        raise UserError(f"{wanted} Give embeddings= to sample(), or --embedding FILE to sample.py.")
    try:
        vectors = torch.atleast_2d(torch.as_tensor(embeddings, dtype=torch.float32, device="cpu"))
    except (TypeError, ValueError) as error:
        raise UserError(f"{wanted} It got something else: {first_line(error)}") from error
    if vectors.shape[1:] != (length,) or not len(vectors) or not vectors.isfinite().all():
        raise UserError(f"{wanted} It got the shape {tuple(vectors.shape)}; check for NaN too.")
    return vectors
