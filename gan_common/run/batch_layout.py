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
from gan_common.training.exact import ExactSum
from gan_common.training.layers import group_size
from gan_common.training.layout import Layout, divisors
from gan_common.training.networks import is_ours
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
    weights = sum(parameter.numel() for layer in layers for parameter in layer.parameters(recurse=False))
    require_memory(_BYTES_PER_WEIGHT * weights, f"Training networks of {weights:,} weights", fix, accelerator.device)
    has_groups = any(isinstance(layer, BatchNorm) and layer.training for layer in layers)
    group = settings.norm_group if has_groups else 1
    _require_possible(Layout(settings.batch_size, group, accelerator.num_processes))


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
    _require_possible(layout)
    for size in batch_sizes:
        require_room_for_a_batch(size)
        layout.rows(size)  # refuses one that does not divide
    grouping.layout, grouping.is_compiled = layout, settings.compile
    if settings.exact:
        grouping.kind_of_sum = ExactSum
    turns.rows_that_fit = inference_rows(settings, accelerator, group)
    sizes = " + ".join(str(len(groups) * group) for groups in layout.micro_batches[:16])
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    say(
        f"Batch of {layout.batch_size} on {layout.processes} {accelerator.device.type} process(es) in {precision}"
        f"{', exact' if layout.is_exact else ''}; "
        f"this one takes {sizes}{' + ...' if len(layout.micro_batches) > 16 else ''}."
    )
    layout.say_if_accumulation_is_limited()
    return layout


def _require_possible(layout: Layout) -> None:
    layout.require_whole_groups()
    layout.require_a_group_for_each_process()


def _shares(settings: RunSettings, accelerator: Accelerator) -> int:
    return accelerator.num_processes * (1 if settings.exact else settings.accumulation_steps)


def group_size_for(batch_size: int, norm_group: int, least: int) -> int:
    """`norm_group`, or the nearest smaller number that divides the batch. It is a multiple of `least`."""
    sizes = [size for size in divisors(batch_size) if size % least == 0 and size <= norm_group] or [least]
    # Of a batch of 12, minibatch standard deviation takes groups of 4 and fails on groups of 6.
    return norm_group // 2 if norm_group not in sizes and norm_group / 2 in sizes else sizes[-1]


def group_for_sources(batch_size: int, source_sizes: Sequence[int], shares: int) -> int:
    """The smallest group of the main batch that can be joined by an equal part of each source's batch."""
    groups = math.gcd(batch_size, *source_sizes)
    if groups < min(shares, batch_size):
        unit = next(count for count in divisors(batch_size) if count >= min(shares, batch_size))
        fitting = " ".join(str(max(round(size / unit), 1) * unit) for size in source_sizes)
        raise UserError(
            f"A batch of {batch_size} with source batches of {' '.join(map(str, source_sizes))} divides into only "
            f"{groups} equal group(s), and this layout has {shares} shares to fill.\n"
            f"Use source batch sizes such as {fitting}, or fewer processes and accumulation steps."
        )
    return batch_size // groups
