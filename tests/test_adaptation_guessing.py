"""Frozen features, guessed labels, and targets whose classes are uneven."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import train_domain_adaptation as script
from gan_common.adaptation import ClassShares, guess_labels
from gan_common.data import Part, load_images
from gan_common.models import Classifier, probe_scores
from gan_common.models.backbones import ResNetFeatures
from gan_common.run import load_export
from support import assert_identical, difference, exported, last_checkpoint, metrics, train
from test_adaptation import data, patterns  # noqa: F401

FROZEN = "--preset photos --backbone resnet18 --image-size 16 --batch-size 8 --steps 6 --lr 0.03 --log-every 1"
FROZEN += " --lr-schedule constant --eval-every 0 --wandb disabled"


def shifted_clusters(counts):
    """The target's clusters are nearer to each other than the source's, and have all moved towards class 0."""
    rng = np.random.default_rng(0)
    centres, labels, truth = np.eye(6, 40), np.repeat(range(6), 40), np.repeat(range(6), counts)
    source = centres[labels] + rng.normal(0, 0.1, (len(labels), 40))
    target = 0.6 * centres[truth] + 0.5 * centres[0] + rng.normal(0, 0.1, (len(truth), 40))
    return source, labels, target, truth


@pytest.mark.parametrize("counts", [[50] * 6, [10, 16, 25, 40, 63, 100], [60, 60, 60, 0, 0, 0], [0, 0, 0, 60, 60, 60]])
def test_guesses_undo_a_bias_whatever_the_targets_shares(counts):
    source, labels, target, truth = shifted_clusters(counts)
    assert np.mean(probe_scores(source, labels, target, 6).argmax(1) == truth) < 0.88
    assert np.mean(guess_labels(source, labels, target, 6) == truth) > 0.95


@pytest.mark.parametrize("rows", [1, 17, 40, 120, 240])
def test_guesses_do_no_harm_without_a_shift(rows):
    source, labels, _, _ = shifted_clusters([1] * 6)
    target = source[:rows] + np.random.default_rng(1).normal(0, 0.05, (rows, 40))
    assert guess_labels(source, labels, target, 6).tolist() == labels[:rows].tolist()


def test_the_estimate_of_the_shares_corrects_for_the_classifiers_mistakes():
    def batch_of(counts):
        """A fifth of each class is taken for each of the two others."""
        labels = torch.arange(3).repeat_interleave(5 * torch.tensor(counts))
        return torch.eye(3)[(labels + torch.tensor([0, 0, 0, 1, 2]).repeat(sum(counts))) % 3], labels

    micro = SimpleNamespace(sources=[batch_of([2, 1, 1])], targets=[batch_of([1, 3, 0])])
    source = Part(None, np.arange(20), micro.sources[0][1].numpy())
    shares = ClassShares(SimpleNamespace(classes="abc", sources=[source], weights=[2]), 64, torch.device("cpu"))
    assert shares.weights.tolist() == pytest.approx([1, 1, 1])
    for _ in range(500):
        shares.update(SimpleNamespace(mean=lambda count: count(micro).mean(0)), SimpleNamespace(shared=lambda x: [x]))
    assert shares.weights.tolist() == pytest.approx([0.5, 3, 0], abs=0.01)


def test_a_frozen_backbone_runs_once_and_keeps_the_promise(data, float64, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GAN_COMMON_CACHE", "cache")
    seen, forward = [], ResNetFeatures.forward
    monkeypatch.setattr(ResNetFeatures, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    flags = f"{FROZEN} {data} --method inverted"  # it has no ramp, which would span --steps
    train(script, f"{flags} --eval-every 6 --output-dir whole")
    assert sum(each for each in seen if each != 2) == 60 + 21  # an export is checked on two images
    seen.clear()
    Path("flat").mkdir()
    for number, path in enumerate(sorted(Path("target").rglob("*.png"), reverse=True)):
        shutil.copy(path, f"flat/{number}.png")  # without labels, and in another order
    train(script, f"{flags} --target flat --steps 3 --accumulation-steps 4 --output-dir parts")
    train(script, f"{flags} --target flat --output-dir parts")
    parts, once = (
        {key: each for key, each in exported(run).items() if "backbone" not in key} for run in ("parts", "whole")
    )
    assert set(seen) == {2} and difference(parts, once) < 1e-9
    assert not any("backbone" in key for key in last_checkpoint("whole") if key.startswith("/task/"))

    row, target, whole = metrics("whole")[-1], load_images("target", 16), load_export("whole")
    guesses = whole(torch.tensor(target.images) / 127.5 - 1)[0].argmax(1)
    right = [whole.arguments["classes"][a] == target.classes[b] for a, b in zip(guesses, target.labels, strict=True)]
    assert row["eval/target_accuracy"] == np.mean(right) and row["eval/target_accuracy_source_only"] == 1
    assert row["train/task_self_training"] < metrics("whole")[0]["train/task_self_training"]
    pretrained = Classifier(["a", "b"], "resnet18")
    pretrained.load_pretrained()
    assert_identical(whole.backbone.state_dict(), pretrained.backbone.state_dict())


def test_the_pooled_features_are_the_class_token_and_the_mean_patch():
    backbone, images = Classifier(["a", "b"], "dinov2-small-pooled").backbone, torch.rand(2, 3, 28, 28)
    tokens = backbone.network(((images + 1) / 2 - backbone.mean) / backbone.std).last_hidden_state
    halves = [384**0.5 * torch.nn.functional.normalize(each) for each in (tokens[:, 0], tokens[:, 1:].mean(1))]
    torch.testing.assert_close(backbone(images), torch.cat(halves, 1))
    assert backbone.size == 768


@pytest.mark.parametrize("seed", range(12))
def test_guesses_never_lose_to_the_probe_on_a_random_mix_of_classes(seed):
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(150, rng.dirichlet(np.full(6, [0.05, 0.5, 5][seed % 3])))
    source, labels, target, truth = shifted_clusters(counts)
    plain = probe_scores(source, labels, target, 6).argmax(1)
    assert np.mean(guess_labels(source, labels, target, 6) == truth) >= np.mean(plain == truth) - 0.02


def test_nothing_is_guessed_where_the_features_form_no_classes():
    source, labels, _, _ = shifted_clusters([1] * 6)
    noise = np.random.default_rng(0).normal(size=(200, 40))
    assert set(guess_labels(source, labels, noise, 6, abstain=True)) == {-1}
