"""A CUDA graph on a CPU. It notes a block's operators, leaves no value changed, and repeats them on their tensors."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class GraphStandIn(TorchDispatchMode):
    replays = 0

    @staticmethod
    def can_serve(device):
        return True

    def __init__(self, stream, earlier):
        super().__init__()
        self._calls, self._overwritten, self._is_paused = [], [], False

    @contextmanager
    def recording(self):
        try:
            with self:
                yield
        finally:
            for tensor, values in reversed(self._overwritten):
                tensor.data.copy_(values)

    @contextmanager
    def paused(self):
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    @torch.no_grad()
    def replay(self):
        GraphStandIn.replays += 1
        for operator, args, kwargs, outputs in self._calls:
            for output, value in zip(outputs, _tensors(operator(*args, **kwargs)), strict=True):
                output.copy_(value)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_kernel = (
            operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags
        )
        if self._is_paused or not is_kernel or "empty" in operator.__name__:
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        arguments = operator._schema.arguments
        given = dict(zip([argument.name for argument in arguments], args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in arguments if argument.is_write]
        self._overwritten += [(tensor, tensor.clone()) for tensor in _tensors(written)]
        result = operator(*args, **kwargs)
        self._calls.append(
            (operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs)), _tensors(result))
        )
        return result


def _tensors(values):
    return [leaf.detach() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
