"""Starting from weights that were trained elsewhere, and keeping chosen layers as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor, nn

from gan_common.data import matching_name
from gan_common.messages import UserError, say, some_of
from gan_common.models.parts import ClassCode
from gan_common.run.run import Run
from gan_common.settings.fields import location
from gan_common.storage.saved_weights import SavedWeights, plain_key, read_weights
from gan_common.storage.state import packed_digest
from gan_common.training.spectral import refit_spectral_norms, spectral_norms


@dataclass(kw_only=True)
class FineTuneSettings:
    """Where training starts from."""

    init_from: str | tuple[str, str] | None = location(None, may_move=False)
    """A run, an export, a state dict, or one each for G and D, to start from. What does not fit starts fresh."""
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
        saved = read_weights([Path(each).expanduser() for each in settings.init_files])
        sections = _match_sections(saved, networks)
        if not sections:
            own = dict(next(iter(networks.values())).named_parameters())
            raise UserError(
                f"Nothing in {' or '.join(settings.init_files)} fits these networks. It holds "
                f"{_sample(saved.tensors)}; they have {_sample(own)}.\n"
                "Build the networks with the architecture and the sizes that it was trained with."
            )
        tensors = {key: each.detach().contiguous() for key, each in saved.tensors.items()}
        run.pin("init_from", {"weights": packed_digest("", tensors)[:32]})
        for name, network in networks.items():
            say(f"{name}: {_load(network, saved, sections[name]) if name in sections else 'starts fresh'}")
    _freeze(settings.freeze, networks)


def _match_sections(saved: SavedWeights, networks: Mapping[str, nn.Module]) -> dict[str, str]:
    """The key prefix under which each network finds most of its weights, whatever the file calls it."""
    prefixes = dict.fromkeys(
        key[: end + 1] for key in saved.tensors for end in range(-1, len(key)) if end < 0 or key[end] == "."
    )
    fits = []
    for name, network in networks.items():
        shapes = {plain_key(key): each.shape for key, each in network.named_parameters()}
        for prefix in prefixes:
            found = [
                shape
                for key, shape in shapes.items()
                if getattr(saved.tensors.get(prefix + key), "shape", None) == shape
            ]
            if any(len(shape) > 1 for shape in found):  # a few vectors fit by chance
                fits.append((sum(shape.numel() for shape in found), name, prefix))
    sections: dict[str, str] = {}
    seen = set()
    for _, name, prefix in sorted(fits, key=lambda fit: -fit[0]):
        if prefix not in seen:  # weights are of the network that they fit best, even if that one has others already
            seen.add(prefix)
            sections.setdefault(name, prefix)
    return sections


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
    origin = f" from {prefix[:-1]!r}" if prefix else ""
    notes += [f"fresh: {some_of(fresh, 10)}"] if fresh else []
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
