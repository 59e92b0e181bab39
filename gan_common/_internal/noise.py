"""The one layer that the networks and the core both know, so that neither imports the other."""

import torch
from torch import Tensor, nn


class GaussianNoise(nn.Module):
    """`torch.randn_like` as a layer. `layout_safe` turns it into `KeyedNoise`, which is the same on any layout."""

    def forward(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, dtype=like.dtype, device=like.device)
