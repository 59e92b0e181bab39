"""Conditions: in the networks, in the data, in the scores and in the pictures."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn

import train_cgan
from gan_common import UserError
from gan_common.data import load_images
from gan_common.evaluation import Evaluator
from gan_common.evaluation.conditions import LinearProbe
from gan_common.models import NetworkSettings, build_networks
from gan_common.run import load_export
from support import QUIET, TINY, assert_identical, exported, metrics, train, write_images
from test_data_tables import png
from test_logging import history, wandb_runs

ARCHITECTURES = ["dcgan", "sngan", "r3gan"]


def write_table(vectors):
    pq.write_table(pa.table({"image": [png(grey) for grey in range(len(vectors))], "vector": vectors}), "set.parquet")
    return "set.parquet"


@pytest.mark.parametrize("size", [32, 64, 256])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_networks_fit_each_size_and_need_their_condition(architecture, size):
    settings = NetworkSettings(architecture=architecture, image_size=size, width=2, latent_dim=3)
    G, D = build_networks(settings, 1, classes=["a", "b"])
    z, labels = torch.randn(2, 3), torch.tensor([0, 1])
    images = G(z, labels)
    assert images.shape == (2, 1, size, size)
    assert D(images, labels).shape == (2,) and not torch.equal(D(images, labels), D(images, 1 - labels))
    with pytest.raises(UserError, match="needs a condition"):
        G(z)


def test_the_residual_pair_has_the_size_of_the_papers():
    networks = build_networks(NetworkSettings(architecture="sngan", width=128, latent_dim=128), 3)
    # Counted from the layer tables of Miyato et al. 2018, less the biases of D's logit and of G's 9 inner layers.
    sizes = [sum(each.numel() for each in network.parameters()) for network in networks]
    assert sizes == [4_276_739 - 9 * 256, 1_053_824]


@pytest.mark.parametrize("condition", ["", "--embedding-column vector"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_run_continues_in_low_precision_and_its_export_follows_the_condition(architecture, condition, pictures):
    flags = (
        f"{TINY} {QUIET} --data {pictures} --architecture {architecture} {condition} --width 2 --mixed-precision bf16"
    )
    train(train_cgan, f"{flags} --output-dir whole")
    for steps in (2, 4):
        train(train_cgan, f"{flags} --output-dir parts --steps {steps}")
    assert_identical(exported("parts"), exported("whole"))
    generator = load_export("whole/export")
    images = generator(torch.ones(2, 8), 100 + 200 * torch.eye(2, 5) if condition else torch.tensor([0, 2]))
    assert not torch.allclose(images[0], images[1])
    assert generator.arguments["classes"] == ([] if condition else ["a", "b", "c"])


def test_the_scale_and_offset_of_embeddings_do_not_matter():
    vectors, logits = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float32), []
    for each in (vectors, 1000 * vectors + 5000):
        torch.manual_seed(0)
        _, D = build_networks(NetworkSettings(width=2), 1, embeddings=each)
        logits.append(D(torch.randn(20, 1, 32, 32), torch.tensor(each)))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_an_image_counts_once_for_each_of_its_captions():
    rows = [{"file_name": name, "vector": [number]} for number, name in enumerate(["b.png", "a.png", "b.png"])]
    (write_images("data", {"a.png": 1, "b.png": 2}) / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = load_images("data", 4, embedding_column="vector")
    assert (data.images[:, 0, 0, 0].tolist(), data.embeddings.tolist()) == ([1, 2, 2], [[1], [0], [2]])


def test_embeddings_stay_with_their_images_when_one_is_unreadable():
    folder = write_images("data", {f"{n}.png": n for n in range(12)})
    (folder / "3.png").write_text("damaged")
    lines = [f'{n}.png;"[{n}, 0.5]"' for n in reversed(range(12))]
    (folder / "metadata.csv").write_text("\n".join(["file_name;Vector", *lines]))
    data = load_images(folder, 4, embedding_column="vector")
    assert data.embeddings.tolist() == [[grey, 0.5] for grey in data.images[:, 0, 0, 0]] and len(data) == 11


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1.0, 2.0], [1.0]], "differ in length: row 0 has 2 numbers and row 1 has 1"),
        ([[1.0], [float("nan")]], "row 1 is not finite"),
        ([[1.0], [1e300]], "row 1 is not finite"),
        ([[1.0], [None]], "row 1 is not finite"),
        ([[1.0], None], "row 1 has no embedding"),
        ([[[1.0], [2.0]]], "row 0 is not one list of numbers"),
        (["a red coat"], "For text, pass --captions"),
    ],
)
def test_unusable_embeddings_are_named(vectors, message):
    with pytest.raises(UserError, match=message):
        train(train_cgan, f"{TINY} {QUIET} --data {write_table(vectors)} --embedding-column vector")


def test_data_without_classes_to_tell_apart_is_refused():
    folder = write_images("data", {"a.png": 1, "b.png": 2})
    with pytest.raises(UserError, match="data has no labels"):
        train(train_cgan, f"{QUIET} --data data")
    (folder / "metadata.jsonl").write_text(
        "\n".join(json.dumps({"file_name": f"{each}.png", "label": "cat"}) for each in "ab")
    )
    with pytest.raises(UserError, match="only the class\\(es\\) cat"):
        train(train_cgan, f"{QUIET} --data data")
    with pytest.raises(UserError, match="no column 'vector' for --embedding-column. It has: label"):
        train(train_cgan, f"{QUIET} --data data --embedding-column vector")


class Painter(nn.Module):
    """Paints each class in its own colour, or always in the first."""

    def __init__(self, obeys):
        super().__init__()
        self.obeys, self.asked = obeys, []

    def forward(self, z, labels):
        self.asked += labels.tolist()
        return (2 * torch.eye(3)[labels * self.obeys] - 1)[:, :, None, None].expand(-1, -1, 32, 32)


@pytest.fixture
def colours():
    """60 red, 30 green and 10 blue images."""
    names = ["red"] * 6 + ["vert clair"] * 3 + ["青"]
    tint = {name: tuple(255 * np.eye(3, dtype=int)[index]) for index, name in enumerate(dict.fromkeys(names))}
    return write_images(
        "data", {f"{names[n % 10]}/{n}.png": Image.new("RGB", (4, 4), tint[names[n % 10]]) for n in range(100)}
    )


@pytest.mark.parametrize(("obeys", "accuracy"), [(True, 1.0), (False, 0.6)])
def test_condition_accuracy_tells_an_obedient_generator_from_one_that_is_not(
    obeys, accuracy, colours, quick_extractor, monkeypatch
):
    painter = Painter(obeys)
    monkeypatch.setattr(Evaluator, "network", lambda self: painter)
    train(train_cgan, f"{TINY} {QUIET} --data {colours} --eval-every 4 --eval-samples 200 --output-dir run")
    row = metrics("run")[-1]
    assert (row["eval/condition_accuracy"], row["eval/probe_accuracy"]) == (accuracy, 1.0)
    assert np.bincount(painter.asked[:200]).tolist() == [120, 60, 20]


def test_the_probe_is_judged_on_images_that_it_did_not_see():
    generator = torch.Generator().manual_seed(0)
    features, labels = torch.randn(200, 400, generator=generator), torch.randint(4, (200,), generator=generator)
    probe = LinearProbe(features, labels, 4)
    assert probe.is_right(features, labels).mean() > 0.8 and probe.held_out_accuracy < 0.45


def test_grids_have_a_row_per_class_and_wandb_shows_the_names(colours, monkeypatch):
    monkeypatch.setattr(Evaluator, "network", lambda self: Painter(True))
    train(train_cgan, f"{TINY} --data {colours} --eval-every 0 --wandb offline --output-dir run")
    grid = np.asarray(Image.open(Path("run/samples/generated-000004.png")))
    assert grid.shape[0] == 3 * 98 + 2
    for column in (-10, -10 - 7 * 98):  # the last generated image, and the first
        assert grid[50::98, column].tolist() == (255 * np.eye(3)).tolist()
    assert history(wandb_runs("run")[0])[-1]["samples/generated.caption"].endswith("Rows: red, vert clair, 青")
