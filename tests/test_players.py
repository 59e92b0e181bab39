"""`Players` in a script of one's own: the plain loop's result, on any layout, with any loader, resumed or not."""

import copy
import io
import json
import sys
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset, get_worker_info

import own_loop
from gan_common import UserError
from gan_common._internal.private_names import tree_leaves
from gan_common.training import EMA, Players
from gan_common.training.layout import Layout
from own_loop import KINDS, Points, train
from support import complete, is_a_trial, launch, reset_accelerate


def accelerator_of(steps=1, **options):
    reset_accelerate()
    return Accelerator(cpu=True, gradient_accumulation_steps=steps, **options)


def one_player(network=None, steps=1, group_size=2, **options):
    network = network or nn.Linear(3, 1)
    players = Players(accelerator_of(steps, **options), group_size=group_size, seed=0)
    return players, players.add(network, torch.optim.SGD(network.parameters(), 0.1))


def rows(count=8, batch_size=8, **options):
    return DataLoader(torch.arange(3.0 * count).view(count, 3) / count, batch_size, **options)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(actual, expected, tolerance=1e-10):
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    assert len(pairs) > 10
    for one, other in pairs:
        if not isinstance(one, str | None):
            torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)


def test_it_needs_only_torch_accelerate_and_numpy_and_few_of_our_lines():
    blocked = ["torchvision", "PIL", "datasets", "wandb", "tyro", "scipy", "pyarrow", "matplotlib", "threadpoolctl"]
    code = f"""
import json, sys
sys.modules.update(dict.fromkeys({blocked}))
import own_loop
own_loop.torch.set_default_dtype(own_loop.torch.float64)
own_loop.train("shuffled", own_loop.Accelerator(cpu=True))
ours = [module for name, module in sys.modules.items() if name.startswith("gan_common")]
print(json.dumps({{module.__name__: len(open(module.__file__).readlines()) for module in ours}}))
"""
    lines = json.loads(complete([sys.executable, "-c", code]).splitlines()[-1])
    assert {name.split(".")[1] for name in lines if "." in name} == {"training", "_internal"}
    assert sum(lines.values()) <= 4000


@pytest.mark.parametrize(("group_size", "has_batch_norm"), [(8, True), (100, True), (2, False), (3, False)])
def test_one_group_is_the_plain_loop_and_so_are_several_where_nothing_mixes(group_size, has_batch_norm, float64):
    def build():
        torch.manual_seed(0)
        norm = nn.BatchNorm1d if has_batch_norm else nn.Identity
        netG = nn.Sequential(nn.Linear(4, 8, bias=False), norm(8), nn.ReLU(), nn.Linear(8, 3))
        netD = nn.Sequential(nn.Linear(3, 8, bias=False), norm(8), nn.Tanh(), nn.Linear(8, 1))
        optimizers = torch.optim.AdamW(netG.parameters(), 0.01), torch.optim.SGD(netD.parameters(), 0.1, 0.9)
        loader = DataLoader(TensorDataset(torch.randn(21, 3), torch.randn(21, 4)), 8)
        return netG, netD, *optimizers, torch.optim.lr_scheduler.StepLR(optimizers[1], 2, 0.5), loader

    netG, netD, optG, optD, schedule, loader = build()
    for _ in range(2):
        for real, z in loader:
            optD.zero_grad()
            (softplus(-netD(real)).mean() + softplus(netD(netG(z).detach())).mean()).backward()
            nn.utils.clip_grad_norm_(netD.parameters(), 0.3)
            optD.step()
            optG.zero_grad()
            (loss := softplus(-netD(netG(z))).mean()).backward()
            optG.step()
            schedule.step()
    expected = [netG.state_dict(), netD.state_dict(), optG.state_dict(), optD.state_dict(), loss.detach()]

    netG, netD, optG, optD, schedule, loader = build()
    players = Players(accelerator := accelerator_of(2), group_size=group_size)
    G, D = players.add(netG, optG), players.add(netD, optD, max_grad_norm=0.3)
    for _ in range(2):
        for batch in players.batches(loader):
            for real, z in D.turn(batch):
                D.backward(softplus(-D(real)).mean() + softplus(D(G(z))).mean())
            for _, z in G.turn(batch):
                with accelerator.accumulate(G.model):  # which does no harm
                    G.backward(softplus(-D(G(z))).mean())
            schedule.step()
    assert_same(
        [netG.state_dict(), netD.state_dict(), optG.state_dict(), optD.state_dict(), G.logged("loss")], expected
    )
    assert (accelerator.gradient_accumulation_steps, players.step, players.epoch) == (2, 6, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_and_resuming_at_any_step_give_the_same_run(kind, float64, capsys):
    expected = train(kind, accelerator_of(1), epochs=2)
    assert_same(train(kind, accelerator_of(3), epochs=2), expected)
    for stop in (2, 3, 4):  # in an epoch, after its last batch, and in the next
        state = through_a_file(train(kind, accelerator_of(1), stop=stop))
        assert_same(train(kind, accelerator_of(1), state, epochs=2), expected, tolerance=0)
    assert "Going one group" not in capsys.readouterr().out


@pytest.mark.parametrize(("processes", "steps"), [(2, 1), (3, 2)])
def test_several_processes_give_the_same_run_and_load_only_their_own(processes, steps, float64):
    for kind in KINDS:
        torch.save(train(kind, accelerator_of(2), stop=4), f"{kind}.pt")
    launch(own_loop.__file__, str(steps), processes)
    for name, state in torch.load("results.pt").items():
        assert_same(state, train(name.removesuffix(" resumed"), accelerator_of(1)), tolerance=1e-9)
    loaded, seeds = zip(*(torch.load(f"loaded-{rank}.pt") for rank in range(processes)), strict=True)
    assert sorted(index for own in loaded for index in set(own)) == list(range(64)) and len(set(seeds)) == 1


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 5), st.integers(1, 4))
def test_any_batch_is_dealt_out_once_and_only_groups_of_one_size_are_joined(size, group, processes, steps):
    layouts = [Layout(size, group, processes, rank, steps) for rank in range(processes)]
    parts = [(layout, groups) for layout in layouts for groups in layout.micro_batches]
    assert [row for layout, groups in parts for row in range(size)[layout.rows(size, groups)]] == list(range(size))
    assert sum(layout.fraction(groups) for layout, groups in parts) == pytest.approx(1)
    for layout, groups in parts:
        assert layout.samples_in(groups) == len(groups) * group or len(groups) == 1
        assert min(2, group, size) <= layout.samples_in(groups[-1:]) <= group + 1


def handed_out(loader, steps=2, group_size=2):
    players, player = one_player(steps=steps, group_size=group_size)
    seen = []
    for batch in players.batches(loader):
        for micro in player.turn(batch):
            seen += [] if is_a_trial() else [copy.deepcopy(micro)]
            player.backward(player(torch.ones(1, 3)).mean())
            if isinstance(micro, dict):
                micro.clear()  # the next pass must not notice
    return seen


Pair = namedtuple("Pair", ["left", "right"])


def test_micro_batches_have_the_loaders_structure():
    def collate(items):
        ragged = [torch.ones(item) for item in items]
        return {"pair": Pair(np.array(items), ragged), "inner": UserDict(text=tuple(map(str, items))), "task": "sort"}

    _, second = handed_out(DataLoader(range(5), 5, collate_fn=collate))
    assert second["pair"].left.tolist() == [len(each) for each in second["pair"].right] == [2, 3, 4]
    assert (second["inner"], second["task"]) == (UserDict(text=("2", "3", "4")), "sort")
    # In a batch of two, the pair of columns is as long as a column.
    first, _ = handed_out(DataLoader([(1, "a"), (2, "b")], 2), group_size=1)
    assert (first[0].tolist(), list(first[1])) == ([1], ["a"])
    # A function may drop broken items.
    kept = handed_out(DataLoader(range(8), 8, collate_fn=lambda items: torch.tensor(items[2:])))
    assert [each.tolist() for each in kept] == [[2, 3, 4, 5], [6, 7]]


def test_a_new_generator_is_a_loader_too():
    (micro,) = handed_out((torch.rand(4, 3) for _ in range(1)), steps=1)
    assert torch.equal(micro, *handed_out((torch.rand(4, 3) for _ in range(1)), steps=1)) and micro.shape == (4, 3)


def test_time_first_sequences_are_refused_unless_nothing_is_cut():
    loader = DataLoader([torch.ones(length) for length in (6, 2, 3, 4)], 4, collate_fn=pad_sequence)
    with pytest.raises(UserError, match="batch_first=True"):
        handed_out(loader)
    assert [each.shape for each in handed_out(loader, group_size=4)] == [(6, 4)]


def test_each_epoch_has_its_own_order_and_transforms_and_a_sampler_keeps_its_weights(float64):
    players, _ = one_player()
    loader = DataLoader(Points(12), 4, shuffle=True)
    epochs = [torch.cat([batch.gather(lambda micro: micro["x"]) for batch in players.batches(loader)]) for _ in "ab"]
    assert loader.dataset.loaded[:8] != loader.dataset.loaded[len(loader.dataset.loaded) // 2 :][:8]
    assert len(torch.cat(epochs).unique()) == 72
    loader = own_loop.weighted()
    for _ in range(30):
        list(players.batches(loader))
    assert np.mean(loader.dataset.loaded) == pytest.approx(38 / 3, abs=0.6)


class Opened(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.handle


def test_a_workers_own_start_function_finds_its_dataset():
    loader = DataLoader(
        Opened(), 4, num_workers=1, worker_init_fn=lambda _: setattr(get_worker_info().dataset, "handle", 7)
    )
    assert torch.cat(handed_out(loader)).tolist() == [7] * 4


def test_an_epoch_that_is_left_is_over_and_a_batch_without_a_turn_is_still_to_come():
    players, player = one_player()
    loader = rows(24)
    next(players.batches(loader))
    assert len(list(players.batches(loader))) == 3 and (players.epoch, players.step) == (2, 4)
    for _ in players.batches(loader):
        state = players.state_dict()
    players.load_state_dict(state)
    assert [len(batch) for batch in players.batches(loader)] == [8] and players.step == 7
    assert player.turns.step_number == 7


def test_the_seed_is_torchs_by_default():
    def order(seed):
        torch.manual_seed(seed)
        (batch,) = Players(accelerator_of()).batches(rows(shuffle=True))
        return batch.gather(lambda micro: micro).tolist()

    assert order(1) == order(1) != order(2)


class OwnOrder:
    rng = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(self.rng.permutation(8).tolist())


def leaves_a_turn(players, player):
    for batch in players.batches(rows(16)):
        for micro in player.turn(batch):
            player.backward(player(micro).mean())
            break


def goes_backward_itself(players, player):
    for micro in player.turn(next(players.batches(rows()))):
        player(micro).mean().backward()


def keeps_a_backward_of_its_own(players, player):
    for micro in player.turn(next(players.batches(rows()))):
        player(micro).mean().backward()
        player.backward(player(-micro).mean())


def resumes_in_other_batches(players, player):
    for batch in players.batches(rows(16)):
        batch.turns += 1
        break
    players.load_state_dict(players.state_dict())
    next(players.batches(rows(16, 4)))


def differentiates_a_frozen_output(players, player):
    for micro in player.turn(next(players.batches(rows()))):
        torch.autograd.grad(player(micro).sum(), micro)


def saves_in_a_turn(players, player):
    for _ in player.turn(next(players.batches(rows()))):
        players.state_dict()


def loads_too_early(players, player):
    EMA(player, 10)
    one_player()[0].load_state_dict(players.state_dict())


def diverges(players, player):
    for batch in players.batches(rows(400)):
        for micro in player.turn(batch):
            player.backward(player(micro).mean() * torch.nan)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (leaves_a_turn, "ended after 1 of 2 micro-batches"),
        (goes_backward_itself, "not the loss's own"),
        (differentiates_a_frozen_output, r"requires_grad_\(\) on a penalty's input"),
        (keeps_a_backward_of_its_own, "own backward"),
        (resumes_in_other_batches, r"in batches of \[8\]"),
        (lambda players, _: players.load_state_dict(one_player(group_size=4)[0].state_dict()), "group_size=4"),
        (saves_in_a_turn, "inside a turn"),
        (loads_too_early, "average 1 of Linear, which the players lack"),
        (diverges, "last 40 gradients were not finite"),
        (lambda players, player: players.load_state_dict(player.network.state_dict()), "not what players.state_dict"),
        (lambda players, player: player.turn(next(iter(rows()))), r"players.batches\(loader\)"),
        (lambda players, _: [real for real, _ in players.batches(rows())], "Unpack it in a turn"),
        (
            lambda players, _: list(players.batches(players.accelerator.prepare(rows()))),
            "Leave out accelerator.prepare",
        ),
        (lambda players, _: list(players.batches(rows(sampler=OwnOrder()))), "The sampler gives other values"),
        (lambda players, _: list(players.batches(rows(12), rows(24))), "Loader 1 ends in a short batch"),
        (lambda players, _: list(players.batches(rows(), rows(6, 6))), "Use 4 or 8"),
        (lambda players, _: list(players.batches(zip(rows(), rows(4, 4), strict=True))), "without zip"),
        (lambda players, _: list(zip(players.batches(rows()), players.batches(rows()), strict=True)), "to one call"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_and_changes_nothing(mistake, message):
    players, player = one_player(steps=2)
    before = player.network.weight.clone()
    with pytest.raises(UserError, match=message):
        mistake(players, player)
    assert torch.equal(player.network.weight, before)


SPLIT_BY_RANK = """
from test_players import *
from torch.utils.data import DistributedSampler
players = Players(Accelerator(cpu={cpu}), group_size={group})
next(players.batches(rows(16, sampler=DistributedSampler(range(16)) if {split} else None)))
"""


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"cpu": True, "group": 2, "split": True}, "Leave out DistributedSampler"),
        ({"cpu": True, "group": 8, "split": False}, "or batch_size 16, or group_size 4"),
        ({"cpu": False, "group": 2, "split": False}, "Use Accelerator(cpu=True)"),
    ],
)
def test_launches_that_would_train_on_something_else_are_refused(choices, message, tmp_path):
    (tmp_path / "script.py").write_text(SPLIT_BY_RANK.format(**choices))
    assert message in launch(tmp_path / "script.py", processes=2, succeeds=False)


def test_code_that_fails_on_one_group_is_explained_beside_its_error(capsys):
    players, player = one_player()
    with pytest.raises(RuntimeError):
        for micro in player.turn(next(players.batches(rows()))):
            player.backward(player(micro).view(-1, 4).mean())
    assert "ended on one group of 2 samples" in capsys.readouterr().err
    assert players.state_dict()["step"] == 1


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 3))

    def decode(self, code):
        return self.decoder(code)


@pytest.mark.parametrize(
    ("precision", "low"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("no", torch.float32)]
)
def test_mixed_precision_reaches_methods_and_teachers_but_not_the_loss(precision, low):
    vae, teacher, exact, saved = Autoencoder(), *(nn.Sequential(nn.Linear(3, 3)).requires_grad_(False) for _ in "abc")
    players, player = one_player(vae, mixed_precision=precision)
    types = {layer: set() for layer in (vae.decoder[0], teacher[0], exact[0], "loss")}
    for layer in list(types)[:3]:
        layer.register_forward_hook(lambda layer, _, output: None if is_a_trial() else types[layer].add(output.dtype))
    for batch in players.batches(rows(24)):
        for micro in player.turn(batch):
            decoded = vae.decode(vae.encoder(micro))
            with torch.autocast("cpu", enabled=False):
                target = exact(micro)
            features = teacher(checkpoint(saved, decoded, use_reentrant=False))
            products = features[:, None] @ target[:, :, None]
            types["loss"] |= {decoded.dtype, features.dtype, products.dtype}
            player.backward(nn.BCELoss()(products.sigmoid(), torch.ones_like(products)))
    assert list(types.values()) == [{low}, {low}, {torch.float32}, {torch.float32}]
    types[teacher[0]].clear()
    teacher(torch.ones(1, 3))
    assert types[teacher[0]] == {torch.float32} and not players.turns.grouping.reason


def test_the_state_is_plain_and_may_leave_out_what_is_frozen():
    def build():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 3000).requires_grad_(False), nn.Linear(3000, 1))
        players, player = one_player(network)
        return players, player, EMA(player, 10)

    players, player, ema = build()
    player.network.fade, player.network.table = np.float64(0.5), np.arange(3)
    for micro in player.turn(next(players.batches(rows()))):
        player.backward(player(micro).mean())
    ema.update()
    whole, small = (through_a_file(players.state_dict(with_frozen=choice)) for choice in (True, False))
    sizes = [sum(leaf.numel() for leaf in tree_leaves(each) if torch.is_tensor(leaf)) for each in (whole, small)]
    assert sizes[0] - sizes[1] == 2 * 12_000
    players, player, _ = build()
    players.load_state_dict(small)
    assert_same(players.state_dict(), whole, tolerance=0)
    assert player.network.fade == 0.5 and isinstance(player.network.table, np.ndarray)


def test_modules_may_share_an_optimizer_which_may_gain_a_group():
    first, second = nn.Linear(3, 3), nn.Linear(3, 1)
    players = Players(accelerator_of())
    optimizer = torch.optim.Adam(first.parameters())
    player, before = players.add([first, second], optimizer), second.weight.clone()
    optimizer.add_param_group({"params": second.parameters(), "lr": 0.5})
    for micro in player.turn(next(players.batches(rows()))):
        player.backward(second(first(micro)).mean())
    players.load_state_dict(through_a_file(players.state_dict()))
    torch.testing.assert_close((second.weight - before).abs(), torch.full((1, 3), 0.5))
