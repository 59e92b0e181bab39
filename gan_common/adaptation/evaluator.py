"""How well a classifier does on both domains. It is built on public names alone, and never feeds back into training."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gan_common import warn
from gan_common.adaptation.domains import Domains, Part
from gan_common.evaluation.base import BaseEvaluator
from gan_common.evaluation.metrics import feature_distance
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.plots import confusion_picture, feature_picture
from gan_common.evaluation.validation import validate
from gan_common.models import probe_scores
from gan_common.run import Run
from gan_common.training import Player, keyed_rng

_IN_A_GRID = 64
_MOST_FOR_FEATURES = 2000
_FOR_BATCH_NORM, _AT_ONCE = 1024, 64
_MOST_CLASS_KEYS = 100  # above this many classes, none gets a key of its own
_MOST_CLASSES_DRAWN = 70
_COLLAPSED = 2 / 3  # the entropy of the target's predicted classes, as a share of that of the labels


class _Answers(NamedTuple):
    """The true and the predicted class of each image. A matrix of counts would grow with the square of the classes."""

    labels: np.ndarray
    guesses: np.ndarray  # -1 where an output is not finite

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.labels == self.guesses))


class AdaptationEvaluator(BaseEvaluator):
    """Accuracies and pictures of a classifier on its sources and its target. Making it logs a grid of each domain.

    Where the domains have a frozen backbone's features, it also reports what the sources alone give on the target.

    Args:
        run: The run to report to.
        domains: The data.
        task: The classifier's player. Its network gives (logits, features).
        name: Tells this evaluator's scores and pictures from those of the run's others.
        whole: If the player is a `ClassifierTop`, which takes the domains' features: the classifier that it is part of.
    """

    def __init__(
        self, run: Run, domains: Domains, task: Player, *, name: str = "", whole: nn.Module | None = None
    ) -> None:
        self._domains, self._task, self._takes_features = domains, task, whole is not None
        model = task if whole is None else lambda: copy.deepcopy(whole).eval().requires_grad_(False)
        super().__init__(run, model, run.evaluator_name(name), self._source_batches)
        parts = {f"source_{index}": part for index, part in enumerate(domains.sources)} | {"target": domains.target}
        for domain, part in parts.items():
            if part:
                self.show(domain, picture_grid(torch.tensor(part.data.images[_some_rows(part, _IN_A_GRID)])))

    def classifier(self) -> nn.Module:
        """A copy of the whole classifier as it is now. BatchNorm that trains gets its statistics from the sources."""
        return self.network()

    def log_scores(self) -> None:
        """Report accuracies and the figures that need no target labels, log pictures, and warn of a collapse."""
        self.log_score()

    def measure(self) -> None:
        """What `log_scores` does at the end of the step."""
        domains = self._domains
        network = self._task.for_inference() if self._takes_features else self.network()
        held_out = {
            index: self._answers(network, part) for index, part in enumerate(domains.held_out) if len(part.rows)
        }
        test = self._answers(network, domains.test) if domains.test else None
        if any(answers and (answers.guesses < 0).any() for answers in (*held_out.values(), test)):
            warn(f"At step {self.run.step_number} the classifier's outputs are not finite. Try a lower learning rate.")
            if test:
                self.report("target_accuracy", math.nan, better=None)
            else:
                self.report("source_accuracy", math.nan, better="higher")
            return
        if held_out:
            self.log({f"source_{index}_accuracy": answers.accuracy for index, answers in held_out.items()})
            sources = _Answers(*np.concatenate(list(held_out.values()), axis=1))
            self.report("source_accuracy", sources.accuracy, better="higher", about=self._protocol(len(sources.labels)))
        if test:
            # It has no best step, because picking one would take labels that adaptation is meant to do without.
            self.report("target_accuracy", test.accuracy, better=None)
            if self._probes_accuracy is not None:
                about = "without adapting: a linear probe that learns the sources, on the frozen backbone"
                self.report("target_accuracy_source_only", self._probes_accuracy, better=None, about=about)
            self.log({"target_samples": len(test.labels)})
            self._log_classes("target", test)
        elif held_out:
            self._log_classes("source", sources)
        if domains.target:
            self._judge_without_labels(network, domains.target)

    def _protocol(self, images: int) -> str:
        """For the model card. Like all of an export, it is the same whatever labels the target has."""
        target, test = self._domains.target, self._domains.test
        about = f"on {images:,} held-out source images"
        if test and not (target and test.data.images is target.data.images):
            return f"{about}. The run's log has the target's accuracy, on the images of --target-test"
        if target:
            return f"{about}. Any target accuracy in the run's log is on the images that were adapted to"
        return about

    @cached_property
    def _probes_accuracy(self) -> float | None:
        domains, test = self._domains, self._domains.test
        if test is None or test.features is None:
            return None
        scores = probe_scores(*domains.source_features(), test.features_of_rows(), len(domains.classes))
        return _Answers(test.labels[test.rows], scores.argmax(1)).accuracy

    def _source_batches(self) -> Iterator[list[Tensor]]:
        for part in self._domains.sources:
            rows = _some_rows(part, _FOR_BATCH_NORM)
            for chunk in np.array_split(rows, len(rows) // _AT_ONCE or 1):
                pixels = torch.tensor(part.data.images[chunk], device=self.run.accelerator.device)
                yield [pixels.to(torch.get_default_dtype()) / 127.5 - 1]

    def _outputs(self, function: Callable[[Tensor], Any], part: Part, rows: np.ndarray) -> Any:
        return validate(self.run, part.features if self._takes_features else part.data, function, rows=rows)

    def _answers(self, network: nn.Module, part: Part) -> _Answers:
        def predict(inputs: Tensor) -> Tensor:
            logits, _ = network(inputs)
            return logits.argmax(1).where(logits.isfinite().all(1), -1)

        return _Answers(part.labels[part.rows], self._outputs(predict, part, part.rows).numpy())

    def _log_classes(self, domain: str, answers: _Answers) -> None:
        labels, guesses = answers
        if self.run.accelerator.is_main_process:
            accuracies = {label: np.mean(guesses[labels == label] == label) for label in np.unique(labels)}
            self.log({f"{domain}_mean_class_accuracy": float(np.mean(list(accuracies.values())))})
            self._log_each_class(f"{domain}_class_accuracy", accuracies)
            self._log_confusion(domain, answers)

    def _log_confusion(self, domain: str, answers: _Answers) -> None:
        """If there are too many classes to draw, it shows those that take part in the most mistakes."""
        classes, (labels, guesses) = self._domains.classes, answers
        wrong = labels != guesses
        mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(classes))
        shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_DRAWN])
        counts = np.array([np.bincount(guesses[labels == label], minlength=len(classes))[shown] for label in shown])
        if len(shown) < len(classes):
            domain += f", among the {len(shown)} most confused of {len(classes):,} classes"
        picture = confusion_picture(counts, [classes[label] for label in shown], domain)
        self.show("confusion", picture, shows_data=False)

    def _log_each_class(self, key: str, values: dict[int, float]) -> None:
        classes = self._domains.classes
        if len(classes) <= _MOST_CLASS_KEYS:
            self.log({f"{key}/{classes[index]}": value for index, value in values.items()})

    def _judge_without_labels(self, network: nn.Module, target: Part) -> None:
        sources = self._domains.sources
        most = math.ceil(_MOST_FOR_FEATURES / len(sources))
        of_sources = [
            self._outputs(lambda inputs: network(inputs)[1], part, _some_rows(part, most)) for part in sources
        ]
        logits, features = self._outputs(network, target, _some_rows(target, _MOST_FOR_FEATURES))
        if not self.run.accelerator.is_main_process:
            return
        self._compare_features(torch.cat(of_sources), features)
        if logits.isfinite().all() and features.isfinite().all():
            about = "from 0 to 1: how sure and evenly spread the target's predictions are, right or wrong"
            self.report("target_bnm", bnm(logits), better="higher", about=about)
            about = "up to 1: how well the target's predicted classes match the clusters of its features"
            self.report("target_class_ami", class_ami(logits, features), better="higher", about=about)
            self._log_shares(logits.argmax(1).numpy())

    def _log_shares(self, guesses: np.ndarray) -> None:
        classes = self._domains.classes
        shares = np.bincount(guesses, minlength=len(classes)) / len(guesses)
        self._log_each_class("target_share", dict(enumerate(shares)))
        self.log({"target_largest_share": shares.max(), "target_classes_predicted": int(np.count_nonzero(shares))})
        sources, test = self._domains.sources, self._domains.test
        known = [np.concatenate([part.labels[part.rows] for part in sources])]
        if test:  # its labels show whether the target really has few classes
            known.append(test.labels[test.rows])
        # As many labels as predictions, because few images can't fill many classes.
        expected = min(_entropy(keyed_rng("some labels").permutation(labels)[: len(guesses)]) for labels in known)
        if _entropy(guesses) < _COLLAPSED * expected:
            warn(
                f"At step {self.run.step_number}, {shares.max():.0%} of the target's predictions are the class "
                f"{classes[shares.argmax()]!r}, and {np.count_nonzero(shares):,} of {len(classes):,} classes occur.\n"
                "That is right if the target's classes are so uneven. If they are not, the predictions have collapsed. "
                "If that lasts, try more steps, other augmentation, a pretrained backbone, or lower target weights."
            )

    def _compare_features(self, source: Tensor, target: Tensor) -> None:
        if min(len(source), len(target)) > 1:
            distance = feature_distance(target, source)
            about = "the Frechet distance between the sources and the target, in the classifier's own features"
            self.report("domain_distance", distance, better=None, about=about)
            if math.isfinite(distance):
                self.show("features", feature_picture(source, target), shows_data=False)


def _entropy(classes: np.ndarray) -> float:
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    return float(-np.sum(shares * np.log(shares)))


def _some_rows(part: Part, most: int) -> np.ndarray:
    return keyed_rng("some rows").permutation(part.rows)[:most]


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
    centres = torch.stack([points[guesses == guess].mean(0) for guess in guesses.unique()])
    if len(centres) in (1, len(points)):  # any features agree with such predictions, so that shows nothing
        return 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # equal features make fewer clusters, and a lower score
        clusters = KMeans(len(centres), init=centres.numpy(), n_init=1, random_state=0).fit_predict(points.numpy())
    return float(adjusted_mutual_info_score(guesses.numpy(), clusters))
