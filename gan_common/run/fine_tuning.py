"""Starting from weights that were trained elsewhere, and keeping chosen layers as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor, nn

from gan_common._internal.hub import could_be_hub_id
from gan_common._internal.messages import UserError, first_line, say, some_of
from gan_common.data import matching_name
from gan_common.models.parts import ClassCode, EmbeddingCode, Modulation
from gan_common.run.code import running_script
from gan_common.run.run import Run
from gan_common.settings.command_line import flags_for
from gan_common.settings.fields import location, split_settings
from gan_common.storage.checkpoints import packed_digest
from gan_common.storage.saved_weights import SavedWeights, plain_key, read_weights
from gan_common.training.spectral import refit_spectral_norms, spectral_norms

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl")
# The settings that decide the networks' shapes. A flag for a kind of network also turns off `--preset auto`.
_KINDS = ("architecture", "generator", "backbone")
SHAPING = (
    *_KINDS, "discriminator", "frozen_backbone", "image_size", "width", "max_width", "blocks", "halvings", "g_norm",
    "d_norm", "latent", "latent_dim", "latent_channels", "codes", "style_dim", "mapping_layers",
)  # fmt: skip


@dataclass(kw_only=True)
class FineTuneSettings:
    """Where training starts from."""

    init_from: str | tuple[str, str] | None = location(None, may_move=False)
    """A run, an export, a state dict or a Hub model to start from, or one each for G and D. Most layers must fit."""
    freeze: tuple[str, ...] = ()
    """Layers that stay as they are, such as D.main.0 or 'G.main.[0-3]'."""

    @property
    def init_files(self) -> list[str]:
        return [self.init_from] if isinstance(self.init_from, str) else list(self.init_from or ())


def fine_tune(settings: FineTuneSettings, run: Run, **networks: nn.Module) -> None:
    """Apply `--init-from` and `--freeze` to plain networks, before they become players.

    Args:
        settings: Where to start from, and what to freeze.
        run: The run. One that continues takes its weights from its checkpoint, and no longer needs the file.
        networks: The networks, under the names that `--freeze` uses for them.
    """
    if settings.init_from and not run.has_trained:
        saved = read_init_files(settings)
        for convert in {getattr(network, "from_other_code", None) for network in networks.values()} - {None}:
            saved = saved.converted_by(convert)  # a network may know the names that other code gives its weights
        sections = _match_sections(saved, networks)
        advice = _how_to_fit(saved, run)
        if not sections:
            own = dict(next(iter(networks.values())).named_parameters())
            raise UserError(
                f"Nothing in {' or '.join(settings.init_files)} fits these networks. It holds "
                f"{_sample(saved.tensors)}; they have {_sample(own)}.\n{advice}"
            )
        misfits = {name: _misfit(networks[name], saved, sections[name]) for name in networks if name in sections}
        if (first := next(iter(networks))) in misfits and not misfits[first]:
            advice += f"\n{first} does fit. To start from it alone, pass a file with no more, such as the run's export."
        for name, misfit in misfits.items():
            if misfit:
                raise UserError(f"Most of {name} would start fresh from --init-from: {misfit}.\n{advice}")
        tensors = {key: each.detach().contiguous() for key, each in saved.tensors.items()}
        run.pin("init_from", {"weights": packed_digest("", tensors)[:32]})
        for name, network in networks.items():
            say(f"{name}: {_load(network, saved, sections[name]) if name in sections else 'starts fresh'}")
    _freeze(settings.freeze, networks)


def read_init_files(settings: FineTuneSettings) -> SavedWeights:
    return read_weights([_locate(name) for name in settings.init_files])


def _locate(name: str) -> Path:
    """A path as it is, or the downloaded weights of a model on the Hub: `owner/model` or `owner/model/file`."""
    path, parts = Path(name).expanduser(), name.split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    if path.exists() or repository.endswith(_WEIGHT_SUFFIXES) or not could_be_hub_id(repository):
        return path
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        folder = Path(snapshot_download(repository, allow_patterns=["config.json", file or "model.safetensors"]))
        if (wanted := folder / (file or "model.safetensors")).is_file():
            return wanted
        found = [each for each in list_repo_files(repository) if each.endswith(_WEIGHT_SUFFIXES)]
    except Exception as error:  # the Hub's client raises many kinds
        raise UserError(
            f"There is no file or folder {name!r} for --init-from.\n"
            f"If you meant a model on the Hub, check its id and `hf auth login`: {first_line(error)}"
        ) from error
    if not file and len(found) == 1:
        return _locate(f"{repository}/{found[0]}")
    raise UserError(
        f"Can't tell which weights {name} means. That model on the Hub has: {some_of(found, 10) or 'none'}.\n"
        f"Name one, as in --init-from {repository}/FILE."
    )


def _match_sections(saved: SavedWeights, networks: Mapping[str, nn.Module]) -> dict[str, str]:
    """The key prefix under which the file has each network, whatever it calls it, and even if its sizes differ."""
    prefixes = dict.fromkeys(
        key[: end + 1] for key in saved.tensors for end in range(-1, len(key)) if end < 0 or key[end] == "."
    )
    fits = []
    for name, network in networks.items():
        shapes = {plain_key(key): each.shape for key, each in network.named_parameters()}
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
    parts = (each for each in network.modules() if isinstance(each, ClassCode | EmbeddingCode | Modulation))
    of_the_condition = {each for part in parts for each in part.parameters()}
    shapes = {
        plain_key(key): tuple(each.shape)
        for key, each in network.named_parameters()
        if each.ndim > 1 and each not in of_the_condition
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
    then, (now, _) = saved.settings, split_settings(run.settings)
    shapes = {name: then[name] for name in SHAPING if name in then and name in now}
    if changed := {name: value for name, value in shapes.items() if value != now[name]}:
        listed = "; ".join(f"{name} was {then[name]} and is {now[name]}" for name in changed)
        needed = changed
        if changed.keys() & _KINDS:  # another kind of network has another preset, or none
            defaults = {each.name: each.default for each in fields(run.settings)}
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
    if not all(each.isfinite().all() for each in parameters.values()):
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


def _freeze(patterns: Iterable[str], networks: Mapping[str, nn.Module]) -> None:
    parameters = {
        f"{name}.{plain_key(key)}": each
        for name, network in networks.items()
        for key, each in network.named_parameters()
    }
    for pattern in patterns:
        matches = [key for key in parameters if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")]
        if not matches:
            layers = list(dict.fromkeys(key.rpartition(".")[0] for key in parameters))
            raise UserError(f"--freeze {pattern} matches no layer. There are: {some_of(layers, 80)}.")
        for key in matches:
            parameters[key].requires_grad_(False)
        say(f"Frozen: {some_of(matches, 10)}")
    for name, network in networks.items():
        if not any(each.requires_grad for each in network.parameters()):
            raise UserError(f"--freeze leaves nothing of {name} to train. Freeze fewer of its layers.")


def _sample(tensors: Mapping[str, Tensor]) -> str:
    return some_of([f"{key} {tuple(each.shape)}" for key, each in tensors.items()], 2) or "no tensors"
