"""The global random generators of torch, Python and NumPy: seeding them, noticing a draw, and putting them back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gan_common._internal.digests import digest
from gan_common._internal.messages import UserError
from gan_common._internal.private_names import tree_flatten
from gan_common.training.recording import NotRecordable, recorders


class Generators:
    """Their state at one moment. A GPU's generator lives on the host, so nothing here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch_state(device)
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def have_drawn(self) -> bool:
        now = Generators(self._device)
        return not (
            all(map(torch.equal, self._torch, now._torch))
            and self._python == now._python
            and all(map(np.array_equal, self._numpy, now._numpy))
        )

    def rewind(self) -> None:
        set_torch_state(self._device, self._torch)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def torch_state(device: torch.device) -> list[Tensor]:
    on_the_device = [] if device.type == "cpu" or recorders else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.default_generator.get_state(), *on_the_device]


def set_torch_state(device: torch.device, state: list[Tensor]) -> None:
    torch.default_generator.set_state(state[0])
    for on_the_device in state[1:]:
        torch.get_device_module(device).set_rng_state(on_the_device, device)


def seed_of(*key: int | str) -> int:
    return int(digest(*key)[:15], 16)


def seed_torch(device: torch.device, seed: int) -> None:
    if recorders:
        raise NotRecordable("draws from a global generator, or has only one group in a micro-batch")
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        (backend.manual_seed if device.type == "mps" else backend.manual_seed_all)(seed)


def seed_generators(device: torch.device, *key: int | str) -> None:
    seed_torch(device, seed := seed_of(*key))
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


@contextmanager
def repeatable(device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy for a block, and put them back afterwards.

    Args:
        device: The device whose generator the block uses.
        key: Any numbers and names. The same key gives the same draws.
    """
    before = Generators(device)
    seed_generators(device, *key)
    try:
        yield
    finally:
        before.rewind()


def require_repeated(what: str, first: Any, second: Any) -> None:
    """Refuse two different answers to one request for data."""
    (ones, structure), (others, other_structure) = tree_flatten(first), tree_flatten(second)
    if structure != other_structure or not all(map(_are_close, ones, others)):
        raise UserError(
            f"{what} gives other values when it is asked for the same ones again, so the run would depend on the "
            "layout and change when it is resumed. It has a random generator or an iterator of its own.\n"
            "Draw from the global generator of torch, Python or NumPy, which the run seeds."
        )


def _are_close(first: Any, second: Any) -> bool:
    if isinstance(first, int | str):
        return bool(first == second)
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except TypeError:  # no numbers. An object that can't be compared gets the benefit of the doubt
        return True
    except AssertionError:
        return False
    return True
