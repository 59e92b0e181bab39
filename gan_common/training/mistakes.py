"""The ways in which a hand-written loop or network breaks the rules, and what to say about each."""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from gan_common.messages import UserError, first_line, is_out_of_memory, some_of, warn
from gan_common.training.compiling import is_compilers
from gan_common.training.conversion import needs_converting
from gan_common.training.game import Game, Turn
from gan_common.training.layout import Layout


def check_parts(network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    title, own = type(network).__name__, set(network.parameters())
    if isinstance(optimizer, AcceleratedOptimizer) or isinstance(network, nn.parallel.DistributedDataParallel):
        raise UserError("A Player prepares its own network and optimizer. Leave out accelerator.prepare().")
    if any(each not in own for group in optimizer.param_groups for each in group["params"]):
        raise UserError(
            f"The optimizer given with {title} holds parameters of another network. "
            "Build it from this network's parameters, and join modules that learn together in one nn.Module."
        )
    if needs_converting(network):
        warn(
            f"{title} has plain BatchNorm, dropout or spectral norm, so the run depends on the layout. "
            "Pass it through layout_safe() first."
        )


def check_backward(turn: Turn, loss: Tensor, model: nn.Module, accelerator: Accelerator) -> None:
    if loss.numel() != 1:
        raise UserError(f"{turn.name}'s loss has the shape {tuple(loss.shape)}. Give backward() its .mean().")
    if turn.finished != turn.started - 1:
        raise UserError(
            f"Each micro-batch of {turn.name}'s turn needs exactly one backward(). Add penalties to the loss."
        )
    is_exact = turn.batch.layout.is_exact  # then `.grad` holds one micro-batch's gradient, and DDP is not used
    if turn.finished and not is_exact and all(each.grad is None for each in model.parameters()):
        raise UserError(f"{turn.name}'s gradient was cleared between two micro-batches. Remove the zero_grad() call.")
    syncs = is_exact or turn.started == turn.length
    if accelerator.step != turn.started or getattr(model, "require_backward_grad_sync", syncs) != syncs:
        raise UserError(
            f"Run each micro-batch of {turn.name}'s turn, forward and backward, inside one "
            f"`with accelerator.accumulate({turn.name}.model)`."
        )


def check_finished(turn: Turn) -> None:
    if turn.finished != turn.length:
        raise UserError(
            f"{turn.name}'s turn ended after {turn.finished} of {turn.length} micro-batches, so it did not step. "
            f"Loop over all of them and call {turn.name}.backward() in each."
        )


def check_gradients(turn: Turn, network: nn.Module) -> None:
    trainable = {name: each for name, each in network.named_parameters() if each.requires_grad}
    unused = [name for name, parameter in trainable.items() if parameter.grad is None]
    if len(unused) == len(trainable) or (unused and turn.through_ddp):
        raise UserError(
            f"{turn.name}'s loss does not depend on {some_of(unused, 12)}. DDP would wait for these gradients.\n"
            "Use the parameters in the loss, or call requires_grad_(False) on them."
        )


@contextmanager
def explained(name: str, layout: Layout, is_compiled: bool) -> Iterator[None]:
    """Turn the errors of a turn that have a known fix into a message."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(f"Out of memory in {name}'s turn. {layout.memory_advice()}") from error
        if is_compiled and is_compilers(error):
            raise UserError(f"Compiling failed: {first_line(error)}\nThe run is the same without --compile.") from error
        if layout.is_exact and "does not have a deterministic implementation" in str(error):
            raise UserError(
                f"{name}'s turn can't be exact on this device, because torch has no repeatable kernel for "
                f"{str(error).split()[0]}.\nReplace that operation, or leave out --exact."
            ) from error
        if "view size is not compatible" in str(error):
            raise RuntimeError(
                f"{error}\nIf the tensor is channels-last, give its Player channels_last=False, and don't convert the "
                "network to that format yourself."
            ) from error
        raise


@contextmanager
def watched(game: Game, turn: Turn, accelerator: Accelerator) -> Iterator[None]:
    """Around a player's first turn, up to its update: name what would make the run depend on the layout."""
    is_exact = turn.batch.layout.is_exact
    state_before, generators_before = _layer_state(game, is_exact), global_generators(accelerator.device)
    # What a pass leaves on a layer for later, such as an attention map to plot, was not there at first.
    game.first_state = game.first_state or set(state_before)
    state_before = {key: value for key, value in state_before.items() if key in game.first_state}
    yield
    state = _layer_state(game, is_exact)
    changed: dict[tuple[str, str], list[str]] = defaultdict(list)  # by player and kind of layer
    for (path, kind), value in state_before.items():
        if _has_changed(value, state.get((path, kind))):
            changed[path.partition(".")[0], kind].append(path)
    if examples := [
        f"{paths[0]} ({kind})" for (player, kind), paths in changed.items() if (player, kind) not in game.named
    ]:
        game.named.update(changed)
        _object(
            f"{some_of(examples, 6)} changed in a forward pass, as other layers of the same kind may. That happens "
            "once for each micro-batch on each process, so the run depends on the layout.\n"
            "Use torch's own layer through layout_safe(), or update the state after the turn, from batch.mean().",
            is_exact,
        )
    if global_generators(accelerator.device) != generators_before:
        _object(
            "A turn drew from a global random generator, so the run depends on the layout and won't "
            "resume exactly.\nDraw in step.batch(), or inside a network with KeyedNoise or nn.Dropout. "
            "check_layout.py names the layer.",
            is_exact,
        )
    if accelerator.mixed_precision != "no" and not turn.was_called:
        warn(f"{turn.name} was not called in its own turn. Parts of it that are called directly run in float32.")


def _object(message: str, is_exact: bool) -> None:
    if is_exact:
        raise UserError(f"{message}\nTo train as it is, leave out --exact.")
    warn(message, once=True)


def global_generators(device: torch.device) -> list[Any]:
    """The states of the generators that unkeyed draws use, in a form that compares."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    _, numpy_keys, *numpy_position = np.random.get_state()
    return [*(each.numpy().tobytes() for each in states), list(numpy_keys), numpy_position, random.getstate()]


def _layer_state(game: Game, with_norms: bool) -> dict[tuple[str, str], Any]:
    """A copy of every layer's parameters, buffers and numbers, by their path and the layer's class."""
    state = {}
    for player, network in game.networks.items():
        for path, layer in network.named_modules(prefix=player):
            if isinstance(layer, _NormBase) and not with_norms:  # layout_safe has named any that it could not convert
                continue
            values = dict([*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)])
            for key, value in (vars(layer) | values).items():
                is_derived = f"{key}_v" in values  # weight_norm and spectral_norm recompute `weight` in every pass
                if isinstance(value, Tensor | int | float) and key != "training" and not is_derived:
                    copy = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
                    state[f"{path}.{key}", type(layer).__name__] = copy
    return state


def _has_changed(before: Any, after: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        return not torch.equal(before.nan_to_num(), after.nan_to_num())
    return type(before) is not type(after) or repr(before) != repr(after)
