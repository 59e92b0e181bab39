"""Networks that draw, change their state or mix samples give the same run on any layout, with no edit and no flag."""

import copy
import random
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import habits
from equivalence import plain
from gan_common import UserError
from gan_common.trained import TrainedModel
from gan_common.training import EMA, normal
from habits import CASES, Layer
from support import assert_identical, complete, difference, exported, last_checkpoint, launch, metrics, training_rows
from toy import toy


@pytest.fixture(scope="module")
def three_processes(tmp_path_factory):
    output = tmp_path_factory.mktemp("habits")
    assert "processes hold different" not in launch(habits.__file__, str(output), 3, OMP_NUM_THREADS="1")
    return output


def assert_same_run(run, other):
    assert difference(last_checkpoint(run), last_checkpoint(other)) < 1e-9
    assert difference(exported(run), exported(other)) < 1e-9
    for row, expected in zip(training_rows(run), training_rows(other), strict=True):
        assert row == pytest.approx(expected, rel=1e-8, abs=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_accumulating_and_resuming_give_the_same_run(name, float64, capsys):
    habits.train(name, "whole")
    said, warned = capsys.readouterr()
    lines = [line for line in said.splitlines() if "at a time" in line]
    assert [CASES[name].reason in line for line in lines] == ([True] if CASES[name].reason else []), lines
    assert "Warning" not in warned
    habits.train(name, "accumulated", accumulation_steps=3)
    assert_same_run("accumulated", "whole")
    for steps in (1, 2, 4):
        habits.train(name, "resumed", steps=steps)
    assert_identical(last_checkpoint("resumed"), last_checkpoint("whole"))
    assert training_rows("resumed") == training_rows("whole")


@pytest.mark.parametrize("name", CASES)
def test_three_processes_give_the_same_run(name, three_processes, float64):
    habits.train(name, "run")
    assert_same_run(three_processes / "ordinary" / name, "run")


@pytest.mark.parametrize("name", habits.EXACT_CASES)
def test_an_exact_run_is_the_ordinary_one_and_has_the_same_bits_on_three_processes(name, three_processes, float64):
    habits.train(name, "exact", exact=True)
    assert_same_run("exact", three_processes / "ordinary" / name)
    assert_identical(last_checkpoint(three_processes / "exact" / name), last_checkpoint("exact"))


@pytest.mark.parametrize(
    "name", ["running-mean", "power-iteration", "minibatch-deviation", "batch-norm-subclass", "growing", "rare-rows"]
)
def test_the_run_is_plain_pytorch_on_a_copy_of_the_networks_for_each_group(name, float64):
    t = habits.train(name, "run", accumulation_steps=2)
    both = nn.ModuleDict(dict(zip("GD", habits.networks(CASES[name]), strict=True)))
    optimizers = {player: torch.optim.Adam(network.parameters(), 0.01) for player, network in both.items()}
    losses = {
        "D": lambda G, D, z, real: F.softplus(-D(real)).mean() + F.softplus(D(G(z))).mean(),
        "G": lambda G, D, z, real: F.softplus(-D(G(z))).mean(),
    }
    for habits.now.step in range(1, 5):
        z, real = (plain.gaussian(0, stream, habits.now.step, 0, 20, size) for stream, size in [("z", 3), ("real", 4)])
        for player, loss in losses.items():
            copies = [copy.deepcopy(both) for _ in range(5)]
            for twin, *group in zip(copies, z.split(4), real.split(4), strict=True):
                (loss(twin.G, twin.D, *group) / 5).backward()
            states = [twin.state_dict() for twin in copies]
            both.load_state_dict({key: sum(each[key] for each in states) / 5 for key in states[0]})
            for parameter, *twins in zip(*(each[player].parameters() for each in (both, *copies)), strict=True):
                gradients = [twin.grad for twin in twins if twin.grad is not None]
                parameter.grad = sum(gradients) if gradients else None
            optimizers[player].step()
            both.zero_grad()
    for player in (t.G, t.D):
        assert difference(player.network.state_dict(), both[player._name].state_dict()) < 1e-7


def test_each_group_turn_and_step_draws_its_own_numbers_and_a_shared_pass_repeats_them():
    t, drawn, shared = toy(generator=nn.Sequential(nn.Linear(3, 4), CASES["torch-noise"].layer())), [], []

    def loss(micro):
        drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))
        shared.append(t.G.shared(micro.z).detach())
        return t.D(micro.real).mean()

    for batch in t.batches():
        for _ in range(2):
            t.play(t.D, batch, loss)
    assert [len(set(each)) for each in zip(*drawn[1:], strict=True)] == [3 * 2 * 4] * 3  # the first pass was undone
    assert torch.equal(torch.cat(shared[-8:-4]), torch.cat(shared[-4:]))


def test_a_named_turn_logs_beside_the_usual_one():
    habits.train("lazy-penalty", "run", steps=2)
    first, second = metrics("run")
    assert "train/d_r1_loss" not in first and second["train/d_r1_grad_norm"] > 0
    assert second["train/d_loss"] == pytest.approx(first["train/d_loss"], rel=0.2) and second["train/d_r1_loss"] < 0.5


@pytest.mark.parametrize(
    "mixing",
    [
        lambda layer, x: x - x.mean(0).detach(),
        lambda layer, x: x + x.roll(1, 0),
        lambda layer, x: x / len(x),
        lambda layer, x: x + x.view(2, -1, 4).mean(0).repeat(2, 1),
        lambda layer, x: x + layer.gate * x.amax(0),
    ],
)
def test_every_way_to_mix_samples_is_noticed(mixing, capsys):
    t = toy(discriminator=nn.Sequential(nn.Linear(4, 4), Layer(mixing)))
    t.play(t.D, next(t.batches()), lambda micro: t.D(micro.real).square().mean())
    assert "D mixes the samples" in capsys.readouterr().out


def test_mixing_is_noticed_in_a_part_and_when_a_network_has_grown(capsys):
    t = toy(discriminator=nn.ModuleDict({"part": Layer(lambda layer, x: layer.extra(x - x.mean(0)))}))
    t.play(t.D, next(t.batches()), lambda micro: t.D.network.part(micro.real).square().mean())
    assert "D mixes the samples" in capsys.readouterr().out
    t = toy(discriminator=Layer(lambda layer, x: layer.gate + (x - x.mean(0) if x.shape[1] > 3 else x)), output_dir="b")
    for batch, stream in zip(t.batches(), ["z", "z", "real"], strict=True):
        t.play(t.D, batch, lambda micro, stream=stream: t.D(getattr(micro, stream)).square().mean())
        assert ("D mixes the samples" in capsys.readouterr().out) == (stream == "real")


def test_mixing_is_noticed_when_the_script_switches_it_on(capsys):
    t = toy(discriminator=Layer(lambda layer, x: layer.extra(x - x.mean(0) if layer.calls else x)))
    for batch, is_on in zip(t.batches(), [False, False, True], strict=True):
        t.D.network.calls = is_on
        t.play(t.D, batch, lambda micro: t.D(micro.real).square().mean())
        assert ("D mixes the samples" in capsys.readouterr().out) == is_on


@pytest.mark.parametrize("shut", [0.0, 1.0])
@pytest.mark.parametrize("kind", ["attribute", "buffer", "argument"])
def test_mixing_that_fades_in_is_noticed_before_it_counts(kind, shut, capsys):
    class Fading(nn.Linear):
        def forward(self, x, alpha=None):
            return super().forward(x + ((self.alpha if alpha is None else alpha) - shut) * x.std(0))

    t = toy(discriminator=(network := Fading(4, 1)))
    if kind == "buffer":
        network.register_buffer("alpha", torch.tensor(shut))
    for batch, alpha in zip(t.batches(), [shut, shut, 0.5], strict=True):
        if kind != "argument":
            network.alpha = torch.tensor(alpha) if kind == "buffer" else alpha
        t.play(t.D, batch, lambda micro, alpha=alpha: t.D(micro.real, alpha if kind == "argument" else None).mean())
    assert "D mixes the samples" in capsys.readouterr().out


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda layer, inputs, output: output + output.std(0).mean())
    return layer


def attention_over_samples():
    return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.TransformerEncoderLayer(4, 1, 8, dropout=0.0), nn.Flatten())


@pytest.mark.parametrize("make", [hooked, attention_over_samples])
def test_mixing_is_noticed_among_torchs_own_layers(make, capsys):
    t = toy(discriminator=nn.Sequential(make(), nn.Linear(4, 1)))
    t.play(t.D, next(t.batches()), lambda micro: t.D(micro.real).mean())
    assert "D mixes the samples" in capsys.readouterr().out


def test_a_running_maximum_leaves_infinity_for_the_mean_of_the_groups():
    t = toy(discriminator=nn.Sequential(Layer(habits.running_maximum), nn.Linear(4, 1)))
    t.play(t.D, batch := next(t.batches()), lambda micro: t.D(micro.real).mean())
    maxima = batch.gather(lambda micro: micro.real).view(4, -1).abs().amax(1)
    torch.testing.assert_close(t.D.network[0].highest, maxima.mean())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: nn.LazyLinear(1), "0 is a LazyLinear"), (lambda: torch.jit.script(nn.Linear(4, 1)), "0 is TorchScript")],
)
def test_a_lazy_or_scripted_layer_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        toy(discriminator=nn.Sequential(make()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_network_may_be_torchscript(capsys):
    t, frozen = toy(), torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().requires_grad_(False))
    for batch in t.batches():
        t.play(t.D, batch, lambda micro: t.D(frozen(micro.real)).mean())
    assert t.D.logged("grad_norm") > 0 and "at a time" not in capsys.readouterr().out


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)
        self.register_buffer("centre", None)

    def forward(self, z):
        if self.centre is None:
            self.centre = z.mean(0)
        return super().forward(z - self.centre).view(-1, 1, 2, 2)


def test_a_buffer_that_began_as_none_is_loaded_from_the_export():
    t = toy(generator=Centred())
    for batch in t.batches():
        t.play(t.G, batch, lambda micro: t.G(micro.z).mean())
    t.run.finish(t.G)
    assert torch.equal(TrainedModel("run", network=Centred).network.centre, t.G.network.centre)


def test_a_network_that_keeps_activations_in_a_list_is_averaged():
    t = toy(generator=nn.Sequential(nn.Linear(3, 4), Layer(lambda layer, x: vars(layer).update(kept=[x]) or x)))
    ema = EMA(t.G, 0)
    for step in t.run.steps():
        t.play(t.G, step.batch(z=normal(3)), lambda micro: t.G(micro.z).mean())
        ema.update(step)
    assert_identical(ema.for_inference().state_dict(), t.G.network.state_dict())


ON_A_DEVICE = """
import simulated_device, habits
simulated_device.install()
for name in ("growing", "running-mean", "minibatch-deviation", "torch-noise", "batch-norm-subclass", "power-iteration"):
    t, reads = habits.toy(*habits.networks(habits.CASES[name]), output_dir=name, log_every=0), []
    for batch in t.batches():
        simulated_device.host_reads.clear()
        for player in (t.D, t.G):
            t.play(player, batch, lambda micro: habits.plain_loss(t, micro))
        reads.append(len(simulated_device.host_reads))
    print(name, "waits" if reads[2] else "never waits")
"""


def test_on_another_device_they_train_and_no_ordinary_step_waits():
    said = complete([sys.executable, "-c", ON_A_DEVICE])
    assert said.count("at a time") == 2 and said.count("never waits") == 6


@pytest.mark.parametrize(("batch_size", "size"), [(64, 8), (12, 4), (4, 4), (7, 7), (10, 5)])
def test_a_group_is_norm_group_or_what_divides_the_batch(batch_size, size):
    t = toy(batch_size=batch_size, norm_group=8)
    t.play(t.D, next(t.batches()), lambda micro: t.D(micro.real).mean() * 0 + len(micro.real))
    assert t.D.logged("loss") == pytest.approx(size)


UNREPEATED = "When the turn of D is repeated"


def count_signs(layer, x):
    layer.counts += (x > 0).sum(0)
    return layer.extra(x)


def mean_on_an_object(layer, x):
    layer.notes.mean = 0.9 * layer.notes.mean + 0.1 * x.detach().mean(0)
    return layer.extra(x - layer.notes.mean)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (mean_on_an_object, UNREPEATED),
        (lambda layer, x: layer.extra(x) + np.random.default_rng().random(), UNREPEATED),
        (lambda layer, x: torch.randn_like(x) + layer.gate * np.random.default_rng().random(), UNREPEATED),
        (count_signs, "different values in D.counts"),
        (lambda layer, x: layer.extra(x) * layer.rng.random(), UNREPEATED),
        (
            lambda layer, x: layer.extra(x) * (habits.now.step == 2 and layer.gate.detach().add_(1)),
            "D.gate was changed",
        ),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_with_its_cause(function, message):
    layer = Layer(function)
    layer.rng, layer.notes = random.Random(0), SimpleNamespace(mean=0)
    layer.register_buffer("counts", torch.zeros(4, dtype=torch.int64))
    t = toy(discriminator=layer)
    with pytest.raises(UserError, match=message):
        for habits.now.step, batch in enumerate(t.batches()):
            t.play(t.D, batch, lambda micro: t.D(micro.real).mean())


def test_a_network_that_changes_and_is_no_players_must_be_tracked():
    for folder in ("tracked", "forgotten"):
        t, other = toy(output_dir=folder), Layer(habits.running_mean)
        t.run.track(**{"other": other} if folder == "tracked" else {})
        batch = next(t.batches())
        with nullcontext() if folder == "tracked" else pytest.raises(UserError, match=r"(?s)not tracked.*run.track"):
            t.play(t.D, batch, lambda micro, t=t, other=other: t.D(other(micro.real)).mean())
            torch.testing.assert_close(other.average, 0.3 * batch.mean(lambda micro: micro.real))


class Growing(nn.Linear):
    def forward(self, z, stage, *, fade):
        return {"images": (super().forward(z) * 0 + stage * fade).view(-1, 1, 2, 2)}


def test_a_generator_is_sampled_with_the_constants_that_it_was_last_trained_with():
    t = toy(generator=Growing(3, 4))
    for batch in t.batches():
        stage = t.run.step_number
        t.play(t.G, batch, lambda micro, stage=stage: t.G(micro.z, stage, fade=-1 / 3)["images"].mean())
    t.run.finish(t.G)
    assert TrainedModel("run", network=Growing(3, 4)).sample()[0].tobytes() == bytes(4)  # 3 * -1/3 is black


def test_an_overflow_stays_out_of_the_state():
    t = toy(discriminator=nn.Sequential(nn.Linear(4, 4), Layer(habits.running_mean)))
    for batch, scale in zip(t.batches(), [1, torch.inf, 1], strict=True):
        t.play(t.D, batch, lambda micro, scale=scale: t.D(scale * micro.real).mean())
    assert t.D.network[1].average.isfinite().all() and t.D.network[1].average.any()


def iterating_generator():
    drawing = Layer(lambda layer, x: habits.power_iteration(layer, x) + random.random() + np.random.rand())
    return nn.Sequential(nn.Linear(3, 4), drawing, nn.Linear(4, 64), nn.Unflatten(1, (1, 8, 8)))


def test_a_sample_does_not_depend_on_those_before_it():
    t = toy(generator=iterating_generator())
    for step in t.run.steps():
        t.play(t.G, step.batch(z=normal(3)), lambda micro: t.G(micro.z).square().mean())
    t.run.finish(t.G)
    model = TrainedModel(Path("run"), network=iterating_generator)
    assert [each.tobytes() for each in model.sample(40)[33:]] == [each.tobytes() for each in model.sample(7, start=33)]
