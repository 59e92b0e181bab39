"""A way to look into a script's run from outside the script. check_layout uses it."""

from pathlib import Path
from typing import Protocol

from gan_common.settings.fields import RunSettings
from gan_common.training.game import Game
from gan_common.training.layout import Layout


class Observer(Protocol):
    def on_settings(self, settings: RunSettings) -> None:
        """When the run is made. It may change them."""

    def on_start(self, game: Game, layout: Layout) -> None:
        """Before the first step of the launch."""

    def on_checkpoint(self, step: int, run_folder: Path) -> None:
        """After one has been written."""


observers: list[Observer] = []  # of every run in this process
