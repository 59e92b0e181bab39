"""How well a network segments the target. It is built on public names alone, and never feeds back into training."""

import colorsys
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gan_common import warn
from gan_common.data import ImageSet
from gan_common.evaluation.base import BaseEvaluator
from gan_common.evaluation.pictures import picture_grid
from gan_common.evaluation.validation import fixed_subset, validate
from gan_common.models import likeliest_classes
from gan_common.run import Run
from gan_common.segmentation.data import IGNORED, SegmentationData
from gan_common.training import Player

_IN_A_GRID, _IN_A_ROW = 8, 2
_HUE_STEP = (math.sqrt(5) - 1) / 2  # the golden ratio keeps the colours of any number of classes apart


class SegmentationEvaluator(BaseEvaluator):
    """`log_score` reports the test images' mIoU and each class's IoU, and `log_samples` logs pictures of predictions.

    Every process calls every method. Scores are taken at each mask's own size, as `predict.py` writes them.

    Args:
        run: The run to report to.
        data: The data.
        task: The segmenter's player. Its network gives logits, N x classes x H x W, at any size.
        name: Tells this evaluator's scores and pictures from those of the run's others.
    """

    def __init__(self, run: Run, data: SegmentationData, task: Player, *, name: str = "") -> None:
        super().__init__(run, task, run.evaluator_name(name))
        self._data = data

    def measure(self) -> None:
        """Report `target_miou`: the mean IoU of the classes that occur in the test masks."""
        images, labels, classes = self._data.test, self._data.test_labels, self._data.test_classes
        if not images or not labels:
            return
        network = self.network()

        def counts(chunk: list[Tensor]) -> dict[str, Tensor]:
            pixels, truth = chunk
            logits = network(pixels.to(torch.get_default_dtype()) / 127.5 - 1)
            predicted, truth = likeliest_classes(logits, truth.shape[2:]).cpu(), truth[:, 0].cpu()
            chosen = {"true": truth[truth != IGNORED], "predicted": predicted[truth != IGNORED]}
            chosen["both"] = truth[truth == predicted]
            found = {key: labels.bincount(minlength=len(classes))[None] for key, labels in chosen.items()}
            return found | {"is_finite": logits.isfinite().all()[None]}

        found = validate(self.run, _Pairs(images, labels), counts, chunk_size=1)  # masks may differ in size
        true, predicted, both = (found[key].sum(0).double() for key in ("true", "predicted", "both"))
        iou = (both / (true + predicted - both)).where(true > 0, math.nan)
        if not found["is_finite"].all():
            warn(f"At step {self.run.step_number} the segmenter's outputs are not finite. Try a lower learning rate.")
            iou.fill_(math.nan)
        # It keeps no "best": picking a step by it would take masks that adaptation is meant to do without.
        about = f"from 0 to 1: the mean IoU of {int((true > 0).sum())} classes on {len(images):,} test image(s)"
        self.report("target_miou", iou.nanmean(), better=None, about=about)
        by_class = zip(classes, iou.tolist(), strict=True)
        self.log({f"target_iou/{name}": value for name, value in by_class if not math.isnan(value)})

    def draw(self) -> None:
        """Log a few test images, each with its truth and its prediction. Without any, the target's or the source's."""
        data, network = self._data, self.network()
        if data.test:
            self._draw("target", network, data.test, data.test_labels)
        elif data.target:
            self._draw("target", network, data.target, None)
        else:
            self._draw("source", network, data.source, data.source_labels)

    def _draw(self, key: str, network: nn.Module, images: ImageSet, labels: ImageSet | None) -> None:
        rows, size = fixed_subset(len(images), _IN_A_GRID), images.images.shape[2:]
        predicted = validate(self.run, images, lambda images: likeliest_classes(network(images), size), rows=rows)
        columns = [torch.tensor(images.images[rows]).expand(-1, 3, -1, -1), self._coloured(predicted)]
        if labels:
            masks = (Image.fromarray(labels.images[row][0]) for row in rows)
            truths = [np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST)) for mask in masks]
            columns.insert(1, self._coloured(torch.tensor(np.stack(truths))))
        grid = picture_grid(torch.stack(columns, 1).flatten(0, 1), _IN_A_ROW * len(columns), enlarge=True)
        grid.info["caption"] = "Image, truth (black is ignored) and prediction." if labels else "Image and prediction."
        self.show(key, grid)

    def _coloured(self, labels: Tensor) -> Tensor:
        table = torch.zeros(256, 3, dtype=torch.uint8)
        for label in range(len(self._data.test_classes)):
            made_up = colorsys.hsv_to_rgb(label * _HUE_STEP % 1, 0.9 - 0.25 * (label % 3), 255 - 70 * (label % 2))
            table[label] = torch.tensor(made_up)
        for label, colour in enumerate(self._data.colours):
            if colour != "transparent":
                table[label] = torch.tensor(list(bytes.fromhex(colour[1:])))
        return table[labels.long()].permute(0, 3, 1, 2)


class _Pairs:
    def __init__(self, images: ImageSet, labels: ImageSet) -> None:
        self._images, self._labels = images, labels

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self._images.images[index]), np.array(self._labels.images[index])
