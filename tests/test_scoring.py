"""evaluate.py and compare.py."""

import copy
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import compare
import train_cgan
import train_dcgan
from gan_common import UserError
from gan_common.data import load_images
from gan_common.evaluation import extractors, feature_distance
from gan_common.models.backbones import PretrainedFeatures
from gan_common.trained import ScoreSettings, compare_runs, score
from support import (
    QUIET,
    ROOT,
    TINY,
    Pixels,
    complete,
    config,
    exported,
    launch,
    metrics,
    reset_accelerate,
    train,
    write_images,
)

EVALUATE = ROOT / "scripts" / "evaluate.py"
SCORED = f"{TINY} --wandb disabled --eval-every 2 --eval-samples 70 --eval-real-samples 30 --seed 3"


def scored(subject, **settings):
    reset_accelerate()
    return score(str(subject), ScoreSettings(**settings))


def test_every_score_equals_calculate_metrics(inception_weights, monkeypatch):
    from torch_fidelity import calculate_metrics

    monkeypatch.setattr(
        "gan_common.evaluation.metrics.feature_distance", lambda *args: 7.0
    )  # slow, and tested with training's scores
    rng = np.random.default_rng(0)
    for folder, count, brightest in [("fake", 20, 256), ("real", 10, 150)]:
        shapes = [rng.integers(0, rng.integers(60, brightest), (3, 3, 3), np.uint8) for _ in range(count)]
        write_images(folder, {f"{n}.png": Image.fromarray(each).resize((20, 20)) for n, each in enumerate(shapes)})
    ours = scored("fake", data="real", inception_weights=str(inception_weights))
    inputs = {f"input{n}": Pixels(torch.tensor(load_images(name, 20).images)) for n, name in [(1, "fake"), (2, "real")]}
    theirs = calculate_metrics(
        **inputs,
        **dict.fromkeys(["kid", "isc", "prc", "save_cpu_ram"], True),
        **dict.fromkeys(["cuda", "cache", "verbose"], False),
        feature_extractor="inception-v3-compat",
        feature_layer_prc="2048",
        feature_extractor_weights_path=str(inception_weights),
        kid_subset_size=10,
    )
    names = {"kid": "kernel_inception_distance_mean"}
    names |= {"inception_score": "inception_score_mean", "precision": "precision", "recall": "recall"}
    assert {key: ours[key] for key in names} == pytest.approx({key: theirs[names[key]] for key in names}, rel=1e-4)
    assert ours["fid"] == 7 and ours["inception_score"] > 1.01 and ours["precision"] != ours["recall"]


def test_the_script_gives_the_logged_score_on_one_process_and_on_two(pictures):
    train(train_dcgan, f"{SCORED} --data {pictures} --eval-every 4 --output-dir run")
    alone = json.loads(complete(["sh", "-c", f"{sys.executable} {EVALUATE} run 2> said"]))
    launch(EVALUATE, "run --output-dir two", processes=2)
    logged = metrics("run")[-1]["eval/fd_resnet18"]
    assert alone["fd_resnet18"] == pytest.approx(logged, rel=1e-5)
    assert json.loads(Path("two/scores.json").read_text())["fd_resnet18"] == pytest.approx(logged, rel=1e-4)
    assert not {"fid", "kid", "inception_score"} & alone.keys()
    assert (alone["protocol"]["generated_samples"], alone["protocol"]["real_samples"]) == (70, 30)
    assert "too few to compare with papers" in Path("said").read_text()


@pytest.mark.parametrize("flags", ["--channels 1", "--embedding-column vector"])
def test_conditional_exports_get_their_logged_scores_in_and_away_from_the_run(flags, pictures, quick_extractor):
    train(train_cgan, f"{SCORED} --data {pictures} {flags} --output-dir run")
    for export in ("run/export", "run/export/best"):
        assert scored(export)["fd_resnet18"] == config(export)["score"]["value"]
    shutil.copytree("run/export", "moved")
    with pytest.raises(UserError, match="Pass them as --data"):
        scored("moved")
    assert scored("moved", data=str(pictures))["fd_resnet18"] == metrics("run")[-1]["eval/fd_resnet18"]


def test_the_runs_data_is_read_as_the_run_read_it_and_other_data_plainly(quick_extractor, capsys):
    write_images(
        "data", {f"{split}/{n}.png": n * gain for split, gain in [("train", 3), ("test", 20)] for n in range(12)}
    )
    train(train_dcgan, f"{SCORED} --data data --split test --output-dir run")
    shutil.copytree("run/export", "moved")
    assert scored("run", data="data/")["fd_resnet18"] == metrics("run")[-1]["eval/fd_resnet18"]
    Path("data").rename("elsewhere")
    assert scored("moved", data="elsewhere")["fd_resnet18"] == metrics("run")[-1]["eval/fd_resnet18"]
    assert "not the images" not in capsys.readouterr().err
    assert scored("moved", data="elsewhere/train")["fd_resnet18"] != metrics("run")[-1]["eval/fd_resnet18"]
    assert "not the images" in capsys.readouterr().err
    with pytest.raises(UserError, match="That is the run's data"):
        scored("run")


def test_a_run_is_scored_with_its_own_file_of_weights_and_not_at_all_if_it_is_broken(
    pictures, quick_extractor, monkeypatch
):
    train(train_dcgan, f"{SCORED} --data {pictures} --inception-weights mine.pth --output-dir run")
    asked, load = [], extractors.load_extractor
    monkeypatch.setattr(extractors, "load_extractor", lambda *args: asked.append(args[:2]) or load(*args))
    again, logged = scored("run"), metrics("run")[-1]
    assert asked == [("resnet18", "mine.pth"), ("inception", "mine.pth")]
    assert (again["fd_resnet18"], again["fid"]) == (logged["eval/fd_resnet18"], logged["eval/fid"])
    assert again["protocol"]["fid"]["generated_samples"] == again["protocol"]["generated_samples"]
    save_file({key: each * math.nan for key, each in exported("run").items()}, "run/export/model.safetensors")
    with pytest.raises(UserError, match="not finite"):
        scored("run")


def test_a_conditional_generator_is_scored_against_images_without_labels(pictures, quick_extractor, capsys):
    train(train_cgan, f"{TINY} {QUIET} --data {pictures} --output-dir run")
    write_images("other", {f"{n}.png": 20 * n for n in range(12)})
    assert scored("run", data="other", eval_samples=20)["protocol"]["real_samples"] == 12
    assert "as many of each class" in capsys.readouterr().err


def test_a_memorised_image_stands_beside_its_original_even_if_mirrored(pictures, quick_extractor):
    originals = load_images(pictures, 32).images[::4].transpose(0, 2, 3, 1)
    write_images("copies", {f"{n}.png": each[:, ::-1] if n % 2 else each for n, each in enumerate(originals)})
    scored("copies", data=str(pictures), output_dir=Path("out"))
    grid = np.asarray(Image.open("out/nearest.png"))
    assert np.array_equal([grid[2 + 98 * row :][:96:3, 100:196:3] for row in range(10)], originals)


@pytest.mark.parametrize(
    ("subject", "settings", "message"),
    [
        ("nowhere", {"data": "real"}, "no file or folder 'nowhere'"),
        ("mixed", {"data": "real"}, "1.png has 8 px, grid.png has 20 px"),
        ("fake", {}, "as --data SOURCE"),
        ("fake", {"data": "real", "eval_samples": 9}, "each side needs 10"),
        ("fake", {"data": "real", "eval_samples": -1}, "each side needs 10"),
        ("fake", {"data": "real", "eval_samples": 13}, "has 12 images"),
        ("fake", {"data": "real", "output_dir": Path("fake/out")}, "inside the data"),
        ("fake", {"data": "real", "output_dir": Path("done")}, "holds scores already"),
    ],
)
def test_a_mistake_is_named_before_any_work(subject, settings, message, quick_extractor):
    write_images(
        ".", {f"{folder}/{n}.png": n for n in range(12) for folder in ("fake", "real")} | {"done/nearest.png": 0}
    )
    write_images("mixed", {"1.png": 0, "grid.png": Image.new("L", (20, 20))})
    with pytest.raises(UserError, match=message):
        scored(subject, **settings)
    assert not quick_extractor


def test_runs_are_compared_by_their_scores_and_the_settings_that_differ(pictures, quick_extractor, capsys):
    for name, flags in {"first": "", "$econd_$": "--g-lr 0.05 --accumulation-steps 2 --eval-samples 20"}.items():
        train(train_dcgan, f"{SCORED} --data {pictures} --output-dir {name} {flags}")
    capsys.readouterr()
    for _ in range(2):
        compare.main([Path("first"), Path("$econd_$")], along="time")
    said, warned = capsys.readouterr()
    table = {line.split("  ")[0]: line.split() for line in said.splitlines()}
    scores = {row["eval/fd_resnet18"]: row["step"] for row in metrics("$econd_$") if "eval/fd_resnet18" in row}
    assert table["eval/fd_resnet18, final"][-1] == f"{list(scores)[-1]:.4g}"
    assert table["eval/fd_resnet18, best"][-4:] == f"{min(scores):.4g} at step {scores[min(scores)]}".split()
    assert table["g_lr"][-1] == "0.05" and "accumulation_steps" in table and "d_lr" not in table
    assert "don't compare" in warned
    colours = {colour for _, colour in Image.open("comparison-2.png").convert("RGB").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours
    with pytest.raises(UserError, match="inside the data"):
        compare.main([Path("first")], output=pictures / "chart.png")
    with pytest.raises(UserError, match="Choose --keys from"):
        compare_runs(["first"], ["eval/fid"])
    with pytest.raises(UserError, match="not a run folder"):
        compare_runs(["first", "first/export"])


@pytest.mark.parametrize("counts", [(5, 9), (30, 20), (2, 200)])
def test_the_distance_of_few_samples_is_torch_fidelitys(counts):
    from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

    torch.manual_seed(0)
    sets = [torch.randn(count, 40, dtype=torch.float64) * torch.rand(40) + torch.rand(40) for count in counts]
    (expected,) = fid_statistics_to_metric(*map(fid_features_to_statistics, sets), verbose=False).values()
    assert feature_distance(*sets) == pytest.approx(expected, rel=1e-6)
    sets[0][0, 0] = math.inf
    assert math.isnan(feature_distance(*sets))


def test_a_backbones_linear_layers_compute_what_torchs_do():
    torch.manual_seed(0)
    plain, tokens = torch.nn.Linear(5, 7), torch.randn(17, 3, 5)
    quick = PretrainedFeatures(copy.deepcopy(plain), 7).network
    assert type(quick) is not torch.nn.Linear
    for input in (tokens, tokens[:, 0]):
        torch.testing.assert_close(quick(input), plain(input))
