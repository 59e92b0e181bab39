"""StyleGAN2 weights as rosinality/stylegan2-pytorch and NVlabs/stylegan2-ada-pytorch name them, under our names."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.messages import UserError, some_of
from gan_common.models.stylegan2 import (
    GAIN,
    MAPPING_RATE,
    SLOPE,
    StyleGAN2Discriminator,
    StyleGAN2Generator,
    unit_scale,
)

Tensors = dict[str, Tensor]

NVIDIAS_CLAMP = 256.0  # of its runs in mixed precision. Those in float32, and converted ones, have none
_USUAL_GROUP = 4  # the samples in D's minibatch deviation, in both code bases
_FILTERS = ("kernel", "resample_filter")


def from_other_code(tensors: Tensors) -> tuple[Tensors, dict[str, Any]] | None:
    """The file's networks under "G." and "D.", and settings that shapes don't show. None if it has no such network.

    Where a file has a generator and its average, this takes the average. A `clamp` of None is unknown.
    """
    for layout in (_ROSINALITY, _NVIDIA):
        found: Tensors = {}
        prefixes = {name: _prefixes(tensors, marker) for name, (marker, _) in layout.items()}
        for name, (_, convert) in layout.items():
            if prefixes[name]:
                prefix = max(prefixes[name], key=lambda path: "ema" in path.lower())
                found |= {f"{name}.{key}": tensor for key, tensor in _converted(tensors, prefix, name, convert).items()}
        if not found:
            continue
        others = [key for key in tensors if key.endswith("weight") and not key.startswith(tuple(prefixes["D"]))]
        if others and not prefixes["G"]:
            raise UserError(
                f"--init-from has a StyleGAN2's discriminator, but its generator is of another kind, such as "
                f"StyleGAN3's: it has {some_of(others, 2)}.\nOnly StyleGAN2's generator can be loaded. Use such a file."
            )
        # The manual's lines for converting a pickle save these two beside the networks.
        noted = {name: tensors[at + name].item() for name in ("clamp", "group") for at in _prefixes(tensors, name)}
        group = int(noted.get("group", _USUAL_GROUP))
        clamp = noted.get("clamp", None if layout is _NVIDIA else 0.0)
        return found, {"clamp": clamp, "norm_group": group, "batch_size": 8 * group}  # which starts on 8 devices
    return None


def reaches_the_clamp(tensors: Tensors, sizes: dict[str, Any]) -> bool:
    """Whether NVIDIA's clamp changes a few images, or D's logits for them. The tensors have our names."""
    shape = {name: sizes[name] for name in ("image_size", "channels", "width", "max_width")}
    styles = {name: sizes[name] for name in ("latent_dim", "style_dim", "mapping_layers")}
    weights = {key: tensor for key, tensor in tensors.items() if ".condition." not in key}
    outputs = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for clamp in (0.0, NVIDIAS_CLAMP):
            torch.manual_seed(0)
            G, D = StyleGAN2Generator(**shape, **styles, clamp=clamp), StyleGAN2Discriminator(**shape, clamp=clamp)
            nn.ModuleDict({"G": G, "D": D}).eval().load_state_dict(weights, strict=False)
            images = G(torch.randn(_USUAL_GROUP, sizes["latent_dim"]))
            outputs.append(torch.cat([images.flatten(), D(images)]))
    return not torch.allclose(outputs[0], outputs[1])


def _prefixes(tensors: Tensors, marker: str) -> list[str]:
    return [key.removesuffix(marker) for key in tensors if key == marker or key.endswith(f".{marker}")]


def sizes_of(tensors: Tensors) -> dict[str, Any] | None:
    """The settings that build the StyleGAN2 generator among these tensors, which have our names. None if none is."""
    marker = "blocks.4.to_image.style.weight"
    prefix = next((key.removesuffix(marker) for key in tensors if key.endswith(marker)), None)
    if prefix is None:
        return None
    G = _under(prefix, tensors)
    side = max(_numbers(r"blocks\.(\d+)\.", G))
    (channels, width), (style_dim, latent_dim) = G[f"blocks.{side}.to_image.weight"].shape, G["mapping.0.weight"].shape
    return {
        "architecture": "stylegan2",
        "image_size": side,
        "channels": channels,
        "width": width,
        "max_width": len(G["constant"]),
        "latent_dim": latent_dim,
        "style_dim": style_dim,
        "mapping_layers": len(_numbers(r"mapping\.(\d+)\.", G)),
    }


def _converted(tensors: Tensors, prefix: str, name: str, convert: Callable[[Tensors], Tensors]) -> Tensors:
    """Every weight must be used, or the network would compute something else than the file's did."""
    unused = {key: tensor.float() for key, tensor in _under(prefix, tensors).items()}
    try:
        converted = convert(unused)
        left = [key for key, tensor in unused.items() if not _is_our_filter(key, tensor)]
        problem = f"it also has {some_of(left, 3)}" if left else ""
    except KeyError as error:
        problem = f"it lacks {error.args[0]}"
    if problem:
        fix = " Save the generator alone, and D starts fresh." if name == "D" else ""
        raise UserError(
            f"The {name} of --init-from is a variant of StyleGAN that can't be loaded: {problem}.\n"
            f"It must be StyleGAN2's generator with skip connections, or its residual discriminator.{fix}"
        )
    return converted


def _is_our_filter(key: str, kernel: Tensor) -> bool:
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
    return key.endswith(_FILTERS) and kernel.shape == (4, 4) and torch.allclose(kernel / kernel.sum(), taps.outer(taps))


# Each of the next four functions takes the tensors that it uses out of `theirs`.


def _rosinality_generator(theirs: Tensors) -> Tensors:
    ours = {"constant": theirs.pop("input.input")[0]}
    for number in _numbers(r"style\.(\d+)\.", theirs):
        ours |= _layer(f"mapping.{number - 1}", f"style.{number}", theirs)
    convolutions, to_images = {"blocks.4.convolution": "conv1"}, {"blocks.4.to_image": "to_rgb1"}
    for number in _numbers(r"to_rgbs\.(\d+)\.", theirs):
        block = f"blocks.{8 * 2**number}"
        convolutions |= {f"{block}.up": f"convs.{2 * number}", f"{block}.convolution": f"convs.{2 * number + 1}"}
        to_images[f"{block}.to_image"] = f"to_rgbs.{number}"
    for number, (layer, source) in enumerate(convolutions.items()):
        ours |= _layer(f"{layer}.style", f"{source}.conv.modulation", theirs)
        ours[f"{layer}.weight"] = theirs.pop(f"{source}.conv.weight")[0]
        ours[f"{layer}.bias"] = theirs.pop(f"{source}.activate.bias")
        ours[f"{layer}.noise_strength"] = theirs.pop(f"{source}.noise.weight")
        if f"noises.noise_{number}" in theirs:
            ours[f"{layer}.fixed_noise"] = theirs.pop(f"noises.noise_{number}")[0, 0]
    for layer, source in to_images.items():
        ours |= _layer(f"{layer}.style", f"{source}.conv.modulation", theirs)
        ours[f"{layer}.weight"] = theirs.pop(f"{source}.conv.weight")[0].flatten(1)
        ours[f"{layer}.bias"] = theirs.pop(f"{source}.bias").flatten()
    return ours


def _rosinality_discriminator(theirs: Tensors) -> Tensors:
    ours = _layer("hidden", "final_linear.0", theirs) | _layer("head", "final_linear.1", theirs)
    convolutions = {"from_image": ("convs.0", 0), "last_convolution": ("final_conv", 0)}
    last = max(_numbers(r"convs\.(\d+)\.", theirs), default=0)
    for number in range(1, last + 1):
        block, source = f"blocks.{8 * 2 ** (last - number)}", f"convs.{number}"
        convolutions |= {f"{block}.convolution": (f"{source}.conv1", 0), f"{block}.down": (f"{source}.conv2", 1)}
        ours[f"{block}.skip"] = theirs.pop(f"{source}.skip.1.weight")
    for layer, (source, index) in convolutions.items():  # the bias is in the activation that follows
        ours[f"{layer}.weight"] = theirs.pop(f"{source}.{index}.weight")
        ours[f"{layer}.bias"] = theirs.pop(f"{source}.{index + 1}.bias")
    return ours


def _nvidia_generator(theirs: Tensors) -> Tensors:
    ours = {"constant": theirs.pop("synthesis.b4.const")}
    theirs.pop("mapping.w_avg", None)
    for number in _numbers(r"mapping\.fc(\d+)\.", theirs):
        ours |= _layer(f"mapping.{number}", f"mapping.fc{number}", theirs)
    if "mapping.embed.weight" in theirs:
        # Their first layer takes z beside the class's embedding. Ours takes z, and adds a vector for each class.
        embedded, both = _embedded_classes(theirs), ours["mapping.0.weight"]
        of_z, of_class = both.tensor_split([both.shape[1] - embedded.shape[1]], dim=1)
        ours["mapping.0.weight"] = of_z * math.sqrt(of_z.shape[1] / both.shape[1])
        ours["condition.classes.weight"] = of_class @ embedded.T * MAPPING_RATE / math.sqrt(both.shape[1])
    for side in _numbers(r"synthesis\.b(\d+)\.", theirs):
        for name, their_name in {"convolution": "conv1", "to_image": "torgb", "up": "conv0"}.items():
            layer, source = f"blocks.{side}.{name}", f"synthesis.b{side}.{their_name}"
            if (side, name) == (4, "up"):
                continue
            ours |= _layer(layer, source, theirs) | _layer(f"{layer}.style", f"{source}.affine", theirs)
            if name == "to_image":
                ours[f"{layer}.weight"] = ours[f"{layer}.weight"].flatten(1)
            else:
                ours[f"{layer}.noise_strength"] = theirs.pop(f"{source}.noise_strength").flatten()
                ours[f"{layer}.fixed_noise"] = theirs.pop(f"{source}.noise_const")
    return ours


def _nvidia_discriminator(theirs: Tensors) -> Tensors:
    sides = _numbers(r"b(\d+)\.", theirs)
    layers = {"from_image": f"b{sides[-1]}.fromrgb", "last_convolution": "b4.conv", "hidden": "b4.fc", "head": "b4.out"}
    ours = {}
    for side in sides[1:]:
        layers |= {f"blocks.{side}.convolution": f"b{side}.conv0", f"blocks.{side}.down": f"b{side}.conv1"}
        ours[f"blocks.{side}.skip"] = theirs.pop(f"b{side}.skip.weight")
    for layer, source in layers.items():
        ours |= _layer(layer, source, theirs)
    if "mapping.embed.weight" in theirs:
        # Their logit is the head's many outputs, times a vector for the class. That is a projection of the features.
        vectors = _embedded_classes(theirs)
        for number in _numbers(r"mapping\.fc(\d+)\.", theirs):
            weight, bias = theirs.pop(f"mapping.fc{number}.weight"), theirs.pop(f"mapping.fc{number}.bias")
            hidden = MAPPING_RATE * F.linear(vectors, weight / math.sqrt(weight.shape[1]), bias)
            vectors = GAIN * F.leaky_relu(hidden, SLOPE)
        weight, bias = ours["head.weight"], ours["head.bias"]
        with_bias = torch.cat([weight, bias[:, None] * math.sqrt(weight.shape[1])], 1)
        ours["condition.classes.weight"] = (vectors @ with_bias).T / math.sqrt(len(weight))
        ours["head.weight"], ours["head.bias"] = torch.zeros_like(weight[:1]), torch.zeros(1)
    return ours


def _embedded_classes(theirs: Tensors) -> Tensor:
    """A row for each class: what NVIDIA's mapping networks make of its one-hot vector."""
    weight, bias = theirs.pop("mapping.embed.weight"), theirs.pop("mapping.embed.bias")
    return unit_scale(weight.T / math.sqrt(weight.shape[1]) + bias)


def _layer(name: str, source: str, theirs: Tensors) -> Tensors:
    return {f"{name}.{part}": theirs.pop(f"{source}.{part}") for part in ("weight", "bias")}


def _numbers(pattern: str, tensors: Tensors) -> list[int]:
    """The numbers that the pattern's group finds at the start of the keys, in order."""
    return sorted({int(match[1]) for key in tensors if (match := re.match(pattern, key))})


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


# For each network: a key that tells it, and the function that converts it.
_ROSINALITY = {
    "G": ("to_rgb1.conv.modulation.weight", _rosinality_generator),
    "D": ("convs.1.skip.1.weight", _rosinality_discriminator),
}
_NVIDIA = {"G": ("synthesis.b4.const", _nvidia_generator), "D": ("b4.out.weight", _nvidia_discriminator)}
