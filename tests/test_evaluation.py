"""Scores equal torch-fidelity's own, on any layout, and leave training alone."""

import csv
import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train_dcgan
from equivalence import plain
from gan_common import UserError
from gan_common._internal import memo
from gan_common._internal.run_state import RunState, make_current
from gan_common.data import load_images
from gan_common.evaluation import check_copying, extractors, feature_distance, picture_grid, scorer
from gan_common.run import load_export
from gan_common.trained import compare_runs
from support import (
    DCGAN,
    QUIET,
    TINY,
    Pixels,
    assert_identical,
    config,
    exported,
    last_checkpoint,
    launch,
    metrics,
    train,
    training_rows,
    write_images,
)

SCORED = f"{TINY} --wandb disabled --eval-every 2 --eval-samples 70"


def generated(run, count):
    z = torch.cat([plain.gaussian(0, "evaluation/samples/noise", chunk, 0, 64, 8) for chunk in (1, 2)])[:count].float()
    with torch.no_grad():
        return ((load_export(f"{run}/export")(z) + 1) * 127.5).round().to(torch.uint8)


def test_the_plain_command_logs_calculate_metrics_fid_where_torchs_cache_has_inception(inception_weights, monkeypatch):
    from torch_fidelity import calculate_metrics
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    monkeypatch.setenv("TORCH_HOME", "torch")
    Path("torch/hub/checkpoints").mkdir(parents=True)
    Path("torch/hub/checkpoints", URL_INCEPTION_V3.rpartition("/")[2]).symlink_to(inception_weights)
    folder = write_images(
        "data", {f"{n}.png": np.random.default_rng(n).integers(0, 256, (32, 32), np.uint8) for n in range(5)}
    )
    train(train_dcgan, f"{TINY} --eval-samples 7 --wandb disabled --data {folder} --output-dir run")
    expected = calculate_metrics(
        input1=Pixels(generated("run", 7)),
        input2=Pixels(torch.tensor(load_images(folder, 32).images)),
        fid=True,
        feature_extractor_weights_path=str(inception_weights),
        cuda=False,
        cache=False,
        verbose=False,
        save_cpu_ram=True,
    )["frechet_inception_distance"]
    row = metrics("run")[-1]
    assert expected > 1 and row["eval/fid"] == pytest.approx(expected, rel=1e-5)
    assert "7 generated and 5 real" in config("run")["scores"]["eval/fid"]["about"]
    assert config("run/export/best")["score"]["value"] == row["eval/fd_resnet18"]


def test_fid_changes_nothing_else_and_a_cpu_takes_it_last_from_all_the_samples(pictures, quick_extractor, capsys):
    flags = f"{SCORED} --data {pictures}"
    train(train_dcgan, f"{flags} --output-dir offline")
    assert capsys.readouterr().err == "Warning: There will be no FID. GitHub is out of reach.\n"
    train(train_dcgan, f"{flags} --inception-weights file --output-dir run")
    rows = training_rows("run")
    assert [row["step"] for row in rows if row.pop("eval/fid", None)] == [4] and rows == training_rows("offline")
    assert_identical(best("run"), best("offline"))
    assert [each.name for each in Path("run/export").glob("best*")] == ["best"]
    assert [config("run")["facts"]["fid"][f"{side}_samples"] for side in ("generated", "real")] == [70, 40]

    train(train_dcgan, f"{flags} --inception-weights file --eval-samples 20 --output-dir fewer")
    table = list(csv.DictReader(io.StringIO(compare_runs(["run", "fewer"], ["eval/fid"], format="csv")[1])))
    for row, count in zip(table, ["70 generated and 40", "20 generated and 20"], strict=True):
        logged = metrics(row["experiment"])[-1]["eval/fid"]
        assert float(row[f"eval/fid (from {count} real images), final mean"]) == logged


def best(run):
    return load_export(f"{run}/export/best").state_dict()


def test_fid_keeps_the_fewer_samples_that_an_earlier_release_took_on_a_cpu(pictures, quick_extractor):
    flags = f"{SCORED} --data {pictures} --inception-weights f --output-dir run"
    train(train_dcgan, f"{flags} --steps 2")
    earlier = config("run")
    earlier["facts"]["fid"] |= {"generated_samples": 20, "real_samples": 20}
    Path("run/config.json").write_text(json.dumps(earlier))
    train(train_dcgan, flags)
    assert "20 generated and 20 real" in config("run")["scores"]["eval/fid"]["about"]


def test_the_cache_of_features_removes_no_file_of_the_users(pictures, quick_extractor, monkeypatch):
    Path("cache/features").mkdir(parents=True)
    (stranger := Path("cache/features", f"{'a' * 32}.safetensors")).write_text("Notes")
    monkeypatch.setattr(memo, "MOST_BYTES", 0)
    for count in (8, 9):
        train(train_dcgan, f"{SCORED} --data {pictures} --steps 1 --eval-samples {count}")
    assert stranger.read_text() == "Notes"


def test_resnet18_scores_the_same_on_two_processes_and_is_never_called_fid(pictures, capsys):
    flags = f"{SCORED} --data {pictures} --eval-every 4 --eval-samples 150 --g-lr 0"
    train(train_dcgan, f"{flags} --output-dir one")
    output = launch(DCGAN, f"{flags} --output-dir two", processes=2, GAN_COMMON_CACHE="another-cache")
    one, two = metrics("one")[-1], metrics("two")[-1]
    assert two["eval/fd_resnet18"] == pytest.approx(one["eval/fd_resnet18"], rel=1e-4)
    assert "eval/fid" not in one and "FID from" not in output + capsys.readouterr().out
    (line,) = [each for each in output.splitlines() if "FID" in each]
    assert "weights-inception" in line and "--inception-weights FILE" in line
    assert output.count("Finished 4 steps") == 1 and "on 2 cpu process(es)" in output


def test_resnet18_tells_real_images_from_damaged_ones():
    data = load_images("fashion-mnist-sample", 32)
    extractor = extractors.load_extractor("resnet18", None, torch.device("cpu"))
    sets = (data.images[:200], data.images[200:400], data.images[data.labels == 1][:200])
    reference, *others = (extractor(torch.tensor(each)) for each in sets)
    real, one_class = (feature_distance(each, reference) for each in others)
    assert 2 * real < one_class


def test_exactly_the_samples_asked_for_are_scored_and_real_statistics_are_cached_by_content(quick_extractor):
    seen = quick_extractor
    write_images("data", {f"{n}.png": 10 * n for n in range(9)})
    flags = f"{SCORED} --eval-every 4"
    train(train_dcgan, f"{flags} --data data --output-dir first")
    assert [len(batch) for batch in seen] == [9, 64, 6]
    assert torch.equal(torch.cat(seen[1:])[:, :1], generated("first", 70))
    Path("data").rename("moved")
    train(train_dcgan, f"{flags} --data moved --output-dir second")
    assert [len(batch) for batch in seen[3:]] == [64, 6]
    write_images("moved", {"0.png": 255})
    train(train_dcgan, f"{flags} --data moved --output-dir third")
    assert [len(batch) for batch in seen[5:]] == [9, 64, 6]


@pytest.fixture(scope="module")
def clothes():
    """ResNet-18's features of 60 images that train, of 60 others, and of the first 60 with noise."""
    images = torch.tensor(load_images("fashion-mnist-sample", 32).images[:120])
    noise = torch.randint(-4, 5, images[:60].shape, generator=torch.Generator().manual_seed(0))
    extractor = extractors.load_extractor("resnet18", None, torch.device("cpu"))
    return extractor(torch.cat([images, (images[:60] + noise).clamp(0, 255).byte()])).split(60)


def test_copies_are_warned_of_and_new_images_are_not(clothes, capsys):
    training, new, copies = clothes
    healthy = check_copying(new, training)
    assert healthy["nearest_distance"] == pytest.approx(healthy["nearest_distance_held_out"], rel=0.15)
    assert healthy["too_near"] == pytest.approx(healthy["too_near_held_out"], abs=0.15)
    held_out = [torch.cdist(training[[n]], training[torch.arange(60) != n]).min() for n in range(60)]
    assert healthy["nearest_distance_held_out"] == pytest.approx(torch.stack(held_out).median().item(), rel=1e-4)
    assert check_copying(new, training.repeat(2, 1)) == pytest.approx(healthy)  # duplicates count once
    assert check_copying(copies, training[:9]) == check_copying(copies * torch.nan, training) == {}
    line = torch.rand(2, 500, 1, generator=torch.Generator().manual_seed(0))
    assert check_copying(*line)  # in data with few degrees of freedom, new images are often close to old ones
    assert capsys.readouterr().err == ""
    rough_copies = torch.lerp(training, new, 0.3)
    for generated in (copies, rough_copies, torch.cat([new, training[:10]])):
        make_current(RunState())
        check_copying(generated, training.repeat(2, 1))
        assert "is copying" in capsys.readouterr().err


def test_evaluating_or_not_gives_the_same_weights(pictures):
    flags = f"{TINY} --data {pictures} --g-spectral-norm --mixed-precision bf16"
    train(train_dcgan, f"{flags} {QUIET} --log-every 0 --output-dir without")
    train(train_dcgan, f"{flags} {SCORED} --eval-samples 8 --sample-every 1 --output-dir with")
    assert_identical(last_checkpoint("with"), last_checkpoint("without"))
    assert_identical(exported("with"), exported("without"))


def test_the_best_generator_outlives_a_collapse_and_a_restart(pictures, quick_extractor, monkeypatch, capsys):
    scores = iter([50.0, 20.0, float("nan"), 90.0])
    monkeypatch.setattr(scorer, "feature_distance", lambda *args: next(scores))
    train(train_dcgan, f"{SCORED} --data {pictures} --output-dir run")
    at_step_4 = load_export("run/export").state_dict()
    train(train_dcgan, f"{SCORED} --data {pictures} --output-dir run --steps 8")
    assert "final 90.00, best 20.00 at step 4" in capsys.readouterr().out
    assert_identical(load_export("run/export/best").state_dict(), at_step_4)
    assert [(config(each)["step"], config(each)["score"]["value"]) for each in ("run/export", "run/export/best")] == [
        (8, 90),
        (4, 20),
    ]


def test_a_run_keeps_its_first_extractor_and_its_sample_counts(pictures, quick_extractor):
    flags = f"{SCORED} --data {pictures} --output-dir run"
    train(train_dcgan, f"{flags} --fid-features inception --inception-weights file")
    train(train_dcgan, f"{flags} --steps 6 --eval-every 0")
    train(train_dcgan, f"{flags} --steps 8 --inception-weights file")
    assert "eval/fid" in metrics("run")[-1] and "eval/fd_resnet18" not in metrics("run")[-1]
    with pytest.raises(UserError, match="generated_samples was 70 and is 9"):
        train(train_dcgan, f"{flags} --steps 10 --eval-samples 9 --inception-weights file")


def test_without_weights_auto_trains_unscored_and_an_explicit_choice_stops(pictures, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    train(train_dcgan, f"{SCORED} --data {pictures} --output-dir auto")
    assert "Training without the main score" in capsys.readouterr().err
    assert len(metrics("auto")) == 4 and not any(key.startswith("eval/") for key in metrics("auto")[-1])
    with pytest.raises(UserError, match="hf download timm/resnet18.a1_in1k"):
        train(train_dcgan, f"{SCORED} --data {pictures} --output-dir asked --fid-features resnet18")
    assert not Path("asked").exists()


def test_inception_is_downloaded_from_torch_fidelitys_address(inception_weights, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3

    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr(
        feature_extractor_inceptionv3, "URL_INCEPTION_V3", inception_weights.with_name("gone.pth").as_uri()
    )
    with pytest.raises(UserError, match="pass it as --inception-weights FILE"):
        extractors.load_extractor("inception", None, torch.device("cpu"))
    monkeypatch.setattr(feature_extractor_inceptionv3, "URL_INCEPTION_V3", inception_weights.as_uri())
    both = [
        extractors.load_extractor("inception", file, torch.device("cpu")) for file in (None, str(inception_weights))
    ]
    assert both[0].weights == both[1].weights


def test_a_weights_file_cannot_run_code(pictures):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("weights.pth").write_bytes(pickle.dumps(MakesAFolder(), protocol=2))
    with pytest.raises(UserError, match="not a file of plain tensors"):
        train(train_dcgan, f"{SCORED} --data {pictures} --inception-weights weights.pth")
    assert not Path("ran").exists()


def test_grids_hold_the_pixels_that_the_network_sees(pictures):
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --sample-every 3 --output-dir run")
    assert sorted(each.name for each in Path("run/samples").iterdir()) == [
        "generated-000003.png",
        "generated-000004.png",
        "real.png",
    ]
    first_tile = np.asarray(Image.open("run/samples/real.png"))[2:98:3, 2:98:3]  # enlarged three times
    assert np.array_equal(first_tile.transpose(2, 0, 1), load_images(pictures, 32).images[0])
    assert picture_grid(torch.tensor([-1.0, 0.0, 1.0]).view(1, 1, 1, 3)).crop((2, 2, 5, 3)).convert(
        "L"
    ).tobytes() == bytes([0, 128, 255])
