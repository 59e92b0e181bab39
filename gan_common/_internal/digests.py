"""Names for contents, which are the same in every process."""

import hashlib
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gan_common._internal.private_names import tree_flatten


def digest(*parts: object) -> str:
    """A hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def state_digest(state: Any) -> str:
    """A hash of tensors, arrays and plain values, alone or in lists and dicts."""
    leaves, structure = tree_flatten(state)
    total = hashlib.sha256(repr(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            total.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            total.update(leaf.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        else:
            total.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else ascii(leaf).encode())
    return total.hexdigest()[:32]
