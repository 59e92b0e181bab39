"""What a network was called with in training: shapes and kinds, never values. Its export says so, as JSON.

    {"args": [{"shape": [100], "dtype": "float", "noise": "normal"}, {"shape": [], "dtype": "int64"}], "kwargs": {}}

A shape leaves out the batch. An argument may also be {"list": [...]} or, for a plain constant, {"value": ...}.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.private_names import tree_map
from gan_common.training.batch import Batch
from gan_common.training.context import current_context
from gan_common.training.step import DrawnBatch
from gan_common.training.streams import keyed_rng

Signature = dict[str, Any]

_ATTRIBUTE = "gan_common_signature"  # on the module itself, so that it goes wherever a copy of the network goes


def of(network: nn.Module) -> Signature | None:
    return vars(network).get(_ATTRIBUTE)


def of_parts(network: nn.Module) -> dict[str, Signature]:
    """The network's own, under "", and those of its parts by name."""
    return {name: found for name, layer in network.named_modules() if (found := of(layer))}


def attach(network: nn.Module, signature: Signature | None) -> None:
    if signature is not None:
        vars(network)[_ATTRIBUTE] = signature


def remember(network: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], batch: Batch | None = None) -> None:
    """Keep the first call's, with the constants that such a call had last: a growing network's stage changes."""
    if _ATTRIBUTE not in vars(network):
        vars(network)[_ATTRIBUTE] = describe(args, kwargs, batch)
        return
    known, context = of(network), current_context()
    has_constants = any(isinstance(value, int | float) for value in (*args, *kwargs.values()))
    if known and has_constants and context and context.groups.start == 0:  # which is the same group on every layout
        latest = describe(args, kwargs, batch)
        if latest and _without_numbers(latest) == _without_numbers(known):
            attach(network, latest)


def _without_numbers(signature: Signature) -> Signature:
    return tree_map(lambda leaf: 0 if type(leaf) in (int, float) else leaf, signature)


@contextmanager
def remembering_parts(networks: Iterable[nn.Module], batch: Batch) -> Iterator[None]:
    """A module that holds two generators is trained as one and exported as two."""
    with ExitStack() as hooks:
        for network in networks:
            if isinstance(network, nn.Sequential):  # its parts are layers, which nobody exports
                continue
            for part in _parts(network):
                hooks.enter_context(part.register_forward_pre_hook(partial(remember, batch=batch), with_kwargs=True))
        yield


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _parts(child) if isinstance(child, nn.ModuleDict | nn.ModuleList) else [child]


def describe(args: Sequence[Any], kwargs: Mapping[str, Any], batch: Batch | None = None) -> Signature | None:
    """None if an argument is of a kind that can't be made again."""

    def argument(value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor) and value.ndim:
            dtype = "float" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
            noise = batch.noise_behind(value) if isinstance(batch, DrawnBatch) else None
            return {"shape": list(value.shape[1:]), "dtype": dtype} | ({"noise": noise.distribution} if noise else {})
        if isinstance(value, list | tuple):
            return {"list": [argument(item) for item in value]}
        if isinstance(value, int | float | str | None):
            return {"value": value}
        raise TypeError

    try:
        return {"args": list(map(argument, args)), "kwargs": {name: argument(given) for name, given in kwargs.items()}}
    except TypeError:
        return None


def tensors_in(args: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The arguments that a caller must supply, in order: lists are opened, and constants are left out."""
    found = []
    for argument in args:
        if "list" in argument:
            found += tensors_in(argument["list"])
        elif "value" not in argument:
            found.append(argument)
    return found


def generate(network: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """A generator's images. If it gives a tuple or a dict, they are the first element.

    Args:
        network: The generator, or a copy of it.
        inputs: Its tensor arguments, in order. If in training it also took constants, or took tensors in a list, as in
            `G(z, None)`, `G(z, stage=3)` or `G([z])`, it is called in the same way.
    """
    signature, remaining = of(network) or {"args": [], "kwargs": {}}, iter(inputs)

    def argument(described: dict[str, Any]) -> Any:
        if "list" in described:
            return [argument(item) for item in described["list"]]
        return next(remaining) if "shape" in described else described["value"]

    if len(tensors_in(signature["args"])) == len(inputs):
        constants = {name: given["value"] for name, given in signature["kwargs"].items() if "value" in given}
        output = network(*map(argument, signature["args"]), **constants)
    else:
        output = network(*inputs)
    if isinstance(output, Mapping):
        return next(iter(output.values()))
    return output[0] if isinstance(output, list | tuple) else output


def example(signature: Signature, rows: int) -> tuple[list[Any], dict[str, Any]]:
    """Made-up arguments that fit, the same on every machine. Whole numbers are 0, which every embedding has."""
    rng = keyed_rng("example")

    def argument(described: dict[str, Any]) -> Any:
        match described:
            case {"list": items}:
                return [argument(item) for item in items]
            case {"shape": shape, "dtype": "float"}:
                return torch.tensor(rng.uniform(-1, 1, (rows, *shape)), dtype=torch.float32)
            case {"shape": shape, "dtype": name}:
                return torch.zeros(rows, *shape, dtype=getattr(torch, name))
        return described["value"]

    return list(map(argument, signature["args"])), {
        name: argument(given) for name, given in signature["kwargs"].items()
    }
