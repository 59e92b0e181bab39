"""Domains, honest evaluation, backbones, and labelling images with the export."""

import csv
import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import predict
import train_dcgan
import train_domain_adaptation as script
from gan_common import UserError
from gan_common.augment import Warp
from gan_common.data import DomainSettings, load_domains, load_images
from gan_common.models import Classifier
from gan_common.run import load_export
from support import (
    QUIET,
    ROOT,
    TINY,
    assert_identical,
    complete,
    config,
    exported,
    last_checkpoint,
    launch,
    metrics,
    train,
    write_images,
)
from test_logging import history, wandb_runs

SMALL = "--backbone small --width 4 --batch-size 8 --image-size 8 --steps 4 --log-every 1 --eval-every 0"
SMALL += " --wandb disabled"
STRIPES = np.tile(np.array([0, 200], np.uint8), (8, 4))
PATTERNS = {"bars": STRIPES, "=checks": STRIPES ^ STRIPES.T, "lines": STRIPES.T}


def patterns(root, counts, seed=0):
    """Noisy images whose pattern gives their class away."""
    rng, images = np.random.default_rng(seed), {}
    for name, count in counts.items():
        for number in range(count):
            images[f"{name}/{number}.png"] = PATTERNS.get(name, 0) + rng.integers(0, 50, (8, 8), np.uint8)
    return write_images(root, images)


@pytest.fixture
def data():
    patterns("source", dict.fromkeys(PATTERNS, 20))
    patterns("target", {"bars": 9, "lines": 12}, seed=1)
    return "--source source --target target"


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_target_labels_and_evaluation_change_neither_weights_nor_export(data):
    train(script, f"{SMALL} {data} --eval-every 2 --output-dir true")
    for number, path in enumerate(np.random.default_rng(0).permutation(sorted(Path("target").rglob("*.png")))):
        for folder in (Path("shuffled", list(PATTERNS)[number % 3]), Path("flat")):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / f"{number}.png")
    for target, cadence in [("shuffled", 2), ("flat", 2), ("target", 0)]:
        train(script, f"{SMALL} {data} --target {target} --eval-every {cadence} --output-dir run-{target}")
        assert_identical(exported(f"run-{target}"), exported("true"))
        assert_identical(last_checkpoint(f"run-{target}"), last_checkpoint("true"))
    assert files_of("run-shuffled/export") == files_of("run-flat/export") == files_of("true/export")
    score = config("true/export")["score"]
    assert (score["key"], score["value"]) == ("eval/source_accuracy", metrics("true")[-1]["eval/source_accuracy"])
    assert "on the images that were adapted to" in Path("true/export/README.md").read_text()
    # The shuffled labels did reach the report: they have a class that the true ones lack.
    assert metrics("run-shuffled")[-1].keys() - metrics("true")[-1].keys() == {"eval/target_class_accuracy/=checks"}
    assert "eval/target_accuracy" not in metrics("run-flat")[-1]


def test_the_baseline_is_free_of_the_target(data, pictures):
    train(script, f"{SMALL} --source source --method source-only --eval-every 4 --output-dir alone")
    in_grey = f"--target {pictures} --ignore-target-labels --channels 1"  # a colour target would bring in colour
    train(script, f"{SMALL} {data} --method source-only {in_grey} --output-dir watched")
    train(script, f"{SMALL} {data} --output-dir adapted")
    watched, alone, adapted = (
        files_of(f"{run}/export")["model.safetensors"] for run in ("watched", "alone", "adapted")
    )
    assert watched == alone != adapted


def test_every_test_image_counts_once_on_any_layout_and_classes_match_by_name(data):
    patterns("test", {"bars": 61, "lines": 90}, seed=2)
    flags = f"{SMALL} {data} --target-test test --steps 60 --eval-every 60 --lr 0.02 --augment none --norm-group 4"
    launch(ROOT / "scripts" / "train_domain_adaptation.py", f"{flags} --output-dir run --wandb offline", processes=2)
    row, test, classifier = metrics("run")[-1], load_images("test", 8), load_export("run")
    guesses = classifier(torch.tensor(test.images) / 127.5 - 1)[0].argmax(1)
    right = np.array(
        [
            classifier.arguments["classes"][guess] == test.classes[label]
            for guess, label in zip(guesses, test.labels, strict=True)
        ]
    )
    assert (row["eval/target_samples"], row["eval/target_accuracy"]) == (151, right.mean()) and right.mean() > 0.6
    per_class = {key.split("/")[-1]: value for key, value in row.items() if "class_accuracy/" in key}
    assert per_class == {"bars": right[:61].mean(), "lines": right[61:].mean()}
    assert config("run/export")["score"]["about"].endswith("on the images of --target-test")
    assert row["eval/domain_distance"] > 0 and {"eval/source_accuracy", "train/d_accuracy"} <= row.keys()
    assert {"samples/confusion.path", "samples/features.path"} <= history(wandb_runs("run")[0])[-1].keys()


def test_sources_are_matched_by_name_and_held_out_images_are_not_trained_on(pictures):
    patterns("one", {"lines": 10, "bars": 10})
    domains = load_domains(DomainSettings(source=("one", str(pictures)), source_image_sizes=(8, 16)), 12, 4)
    assert domains.classes == ["a", "b", "bars", "c", "lines"] and domains.target is None
    assert domains.sources[0].labels.tolist() == [2] * 10 + [4] * 10
    assert [part.data.images.shape for part in domains.sources] == [(20, 3, 8, 8), (40, 3, 16, 16)]
    for trained, held_out in zip(domains.sources, domains.held_out, strict=True):
        assert sorted([*trained.rows, *held_out.rows]) == list(range(len(trained.data)))
        assert 2 <= len(held_out.rows) <= len(trained.data) // 5


def test_one_folder_with_splits_serves_as_target_and_as_test(data):
    patterns("both/train", {"bars": 3, "lines": 3}, seed=2)
    patterns("both/test", {"bars": 1, "lines": 1}, seed=3)
    domains = load_domains(DomainSettings(source=("source",), target="both", target_test="both"), 8, 4)
    assert (len(domains.target.rows), len(domains.test.rows)) == (6, 2)


def test_a_target_of_one_class_keeps_its_labels(data):
    patterns("one", {"lines": 3})
    for choice in ({"target": "one"}, {"target": "target", "target_test": "one"}):
        domains = load_domains(DomainSettings(source=("source",), **choice), 8, 4)
        assert [domains.classes[label] for label in domains.test.labels] == ["lines"] * 3


def test_a_run_does_not_continue_on_other_test_images(data):
    train(script, f"{SMALL} {data} --target-test target --output-dir run")
    with pytest.raises(UserError, match="target test fingerprint was"):
        train(script, f"{SMALL} {data} --target-test source --output-dir run --steps 5")


def test_a_classifier_whose_outputs_are_not_finite_gets_no_accuracy_and_labels_nothing(data, monkeypatch):
    forward = Classifier.forward

    def overflowing(self, images):
        logits, features = forward(self, images)
        return logits if self.training else logits * torch.inf, features

    monkeypatch.setattr(Classifier, "forward", overflowing)
    train(script, f"{SMALL} {data} --eval-every 4 --output-dir run")
    assert metrics("run")[-1]["eval/target_accuracy"] is None
    with pytest.raises(UserError, match="not finite"):
        predict.main(Path("run"), "target/bars/0.png")


def test_the_default_pair_is_bundled_and_the_run_continues():
    train(script, f"{SMALL} --eval-every 4 --output-dir whole --lr-schedule constant")
    for steps in (2, 4):
        train(script, f"{SMALL} --steps {steps} --output-dir parts --lr-schedule constant")
    assert_identical(last_checkpoint("parts"), last_checkpoint("whole"))
    assert metrics("whole")[-1]["eval/target_samples"] == 500


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_updates_both_players(precision, data):
    train(
        script,
        f"{SMALL} {data} --method cdan --steps 10 --mixed-precision {precision} --eval-every 10 --output-dir run",
    )
    assert max(metrics("run")[-1][f"train/{name}_skipped"] for name in ("task", "d")) < 8


@pytest.mark.parametrize(("backbone", "flags"), [("resnet18", "--self-training-weight 1"), ("resnet50", "")])
def test_a_pretrained_backbone_learns_more_slowly_and_keeps_its_statistics(backbone, flags, data):
    flags += " --image-size 32 --batch-size 3 --steps 1 --checkpoint-every 0"
    train(script, f"{SMALL} {data} --backbone {backbone} {flags} --output-dir run")
    pretrained, trained = load_file(hf_hub_download(f"timm/{backbone}.a1_in1k", "model.safetensors")), exported("run")
    assert torch.equal(trained["backbone.resnet.bn1.running_var"], pretrained["bn1.running_var"])
    # Adam's first step moves a weight by the learning rate.
    moved = (trained["backbone.resnet.conv1.weight"] - pretrained["conv1.weight"]).abs().max().item()
    assert moved == pytest.approx(0.1 * metrics("run")[0]["train/task_lr"], rel=0.1)
    assert load_export("run")(torch.zeros(1, 1, 32, 32))[0].shape == (1, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--source source", "--method inverted needs a --target"),
        ("--source source --target odd", r"No source has the class\(es\) violet of odd.*--ignore-target-labels"),
        ("--source source --target target --target-test odd", "violet"),
        ("--source source/bars --target target", "has no labels"),
        ("--source source --target target --target-test target/bars", "9 image.* have no label"),
        ("--source source --target target --split test", "(?s)In source: .*apply to every domain"),
        ("--source source --target source --source-weights 1 2", r"2 value\(s\) for 1 source"),
        ("--source source --target source --source-weights 0", "all 0"),
        ("--frozen-backbone", "need a pretrained backbone"),
        ("--frozen-backbone --backbone resnet18 --augment photos", "can't augment"),
        ("--source source --target target --backbone resnet18 --channels 4", "sees three channels"),
        ("--source source source --target target --source-batch-sizes 10 7 --accumulation-steps 4", "such as 8 8"),
    ],
)
def test_mistakes(flags, message, data):
    patterns("odd", {"bars": 2, "violet": 2})
    with pytest.raises(UserError, match=message):
        train(script, f"{SMALL} {flags}")
    assert not Path("runs").exists()


def test_warps_do_what_they_say():
    ramp = torch.linspace(-1, 1, 33).expand(1, 1, 33, 33)
    middle, most = torch.full((1, 5), 0.5), torch.ones(1, 5)
    torch.testing.assert_close(Warp()(ramp, most), ramp)
    torch.testing.assert_close(Warp(zoom=(2, 2))(ramp, middle), ramp / 2)
    torch.testing.assert_close(Warp(zoom=(0.5, 0.5))(ramp, middle), (2 * ramp).clamp(-1, 1))
    torch.testing.assert_close(Warp(degrees=90)(ramp, most), -ramp.transpose(2, 3))
    assert Warp(zoom=(2, 2))(ramp, most)[0, 0, 0, 16].item() == pytest.approx(0.5, abs=0.02)  # a crop at the edge


def test_predict_writes_csv_in_which_names_stay_text(data):
    train(script, f"{SMALL} {data} --method source-only --steps 80 --lr 0.02 --augment none --output-dir run")
    patterns("new", {"=checks": 1, "lines": 1}, seed=3)
    Path("new/=checks/0.png").rename("new/=1+1.png")
    Path("new/lines/0.png").rename('new/é, "b".png')
    complete([sys.executable, ROOT / "scripts" / "predict.py", "run", "new", "--output", "labels.csv"])
    header, *rows = csv.reader(io.StringIO(Path("labels.csv").read_text(encoding="utf-8")))
    assert header == ["image", "label", "confidence"]
    assert [row[:2] for row in rows] == [["'=1+1.png", "'=checks"], ['é, "b".png', "lines"]]
    assert all(1 / 3 < float(row[2]) <= 1 for row in rows)
    with pytest.raises(UserError, match="exists already"):
        predict.main(Path("run"), "new", output=Path("labels.csv"))


def test_predict_prints_nothing_but_csv_and_refuses_a_generator(data, capsysbinary):
    train(script, f"{SMALL} {data} --output-dir run")
    train(train_dcgan, f"{TINY} {QUIET} --data source --output-dir gan")
    capsysbinary.readouterr()
    predict.main(Path("run/export"), "target")
    assert [line.split(b",")[0] for line in capsysbinary.readouterr().out.splitlines()[:2]] == [b"image", b"bars/0.png"]
    with pytest.raises(UserError, match="holds a DCGANGenerator"):
        predict.main(Path("gan"), "target")
