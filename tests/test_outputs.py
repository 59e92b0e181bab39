"""A command that applies a model takes every image, stays out of the data, and replaces no earlier results."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import train_dcgan
import train_pix2pix
from gan_common import UserError
from gan_common.data import DataSettings, load_images
from gan_common.trained import (
    SampleSettings,
    TrainedModel,
    TranslateSettings,
    write_samples,
    write_translations,
)
from gan_common.trained.predicting import write_predictions
from released import FOLDER
from support import QUIET, TINY, config, train, write_images

NOISE = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), dtype=np.uint8)
SPLITS = ["train/1.png", "train/2.png", "train/cat/3.png", "val/1.png", "val/2.png", "test/1.png", "cover.png"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Runs that were launched from another folder than the tests', with a relative path to their data."""
    folder = tmp_path_factory.mktemp("home")
    write_images(folder / "photos", {f"{n}.png": each for n, each in enumerate(NOISE)})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for seed in (0, 1):
            train(
                train_dcgan,
                f"{TINY} {QUIET} --architecture dcgan --data photos --steps 1 --seed {seed} --output-dir gan-{seed}",
            )
            flags = "--discriminator patch --image-size 16 --width 2 --batch-size 2 --make-input grey --steps 1"
            train(train_pix2pix, f"{flags} {QUIET} --data photos --seed {seed} --output-dir pix2pix-{seed}")
    return folder


def sample(run, **choices):
    return write_samples(TrainedModel(run), SampleSettings(count=2, **choices))


def translate(run, source, **choices):
    return write_translations(TrainedModel(run), str(source), TranslateSettings(**choices))


def predict(source, output, **settings):
    model = TrainedModel(FOLDER / "runs" / "train_domain_adaptation")
    write_predictions(model, source, DataSettings(**settings), Path(output))
    with Path(output).open(newline="", encoding="utf-8") as file:
        return [row["image"] for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    "folder", ["{}/photos/gen", "{}/photos", "{}/gan-0/../photos/a/b", "link/gen", "{}/photos/out/x"]
)
def test_pictures_are_not_written_into_the_runs_data(folder, home, monkeypatch, request):
    monkeypatch.setenv("GAN_COMMON_CACHE", "empty")
    Path("link").symlink_to(home / "photos")
    Path("elsewhere").mkdir()
    (home / "photos/out").symlink_to(Path("elsewhere").resolve())
    request.addfinalizer((home / "photos/out").unlink)
    for format in ("png", "grid"):
        with pytest.raises(UserError, match="inside the data"):
            sample(home / "gan-0", output_dir=Path(folder.format(home)), format=format)
    with pytest.raises(UserError, match="inside the data"):
        translate(home / "pix2pix-0", write_images("new", {"1.png": 0}), output_dir=Path(folder.format(home)))
    assert len(list((home / "photos").iterdir())) == 17 and not any(Path("elsewhere").iterdir())


def test_the_data_is_known_for_a_copied_export_and_for_an_earlier_run(home, monkeypatch):
    with pytest.raises(UserError, match="inside the data"):
        sample(shutil.copytree(home / "gan-0/export", "copy"), output_dir=home / "photos/gen")
    monkeypatch.setenv("GAN_COMMON_CACHE", "empty")
    earlier = config(shutil.copytree(home / "gan-0", "run"))
    del earlier["data_paths"]
    Path("run/config.json").write_text(json.dumps(earlier))
    with pytest.raises(UserError, match="inside the data"):
        sample("run", output_dir=write_images("photos", {"1.png": 0}) / "gen")


def test_pictures_never_replace_another_models(home):
    mine = write_images("mine", {"1.png": 0})
    first = {path: path.read_bytes() for path in sample(home / "gan-0") + translate(home / "pix2pix-0", mine)}
    with pytest.raises(UserError, match="exists already, and holds something else"):
        sample(home / "gan-1")
    with pytest.raises(UserError, match="exists already, and holds something else"):
        translate(home / "pix2pix-1", mine)
    sample(shutil.copytree(home / "gan-0/export", "copy"))
    assert {path: path.read_bytes() for path in first} == first


@pytest.mark.parametrize("form", ["folder", "zip", "split column"])
def test_every_image_of_a_folder_is_taken_unless_a_split_is_named(form, home):
    source = str(write_images("data", dict.fromkeys(SPLITS, 0)))
    if form == "split column":
        rows = [f"{name},{name.split('/')[0]}" for name in SPLITS[:-1]]
        Path("data/metadata.csv").write_text("\n".join(["file_name,split", *rows]))
    if form == "zip":
        source = shutil.make_archive("data", "zip", "data")
    assert set(translate(home / "pix2pix-0", source)) == {Path("translated", name) for name in SPLITS}
    assert sorted(predict(source, "all.csv")) == sorted(SPLITS)
    assert predict(source, "val.csv", split="val") == ["val/1.png", "val/2.png"]


def test_what_is_left_out_is_named(home, capsys):
    content = (write_images("data", {"1.png": 0}) / "1.png").read_bytes()
    Path("data/scan.dcm").touch()
    pq.write_table(pa.table({"image": [content] * 3, "split": ["train", "val", "test"]}), "data.parquet")
    assert len(translate(home / "pix2pix-0", "data.parquet") + translate(home / "pix2pix-0", "data")) == 2
    said = capsys.readouterr().out
    assert "using the split test, not train, val" in said and "left out files that are not images: 1 x .dcm" in said


@pytest.mark.parametrize("name", ["labels.csv", "metadata.csv"])
def test_predictions_never_become_labels_unasked(name, capsys):
    write_images("target", {f"{n}.png": each for n, each in enumerate(NOISE)})
    with pytest.raises(UserError, match="inside the data"):
        predict("target", f"target/{name}")
    predict("target", name)
    shutil.move(name, "target")  # as a shell's > would put it there
    assert load_images("target", 8).labels is None and f"{name} holds a model's guesses" in capsys.readouterr().out
    assert load_images("target", 8, DataSettings(label_file=name)).labels is not None


def test_a_classifier_takes_no_output_folder():
    model = TrainedModel(FOLDER / "runs" / "train_domain_adaptation")
    with pytest.raises(UserError, match="Pass --output FILE.csv"):
        write_predictions(model, "uci-digits-test", DataSettings(), output_dir=Path("labels"))


def test_names_stay_text_in_the_csv():
    plain = ["a\rb.png", "c\nd.png", 'e,"f".png', "g\r\n=1.png"]
    formulas = ["=1+1.png", "\t@x.png", "\r-1.png", "+1.png"]
    write_images("data", dict.fromkeys(plain + formulas, 0))
    assert sorted(predict("data", "labels.csv")) == sorted(plain + [f"'{name}" for name in formulas])
