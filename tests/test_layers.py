"""Networks, their layout-safe form, and what is measured for inference."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

from gan_common import UserError
from gan_common.losses import AdversarialLoss
from gan_common.models import (
    DCGANDiscriminator,
    DCGANGenerator,
    NetworkSettings,
    ProjectedDiscriminator,
    build_networks,
    r3gan,
)
from gan_common.models.classifier import _QuadrantMeans
from gan_common.training import EMA, Players, in_one_call, layout_safe
from gan_common.training.context import PassContext, at
from support import is_a_trial
from toy import toy


def test_the_textbook_network_has_the_textbook_size():
    sizes = [
        sum(each.numel() for each in kind(64, 3, 64).parameters()) for kind in (DCGANGenerator, DCGANDiscriminator)
    ]
    assert sizes == [3_576_704, 2_765_568]


@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize(
    ("channels", "norm", "spectral"), [(1, "batch", False), (3, "group", True), (3, "none", False)]
)
def test_networks_fit_each_size(size, channels, norm, spectral):
    images = DCGANGenerator(size, channels, 3, 5, norm, spectral)(torch.randn(2, 5))
    assert images.shape == (2, channels, size, size) and images.abs().max() <= 1
    assert DCGANDiscriminator(size, channels, 3, norm, spectral)(images).shape == (2,)


def test_one_group_is_textbook_batch_norm_with_the_same_keys():
    plain, z = DCGANGenerator(32, 1, 4, 5), torch.randn(6, 5)
    safe = layout_safe(copy.deepcopy(plain), 6)
    assert torch.equal(safe(z), plain(z))
    assert safe.state_dict().keys() == plain.state_dict().keys()


def test_conversion_says_what_it_changed(capsys):
    class OwnNorm(nn.BatchNorm2d): ...

    layers = [nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.Dropout1d(), nn.utils.spectral_norm(nn.Linear(2, 2))]
    layout_safe(nn.Sequential(*layers, OwnNorm(2), nn.RReLU(), nn.LSTM(2, 2, 2, dropout=0.1), nn.LSTM(2, 2)), 4)
    said, warned = capsys.readouterr()
    assert "2 x BatchNorm in groups of 4, 1 x dropout keyed by place in the batch, 1 x spectral norm" in said
    assert not warned


def test_dropout_keeps_its_rate_and_draws_anew_for_each_call_group_and_step():
    dropout, masks = nn.Dropout(0.25), []
    t = toy(generator=nn.Sequential(nn.Linear(3, 4), dropout))

    def loss(micro):
        drawn = [dropout(torch.ones(len(micro.z), 500)) for _ in range(2)]
        masks.extend([] if is_a_trial() else drawn)
        return t.G(micro.z).mean()

    for batch in t.batches():
        t.play(t.G, batch, loss)
    rows = torch.cat(masks)
    assert len(rows.unique(dim=0)) == 48
    assert rows.unique().tolist() == pytest.approx([0, 4 / 3]) and rows.mean() == pytest.approx(1, abs=0.02)


def test_dropout_in_train_mode_is_refused_outside_a_turn():
    t = toy(discriminator=nn.Sequential(nn.Dropout(), nn.Linear(4, 1)))
    with pytest.raises(UserError, match="outside a turn"):
        t.D(torch.ones(8, 4))


def test_inference_statistics_are_measured_with_the_averaged_weights_and_frozen_ones_are_kept():
    pretrained = nn.BatchNorm1d(4).eval()
    pretrained.running_mean.fill_(3)
    t = toy(generator=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), pretrained))
    ema = EMA(t.G, half_life=100)
    nn.init.normal_(t.G.network[0].weight, std=10)  # the average has not seen this
    inputs = torch.randn(4, 64, 3)
    network = ema.for_inference([chunk] for chunk in inputs)

    features = nn.functional.linear(inputs, ema.state_dict()["0.weight"], ema.state_dict()["0.bias"])
    torch.testing.assert_close(network[1].running_mean, features.mean((0, 1)))
    torch.testing.assert_close(network[1].running_var, features.var(1).mean(0))
    assert network[2].running_mean.tolist() == [3] * 4
    torch.testing.assert_close(network(inputs[0][:1]), network(inputs[0])[:1])
    assert t.G.network[1].training and t.G.network[1].running_mean.tolist() == [0] * 4


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_average_has_a_spectral_norm_of_one(spectral_norm):
    torch.manual_seed(0)
    ema = EMA(toy(generator=spectral_norm(nn.Linear(3, 4, bias=False))).G, half_life=100)
    next(iter(ema.state_dict().values())).copy_(torch.eye(4, 3) * torch.tensor([1.0, 5.0, 2.0]))
    assert torch.linalg.matrix_norm(ema.for_inference([])(torch.eye(3)), 2).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_passes_that_share_a_spectral_norm_have_torchs_first_and_second_derivatives(kind, checkpointed, float64):
    plain = nn.utils.parametrizations.spectral_norm(kind(3, 4, *[2] * (kind is not nn.Linear))).eval()
    held, inputs = layout_safe(copy.deepcopy(plain).train(), 1), torch.randn(2, 5, 3, 3, 3)

    def derivatives(layer):
        with torch.no_grad():
            layer(inputs[0])  # must not leave the others a weight without a graph
        run = partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
        weight = layer.parametrizations.weight.original
        (alone,) = torch.autograd.grad(run(inputs[0]).sin().sum(), weight)
        (first,) = torch.autograd.grad(sum(run(each).sin().sum() for each in inputs), weight, create_graph=True)
        return alone, first, torch.autograd.grad(first.square().sum(), weight)

    with at(PassContext((), range(5), 1, [], learns=True)):
        torch.testing.assert_close(derivatives(held), derivatives(plain), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_move_as_the_plain_layers_do_and_ignore_an_overflow(momentum):
    norms = [nn.BatchNorm1d(4, momentum=momentum) for _ in range(2)]
    t = toy(discriminator=norms[0], norm_group=8, steps=4)
    for batch, size in zip(t.batches(), [1, 2, 3, torch.inf], strict=True):
        t.play(t.D, batch, lambda micro, size=size: t.D(size * micro.real).mean())
        if size < torch.inf:
            norms[1](size * batch.gather(lambda micro: micro.real))
    torch.testing.assert_close(*([each.running_mean, each.running_var] for each in norms))


@pytest.mark.parametrize("norm", ["batch", "none"])
def test_the_generators_first_layer_is_a_transposed_convolution(norm):
    layer, z = DCGANGenerator(32, 1, 4, 5, norm).main[0], torch.randn(3, 5, 1, 1)
    for each in layer.parameters():
        nn.init.normal_(each)
    torch.testing.assert_close(layer(z), nn.functional.conv_transpose2d(z, layer.weight, layer.bias))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 4), (5, 1), (7, 12)])
def test_the_classifiers_pooling_is_adaptive_pooling(size):
    features = torch.randn(2, 3, *size)
    torch.testing.assert_close(_QuadrantMeans()(features), nn.AdaptiveAvgPool2d(2)(features))


@pytest.mark.parametrize("architecture", ["dcgan", "sngan", "r3gan", "projected"])
def test_networks_that_were_not_converted_make_no_channels_last_tensor(architecture):
    """Apple's MPS gets that format wrong, so networks stay as they are there."""
    G, D = build_networks(NetworkSettings(architecture=architecture, width=2, latent_dim=4), 3)
    unusual = []

    def note(layer, inputs):
        unusual.extend(layer for each in inputs if torch.is_tensor(each) and not each.is_contiguous())

    with nn.modules.module.register_module_forward_pre_hook(note):
        D(G(torch.randn(4, 4)))
    assert unusual == []


def test_r3gans_grouped_convolution_has_torchs_derivatives_in_a_few_calls(float64):
    torch.manual_seed(0)
    layer, images = r3gan._GroupedConv(128), torch.randn(2, 128, 3, 3, requires_grad=True)

    def derivatives(forward):
        with torch.profiler.profile() as profile:
            loss = forward(layer, images).sin().sum()
            first = torch.autograd.grad(loss, [images, *layer.parameters()], create_graph=True)
            penalty = sum(each.square().sum() for each in first)
            second = torch.autograd.grad(penalty, [images, *layer.parameters()])
        return [*first, *second], sum(each.name == "aten::convolution" for each in profile.events())

    (ours, calls), (expected, torchs_calls) = derivatives(r3gan._GroupedConv.forward), derivatives(nn.Conv2d.forward)
    torch.testing.assert_close(ours, expected)
    assert calls < layer.groups < torchs_calls


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda network: layout_safe(network, 2), 1),
        (lambda network: network, 2),  # its BatchNorm would mix the two
        (lambda network: layout_safe(nn.Sequential(network), 2), 2),
        (lambda network: network.main.insert(1, nn.Dropout(0)) and layout_safe(network, 2), 2),
    ],
)
def test_only_our_own_networks_take_two_batches_in_one_call(change, calls, float64):
    network, images = change(DCGANDiscriminator(32, 1, 2)), torch.randn(2, 4, 1, 32, 32)
    player = Players(Accelerator(cpu=True), group_size=2).add(network, torch.optim.SGD(network.parameters()))
    expected = [player(batch) for batch in images]
    with patch.object(network, "forward", wraps=network.forward) as forward:
        torch.testing.assert_close(list(in_one_call(player, *images)), expected, rtol=1e-12, atol=1e-12)
    assert forward.call_count == calls


@pytest.mark.parametrize("count", [2, 6, 16])
def test_in_one_call_the_hinge_loss_leaves_the_last_biases_exactly_alone(count):
    torch.manual_seed(count)
    network = layout_safe(ProjectedDiscriminator(32, 3, 2, thumbnail=True), 2)
    player = Players(Accelerator(cpu=True), group_size=2).add(network, torch.optim.SGD(network.parameters()))
    real, fake = in_one_call(player, *torch.randn(2, count, 3, 32, 32))
    AdversarialLoss("hinge").discriminator(real / 100, fake / 100).backward()  # all within the margin
    assert [last.bias.grad.item() for last in network.to_logits] == [0] * 5
