"""A model as one file that runs without this package: ONNX, or the .pt2 of torch.export."""

import io
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from gan_common._internal.display import waiting
from gan_common._internal.files import write_new
from gan_common._internal.messages import UserError, first_line, say
from gan_common.storage.rebuilding import signature_of_ours
from gan_common.trained.inputs import classes_of
from gan_common.trained.model import TrainedModel
from gan_common.training import generate
from gan_common.training.networks import plain_copy
from gan_common.training.randomness import repeatable
from gan_common.training.signature import tensors_in

_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 5)
_TOLERANCE = 1e-3  # of the output's largest value
_ATTEMPTS = 3  # the median counts, because rounding can flip a near tie, such as the choice between two codes
_CPU = torch.device("cpu")

_Function = Callable[..., Tensor]
_Inputs = dict[str, dict[str, Any]]  # by name, each as a signature describes it


@dataclass(kw_only=True)
class PortableSettings:
    """Which file to write."""

    output: Path
    """A new file."""
    format: Literal["onnx", "pt2"] | None = None
    """onnx for ONNX Runtime and others, or pt2 for torch.export.load. By default, the ending of --output says."""
    image_size: int | tuple[int, int] | None = None
    """For a network that takes images: their side, or their height and width. By default, as in training."""


class _OneOutput(nn.Module):
    """Takes only tensors, and gives only the images or the logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        return generate(self.network, inputs)


@torch.no_grad()
def write_portable(model: TrainedModel, settings: PortableSettings) -> None:
    """Write a file that takes any batch size, once it has been loaded again and has matched the network.

    Args:
        model: Any trained model.
        settings: Which file to write.
    """
    output, format = settings.output.expanduser(), _format_of(settings)
    if os.path.lexists(output):
        raise UserError(f"{output} exists already. Choose another --output.")
    model.refuse_inside_data(output, "--output")
    inputs, classes = _inputs_of(model, settings.image_size), classes_of(model.config)
    takes = " and ".join(f"{name} ({_shape_text(described['shape'])})" for name, described in inputs.items())
    facts = {key: model.config[key] for key in ("architecture", "step")} | {"inputs": inputs, "classes": classes}
    network = _OneOutput(plain_copy(model.network)).to(_CPU, torch.float32).eval()
    for weight in network.parameters():
        weight.data = weight.data.contiguous()  # a .pt2 file can't hold channels-last weights

    def example(batch: int, attempt: int = 0) -> tuple[Tensor, ...]:
        with repeatable(_CPU, "portable", batch, attempt):
            return tuple(_draw(described, batch, len(classes)) for described in inputs.values())

    with waiting(f"Exporting to {format}"):
        try:
            first, second = (_call(network, example(_TRACED_BATCH), seed) for seed in (0, 1))
        except (RuntimeError, ValueError) as error:
            raise UserError(f"The network fails on {takes}: {first_line(error)}") from error
        with _quietly():
            program = _traced(network, example(_TRACED_BATCH))
            content, loaded = _as_onnx(program, facts) if format == "onnx" else _as_pt2(program, facts)
        can_compare = format == "pt2" or torch.equal(first, second)  # ONNX Runtime draws random numbers of its own
        gap = max(_checked_gap(loaded, network, example, batch, can_compare) for batch in _CHECKED_BATCHES)
    write_new(output, content)
    say(f"Wrote {output}. It takes {takes}, and gives {_shape_text(first.shape[1:])}.")
    if can_compare:
        say(f"Loaded again, it differs from the network by {gap:.1g} of the largest output.")
    else:
        say("The network draws random numbers, so only the shapes of the file's outputs were checked.")


def _format_of(settings: PortableSettings) -> str:
    ending = settings.output.suffix.lower().removeprefix(".")
    format = settings.format or ending
    if format not in ("onnx", "pt2"):
        raise UserError("Pass --format onnx or --format pt2, or end --output with .onnx or .pt2.")
    if ending != format and ending in ("onnx", "pt2"):
        raise UserError(f"--format {format} does not fit {settings.output}. End --output with .{format}.")
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX needs three more packages: pip install onnx onnxscript onnxruntime. Or use --format pt2.")
    return format


def _inputs_of(model: TrainedModel, image_size: int | tuple[int, int] | None) -> _Inputs:
    arguments = model.config["arguments"]  # training may call our own networks with more than inference needs
    signature = signature_of_ours(arguments) if arguments else model.config["signature"]
    if not signature:
        raise UserError(f"{model.folder} does not say what its network takes. Give run.finish() an example=.")
    inputs: _Inputs = {}
    for described in tensors_in(signature["args"]):
        if "noise" in described:
            name = "noise"
        elif described["dtype"] != "float":
            name = "labels"
        else:
            name = {1: "embeddings", 3: "images"}.get(len(described["shape"]), "input")
        if name == "images" and image_size is not None:
            sides = (image_size, image_size) if isinstance(image_size, int) else image_size
            described = described | {"shape": [described["shape"][0], *sides]}
        inputs[f"{name}_{len(inputs) + 1}" if name in inputs else name] = described
    if image_size is not None and "images" not in inputs:
        raise UserError("This network takes no images, and makes them at its own size. Leave out --image-size.")
    return inputs


def _draw(input: dict[str, Any], batch: int, classes: int) -> Tensor:
    shape = (batch, *input["shape"])
    if input["dtype"] != "float":
        return torch.randint(max(classes, 1), shape).to(getattr(torch, input["dtype"]))
    if input.get("noise") == "normal":
        return torch.randn(shape, dtype=torch.float32)
    return torch.empty(shape, dtype=torch.float32).uniform_(0 if "noise" in input else -1, 1)


def _call(function: _Function, example: tuple[Tensor, ...], seed: int = 0) -> Tensor:
    with repeatable(_CPU, "portable", seed):
        return function(*example)


def _traced(network: nn.Module, example: tuple[Tensor, ...]) -> ExportedProgram:
    batch = Dim("batch")
    shapes = (tuple({0: batch} for _ in example),)
    with suppress(Exception):  # this tracer takes more Python, and the strict one keeps `len(tensor)` variable
        return torch.export.export(network, example, dynamic_shapes=shapes, strict=False)
    try:
        return torch.export.export(network, example, dynamic_shapes=shapes, strict=True)
    except Exception as error:  # tracing raises many kinds
        raise UserError(
            f"torch.export can't trace this network for every batch size: {first_line(error)}\n"
            "Its forward() must not loop over the batch, or branch on the batch size or on a tensor's values."
        ) from error


def _as_pt2(program: ExportedProgram, facts: dict[str, Any]) -> tuple[bytes, _Function]:
    """The file's content, and what it computes when it is loaded again."""
    graphs = [layer.graph for layer in program.graph_module.modules() if isinstance(layer, torch.fx.GraphModule)]
    for graph in graphs:
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it has this machine's paths
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={"model.json": json.dumps(facts)})
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(program: ExportedProgram, facts: dict[str, Any]) -> tuple[bytes, _Function]:
    """The file's content, and what it computes in ONNX Runtime."""
    import onnxruntime

    names = list(facts["inputs"])
    try:
        converted: Any = torch.onnx.export(program, input_names=names, output_names=["output"], verbose=False)
        for value in (*converted.model.graph.inputs, *converted.model.graph.outputs):
            value.shape = type(value.shape)(["batch", *value.shape[1:]])
        for node in converted.model.graph.all_nodes():
            node.metadata_props.clear()  # they have this machine's paths
        converted.model.metadata_props["model.json"] = json.dumps(facts)
        content = converted.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # converting raises many kinds
        cause = first_line(error.__cause__ or error)
        raise UserError(f"This network can't be converted to ONNX: {cause}\nUse --format pt2.") from error

    def run(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, dict(zip(names, map(Tensor.numpy, tensors), strict=True)))[0])

    return content, run


def _checked_gap(
    loaded: _Function, network: nn.Module, example: Callable[..., tuple[Tensor, ...]], batch: int, can_compare: bool
) -> float:
    """The largest difference, as a share of the largest output."""
    gaps = []
    for attempt in range(_ATTEMPTS):
        try:
            expected, found = (_call(function, example(batch, attempt)) for function in (network, loaded))
            torch.testing.assert_close(found.shape, expected.shape, msg=f"it gives the shape {tuple(found.shape)}")
        except Exception as error:  # runtimes raise many kinds
            raise _failure(batch, first_line(error)) from error
        gaps.append((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12))
    gap = float(torch.stack(gaps).median())
    if can_compare and not gap <= _TOLERANCE:
        raise _failure(batch, f"its outputs are off by {gap:.2g} of the largest")
    return gap


def _failure(batch: int, problem: str) -> UserError:
    return UserError(
        f"Nothing was written, because the file fails its check at a batch size of {batch}: {problem}.\n"
        "Try the other --format. In a network of your own, look for a number that changes between calls."
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print graphs and warnings that are meant for their own developers."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _shape_text(shape: list[int] | torch.Size) -> str:
    return " x ".join(["N", *map(str, shape)])
