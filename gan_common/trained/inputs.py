"""What an exported network is for, and what a generator takes, read from how it was called in training."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gan_common._internal.messages import UserError, first_line, some_of
from gan_common.data import matching_name
from gan_common.storage.rebuilding import signature_of_ours
from gan_common.training.signature import tensors_in
from gan_common.training.streams import Noise

_SCRIPTS = {
    "generation": "sample.py",
    "translation": "translate.py",
    "classification": "predict.py",
    "segmentation": "predict.py",
}


@dataclass(frozen=True)
class GeneratorInputs:
    """One or more noises, and then at most one condition."""

    noises: list[Noise]
    classes: list[str]
    embedding_dim: int

    @classmethod
    def of(cls, folder: Path, description: dict[str, Any]) -> "GeneratorInputs":
        require_task(folder, description, "generation")
        arguments = description["arguments"]
        args = tensors_in((description["signature"] or {}).get("args", []))
        if arguments and not (args and "noise" in args[0]):
            args = signature_of_ours(arguments)["args"]
        noises = [
            Noise(argument["noise"], tuple(argument["shape"]))
            for argument in takewhile(lambda given: "noise" in given, args)
        ]
        classes = classes_of(description)
        match args[len(noises) :]:
            case [] if noises:
                return cls(noises, [], 0)
            case [{"shape": [], "dtype": "int64"}] if noises and classes:
                return cls(noises, classes, 0)
            case [{"shape": [length], "dtype": "float"}] if noises:
                return cls(noises, [], length)
        raise UserError(
            f"Can't tell how to make images with the network in {folder}. It must have been called, as a player, with "
            "noise straight from normal() or uniform(), and then at most a label of the tracked data or an embedding.\n"
            "Wrap it in a module that takes those, or call TrainedModel.network yourself."
        )

    def conditions(self, classes: str | Sequence[str] | None, embeddings: ArrayLike | None) -> Tensor | None:
        """The rows that the samples take in turn."""
        if classes and not self.classes:
            raise UserError("This generator was not trained on classes. Leave the class names out.")
        if embeddings is not None and not self.embedding_dim:
            raise UserError("This generator was not trained on embeddings. Leave the embedding out.")
        if self.classes:
            asked = [classes] if isinstance(classes, str) else classes
            return torch.tensor(list(map(self.index, asked))) if asked else torch.arange(len(self.classes))
        return _as_embeddings(embeddings, self.embedding_dim) if self.embedding_dim else None

    @cached_property
    def indices(self) -> dict[str, int]:
        """By the `matching_name` of each class."""
        return {matching_name(name): index for index, name in enumerate(self.classes)}

    def index(self, name: str) -> int:
        if not isinstance(name, str) or matching_name(name) not in self.indices:
            close = difflib.get_close_matches(str(name), self.classes, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            known = some_of(list(map(repr, self.classes)), 30)
            raise UserError(f"There is no class {name!r}.{hint} The classes are: {known}.")
        return self.indices[matching_name(name)]


def require_task(folder: Path, description: dict[str, Any], wanted: str) -> None:
    """A network of the user's own may have no task, and is then judged by how it was called."""
    if (task := description["task"]) not in (None, wanted):
        name = description["architecture"]
        raise UserError(f"{folder} holds a {name}, which is for {task} and not {wanted}. Use {_SCRIPTS[task]} with it.")


def classes_of(description: dict[str, Any]) -> list[str]:
    """Our own networks know theirs. For any other, they are those of the data that the run tracked."""
    return (description["arguments"] or description["data"]).get("classes") or []


def _as_embeddings(embeddings: ArrayLike | None, length: int) -> Tensor:
    wanted = f"This generator needs an embedding: {length} finite numbers, or several rows of them."
    if embeddings is None:
        raise UserError(
            f"{wanted} Give embeddings= to sample(), or --embedding FILE to sample.py.\n"
            'If it was trained with --captions, give sample.py a prompt, as in --prompt "a red tulip".'
        )
    try:
        vectors = torch.atleast_2d(torch.as_tensor(embeddings, dtype=torch.float32, device="cpu"))
    except (TypeError, ValueError) as error:
        raise UserError(f"{wanted} It got something else: {first_line(error)}") from error
    if vectors.shape[1:] != (length,) or not len(vectors) or not vectors.isfinite().all():
        raise UserError(f"{wanted} It got the shape {tuple(vectors.shape)}; check for NaN too.")
    return vectors
