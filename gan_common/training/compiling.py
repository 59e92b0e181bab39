"""torch.compile for a player's network, except where it would be wrong."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.messages import say
from gan_common._internal.private_names import compile_in_place, innermost_mode, tree_leaves, undo_compile
from gan_common.training.joint_pass import JointPass
from gan_common.training.layers import KeyedDropout, KeyedNoise

# All players' networks may share one compiled function, with a variant for each shape, frozen and learning.
_MOST_VARIANTS = 64


class Compiled:
    """Compiles in place, so that checkpoints and exports see the plain module, and copies of it are eager."""

    def __init__(self, name: str, network: nn.Module, cuda_graphs: bool) -> None:
        self._name, self._network, self._has_said = name, network, False
        if any(map(_draws, network.modules())):
            say(f"{name} stays eager: its dropout or noise is keyed by place in the batch, which can't be compiled.")
            self._has_said = True
            return
        compile_in_place(
            network, _MOST_VARIANTS, _out_of_sight, dynamic=False, mode="reduce-overhead" if cuda_graphs else None
        )
        say(f"{name} is compiled{', with CUDA graphs' if cuda_graphs else ''}. The first steps take a while.")

    def stop(self) -> None:
        undo_compile(self._network)

    def while_learning(self, inputs: Any) -> AbstractContextManager[Any]:
        """An input that requires grad is how a gradient penalty looks, and compiled graphs have no double backward."""
        if not any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(inputs)):
            return nullcontext()
        if not self._has_said:
            say(f"{self._name} stays eager where its input requires grad: a gradient penalty can't be compiled.")
            self._has_said = True
        return torch.compiler.set_stance("force_eager")


def _draws(layer: nn.Module) -> bool:
    return isinstance(layer, KeyedNoise) or (isinstance(layer, KeyedDropout) and layer.training and layer.p > 0)


def _out_of_sight(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Compiled code runs outside the mode, which the compiler would trace too. It counts as one function."""
    joint = innermost_mode()
    if not isinstance(joint, JointPass):
        return call(*args, **kwargs)
    joint.note(call, args, kwargs)
    joint.__exit__(None, None, None)
    try:
        return call(*args, **kwargs)
    finally:
        joint.__enter__()
