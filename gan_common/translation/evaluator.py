"""Looking at a network that turns images into images, on held-out ones. It is built on public names alone."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from gan_common.evaluation.base import BaseEvaluator
from gan_common.evaluation.frechet import EvalSettings, FrechetScore
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.validation import fixed_subset, validate
from gan_common.run import Run
from gan_common.training import generate

_IN_A_GRID, _IN_A_ROW = 18, 3
_SMALLEST_ERROR = 1e-10  # so that a perfect image counts as 100 dB, and not as infinity


class TranslationEvaluator(BaseEvaluator):
    """Scores and pictures of a translation.

    `log_samples` logs a grid of inputs, each followed by its output, and by its target if it has one. `log_score`
    reports the outputs' Frechet distance to the targets, and keeps the network if it is the best.

    Args:
        settings: How to score.
        run: The run to report to.
        network: A function that gives the network as it is now, in eval mode, such as `Player.for_inference`.
        inputs: Held-out images as uint8, N x C x H x W. With none, there are no scores.
        targets: Held-out images of the kind that the network should make.
        are_paired: Whether each target is the right output for its input. Then L1 and PSNR are reported too.
        name: Tells this evaluator's scores and pictures from those of the run's others.
        examples: The grid's inputs, and any targets, such as `Crops.examples`. By default, the held-out ones.
    """

    def __init__(
        self,
        settings: EvalSettings,
        run: Run,
        network: Callable[[], nn.Module],
        inputs: Tensor,
        targets: Tensor,
        *,
        are_paired: bool,
        name: str = "",
        examples: Sequence[Tensor] = (),
    ) -> None:
        self._inputs, self._targets = inputs, targets if are_paired else None
        self._examples = examples or ([inputs, targets] if are_paired and targets is not inputs else [inputs])
        real = targets if len(inputs) >= 2 else targets[:0]  # a distance needs two images on each side
        scored = min(len(inputs), settings.eval_samples)
        self._score = FrechetScore(settings, run, real, name=name, generated_samples=scored)
        super().__init__(run, network, self._score.name)

    def draw(self) -> None:
        inputs, *targets = self._examples
        if not len(inputs):
            return
        rows = fixed_subset(len(inputs), _IN_A_GRID)
        outputs = validate(self.run, inputs, partial(_translate, self.network()), rows=rows)
        columns = [_unit_range(inputs[rows]), outputs, *(_unit_range(target[rows]) for target in targets)]
        grid = picture_grid(torch.stack(columns, 1).flatten(0, 1), _IN_A_ROW * len(columns), enlarge=True)
        grid.info["caption"] = "Input, output and target." if targets else "Input and output."
        self.show("translated", grid)

    def measure(self) -> None:
        network = self.network()
        self._score.report(self._inputs, through=partial(_translate, network), keep_best=network)
        if self._targets is None or not len(self._inputs):
            return

        def errors(pairs: list[Tensor]) -> tuple[Tensor, Tensor]:
            inputs, targets = pairs
            gap = (_translate(network, inputs) - _unit_range(targets)).flatten(1) / 2  # on a scale from 0 to 1
            return gap.abs().mean(1), gap.square().mean(1)

        absolute, squared = validate(self.run, torch.utils.data.TensorDataset(self._inputs, self._targets), errors)
        self.report("l1", absolute.mean(), better="lower")
        self.report("psnr", -10 * squared.clamp(min=_SMALLEST_ERROR).log10().mean(), better="higher")


def _translate(network: nn.Module, pixels: Tensor) -> Tensor:
    return generate(network, [_unit_range(pixels)])


def _unit_range(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1
