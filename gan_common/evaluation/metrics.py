"""Measures of generated features against real ones, and whether the images are copies."""

import math

import numpy as np
import torch
from torch import Tensor

from gan_common import warn
from gan_common._internal.display import waiting
from gan_common._internal.machine import scoring_threads
from gan_common._internal.precision import without_tf32
from gan_common.evaluation.extractors import Extractor
from gan_common.evaluation.validation import fixed_subset

FEWEST_FOR_ALL_SCORES = 10  # the Inception Score is a mean over ten splits
_KID_SUBSET = 1000
_NEIGHBOURS = 3
_DISTANCE_ROWS_AT_ONCE = 1000  # 50,000 x 50,000 distances would take 10 GB

_FEWEST_REAL, _MOST = 10, 2000  # with fewer, new real images often look like copies by chance
_DUPLICATE = 1e-4  # of the mean distance between real images
_MOST_TOO_NEAR, _FEWEST_ORIGINALS = 0.8, 3  # rough copies make nearly all images too near, to several real ones
_CLOSE, _MOST_CLOSE = 0.5, 0.1  # a few close copies are enough, if held-out images are seldom as close


def feature_distance(first: Tensor, second: Tensor) -> float:
    """The Frechet distance between two sets of features, as torch-fidelity gives it. NaN if a feature is not finite.

    Args:
        first: N x D, on the CPU.
        second: M x D, on the CPU.
    """
    from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_features_to_statistics, fid_statistics_to_metric

    dtype = torch.promote_types(first.dtype, second.dtype)
    with waiting("Taking the Frechet distance"), scoring_threads():
        if len(first) * len(second) < first.shape[1] ** 2:
            return _distance_of_few(first.double(), second.double())
        statistics = [fid_features_to_statistics(features.to(dtype)) for features in (first, second)]
        if not all(np.isfinite(moments["sigma"]).all() for moments in statistics):
            return math.nan
        return fid_statistics_to_metric(*statistics, verbose=False)[KEY_METRIC_FID]


def _distance_of_few(first: Tensor, second: Tensor) -> float:
    """The same number from an N x M matrix, where torch-fidelity takes the eigenvalues of a D x D one.

    The covariances are x'x and y'y, and the trace of their product's square root is the nuclear norm of xy'.
    """
    x, y = ((rows - rows.mean(0)) / math.sqrt(len(rows) - 1) for rows in (first, second))
    if not (product := x @ y.T).isfinite().all():
        return math.nan
    spread = x.square().sum() + y.square().sum() - 2 * torch.linalg.svdvals(product).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + spread)


def precision_and_recall(generated: Tensor, real: Tensor, device: torch.device) -> dict[str, float]:
    """As in Kynkaanniemi et al. 2019, by torch-fidelity. It is empty if either side has too few images."""
    from torch_fidelity.metric_prc import prc_features_to_metric

    if min(len(generated), len(real)) <= _NEIGHBOURS:
        return {}
    with waiting("Taking precision and recall"), scoring_threads(), without_tf32():
        # The distances between all pairs are nearly all the work, and the one part that torch-fidelity can do on a GPU.
        found = prc_features_to_metric(
            generated.to(device),
            real.to(device),
            prc_neighborhood=_NEIGHBOURS,
            save_cpu_ram=True,
            prc_batch_size=_DISTANCE_ROWS_AT_ONCE,
            verbose=False,
        )
    return {"precision": found["precision"], "recall": found["recall"]}


def variety(generated: Tensor, real: Tensor) -> float:
    """How far the generated features spread about their mean, as a share of how far the real ones do."""
    return (generated.double().var(0).sum() / real.double().var(0).sum()).sqrt().item()


def all_scores(generated: Tensor, real: Tensor, extractor: Extractor, device: torch.device) -> dict[str, float]:
    """Through torch-fidelity, with its defaults. Only Inception's features get the names fid, kid and so on."""
    from torch_fidelity.metric_isc import isc_features_to_metric
    from torch_fidelity.metric_kid import kid_features_to_metric

    subset = min(_KID_SUBSET, len(generated), len(real))
    subsets = {"kid_subsets": 1} if len(generated) == len(real) == subset else {}  # or all would be the same
    with waiting("Taking the kernel distance"), scoring_threads(), without_tf32():
        kid = kid_features_to_metric(generated, real, kid_subset_size=subset, verbose=False, **subsets)
        isc = {} if extractor.head is None else isc_features_to_metric(generated @ extractor.head.T)
    kernel, classes = ("kid", "inception_score")
    if extractor.name != "inception":
        kernel, classes = extractor.key.replace("eval/fd_", "kd_"), f"class_score_{extractor.name}"
    return {
        extractor.key.removeprefix("eval/"): feature_distance(generated, real),
        kernel: kid["kernel_inception_distance_mean"],
        f"{kernel}_std": kid["kernel_inception_distance_std"],
        **({classes: isc["inception_score_mean"], f"{classes}_std": isc["inception_score_std"]} if isc else {}),
        **precision_and_recall(generated, real, device),
    }


def check_copying(features: Tensor, real_features: Tensor) -> dict[str, float]:
    """How near generated images are to their nearest real ones, beside the same for held-out ones. It warns of copies.

    An image is too near if it is nearer to a real image than any other real image is (Alaa et al. 2022). Each real
    image is held out in turn. The dict is empty with under 10 distinct real images, or if a feature is not finite.

    Args:
        features: N x D, of the generated images, on the CPU. Up to 2,000 are used.
        real_features: M x D, of the training images. Up to 2,000 are used.
    """
    generated, real = (rows[fixed_subset(len(rows), _MOST)].double() for rows in (features, real_features))
    between = torch.cdist(real, real)
    is_distinct = ~(between <= _DUPLICATE * between.mean()).tril(-1).any(1)  # a duplicate would hide its copies
    real, between = real[is_distinct], between[is_distinct][:, is_distinct].fill_diagonal_(math.inf)
    if len(real) < _FEWEST_REAL or not (generated.isfinite().all() and real.isfinite().all()):
        return {}
    (gaps, second_gaps), (neighbours, _) = (tensor.T for tensor in between.topk(2, largest=False))
    distances, originals = torch.cdist(generated, real).min(1)
    ratios = distances / gaps[originals]
    is_mutual = neighbours[neighbours] == torch.arange(len(real))  # then holding one out widens the other's gap
    held_out_ratios = gaps / second_gaps[neighbours].where(is_mutual, gaps[neighbours])

    has_rough_copies = _share(ratios < 1) > _MOST_TOO_NEAR and len(originals.unique()) >= _FEWEST_ORIGINALS
    has_close_copies = _share(ratios < _CLOSE) > _MOST_CLOSE + 2 * _share(held_out_ratios < _CLOSE)
    if has_rough_copies or has_close_copies:
        warn(
            "The generator is copying: its images are nearer to the training images than new real ones would be. The "
            "Frechet distance rewards that.\nevaluate.py shows them side by side. Use more images or fewer steps.",
            once=True,
        )
    return {
        "nearest_distance": distances.median().float().item(),
        "nearest_distance_held_out": gaps.median().float().item(),
        "too_near": _share(ratios < 1),
        "too_near_held_out": _share(held_out_ratios < 1),
    }


def _share(flags: Tensor) -> float:
    return flags.double().mean().item()
