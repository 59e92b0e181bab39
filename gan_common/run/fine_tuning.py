"""Starting from weights that were trained elsewhere, and keeping chosen layers as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from gan_common._internal.messages import UserError, say, some_of
from gan_common.run.run import Run
from gan_common.settings.fields import location
from gan_common.training.spectral import plain_key


@dataclass(kw_only=True)
class FineTuneSettings:
    """Where training starts from."""

    init_from: str | tuple[str, str] | None = location(None, may_move=False)
    """A run, an export, a state dict or a Hub model to start from, or one each for G and D. Most layers must fit."""
    freeze: tuple[str, ...] = ()
    """Layers that stay as they are, such as D.main.0 or 'G.main.[0-3]'."""

    @property
    def init_files(self) -> list[str]:
        return [self.init_from] if isinstance(self.init_from, str) else list(self.init_from or ())


def fine_tune(settings: FineTuneSettings, run: Run, **networks: nn.Module) -> None:
    """Apply `--init-from` and `--freeze` to plain networks, before they become players.

    Args:
        settings: Where to start from, and what to freeze.
        run: The run. One that continues takes its weights from its checkpoint, and no longer needs the file.
        networks: The networks, under the names that `--freeze` uses for them.
    """
    if settings.init_from and not run.has_trained:
        from gan_common.run.init_from import load_into

        load_into(networks, settings.init_files, run)
    _freeze(settings.freeze, networks)


def _freeze(patterns: Iterable[str], networks: Mapping[str, nn.Module]) -> None:
    parameters = {
        f"{name}.{plain_key(key)}": parameter
        for name, network in networks.items()
        for key, parameter in network.named_parameters()
    }
    for pattern in patterns:
        matches = [key for key in parameters if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")]
        if not matches:
            layers = list(dict.fromkeys(key.rpartition(".")[0] for key in parameters))
            raise UserError(f"--freeze {pattern} matches no layer. There are: {some_of(layers, 80)}.")
        for key in matches:
            parameters[key].requires_grad_(False)
        say(f"Frozen: {some_of(matches, 10)}")
    for name, network in networks.items():
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise UserError(f"--freeze leaves nothing of {name} to train. Freeze fewer of its layers.")
