"""Features of many images, extracted by all processes together. Those of real images are cached by content."""

from collections.abc import Callable

import numpy as np
import torch
from accelerate import Accelerator
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from gan_common.data import ImageSet
from gan_common.evaluation.extractors import Extractor
from gan_common.files import cache_folder, digest, write_atomically
from gan_common.processes import on_main
from gan_common.training.streams import keyed_rng

CHUNK = 64  # images are made and measured in these fixed chunks, so the layout changes no score
_FORMAT_VERSION = 1


def shared_rows(accelerator: Accelerator, count: int, compute: Callable[[int, int], Tensor]) -> Tensor:
    """Exactly `count` rows, in order, on the main process. `compute(start, stop)` makes one chunk of them."""
    starts, rows = range(0, count, CHUNK), None
    for round_start in range(0, len(starts), accelerator.num_processes):
        # Past the end a process repeats the last chunk, so that all have something to send. The repeat is dropped.
        start = starts[min(round_start + accelerator.process_index, len(starts) - 1)]
        chunk = compute(start, min(start + CHUNK, count))
        padded = chunk.new_zeros(CHUNK, *chunk.shape[1:])
        padded[: len(chunk)] = chunk
        gathered = accelerator.gather(padded)[: count - starts[round_start]]
        if accelerator.is_main_process:
            rows = torch.empty(count, *chunk.shape[1:], dtype=chunk.dtype) if rows is None else rows
            rows[starts[round_start] :][: len(gathered)] = gathered
    return torch.empty(0) if rows is None else rows


def real_subset(data: ImageSet, count: int) -> np.ndarray:
    """The same images whatever the run's seed, so that runs compare, and not the first ones, which may be one class."""
    return np.sort(keyed_rng("real subset").permutation(len(data))[:count])


def real_features(accelerator: Accelerator, extractor: Extractor, data: ImageSet, indices: np.ndarray) -> Tensor:
    """On the main process."""
    name = digest(_FORMAT_VERSION, data.fingerprint, data.images.shape, indices.tolist(), extractor.weights)
    file, cached = cache_folder("features") / f"{name}.safetensors", {}

    def read_cache() -> bool:
        try:
            cached.update(load_file(file))
        except (OSError, SafetensorError):
            return False
        return True

    def extract(start: int, stop: int) -> Tensor:
        return extractor(torch.tensor(data.images[indices[start:stop]], device=accelerator.device))

    if on_main(read_cache):
        return cached.get("features", torch.empty(0))
    features = shared_rows(accelerator, len(indices), extract)
    on_main(lambda: write_atomically(file, save({"features": features}, {"format_version": str(_FORMAT_VERSION)})))
    return features
