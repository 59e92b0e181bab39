"""How well a classifier does on both domains. Nothing measured here feeds back into training or the export."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from gan_common.data import Domains
from gan_common.data.domains import Part
from gan_common.data.serving import to_unit_range
from gan_common.evaluation.features import CHUNK, shared_rows
from gan_common.evaluation.metrics import FrechetDistance
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.plots import confusion_picture, feature_picture
from gan_common.messages import say, warn
from gan_common.processes import on_main
from gan_common.run import Run
from gan_common.training import EMA, Player
from gan_common.training.streams import keyed_rng

_MOST_FOR_FEATURES = 2000
_CHUNKS_FOR_BATCH_NORM = 16


class AdaptationEvaluator:
    """For a player that gives (logits, features). Making it logs a grid of each domain. Every process calls it."""

    def __init__(self, run: Run, domains: Domains, task: Player) -> None:
        self._run, self._domains, self._task = run, domains, task
        parts = {f"source_{index}": part for index, part in enumerate(domains.sources)} | {"target": domains.target}
        for name, part in parts.items():
            if part:
                run.log({f"samples/{name}": picture_grid(torch.tensor(part.data.images[_some_rows(part, CHUNK)]))})

    def classifier(self) -> nn.Module:
        """The task network as it is now. Any BatchNorm that trains gets its statistics from the sources alone."""
        chosen = [(part, _some_rows(part, CHUNK * _CHUNKS_FOR_BATCH_NORM)) for part in self._domains.sources]
        chunks = (
            [self._images(part, chunk)]
            for part, rows in chosen
            for chunk in np.array_split(rows, len(rows) // CHUNK or 1)
        )
        return EMA(self._task, half_life=0).for_inference(chunks)

    @torch.no_grad()
    def log_scores(self) -> None:
        """Log accuracies, a confusion matrix, and the distance between the domains' features with a picture of them."""
        domains = self._domains
        with self._run._aside():
            network = self.classifier()
            held_out = [self._outputs(network, part, part.rows) for part in domains.held_out]
            test = self._outputs(network, domains.test, domains.test.rows) if domains.test else None
            features = None
            if domains.target:
                features = self._features(network, domains.sources), self._features(network, [domains.target])
            on_main(lambda: self._report(held_out, test, features))

    def _images(self, part: Part, rows: np.ndarray) -> Tensor:
        return to_unit_range(torch.tensor(part.data.images[rows], device=self._run._accelerator.device))

    def _outputs(self, network: nn.Module, part: Part, rows: np.ndarray) -> Tensor:
        """On the main process, a row for each image: its predicted class (NaN if it has none), then its features."""

        def compute(start: int, stop: int) -> Tensor:
            logits, features = network(self._images(part, rows[start:stop]))
            guesses = logits.argmax(1).where(logits.isfinite().all(1), math.nan)
            return torch.cat([guesses[:, None], features], dim=1)

        return shared_rows(self._run._accelerator, len(rows), compute)

    def _features(self, network: nn.Module, parts: list[Part]) -> Tensor:
        most = math.ceil(_MOST_FOR_FEATURES / len(parts))
        return torch.cat([self._outputs(network, part, _some_rows(part, most)) for part in parts])[..., 1:]

    def _report(self, held_out: list[Tensor], test: Tensor | None, features: tuple[Tensor, Tensor] | None) -> None:
        run, domains, headline = self._run, self._domains, {}
        if any(outputs.isnan().any() for outputs in (*held_out, test) if outputs is not None):
            warn(f"At step {run._step} the classifier's outputs are not finite. Try a lower learning rate.")
            run._record.headline = {f"eval/{'target' if domains.test else 'source'}_accuracy": math.nan}
            run.log(run._record.headline)
            return
        confusions = {
            index: self._confusion(part, outputs)
            for index, (part, outputs) in enumerate(zip(domains.held_out, held_out, strict=True))
            if len(part.rows)
        }
        if confusions:
            run.log({f"eval/source_{index}_accuracy": _accuracy(each) for index, each in confusions.items()})
            confusion = np.sum(list(confusions.values()), axis=0)
            headline["eval/source_accuracy"] = _accuracy(confusion)
        if domains.test and test is not None:
            confusion = self._confusion(domains.test, test)
            headline["eval/target_accuracy"] = _accuracy(confusion)
            run.log({"eval/target_samples": confusion.sum()})
        if headline:  # of the target where it has labels, else of the held-out sources
            domain = "target" if domains.test else "source"
            for name, row, right in zip(domains.classes, confusion, confusion.diagonal(), strict=True):
                if row.any():
                    run.log({f"eval/{domain}_class_accuracy/{name}": right / row.sum()})
            run.log({"samples/confusion": confusion_picture(confusion, domains.classes, domain)})
        if features and min(map(len, features)) > 1:
            headline["eval/domain_distance"] = FrechetDistance(features[0])(features[1])
            if np.isfinite(headline["eval/domain_distance"]):
                run.log({"samples/features": feature_picture(*features)})
        run.log(headline)
        run._record.headline = headline
        say(f"step {run._step}: " + "  ".join(f"{name} {value:.3f}" for name, value in headline.items()))

    def _confusion(self, part: Part, outputs: Tensor) -> np.ndarray:
        counts = np.zeros((len(self._domains.classes),) * 2, dtype=np.int64)
        np.add.at(counts, (part.labels[part.rows], outputs[:, 0].long().numpy()), 1)
        return counts


def _accuracy(confusion: np.ndarray) -> float:
    return float(confusion.trace() / confusion.sum())


def _some_rows(part: Part, most: int) -> np.ndarray:
    return keyed_rng("some rows").permutation(part.rows)[:most]
