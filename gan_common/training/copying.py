"""A copy of a network that is free of what training has attached to it."""

import copy
from typing import TypeVar

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def plain_copy(network: Network) -> Network:
    """Frozen, eager, and without autocast."""
    # weight_norm and the older spectral_norm keep a computed weight on the layer, and deepcopy refuses its graph.
    values = [each for layer in network.modules() for each in (*vars(layer).values(), *layer.buffers(recurse=False))]
    copied = {id(each): each.detach().clone() for each in values if isinstance(each, Tensor) and not each.is_leaf}
    twin = extract_model_from_parallel(copy.deepcopy(network, copied), keep_fp32_wrapper=False)
    return twin.requires_grad_(False)
