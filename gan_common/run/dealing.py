"""Choosing how a run's batch is cut into groups, and saying how they are dealt."""

from collections.abc import Iterable, Sequence

from accelerate import Accelerator
from torch import nn

from gan_common.messages import say
from gan_common.settings.fields import RunSettings
from gan_common.training.conversion import group_size
from gan_common.training.layout import Layout, group_for_sources


def choose_layout(
    settings: RunSettings, accelerator: Accelerator, networks: Iterable[nn.Module], batch_sizes: Sequence[int]
) -> Layout:
    group = group_size(networks)
    if group == 1:
        shares = accelerator.num_processes * settings.accumulation_steps
        group = group_for_sources(settings.batch_size, batch_sizes, shares)
    layout = Layout(
        settings.batch_size,
        group,
        accelerator.num_processes,
        accelerator.process_index,
        settings.accumulation_steps,
    )
    for size in batch_sizes:
        layout.rows(size)  # refuses one that does not divide
    sizes = " + ".join(str(len(groups) * group) for groups in layout.micro_batches[:16])
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    say(
        f"Batch of {layout.batch_size} on {layout.processes} {accelerator.device.type} process(es) in {precision}; "
        f"this one takes {sizes}{' + ...' * (len(layout.micro_batches) > 16)}."
    )
    if len(layout.micro_batches) < settings.accumulation_steps:
        say(
            f"That is fewer than --accumulation-steps {settings.accumulation_steps}, because a group of {group} "
            "can't be split. The run is the same."
        )
    return layout
