"""Adam with Muon, against the paper's steps on whole matrices. `photos` takes it through every layout."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gan_common.training import adam


def newton_schulz(matrix):
    x = matrix / matrix.norm()
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return x


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_hidden_layers_step_on_orthogonalised_gradients_at_their_own_rate(memory_format, float64):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 40), nn.Unflatten(1, (10, 2, 2)), nn.ConvTranspose2d(10, 7, 2), nn.Conv2d(7, 7, 1)]
    ours = nn.Sequential(*layers, nn.Tanh(), nn.Conv2d(7, 3, 1)).to(memory_format=memory_format)
    plain = copy.deepcopy(ours)
    hidden = [plain[index].weight for index in (0, 2, 3)]
    others = [weight for weight in plain.parameters() if weight not in set(hidden)]
    optimizer = adam(ours, 0.01, (0.0, 0.9), muon_lr=0.03)
    reference = torch.optim.Adam([{"params": others}, {"params": hidden, "lr": 0.03}], 0.01, (0.0, 0.9))
    for z in torch.randn(3, 9, 6):
        for network in (ours, plain):
            network.zero_grad()
            network(z).square().mean().backward()
        for weight, axis in zip(hidden, (0, 1, 0), strict=True):
            rows = weight.grad.movedim(axis, 0)
            rows.copy_(newton_schulz(rows.flatten(1)).reshape(rows.shape))
        optimizer.step()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-8, atol=1e-10)


class ProductsAsOnAGPU(TorchFunctionMode):
    """Where TF32 is allowed, the factors keep 10 bits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "baddbmm") and torch.get_float32_matmul_precision() != "highest":
            args = *args[:-2], *((factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args[-2:])
        return function(*args, **kwargs or {})


def test_tf32_does_not_reach_the_orthogonalisation(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.manual_seed(0)
    layer = nn.Linear(500, 16, bias=False)
    layer.weight.grad = (torch.randn(16, 16) * 0.5 ** torch.arange(16)) @ torch.randn(16, 500)
    expected = newton_schulz(layer.weight.grad.double())
    torch.set_float32_matmul_precision("high")
    with ProductsAsOnAGPU():
        adam(layer, 0.1, (0.0, 0.9), muon_lr=0.1).step()
    assert (layer.weight.grad - expected).norm() < 2e-3 * expected.norm()


def test_frozen_layers_and_gradients_of_zero_move_nothing():
    network = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
    before, optimizer = copy.deepcopy(network.state_dict()), adam(network, 0.1, (0.0, 0.9), muon_lr=0.1)
    optimizer.step()
    (0 * network(torch.ones(1, 8))).sum().backward()
    optimizer.step()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
