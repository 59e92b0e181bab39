"""The manual's recipes give plain PyTorch's values, on any layout."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import copied_dcgan
import recipes_script
import train_dcgan
from gan_common.checking import check_layout
from gan_common.data import dataset_stream
from gan_common.run import load_export
from gan_common.training import KeyedNoise, normal
from recipes_script import Masks, recipes, segmenter
from support import QUIET, TINY, assert_identical, is_a_trial, last_checkpoint, metrics, train
from toy import toy


def test_every_recipe_is_the_same_on_any_layout(capsys):
    assert check_layout(recipes_script.__file__, ["--batch-size=16", "--norm-group=4"])
    report = capsys.readouterr().out
    assert "Every layout gives the same run" in report and "3x1, uneven" in report and "Warning" not in report
    assert "at a time" not in report


def test_the_path_length_of_a_linear_generator_is_its_matrix_on_the_direction(float64):
    t, mean = toy(generator=nn.Linear(3, 4, bias=False), accumulation_steps=2), recipes.RunningMean()
    batch = next(t.run.steps()).batch(z=normal(3), direction=normal(1, 2, 2))
    lengths = (batch.gather(lambda micro: micro.direction).flatten(1) @ t.G.network.weight.detach() / 2).norm(dim=1)
    parts = (lambda z: z[:, None].requires_grad_()), (lambda styles: t.G(styles).view(-1, 1, 2, 2))
    recipes.path_length_turn(t.accelerator, t.G, *parts, batch, mean, weight=2)
    torch.testing.assert_close(t.G.logged("path_loss"), 2 * lengths.square().mean())
    torch.testing.assert_close(mean.value, 0.01 * lengths.mean())


def test_a_segmenter_learns_and_its_export_has_the_score_that_validation_gave():
    train(recipes_script, "--batch-size 16 --norm-group 2 --steps 120 --wandb disabled --output-dir run")
    images, masks = default_collate([Masks()[index] for index in range(70)])
    guesses = load_export("run", segmenter)(images).argmax(1)[masks != 255]
    masks = masks[masks != 255]
    by_hand = [
        ((guesses == each) & (masks == each)).sum() / ((guesses == each) | (masks == each)).sum() for each in range(3)
    ]
    assert metrics("run")[-1]["eval/miou"] == pytest.approx(sum(by_hand) / 3) and sum(by_hand) / 3 > 0.9


def test_ignored_pixels_count_as_in_one_big_batch(float64):
    t = toy(generator=nn.Conv2d(3, 3, 1), accumulation_steps=4)
    batch = next(t.run.steps()).batch(pairs=dataset_stream(Masks(), workers=0))
    images, masks = (batch.gather(lambda micro, index=index: micro.pairs[index]) for index in (0, 1))
    expected = cross_entropy(t.G(images), masks, ignore_index=255)
    recipes.segmenter_turn(t.accelerator, t.G, batch)
    assert t.G.logged("loss").item() == pytest.approx(expected.item(), rel=1e-12)


def test_the_minibatch_deviation_is_each_groups_own():
    features = torch.randn(8, 3, 2, 2) * torch.tensor([1.0] * 4 + [0.0] * 4).view(-1, 1, 1, 1)
    added = recipes.MinibatchStd()(features)[:, 3]
    torch.testing.assert_close(added[:4], features[:4].std(0, correction=0).mean().expand(4, 2, 2))
    assert added[4:].max() < 1e-3


def test_keyed_noise_is_normal_and_new_for_each_call_sample_and_step():
    t, noise, drawn = toy(), KeyedNoise(), []

    def loss(micro):
        both = [noise(torch.empty(len(micro.z), 500)) for _ in range(2)]
        drawn.extend([] if is_a_trial() else both)
        return t.G(micro.z).mean()

    for batch in t.batches():
        t.play(t.G, batch, loss)
    rows = torch.cat(drawn)
    assert len(rows.unique(dim=0)) == 48
    assert (rows.mean().item(), rows.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_a_copy_of_the_released_script_computes_what_ours_does(pictures):
    flags = f"{TINY} {QUIET} --data {pictures} --steps 2 --loss wasserstein --r1-gamma 1 --r2-gamma 2 --penalty-every 2"
    for script in (copied_dcgan, train_dcgan):
        train(script, f"{flags} --augment color cutout --augment-target 0.1 --output-dir {script.__name__}")
    assert_identical(last_checkpoint("copied_dcgan"), last_checkpoint("train_dcgan"))
