"""Trouble in anything that is not training never costs any training, and no result is overwritten."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import predict
import train_dcgan
from gan_common import UserError
from gan_common._internal import memo
from gan_common.evaluation import validate
from gan_common.storage.export import has_export, replace_export
from gan_common.training import KeyedNoise
from gan_common.training.inference import settle_for_inference
from gan_common.training.networks import plain_copy
from released import FOLDER
from support import (
    DCGAN,
    QUIET,
    TINY,
    complete,
    config,
    exported,
    launch,
    metrics,
    reset_accelerate,
    train,
    training_rows,
)
from toy import toy, weights

SCORED = """
import os, signal, sys, torch
from gan_common.evaluation import validate
from toy import toy

trouble, folder, interval = sys.argv[1:]
t = toy(steps=4, log_every=1, checkpoint_every=int(interval), output_dir=folder)

def measure(z):
    if t.run.step_number == 2 and t.accelerator.is_last_process:
        if trouble.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, trouble))
        if trouble == "memory":
            torch.empty(2**60, dtype=torch.uint8)
    return t.G(z).sum(1)

@t.run.evaluation
def score():
    t.run.report_score("size", validate(t.run, torch.ones(9, 3), measure, chunk_size=2).mean(), better="lower")

for batch in t.batches():
    t.play(t.G, batch, lambda micro: t.G(micro.z).mean())
    if t.run.step_number % 2 == 0:
        score()
t.run.finish(t.G)
t.accelerator.end_training()
"""


def in_this_process(*arguments):
    reset_accelerate()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["scored.py", *arguments])
        exec(SCORED, {})


def checkpoints(run):
    return [int(each.stem[-2:]) for each in sorted(Path(run, "checkpoints").iterdir())]


def assert_continues_as_if_nothing_had_happened(interval):
    assert checkpoints("run") == [2] and "eval/size" not in metrics("run")[-1]
    for folder in ("run", "whole"):
        in_this_process("none", folder, interval)
    assert training_rows("run") == [pytest.approx(row, rel=1e-5) for row in training_rows("whole")]
    assert "eval/size" in metrics("run")[1] and not list(Path("run").glob(".evaluations*"))


@pytest.mark.parametrize(("name", "interval"), [("SIGTERM", "2"), ("SIGINT", "9"), ("SIGHUP", "9")])
def test_a_signal_in_a_score_saves_and_the_next_launch_takes_the_score(name, interval, capsys, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it would be ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    with pytest.raises(SystemExit, match=str(128 + getattr(signal, name))):
        in_this_process(name, "run", interval)
    assert "Stopped and saved after step 2" in capsys.readouterr().out
    assert_continues_as_if_nothing_had_happened(interval)


def test_a_kill_in_a_score_loses_nothing():
    Path("scored.py").write_text(SCORED)
    complete([sys.executable, "scored.py", "SIGKILL", "run", "2"], succeeds=False)
    assert_continues_as_if_nothing_had_happened("2")


def test_a_signal_to_one_of_two_processes_ends_the_score_on_both():
    Path("scored.py").write_text(SCORED)
    assert "Stopped and saved after step 2" in launch("scored.py", "SIGTERM run 9", processes=2, succeeds=False)
    assert_continues_as_if_nothing_had_happened("9")


def test_a_score_that_runs_out_of_memory_on_one_of_two_processes_costs_only_that_score():
    Path("scored.py").write_text(SCORED)
    assert "Step 2 goes without score()" in launch("scored.py", "memory run 9", processes=2)
    assert ["eval/size" in row for row in metrics("run")] == [False, False, False, True]


@pytest.mark.parametrize("error", [ZeroDivisionError(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_bug_in_an_evaluation_saves_first_and_a_full_disk_is_passed_over(error):
    t = toy()

    @t.run.evaluation
    def fails():
        t.G.network.eval()
        raise error

    def run():
        for _ in t.run.steps():
            fails()

    if isinstance(error, OSError):
        run()
    else:
        with pytest.raises(ZeroDivisionError):
            run()
    assert checkpoints("run") == ([3] if isinstance(error, OSError) else [1])
    assert t.G.network.training


def test_an_evaluation_may_not_change_tracked_state():
    t = toy()
    t.run.track(plateau=(plateau := torch.optim.lr_scheduler.ReduceLROnPlateau(t.D.optimizer)))
    steer = t.run.evaluation(lambda: plateau.step(1.0))
    with pytest.raises(UserError, match="changed tracked state"):
        for _ in t.run.steps():
            steer()


def test_a_cache_that_cannot_be_written_costs_no_score(pictures, quick_extractor, capsys):
    Path("cache").mkdir()
    Path("cache/features").touch()
    train(train_dcgan, f"{TINY} --data {pictures} --eval-samples 8 --wandb disabled --output-dir run")
    assert metrics("run")[-1]["eval/fd_resnet18"] > 0 and "features are not cached" in capsys.readouterr().err


def test_the_cache_of_features_is_bounded_and_keeps_the_newest(monkeypatch):
    monkeypatch.setenv("GAN_COMMON_CACHE", "cache")
    monkeypatch.setattr(memo, "MOST_BYTES", 100_000)
    for number in range(100):
        memo.remember({str(number): bytes(10_000)})
    assert Path("cache/features/memo.sqlite").stat().st_size < 150_000
    assert {"97", "98", "99"} <= memo.recall(map(str, range(100))).keys()


def test_sample_counts_may_change_until_a_score_is_taken(pictures, quick_extractor):
    flags = f"{TINY} --data {pictures} --wandb disabled --output-dir run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gan_common.evaluation.scorer.feature_distance", lambda *_: torch.empty(2**60))
        train(train_dcgan, f"{flags} --eval-samples 30")
    train(train_dcgan, f"{flags} --eval-samples 8 --steps 5")
    assert config("run")["facts"]["evaluation"]["generated_samples"] == 8


def test_evaluation_takes_no_more_at_once_than_the_layout_allows_and_gives_the_same(pictures, quick_extractor, float64):
    flags = f"{TINY} --data {pictures} --eval-samples 70 --wandb disabled --architecture sngan --width 2 --steps 1"
    train(train_dcgan, f"{flags} --output-dir whole")
    rows = set()
    with nn.modules.module.register_module_forward_hook(
        lambda layer, inputs, _: rows.add(len(inputs[0])) if isinstance(layer, nn.Conv2d) else None
    ):
        train(train_dcgan, f"{flags} --output-dir pieces --accumulation-steps 8")
    assert max(rows) == 8
    torch.testing.assert_close(exported("pieces"), exported("whole"), rtol=1e-9, atol=1e-12)
    assert metrics("pieces")[-1]["eval/fd_resnet18"] == pytest.approx(
        metrics("whole")[-1]["eval/fd_resnet18"], rel=1e-4
    )


@pytest.mark.parametrize("most_rows", [3, 10])
def test_statistics_measured_in_pieces_are_plain_batch_norms(most_rows, float64):
    norm = nn.BatchNorm2d(2, momentum=None)
    network = nn.Sequential(
        nn.Conv2d(2, 2, 1), norm, nn.ReLU(), nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2, momentum=None), norm
    )
    batches, measured = torch.randn(3, 10, 2, 3, 3), plain_copy(network)
    settle_for_inference(measured, [[batch] for batch in batches], most_rows)
    for batch in batches:
        network(batch)
    torch.testing.assert_close(measured.state_dict(), network.state_dict())


def test_noise_inside_a_network_does_not_depend_on_the_pieces():
    def noise(accumulation_steps):
        reset_accelerate()
        items = [{"zeros": torch.zeros(20), "name": "a"}] * 70
        return validate(
            toy(accumulation_steps=accumulation_steps).run,
            items,
            lambda chunk: KeyedNoise()(chunk["zeros"][: len(chunk["name"])]),
        )

    assert torch.equal(noise(1), noise(8)) and len(noise(1).unique(dim=0)) == 70


@pytest.mark.parametrize("stdout", ["closed pipe", "full", "ascii"])
def test_a_stdout_that_takes_nothing_does_not_end_training(stdout, pictures):
    command = [sys.executable, DCGAN, *f"{TINY} {QUIET} --data {pictures} --output-dir café".split()]
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full" if stdout == "full" else os.devnull).open("w") as file:
        environment = os.environ | ({"PYTHONIOENCODING": "ascii"} if stdout == "ascii" else {})
        result = subprocess.run(
            command, stdout=writer if stdout == "closed pipe" else file, stderr=subprocess.PIPE, env=environment
        )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"") and config("café/export")["step"] == 4


def finished(steps, **settings):
    reset_accelerate()
    t = toy(steps=steps, **settings)
    for batch in t.batches():
        t.play(t.G, batch, lambda micro: t.G(micro.z).mean())
        t.run.report_score("size", 5, better="lower", keep_best=t.G)
    t.run.finish(t.G)
    return weights(t.G)


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_more_steps_without_checkpoints_are_refused_and_wipe_nothing():
    finished(2)
    shutil.rmtree("run/checkpoints")
    before = everything_in("run")
    with pytest.raises(UserError, match="--init-from run"):
        finished(4)
    assert everything_in("run") == before


def test_a_checkpoint_of_another_run_is_refused():
    finished(2)
    finished(3, seed=1, output_dir="other")
    shutil.copy("other/checkpoints/step-00000003.safetensors", "run/checkpoints")
    with pytest.raises(UserError, match="step-00000003.safetensors is from another run"):
        finished(4)


def test_edits_to_the_model_card_survive_more_steps(capsys):
    finished(2)
    card = Path("run/export/README.md")
    finished(3)
    assert "Trained for 3 steps" in card.read_text()
    card.write_text(edited := card.read_text() + "My notes.")
    finished(4)
    assert card.read_text() == edited and "README.md may hold your edits" in capsys.readouterr().err


@pytest.mark.parametrize("moves_before_the_kill", range(7))
def test_a_kill_never_pairs_new_weights_with_an_old_config(moves_before_the_kill, monkeypatch):
    replace_export(Path("export"), dict.fromkeys(["config.json", "README.md", "model.safetensors"], b"old"))
    moves, replace = iter(range(moves_before_the_kill)), Path.replace

    def move_or_die(path, target):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    def contents():
        return [file.read_bytes() for file in Path("export").glob("[!.]*")]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move_or_die)
        replace_export(Path("export"), dict.fromkeys(["config.json", "README.md", "model.safetensors"], b"new"))
    assert not Path("export/config.json").exists() or set(contents()) == {b"old"}
    assert has_export(Path("export"))
    assert contents() == [b"new" if moves_before_the_kill > 3 else b"old"] * 3


def test_predict_leaves_no_cut_csv(monkeypatch):
    run = FOLDER / "runs" / "train_domain_adaptation"
    predict.main(run, "uci-digits-test", output=Path("first.csv"))  # fills the cache

    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="Can't write labels.csv"):
        predict.main(run, "uci-digits-test", output=Path("labels.csv"))
    assert [each.name for each in Path().iterdir()] == ["first.csv"]
