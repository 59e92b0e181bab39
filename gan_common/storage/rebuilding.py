"""Building a saved network again, and checking that it computes what the trained one did.

For a network of the user's own, the caller names the code. A saved file never does.
"""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gan_common import models
from gan_common._internal.digests import digest
from gan_common._internal.messages import UserError, first_line, some_of, warn
from gan_common._internal.private_names import buffer_slots, tree_leaves
from gan_common.models.parts import Rebuildable
from gan_common.training import attributes, signature
from gan_common.training.layers import group_size
from gan_common.training.networks import choose_memory_format, plain_copy
from gan_common.training.randomness import repeatable
from gan_common.training.signature import Signature, example

OwnNetwork = nn.Module | Callable[..., nn.Module] | str
"""A module, a class or function that builds one, or "FILE.py:NAME" of such a class or function."""

_NAME_THE_CODE = "Name the class or function that builds it: --network FILE.py:NAME, or network= in Python."
_VALUES_PER_OUTPUT = 48
_TOLERANCE = 1e-3  # of an output's largest value. Float32 on another machine differs by about 1e-6.


def rebuild(place: Path, description: dict[str, Any], weights: dict[str, Tensor], own: OwnNetwork | None) -> nn.Module:
    """The network in eval mode. `place` is where it was saved, for messages."""
    architecture = description["architecture"]
    if own is not None and not description["check"]:
        warn(f"{place} has no check, so nothing shows that this network computes what the trained one did.")
    with torch.random.fork_rng(devices=[]):
        if own is not None:
            network, title = _build_own_network(own, description)
            fix = "Build it as the script did. The run's code/ folder has the script and its modules as they ran."
        elif kind := _our_class(architecture):
            network, title = kind(**description["arguments"]), f"gan_common's {architecture}"
            fix = f"If the script changed that network, it is one of your own. {_NAME_THE_CODE}"
        else:
            raise UserError(f"{place} holds a {architecture}, which is not one of gan_common's.\n{_NAME_THE_CODE}")
    problem = load_weights(network, weights)
    attributes.watch(network)  # so that a further export has them too
    try:
        attributes.restore(network, description.get("attributes", {}), torch.device("cpu"))
    except AttributeError as error:
        problem = problem or f"it lacks a layer that the script set a value on ({first_line(error)})"
    if not problem and description["check"]:
        problem = _failure_of_check(network, description["signature"], description["check"])
    if problem:
        raise UserError(f"{title} is not the network in {place}: {problem}.\n{fix}")
    signature.attach(network, description["signature"])
    return choose_memory_format(network.eval())  # so that it rounds as in training


def load_weights(network: nn.Module, weights: dict[str, Tensor]) -> str | None:
    """Returns what keeps the weights from fitting, if anything."""
    for path, layer in network.named_modules():
        for key, buffer in list(buffer_slots(layer).items()):
            name = f"{path}.{key}" if path else key
            if name in weights and (buffer is None or not buffer.numel()):  # a forward pass has filled it
                setattr(layer, key, torch.empty_like(weights[name]))
    shapes = {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
    saved = {key: tuple(weight.shape) for key, weight in weights.items()}
    if misfits := [key for key in shapes | saved if shapes.get(key) != saved.get(key)]:
        return some_of([f"{key} is {shapes.get(key, 'absent')} and was {saved.get(key, 'absent')}" for key in misfits])
    network.load_state_dict(weights)
    return None


def arguments_of(network: nn.Module) -> dict[str, Any] | None:
    """What one of gan_common's networks was built with, and None for any other."""
    is_ours = _our_class(type(network).__name__) is type(network)
    return network.arguments if is_ours and isinstance(network, Rebuildable) else None


def signature_of_ours(arguments: dict[str, Any]) -> Signature:
    """How one of gan_common's networks is called."""
    if "latent_dim" not in arguments:
        size = arguments["image_size"]
        sides = [size, size] if isinstance(size, int) else size
        return {"args": [{"shape": [arguments["channels"], *sides], "dtype": "float"}], "kwargs": {}}
    args = [{"shape": [arguments["latent_dim"]], "dtype": "float", "noise": "normal"}]
    if arguments["classes"]:
        args.append({"shape": [], "dtype": "int64"})
    if arguments["embedding_dim"]:
        args.append({"shape": [arguments["embedding_dim"]], "dtype": "float"})
    return {"args": args, "kwargs": {}}


def _our_class(name: str) -> type[Rebuildable] | None:
    kind = getattr(models, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, Rebuildable) else None


def _build_own_network(network: OwnNetwork, description: dict[str, Any]) -> tuple[nn.Module, str]:
    """The network, and how it was made, for messages. A builder's parameters are filled in by name."""
    if isinstance(network, nn.Module):
        return network, type(network).__name__
    builder = _import(network) if isinstance(network, str) else network
    name = getattr(builder, "__name__", "the builder")
    recipe = description.get("recipe", {})
    known = {key: value for key, value in description["data"].items() if value is not None}
    known = recipe | known | (description["arguments"] or {})
    if known.get("classes"):
        known.setdefault("num_classes", len(known["classes"]))
    arguments = {}
    for key, parameter in inspect.signature(builder).parameters.items():
        if key in known:
            arguments[key] = known[key]
        elif key in ("cfg", "settings"):
            arguments[key] = SimpleNamespace(**recipe)
        elif parameter.default is parameter.empty and parameter.kind.name not in ("VAR_POSITIONAL", "VAR_KEYWORD"):
            raise UserError(
                f"{name} needs the argument {key}, and the export has no setting of that name.\n"
                f"Name a function that builds the network. It may take cfg, or any of: {some_of(sorted(known), 60)}."
            )
    built = builder(**arguments)
    if not isinstance(built, nn.Module):
        raise UserError(
            f"{name} returned a {type(built).__name__}. It must return the one nn.Module that was exported."
        )
    shown = ", ".join(key if key in ("cfg", "settings") else f"{key}={value!r:.40}" for key, value in arguments.items())
    return built, f"{name}({shown})"


def _import(file_and_name: str) -> Callable[..., nn.Module]:
    file, _, name = file_and_name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"--network {file_and_name} names no Python file. Write it as FILE.py:NAME.")
    spec = importlib.util.spec_from_file_location(f"network_{digest(str(path))}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when it runs as a script, so that it finds the modules beside it
    try:
        spec.loader.exec_module(module)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"Can't import {file}: {first_line(error)}. Check that `python {file}` can start.") from error
    finally:
        sys.path.remove(str(path.parent))
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise UserError(f"{file} has no class or function {name!r}. It defines: {some_of(defined, 20) or 'none'}.")
    return getattr(module, name)


def make_check(network: nn.Module, called_with: Signature) -> dict[str, Any] | None:
    """Some of the network's outputs on made-up inputs. None if they are not finite, so that nothing could match."""
    twin = _on_cpu(network)
    rows = max(group_size([twin]), 2)
    outputs = _outputs(twin, called_with, rows)
    is_usable = outputs and all(output.isfinite().all() for output in outputs)
    return {"rows": rows, "outputs": [output.tolist() for output in outputs]} if is_usable else None


def _failure_of_check(network: nn.Module, called_with: Signature, check: dict[str, Any]) -> str | None:
    try:
        outputs = _outputs(_on_cpu(network), called_with, check["rows"])
    except Exception as error:  # the user's forward() may raise anything
        return f"it fails on the inputs that the trained one took ({first_line(error)})"
    expected = list(map(torch.tensor, check["outputs"]))
    if list(map(len, outputs)) != list(map(len, expected)):
        return "it gives other kinds of output"
    for output, trained in zip(outputs, expected, strict=True):
        gap, scale = (output - trained).abs().max(), trained.abs().max()
        if not gap <= _TOLERANCE * scale:
            return f"its outputs are off by {gap:.2g}, where they reach {scale:.2g}"
    return None


def _on_cpu(network: nn.Module) -> nn.Module:
    return plain_copy(network).cpu().float().eval()


@torch.no_grad()
def _outputs(network: nn.Module, called_with: Signature, rows: int) -> list[Tensor]:
    args, kwargs = example(called_with, rows)
    with _float32(), repeatable(torch.device("cpu"), "check"):
        outputs = [leaf.flatten().float() for leaf in tree_leaves(network(*args, **kwargs)) if isinstance(leaf, Tensor)]
    # The stride is odd, so that the values do not all come from one column of an image.
    return [output[:: len(output) // _VALUES_PER_OUTPUT | 1][:_VALUES_PER_OUTPUT] for output in outputs if len(output)]


@contextmanager
def _float32() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)
