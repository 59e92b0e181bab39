"""A linear probe: the simplest classifier on a frozen backbone's features."""

from collections.abc import Callable

import numpy as np

_PENALTY = 0.012  # of ridge regression, for features of length 1 and a weight of 1 for each class


def probe_scores(
    features: np.ndarray, labels: np.ndarray, queries: np.ndarray, classes: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Fit ridge regression to one-hot labels, and give each query a score for each class.

    Args:
        features: N x D. Only their directions count.
        labels: The class of each, from 0.
        queries: The features to score, M x D.
        classes: The number of classes.
        weights: The weight of each of the N. By default each class has a weight of 1 in all.
    """
    if weights is None:
        weights = 1 / np.bincount(labels)[labels]
    return fit_ridge(_directions(features), np.eye(classes)[labels], _PENALTY, weights)(_directions(queries))


def fit_ridge(
    features: np.ndarray, targets: np.ndarray, penalty: float, weights: np.ndarray | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """Ridge regression with an intercept, as a function of new features. Its closed form depends on no seed.

    Args:
        features: N x D, in float64.
        targets: N x K, such as one-hot labels.
        penalty: The weight of the coefficients' sum of squares.
        weights: The weight of each of the N. By default 1.
    """
    weights = np.ones(len(features)) if weights is None else weights
    centre, prior = (np.average(values, 0, weights) for values in (features, targets))
    weighted = (features - centre).T * weights
    matrix = np.linalg.solve(weighted @ (features - centre) + penalty * np.eye(len(centre)), weighted @ targets)
    return lambda queries: (queries - centre) @ matrix + prior


def _directions(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float64)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-300)
