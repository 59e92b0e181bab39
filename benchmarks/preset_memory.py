"""The memory that each GAN preset's step takes on one device in float32, counted on the meta device.

    python benchmarks/preset_memory.py

It counts every live tensor: weights, gradients, Adam's moments, the average, and activations. It does not count the
data, the feature extractor, or a GPU's context and workspaces.
"""

import math
import weakref
from collections.abc import Mapping
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gan_common.augment import AUGMENT_NOISE
from gan_common.gan import GANSettings, Regulariser
from gan_common.losses import AdversarialLoss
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
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def peak_gigabytes(preset: Mapping[str, Any]) -> float:
    settings = GANSettings(**{name: each for name, each in preset.items() if hasattr(GANSettings, name)})
    regulariser, loss = Regulariser(settings), AdversarialLoss(settings.loss)
    rows, side = math.ceil(settings.batch_size / settings.accumulation_steps), settings.image_size
    step: Any = SimpleNamespace(every=lambda steps: True)
    with torch.device("meta"):
        G, D = build_networks(settings, 3, has_penalty=regulariser.has_penalty)
        for network in (G, D):
            layout_safe(network, settings.norm_group)
        micro: Any = SimpleNamespace(mix=torch.empty(rows, 1, 1, 1), jitter=torch.empty(rows, 2, AUGMENT_NOISE))
        with LiveTensors() as live:
            # Without accumulation, G's pass is kept through D's turn for its own.
            with torch.set_grad_enabled(settings.accumulation_steps == 1):
                generated = G(torch.empty(rows, settings.latent_dim))
            real, fake = regulariser.augment(torch.empty(rows, 3, side, side), generated, micro)
            real_logits, fake_logits, penalties = regulariser.logits_and_penalties(D, real, fake, micro, step)
            (loss.discriminator(real_logits, fake_logits) + sum(penalties.values())).backward()
            del real_logits, fake_logits, penalties
            D.requires_grad_(False)
            fake = fake if fake.requires_grad else G(torch.empty(rows, settings.latent_dim))
            loss.generator(D(fake), D(real) if loss.is_paired else None).backward()
    weights = sum(each.nbytes for network in (G, D) for each in network.parameters())
    return (live.peak + _COPIES_OF_A_WEIGHT * weights) / 1e9


if __name__ == "__main__":
    for name, preset in DCGAN_PRESETS.items():
        with redirect_stdout(None):  # layout_safe says what it converts
            as_it_is, at_once = peak_gigabytes(preset), peak_gigabytes(preset | {"accumulation_steps": 1})
        print(f"{name}: {as_it_is:.1f} GB, and {at_once:.1f} GB without accumulation")
