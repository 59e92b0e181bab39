"""What must hold between ranks, on two real processes."""

import json
from pathlib import Path

import pytest
import torch

from gan_common import UserError
from support import launch, metrics
from toy import toy


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        launch(Path(__file__).with_name("ranks_worker.py"), processes=2)
    return folder


@pytest.fixture(scope="module")
def seen(played):
    first, second = (json.loads((played / f"seen-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


def test_an_fp16_overflow_in_d_on_one_rank_skips_d_alone_on_every_rank(seen, played):
    (d_weights, d_scales), (g_weights, g_scales) = (
        zip(*(step[name] for step in seen["overflow_on_one_rank"]), strict=True) for name in "DG"
    )
    assert d_weights[0] == d_weights[1] != d_weights[2]
    assert g_weights[0] != g_weights[1] != g_weights[2]
    assert (d_scales, g_scales) == ((65536, 32768, 32768), (65536,) * 3)
    logged = [
        (row["train/d_skipped"], row["train/g_skipped"], row["train/d_loss_scale"])
        for row in metrics(played / "overflow")
    ]
    assert logged == [(0, 0, 65536), (1, 0, 32768), (1, 0, 32768)]


def test_gradients_cross_processes_once_per_turn(seen):
    assert seen["reductions_per_turn"] == ["D", "G"] * 3


def test_an_unused_parameter_is_named(seen):
    assert "does not depend on spare" in seen["unused_parameter"]
    assert "requires_grad_(False)" in seen["unused_parameter"]


def test_accumulating_the_wrong_model_is_refused(seen):
    assert "accumulate(D.model)" in seen["accumulating_the_wrong_model"]


def test_ranks_start_from_the_same_weights_and_buffers(seen):
    assert "parametrizations.weight.0._u" in seen["different_initial_weights"]  # `seen` compared the ranks


def test_a_slow_rank_does_not_time_the_other_out(seen):
    assert seen["slower_than_the_timeout"] == 2


def test_drift_is_an_error_and_is_not_saved(seen, played):
    assert "step 2 without saving: the processes have drifted apart in G.bias." in seen["drifting_apart"]
    assert [each.name for each in (played / "drift" / "checkpoints").iterdir()] == ["step-00000001.safetensors"]


def test_an_infinite_loss_on_one_rank_skips_the_update_on_both(seen):
    assert seen["infinite_loss_on_one_rank"] == 1


def test_the_throwaway_pass_takes_ddps_path_for_gpus_and_leaves_no_gradient(seen):
    assert seen["with_inputs_moved_as_on_a_gpu"]


def test_state_that_differs_is_restored_to_each_process_and_refuses_another_number(seen, played):
    assert seen["state_that_differs"] == [3, 33]
    with pytest.raises(UserError, match="a different counter for each of 2 processes, and this launch has 1"):
        next(toy(output_dir=str(played / "differs"), steps=4).run.steps())


def test_a_global_mean_that_would_hang_is_refused(seen):
    assert "Ask before the loop" in seen["a_global_mean_inside_an_uneven_loop"]


def test_masks_are_gathered_and_counted_over_uneven_shares(seen):
    assert seen["masks_and_counts"] == [[False, True, False, True, False], 2, 0.4]


def test_global_gradients_are_the_whole_batchs(seen):
    for gradients, expected, _ in seen["global_gradients"]:
        torch.testing.assert_close(torch.tensor(gradients), torch.tensor(expected))
