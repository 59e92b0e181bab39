"""The presets' parts, the optional backbones, judging without labels, many classes, and each domain's own split."""

import math
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import train_domain_adaptation as script
from gan_common import UserError
from gan_common.augment import Repaint, Warp
from gan_common.data import DomainSettings, load_domains
from gan_common.evaluation import bnm, class_ami
from gan_common.models import Classifier
from gan_common.run import load_export, parse_settings
from support import assert_identical, config, exported, last_checkpoint, metrics, train
from test_adaptation import PATTERNS, SMALL, data, patterns  # noqa: F401
from test_data_tables import write_repository

pytestmark = pytest.mark.usefixtures("data")
TASK = f"{SMALL} --source source --target target"


def test_a_presets_baseline_is_free_of_the_target():
    flags = f"--preset digits {TASK}"
    train(script, f"{flags} --output-dir adapted")
    assert 0 < metrics("adapted")[-1]["train/task_mcc"] < 1
    for run, target in [("one", "target"), ("other", "source")]:
        train(script, f"{flags} --method source-only --target {target} --output-dir {run}")
    assert_identical(exported("one"), exported("other"))
    assert not torch.equal(exported("one")["head.1.weight"], exported("adapted")["head.1.weight"])


@pytest.mark.parametrize("name", script.PRESETS)
def test_presets_set_what_they_say(name):
    settings = parse_settings(script.Settings, script.PRESETS, ["--preset", name])
    assert script.PRESETS[name].items() <= vars(settings).items()


def test_repainting_and_black_frames_do_what_they_say():
    images, noise = torch.rand(2, 3, 8, 8) * 2 - 1, torch.full((2, Repaint.NOISE), 0.5)  # no tint and no texture
    noise[:, 0], noise[:, 1] = torch.tensor([0.2, 0.8]), 0
    torch.testing.assert_close(Repaint(0.5)(images, noise), torch.stack([-0.8 * images[0], images[1]]))
    textured = Repaint()(torch.ones(50, 1, 8, 8), torch.rand(50, Repaint.NOISE))
    assert textured.shape == (50, 1, 8, 8) and textured.abs().max() <= 1 and textured.std((1, 2, 3)).mean() > 0.1
    framed = Warp(zoom=(0.5, 0.5), outside="black")(torch.ones(1, 1, 8, 8), torch.full((1, 5), 0.5))
    torch.testing.assert_close(framed, torch.nn.functional.pad(torch.ones(1, 1, 4, 4), (2, 2, 2, 2), value=-1))


@pytest.mark.parametrize(
    ("backbone", "repository", "key"),
    [
        ("dinov2-small", "facebook/dinov2-small", "embeddings.patch_embeddings.projection.weight"),
        ("timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k", "conv1.weight"),
    ],
)
def test_an_optional_backbone_starts_pretrained_learns_and_exports(backbone, repository, key):
    flags = f"--backbone {backbone} --image-size 28 --batch-size 2 --steps 1 --checkpoint-every 0"
    train(script, f"{TASK} {flags} --output-dir run")
    pretrained = load_file(hf_hub_download(repository, "model.safetensors"))[key]
    moved = (exported("run")[f"backbone.network.{key}"] - pretrained).abs().max().item()
    assert moved == pytest.approx(0.1 * metrics("run")[0]["train/task_lr"], rel=0.1)  # Adam's first step
    assert load_export("run")(torch.zeros(1, 1, 28, 28))[0].shape == (1, 3)


def test_a_timm_transformer_is_built_for_the_image_size_and_stays_in_eval_mode():
    network = Classifier(["a", "b"], "timm/test_vit.r160_in1k", 32).train()
    assert network(torch.zeros(1, 3, 32, 32))[0].shape == (1, 2)
    assert not any(layer.training for layer in network.backbone.modules())
    with pytest.raises(UserError, match="takes one image size, 32 px"):
        network(torch.zeros(1, 3, 48, 48))


def test_backbones_that_cannot_be_had_are_refused_with_the_fix(monkeypatch):
    with pytest.raises(UserError, match="no backbone called 'resnet'"):
        train(script, f"{TASK} --backbone resnet")
    with pytest.raises(UserError, match="Did you mean one of timm/resnet18"):
        train(script, f"{TASK} --backbone timm/resnet18.nope")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match=r"needs timm.*\[backbones\]"):
        train(script, f"{TASK} --backbone timm/resnet18.a1_in1k")
    assert not Path("runs").exists()


def test_the_validators_have_their_known_values():
    classes = torch.arange(400) % 4
    sure, collapsed = 50 * torch.eye(4)[classes], 50 * torch.eye(4)[classes * 0]
    assert [bnm(each) for each in (sure, collapsed, 0 * sure)] == pytest.approx([1, 1 / 2, 1 / 4], abs=1e-4)
    other_clusters = torch.eye(4)[torch.arange(400) // 100] + torch.rand(400, 4) / 100
    assert class_ami(sure, sure) == pytest.approx(1) and class_ami(collapsed, sure) == 0
    assert abs(class_ami(sure, other_clusters)) < 0.1


def test_shares_are_logged_and_only_a_collapse_is_warned_of(capsys):
    flags = f"{TASK} --method source-only --steps 80 --eval-every 80 --lr 0.02 --augment none"
    patterns("varied", {"bars": 5, "=checks": 5, "lines": 10}, seed=1)
    train(script, f"{flags} --target varied --output-dir healthy")
    assert "collapsed" not in "".join(capsys.readouterr())
    row = metrics("healthy")[-1]
    assert [row[f"eval/target_share/{name}"] for name in PATTERNS] == [0.25, 0.25, 0.5]
    assert row["eval/target_class_ami"] == pytest.approx(1) and row["eval/target_bnm"] > 0.9
    assert config("healthy")["scores"]["eval/target_accuracy"]["better"] is None  # a best would be an oracle's
    train(script, f"{flags} --target target/lines --output-dir collapsed")
    said = "".join(capsys.readouterr())
    assert "100% of the target's predictions are the class 'lines', and 1 of 3 classes occur" in said
    assert "If that lasts, try more steps" in said
    patterns("uneven", {"bars": 1, "lines": 19}, seed=1)
    train(script, f"{flags} --target uneven --output-dir right")
    assert "collapsed" not in "".join(capsys.readouterr()) and metrics("right")[-1]["eval/target_accuracy"] == 1


def test_ten_thousand_classes_take_little_memory_and_few_keys():
    pixels = np.random.default_rng(0).integers(0, 256, (10_000, 8, 8), np.uint8)
    np.savez("many.npz", images=pixels, labels=np.arange(10_000))
    np.savez("few.npz", images=pixels[:200], labels=np.arange(200))
    flags = "--source many.npz --target few.npz --width 8 --method cdan --mcc-weight 1 --source-holdout 0.01"
    train(script, f"{SMALL} {flags} --steps 1 --eval-every 1 --output-dir imports")  # tracing those is slow
    tracemalloc.start()  # it sees NumPy's arrays
    try:
        train(script, f"{SMALL} {flags} --steps 1 --eval-every 1 --output-dir run")
        assert tracemalloc.get_traced_memory()[1] < 10_000**2
    finally:
        tracemalloc.stop()
    row = metrics("run")[-1]
    assert len(row) < 40 and math.isfinite(row["train/task_mcc"]) and "eval/target_mean_class_accuracy" in row
    assert last_checkpoint("run")["/D/network/0.weight"].shape == (256, 1024)
    assert list(Path("run/samples").glob("confusion*"))


def test_each_domain_has_its_own_config_and_split():
    write_repository("hub")

    def greys(part):
        return sorted(part.data.images[:, 0, 0, 0].tolist())

    own = {"source": ("hub", "hub", "source"), "source_configs": ("large", "small", "auto"), "target": "hub"}
    own |= {"source_splits": ("auto", "train", "auto"), "target_config": "small", "target_test": "hub"}
    domains = load_domains(DomainSettings(**own), 8, 4)
    assert [greys(each) for each in (*domains.sources[:2], domains.target, domains.test)] == [[4], [1, 2], [1, 2], [3]]
    other = {"target_split": "test", "target_test_config": "large", "target_test_split": "train"}
    own |= {"source_configs": ("small", "small", "auto"), "source_splits": ("auto", "test", "auto")}
    domains = load_domains(DomainSettings(**own, **other), 8, 4)
    assert [greys(each) for each in (domains.sources[1], domains.target, domains.test)] == [[3], [3], [4]]
    with pytest.raises(UserError, match="(?s)Choose one of the configs.*--source-configs"):
        load_domains(DomainSettings(source=("hub",)), 8, 4)
    with pytest.raises(UserError, match=r"--source-splits has 1 value\(s\) for 3"):
        load_domains(DomainSettings(**own | {"source_splits": ("train",)}), 8, 4)
