"""Players take whole turns, and a loop that breaks the rules is told how."""

from pathlib import Path

import pytest
import torch
from torch import nn

from gan_common import UserError
from gan_common.training import Player
from support import assert_identical, is_a_trial, metrics
from toy import toy, weights


def test_a_turn_freezes_the_others_and_gives_each_parameter_its_own_state_back():
    discriminator = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))
    t = toy(discriminator=discriminator)
    before, seen = weights(t.D), []

    def loss(micro):
        seen.append(
            ([each.requires_grad for each in discriminator.parameters()], [each.training for each in discriminator])
        )
        return t.D(t.G(micro.z)).mean()

    t.play(t.G, next(t.batches()), loss)
    assert seen and all(each == ([False] * 6, [True, False, True]) for each in seen)
    assert [each.requires_grad for each in discriminator.parameters()] == [False] * 2 + [True] * 4
    assert all(each.grad is None for player in (t.G, t.D) for each in player.network.parameters())
    assert_identical(weights(t.D), before)


@pytest.mark.parametrize(("accumulation", "passes"), [(1, 1), (2, 4)])
def test_one_forward_pass_serves_both_turns_unless_accumulating(accumulation, passes):
    t, calls = toy(accumulation_steps=accumulation), []
    t.G.network.register_forward_hook(lambda *_: calls.append(not is_a_trial()))
    batch, before = next(t.batches()), weights(t.G)
    t.play(t.D, batch, lambda micro: t.D(t.G.shared(micro.z)).mean())
    assert_identical(weights(t.G), before)
    t.play(t.G, batch, lambda micro: t.D(t.G.shared(micro.z)).mean())
    assert sum(calls) == passes
    assert not torch.equal(t.G.network.weight, before["weight"])


def test_a_shared_pass_is_not_reused_once_the_weights_have_changed():
    t, outputs = toy(), []
    batch = next(t.batches())

    def loss(micro):
        fake = t.G.shared(micro.z)
        outputs.extend([] if is_a_trial() else [fake])
        return t.D(fake).mean()

    for player in (t.D, t.G, t.D):
        t.play(player, batch, loss)
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[1], outputs[2])


def leaves_early(t, batch):
    with t.D.turn(batch) as micro_batches, t.accelerator.accumulate(t.D.model):
        t.D.backward(t.D(next(micro_batches).real).mean())


def goes_backward_twice(t, batch):
    t.play(t.D, batch, lambda micro: t.D.backward(t.D(micro.real).mean()) or t.D(micro.real).mean())


def goes_backward_for_the_other(t, batch):
    t.play(t.D, batch, lambda micro: t.G.backward(t.D(micro.real).mean()))


def gives_a_loss_for_each_sample(t, batch):
    t.play(t.D, batch, lambda micro: t.D(micro.real))


def nests_turns(t, batch):
    t.play(t.D, batch, lambda micro: t.play(t.G, batch, None))


def leaves_a_gradient(t, batch):
    t.G(torch.ones(1, 3)).sum().backward()
    t.play(t.D, batch, None)


def forgets_to_track(t, batch):
    network = nn.Linear(1, 1)
    t.play(Player(network, torch.optim.Adam(network.parameters()), t.accelerator), batch, None)


def swaps_optimizers(t, batch):
    Player(nn.Linear(1, 1), torch.optim.Adam(t.G.network.parameters()), t.accelerator)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (leaves_early, "ended after 1 of 2 micro-batches"),
        (goes_backward_twice, "exactly one backward"),
        (goes_backward_for_the_other, "outside that player's turn"),
        (gives_a_loss_for_each_sample, r"shape \(4, 1\). Give backward\(\) its .mean"),
        (nests_turns, "inside D's turn"),
        (leaves_a_gradient, "G got a gradient outside its turn"),
        (forgets_to_track, "run.track"),
        (swaps_optimizers, "parameters of another network"),
    ],
)
def test_a_broken_loop_is_refused_and_changes_nothing(mistake, message):
    t = toy(accumulation_steps=2)
    before = weights(t.D)
    with pytest.raises(UserError, match=message):
        mistake(t, next(t.batches()))
    assert_identical(weights(t.D), before)
    assert all(each.requires_grad for player in (t.G, t.D) for each in player.network.parameters())


@pytest.mark.parametrize("fused", [True, False])
def test_a_non_finite_gradient_reaches_neither_weights_nor_optimizer(fused):
    t, history = toy(fused=fused, log_every=1), []
    for batch, factor in zip(t.batches(), [1, torch.nan, 1], strict=True):
        t.play(t.D, batch, lambda micro, factor=factor: factor * t.D(micro.real).mean())
        state = t.D.state_dict()["optimizer"]["weight"]
        history.append(weights(t.D) | {key: value.clone() for key, value in state.items()})
    assert_identical(history[1], history[0])
    assert history[2]["step"] == 2 and history[2]["weight"].isfinite().all()
    assert [(row["train/d_skipped"], row["train/d_loss"] is None) for row in metrics("run")] == [
        (0, False),
        (1, True),
        (1, False),
    ]


def test_weights_that_are_not_finite_never_reach_a_checkpoint():
    t = toy(checkpoint_every=1)
    with pytest.raises(UserError, match="step 1 without saving: G.bias are not finite"):
        for _ in t.batches():
            t.G.network.bias.data[0] = torch.inf
    assert list(Path("run/checkpoints").iterdir()) == []


def test_a_collapsed_loss_scale_stops_the_run():
    t = toy(steps=1000, mixed_precision="fp16")
    with pytest.raises(UserError, match=r"(?s)D's loss scale has collapsed.*bf16"):
        for step, batch in enumerate(t.batches()):
            t.play(t.D, batch, lambda micro, step=step: (torch.inf if step % 2 else 1e-3) * t.D(micro.real).mean())


@pytest.mark.parametrize(
    ("accumulation", "advice"),
    [
        (1, r"--accumulation-steps 2 \(at most 4\). The run will be the same"),
        (2, "steps 4"),
        (4, "can't be split further"),
    ],
)
def test_running_out_of_memory_says_how_to_split_the_batch(accumulation, advice):
    t = toy(discriminator=nn.BatchNorm1d(4), accumulation_steps=accumulation)
    with pytest.raises(UserError, match=f"Out of memory in D's turn.*{advice}"):
        t.play(t.D, next(t.batches()), lambda micro: torch.empty(2**60, dtype=torch.uint8))


def test_skipped_updates_are_said_at_the_end(capsys):
    t = toy()
    for batch in t.batches():
        t.play(t.D, batch, lambda micro: torch.nan * t.D(micro.real).mean())
    t.run.finish(t.G.network)
    assert "D skipped 3 update(s)" in capsys.readouterr().err


def test_a_run_whose_updates_keep_failing_stops_even_without_logging():
    t = toy(steps=1000, log_every=0)
    with pytest.raises(UserError, match=r"(?s)step 40: D's last 40 gradients were not finite.*lower learning rate"):
        for batch in t.batches():
            t.play(t.D, batch, lambda micro: torch.inf * t.D(micro.real).mean())


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_a_step_reads_nothing_back_from_the_device(precision, monkeypatch):
    t, reads = toy(steps=30, log_every=0, checkpoint_every=0, mixed_precision=precision), []
    for name in ("item", "tolist", "__bool__", "__int__", "__float__", "cpu", "numpy"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *args, original=original: reads.append(t.run.step_number) or original(*args)
        )
    for batch in t.batches():
        t.play(t.D, batch, lambda micro: t.D(t.G.shared(micro.z)).mean())
        t.play(t.G, batch, lambda micro: t.D(t.G.shared(micro.z)).mean())
    assert set(reads) == {1, 2, 4, 8, 16, 10, 20, 30}  # the checks, and the looks at the run's health
