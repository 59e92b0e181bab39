"""Figures that judge a classifier on images without labels, after Musgrave et al. 2022. Higher is better."""

import math
import warnings

import torch
from torch import Tensor
from torch.nn.functional import normalize


def bnm(logits: Tensor) -> float:
    """The nuclear norm of the class probabilities, as a share of the most it can be: 1 if they are sure and varied.

    Args:
        logits: A classifier's output, N x classes.
    """
    norm = torch.linalg.matrix_norm(logits.float().softmax(1), "nuc").item()
    return norm / math.sqrt(len(logits) * min(logits.shape))


def class_ami(logits: Tensor, features: Tensor) -> float:
    """The adjusted mutual information of the predicted classes and the features' clusters: 1 if they are the same.

    The clusters come from k-means on features of unit length, started at the mean of each predicted class.

    Args:
        logits: A classifier's output, N x classes, on the CPU.
        features: What it computed them from, N x D, on the CPU.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.metrics import adjusted_mutual_info_score

    guesses, points = logits.argmax(1), normalize(features.double())
    centres = torch.stack([points[guesses == each].mean(0) for each in guesses.unique()])
    if len(centres) in (1, len(points)):  # any features agree with such predictions, so that shows nothing
        return 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # equal features make fewer clusters, and a lower score
        clusters = KMeans(len(centres), init=centres.numpy(), n_init=1, random_state=0).fit_predict(points.numpy())
    return float(adjusted_mutual_info_score(guesses.numpy(), clusters))
