"""The memory that a step of each paper's GAN preset takes on one device in float32, counted on the meta device.

    python benchmarks/preset_memory.py

It counts every live tensor: weights, gradients, Adam's moments, the average, and activations. It does not count the
data, its augmentation, the feature extractor, or a GPU's context and workspaces.
"""

import math
import weakref
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gan_common.gan import GANSettings
from gan_common.losses import AdversarialLoss, gradient_penalty
from gan_common.models import build_networks
from gan_common.presets import DCGAN_PRESETS
from gan_common.training import layout_safe

_COPIES_OF_A_WEIGHT = 5  # itself, its gradient, Adam's two moments and, for G, its average


class LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def discriminator_pass(settings: GANSettings, D: nn.Module, fake: Tensor) -> None:
    real = torch.empty_like(fake).requires_grad_(settings.r1_gamma > 0)
    fake = fake.detach().requires_grad_(settings.r2_gamma > 0)
    between = [torch.empty_like(fake).requires_grad_()] if settings.loss == "wasserstein" else []
    judged = [(D(images), images) for images in (real, fake, *between)]
    penalties = [gradient_penalty(logits, images) for logits, images in judged if images.requires_grad]
    (AdversarialLoss(settings.loss).discriminator(judged[0][0], judged[1][0]) + sum(penalties)).backward()


def peak_gigabytes(preset: Mapping[str, Any]) -> float:
    settings = GANSettings(**{name: value for name, value in preset.items() if hasattr(GANSettings, name)})
    loss, rows = AdversarialLoss(settings.loss), math.ceil(settings.batch_size / settings.accumulation_steps)
    with torch.device("meta"):
        G, D = build_networks(settings, 3, has_penalty=settings.has_penalty)
        for network in (G, D):
            layout_safe(network, settings.norm_group)
        with LiveTensors() as live:
            # Without accumulation, G's pass is kept through D's turn for its own.
            with torch.set_grad_enabled(settings.accumulation_steps == 1):
                fake = G(torch.empty(rows, settings.latent_dim))
            discriminator_pass(settings, D, fake)
            D.requires_grad_(False)
            fake = fake if fake.requires_grad else G(torch.empty(rows, settings.latent_dim))
            loss.generator(D(fake), D(torch.empty_like(fake)) if loss.is_paired else None).backward()
    weights = sum(parameter.nbytes for network in (G, D) for parameter in network.parameters())
    return (live.peak + _COPIES_OF_A_WEIGHT * weights) / 1e9


if __name__ == "__main__":
    for name, preset in DCGAN_PRESETS.items():
        if preset.get("architecture") == "hybrid":  # its pretrained backbone does not go to the meta device
            continue
        with redirect_stdout(None):  # layout_safe says what it converts
            as_it_is, at_once = peak_gigabytes(preset), peak_gigabytes(preset | {"accumulation_steps": 1})
        print(f"{name}: {as_it_is:.1f} GB, and {at_once:.1f} GB without accumulation")
