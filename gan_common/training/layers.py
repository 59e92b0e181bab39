"""Forms of BatchNorm, dropout and noise that need fewer operations, and `layout_safe`, which puts them in.

They keep the plain layers' keys, and give each sample the same result on any layout.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gan_common._internal.messages import UserError, say, words
from gan_common._internal.noise import GaussianNoise
from gan_common._internal.private_names import (
    BatchNorm,
    BatchNormOfAnyShape,
    Dropout,
    is_in_a_checkpoint,
    is_in_backward,
    tree_map,
)
from gan_common.training.batch_norm import Moments, batch_norm_in_groups
from gan_common.training.context import PassContext, current_context
from gan_common.training.networks import is_ours
from gan_common.training.player import Player
from gan_common.training.randomness import seed_of
from gan_common.training.recording import anew_in_each_step
from gan_common.training.spectral import hold_spectral_norms

_NUMBERS_IN_A_DRAW = 2**18  # on a GPU, small groups share a draw, because each draw is a launch


_TRAIN_MODE = "{} ran in train mode {}. Use the copy that player.for_inference() gives, or call .eval() first."

Network = TypeVar("Network", bound=nn.Module)


class GroupedBatchNorm(BatchNorm):
    """Normalises each run of `group_size` samples by itself (ghost batch norm, Hoffer et al. 2017).

    A forward pass leaves the running statistics alone, because they would depend on which groups a process saw.
    It records its groups' statistics, and `RunningStatistics` applies those of all processes once per turn.
    """

    group_size: int
    recorded: list[Moments] | None = None  # a list while its player is learning

    @property
    def uses_batch_statistics(self) -> bool:
        return self.training or self.running_mean is None

    @property
    def samples_per_group(self) -> int:
        return self.group_size if self.uses_batch_statistics else 1

    def forward(self, input: Tensor) -> Tensor:
        if not self.uses_batch_statistics:
            return super().forward(input)
        context = current_context()
        if context is not None and context.is_inference and self.running_mean is not None:
            raise UserError(_TRAIN_MODE.format("BatchNorm", "in an evaluation"))
        rows = self._rows_per_group(len(input), context)
        recorded = self.recorded if context is not None and context.learns else None
        like = None if recorded is None else self.running_mean
        output, moments = batch_norm_in_groups(input, rows, self.weight, self.bias, self.eps, like)
        if moments and recorded is not None:
            recorded.append(moments)
        return output

    def _rows_per_group(self, rows: int, context: PassContext | None) -> int:
        if context is None or context.is_inference:
            return self.group_size
        if context.group_size % self.group_size:
            raise UserError(
                "A BatchNorm layer that no tracked player held in train mode at step 1 is using batch statistics. "
                f"If it should learn, pass its player to {words().track}. If not, call .eval() on it."
            )
        # A source with a batch size of its own may put fewer samples into a group.
        in_group = rows // context.group_count
        return self.group_size if in_group % self.group_size == 0 else in_group

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"


class KeyedDropout(Dropout):
    """Draws each group's mask from that group's place in the global batch."""

    whole_channels = True

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        context = current_context()
        if context is None or context.is_inference:
            raise UserError(_TRAIN_MODE.format("Dropout", "outside a turn"))
        sample_shape = (input.shape[1], *[1] * (input.ndim - 2)) if self.whole_channels else input.shape[1:]
        kept = input * (_keyed(torch.rand, input, tuple(sample_shape), context) >= self.p)
        return kept / (1 - self.p) if self.p < 1 else kept


class KeyedNoise(nn.Module):
    """`torch.randn_like` as a layer, for noise inside a network. Each sample gets the same noise on any layout.

    Evaluators and `sample.py` seed it too. Anywhere else it is `torch.randn_like` itself.
    """

    def forward(self, like: Tensor) -> Tensor:
        """Standard normal noise.

        Args:
            like: A tensor with the shape, dtype and device that the noise should have, and a row for each sample.
        """
        context = current_context()
        if context is None:
            return torch.randn(like.shape, dtype=like.dtype, device=like.device)
        return _keyed(torch.randn, like, tuple(like.shape[1:]), context).to(like.dtype)


def _keyed(draw: Callable[..., Tensor], input: Tensor, sample_shape: tuple[int, ...], context: PassContext) -> Tensor:
    """Random numbers for each row of `input`, seeded by its group and by the order of such calls in the pass."""
    if not _can_key(input, context):
        return draw((len(input), *sample_shape), dtype=torch.float32, device=input.device)
    rows, groups = len(input) // len(context.groups), context.groups
    together = 1 if input.is_cpu else max(_NUMBERS_IN_A_DRAW // max(rows * math.prod(sample_shape), 1), 1)
    (seed, step, *place), call, device = context.key, next(context.random_calls), input.device

    def numbers_of(step: int) -> Tensor:
        shape, generator, drawn = (together * rows, *sample_shape), torch.Generator(device), []
        for first in range(groups.start - groups.start % together, groups.stop, together):
            generator.manual_seed(seed_of(seed, step, *place, call, first))
            numbers = draw(shape, generator=generator, dtype=torch.float32, device=device)
            drawn.append(numbers[max(groups.start - first, 0) * rows : (groups.stop - first) * rows])
        return torch.cat(drawn) if len(drawn) > 1 else drawn[0]

    return anew_in_each_step(numbers_of, step)


def _can_key(input: Tensor, context: PassContext) -> bool:
    """Whether a draw for each row can be keyed by its sample's place. If not, draw from the global generator.

    The rows of a torch.cat are not the micro-batch's samples, and activation checkpointing would draw anew.
    """
    if is_in_a_checkpoint():
        return False
    if is_in_backward():
        raise UserError(
            "Dropout or KeyedNoise ran again in a backward pass, and would draw other numbers than before.\n"
            "Use torch.utils.checkpoint, or leave out layout_safe() and use torch.randn_like."
        )
    return len(input) in map(len, context.tensors)


class GroupedBatchNorm1d(GroupedBatchNorm, nn.BatchNorm1d): ...


class GroupedBatchNorm2d(GroupedBatchNorm, nn.BatchNorm2d): ...


class GroupedBatchNorm3d(GroupedBatchNorm, nn.BatchNorm3d): ...


class GroupedBatchNormNd(GroupedBatchNorm, BatchNormOfAnyShape): ...


class KeyedElementDropout(KeyedDropout, nn.Dropout):
    whole_channels = False


class KeyedDropout1d(KeyedDropout, nn.Dropout1d): ...


class KeyedDropout2d(KeyedDropout, nn.Dropout2d): ...


class KeyedDropout3d(KeyedDropout, nn.Dropout3d): ...


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: GroupedBatchNorm1d,
    nn.BatchNorm2d: GroupedBatchNorm2d,
    nn.BatchNorm3d: GroupedBatchNorm3d,
    nn.SyncBatchNorm: GroupedBatchNormNd,
    nn.Dropout: KeyedElementDropout,
    nn.Dropout1d: KeyedDropout1d,
    nn.Dropout2d: KeyedDropout2d,
    nn.Dropout3d: KeyedDropout3d,
    GaussianNoise: KeyedNoise,
}


def layout_safe(network: Network, norm_group: int) -> Network:
    """Replace a network's BatchNorm, dropout and spectral norm by quicker forms, in place, and return it.

    A run keeps its promise without it. It saves operations, and BatchNorm's running statistics and spectral norm's
    vectors then move once per update. It prints what it changed. The `state_dict` keeps its keys.

    Args:
        network: A module of plain PyTorch layers.
        norm_group: How many consecutive samples share BatchNorm's statistics: the setting `norm_group`.
    """
    changes: Counter[str] = Counter()
    for layer in network.modules():
        if type(layer) in REPLACEMENTS:
            layer.__class__ = REPLACEMENTS[type(layer)]
            if isinstance(layer, GroupedBatchNorm):
                layer.group_size = norm_group
                change = f"BatchNorm in groups of {norm_group}" if layer.uses_batch_statistics else "frozen BatchNorm"
            else:
                change = f"{'noise' if isinstance(layer, KeyedNoise) else 'dropout'} keyed by place in the batch"
            changes[change] += 1
    if held := hold_spectral_norms(network):
        changes["spectral norm iterated once per update"] = held
    if changes:
        say(f"{type(network).__name__}: " + ", ".join(f"{count} x {change}" for change, count in changes.items()))
    return network


def group_size(networks: Iterable[nn.Module]) -> int:
    """The fewest samples that must stay together for these networks. A user's layer may have a say too."""
    return math.lcm(*(getattr(layer, "samples_per_group", 1) for network in networks for layer in network.modules()))


def in_one_call(player: Player, first: Any, second: Any, *conditions: Tensor) -> tuple[Tensor, Tensor]:
    """`player(first, *conditions), player(second, *conditions)`, such as D's logits on real and on generated images.

    One of our own networks takes both at once, which halves its operations. Any other might mix the two, or draw
    other numbers, and is called twice.

    Args:
        player: The player of a network that gives one tensor.
        first: A tensor, or a list of tensors, with a row for each sample.
        second: The same, with as many rows.
        conditions: Further arguments that both get.
    """
    network, grouping = player.network, player.turns.grouping
    draws = any(isinstance(layer, Dropout | KeyedNoise | GaussianNoise) for layer in network.modules())
    if draws or not is_ours(network) or network in grouping.unknown.values():
        return player(first, *conditions), player(second, *conditions)
    joined = tree_map(lambda *parts: torch.cat(parts), (first, *conditions), (second, *conditions))
    return player(*joined).chunk(2)
