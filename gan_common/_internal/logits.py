"""Telling logits from probabilities by how they were computed, which needs no value from the device."""

import re
from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node

from gan_common._internal.messages import UserError

# Operations that leave a probability looking like one, apart from its sign.
_REARRANGING = re.compile(
    "(Unsafe)?View|Reshape|(Un)?[Ss]queeze|ToCopy|Clone|Alias|Select|Slice|Split|Unbind|Permute|Neg|Mean|.*AvgPool"
)
_TAKING_LOGITS = re.compile("Softplus|LogSigmoid|BinaryCrossEntropyWithLogits")


def require_logits(*outputs: Tensor) -> None:
    for output in outputs:
        _refuse_a_sigmoid(output.grad_fn)


def require_logits_within(loss: Tensor) -> None:
    """For a loss that is written by hand: no operation that applies a sigmoid itself may be given one's output."""
    for node in _graph(loss.grad_fn):
        if _TAKING_LOGITS.match(node.name()):
            _refuse_a_sigmoid(node.next_functions[0][0])


def _refuse_a_sigmoid(node: Node | None) -> None:
    while node is not None and _REARRANGING.match(node.name()):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid"):
        raise UserError(
            "A loss that takes logits was given the output of a sigmoid, so the run would train badly with "
            "normal-looking losses.\nRemove the sigmoid at the end of the discriminator. The loss applies its own, "
            "which does not saturate."
        )


def _graph(root: Node | None) -> Iterator[Node]:
    waiting, seen = [root], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node
