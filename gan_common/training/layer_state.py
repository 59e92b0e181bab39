"""What layers change about themselves in a forward pass: noticing it, undoing it, and averaging it over groups.

A layer's state is its parameters, its buffers, and its attributes that are tensors or numbers.
"""

import copy
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from gan_common._internal.messages import UserError
from gan_common._internal.private_names import buffer_slots, parameter_slots, times_changed, unsaved_buffers
from gan_common._internal.processes import copy_from_process_0, from_all_hosts
from gan_common.training.batch_norm import is_grouped
from gan_common.training.networks import is_known

Place = tuple[nn.Module, str]  # a layer and one of its keys
Others = list[dict[str, Any]]  # for each group that left any: flags, plain numbers and tensors of a new shape

_STATE = Tensor, int, float, np.number, np.ndarray, type(None)
_OF_ANY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}


class _Saved(NamedTuple):
    value: Any
    memory: Tensor | None = None  # where a tensor's values were, since `tensor.data = ...` moves them
    version: int = 0  # torch counts changes in place, except those that go through `.data`
    copy: Tensor | None = None


_ABSENT = _Saved(None)


class Snapshot:
    """The state of some networks at one moment. Each value is named by its path, such as "G.mapping.w_avg".

    Args:
        not_copied: Tensors that are not expected to change.
        changing: What has changed in earlier passes, and so counts as changed without a look at its values.
        may_wait: Whether to compare values on a GPU, which is the only way to see a first change through `.data`.
    """

    def __init__(
        self, not_copied: Container[Tensor] = (), changing: Container[Place] = (), may_wait: bool = True
    ) -> None:
        self.may_wait, self._not_copied, self._changing = may_wait, not_copied, changing
        self._layers: dict[nn.Module, str] = {}
        self._saved: dict[nn.Module, dict[str, _Saved]] = {}
        self._places: dict[str, Place] = {}  # of what has changed

    def add(self, name: str, network: nn.Module) -> None:
        for path, layer in network.named_modules(prefix=name):
            if layer not in self._layers and not is_grouped(layer):  # which changes only after a turn
                self._layers[layer] = path
                self._saved[layer] = {key: self._save(layer, key, value) for key, value in state_of(layer).items()}

    def changes(self, *, may_wait: bool = False) -> dict[str, Any]:
        """The values that have changed. They are not copies."""
        changed = {}
        for layer, saved in self._saved.items():
            for key, value in (dict.fromkeys(saved) | state_of(layer)).items():
                if self._has_changed(layer, key, value, saved.get(key, _ABSENT), may_wait or self.may_wait):
                    changed[name := f"{self._layers[layer]}.{key}"] = value
                    self._places[name] = layer, key
        return changed

    def rewind(self, names: Iterable[str]) -> None:
        for layer, key in map(self.place_of, names):
            if key not in self._saved[layer]:
                _holder(layer, key).pop(key, None)
                continue
            value, memory, _, values = self._saved[layer][key]
            if memory is not None and values is not None:
                memory.copy_(values)
                if value.is_leaf:
                    value.data = memory
                else:  # it has become part of a graph that is spent
                    value = memory
                self._saved[layer][key] = _Saved(value, memory, times_changed(value), values)
            _holder(layer, key)[key] = value.copy() if isinstance(value, np.ndarray) else value

    def put(self, values: Mapping[str, Any], device: torch.device) -> None:
        for name, value in values.items():
            put_value(*self.place_of(name), value, device)

    def before(self, name: str) -> Any:
        layer, key = self.place_of(name)
        saved = self._saved[layer].get(key, _ABSENT)
        return saved.value if saved.copy is None else saved.copy

    def numbers_of(self, networks: Container[str]) -> list[float]:
        """The modes and plain attributes of some networks' layers, which may turn a branch on or fade it in."""
        numbers: list[float] = []
        for layer, saved in self._saved.items():
            if self._layers[layer].partition(".")[0] in networks:
                numbers += [
                    layer.training,
                    *(entry.value for entry in saved.values() if isinstance(entry.value, int | float)),
                ]
        return numbers

    def is_registered(self, name: str) -> bool:
        """Whether it is a parameter or a buffer, and no plain attribute."""
        layer, key = self.place_of(name)
        return _holder(layer, key) is not vars(layer)

    def place_of(self, name: str) -> Place:
        if name in self._places:
            return self._places[name]
        path, _, key = name.rpartition(".")  # only another process has changed it
        return next(layer for layer, place in self._layers.items() if place == path), key

    def _save(self, layer: nn.Module, key: str, value: Any) -> _Saved:
        if not isinstance(value, Tensor):
            return _Saved(value.copy() if isinstance(value, np.ndarray) else value)
        is_copied = value not in self._not_copied or (layer, key) in self._changing
        return _Saved(value, memory := value.data, times_changed(value), memory.clone() if is_copied else None)

    def _has_changed(self, layer: nn.Module, key: str, value: Any, saved: _Saved, may_wait: bool) -> bool:
        if not isinstance(value, Tensor) or saved.memory is None:
            return value is not saved.value and not _are_equal(value, saved.value)
        was_touched = value.data_ptr() != saved.memory.data_ptr() or times_changed(value) != saved.version
        if saved.copy is None:
            if was_touched:
                raise _weight_changed(f"{self._layers[layer]}.{key}")
            return False
        if was_touched or not (may_wait or value.is_cpu):
            return was_touched or (layer, key) in self._changing
        return not _are_equal(value, saved.copy)


class MeanState:
    """The mean over groups of the state that each leaves. A group that changes nothing counts too."""

    def __init__(self, start: Snapshot) -> None:
        self.others: Others = []
        self._start = start
        self._first_counts: dict[str, Tensor] = {}

    def moves(self, changes: Mapping[str, Any], groups: int) -> dict[str, Tensor]:
        """What a micro-batch of so many groups adds to the sums. What has no sum goes into `others`."""
        moves, floats, others = {}, {}, {}
        for name, value in changes.items():
            before = self._start.before(name)
            if not _are_alike(value, before) or value.dtype == torch.bool or value.is_complex():
                others[name] = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)
            elif value.is_floating_point():
                floats[name] = value.detach()
            else:
                moves[name] = (value.long() - before).contiguous() * groups
                self._require_one_count(name, value)
        self.others += [others] * groups if others else []
        if floats:
            # An overflow must not stay for ever, so such values are counted and left out. A maximum starts at -inf.
            move = _flat(floats.values()) - _flat(map(self._start.before, floats)).nan_to_num(0, 0, 0)
            table = torch.stack([move.nan_to_num(0, 0, 0), ~move.isfinite()], 1) * groups
            moves |= zip(floats, table.split([value.numel() for value in floats.values()]), strict=True)
        return moves

    def means(self, sums: Mapping[str, Tensor], others: Others, groups: int) -> dict[str, Any]:
        """From the sums of the moves of so many groups, and their other values."""
        before = {name: self._start.before(name) for name in sums}
        floats = {name: value for name, value in before.items() if value.is_floating_point()}
        # Rounded up, for a BatchNorm's count of calls in a branch that some groups skipped.
        means = {name: (old - -sums[name] // groups).to(old) for name, old in before.items() if name not in floats}
        if floats:
            flat, (moves, overflows) = _flat(floats.values()), torch.cat([sums[name] for name in floats]).unbind(1)
            mean = (flat.nan_to_num(0, 0, 0) + moves / (groups - overflows)).where(overflows < groups, flat)
            parts = mean.split([value.numel() for value in floats.values()])
            means |= {
                name: part.view(value.shape).to(value)
                for (name, value), part in zip(floats.items(), parts, strict=True)
            }
        for name in sorted({name for other in others for name in other}):
            usual = self._start.before(name)
            values = [other[name] for other in others if name in other]
            values += [usual.cpu() if isinstance(usual, Tensor) else usual] * (groups - len(values))
            means[name] = self._mean(name, values)
        return means

    def _mean(self, name: str, values: list[Any]) -> Any:
        first = values[0]
        if all(_are_equal(value, first) for value in values):
            return first
        are_numbers = all(isinstance(value, int | float) for value in values)
        if are_numbers and any(isinstance(value, float) for value in values):
            return sum(values) / len(values)
        if all(_are_alike(value, first) for value in values) and first.is_floating_point():
            stacked = torch.stack(values)
            mean_of_finite = stacked.where(stacked.isfinite(), torch.nan).nanmean(0)
            return mean_of_finite.where(stacked.isfinite().any(0), first)
        if not self._start.is_registered(name):  # a note on the latest pass, such as the codes that it chose
            return first
        raise _has_no_mean(name)

    def _require_one_count(self, name: str, value: Tensor) -> None:
        is_state = self._start.is_registered(name) and not name.endswith(".num_batches_tracked")
        if (
            is_state
            and self._start.may_wait
            and not _are_equal(self._first_counts.setdefault(name, value.clone()), value)
        ):
            raise _has_no_mean(name)


@contextmanager
def unchanged(network: nn.Module) -> Iterator[None]:
    """Undo what the network changes about itself in a block."""
    start = Snapshot()
    if not is_known(network):
        start.add("network", network)
    try:
        yield
    finally:
        start.rewind(start.changes())


def keep_unchanged(network: nn.Module) -> None:
    """Make every call start from the same state, as a power iteration that also runs in eval mode would not."""
    network.register_forward_pre_hook(_note_the_state)
    network.register_forward_hook(_undo_the_changes, always_call=True)


def _note_the_state(network: nn.Module, inputs: Any) -> None:
    vars(network)["gan_common_start"] = start = Snapshot()
    start.add("network", network)


def _undo_the_changes(network: nn.Module, inputs: Any, output: Any) -> None:
    if start := vars(network).pop("gan_common_start", None):
        start.rewind(start.changes())


def copy_from_main(networks: Mapping[str, nn.Module], changing: Collection[Place]) -> None:
    """Every process calls it. The main one may have changed its buffers alone, by making pictures in train mode."""
    if not changing or not dist.is_initialized():
        return
    layers = dict.fromkeys(layer for network in networks.values() for layer in network.modules())
    slots = [(layer, [*parameter_slots(layer).items(), *buffer_slots(layer).items()]) for layer in layers]
    values = [value for layer, own in slots for key, value in own if (layer, key) in changing]
    tensors = [value.data for value in values if isinstance(value, Tensor)]
    outlines = from_all_hosts([(tensor.shape, tensor.dtype) for tensor in tensors])
    if all(outline == outlines[0] for outline in outlines):  # one that has grown is only a cache
        copy_from_process_0(tensors)


def put_value(layer: nn.Module, key: str, value: Any, device: torch.device) -> None:
    """A tensor goes where the present one is, or else to `device`."""
    holder = _holder(layer, key)
    present = holder.get(key)
    if not isinstance(value, Tensor):
        holder[key] = value
    elif not isinstance(present, Tensor):
        holder[key] = value.to(device, copy=True)
    elif (present.shape, present.dtype) == (value.shape, value.dtype):
        present.data.copy_(value)
    elif isinstance(present, nn.Parameter):
        present.data = value.to(present.device, copy=True)
    else:
        holder[key] = value.to(present.device, copy=True)


def state_of(layer: nn.Module) -> dict[str, Any]:
    parameters = dict(parameter_slots(layer).items())  # TorchScript keeps them in something other than a dict
    attributes = {
        key: value for key, value in vars(layer).items() if key not in _OF_ANY_MODULE and isinstance(value, _STATE)
    }
    for key in [key for key, attribute in attributes.items() if isinstance(attribute, Tensor)]:
        # Weight norm, spectral norm and their like compute `weight` from `weight_v` or `weight_orig` in each pass.
        if any(parameter.startswith(f"{key}_") for parameter in parameters):
            del attributes[key]
    return parameters | dict(buffer_slots(layer).items()) | attributes


def unsaved_state_of(layer: nn.Module) -> dict[str, Any]:
    """What the layer's `state_dict` leaves out, with its text."""
    state = state_of(layer) | {key: value for key, value in vars(layer).items() if isinstance(value, str)}
    return {key: value for key, value in state.items() if key in vars(layer) or key in unsaved_buffers(layer)}


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return _are_alike(first, second) and torch.equal(first, second)
    return first is second or np.array_equal(first, second)


def _holder(layer: nn.Module, key: str) -> dict[str, Any]:
    for slots in (parameter_slots(layer), buffer_slots(layer)):
        if key in slots:
            return slots
    return vars(layer)


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _are_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _has_no_mean(name: str) -> UserError:
    return UserError(
        f"The groups of the batch leave different values in {name}, and whole numbers or tensors of several "
        "shapes have no mean. So the result would depend on the layout.\n"
        "Keep it as floating-point numbers of one shape, or update it after the turn from batch.sum() or "
        "batch.gather()."
    )


def _weight_changed(name: str) -> UserError:
    return UserError(
        f"{name} was changed inside a loop over micro-batches. No weight that learns was changed in the first turns, "
        "so the run has kept no copy with which each group could start alike.\n"
        "Change it between turns, or in every turn."
    )
