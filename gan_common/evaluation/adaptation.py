"""How well a classifier does on both domains. It is built on public names alone, and never feeds back into training."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from gan_common import warn
from gan_common.data import Domains, Part
from gan_common.evaluation.metrics import feature_distance
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.plots import confusion_picture, feature_picture
from gan_common.evaluation.validation import validate
from gan_common.run import Run
from gan_common.training import Player, keyed_rng

_IN_A_GRID = 64
_MOST_FOR_FEATURES = 2000
_FOR_BATCH_NORM, _AT_ONCE = 1024, 64


class AdaptationEvaluator:
    """Accuracies and pictures of a classifier on its sources and its target. Every process calls every method.

    Making it logs a grid of each domain. Scores that are asked for in a step are taken at its end, as
    `Run.evaluation` describes.

    Args:
        run: The run to report to.
        domains: The data.
        task: The classifier's player. Its network gives (logits, features).
        name: Tells this evaluator's scores and pictures from those of the run's others.
    """

    def __init__(self, run: Run, domains: Domains, task: Player, *, name: str = "") -> None:
        self._run, self._domains, self._task = run, domains, task
        name = run.evaluator_name(name)
        self._prefix, self._suffix = (f"{name}/", f"_{name}") if name else ("", "")
        self._ask_for_scores = run.evaluation(self._log_scores)
        parts = {f"source_{index}": part for index, part in enumerate(domains.sources)} | {"target": domains.target}
        for domain, part in parts.items():
            if part:
                grid = picture_grid(torch.tensor(part.data.images[_some_rows(part, _IN_A_GRID)]))
                run.log({f"samples/{domain}{self._suffix}": grid})

    def classifier(self) -> nn.Module:
        """A copy of the task network as it is now. BatchNorm that trains gets its statistics from the sources alone."""
        return self._task.for_inference(self._source_batches())

    def log_scores(self) -> None:
        """Report accuracies and the distance between the domains' features, and log pictures of both."""
        self._ask_for_scores()

    def _log_scores(self) -> None:
        run, domains = self._run, self._domains
        network = self.classifier()
        held_out = {
            index: self._confusion(network, part) for index, part in enumerate(domains.held_out) if len(part.rows)
        }
        test = self._confusion(network, domains.test) if domains.test else None
        if any(each is not None and np.isnan(each).any() for each in (*held_out.values(), test)):
            warn(f"At step {run.step_number} the classifier's outputs are not finite. Try a lower learning rate.")
            self._report_accuracy("target" if domains.test else "source", math.nan)
            return
        if held_out:
            run.log(
                {f"eval/{self._prefix}source_{index}_accuracy": _accuracy(each) for index, each in held_out.items()}
            )
            sources = np.sum(list(held_out.values()), axis=0)
            self._report_accuracy("source", _accuracy(sources))
        if test is not None:
            self._report_accuracy("target", _accuracy(test))
            run.log({f"eval/{self._prefix}target_samples": int(test.sum())})
            self._log_classes("target", test)
        elif held_out:
            self._log_classes("source", sources)
        if domains.target:
            self._compare_features(self._features(network, domains.sources), self._features(network, [domains.target]))

    def _source_batches(self) -> Iterator[list[Tensor]]:
        for part in self._domains.sources:
            rows = _some_rows(part, _FOR_BATCH_NORM)
            for chunk in np.array_split(rows, len(rows) // _AT_ONCE or 1):
                pixels = torch.tensor(part.data.images[chunk], device=self._run.accelerator.device)
                yield [pixels.to(torch.get_default_dtype()) / 127.5 - 1]

    def _confusion(self, network: nn.Module, part: Part) -> np.ndarray:
        """Counts by true class and predicted class, or NaN if an output is not finite."""

        def predict(images: Tensor) -> tuple[Tensor, Tensor]:
            logits, _ = network(images)
            return logits.argmax(1), logits.isfinite().all(1)

        guesses, are_finite = validate(self._run, part.data, predict, rows=part.rows)
        if not are_finite.all():
            return np.array(math.nan)
        counts = np.zeros((len(self._domains.classes),) * 2, dtype=np.int64)
        np.add.at(counts, (part.labels[part.rows], guesses.numpy()), 1)
        return counts

    def _features(self, network: nn.Module, parts: list[Part]) -> Tensor:
        most = math.ceil(_MOST_FOR_FEATURES / len(parts))
        features = [
            validate(self._run, part.data, lambda images: network(images)[1], rows=_some_rows(part, most))
            for part in parts
        ]
        return torch.cat(features)

    def _report_accuracy(self, domain: str, accuracy: float) -> None:
        self._run.report_score(f"{self._prefix}{domain}_accuracy", accuracy, better="higher")

    def _log_classes(self, domain: str, confusion: np.ndarray) -> None:
        run, classes = self._run, self._domains.classes
        if run.accelerator.is_main_process:
            for name, row, right in zip(classes, confusion, confusion.diagonal(), strict=True):
                if row.any():
                    run.log({f"eval/{self._prefix}{domain}_class_accuracy/{name}": right / row.sum()})
            run.log({f"samples/confusion{self._suffix}": confusion_picture(confusion, classes, domain)})

    def _compare_features(self, source: Tensor, target: Tensor) -> None:
        run = self._run
        if run.accelerator.is_main_process and min(len(source), len(target)) > 1:
            distance = feature_distance(target, source)
            run.report_score(f"{self._prefix}domain_distance", distance, better=None)
            if math.isfinite(distance):
                run.log({f"samples/features{self._suffix}": feature_picture(source, target)})


def _accuracy(confusion: np.ndarray) -> float:
    return float(confusion.trace() / confusion.sum())


def _some_rows(part: Part, most: int) -> np.ndarray:
    return keyed_rng("some rows").permutation(part.rows)[:most]
