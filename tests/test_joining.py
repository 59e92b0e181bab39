"""Any loss and any network give the same run on any layout, and groups are joined wherever that is right."""

import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

import habits
from gan_common import UserError
from gan_common.data import dataset_stream
from gan_common.trained import TrainedModel
from gan_common.training import Player, normal
from habits import Layer
from support import reset_accelerate
from toy import toy


def of(function):
    return partial(Layer, lambda layer, x: function(x))


JOINABLE = {
    "dropout": partial(nn.Dropout, 0.3),
    "dropout in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3, inplace=True)),
    "batch norm": partial(nn.BatchNorm1d, 4),
    "batch norm of images": lambda: nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.BatchNorm2d(2), nn.Flatten()),
    "synchronised batch norm": partial(nn.SyncBatchNorm, 4),
    "spectral norm": lambda: spectral_norm(nn.Linear(4, 4)),
    "the older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "noise": of(lambda x: x + torch.randn(len(x), 1) + torch.rand(size=x.shape) + torch.normal(0, 1, x.shape)),
    "labels": of(lambda x: x + torch.randint(3, (len(x), 1)) + x.softmax(1).multinomial(1)),
    "stochastic depth": of(lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.8)),
    "a sampled posterior": of(lambda x: torch.distributions.Normal(x, 0.1).rsample() + torch.normal(x, 0.1)),
    "gumbel softmax": of(F.gumbel_softmax),
    "attention": of(lambda x: F.scaled_dot_product_attention(*[x.view(-1, 2, 2)] * 3, dropout_p=0.2).flatten(1)),
    "power iteration": partial(Layer, habits.power_iteration),
    "counter": partial(Layer, habits.counter),
}
MIXING = {
    "maximum": of(lambda x: x / x.abs().max()),
    "shuffle": of(lambda x: x + x[torch.randperm(len(x))]),
    "coin": of(lambda x: x * random.random()),
    "running mean": partial(Layer, habits.running_mean),
    "deviation": partial(Layer, habits.strided_deviation),
}
PARTS = JOINABLE | MIXING


def penalised(D, real, fake):
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).detach().requires_grad_()
    slope = torch.autograd.grad(D(between).sum(), between, create_graph=True)[0].norm(dim=1)
    return D(fake).mean() - D(real).mean() + (slope - 1).square().mean()


def relativistic(D, real, fake):
    real, fake = D(real), D(fake)
    return F.softplus(fake.mean() - real).mean() + F.softplus(fake - real.mean()).mean()


def plain(D, real, fake):
    return F.softplus(-D(real)).mean() + F.softplus(D(fake)).mean()


def weighted(D, real, fake):
    logits = torch.cat([D(real), D(fake)], 1)
    return F.cross_entropy(logits, (real[:, 0] > 0).long(), weight=torch.tensor([1.0, 5.0]))


COUPLED = {
    "relativistic": relativistic,
    "weighted": weighted,
    "top-k": lambda D, real, fake: F.softplus(D(fake)).flatten().topk(len(fake) // 2).values.mean(),
    "sum": lambda D, real, fake: F.softplus(D(fake)).sum(),
    "contrastive": lambda D, real, fake: F.cross_entropy(D(fake) @ D(real).T, torch.arange(len(real))),
    "feature matching": lambda D, real, fake: (D(real).mean(0) - D(fake).mean(0)).square().sum(),
}
LOSSES = {"plain": plain, "penalised": penalised} | COUPLED


def train(parts, loss, folder, **flags):
    """Without layout_safe. Returns their state and whether groups were joined."""
    reset_accelerate()
    t = toy(**{"batch_size": 16, "norm_group": 4, "steps": 3, "output_dir": str(folder)} | flags)
    networks = [
        nn.Sequential(nn.Linear(4, 4), *(PARTS[each]() for each in parts), nn.Tanh(), nn.Linear(4, n)) for n in (4, 1)
    ]
    # Adam would blow the rounding of a gradient that is truly 0 up to a whole step.
    G, D = (Player(each, torch.optim.SGD(each.parameters(), 0.05, momentum=0.5), t.accelerator) for each in networks)
    t.run.track(A=G, B=D)
    for habits.now.step, batch in enumerate(t.batches(), 1):
        for player in (D, G):
            t.play(player, batch, lambda micro: loss(D, micro.real, G.shared(micro.real)))
    t.run.finish(t.G)
    state = torch.cat([each.flatten() for network in networks for each in network.state_dict().values()])
    return state, not D.state_dict()["one_group_at_a_time"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(list(PARTS)), max_size=3),
    st.sampled_from(list(LOSSES)),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_networks_and_losses_of_random_parts_give_their_groups_run(parts, loss, accumulation, seed):
    torch.set_default_dtype(torch.float64)
    try:
        with TemporaryDirectory() as root:
            run = partial(train, parts, LOSSES[loss], seed=seed)
            by_groups = run(Path(root, "groups"), accumulation_steps=4)[0]
            joined = run(Path(root, "joined"), accumulation_steps=accumulation)[0]
            run(Path(root, "resumed"), accumulation_steps=accumulation, steps=2)
            resumed = run(Path(root, "resumed"), accumulation_steps=accumulation)[0]
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(joined, by_groups, rtol=1e-9, atol=1e-9)
    assert torch.equal(resumed, joined)


@pytest.mark.parametrize("part", JOINABLE)
def test_draws_and_state_are_no_reason_to_go_by_groups(part):
    joined, was_joined = train([part], penalised, "joined")
    assert was_joined
    torch.testing.assert_close(
        joined, train([part], penalised, "groups", accumulation_steps=4)[0], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_that_couples_samples_is_found_in_the_first_step_in_any_precision(loss, precision):
    assert train([], LOSSES[loss], "run", steps=1, batch_size=32, mixed_precision=precision)[1] == (loss not in COUPLED)


@pytest.mark.parametrize("weight", [lambda step: step == 7, lambda step: max(step - 6, 0) / 10])
def test_a_loss_that_starts_between_two_powers_of_two_is_found_at_once(weight, capsys):
    t = toy(steps=7)
    for step, batch in enumerate(t.batches(), 1):
        factor = weight(step)

        def loss(micro, factor=factor):
            extra = 0 if factor is False else factor * t.D(micro.real).mean().square()
            return t.D(micro.real).mean() + extra

        t.play(t.D, batch, loss)
        assert ("at a time" in capsys.readouterr().out) == (step == 7)


def test_a_ramp_is_checked_a_few_times_and_other_steps_make_one_pass():
    t, passes = toy(steps=200), []
    for step, batch in enumerate(t.batches(), 1):
        t.play(t.D, batch, lambda micro, step=step: passes.append(step) or step / 200 * t.D(micro.real).mean())
    checked = {step for step in passes if passes.count(step) > 1}
    assert checked >= {1, 2, 4, 8, 16, 32, 64, 128} and len(checked) < 20


def test_a_relu_that_rounding_flips_is_no_reason_to_go_by_groups(capsys):
    """Every unit is at its kink, and the size of the micro-batch decides on which side."""
    t = toy(batch_size=64, norm_group=8)

    def loss(micro):
        logits = t.D(micro.real)
        rounding = (logits.detach() * 1e7 * len(logits)).sin()
        return F.softplus(logits).mean() + 0.01 * (logits - logits.detach() + 1e-9 * rounding).relu().mean()

    for batch in t.batches():
        t.play(t.D, batch, loss)
    assert "at a time" not in capsys.readouterr().out


def test_code_that_fails_on_a_group_is_told_its_size():
    t = toy(discriminator=nn.Linear(40, 1), batch_size=40, norm_group=8)
    with pytest.raises(UserError, match=r"(?s)fails on one group of 8 samples.*--norm-group"):
        t.play(t.D, next(t.batches()), lambda micro: t.D(micro.real.view(-1, 40)).mean())


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_generator_of_the_scripts_own_is_refused(accumulation):
    t, rng = toy(accumulation_steps=accumulation), np.random.default_rng(0)
    step = next(t.run.steps())
    with pytest.raises(UserError, match="When the turn of D is repeated"):
        t.play(t.D, step.batch(real=normal(4)), lambda micro: t.D(micro.real + rng.random()).mean())
    with pytest.raises(UserError, match="The stream own gives other values"):
        step.batch(own=lambda draw: draw.to_device(draw.share(rng.random(8))))

    class Noisy(list):
        def __getitem__(self, index):
            return rng.random()

    with pytest.raises(UserError, match="Noisy gives other values"):
        step.batch(items=dataset_stream(Noisy(range(9)), workers=0))


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_tracked_object_that_changes_in_the_loop_is_refused(accumulation):
    class Anchor(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    t, anchor = toy(accumulation_steps=accumulation), Anchor()
    t.run.track(anchor=anchor)
    with pytest.raises(UserError, match="anchor changes inside a loop"):
        t.play(t.D, next(t.batches()), lambda micro: anchor.update(last=micro.real.mean()) or t.D(micro.real).mean())


class Fading(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)
        self.alpha, self.stage, self.dropout = 0.0, "first", nn.Dropout(0.5)
        self.register_buffer("unsaved", torch.zeros(2), persistent=False)

    def forward(self, z):
        return (self.dropout(super().forward(z)) * self.alpha).view(-1, 1, 2, 2)


def test_what_the_script_sets_on_a_network_is_in_checkpoints_and_exports():
    for steps in (2, 3):
        reset_accelerate()
        t, other = toy(generator=Fading(), steps=steps), Fading()
        t.run.track(other=other)
        for batch in t.batches():
            for network in (t.G.network, other):
                network.alpha += 0.25
                network.stage += "!"
                network.dropout.p /= 2
                network.unsaved += 1
            t.play(t.G, batch, lambda micro, t=t: t.G(micro.z).mean())
        t.run.finish(t.G)
    for network in (t.G.network, other, TrainedModel("run", network=Fading).network):
        assert (network.alpha, network.stage, network.dropout.p) == (0.75, "first!!!", 1 / 16)
    assert t.G.network.unsaved.tolist() == other.unsaved.tolist() == [3, 3]


@pytest.mark.parametrize("accumulation", [1, 4])
def test_hidden_state_is_refused_in_the_step_in_which_it_begins_to_count(accumulation):
    t, seen = toy(accumulation_steps=accumulation, steps=6), []

    def loss(micro, step):
        seen.append(step)
        return t.D(micro.real * len(seen) if step == 6 else micro.real).mean()

    with pytest.raises(UserError, match="is repeated"):
        for step, batch in enumerate(t.batches(), 1):
            t.play(t.D, batch, partial(loss, step=step))
    assert seen[-1] == 6


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_gradient_may_be_clipped_after_the_loop_and_not_inside_it(accumulation):
    t = toy(accumulation_steps=accumulation)
    clip, batches = partial(t.accelerator.clip_grad_norm_, list(t.D.network.parameters()), 0.01), t.batches()

    def play(is_inside):
        with t.D.turn(next(batches)) as micro_batches:
            for micro in micro_batches:
                with t.accelerator.accumulate(t.D.model):
                    t.D.backward(t.D(micro.real).mean())
                    if is_inside and t.accelerator.sync_gradients:
                        clip()
            clip()

    play(is_inside=False)
    assert t.D.logged("grad_norm") == pytest.approx(0.01, rel=1e-3)
    with pytest.raises(UserError, match="max_grad_norm"):
        play(is_inside=True)


def test_sparse_gradients_reach_their_optimizer():
    t, table = toy(), nn.Embedding(3, 4, sparse=True)
    player, before = Player(table, torch.optim.SparseAdam(table.parameters(), 0.1), t.accelerator), table.weight.clone()
    t.run.track(table=player)
    t.play(player, next(t.batches()), lambda micro: player((micro.z[:, 0] > 0).long()).mean())
    assert (before - table.weight).mean(1).tolist() == pytest.approx([0.1, 0.1, 0], abs=1e-4)


def test_another_optimizer_is_refused():
    t = toy()
    t.D.optimizer = torch.optim.SGD(t.D.network.parameters())
    with pytest.raises(UserError, match="keeps the optimizer"):
        t.play(t.D, next(t.batches()), None)
