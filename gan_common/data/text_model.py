"""Embedding captions and prompts with a sentence-transformers model."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gan_common._internal.digests import digest
from gan_common._internal.display import waiting
from gan_common._internal.files import cache_folder
from gan_common._internal.messages import UserError, first_line
from gan_common.data.eviction import holding, make_room, map_in_use, remove_entry
from gan_common.models.backbones import REVISIONS, weights_digest

_DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS_AT_ONCE = 256


class TextModel:
    """A sentence-transformers model, which turns captions and prompts into embeddings. It runs on the CPU.

    Args:
        name: The model's id on the Hub, or its folder. By default, sentence-transformers/all-MiniLM-L6-v2. It needs
            safetensors weights, and none of its code is run.
        weights: The `weights` that it must have, such as those in an export's description.
    """

    def __init__(self, name: str | None = None, weights: str | None = None) -> None:
        name = name or _DEFAULT_MODEL
        folder = Path(name).expanduser()
        self.name = folder.resolve().name if folder.is_dir() else name
        """Its id, or its folder's name. Exports are shared, so they hold no path."""
        self._model = _load(str(folder.resolve()) if folder.is_dir() else name)
        self.weights = weights_digest(self._model)[:32]
        """A digest of its weights."""
        if weights not in (None, self.weights):
            raise UserError(
                f"{name} is not the text model that embedded the captions. Name that one with --text-model."
            )
        self._model.double()  # so that the result in float32 depends on neither the threads nor the other texts

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """A row of float32 for each text. The model cuts a text that is too long for it.

        Args:
            texts: Captions or prompts.
        """
        return self._model.encode(list(texts), show_progress_bar=False).astype(np.float32)

    def embed_once(self, captions: Sequence[str]) -> np.ndarray:
        """As `embed`, but kept in the cache and mapped from there. One process computes it while the others wait.

        Args:
            captions: Those of a whole dataset.
        """
        folder = cache_folder("images") / digest("captions", self.weights, captions)
        shape = (len(captions), self.embed([""]).shape[1])
        with holding(folder, "the captions"):
            if not (folder / "entry.json").exists() or (folder / "embeddings").stat().st_size != 4 * np.prod(shape):
                remove_entry(folder)
                folder.mkdir(exist_ok=True)
                (folder / "pixels").touch()  # eviction knows an entry by this file
                make_room(folder, 4 * shape[0] * shape[1])
                with (folder / "embeddings").open("wb") as file, waiting("Embedding captions", shape[0]) as count:
                    for start in range(0, len(captions), _TEXTS_AT_ONCE):
                        distinct, rows = np.unique(captions[start : start + _TEXTS_AT_ONCE], return_inverse=True)
                        file.write(self.embed(distinct.tolist())[rows].tobytes())
                        count(len(rows))
                (folder / "entry.json").write_text("{}")
            return map_in_use(folder / "embeddings", np.float32, shape)


def _load(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise UserError("Text needs sentence-transformers. In the repository, run: pip install '.[text]'") from error
    options: dict[str, Any] = {"device": "cpu", "trust_remote_code": False, "model_kwargs": {"use_safetensors": True}}
    with torch.random.fork_rng(devices=[]), redirect_stderr(io.StringIO()):  # its progress bars
        for is_local in (True, False):  # so that a machine with no network never waits
            try:
                return SentenceTransformer(name, revision=REVISIONS.get(name), local_files_only=is_local, **options)
            except Exception as error:  # the Hub's client raises many kinds
                problem = first_line(error)
    raise UserError(
        f"Can't load the text model {name}: {problem}\n"
        "Check its id and the network, or download it elsewhere and pass its folder as --text-model."
    )
