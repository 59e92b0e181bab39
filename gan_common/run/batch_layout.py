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
from gan_common.training.conversion import group_size, plain_batch_norms
from gan_common.training.layout import Layout, group_for_sources, pieces_for
from gan_common.training.turns import INFERENCE_ROWS_PER_TRAINING_ROW, Turns

_BYTES_PER_WEIGHT = 16  # itself, its gradient and Adam's two moments


def inference_rows(settings: RunSettings, accelerator: Accelerator, group: int = 1) -> int:
    """How many samples can be evaluated at once in about the memory that training takes."""
    groups = math.ceil(settings.batch_size / (group * (_pieces(settings, group) or _shares(settings, accelerator))))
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
    Layout(settings.batch_size, group, accelerator.num_processes, pieces=_pieces(settings, group))  # it checks itself


def choose_layout(settings: RunSettings, accelerator: Accelerator, turns: Turns, batch_sizes: Sequence[int]) -> Layout:
    group, grouping = group_size(turns.networks.values()), turns.grouping
    if group == 1:
        group = group_for_sources(settings.batch_size, batch_sizes, _shares(settings, accelerator))
    layout = Layout(
        settings.batch_size,
        group,
        accelerator.num_processes,
        accelerator.process_index,
        settings.accumulation_steps,
        _pieces(settings, group),
        settings.norm_group,
    )
    for size in batch_sizes:
        require_room_for_a_batch(size)
        layout.rows(size)  # refuses one that does not divide
    grouping.begin(layout, accelerator.device)
    grouping.is_compiled = settings.compile
    turns.rows_that_fit = inference_rows(settings, accelerator, group)
    if grouping.unknown:  # they may draw only in eval mode, so they too get the same number of rows on most layouts
        turns.rows_that_fit = min(
            turns.rows_that_fit, INFERENCE_ROWS_PER_TRAINING_ROW * max(settings.norm_group, group)
        )
    if norms := [path for name, network in turns.networks.items() for path in plain_batch_norms(name, network)]:
        grouping.switch(f"{norms[0]} is a BatchNorm that layout_safe() has not converted")
    layout = grouping.layout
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
            f"{layout.unit_size} can't be split. The run is the same."
        )
    return layout


def _shares(settings: RunSettings, accelerator: Accelerator) -> int:
    return accelerator.num_processes * (1 if settings.exact else settings.accumulation_steps)


def _pieces(settings: RunSettings, group: int) -> int:
    """0 unless the run is exact."""
    return max(pieces_for(settings.batch_size, group, settings.norm_group), 1) if settings.exact else 0
