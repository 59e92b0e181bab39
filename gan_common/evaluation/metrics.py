"""Measures of generated features against real ones."""

import math

import numpy as np
import torch
from torch import Tensor

from gan_common.evaluation.extractors import Extractor
from gan_common.training.streams import keyed_rng

_HELD_OUT_SHARE = 0.2
_RIDGE = 0.1

FEWEST_FOR_ALL_SCORES = 10  # the Inception Score is a mean over ten splits
_KID_SUBSET = 1000
_DISTANCE_ROWS_AT_ONCE = 1000  # 50,000 x 50,000 distances would take 10 GB


class FrechetDistance:
    """Through torch-fidelity. It is NaN if a feature is not finite."""

    def __init__(self, real: Tensor) -> None:
        from torch_fidelity.metric_fid import fid_features_to_statistics

        self._real = fid_features_to_statistics(real)

    def __call__(self, features: Tensor) -> float:
        from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_features_to_statistics, fid_statistics_to_metric

        generated = fid_features_to_statistics(features)
        if not all(np.isfinite(each["sigma"]).all() for each in (generated, self._real)):
            return math.nan
        return fid_statistics_to_metric(generated, self._real, verbose=False)[KEY_METRIC_FID]


def all_scores(generated: Tensor, real: Tensor, extractor: Extractor) -> dict[str, float]:
    """Through torch-fidelity, with its defaults. Only Inception's features earn the well-known names."""
    from torch_fidelity.metric_isc import isc_features_to_metric
    from torch_fidelity.metric_kid import kid_features_to_metric
    from torch_fidelity.metric_prc import prc_features_to_metric

    subset = min(_KID_SUBSET, len(generated), len(real))
    kid = kid_features_to_metric(generated, real, kid_subset_size=subset, verbose=False)
    isc = isc_features_to_metric(generated @ extractor.head.T)
    prc = prc_features_to_metric(
        generated, real, save_cpu_ram=True, prc_batch_size=_DISTANCE_ROWS_AT_ONCE, verbose=False
    )
    kernel, classes = ("kid", "inception_score")
    if extractor.name != "inception":
        kernel, classes = f"kd_{extractor.name}", f"class_score_{extractor.name}"
    return {
        extractor.key.removeprefix("eval/"): FrechetDistance(real)(generated),
        kernel: kid["kernel_inception_distance_mean"],
        f"{kernel}_std": kid["kernel_inception_distance_std"],
        classes: isc["inception_score_mean"],
        f"{classes}_std": isc["inception_score_std"],
        "precision": prc["precision"],
        "recall": prc["recall"],
    }


class LinearProbe:
    """Ridge regression from real features to classes. It has a closed form, so it depends on no seed or optimizer."""

    def __init__(self, real: Tensor, labels: Tensor, classes: int) -> None:
        order = torch.from_numpy(keyed_rng("probe").permutation(len(real)))
        held_out, fitted = order.tensor_split([math.ceil(_HELD_OUT_SHARE * len(real))])
        features, targets = real[fitted].double(), torch.nn.functional.one_hot(labels[fitted], classes).double()
        self._centre, self._prior = features.mean(0), targets.mean(0)
        features -= self._centre
        gram = features.T @ features
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        self._weights = torch.linalg.solve(gram, features.T @ targets)
        self.held_out_accuracy = self.accuracy(real[held_out], labels[held_out])

    def accuracy(self, features: Tensor, labels: Tensor) -> float:
        guesses = ((features - self._centre) @ self._weights + self._prior).argmax(1)
        return (guesses == labels).double().mean().item()
