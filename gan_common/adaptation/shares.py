"""How common each class is in the target, estimated without its labels while the classifier trains."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from gan_common._internal.limits import Limits
from gan_common.adaptation.domains import Domains
from gan_common.settings.fields import added
from gan_common.training import Batch, MicroBatch, Player

_FASTEST = 0.02  # the weight of one step in the running counts
_IMAGES_PER_CLASS = 50  # they span at least this many
_LEAST_SENSITIVITY = 0.1  # a classifier that has learnt nothing would magnify noise without limit


@dataclass(kw_only=True)
class ShareSettings:
    """Uneven targets."""

    match_shares: bool = added(False)
    """Weight each class by its estimated share of the target, in D's loss and in MCC."""
    align_after: Annotated[float, Limits(0, 0.99)] = added(0.0)
    """The share of the run that passes before the adversarial term and MCC begin, which entrench early mistakes."""


class ClassShares:
    """Weights that give the sources the target's class shares (Tachet des Combes et al. 2020). Track it.

    Without them, aligning the domains forces the sources' shares on the target. The estimate is a running count of
    the target's predicted classes, corrected by how often the classifier is right and wrong on the sources.

    Args:
        domains: The data.
        batch_size: The target's global batch.
        device: The run's device.
    """

    def __init__(self, domains: Domains, batch_size: int, device: torch.device) -> None:
        classes = len(domains.classes)
        self._source_weights = [weight / sum(domains.weights) for weight in domains.weights]
        of_each = [np.bincount(part.labels[part.rows], minlength=classes) / len(part.rows) for part in domains.sources]
        mixed = np.average(of_each, axis=0, weights=domains.weights)
        self._of_sources = torch.tensor(mixed, dtype=torch.get_default_dtype(), device=device)
        self._classes = torch.arange(classes, device=device)
        self._rate = min(_FASTEST, batch_size / (_IMAGES_PER_CLASS * classes))
        self._means = self._of_sources.repeat(4, 1)  # as for a perfect classifier, on a target like the sources
        self.weights = self._estimate()
        """For each class, its share of the target over its share of the sources."""

    def update(self, batch: Batch, task: Player) -> None:
        """Count the predictions on a global batch. Call it in a turn, before the loop over micro-batches.

        Args:
            batch: It has the lists `sources` and `targets`, with (inputs, labels) for each domain.
            task: The classifier's player. Its network gives (logits, features).
        """
        self._means = self._means.lerp(batch.mean(lambda micro: self._count(micro, task)), self._rate)
        self.weights = self._estimate()

    def state_dict(self) -> dict[str, Tensor]:
        """The running counts, for checkpoints."""
        return {"means": self._means}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Go back to saved counts.

        Args:
            state: What `state_dict` returned.
        """
        self._means = state["means"].to(self._means)
        self.weights = self._estimate()

    def _count(self, micro: MicroBatch, task: Player) -> Tensor:
        """The micro-batch's own means, as a single row."""

        def one_hot(classes: Tensor) -> Tensor:
            return (classes[:, None] == self._classes).to(self._means.dtype)

        of_sources = []
        for weight, (inputs, labels) in zip(self._source_weights, micro.sources, strict=True):
            true, predicted = one_hot(labels), one_hot(task.shared(inputs)[0].argmax(1))
            of_sources.append(weight * torch.stack([true, predicted, predicted * true]).mean(1))
        [(inputs, _)] = micro.targets
        of_target = one_hot(task.shared(inputs)[0].argmax(1)).mean(0, keepdim=True)
        return torch.cat([sum(of_sources[1:], of_sources[0]), of_target])[None]

    def _estimate(self) -> Tensor:
        """When a class's share grows by x, its predicted share grows by x * (true - false positive rate)."""
        true, predicted, right, predicted_in_target = self._means
        sensitivity = ((right - predicted * true) / (true * (1 - true))).clamp(min=_LEAST_SENSITIVITY)
        shares = (self._of_sources + (predicted_in_target - predicted) / sensitivity).nan_to_num(0).clamp(min=0)
        ratios = shares / (shares.sum() * self._of_sources)
        return ratios.nan_to_num(nan=0, posinf=0)  # for a class that no source trains on
