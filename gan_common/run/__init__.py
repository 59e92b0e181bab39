"""Settings, the launch, and the run: its steps, folder, logs, checkpoints and export."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common._internal.limits import Limits
    from gan_common._internal.machine import default_device
    from gan_common.presets import stylegan2_sizes
    from gan_common.run.environment import describe_machine
    from gan_common.run.fine_tuning import FineTuneSettings, fine_tune
    from gan_common.run.launch import accelerator_options
    from gan_common.run.run import Run
    from gan_common.settings.command_line import parse_settings, preset_of
    from gan_common.settings.fields import Count, Preset, RunSettings, added, option
    from gan_common.storage.export import load_export
else:
    __getattr__ = on_demand(__name__)

__all__ = [
    "Count",
    "FineTuneSettings",
    "Limits",
    "Preset",
    "Run",
    "RunSettings",
    "accelerator_options",
    "added",
    "default_device",
    "describe_machine",
    "fine_tune",
    "load_export",
    "option",
    "parse_settings",
    "preset_of",
    "stylegan2_sizes",
]
