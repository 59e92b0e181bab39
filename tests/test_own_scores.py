"""The interface on which a user writes an evaluator: scores, distances, validation and several exports."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from gan_common import UserError
from gan_common.data import load_images
from gan_common.evaluation import EvalSettings, Evaluator, FrechetScore, frechet_distance, validate
from gan_common.evaluation.extractors import load_extractor
from gan_common.run import load_export
from gan_common.trained import compare_runs
from gan_common.training import normal, uniform
from support import assert_identical, config, exported, metrics, reset_accelerate
from test_logging import history, wandb_runs
from toy import toy, weights


def scored_run(scores, **settings):
    """Each step reports the next of each list of `scores`: mIoU of G, and an error of D."""
    reset_accelerate()
    t, seen = toy(**settings), {}
    t.run.report_score("miou", 0.01, better="higher", keep_best=t.G)
    for batch in t.batches():
        for player in (t.D, t.G):
            t.play(player, batch, lambda micro, t=t: t.D(t.G(micro.z)).mean())
        step = t.run.step_number
        t.run.report_score(
            "miou", torch.tensor(scores["miou"][step - 1]), better="higher", keep_best=t.G, about="on 3 maps"
        )
        t.run.report_score("val/error", scores["error"][step - 1], better="lower", keep_best=t.D)
        seen[step] = weights(t.G), weights(t.D)
    t.run.report_score("test", 7, better=None)
    t.run.export("critic", t.D)
    t.run.finish(t.G)
    return seen


SCORES = {"miou": [0.25, 0.75, math.nan, 0.5], "error": [30, 40, 20, 50]}


def test_scores_are_printed_logged_summarised_compared_and_keep_their_best(capsys):
    seen = scored_run(SCORES, steps=2) | scored_run(SCORES, steps=4, wandb="offline")
    said = capsys.readouterr().out
    assert said.count("step 0: eval/miou 0.010") == 1 and "step 3: eval/miou not finite  eval/val/error 20.00" in said
    assert "eval/miou: final 0.500, best 0.750 at step 2 (higher is better)\n    on 3 maps" in said
    assert "eval/val/error: final 50.00, best 20.00 at step 3 (lower is better)" in said and "eval/test: 7.000" in said
    logged = [(0, 0.01), (1, 0.25), (2, 0.75), (3, None), (4, 0.5)]
    assert [(row["step"], row["eval/miou"]) for row in metrics("run")] == logged
    assert [row["step"] for row in history(wandb_runs("run")[0])][:2] == [3, 4]
    for folder, expected in {
        "best": seen[2][0],
        "best-val-error": seen[3][1],
        "": seen[4][0],
        "critic": seen[4][1],
    }.items():
        assert_identical(
            load_export(f"run/export/{folder}", nn.Linear(*expected["weight"].shape[::-1])).state_dict(), expected
        )
    assert [config(f"run/export/{folder}")["score"]["value"] for folder in ("", "critic")] == [0.5, 50]
    assert "`eval/miou`: **0.750**, on 3 maps. Higher is better." in Path("run/export/best/README.md").read_text()
    table = [line.split("  ")[0] + line.split("  ")[-1] for line in compare_runs(["run"])[1].splitlines()]
    assert {"eval/miou, best0.75 at step 2", "eval/val/error, best20 at step 3"} <= {
        each.replace("best ", "best") for each in table
    }


def test_a_killed_run_without_a_checkpoint_keeps_all_its_best_models():
    scored_run(SCORES, steps=3, checkpoint_every=0)
    Path("run/export/config.json").unlink()  # as if it had been killed
    with pytest.raises(UserError, match="would replace its results"):
        scored_run({"miou": [0.1] * 4, "error": [90] * 4}, steps=4, checkpoint_every=0)
    assert [config(f"run/export/{each}")["score"]["value"] for each in ("best", "best-val-error")] == [0.75, 20]


def test_a_second_finish_keeps_the_first_export(capsys):
    t = toy()
    list(t.batches())
    t.run.finish(t.G.network)
    t.run.finish(t.D.network)
    assert_identical(exported("run"), weights(t.G))
    assert_identical(load_export("run/export/2", nn.Linear(4, 1)).state_dict(), weights(t.D))
    assert "export/2" in capsys.readouterr().err


def test_a_finished_run_gains_an_export_that_it_lacks_from_its_trained_weights():
    seen = scored_run(SCORES, steps=2)
    shutil.rmtree("run/export/critic")
    before = Path("run/metrics.jsonl").read_bytes()
    scored_run(SCORES, steps=2)
    assert_identical(load_export("run/export/critic", nn.Linear(4, 1)).state_dict(), seen[2][1])
    assert Path("run/metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.run.report_score("miou", 1, better="max"), '"lower" or "higher"'),
        (lambda t: t.run.report_score("miou", 1, better=None, keep_best=t.G), '"lower" or "higher"'),
        (lambda t: t.run.export("best", t.G), "can't be called"),
        (lambda t: t.run.export("../up", t.G), "can't be called"),
        (lambda t: validate(t.run, torch.ones(5, 2), torch.mean), "a row for each item"),
        (lambda t: validate(t.run, [torch.ones(1), torch.ones(2)], torch.abs), "chunk_size=1"),
        (lambda t: validate(t.run, [], torch.abs), "empty"),
        (lambda t: FrechetScore(EvalSettings(), t.run, torch.rand(4, 3, 8, 8) * 255), "uint8 or in"),
        (lambda t: FrechetScore(EvalSettings(), t.run, torch.rand(4, 8, 8, 3)), "N x C x H x W"),
        (
            lambda t: FrechetScore(EvalSettings(), t.run, [{"a": torch.ones(1, 2, 2), "b": torch.ones(1, 2, 2)}] * 2),
            "through=",
        ),
    ],
)
def test_mistakes_name_their_fix(mistake, message, quick_extractor):
    with pytest.raises(UserError, match=message):
        mistake(toy())


class Jittered:
    def __len__(self):
        return 70

    def __getitem__(self, index):
        return {"index": index, "name": f"{index}.png", "value": np.full(1 + index % 2, np.random.rand())}


def test_validation_takes_each_item_once_in_order_and_repeats_its_random_transforms():
    t = toy()
    generator_before = torch.get_rng_state()

    def measure(chunk):
        return chunk["index"], chunk["value"].mean(1) + torch.rand(1)

    first, second = (validate(t.run, Jittered(), measure, chunk_size=1) for _ in range(2))
    assert first[0].tolist() == list(range(70)) and torch.equal(first[1], second[1]) and len(first[1].unique()) == 70
    assert validate(t.run, Jittered(), lambda chunk: chunk["index"], rows=np.array([8, 2])).tolist() == [8, 2]
    assert torch.equal(torch.get_rng_state(), generator_before)


def wide_images(seed, count=70):
    return torch.randint(256, (count, 3, 8, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def by_formula(first, second):
    """In the quick extractor's features, which are the means of the channels."""
    a, b = (each.double().mean((2, 3)) for each in (first, second))
    cross = torch.linalg.eigvals(a.T.cov() @ b.T.cov()).real.sqrt().sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + a.T.cov().trace() + b.T.cov().trace() - 2 * cross)


FORMS = {
    "uint8": lambda pixels: pixels,
    "array": lambda pixels: pixels.numpy(),
    "floats with labels": lambda pixels: [(each / 127.5 - 1, 0) for each in pixels],
    "pillow in dicts": lambda pixels: [
        {"image": Image.fromarray(each.permute(1, 2, 0).numpy()), "text": "a"} for each in pixels
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_distance_between_any_two_sets(form, quick_extractor, capsys):
    first, second = wide_images(0), wide_images(1, 9) // 2
    assert frechet_distance(FORMS[form](first), FORMS[form](second)) == pytest.approx(
        by_formula(first, second), rel=1e-5
    )
    assert not capsys.readouterr().err


def test_other_sizes_are_said(quick_extractor, capsys):
    frechet_distance(wide_images(0), wide_images(1)[..., :8])
    assert "Images of 12 x 8 are scored against images of 8 x 8" in capsys.readouterr().err


@pytest.mark.parametrize(("scale", "shift", "warning"), [(1 / 127.5, -1, False), (1 / 255, 0, True), (1.0, 0, True)])
def test_generated_images_in_another_range_are_said(scale, shift, warning, quick_extractor, capsys):
    FrechetScore(EvalSettings(), toy().run, wide_images(0)).report(wide_images(1), through=lambda x: x * scale + shift)
    assert ("read as being in [-1, 1]" in capsys.readouterr().err) == warning


def test_images_that_are_not_finite_get_no_score(quick_extractor):
    score = FrechetScore(EvalSettings(), toy().run, wide_images(0))
    assert math.isnan(score.report(wide_images(1), through=lambda images: images * math.nan).value)


def test_batch_norm_in_train_mode_is_refused_in_validation():
    t = toy(discriminator=nn.BatchNorm1d(4))
    with pytest.raises(UserError, match="for_inference"):
        validate(t.run, torch.ones(8, 4), t.D)


def test_resnet_features_keep_the_shape_of_a_wide_image():
    extractor, images = load_extractor("resnet18", None, torch.device("cpu")), wide_images(0, 2)
    enlarged = nn.functional.interpolate(images.float(), (64, 96), mode="bilinear").round().to(torch.uint8)
    assert (extractor(images) - extractor(enlarged)).norm() < 0.05 * extractor(enlarged).norm()


def test_a_runs_distance_goes_through_its_network_and_pins_its_real_images(quick_extractor):
    def run(steps, real):
        reset_accelerate()
        t = toy(steps=steps)
        score = FrechetScore(EvalSettings(), t.run, real, through=lambda pair: pair[1], name="photos")
        for _ in t.run.steps():
            result = score.report(wide_images(1, 20), through=lambda images: images // 2)
        t.run.finish(t.G)
        return result.value

    pairs = list(zip(wide_images(2), wide_images(0), strict=True))
    assert run(1, pairs) == pytest.approx(by_formula(wide_images(1, 20) // 2, wide_images(0)), rel=1e-5)
    assert run(2, pairs) == metrics("run")[0]["eval/photos/fd_resnet18"]
    protocol = config("run")["facts"]["evaluation/photos"]
    assert (protocol["generated_samples"], protocol["real_samples"]) == (20, 70)
    with pytest.raises(UserError, match="evaluation/photos: real_images was"):
        run(3, pairs[::-1])


class TwoNoises(nn.Module):
    def __init__(self):
        super().__init__()
        self.style = nn.Linear(3, 3)

    def forward(self, z, grain):
        return (self.style(z)[:, :, None, None] + grain).tanh()


def test_two_evaluators_of_generators_with_two_noises_do_not_collide(quick_extractor, pictures):
    t, data = toy(generator=TwoNoises(), discriminator=TwoNoises(), steps=1), load_images(pictures, (4, 6))
    noise = [normal(3), uniform(1, 4, 6)]
    evaluators = [Evaluator(EvalSettings(eval_samples=30), t.run, data, each, noise) for each in (t.G, t.D)]
    for step in t.run.steps():
        batch = step.batch(z=noise[0], grain=noise[1])
        for player, evaluator in zip((t.G, t.D), evaluators, strict=True):
            t.play(player, batch, lambda micro, player=player: player(micro.z, micro.grain).mean())
            evaluator.log_samples()
            evaluator.log_score()
    t.run.finish(t.D)
    row = metrics("run")[-1]
    assert row["eval/fd_resnet18"] != row["eval/2/fd_resnet18"] == config("run/export")["score"]["value"]
    for folder, player in {"best": t.G, "best-2-fd_resnet18": t.D}.items():
        assert_identical(load_export(f"run/export/{folder}", TwoNoises).state_dict(), weights(player))
    assert {"generated-000001.png", "generated_2-000001.png"} < {each.name for each in Path("run/samples").iterdir()}
