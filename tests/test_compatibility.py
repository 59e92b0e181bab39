"""What earlier releases wrote opens, and continues with its own recipe."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import predict
from equivalence import plain
from gan_common import UserError
from gan_common.gan import penalties
from gan_common.run import load_export, parse_settings
from gan_common.storage.checkpoints import pinned_digest
from gan_common.trained import SampleSettings, ScoreSettings, TrainedModel, compare_runs, score, write_samples
from gan_common.training.context import current_context
from released import FLAGS, FOLDER, FORMAT_2, FORMAT_2_WITH_PRESETS
from support import assert_identical, config, difference, exported, metrics, train, training_rows

GANS = ["train_dcgan", "train_cgan"]
RELEASES = {"format_2": FORMAT_2, "format_2_with_presets": FORMAT_2_WITH_PRESETS}


def released_run(name):
    return shutil.copytree(FOLDER / "runs" / name, "run")


def assert_as_the_release_continued(name, folder=FOLDER):
    before, now, expected = (
        {key: each for key, each in weights.items() if each.is_floating_point()}  # counters would set the scale
        for weights in (
            exported(folder / "runs" / name),
            exported("run"),
            load_file(folder / "continued" / name / "model.safetensors"),
        )
    )
    assert difference(now, expected) < 1e-4  # float32 rounds differently between machines and releases
    assert difference(now, expected) < difference(before, expected) / 20  # and two steps show
    for row, then in zip(training_rows("run"), training_rows(folder / "continued" / name), strict=True):
        for key, value in then.items():
            if key.endswith(("extractor", "extractor_weights", "resizing", "generated_samples", "real_samples")):
                continue  # config.json has these
            assert row[key] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-3, abs=1e-5)), key


@pytest.mark.parametrize("name", FLAGS)
def test_a_released_run_continues(name):
    before = metrics(released_run(name))
    with pytest.raises(UserError, match="--seed was 0 and is 1"):
        train(import_module(name), f"{FLAGS[name]} --steps 4 --output-dir run --seed 1")
    train(import_module(name), "--config run --steps 4 --output-dir run")
    assert metrics("run")[:2] == before
    assert_as_the_release_continued(name)


@pytest.mark.parametrize("name", FLAGS)
def test_a_run_of_format_1_continues_under_its_own_command(name):
    released_run(name)
    train(import_module(name), f"{FLAGS[name]} --steps 4 --output-dir run")
    assert_as_the_release_continued(name)


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release]])
def test_a_run_of_format_2_opens_and_continues_under_its_own_command(release, name, monkeypatch):
    # The path length's direction is as random as ever, but the release took its numbers from a stream.
    directions = plain.gaussian(0, "direction", 4, 0, 8, 3, 8, 8)[::2].float()
    monkeypatch.setattr(penalties, "KeyedNoise", lambda: lambda like: directions[current_context().groups])
    (script_name, flags), stored = RELEASES[release][name], FOLDER / release / "runs" / name
    assert_identical(load_export(shutil.copytree(stored, "run")).state_dict(), exported(stored))
    train(import_module(script_name), f"{flags} --steps 4 --output-dir run")
    assert_as_the_release_continued(name, FOLDER / release)
    train(import_module(script_name), f"{flags} --steps 5 --output-dir run")  # from what this release wrote
    assert config("run")["recipe_hash"] == config(stored)["recipe_hash"]


@pytest.mark.parametrize(("name", "flags"), [("dcgan", "--preset photos"), ("pix2pix", "--l1-weight 5")])
def test_a_run_of_format_2_refuses_another_recipe(name, flags):
    shutil.copytree(FOLDER / "format_2" / "runs" / name, "run")
    with pytest.raises(UserError, match="holds a different run"):
        train(import_module(FORMAT_2[name][0]), f"{FORMAT_2[name][1]} {flags} --steps 4 --output-dir run")


@pytest.mark.parametrize(
    ("name", "flags", "then"),
    [
        ("cyclegan", "--preset photos", {"discriminator": "projected", "batch_size": 4}),
        ("photos", "--preset photos --architecture sngan", {"architecture": "sngan", "norm_group": 8}),
        ("dcgan", "--config mine.json", {"architecture": "dcgan", "loss": "non-saturating"}),
    ],
)
def test_a_run_of_format_2_keeps_what_its_command_meant_then(name, flags, then):
    stored, todays = config(FOLDER / "format_2" / "runs" / name), import_module(FORMAT_2[name][0])
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps(stored | {"recipe": stored["recipe"] | then}))
    Path("mine.json").write_text('{"preset": "photos"}')
    settings = parse_settings(todays.Settings, todays.PRESETS, [*flags.split(), "--output-dir=run"])
    assert {key: getattr(settings, key) for key in then} == then


def test_an_adaptation_run_of_format_2_keeps_its_photos_preset_and_its_even_classes():
    stored, todays = config(FOLDER / "format_2" / "runs" / "adaptation"), import_module("train_domain_adaptation")
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps(stored | {"recipe": stored["recipe"] | {"backbone": "resnet18"}}))
    for flags in ("--preset photos --output-dir run", "--config run"):
        now = parse_settings(todays.Settings, todays.PRESETS, flags.split())
        assert (now.backbone, now.frozen_backbone, now.match_shares) == ("resnet18", False, False)
    assert parse_settings(todays.Settings, todays.PRESETS, ["--backbone=resnet18"]).match_shares


def test_a_released_run_keeps_its_sample_counts_and_its_best_score():
    best = config(Path(released_run("train_dcgan"), "export/best"))
    with pytest.raises(UserError, match="generated_samples was 16 and is 20"):
        train(import_module("train_dcgan"), "--config run --steps 4 --output-dir run --eval-samples 20")
    Path("run/export/best/config.json").write_text(json.dumps(best | {"score": best["score"] | {"value": 0.5}}))
    train(import_module("train_dcgan"), "--config run --steps 4 --output-dir run")
    assert [each.name for each in Path("run/export").iterdir() if each.is_dir()] == ["best"]
    assert config("run/export/best")["step"] == 2


def test_a_released_run_that_used_no_labels_continues_where_labels_are_found_now():
    then = config(released_run("train_dcgan"))
    then["facts"]["data"] |= {"classes": ["00000", "00001"], "labels": "those of StyleGAN's shards"}
    Path("run/config.json").write_text(json.dumps(then))
    train(import_module("train_dcgan"), "--config run --steps 4 --output-dir run")
    assert_as_the_release_continued("train_dcgan")


@pytest.mark.parametrize("name", GANS)
def test_a_released_generator_samples_scores_and_starts_a_new_run(name, capsys):
    released_run(name)
    assert_identical(load_export("run/export/best").state_dict(), exported("run"))
    (grid,) = write_samples(TrainedModel.from_pretrained("run"), SampleSettings(count=4, format="grid"))
    now, then = (np.asarray(Image.open(each), int) for each in (grid, FOLDER / "continued" / name / grid.name))
    assert np.abs(now - then).max() <= 1
    logged = metrics("run")[-1]["eval/fd_resnet18"]
    assert score("run", ScoreSettings())["fd_resnet18"] == pytest.approx(logged, rel=1e-3)
    train(import_module(name), f"{FLAGS[name]} --steps 1 --eval-every 0 --init-from run")
    said = capsys.readouterr().out
    assert "G: loaded" in said and "D: loaded" in said and "fresh" not in said


@pytest.mark.parametrize("name", ["photos", "cgan"])
def test_fine_tuning_a_run_that_is_older_than_a_size_builds_the_size_that_it_had(name, capsys):
    script, flags = FORMAT_2_WITH_PRESETS[name]
    stored = FOLDER / "format_2_with_presets" / "runs" / name
    train(import_module(script), f"{flags} --steps 1 --eval-every 0 --init-from {stored}")
    said = capsys.readouterr().out
    assert "D: loaded" in said and "fresh" not in said


def test_a_released_classifier_predicts(capsys):
    predict.main(Path(released_run("train_domain_adaptation")), "uci-digits-test", output=Path("labels.csv"))
    assert len(Path("labels.csv").read_text().splitlines()) == 501


def test_released_runs_compare():
    _, table = compare_runs([FOLDER / "runs" / name for name in FLAGS])
    for key in ("fd_resnet18", "condition_accuracy", "target_accuracy", "source_accuracy"):
        assert f"eval/{key}, final" in table
    assert f"{metrics(FOLDER / 'runs' / 'train_dcgan')[-1]['eval/fd_resnet18']:.4g} at step 2" in table


def test_a_released_run_keeps_the_default_number_of_samples_that_it_had():
    shutil.copytree(FOLDER / "format_2_with_presets" / "runs" / "pix2pix", "run")
    script = import_module("train_pix2pix")
    counts = [parse_settings(script.Settings, script.PRESETS, each).eval_samples for each in ([], ["--output-dir=run"])]
    assert counts == [1000, 2000]


def test_facts_that_runs_pin_keep_the_digest_that_the_release_gave_them():
    assert pinned_digest([3, {"w": torch.ones(2, 2)}]) == "54c2d4ddb17dcec8c13835c6078053a0"
