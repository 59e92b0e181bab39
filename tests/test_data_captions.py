"""Each caption stays with its image, wherever it is written."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import train_cgan
from gan_common import UserError
from gan_common.data import DataSettings, TextModel, load_images, text_model
from gan_common.trained import SampleSettings, TrainedModel, write_samples
from gan_common.trained.scoring import ScoreSettings, score
from support import TINY, config, metrics, train, write_images

CAPTIONS = {"1.png": "a red café", "2.png": "a blue square", "10.png": "two green dots"}


@pytest.fixture
def folder():
    return write_images("data", {name: level for level, name in enumerate(CAPTIONS)})


def write_beside(folder):
    for name, caption in CAPTIONS.items():
        (folder / name).with_suffix(".txt").write_text(caption.replace(" ", "\n", 1) + "\n", "utf-8")


@pytest.mark.parametrize(
    "kind", ["beside", "zip", "metadata.csv", "other.csv", "captions.txt", "list", "parquet", "npz"]
)
def test_captions_are_found(kind, folder):
    source, rows = folder, "".join(f"{name},{caption}\n" for name, caption in CAPTIONS.items())
    if kind in ("beside", "zip"):
        write_beside(folder)
        source = shutil.make_archive("all", "zip", folder) if kind == "zip" else folder
    elif kind.endswith((".csv", ".txt")):
        (folder / kind).write_text("file_name,Caption\n" + rows, "utf-8")
    elif kind == "list":
        (source := folder / "all.txt").write_text(rows, "utf-8")
    elif kind == "parquet":
        files, texts = [(folder / name).read_bytes() for name in CAPTIONS], [[each, "x"] for each in CAPTIONS.values()]
        pq.write_table(pa.table({"image": files, "captions": texts}), source := "all.parquet")
    else:
        np.savez(source := "all.npz", images=load_images(folder, 8).images, text=list(CAPTIONS.values()))
    data = load_images(source, 8, captions=True)
    assert data.captions == list(CAPTIONS.values()) and data.images[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_an_edited_caption_makes_other_data(folder):
    write_beside(folder)
    before = load_images(folder, 8, captions=True).describe()
    Path("data/2.txt").write_text("a blue circle")
    assert load_images(folder, 8, captions=True).describe()["captions"] != before["captions"]
    assert "captions" not in load_images(folder, 8).describe()


def test_what_is_missing_or_in_doubt_is_refused(folder):
    with pytest.raises(UserError, match="no captions. Write each in a .txt"):
        load_images(folder, 8, captions=True)
    write_beside(folder)
    with pytest.raises(UserError, match="(?s)no labels.*--captions"):
        load_images(folder, 8, min_classes=2)
    Path("data/2.txt").unlink()
    with pytest.raises(UserError, match="2.png has no caption"):
        load_images(folder, 8, captions=True)
    Path("data/metadata.csv").write_text("file_name,text,prompt\n1.png,a,b\n2.png,c,d\n10.png,e,f\n")
    with pytest.raises(UserError, match="--caption-column: text, prompt"):
        load_images(folder, 8, captions=True)
    assert load_images(folder, 8, captions="prompt").captions == ["b", "d", "f"]


def test_prompts_are_embedded_as_the_captions_were(folder, quick_extractor, monkeypatch):
    write_beside(write_images(folder, {f"{number}.png": number for number in range(11, 20)}))
    for number in range(11, 20):
        (folder / f"{number}.png.txt").write_text("a grey square")
    text_model._load("sentence-transformers/all-MiniLM-L6-v2").save("encoder", create_model_card=False)
    monkeypatch.setattr(text_model, "_TEXTS_AT_ONCE", 5)
    flags = f"--data data --captions --text-model {Path('encoder').resolve()} --eval-samples 12 --wandb disabled"
    train(train_cgan, f"{TINY} {flags} --steps 1 --output-dir run")
    assert config("run/export")["data"]["text_model"]["name"] == "encoder"
    assert str(Path.cwd()) not in Path("run/export/config.json").read_text()
    assert score("run", ScoreSettings())["fd_resnet18"] == pytest.approx(metrics("run")[-1]["eval/fd_resnet18"])

    model, prompts = TrainedModel("run"), ("two  green dots", "a red café")
    vectors = load_images(folder, 8, captions=True, text_model=model.text_model()).embeddings
    files = write_samples(model, SampleSettings(count=2, prompt=prompts))
    assert "two_green_dots" in files[0].name and "a_red_café" in files[1].name
    assert np.array_equal([Image.open(each) for each in files], model.sample(2, embeddings=vectors[[2, 0]]))
    assert not np.array_equal([Image.open(each) for each in files], model.sample(2, embeddings=vectors[[0, 2]]))
    with pytest.raises(UserError, match="not the text model that embedded the captions"):
        TextModel("encoder", weights="another")


@pytest.mark.parametrize("column", ["prompt", "category"])
def test_captions_do_not_replace_class_folders(column):
    write_images("data", {"cat/a.png": 1, "dog/b.png": 2})
    Path("words.csv").write_text(f"file_name,{column}\na.png,one\nb.png,two\n")
    data = load_images("data", 8, DataSettings(label_file="words.csv"), captions=column)
    assert (data.classes, data.captions) == (["cat", "dog"], ["one", "two"])
