"""Looking at a generator while it trains, without touching the training. It is built on public names alone."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gan_common.data import ImageSet
from gan_common.evaluation.base import BaseEvaluator
from gan_common.evaluation.conditions import LinearProbe, conditional_grid
from gan_common.evaluation.frechet import EvalSettings, FrechetScore
from gan_common.evaluation.metrics import check_copying
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.scorer import FrechetResult
from gan_common.evaluation.validation import FixedInputs, validate
from gan_common.run import Run
from gan_common.training import EMA, Player, Stream, generate

_IN_A_GRID = 64
_FOR_BATCH_NORM = 1024


class Evaluator(BaseEvaluator):
    """Scores and pictures of a generator. Every process calls every method.

    Making it fetches the feature extractor and logs a grid of the real images. `BaseEvaluator` has the other methods.

    Args:
        settings: How to score.
        run: The run to report to.
        data: The real images: an `ImageSet`, or any other set that `FrechetScore` takes.
        ema: The generator's average, or its `Player`.
        noise: The stream of the generator's noise, or a list with one for each of its noise arguments.
        conditions: A label or an embedding for each real image, if the generator takes one as its last argument.
        name: Tells this evaluator's scores and pictures from those of the run's others.
    """

    def __init__(
        self,
        settings: EvalSettings,
        run: Run,
        data: ImageSet | Any,
        ema: EMA | Player,
        noise: Stream | Sequence[Stream],
        conditions: np.ndarray | None = None,
        *,
        name: str = "",
    ) -> None:
        self._score = FrechetScore(settings, run, data, name=name, generated_samples=settings.eval_samples)
        self._data, self._conditions = data, conditions
        self._inputs = partial(FixedInputs, noise=noise, seed=run.settings.seed, device=run.accelerator.device)
        self._scored_inputs = self._inputs(settings.eval_samples, conditions=conditions)
        self._probe: LinearProbe | None = None
        statistics_inputs = partial(self._inputs, _FOR_BATCH_NORM, conditions=conditions, purpose="statistics")
        super().__init__(run, ema, self._score.name, statistics_inputs)
        self.show("real", picture_grid(self._score.real_images(_IN_A_GRID), enlarge=True))

    def generator(self) -> nn.Module:
        """A copy of the generator as it is now, in eval mode, with BatchNorm's statistics measured for its weights."""
        return self.network()

    def draw(self) -> None:
        """Log a grid made from the same noise each time, with a row for each of some conditions if there are any."""
        make_images = partial(validate, self.run, measure=partial(generate, self.network()))
        if self._conditions is not None and isinstance(self._data, ImageSet):
            grid = conditional_grid(make_images, self._inputs(_IN_A_GRID).chunk(0), self._data, self._conditions)
        else:
            grid = picture_grid(make_images(self._inputs(_IN_A_GRID, conditions=self._conditions)), enlarge=True)
        has_embeddings = self._conditions is not None and self._conditions.ndim > 1  # each stands for one real image
        self.show("generated", grid, shows_data=has_embeddings)

    def measure(self) -> None:
        """Report the Frechet distance, copying and how well conditions are obeyed. Keep the best generator."""
        if not self._score.is_on:
            return
        generator = self.network()
        result = self._score.report(self._scored_inputs, through=partial(generate, generator), keep_best=generator)
        if result is None or not self.run.accelerator.is_main_process:
            return
        self.log(check_copying(result.features, result.real_features))
        labels = self._data.labels if isinstance(self._data, ImageSet) and self._conditions is not None else None
        if labels is not None and labels.min() >= 0:
            self._report_obedience(result, labels)

    def _report_obedience(self, result: FrechetResult, labels: np.ndarray) -> None:
        """How often a probe that was fitted on the real images gives a sample the class that it was asked for."""
        if self._probe is None:
            real_labels = torch.tensor(labels[self._score.real_rows])
            self._probe = LinearProbe(result.real_features, real_labels, int(labels.max()) + 1)
        # Any array with a row for each image is shuffled as the conditions were.
        asked = torch.cat([chunk[-1] for chunk in self._inputs(len(result.features), conditions=labels)]).cpu()
        is_right = self._probe.is_right(result.features, asked)
        self.report("condition_accuracy", is_right.mean(), better="higher")
        self.report("probe_accuracy", self._probe.held_out_accuracy, better=None)

        # The mean hides a rare class that has failed.
        known = self._probe.known_classes
        counts = asked.bincount(minlength=len(known)) * known
        if counts.any():
            accuracies = (asked.bincount(is_right, len(known)) / counts).where(counts > 0, math.inf)
            worst = int(accuracies.argmin())
            name = (self._data.classes or range(len(known)))[worst]
            about = f"of the class {name!r}, from {int(counts[worst]):,} sample(s)"
            if unjudged := int((counts == 0).sum()):
                about += f"; {unjudged:,} class(es) are too rare to be judged with these --eval-samples"
            self.report("worst_class_accuracy", accuracies[worst], better="higher", about=about)
            self.log({"worst_class": str(name)})
