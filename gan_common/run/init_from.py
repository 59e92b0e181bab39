"""--init-from: finding each network in saved weights, whatever the file calls it, and loading what fits."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from gan_common._internal.messages import UserError, say, some_of
from gan_common.data import matching_name
from gan_common.models.parts import ClassCode, EmbeddingCode, Modulation
from gan_common.run.environment import running_script
from gan_common.run.run import Run
from gan_common.settings.command_line import flags_for
from gan_common.settings.fields import split_settings, with_role
from gan_common.storage.checkpoints import packed_digest
from gan_common.storage.saved_weights import SavedWeights, read_weights
from gan_common.training.spectral import plain_key, refit_spectral_norms, spectral_norms

# The settings that decide the networks' shapes. A flag for a kind of network also turns off `--preset auto`.
_KINDS = ("architecture", "generator", "backbone")
_SHAPING = (
    *_KINDS, "discriminator", "frozen_backbone", "image_size", "width", "max_width", "blocks", "halvings", "g_norm",
    "d_norm", "latent", "latent_dim", "latent_channels", "codes", "style_dim", "mapping_layers",
    "head_factor",
)  # fmt: skip


def saved_shapes(saved: SavedWeights, settings: Any) -> dict[str, Any]:
    """The settings that built the saved networks. A run that is older than a setting was built as by its default."""
    then = (with_role(settings, "added") if saved.script else {}) | saved.settings
    return {name: then[name] for name in _SHAPING if name in then and hasattr(settings, name)}


def load_into(networks: Mapping[str, nn.Module], files: list[str], run: Run) -> None:
    saved = read_weights(files)
    for convert in {getattr(network, "from_other_code", None) for network in networks.values()} - {None}:
        saved = saved.converted_by(convert)  # a network may know the names that other code gives its weights
    sections = _match_sections(saved, networks)
    advice = _how_to_fit(saved, run)
    if not sections:
        own = dict(next(iter(networks.values())).named_parameters())
        raise UserError(
            f"Nothing in {' or '.join(files)} fits these networks. It holds "
            f"{_sample(saved.tensors)}; they have {_sample(own)}.\n{advice}"
        )
    misfits = {name: _misfit(networks[name], saved, sections[name]) for name in networks if name in sections}
    if (first := next(iter(networks))) in misfits and not misfits[first]:
        advice += f"\n{first} does fit. To start from it alone, pass a file with no more, such as the run's export."
    for name, misfit in misfits.items():
        if misfit:
            raise UserError(f"Most of {name} would start fresh from --init-from: {misfit}.\n{advice}")
    tensors = {key: tensor.detach().contiguous() for key, tensor in saved.tensors.items()}
    run.pin("init_from", {"weights": packed_digest("", tensors)[:32]})
    for name, network in networks.items():
        say(f"{name}: {_load(network, saved, sections[name]) if name in sections else 'starts fresh'}")


def _match_sections(saved: SavedWeights, networks: Mapping[str, nn.Module]) -> dict[str, str]:
    """The key prefix under which the file has each network, whatever it calls it, and even if its sizes differ."""
    prefixes = dict.fromkeys(
        key[: end + 1] for key in saved.tensors for end in range(-1, len(key)) if end < 0 or key[end] == "."
    )
    fits = []
    for name, network in networks.items():
        shapes = {plain_key(key): parameter.shape for key, parameter in network.named_parameters()}
        for prefix in prefixes:
            found = [
                (shape, saved.tensors[prefix + key]) for key, shape in shapes.items() if prefix + key in saved.tensors
            ]
            alike = sum(len(shape) == tensor.ndim for shape, tensor in found)
            same = [shape for shape, tensor in found if shape == tensor.shape]
            has_a_layer = any(len(shape) > 1 for shape in same)  # a few vectors fit by chance
            if has_a_layer or 2 * alike > len(shapes) or prefix == f"{name}.":
                fits.append(((sum(shape.numel() for shape in same) if has_a_layer else 0, alike), name, prefix))
    sections: dict[str, str] = {}
    seen = set()
    for _, name, prefix in sorted(fits, key=lambda fit: fit[0], reverse=True):
        if prefix not in seen:  # weights are of the network that they fit best, even if that one has others already
            seen.add(prefix)
            sections.setdefault(name, prefix)
    return sections


def _misfit(network: nn.Module, saved: SavedWeights, prefix: str) -> str | None:
    """If most layers don't fit, a few words on how. Layers for the condition don't count: they are often new."""
    parts = (layer for layer in network.modules() if isinstance(layer, ClassCode | EmbeddingCode | Modulation))
    of_the_condition = {parameter for part in parts for parameter in part.parameters()}
    shapes = {
        plain_key(key): tuple(parameter.shape)
        for key, parameter in network.named_parameters()
        if parameter.ndim > 1 and parameter not in of_the_condition
    }
    theirs = {key: tuple(saved.tensors[prefix + key].shape) for key in shapes if prefix + key in saved.tensors}
    fresh = [key for key in shapes if shapes[key] != theirs.get(key)]
    if 2 * len(fresh) <= len(shapes):
        return None
    first = fresh[0]
    return (
        f"{len(fresh)} of its {len(shapes)} layers don't fit. "
        f"{first} is {theirs.get(first, 'missing')} there and {shapes[first]} here"
    )


def _how_to_fit(saved: SavedWeights, run: Run) -> str:
    shapes, (now, _) = saved_shapes(saved, run.settings), split_settings(run.settings)
    if changed := {name: value for name, value in shapes.items() if value != now[name]}:
        listed = "; ".join(f"{name} was {shapes[name]} and is {now[name]}" for name in changed)
        needed = changed
        if changed.keys() & _KINDS:  # another kind of network has another preset, or none
            defaults = {setting.name: setting.default for setting in fields(run.settings)}
            preset = saved.preset if saved.script == running_script(run.settings).stem else None
            if preset and preset["name"]:
                needed, defaults = {"preset": preset["name"]}, defaults | preset["settings"]
            needed = needed | {name: value for name, value in shapes.items() if value != defaults[name]}
        flags = " ".join(flags_for(needed)).replace("=", " ")
        return f"The networks differ: {listed}.\nPass {flags} in place of any such flags, or leave out --init-from."
    size = f" These are for --image-size {now['image_size']}." if "image_size" in now else ""
    return f"Build the networks with the architecture and the sizes that it was trained with.{size}"


@torch.no_grad()
def _load(network: nn.Module, saved: SavedWeights, prefix: str) -> str:
    codes = {
        f"{name}.classes.weight": code.names for name, code in network.named_modules() if isinstance(code, ClassCode)
    }
    parameters, fresh, notes = dict(network.named_parameters()), [], []
    for key, target in (parameters | dict(network.named_buffers())).items():
        source, classes = saved.tensors.get(prefix + plain_key(key)), codes.get(plain_key(key))
        if source is not None and classes and saved.classes and len(source) == len(target):
            columns = {matching_name(name): column for column, name in enumerate(saved.classes)}
            for column, name in enumerate(map(matching_name, classes)):
                if name in columns:
                    target[:, column] = source[:, columns[name]]
            if new := [name for name in classes if matching_name(name) not in columns]:
                notes.append(f"new classes: {some_of(new, 10)}")
        elif source is not None and source.shape == target.shape:
            target.copy_(source)
        elif key in parameters:
            fresh.append(plain_key(key))
    if not all(parameter.isfinite().all() for parameter in parameters.values()):
        raise UserError("The weights of --init-from are not all finite. Use an earlier checkpoint.")
    refit_spectral_norms(network)
    had_norm = any(key.startswith(prefix) and key.endswith(("._u", "weight_u")) for key in saved.tensors)
    if had_norm != any(spectral_norms(network)):
        notes.append(f"saved {'with' if had_norm else 'without'} spectral norm, unlike this one, so its outputs differ")
    had_condition = any(key.startswith(f"{prefix}condition.") for key in saved.tensors)
    if had_condition and getattr(network, "condition", None) is None:
        notes.append("saved with a condition, unlike this one, so its outputs differ")
    origin = f" from {prefix[:-1]!r}" if prefix else ""
    if fresh:
        notes.append(f"fresh: {some_of(fresh, 10)}")
    return "; ".join([f"loaded {len(parameters) - len(fresh)} of {len(parameters)} tensors{origin}", *notes])


def _sample(tensors: Mapping[str, Tensor]) -> str:
    return some_of([f"{key} {tuple(tensor.shape)}" for key, tensor in tensors.items()], 2) or "no tensors"
