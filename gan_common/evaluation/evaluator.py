"""Looking at a generator while it trains, without touching the training."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn

from gan_common.data import ImageSet
from gan_common.evaluation.extractors import Extractor, extractor_name, load_extractor
from gan_common.evaluation.features import CHUNK, real_features, real_subset, shared_rows
from gan_common.evaluation.inputs import FixedInputs
from gan_common.evaluation.metrics import FrechetDistance, LinearProbe
from gan_common.evaluation.pictures import conditional_grid, picture_grid, to_uint8
from gan_common.limits import Limits
from gan_common.messages import UserError, say, warn
from gan_common.processes import from_all, on_main, wait_patiently
from gan_common.run import Run
from gan_common.settings.fields import option
from gan_common.training import EMA, Stream

_CHUNKS_FOR_BATCH_NORM = 16


@dataclass(kw_only=True)
class EvalSettings:
    """How a generator is scored and pictured."""

    sample_every: int = option(250)
    """Steps between grids of samples; 0 for none."""
    eval_every: int = option(500)
    """Steps between scores; 0 for none."""
    eval_samples: Annotated[int, Limits(2)] = option(2000)
    """Generated images per score. Scores compare only at equal counts; papers use 50,000."""
    eval_real_samples: Annotated[int, Limits(2)] | None = option(None)
    """Real images per score, up to all there are. By default, as many as are generated."""
    fid_features: Literal["auto", "inception", "resnet18"] = option("auto")
    """inception gives FID, and resnet18 a cheap stand-in. auto takes Inception on a GPU and ResNet-18 elsewhere."""
    inception_weights: str | None = option(None)
    """A file with torch-fidelity's Inception weights, in place of its download."""


class Evaluator:
    """Scores and pictures of the averaged generator, which takes `noise` and, if given, a row of `conditions`.

    `conditions` has a label or an embedding for each image. Making the evaluator fetches the feature extractor and
    logs a grid of the real images. Every process calls every method.
    """

    def __init__(
        self,
        settings: EvalSettings,
        run: Run,
        data: ImageSet,
        ema: EMA,
        noise: Stream,
        conditions: np.ndarray | None = None,
    ) -> None:
        self._run, self._data, self._ema, self._conditions = run, data, ema, conditions
        self._inputs = FixedInputs(run._settings.seed, noise, conditions, run._accelerator.device)
        self._count = settings.eval_samples
        self._real_rows = real_subset(data, settings.eval_real_samples or settings.eval_samples)
        self._extractor = _choose_extractor(settings, run, data) if settings.eval_every else None
        self._has_measured_real = False
        self._probe: LinearProbe | None = None
        if self._extractor:
            self._protocol = run._facts["evaluation"] = self._extractor.protocol(self._count, len(self._real_rows))
        run.log({"samples/real": picture_grid(torch.tensor(data.images[real_subset(data, CHUNK)]))})

    def generator(self) -> nn.Module:
        """The averaged generator as it is now, ready for inference."""
        return self._ema.for_inference(self._inputs.chunk(each, "statistics") for each in range(_CHUNKS_FOR_BATCH_NORM))

    @torch.no_grad()
    def log_samples(self) -> None:
        """Log a grid made from the same noise each time, with a row for each of some conditions if there are any."""
        with self._run._aside():
            if self._run._accelerator.is_main_process:
                generator, z = self.generator(), self._inputs.chunk(0)[0]
                if self._conditions is None:
                    grid = picture_grid(generator(z))
                else:
                    grid = conditional_grid(generator, z, self._data, self._conditions)
                self._run.log({"samples/generated": grid})

    @torch.no_grad()
    def log_score(self) -> None:
        """Log the Frechet distance and how well conditions are obeyed, and keep the generator if it is the best."""
        run, extractor = self._run, self._extractor
        if extractor is None:
            return
        with run._aside():
            if not self._has_measured_real:
                real = real_features(run._accelerator, extractor, self._data, self._real_rows)
                on_main(lambda: self._measure_real(real))
                self._has_measured_real = True
            generator = self.generator()

            def extract(start: int, stop: int) -> Tensor:
                return extractor(to_uint8(generator(*self._inputs.chunk(start // CHUNK)))[: stop - start])

            features = shared_rows(run._accelerator, self._count, extract)
            on_main(lambda: self._report(extractor.key, generator, features))

    def _measure_real(self, real: Tensor) -> None:
        self._distance, labels = FrechetDistance(real), self._data.labels
        if self._conditions is not None and labels is not None and labels.min() >= 0:
            self._probe = LinearProbe(real, torch.tensor(labels[self._real_rows]), int(labels.max()) + 1)

    def _report(self, key: str, generator: nn.Module, features: Tensor) -> None:
        run, scores = self._run, {key: self._distance(features)}
        if self._probe and self._data.labels is not None:
            asked = self._inputs.labels(self._data.labels, self._count)
            scores["eval/condition_accuracy"] = self._probe.accuracy(features, asked)
            scores["eval/probe_accuracy"] = self._probe.held_out_accuracy
        run.log({**scores, **{f"eval/{name}": each for name, each in self._protocol.items()}})
        say(f"step {run._step}: " + "  ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        if math.isfinite(scores[key]):
            run._record.keep_if_best(generator, run._step, {"key": key, "value": scores[key], **self._protocol})


def _choose_extractor(settings: EvalSettings, run: Run, data: ImageSet) -> Extractor | None:
    device, earlier = run._accelerator.device, run._earlier_facts.get("evaluation", {}).get("extractor")
    name = extractor_name(settings.fid_features, settings.inception_weights, earlier, device)
    is_optional = settings.fid_features == "auto" and not settings.inception_weights
    extractor, problem = None, None
    try:
        if len(data) < 2:
            raise UserError("A score needs at least 2 real images. Add some, or pass --eval-every 0.")
        extractor = load_extractor(name, settings.inception_weights, device)
    except UserError as error:
        problem = str(error)
    wait_patiently()
    problem = next(filter(None, from_all(problem)), None)
    if problem is None:
        return extractor
    if not is_optional:
        raise UserError(problem)
    warn(f"Training without scores. {problem}")
    return None
