"""What makes runs one experiment, what they are called, and which of their scores count."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import train_dcgan
from gan_common import UserError
from gan_common._internal.source_code import code_hash
from gan_common.evaluation import frechet_distance
from gan_common.run import parse_settings
from gan_common.storage.folder import CONFIG_KEYS
from gan_common.trained import compare_runs
from script_cases import small_extractor, train_case
from support import QUIET, ROOT, TINY, config, metrics, reset_accelerate, train, write_images
from toy import toy

MINIMAL = (ROOT / "scripts" / "train_minimal.py").read_text()
OTHER_LOSSES = MINIMAL.replace("softplus(-fake_logits).mean()", "-fake_logits.mean()")
OTHER_WORDS = MINIMAL.replace("the non-saturating loss", "my loss").replace("def main", "# Mine.\n\n\ndef main")


@pytest.fixture
def run_script(pictures, monkeypatch):
    def run(name, source, flags):
        Path(name).write_text(source)
        monkeypatch.setattr(sys, "argv", [name, *f"{QUIET} --data {pictures} --batch-size 8 --steps 1 {flags}".split()])
        reset_accelerate()
        runpy.run_path(name, run_name="__main__")

    return run


def test_an_experiment_is_what_the_code_does_whatever_its_comments_and_its_name(run_script):
    run_script("a.py", MINIMAL, "--output-dir first")
    run_script("b.py", OTHER_WORDS, "--output-dir same --seed 1")
    run_script("a.py", OTHER_LOSSES, "--output-dir other --seed 2")
    first, same, other = (config(each)["experiment_hash"] for each in ("first", "same", "other"))
    assert first == same != other
    table = compare_runs(["first", "same", "other"], format="csv")[1].splitlines()
    assert [row.split(",")[1:3] for row in table[1:]] == [["2", "0 1"], ["1", "2"]]


def test_a_run_that_continues_with_other_code_says_so_and_leaves_its_experiment(run_script, capsys):
    hashes = []
    for steps, source in enumerate([MINIMAL, OTHER_WORDS, OTHER_LOSSES, OTHER_LOSSES], 1):
        run_script("a.py", source, f"--output-dir run --steps {steps}")
        hashes.append(config("run")["experiment_hash"])
        assert ("The code has changed since step 2" in capsys.readouterr().out) == (steps == 3)
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3]


@pytest.mark.parametrize(
    "other", ["x = 0", "x = False", "x = None", "x = '1'", "x = 1.0", "y = 1", "x = 1; f()", "%magic"]
)
def test_any_change_to_what_code_does_changes_its_hash(other):
    assert code_hash([b"x = 1"]) == code_hash([b'"""Doc."""\r\nx=(1)  # one\r\n']) != code_hash([other.encode()])


def test_a_new_folder_is_named_for_what_was_changed(pictures):
    train(train_dcgan, f"{QUIET} --preset dcgan --data {pictures} --width 2 --steps 1 --seed 3")
    (folder,) = Path("runs").iterdir()
    assert re.fullmatch(rf".+-\d{{8}}-\d{{6}}-steps=1-width=2-data={pictures.name}-seed=3", folder.name)


def test_a_requeued_run_takes_back_all_that_it_logged(pictures):
    flags = f"{TINY} {QUIET} --data {pictures} --steps 1 --g_lr=0.001 --preset=dcgan"
    train(train_dcgan, f"{flags} --output-dir run")
    assert set(config("run")) == {*CONFIG_KEYS, "data_paths"}
    logged = [f"--{key}={config('run')[key]}" for key in CONFIG_KEYS]
    first, again = (
        parse_settings(train_dcgan.Settings, train_dcgan.PRESETS, flags.split() + each) for each in ([], logged)
    )
    assert first == again


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_stop_for_time_is_scored_and_chooses_no_model(is_deferred):
    for _ in range(3):  # each launch does two steps
        reset_accelerate()
        t = toy(steps=6, max_minutes=1e-9)

        def score(t=t):  # the lower the earlier, so the best on the schedule is step 4's
            t.run.report_score("x", t.run.step_number, better="lower", keep_best=t.G)

        score = t.run.evaluation(score) if is_deferred else score
        for step in t.run.steps():
            if step.every(4, and_last=True):
                score()
        t.run.finish(t.G)
    assert [row["eval/x"] for row in metrics("run")] == [2, 4, 6] and config("run/export/best")["step"] == 4


def test_a_collapse_is_measured_and_named(pictures, capsys):
    case = "train_dcgan", f"{TINY} --data {pictures} --steps 1 --eval-samples 40 --fid-features resnet18"
    train_case(case, "run", pictures, extractor=small_extractor)
    row = metrics("run")[-1]
    assert (row["eval/precision"], row["eval/recall"]) == (0, 0) and "eval/extractor" not in row
    assert 0 < row["eval/variety"] < 0.35 and "the generator has collapsed" in capsys.readouterr().out


def test_the_worst_class_is_named(pictures):
    # An untrained generator's images are grey, so they pass for the middle class alone.
    shades = {"dark": 20, "grey": 128, "light": 240}
    data = write_images("shades", {f"{name}/{n}.png": shade + n for name, shade in shades.items() for n in range(10)})
    train_case(("train_cgan", f"{TINY} --data {data} --steps 1"), "run", pictures, extractor=small_extractor)
    row = metrics("run")[-1]
    assert row["eval/worst_class_accuracy"] == 0 < row["eval/condition_accuracy"]
    assert repr(row["eval/worst_class"]) in config("run")["scores"]["eval/worst_class_accuracy"]["about"]


def test_floats_from_0_to_1_are_refused_with_advice_that_works(quick_extractor):
    first, second = torch.randint(256, (2, 9, 3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with pytest.raises(UserError, match=r"through=lambda images: 2 \* images - 1"):
        frechet_distance(first / 255, second / 255)
    rescaled = frechet_distance(first / 255, second / 255, through=lambda images: 2 * images - 1)
    assert rescaled == frechet_distance(first, second)
