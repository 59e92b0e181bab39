"""Handing a network to Accelerate, with the adjustments that several players and exact resuming need."""

import warnings

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gan_common.processes import wait_patiently


def prepare(network: nn.Module, accelerator: Accelerator) -> nn.Module:
    if accelerator.mixed_precision == "fp16":
        accelerator.scaler = None  # one scale for all players would let D's overflow shrink G's
        accelerator.native_amp = True  # Accelerate would silently run float32 on a CPU
    wait_patiently()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*broadcast_buffers")  # its successor is not in every torch we support
        model = accelerator.prepare(network)
    if accelerator.num_processes > 1:
        for buffer in network.buffers():  # DDP sent the parameters, and is told to leave buffers alone
            torch.distributed.broadcast(buffer, 0)
        _settle_buckets(model, network)
    return model


def average_gradients(network: nn.Module) -> None:
    """What DDP does in a backward pass, for a turn that called parts of the network and so went round it."""
    gradients = [each.grad for each in network.parameters() if each.grad is not None]
    total = torch.cat([each.flatten() for each in gradients]) / torch.distributed.get_world_size()
    torch.distributed.all_reduce(total)
    for gradient, mean in zip(gradients, total.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(mean.view(gradient.shape))


def take_gradients(network: nn.Module) -> dict[int, Tensor]:
    """By the parameters' numbers. The network is left with none."""
    gradients = {}
    for number, parameter in enumerate(network.parameters()):
        if parameter.grad is not None:
            gradients[number], parameter.grad = parameter.grad, None
    return gradients


def give_gradients(network: nn.Module, gradients: dict[int, Tensor]) -> None:
    for number, parameter in enumerate(network.parameters()):
        parameter.grad = gradients.get(number)


def _settle_buckets(model: nn.Module, network: nn.Module) -> None:
    """DDP regroups gradients after its first backward pass, which changes how three or more ranks round their sums.

    A throwaway pass gets that over with, so that the first step of a launch is like any other.
    """
    own = vars(network).get("forward")
    vars(network)["forward"] = lambda _: sum(each.sum() for each in network.parameters() if each.requires_grad)
    try:
        model(None).backward()  # on a GPU, DDP needs an argument to move there
    finally:
        del vars(network)["forward"]
        vars(network).update({"forward": own} if own else {})
    network.zero_grad()
