"""Putting several groups through the networks at once, while each gets the draws and the BatchNorm it would get alone.

Nothing here has to be complete. A function that it does not know gives another result than the groups would, and
`Grouping` then finds that out and goes group by group.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import is_in_a_checkpoint
from gan_common.training.batch_norm import batch_norm_in_groups
from gan_common.training.context import PassContext, current_context
from gan_common.training.randomness import seed_of, seed_torch, set_torch_state, torch_state

Function = Callable[..., Any]

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
_FILLS = {Tensor.bernoulli_, Tensor.exponential_, Tensor.normal_, Tensor.random_, Tensor.uniform_}
_DRAWS = {
    torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like, torch.normal,
    torch.bernoulli, Tensor.bernoulli, torch.multinomial, Tensor.multinomial, torch.poisson, F.gumbel_softmax,
    F.scaled_dot_product_attention,
}  # fmt: skip
_SPECIAL = {*_DROPOUTS, *_FILLS, *_DRAWS, F.batch_norm, F.embedding}


class JointPass(TorchFunctionMode):
    """Sees every call of a torch function in one micro-batch."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.functions: list[Function] = []  # in the order of their calls
        self.numbers: list[float] = []  # that were among their arguments
        self.obstacle = ""  # what the pass did that can't be done for several groups at once
        self._device = device

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.note(function, args, kwargs)
        if function is torch.autograd.grad and not all(getattr(tensor, "requires_grad", True) for tensor in args[1]):
            raise UserError(
                "torch.autograd.grad was given an input that does not require grad. The other players are frozen in a "
                "turn, so their outputs don't.\nCall .requires_grad_() on a penalty's input before the network gets it."
            )
        if function in _SPECIAL and not self.obstacle and _depends_on_the_group(function, args, kwargs):
            context = current_context()
            if context is not None and context.group_count > 1 and not context.is_inference:
                try:
                    return self._for_groups(context, function, args, kwargs)
                except (RuntimeError, ValueError, TypeError, IndexError) as error:
                    self.obstacle = f"calls {function.__name__} in a way that groups can't share ({error!s:.80})"
        return function(*args, **kwargs)

    def note(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.functions.append(function)
        self.numbers += [value for value in (*args, *kwargs.values()) if isinstance(value, (int, float))]

    def _for_groups(self, context: PassContext, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor:
        count = context.group_count
        if is_in_a_checkpoint():
            raise ValueError("activation checkpointing would call it again")
        if function is F.embedding:
            raise ValueError("max_norm changes the rows that each group looks up")
        if function is F.batch_norm:
            return _batch_norm(count, *args, **kwargs)
        if function in _DROPOUTS:  # one product is less work for autograd than one for each group
            ones = torch.ones_like(args[0][: _rows_of_a_group(len(args[0]), count)])
            mask = torch.cat(self._draw(context, lambda _: function(ones, kwargs["p"])))
            return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
        if tensors := [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]:

            def for_one(group: int) -> Tensor:
                part = partial(_part_of, like=tensors[0], group=group, groups=count)
                return function(*map(part, args), **{name: part(value) for name, value in kwargs.items()})

            drawn = self._draw(context, for_one)
            return args[0] if function in _FILLS else torch.cat(drawn)
        args, size = _without_the_size(args, kwargs)
        kwargs = kwargs | {"size": (_rows_of_a_group(size[0] if size else 1, count), *size[1:])}
        whole = torch.cat(self._draw(context, lambda _: function(*args, **kwargs)))
        return whole.detach().requires_grad_() if whole.requires_grad else whole

    def _draw(self, context: PassContext, draw: Callable[[int], Tensor]) -> list[Tensor]:
        """Each group draws from torch's generators, where its last draw left them."""
        device, drawn = self._device, []
        outside = torch_state(device)
        try:
            for number, group in enumerate(context.groups):
                if group in context.generators:
                    set_torch_state(device, context.generators[group])
                else:
                    seed_torch(device, seed_of(*context.key_of(group)))
                drawn.append(draw(number))
                context.generators[group] = torch_state(device)
        finally:
            set_torch_state(device, outside)
        return drawn


def _depends_on_the_group(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    if function is F.embedding:
        return kwargs["max_norm"] is not None
    if function is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return kwargs.get("training", True) and kwargs.get("p") != 0 and kwargs.get("generator") is None


def _rows_of_a_group(rows: int, groups: int) -> int:
    if rows % groups:
        raise ValueError("it has no row for each sample")
    return rows // groups


def _part_of(value: Any, like: Tensor, group: int, groups: int) -> Any:
    """One group's rows of an argument that has as many as the first tensor."""
    rows = _rows_of_a_group(len(like), groups)
    is_alike = isinstance(value, Tensor) and (value.ndim, value.shape[:1]) == (like.ndim, like.shape[:1])
    return value.narrow(0, group * rows, rows) if is_alike else value


def _without_the_size(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Sequence[int]]:
    """The other arguments, and the size, of rand(2, 3), randint(9, (2, 3)) or normal(0, 1, size=(2, 3))."""
    if "size" in kwargs:
        return args, kwargs["size"]
    return (args[:-1], args[-1]) if isinstance(args[-1], Sequence) else ((), args)


def _batch_norm(groups: int, input: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
    rows = _rows_of_a_group(len(input), groups)
    output, moments = batch_norm_in_groups(input, rows, options["weight"], options["bias"], options["eps"], mean)
    for running, of_groups in zip((mean, variance), moments or (), strict=False):
        if running is not None:
            running.data.lerp_(of_groups.mean(0, dtype=running.dtype), options["momentum"])
    return output
