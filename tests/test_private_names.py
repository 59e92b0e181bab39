"""What we rely on of torch's and Accelerate's private names. A failure here means that an upgrade has moved one."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from gan_common._internal import private_names as private


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_the_base_classes_of_layers():
    assert issubclass(nn.BatchNorm2d, private.BatchNorm) and issubclass(nn.SyncBatchNorm, private.BatchNorm)
    assert issubclass(nn.InstanceNorm2d, private.NormWithStatistics)
    assert not issubclass(nn.InstanceNorm2d, private.BatchNorm)
    assert issubclass(nn.Dropout2d, private.Dropout)


def test_batch_norm_of_any_shape():
    assert private.BatchNormOfAnyShape(3)(torch.randn(2, 3, 1, 2, 1, 2)).shape == (2, 3, 1, 2, 1, 2)


def test_trees():
    tree = {"a": [1, "text"], "b": (2,)}
    assert private.tree_leaves(tree) == [1, "text", 2]
    assert private.tree_unflatten(*private.tree_flatten(tree)) == tree
    assert private.tree_map(str, tree) == {"a": ["1", "text"], "b": ("2",)}
    assert private.tree_map_only(int, abs, {"a": [-1, "text"]}) == {"a": [1, "text"]}


def test_operations_on_lists():
    tensors = [torch.zeros(2)]
    private.foreach_copy_(tensors, [torch.ones(2)])
    private.foreach_add_(tensors, 1)
    private.foreach_mul_(tensors, [3.0])
    private.foreach_lerp_(tensors, [torch.zeros(2)], 0.5)
    assert private.foreach_mul(tensors, 2)[0].tolist() == [6, 6]
    assert private.foreach_div(tensors, private.foreach_norm(tensors))[0].tolist() == pytest.approx([0.5**0.5] * 2)


def test_times_changed():
    assert private.times_changed(torch.zeros(1).add_(1).add_(1)) == 2


def test_as_own_base():
    base = torch.zeros(4, requires_grad=True).clone()
    own = private.as_own_base(base.view(2, 2))
    assert own.data_ptr() == base.data_ptr() and own._base is None


def test_is_in_backward():
    seen, leaf = [private.is_in_backward()], torch.zeros((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(private.is_in_backward()))
    leaf.backward()
    assert seen == [False, True]


def test_the_slots_of_a_layer():
    layer = nn.BatchNorm1d(1, affine=False, track_running_stats=False)
    assert private.parameter_slots(layer) == {"weight": None, "bias": None}
    assert private.buffer_slots(layer)["running_mean"] is None


def test_the_hooks_of_a_layer():
    layer = nn.Identity()
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    assert (private.hooks_before_forward(layer), private.hooks_after_forward(layer)) == ([print], [repr])


def test_the_parts_of_spectral_norm():
    torch.manual_seed(0)
    layer = spectral_norm(nn.Conv2d(2, 3, 2), n_power_iterations=200)
    norm, weight = layer.parametrizations.weight[0], layer.parametrizations.weight.original
    assert isinstance(norm, private.SpectralNormParametrization)
    assert layer.weight.shape == weight.shape  # which iterates
    (u, v), matrix = private.singular_vectors(norm), private.as_matrix(norm, weight)
    torch.testing.assert_close(u @ matrix @ v, torch.linalg.matrix_norm(weight.flatten(1), 2))


def test_a_fused_optimizer_skips_on_the_device():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad, fused = torch.ones(1), torch.optim.Adam([weight], fused=True)
    assert private.can_skip_on_device(fused) and not private.can_skip_on_device(torch.optim.Adam([weight]))
    fused.found_inf = torch.ones(())
    fused.step()
    assert weight.item() == 0


def test_compiling_in_place_and_undoing_it():
    def failing_backend(graph, inputs):
        raise ValueError

    network = nn.Sequential(nn.Linear(1, 1))
    private.compile_in_place(network, 64, lambda call, x: call(x), backend=failing_backend)
    with pytest.raises(Exception) as raised:
        network(torch.ones(1))
    assert private.is_compiler_error(raised.value) and not private.is_compiler_error(RuntimeError())
    private.undo_compile(network)
    assert network(torch.ones(1)).shape == (1,)


def test_the_innermost_mode():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert private.innermost_mode() is mode
    assert private.innermost_mode() is None


def test_accelerates_autocast_can_be_set_aside():
    network, x = Accelerator(cpu=True, mixed_precision="bf16").prepare(nn.Linear(9, 9)), torch.randn(9)
    with private.without_autocast(network):
        assert torch.equal(network(x), nn.Linear.forward(network, x))
    assert not torch.equal(network(x), nn.Linear.forward(network, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_being_in_a_checkpoint(reentrant):
    seen = []

    def function(x):
        seen.append(private.is_in_a_checkpoint())
        return x.sin()

    function(checkpoint(function, torch.ones((), requires_grad=True), use_reentrant=reentrant)).backward()
    assert seen == [True, False, True]


def test_the_buffers_that_are_not_saved():
    (layer := nn.Module()).register_buffer("cache", torch.ones(1), persistent=False)
    assert private.unsaved_buffers(layer) == {"cache"}


def test_the_store_of_the_process_group(process_group):
    private.process_group_store().set("key", "value")
    assert private.process_group_store().get("key") == b"value"


def test_worker_processes_and_stop_workers():
    others = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(100), num_workers=1))
    assert set(multiprocessing.active_children()) - others == set(private.worker_processes(batches)) != set()
    private.stop_workers(batches)
    assert not set(multiprocessing.active_children()) - others


def test_a_second_accelerator_may_have_another_precision():
    Accelerator(cpu=True, mixed_precision="no")
    private.forget_earlier_accelerator()
    assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
