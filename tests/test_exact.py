"""With --exact, every layout gives the same bits."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from exact_worker import CASES, train_exactly
from gan_common import UserError
from gan_common._internal.run_state import RunState, make_current
from gan_common.evaluation import FixedInputs
from gan_common.training import exact, normal
from gan_common.training.layout import Layout
from script_cases import GAN, train_case
from support import difference, last_checkpoint, launch, reset_accelerate, training_rows
from toy import toy, weights


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("exact")


@pytest.fixture(scope="module")
def alone(output, pictures):
    @cache
    def run(case):
        with threadpool_limits(2):  # the other layouts start with one
            train_exactly(case, output / "one" / case, pictures)
            make_current(RunState())
        return output / "one" / case

    return run


@pytest.fixture(scope="module")
def three_processes(output, pictures, alone):
    """They continue what a kill after step 1 would have left of one process's run, except the DCGAN's."""
    for case in CASES.keys() - {"dcgan"}:
        killed_after_step_1(alone(case), output / "three" / case)
    said = launch(Path(__file__).with_name("exact_worker.py"), f"{output} {pictures}", 3, OMP_NUM_THREADS="1")
    assert said.count("after step 1.") == len(CASES) - 1
    return output / "three"


def killed_after_step_1(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("export", "step-*[23].*", "*-000003.png"))
    return Path(copy)


def bits(run):
    files = [*run.glob("export/**/*.safetensors"), *run.glob("samples/*")]
    state = {name: each.numpy().tobytes() for name, each in last_checkpoint(run).items()}
    return state | {str(file.relative_to(run)): file.read_bytes() for file in files}


def assert_same_bits(run, other):
    ours, theirs = bits(run), bits(other)
    assert ours.keys() == theirs.keys() and "export/model.safetensors" in ours
    assert [name for name in ours if ours[name] != theirs[name]] == []
    assert training_rows(run) == training_rows(other)


@pytest.mark.parametrize("case", ["dcgan", "bf16"])
def test_accumulation_gives_the_same_bits(case, alone, pictures):
    train_exactly(case, "run", pictures, "--accumulation-steps 4")
    assert_same_bits(Path("run"), alone(case))


@pytest.mark.parametrize("case", CASES)
def test_three_processes_give_the_same_bits(case, alone, three_processes):
    assert_same_bits(three_processes / case, alone(case))


def test_fp16_skips_the_same_updates_and_gives_the_same_bits(pictures):
    case = ("train_dcgan", f"{GAN} --width 3 --batch-size 6 --mixed-precision fp16 --exact --steps 6 --log-every 1")
    for steps in (1, 2):
        train_case(case, steps, pictures, f"--accumulation-steps {steps}")
    assert_same_bits(Path("1"), Path("2"))
    assert 0 < training_rows("1")[-1]["train/d_skipped"] < 6


def test_a_run_that_changes_between_exact_and_ordinary_says_so(alone, pictures, capsys):
    train_case(CASES["own-habits"], killed_after_step_1(alone("own-habits"), "run"), pictures, "--steps 3")
    assert "was trained with --exact" in capsys.readouterr().err


def test_the_scores_are_among_what_is_compared(alone):
    assert "eval/fd_resnet18" in training_rows(alone("dcgan"))[-1]
    assert "eval/domain_distance" in training_rows(alone("adaptation"))[-1]


@pytest.mark.parametrize("case", ["cgan", "adaptation", "own-habits", "recipes"])
def test_an_exact_run_is_the_ordinary_one_up_to_rounding(case, pictures, float64):
    train_case(CASES[case], "exact", pictures, "--steps 2 --log-every 1 --exact")
    train_case(CASES[case], "ordinary", pictures, "--steps 2 --log-every 1")
    assert difference(last_checkpoint("exact"), last_checkpoint("ordinary")) < 1e-9
    for row, expected in zip(training_rows("exact"), training_rows("ordinary"), strict=True):
        assert row == pytest.approx(expected, rel=1e-9, abs=1e-12)


@given(st.integers(1, 40), st.integers(1, 40))
def test_the_shares_branches_make_up_one_tree_however_they_are_dealt(leaves, processes):
    terms = torch.randn(leaves, 50, generator=torch.Generator().manual_seed(0)) * torch.logspace(-20, 20, 50)

    def in_halves(rows):
        half = 2 ** ((len(rows) - 1).bit_length() - 1)
        return rows[0] if len(rows) == 1 else in_halves(rows[:half]) + in_halves(rows[half:])

    whole, layout = exact.PairwiseSum(0), Layout(leaves, processes=min(processes, leaves))
    for share in map(layout.share_of, range(layout.processes)):
        own = exact.PairwiseSum(share.start)
        for leaf in share:
            own.add({0: terms[leaf].clone()})
        for size, branch in own.branches:
            whole.add(branch, size)
    assert torch.equal(whole.collapse()[0], in_halves(terms))


def test_shared_passes_that_are_asked_for_in_another_order_give_the_same_bits():
    """Autograd adds a weight's three gradients up in the order of their forward passes."""

    def trained(accumulation):
        reset_accelerate()
        torch.manual_seed(0)
        networks = nn.Linear(3, 40), nn.Linear(40, 1)
        t = toy(*networks, exact=True, accumulation_steps=accumulation, output_dir=f"run-{accumulation}")
        for step in t.run.steps():
            batch = step.batch(z=[normal(3)] * 3)
            t.play(t.D, batch, lambda micro: sum(t.D(t.G.shared(z)).square().mean() for z in micro.z))
            t.play(t.G, batch, lambda micro: sum(t.D(t.G.shared(z)).square().mean() for z in micro.z[::-1]))
        return t.G.optimizer.state[t.G.network.weight]["exp_avg"], weights(t.G)["weight"]

    assert all(map(torch.equal, trained(1), trained(2)))


def test_groups_are_never_joined():
    batch = next(toy(exact=True, batch_size=32, norm_group=8).batches())
    assert [len(micro.z) for micro in batch.micro_batches] == [8] * 4


def test_what_networks_are_given_is_aligned_because_matrix_products_round_by_address():
    def own_stream(draw):
        return torch.zeros(8, 3)[draw.layout.rows(8, draw.groups)]

    class Kept:
        state = {"odd": torch.zeros(1), "matrix": torch.zeros(3, 3)}  # noqa: RUF012

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    for steps in (1, 2):
        t, kept = toy(exact=True, steps=steps), Kept()
        t.run.track(kept=kept)
        for step in t.run.steps():
            batch = step.batch(z=normal(3), own=own_stream)
        t.run.finish(t.G)
    tensors = [each for micro in batch.micro_batches for each in (micro.z, micro.own)] + list(kept.state.values())
    tensors += [chunk[0] for chunk in FixedInputs(640, normal(3), seed=0, device=torch.device("cpu"))]
    assert {each.data_ptr() % 64 for each in tensors} == {0}


def test_threads_are_pinned_until_a_run_that_is_not_exact(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threadpool_limits(2):
        torch.set_num_threads(2)
        toy(exact=True)
        assert {torch.get_num_threads(), *(each["num_threads"] for each in threadpool_info())} == {1}
        toy()
        assert (torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]) == (2, "2")


def test_what_cannot_be_exact_is_refused(monkeypatch):
    with pytest.raises(UserError, match="can't be combined with --compile"):
        toy(exact=True, compile=True)
    monkeypatch.setattr("gan_common.run.launch.from_all", lambda own: [own, "another card"])
    with pytest.raises(UserError, match="needs one kind of device.*another card"):
        toy(exact=True)


def test_an_operation_without_a_repeatable_kernel_is_named():
    t = toy(exact=True)
    torch.use_deterministic_algorithms(True)  # as on a GPU
    try:
        with pytest.raises(UserError, match="D's turn can't be exact.*no repeatable kernel for put_"):
            t.play(t.D, next(t.batches()), lambda micro: micro.z.put_(torch.tensor([0]), torch.ones(1)))
    finally:
        torch.use_deterministic_algorithms(False)
