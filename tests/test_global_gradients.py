"""`Batch.gradients` gives the global batch's gradients, and leaves the turn as it was."""

import pytest
import torch
from torch import nn

from gan_common import UserError
from support import assert_identical, reset_accelerate
from toy import toy, weights


def networks():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)), nn.Linear(4, 1)


def losses(G, D, z, real, size=1.0):
    fake = G(z)
    return [size * (fake - real).square().mean(), size * D(fake).tanh().mean()]


def play_with_gradients(t, batch, size=1.0, is_asked=True):
    """The gradients, and those of plain PyTorch on the whole batch."""
    parameter, gradients = t.G.network[2].weight, None
    whole = [batch.gather(lambda micro, name=name: getattr(micro, name)) for name in ("z", "real")]
    plain = [lambda x, each=each: type(each).forward(each, x) for each in (t.G.network, t.D.network)]  # no autocast
    expected = [torch.autograd.grad(each, parameter, retain_graph=True)[0] for each in losses(*plain, *whole, size)]
    with t.G.turn(batch) as micro_batches:
        if is_asked:
            gradients = batch.gradients(lambda micro: losses(t.G, t.D, micro.z, micro.real, size), parameter)
        for micro in micro_batches:
            with t.accelerator.accumulate(t.G.model):
                t.G.backward(sum(losses(t.G, t.D, micro.z, micro.real, size)))
    return gradients, expected


@pytest.mark.parametrize("layout", [{}, {"accumulation_steps": 3}, {"exact": True}], ids=str)
def test_the_gradients_are_the_whole_batchs_and_the_turn_is_unchanged(layout, float64):
    states = []
    for is_asked in (False, True):
        reset_accelerate()
        t = toy(*networks(), output_dir=str(is_asked), **layout)
        gradients, expected = play_with_gradients(t, next(t.batches()), is_asked=is_asked)
        states.append(t.G.network.state_dict() | {key: t.G.logged(key) for key in ("loss", "grad_norm")})
    torch.testing.assert_close(gradients, expected, rtol=1e-12, atol=1e-14)
    assert_identical(*states)


def test_small_gradients_survive_fp16():
    t = toy(*networks(), mixed_precision="fp16", accumulation_steps=2)
    for gradient, expected in zip(*play_with_gradients(t, next(t.batches()), size=1e-7), strict=True):
        assert (gradient - expected).norm() < 0.02 * expected.norm()


def test_an_overflow_in_fp16_skips_the_update_that_depends_on_it():
    t = toy(*networks(), mixed_precision="fp16")
    batch, before = next(t.batches()), weights(t.G)
    with t.G.turn(batch) as micro_batches:
        (gradient,) = batch.gradients(lambda micro: [1e3 * t.G(micro.z).square().mean()], t.G.network[2].weight)
        for micro in micro_batches:
            with t.accelerator.accumulate(t.G.model):
                t.G.backward(t.G(micro.z).mean() / gradient.norm())
    assert_identical(weights(t.G), before)
    assert t.G.updater.scaler.get_scale() == 32768


def test_mistakes_are_named():
    t = toy()
    batch, own = next(t.batches()), t.G.network.weight
    with pytest.raises(UserError, match="in a player's turn"):
        batch.gradients(lambda micro: [t.G(micro.z).mean()], own)
    for function, parameter, message in [
        (lambda micro: [t.D(micro.real).mean()], t.D.network.weight, "learns in that turn"),
        (lambda micro: [t.D(micro.real).mean()], own, "does not depend on the parameter"),
        (lambda micro: [t.G(micro.z)], own, "each one number"),
    ]:
        with pytest.raises(UserError, match=message), t.G.turn(batch):
            batch.gradients(function, parameter)
