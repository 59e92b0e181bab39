"""Guessing the target's labels from frozen features, for self-training."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gan_common._internal.display import waiting
from gan_common._internal.main_process import on_main
from gan_common._internal.messages import say
from gan_common.adaptation.domains import Domains
from gan_common.models import probe_scores

Sparse = Any  # a matrix of SciPy's

_NEIGHBOURS = 10
_ONE_WAY = 0.1  # the strength of a link for each image that names the other. A mutual link gains 1.
_FROM_NEIGHBOURS = 0.5  # the share of an image's scores that comes from its neighbours
_ROUNDS = 30
_FOLDS = 10
_LEAST_AGREEMENT = 0.85  # between mutual neighbours. With less, training on the guesses loses as often as it gains


def with_guessed_labels(domains: Domains, *, abstain: bool = False) -> Domains:
    """The domains, where the target has the labels that `guess_labels` gives it. Every process calls it.

    Args:
        domains: What `with_features` returned.
        abstain: As for `guess_labels`.
    """
    target = domains.target
    if target is None:
        return domains
    guess = partial(guess_labels, *domains.source_features(), target.features_of_rows(), len(domains.classes))
    guesses = np.full(len(target.data), -1)
    with waiting("Guessing the target's labels"):
        guesses[target.rows] = on_main(partial(guess, abstain=abstain))
    if sure := (guesses >= 0).sum():
        say(f"Self-training has a guessed label for {sure:,} of the target's {len(target.rows):,} images.")
    else:
        say(
            "The target's features form no clear classes, so no label is guessed, and the sources alone train. To try "
            "the adversary all the same, pass --self-training-weight 0: it may gain much, or lose several points."
        )
    return replace(domains, target=replace(target, labels=guesses))


def guess_labels(
    source: np.ndarray, labels: np.ndarray, target: np.ndarray, classes: int, *, abstain: bool = False
) -> np.ndarray:
    """A class for each target image, from a linear probe that is corrected by the target's own structure.

    It assumes nothing about how common each class is in the target.

    Args:
        source: The features of the labelled images, N x D.
        labels: The class of each, from 0.
        target: The features of the others, M x D.
        classes: The number of classes.
        abstain: Whether an image whose guess is unsure gets -1. Otherwise it gets the plain probe's class.
    """
    plain = probe_scores(source, labels, target, classes)
    fallback = np.full(len(target), -1) if abstain else plain.argmax(1)
    neighbours = min(_NEIGHBOURS, len(target) // (3 * classes))  # more would reach beyond an image's class
    if not neighbours:
        return fallback
    nearest = _nearest(target, neighbours)
    first, second = nearest.multiply(nearest.T).nonzero()

    def agreement(scores: np.ndarray) -> float:
        guesses = scores.argmax(1)
        return float(np.mean(guesses[first] == guesses[second]))

    # A class's mean score is high if the new domain favours it, but also if it is common. Taking away a real share
    # would cut through the class's cluster, so as much is taken as leaves the most neighbours in one class.
    unbiased = max((plain - share * plain.mean(0) for share in np.linspace(0, 1, 11)), key=agreement)
    guesses = _smoothed(unbiased, nearest).argmax(1)
    scores = (unbiased + _scores_from_other_guesses(source, labels, target, guesses, classes)) / 2

    runner_up, best = np.sort(scores, axis=1)[:, -2:].T
    agreeing = agreement(scores)
    is_sure = (best - runner_up > 1 - agreeing) & (agreeing >= _LEAST_AGREEMENT)
    return np.where(is_sure, scores.argmax(1), fallback)


def _scores_from_other_guesses(
    source: np.ndarray, labels: np.ndarray, target: np.ndarray, guesses: np.ndarray, classes: int
) -> np.ndarray:
    """From probes that learn the guesses too. None sees those that it scores, which it would only repeat."""
    scores, folds = np.empty((len(target), classes)), np.arange(len(target)) % _FOLDS
    for is_scored in (folds == fold for fold in np.unique(folds)):
        both = np.concatenate([source, target[~is_scored]]), np.concatenate([labels, guesses[~is_scored]])
        weights = np.concatenate([1 / np.bincount(labels)[labels], np.full((~is_scored).sum(), classes / len(target))])
        scores[is_scored] = probe_scores(*both, target[is_scored], classes, weights)
    return scores


def _nearest(features: np.ndarray, neighbours: int) -> Sparse:
    """A row for each image, with a 1 for each of its nearest neighbours."""
    from sklearn.neighbors import kneighbors_graph
    from sklearn.preprocessing import normalize

    directions = normalize(features.astype(np.float64))
    return kneighbors_graph(normalize(directions - directions.mean(0)), neighbours)


def _smoothed(scores: np.ndarray, nearest: Sparse) -> np.ndarray:
    """Label propagation: each image's scores are mixed with those of its neighbours, again and again."""
    from sklearn.preprocessing import normalize

    links = normalize(nearest.multiply(nearest.T) + _ONE_WAY * (nearest + nearest.T), norm="l1")
    smoothed = scores
    for _ in range(_ROUNDS):
        smoothed = (1 - _FROM_NEIGHBOURS) * scores + _FROM_NEIGHBOURS * (links @ smoothed)
    return smoothed
