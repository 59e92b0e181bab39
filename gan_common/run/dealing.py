"""Whether a run's batch and networks can fit, and how the batch is cut into groups and dealt."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from gan_common.memory import require_memory
from gan_common.messages import UserError, say
from gan_common.settings.fields import RunSettings
from gan_common.training.conversion import group_size
from gan_common.training.layout import Layout, group_for_sources

_INFERENCE_ROWS_PER_TRAINING_ROW = 4  # a pass without gradients keeps no activations
_BYTES_PER_WEIGHT = 16  # itself, its gradient and Adam's two moments
_BYTES_PER_SAMPLE = 64  # every process draws the whole global batch's indices and noise


def inference_rows(settings: RunSettings, accelerator: Accelerator, group: int = 1) -> int:
    """How many samples can be evaluated at once in about the memory that training takes."""
    groups = math.ceil(settings.batch_size / (group * accelerator.num_processes * settings.accumulation_steps))
    return _INFERENCE_ROWS_PER_TRAINING_ROW * groups * group


def require_a_possible_batch(settings: RunSettings, accelerator: Accelerator, values_per_sample: int = 0) -> None:
    what, fix = f"A batch of {settings.batch_size:,}", "Use a smaller --batch-size."
    require_memory(settings.batch_size * _BYTES_PER_SAMPLE, what, fix)
    require_memory(
        4 * values_per_sample * settings.batch_size / accelerator.num_processes, what, fix, accelerator.device
    )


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
    has_groups = any(isinstance(layer, _BatchNorm) and layer.training for layer in layers)
    Layout(settings.batch_size, settings.norm_group if has_groups else 1, accelerator.num_processes)  # it checks itself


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
