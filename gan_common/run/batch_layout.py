"""Whether a run's batch and networks can fit, and how the batch is cut into groups and dealt."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import Accelerator

from gan_common._internal.machine import require_memory, require_room_for_a_batch
from gan_common._internal.messages import UserError, say
from gan_common._internal.private_names import BatchNorm, tree_leaves
from gan_common.settings.fields import RunSettings
from gan_common.training.conversion import group_size, is_ours
from gan_common.training.layout import Layout, group_for_sources, group_size_for
from gan_common.training.turns import INFERENCE_ROWS_PER_TRAINING_ROW, Turns

_BYTES_PER_WEIGHT = 16  # itself, its gradient and Adam's two moments


def inference_rows(settings: RunSettings, accelerator: Accelerator, group: int = 1) -> int:
    """How many samples can be evaluated at once in about the memory that training takes."""
    groups = 1 if settings.exact else math.ceil(settings.batch_size / (group * _shares(settings, accelerator)))
    return INFERENCE_ROWS_PER_TRAINING_ROW * groups * group


def require_possible_networks(settings: RunSettings, accelerator: Accelerator, build: Callable[[], Any]) -> None:
    """They are built on the meta device, which takes no memory and draws no random numbers."""
    fix = "Make them narrower, or give them smaller inputs."
    try:
        with torch.device("meta"):
            layers = [layer for network in tree_leaves(build()) for layer in network.modules()]
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise UserError(f"The networks would be too large for any machine. {fix}") from error
    weights = sum(each.numel() for layer in layers for each in layer.parameters(recurse=False))
    require_memory(_BYTES_PER_WEIGHT * weights, f"Training networks of {weights:,} weights", fix, accelerator.device)
    has_groups = any(isinstance(layer, BatchNorm) and layer.training for layer in layers)
    group = settings.norm_group if has_groups else 1
    Layout(settings.batch_size, group, accelerator.num_processes)  # it checks itself


def choose_layout(
    settings: RunSettings, accelerator: Accelerator, turns: Turns, batch_sizes: Sequence[int], earlier_group: int
) -> Layout:
    """`earlier_group` is the size of the groups that the run has had so far, or 0."""
    least, grouping = group_size(turns.networks.values()), turns.grouping
    if least == 1:
        least = group_for_sources(settings.batch_size, batch_sizes, _shares(settings, accelerator))
    # Earlier releases gave our networks without BatchNorm groups of one sample, so such runs may need many devices.
    wanted = earlier_group if earlier_group and all(map(is_ours, turns.networks.values())) else settings.norm_group
    group = group_size_for(settings.batch_size, wanted, least)
    processes, rank = accelerator.num_processes, accelerator.process_index
    layout = Layout(settings.batch_size, group, processes, rank, settings.accumulation_steps, settings.exact)
    for size in batch_sizes:
        require_room_for_a_batch(size)
        layout.rows(size)  # refuses one that does not divide
    grouping.begin(layout, accelerator.device, accelerator, settings.compile)
    turns.rows_that_fit = inference_rows(settings, accelerator, group)
    sizes = " + ".join(str(len(groups) * group) for groups in layout.micro_batches[:16])
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    say(
        f"Batch of {layout.batch_size} on {layout.processes} {accelerator.device.type} process(es) in {precision}"
        f"{', exact' if layout.is_exact else ''}; "
        f"this one takes {sizes}{' + ...' if len(layout.micro_batches) > 16 else ''}."
    )
    if len(layout.micro_batches) < settings.accumulation_steps and not layout.is_exact:
        say(
            f"That is fewer than --accumulation-steps {settings.accumulation_steps}, because a group of "
            f"{group} can't be split. The run is the same."
        )
    return layout


def _shares(settings: RunSettings, accelerator: Accelerator) -> int:
    return accelerator.num_processes * (1 if settings.exact else settings.accumulation_steps)
