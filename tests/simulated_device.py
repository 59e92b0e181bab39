"""A second device without a GPU. Its tensors hold real CPU values, refuse to mix with CPU tensors as CUDA's do, and
note every operator and every read by the host. It has CUDA's autocast lists, and notes what CUDA can't do or gets
wrong, such as a collective on a tensor of the host. It knows nothing else of cuDNN, NCCL or CUDA graphs.

`install` can't be undone, so call it in a process of its own.
"""

import copy
import os
import re
from functools import partial
from pathlib import Path

import torch
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten

operators = []  # the names of those that a GPU would launch
host_reads = []  # the names of those for which the host would wait
collectives = []  # the names of those that were called from Python
faults = []  # what CUDA would refuse or get wrong. To raise in a backward pass would abort the process

_CROSSING = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be the CPU's
_NO_KERNEL = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_NO_KERNEL |= {aten.new_empty_strided, aten.resize_}
_WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
_WAITING |= {aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave}  # their shapes depend on values
_NOT_DETERMINISTIC = {  # those of torch.use_deterministic_algorithms' list that networks are made of
    aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward, aten.adaptive_max_pool2d_backward,
    aten.avg_pool3d_backward, aten.fractional_max_pool2d_backward, aten.max_unpool2d, aten.grid_sampler_2d_backward,
    aten.upsample_linear1d_backward, aten.upsample_bicubic2d_backward, aten._upsample_bicubic2d_aa_backward,
    aten._upsample_bilinear2d_aa_backward, aten.reflection_pad1d_backward, aten.reflection_pad2d_backward,
    aten.upsample_bilinear2d_backward, aten.nll_loss2d_forward, aten.histc,
}  # fmt: skip


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        geometry = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=f"{NAME}:0", **geometry)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = OnDevice(self.held.clone()).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({key: each for key, each in vars(self).items() if key != "held"}, memo))
        return twin

    def __repr__(self):
        return f"OnDevice({self.held})"


def _flat(arguments):
    """An operator's arguments nest one level at most, and torch's pytrees would take most of the time."""
    return [leaf for each in arguments for leaf in (each if type(each) in (list, tuple) else [each])]


def _map(change, value):
    return type(value)(_map(change, each) for each in value) if type(value) in (list, tuple) else change(value)


def _run(operator, *args, **kwargs):
    kind, leaves = operator.overloadpacket, _flat([*args, *kwargs.values()])
    if kind not in _CROSSING:
        _refuse_mixed_devices(operator, _flat([args[0], *args[2:]]) if kind in _INDEXING else leaves)
    _note_what_fails_on_cuda(kind, args)
    to_the_host = (kwargs.get("device") or torch.device(NAME)).type == "cpu"
    to_the_host |= kind is aten.copy_ and not isinstance(args[0], OnDevice)
    by_a_mask = kind is aten.index and any(each is not None and each.dtype == torch.bool for each in args[1])
    if (to_the_host and kind in _CROSSING) or kind in _WAITING or by_a_mask:
        host_reads.append(kind.__name__)
    elif not (operator.is_view or kind in _NO_KERNEL or torch.Tag.inplace_view in operator.tags):
        operators.append(kind.__name__)

    given = {id(each.held): each for each in leaves if isinstance(each, OnDevice)}
    kwargs = {name: _map(_on_the_cpu, each) for name, each in kwargs.items()}
    result = _CPU_FORMS.get(kind, operator)(*_map(_on_the_cpu, args), **kwargs)

    def wrap(held):
        if not isinstance(held, torch.Tensor):
            return held
        if not operator._schema.is_mutable or id(held) not in given:
            return OnDevice(held)
        tensor = given[id(held)]
        if (tensor.shape, tensor.stride()) != (held.shape, held.stride()):  # an `out` that was resized
            tensor.data = OnDevice(held)
        return tensor

    return result if to_the_host else _map(wrap, result)


def _refuse_mixed_devices(operator, leaves):
    if any(isinstance(each, torch.Tensor) and not isinstance(each, OnDevice) and each.ndim for each in leaves):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got some on the CPU.")


def _note_what_fails_on_cuda(kind, args):
    if kind in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        faults.append(f"{kind.__name__} has no deterministic form")
    if kind is aten.avg_pool2d_backward and any(args[4]) and not args[1].is_contiguous():
        faults.append("padded pooling has a wrong gradient on channels-last tensors")  # pytorch/pytorch#188344


def _collective(name, usual, *args, **kwargs):
    if any(isinstance(each, torch.distributed.ProcessGroup) for each in (*args, *kwargs.values())):  # the hosts' own
        return usual(*args, **kwargs)
    if any(isinstance(each, torch.Tensor) and not isinstance(each, OnDevice) for each in tree_leaves((args, kwargs))):
        faults.append(f"NCCL's {name} takes no tensor of the host")
    collectives.append(name)
    args, kwargs = tree_map(_on_the_cpu, (args, kwargs))
    return usual(*args, **kwargs)


def _autocast_lists():
    """Each operator that CUDA's autocast changes, with the name of its list in torch's own header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        listed = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            yield getattr(getattr(aten, name), overload or "default"), policy


def _autocast(operator, policy, *args, **kwargs):
    def is_cast(each):
        return isinstance(each, OnDevice) and each.is_floating_point() and each.dtype != torch.float64

    is_low = all(each.dtype != torch.float32 for each in tree_leaves((args, kwargs)) if is_cast(each))
    stays_low = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and is_low)
    dtype = torch.get_autocast_dtype(NAME) if stays_low else torch.float32
    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(is_cast, lambda each: each.to(dtype), (args, kwargs))
        return operator(*args, **kwargs)


def _on_the_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.held if isinstance(value, OnDevice) else value


def _convolution_backward(gradient, input, weight, stride, padding, dilation, transposed, extra, groups, wanted):
    bias = [gradient.shape[1]]
    return aten.convolution_backward(
        gradient, input, weight, bias, stride, padding, dilation, transposed, extra, groups, wanted
    )


_CPU_FORMS = {
    aten.convolution_overrideable: aten.convolution,
    aten.convolution_backward_overrideable: _convolution_backward,
}


class _Backend(_DummyBackendModule):
    """It draws from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    library = install.library = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(factory, partial(_run, factory), "PrivateUse1")
    # torch.tensor(..., device=...) goes round __torch_dispatch__.
    library.impl("_copy_from", lambda source, target, *_: _run(aten.copy_.default, target, source), "PrivateUse1")
    others = install.others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator, policy in _autocast_lists():
        library.impl(operator, partial(_autocast, operator, policy), "AutocastPrivateUse1")
    _foreach_utils._foreach_supported_types.append(OnDevice)
    for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single", "broadcast"):
        setattr(torch.distributed, name, partial(_collective, name, getattr(torch.distributed, name)))
    torch.Generator = _Generator
    torch.accelerator.synchronize = lambda device=None: host_reads.append("synchronize")
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that `to` keeps parameters, as it does for a GPU
    torch.autograd.set_multithreading_enabled(False)
    os.environ["ACCELERATE_TORCH_DEVICE"] = NAME
