"""What all evaluators share: when they work, how their keys are named, and the network that they look at."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn

from gan_common._internal.digests import state_digest
from gan_common._internal.display import waiting
from gan_common._internal.private_names import BatchNorm
from gan_common.run import Run
from gan_common.storage.export import weights_of
from gan_common.storage.kept_models import Model
from gan_common.storage.rebuilding import load_weights
from gan_common.training import EMA, Player


class BaseEvaluator:
    """The shape of every evaluator. A subclass writes `draw` and `measure`. Every process calls every method.

    Pictures and scores that are asked for in a step are made at its end, as `Run.evaluation` describes. The run's
    checkpoints hold the model, as `Run.keep_model` describes.

    Args:
        run: The run to report to.
        model: A `Player`, an `EMA`, or a function that gives the network as it is now, in eval mode.
        name: From `Run.evaluator_name`, or the `name` of a `FrechetScore`. It goes into every key.
        statistics_inputs: For a `Player` or an `EMA`: a function that gives batches of its arguments, on which
            BatchNorm's statistics are measured. Without any, the running statistics are used.
    """

    def __init__(
        self, run: Run, model: Model, name: str, statistics_inputs: Callable[[], Iterable[Sequence[Tensor]]] = tuple
    ) -> None:
        self.run = run
        """The run that it reports to."""
        self.name = name
        """Empty, or what tells its keys from those of the run's other evaluators."""
        self._model, self._statistics_inputs = model, statistics_inputs
        self._prefix = f"{name}/" if name else ""
        self._last_measured: tuple[str, dict[str, Tensor]] = ("", {})
        run.keep_model(model, name=name, statistics_inputs=statistics_inputs())

        @run.evaluation
        def log_samples() -> None:
            with waiting("Making pictures"):
                self.draw()

        @run.evaluation
        def log_score() -> None:
            with waiting("Scoring"):
                self.measure()

        self._ask_for_samples, self._ask_for_score = log_samples, log_score

    def network(self) -> nn.Module:
        """A copy of the network as it is now, in eval mode, with BatchNorm's statistics measured for its weights."""
        if not isinstance(self._model, Player | EMA):
            return self._model()
        network = self._model.for_inference()
        if not any(isinstance(layer, BatchNorm) for layer in network.modules()):
            return network
        # Measuring is slow, and a step's pictures, its score and its export all need the same statistics.
        key = state_digest([self.run.step_number, network.state_dict()])
        if key == self._last_measured[0]:
            load_weights(network, self._last_measured[1])
            return network
        del network  # to make room for the next copy
        network = self._model.for_inference(self._statistics_inputs())
        self._last_measured = key, weights_of(network)
        return network

    def log_samples(self) -> None:
        """Log pictures, made from the same inputs each time."""
        self._ask_for_samples()

    def log_score(self) -> None:
        """Report the scores."""
        self._ask_for_score()

    def draw(self) -> None:
        """For a subclass to write: make pictures, and pass them to `show`."""

    def measure(self) -> None:
        """For a subclass to write: take scores, and pass them to `report` and `log`."""

    def show(self, key: str, picture: Image.Image, *, shows_data: bool = True) -> None:
        """Log a picture as `samples/<key>`, or `samples/<key>_<name>`.

        Args:
            key: Such as "generated".
            picture: Such as `picture_grid` gives.
            shows_data: As for `Run.log`.
        """
        self.run.log({f"samples/{key}_{self.name}" if self.name else f"samples/{key}": picture}, shows_data=shows_data)

    def report(self, key: str, value: float | Tensor, **options: Any) -> None:
        """Report a score as `eval/<key>`, or `eval/<name>/<key>`.

        Args:
            key: Such as "miou".
            value: The score.
            options: As for `Run.report_score`.
        """
        self.run.report_score(self._prefix + key, value, **options)

    def log(self, values: Mapping[str, float | str | Tensor]) -> None:
        """Log figures that are not scores, with keys as in `report`.

        Args:
            values: By key.
        """
        self.run.log({f"eval/{self._prefix}{key}": value for key, value in values.items()})
