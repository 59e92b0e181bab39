"""Going over a dataset or a generator's fixed inputs once, in chunks, with the processes sharing the work."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from gan_common._internal.messages import UserError, first_line
from gan_common._internal.private_names import tree_flatten, tree_map_only, tree_unflatten
from gan_common._internal.processes import from_all
from gan_common.data import ImageSet, array_stream
from gan_common.data.own_dataset import require_map_style
from gan_common.data.serving import to_unit_range
from gan_common.run import Run
from gan_common.training import Draw, Stream
from gan_common.training.inference import in_pieces
from gan_common.training.layout import Layout
from gan_common.training.loading import seed_an_item
from gan_common.training.randomness import Generators, repeatable
from gan_common.training.streams import keyed_rng

CHUNK = 64  # images are made and measured in these fixed chunks, so the layout changes no score


def fixed_subset(length: int, count: int) -> np.ndarray:
    """Sorted indices of some items: the same whatever the run's seed, and not the first ones, which may be one class.

    Args:
        length: The number of items.
        count: How many to choose. All are chosen if there are no more.
    """
    return np.sort(keyed_rng("real subset").permutation(length)[:count])


class Chunks:
    """The chosen rows of an ImageSet, a tensor, an array, a map-style dataset or FixedInputs."""

    def __init__(self, items: Any, device: torch.device, rows: np.ndarray | None = None, size: int = CHUNK) -> None:
        if not isinstance(items, FixedInputs):
            require_map_style(items.images if isinstance(items, ImageSet) else items)
        elif rows is not None or size != CHUNK:
            raise UserError("FixedInputs are used whole, in chunks of their own. Give them the count that you want.")
        self._items, self._device = items, device
        self._rows = range(len(items)) if rows is None else np.asarray(rows)
        self.count, self.size = len(self._rows), size

    def read(self, start: int) -> Any:
        """The chunk that begins with the `start`-th chosen row, collated and on the device."""
        items, rows = self._items, np.asarray(self._rows[start : start + self.size])
        if isinstance(items, FixedInputs):
            return items.chunk(start // CHUNK)
        if isinstance(items, ImageSet):
            return to_unit_range(torch.tensor(items.images[rows], device=self._device))
        if isinstance(items, np.ndarray) and items.dtype.kind == "f":  # such as features: no need to go row by row
            return self._to_device(torch.tensor(items[rows]))
        # Any random transform is seeded by the item, so it is the same in every evaluation.
        loaded, before = [], Generators(torch.device("cpu"))
        for row in rows.tolist():
            seed_an_item(row)
            loaded.append(tree_map_only(Image.Image, _pixels_of, items[row]))
        before.rewind()
        try:
            return tree_map_only(Tensor, self._to_device, default_collate(loaded))
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"Can't stack the items of {type(items).__name__}: {first_line(error)}\n"
                "Give them all one size, or validate them one at a time with chunk_size=1."
            ) from error

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, torch.get_default_dtype() if tensor.is_floating_point() else None)


@dataclass(frozen=True)
class Sharing:
    """Who does the work of an evaluation, and how much each takes at once."""

    accelerator: Accelerator
    most_rows: int = CHUNK
    stop_if_asked: Callable[[], None] = lambda: None
    is_exact: bool = False  # then nothing that was computed in another way may be reused

    @classmethod
    def of(cls, run: Run) -> "Sharing":
        return cls(run.accelerator, run.inference_rows, run.stop_if_asked, run.settings.exact)


@torch.no_grad()
def shared_rows(sharing: Sharing, chunks: Chunks, compute: Callable[[Any], Any], *, on_all: bool = False) -> Any:
    """What `compute` gives for each chunk, joined in order, on the CPU of the main process or `on_all`."""
    accelerator, starts, joined = sharing.accelerator, range(0, chunks.count, chunks.size), list[Tensor]()
    for round_start in range(0, len(starts), accelerator.num_processes):
        sharing.stop_if_asked()
        # Past the end a process repeats the last chunk, so that all have something to send. The repeat is dropped.
        start = starts[min(round_start + accelerator.process_index, len(starts) - 1)]
        rows = min(chunks.size, chunks.count - start)
        with repeatable(accelerator.device, "chunk", start):
            computed = in_pieces(compute, chunks.read(start), rows, sharing.most_rows, ("chunk", start))
        results, structure = tree_flatten(computed)
        # They travel as objects, because NCCL's own gather takes only some types, and only from the device.
        by_process = from_all([_on_the_cpu(result, rows) for result in results])[: len(starts) - round_start]
        gathered = [torch.cat(parts) for parts in zip(*by_process, strict=True)]
        kept = chunks.count if on_all or accelerator.is_main_process else 0
        joined = joined or [torch.empty(kept, *tensor.shape[1:], dtype=tensor.dtype) for tensor in gathered]
        if kept:
            for whole, part in zip(joined, gathered, strict=True):
                whole[starts[round_start] :][: len(part)] = part
    return tree_unflatten(joined, structure)


def _on_the_cpu(result: Any, items: int) -> Tensor:
    if not isinstance(result, Tensor) or result.shape[:1] != (items,):
        given = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(
            f"The function gave {given} for a chunk of {items} items. It must give tensors with a row for each item, "
            'so that each counts once: use reduction="none", and take the mean afterwards.'
        )
    return result.detach().to("cpu", copy=True)  # a view would be sent with all that it is a view of


def _pixels_of(image: Image.Image) -> Tensor:
    plain = image if image.mode in ("L", "RGB") else image.convert("RGB")
    return torch.tensor(np.atleast_3d(np.asarray(plain))).permute(2, 0, 1)


def validate(
    run: Run, items: Any, measure: Callable[[Any], Any], *, rows: np.ndarray | None = None, chunk_size: int = CHUNK
) -> Any:
    """Measure every item exactly once on any layout, without gradients. Every process calls it.

    Every process gets all the results, in the order of the items and on the CPU.

    Args:
        run: The run.
        items: A map-style dataset, whose items are collated; an `ImageSet`, which gives images in [-1, 1]; a tensor or
            an array; or `FixedInputs`. Pillow images become uint8 tensors, and each item seeds its random transforms.
        measure: A function from a chunk of items, which is on the device, to a tensor with a row for each item, or to
            a tuple or dict of such tensors. Call an eval-mode network in it, such as `Player.for_inference` gives.
        rows: The indices of the items to measure. By default, all.
        chunk_size: The most items to measure at once. With 1, they may differ in size. A run with very small
            micro-batches takes fewer, to stay within the memory that its training needs.
    """
    chunks = Chunks(items, run.accelerator.device, rows, chunk_size)
    if min(chunks.count, chunk_size) < 1:
        raise UserError(f"Can't validate {chunks.count} items in chunks of {chunk_size}. Both must be 1 or more.")
    with run.aside():
        return shared_rows(Sharing.of(run), chunks, measure, on_all=True)


class FixedInputs:
    """Arguments for a generator that are the same every time and on any layout.

    Iterating gives them in chunks of 64, each a list with a tensor for each noise and then the conditions.
    `FrechetScore.report`, `validate` and `EMA.for_inference` all take it.

    Args:
        count: How many samples there are.
        noise: A stream, or one for each of the generator's noise inputs.
        conditions: An array of labels or embeddings, whose rows are shuffled and given as the last argument.
        seed: The run's seed.
        device: Where the tensors should be.
        purpose: Any name. Two names give independent inputs.
    """

    def __init__(
        self,
        count: int,
        noise: Stream | Sequence[Stream],
        conditions: np.ndarray | None = None,
        *,
        seed: int,
        device: torch.device,
        purpose: str = "samples",
    ) -> None:
        noises = [noise] if callable(noise) else noise
        self._streams = {f"noise/{index}" if index else "noise": stream for index, stream in enumerate(noises)}
        if conditions is not None:
            self._streams["condition"] = array_stream(conditions)
        self._count, self._seed, self._device, self._purpose = count, seed, device, purpose

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[Tensor]]:
        return map(self.chunk, range(-(-self._count // CHUNK)))

    def first(self, count: int) -> "FixedInputs":
        """The inputs of the first samples alone.

        Args:
            count: How many, up to all there are.
        """
        fewer = copy.copy(self)
        fewer._count = min(count, self._count)  # noqa: SLF001 (our own copy)
        return fewer

    def chunk(self, number: int) -> list[Tensor]:
        """The arguments for one chunk of samples. Only the last chunk may have fewer than 64.

        Args:
            number: The chunk's number, from 0.
        """
        drawn = [
            stream(Draw(self._seed, f"evaluation/{self._purpose}/{name}", number + 1, 0, Layout(CHUNK), self._device))
            for name, stream in self._streams.items()
        ]
        return tree_map_only(Tensor, lambda tensor: tensor[: self._count - number * CHUNK], drawn)
