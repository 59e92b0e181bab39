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
    assert seen["reductions_per_turn"] == [5 + 1, 16 + 1] * 3  # each player's weights, and its loss


def test_a_parameter_moves_only_in_the_steps_that_use_it(seen):
    assert seen["unused_parameter"] == [[1, 0.01]] * 3  # Adam's momentum would move it further on a gradient of 0


def test_a_process_goes_by_groups_without_waiting_and_the_others_follow(seen):
    assert seen["joining_on_one_rank"] == [1, [True, True]]  # half of the groups log 2


def test_ranks_start_from_the_same_weights_and_buffers(seen):
    assert "parametrizations.weight.0._u" in seen["different_initial_weights"]  # `seen` compared the ranks


def test_a_slow_rank_does_not_time_the_other_out(seen):
    assert seen["slower_than_the_timeout"] == 2


def test_drift_is_an_error_and_is_not_saved(seen, played):
    assert "step 2 without saving: the processes have drifted apart in G.bias." in seen["drifting_apart"]
    assert [each.name for each in (played / "drift" / "checkpoints").iterdir()] == ["step-00000001.safetensors"]


def test_an_infinite_loss_on_one_rank_skips_the_update_on_both(seen):
    assert seen["infinite_loss_on_one_rank"] == 1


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


def test_validation_shares_results_of_any_type_without_a_collective_on_host_tensors(seen):
    assert seen["validating_on_the_host"] == {
        "small": ["torch.int16", list(range(7))],
        "view": ["torch.int64", [[n, n] for n in range(7)]],
        "odd": ["torch.bool", [n % 2 == 1 for n in range(7)]],
    }


@pytest.mark.parametrize(
    ("what", "named"),
    [
        ("one image", "data: fingerprint is"),
        ("number of classes", "condition.classes.weight is [128, 2] on process 0 and [128, 3] on process 1"),
        ("names of classes", 'data: classes is ["a", "b"] on process 0 and ["b", "c"] on process 1'),
        ("a number", "and 0.5 on process 1"),
        ("a word", '--loss is "non-saturating" on process 0 and "hinge" on process 1'),
        ("an interval", "--checkpoint-every is 500 on process 0 and 7 on process 1"),
        ("first weights", "init_from: weights is"),
        ("target", "domains: target fingerprint is"),
        ("pairs", "data: fingerprint is"),
        ("a pin", "my dataset: version is 0 on process 0 and 1 on process 1"),
        ("held out", "evaluation: real_images is"),
    ],
)
def test_processes_that_were_given_different_things_are_refused(what, named, seen):
    assert named in seen["given_different_things"][what]


def test_the_same_data_may_be_at_another_path_on_each_machine_and_a_refused_launch_writes_nothing(seen, played):
    assert seen["given_different_things"]["only the path"] is None
    assert [each.name for each in played.glob("given-*")] == ["given-0"]


def test_all_ranks_end_at_the_same_step_when_the_time_is_up_on_one(seen, played):
    assert seen["out_of_time_on_one_rank"] == 2
    assert (played / "out of time/checkpoints/step-00000002.safetensors").exists()
