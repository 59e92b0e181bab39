"""A user's own network after training: sampling, scoring and predicting, and the proof that it is the same network."""

import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import copy_script
import predict
import train_minimal
from gan_common import UserError
from gan_common.data import image_stream, load_images
from gan_common.evaluation import EvalSettings, Evaluator
from gan_common.models import DCGANGenerator
from gan_common.run import load_export
from gan_common.trained import ScoreSettings, TrainedModel, score
from gan_common.training import KeyedNoise, normal, uniform
from support import ROOT, complete, config, metrics, train
from test_own_scores import TwoNoises
from toy import toy

MINIMAL = "--batch-size 8 --steps 2 --latent-dim 5 --eval-samples 12 --wandb disabled"


def trained(generator, **streams):
    t = toy(generator=generator)
    t.run.track(data=load_images("uci-digits-test", 8))
    for step in t.run.steps():
        t.play(t.G, step.batch(**streams), lambda micro: t.G(*vars(micro).values()).mean())
    return t


def test_a_copy_with_modules_of_its_own_samples_from_the_code_that_its_run_kept(pictures):
    copy_script.main("train_minimal", Path("project/mine.py"))
    Path("project/parts").mkdir()
    Path("project/parts/layers.py").write_text("from torch.nn import SiLU as Activation\n")
    Path("project/unused.py").write_text("")
    source = Path("project/mine.py").read_text().replace("nn.ReLU", "Activation")
    Path("project/mine.py").write_text(
        source.replace("import torch\n", "import torch\nfrom parts.layers import Activation\n")
    )
    command = [
        sys.executable,
        "project/mine.py",
        *MINIMAL.split(),
        f"--data={pictures}",
        "--eval-every=0",
        "--output-dir=run",
    ]
    assert "Warning" not in complete(command)
    Path("project/parts/layers.py").write_text("from torch.nn import ReLU as Activation\n")
    assert {str(each) for each in Path("run/code").rglob("*.py")} == {"run/code/mine.py", "run/code/parts/layers.py"}
    sample = [sys.executable, ROOT / "scripts" / "sample.py", "run", "--count=3", "--network"]
    assert "outputs are off by" in complete([*sample, "project/mine.py:build_generator"], succeeds=False)
    complete([*sample, "run/code/mine.py:build_generator"])
    assert [Image.open(each).size for each in Path("generated").iterdir()] == [(32, 32)] * 3


def test_evaluate_repeats_the_score_of_an_own_generator(pictures, quick_extractor):
    train(train_minimal, f"{MINIMAL} --data {pictures} --output-dir run")
    with pytest.raises(UserError, match="--network FILE.py:NAME"):
        score("run", ScoreSettings())
    again = score("run", ScoreSettings(network=f"{train_minimal.__file__}:build_generator"))
    assert again["fd_resnet18"] == pytest.approx(metrics("run")[-1]["eval/fd_resnet18"], rel=1e-5)
    assert "network=build_network" in Path("run/export/README.md").read_text()


def with_silu(**arguments):
    generator = DCGANGenerator(32, 1, 2, 3)
    for index in (2, 5, 8):
        generator.main[index] = nn.SiLU()
    return generator


@pytest.mark.parametrize("was_called", [True, False])
def test_a_stock_network_that_was_edited_does_not_load_as_the_stock_one(was_called):
    t = trained(with_silu() if was_called else nn.Linear(3, 1), z=normal(3))
    t.run.finish(exported := t.G.network if was_called else with_silu())
    with pytest.raises(UserError, match=r"(?s)DCGANGenerator is not the network.*outputs are off.*--network"):
        TrainedModel.from_pretrained("run")
    model, z = TrainedModel.from_pretrained("run", network=with_silu), torch.randn(2, 3)
    torch.testing.assert_close(model.network(z), exported.eval()(z))
    assert "network=build_network" in Path("run/export/README.md").read_text()


class Conditional(nn.Module):
    def __init__(self, num_classes, cfg):
        super().__init__()
        self.shade, self.noise = nn.Embedding(num_classes, 1), KeyedNoise()
        assert cfg.batch_size == 8

    def forward(self, z, labels):
        return self.shade(labels).view(-1, 1, 1, 1).tanh() + 0 * z + 0.02 * self.noise(z)


def test_an_own_generator_takes_class_names_and_its_inner_noise_repeats():
    t = trained(
        Conditional(10, toy().run.settings), z=normal(1, 4, 4), labels=lambda draw: torch.zeros(8, dtype=torch.long)
    )
    t.run.finish(t.G)
    model = TrainedModel.from_pretrained("run", network=Conditional)
    first, again = (np.stack(model.sample(count, classes=["7", "2"])) for count in (2, 20))
    assert np.array_equal(first, again[:2]) and not np.array_equal(again[0], again[16])
    expected = (t.G.network.shade.weight[[7, 2], 0].tanh() + 1) * 127.5
    assert first.mean((1, 2)).tolist() == pytest.approx(expected.tolist(), abs=3)


def test_each_noise_of_a_generator_is_sampled_from_its_own_distribution():
    t = trained(TwoNoises(), z=normal(3), grain=uniform(1, 4, 6))
    t.run.finish(t.G)
    model, seen = TrainedModel.from_pretrained("run", network=TwoNoises()), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    assert [each.size for each in model.sample(2) + model.interpolate(2, stops=2)] == [(6, 4)] * 6
    assert all(z.min() < 0 <= grain.min() < grain.max() < 1 for z, grain in seen)


class StyleGANsHabits(nn.Sequential):
    def forward(self, styles, labels):
        assert labels is None
        return super().forward(styles[0]), styles


def styled():
    return StyleGANsHabits(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Unflatten(1, (1, 4, 4)))


def test_a_generator_is_evaluated_and_sampled_as_training_called_it(quick_extractor):
    t = toy(generator=styled(), steps=1)
    evaluator = Evaluator(EvalSettings(eval_samples=5), t.run, load_images("uci-digits-test", 4), t.G, normal(3))
    for batch in t.batches():
        t.play(t.G, batch, lambda micro: t.G([micro.z], None)[0].square().mean())
        evaluator.log_samples()
        evaluator.log_score()
    t.run.finish(evaluator.generator())
    assert math.isfinite(metrics("run")[-1]["eval/fd_resnet18"])
    assert TrainedModel("run", network=styled).sample()[0].size == (4, 4)


def classifier(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(6 * 8, len(classes)))


def test_predict_labels_images_with_an_own_classifier():
    data = load_images("uci-digits-test", (6, 8))
    t = toy(generator=classifier(data.classes), steps=150, batch_size=32)
    t.run.track(digits=data)
    pairs = image_stream(data, paired_with=data.labels)
    for step in t.run.steps():
        t.play(
            t.G, step.batch(pairs=pairs), lambda micro: nn.functional.cross_entropy(t.G(micro.pairs[0]), micro.pairs[1])
        )
    t.run.finish(t.G)
    predict.main(Path("run"), "uci-digits-test", Path("labels.csv"), network=f"{__file__}:classifier")
    labels = [row["label"] for row in csv.DictReader(Path("labels.csv").read_text().splitlines())]
    assert np.mean([label == data.classes[true] for label, true in zip(labels, data.labels, strict=True)]) > 0.8
    with pytest.raises(UserError, match="Can't tell how to make images"):
        TrainedModel.from_pretrained("run", network=classifier).sample()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.ModuleDict({"there": nn.Linear(3, 2), "back": nn.Linear(2, 3)})

    def forward(self, x):
        return self.both.back(self.both.there(x))


def test_each_half_of_a_player_is_checked():
    t = trained(Pair(), z=normal(3))
    t.run.finish(t.G.for_inference().both.back)
    wrong = nn.Linear(2, 3)
    wrong.register_forward_hook(lambda layer, inputs, output: -output)
    load_export("run", nn.Linear(2, 3))
    with pytest.raises(UserError, match="outputs are off"):
        load_export("run", wrong)


@pytest.mark.parametrize("is_served", [True, False])
def test_an_export_names_the_classes_that_were_trained_on_or_none(is_served, pictures):
    t, other, digits = toy(), load_images(pictures, 8), load_images("uci-digits-test", 8)
    t.run.track(other=other, digits=digits)
    pairs = image_stream(digits, paired_with=digits.labels if is_served else None)
    for step in t.run.steps():
        step.batch(pairs=pairs, others=image_stream(other))
    t.run.finish(t.G)
    assert config("run/export")["data"]["classes"] == (list("0123456789") if is_served else None)


def test_a_part_of_a_player_is_checked_if_it_is_given_an_example(capsys):
    t = trained(nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)), z=normal(3))
    t.run.export("unchecked", t.G.network[1])
    assert "example=" in capsys.readouterr().err
    t.run.finish(t.G.network[0], example=torch.tensor([[0.123456, 0, 0]]))
    assert "123456" not in Path("run/export/config.json").read_text()
    load_export("run", nn.Linear(3, 2))
    assert not capsys.readouterr().err
    load_export("run/export/unchecked", nn.Linear(2, 2))
    assert "has no check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("nets.py", "FILE.py:NAME"),
        ("missing.py:build", "names no Python file"),
        ("nets.py:nothing", "It defines: too_wide, needs_more, both"),
        ("nets.py:too_wide", r"too_wide\(channels=1\) is not the network.*weight is \(9, 3\) and was \(2, 3\)"),
        ("nets.py:needs_more", "needs the argument depth"),
        ("nets.py:both", "returned a tuple"),
    ],
)
def test_a_wrong_builder_is_named(network, message):
    Path("nets.py").write_text(
        "from torch import nn\n"
        "def too_wide(channels): return nn.Linear(3, 9)\n"
        "def needs_more(depth): ...\n"
        "def both(): return nn.Linear(3, 2), nn.Linear(2, 1)\n"
    )
    t = trained(nn.Linear(3, 2), z=normal(3))
    t.run.finish(t.G)
    with pytest.raises(UserError, match=message):
        load_export("run", network)


def test_an_export_cannot_name_code_to_run():
    Path("planted.py").write_text("open('ran', 'w')\nfrom torch.nn import Linear")
    t = trained(nn.Linear(3, 2), z=normal(3))
    t.run.finish(t.G)
    for architecture in ("planted.Linear", "planted.py:Linear", "build_networks"):
        Path("run/export/config.json").write_text(json.dumps(config("run/export") | {"architecture": architecture}))
        with pytest.raises(UserError, match="not one of gan_common's"):
            load_export("run")
    assert not Path("ran").exists()
