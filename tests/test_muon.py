"""Adam with Muon, against the paper's steps on whole matrices. `photos` takes it through every layout."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm
from torch.overrides import TorchFunctionMode

from gan_common import UserError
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


def test_layers_of_every_kind_and_size_get_it(float64):
    torch.manual_seed(0)
    layers = [nn.Conv1d(6, 7, 3), nn.Conv3d(6, 7, 2), nn.ConvTranspose1d(6, 7, 3), nn.Linear(140, 130)]
    layers += [norm(nn.Linear(6, 7)) for norm in (spectral_norm, parametrizations.spectral_norm)]
    network = nn.Sequential(*layers, parametrizations.weight_norm(nn.Conv2d(6, 7, 2)))
    for weight in network.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer = adam(network, 0.1, (0.0, 0.9), muon_lr=0.1)
    hidden = optimizer.param_groups[1]["params"]
    gradients = [weight.grad.movedim(int(weight is layers[2].weight), 0) for weight in hidden]
    expected = [newton_schulz(gradient.flatten(1)).reshape(gradient.shape) for gradient in gradients]
    optimizer.step()
    assert len(hidden) == len(network)
    torch.testing.assert_close(gradients, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_does_not_reach_the_orthogonalisation(dtype):
    layer = nn.Linear(500, 16, bias=False, dtype=dtype)
    layer.weight.grad = lopsided_gradient().to(dtype)
    expected = newton_schulz(layer.weight.grad.double())
    with torch.autocast("cpu", torch.bfloat16):
        adam(layer, 0.1, (0.0, 0.9), muon_lr=0.1).step()
    assert (layer.weight.grad - expected).norm() < 2**-8 * expected.norm()


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(UserError, match="Embedding has none of torch's linear"):
        adam(nn.Embedding(8, 8), 0.1, (0.0, 0.9), muon_lr=0.1)
    for rate in (-1, float("nan"), float("inf")):
        with pytest.raises(UserError, match="positive number"):
            adam(nn.Linear(8, 8), 0.1, (0.0, 0.9), muon_lr=rate)
    with pytest.raises(UserError, match="closure"):
        adam(nn.Linear(8, 8), 0.1, (0.0, 0.9), muon_lr=0.1).step(lambda: 0)


def lopsided_gradient():
    torch.manual_seed(0)
    return (torch.randn(16, 16) * 0.5 ** torch.arange(16)) @ torch.randn(16, 500)


class ProductsAsOnAGPU(TorchFunctionMode):
    """Where TF32 is allowed, the factors keep 10 bits."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "baddbmm") and torch.get_float32_matmul_precision() != "highest":
            args = *args[:-2], *((factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args[-2:])
        return function(*args, **kwargs or {})


def test_tf32_does_not_reach_the_orthogonalisation(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    layer = nn.Linear(500, 16, bias=False)
    layer.weight.grad = lopsided_gradient()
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
