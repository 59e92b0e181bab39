"""The preset for photographs. Its updates on every layout are among the equivalence tests."""

import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn

import train_cgan
import train_dcgan
from gan_common import UserError
from gan_common.data import load_images
from gan_common.evaluation import frechet_distance
from gan_common.gan.regulariser import AdaptiveAugmentation
from gan_common.models import NetworkSettings, ProjectedDiscriminator, ResNetStages, build_networks
from gan_common.models.backbones import ResNetFeatures
from gan_common.trained import ScoreSettings, TrainedModel, score
from script_cases import SCRIPTS, small_extractor, train_case
from support import QUIET, ROOT, assert_identical, config, is_a_trial, last_checkpoint, metrics, train

SMALL = f"--preset photos --image-size 32 --width 2 --batch-size 4 --norm-group 2 --steps 2 --log-every 1 {QUIET}"


@pytest.fixture
def images_through_the_backbone(monkeypatch):
    counts, forward = [], ResNetStages.forward

    def counted(self, images):
        counts.append(0 if is_a_trial() else len(images))
        return forward(self, images)

    monkeypatch.setattr(ResNetStages, "forward", counted)
    return counts


def test_the_stages_compute_what_the_resnet_does_and_hold_no_state():
    stages, whole, images = ResNetStages(), ResNetFeatures("resnet18"), torch.rand(2, 3, 40, 56) * 2 - 1
    whole.load_pretrained("")
    expected = []
    for stage in (whole.resnet.layer1, whole.resnet.layer2, whole.resnet.layer3):
        stage.register_forward_hook(lambda _, __, output: expected.append(output))
    whole(images)
    torch.testing.assert_close(stages.train()(images), expected, rtol=1e-4, atol=1e-4)
    assert not stages.state_dict() and not list(stages.parameters())


@pytest.mark.parametrize("architecture", ["projected", "hybrid"])
@pytest.mark.parametrize("size", [32, 48, 96, 100, (48, 80), (131, 35), 512])
def test_any_size_is_made_and_judged(size, architecture):
    settings = NetworkSettings(architecture=architecture, image_size=size, width=1, latent_dim=4)
    generator, discriminator = build_networks(settings, 1)
    images = generator(torch.randn(2, 4))
    assert images.shape == (2, 1, *settings.height_and_width)
    logits, heads = discriminator(images.detach()), len(discriminator.heads)
    assert len(logits) == 2 and heads * 2 * 2 <= logits.shape[1] <= heads * 5 * 9


def test_the_thumbnails_head_sees_the_whole_image_and_a_patchs_does_not():
    discriminator, images = ProjectedDiscriminator(64, width=2, thumbnail=True), torch.rand(1, 3, 64, 64)
    on_pixels, on_thumbnail = discriminator(images.requires_grad_()).chunk(5, 1)[-2:]
    seen = [torch.autograd.grad(each[0, 0], images, retain_graph=True)[0].ne(0) for each in (on_pixels, on_thumbnail)]
    assert seen[0].float().mean() < 0.1 and seen[1].all()


def test_the_discriminator_sees_contrast():
    discriminator, images = ProjectedDiscriminator(32, width=4), torch.rand(8, 3, 32, 32) * 2 - 1
    on_pixels, on_paler = (discriminator(each).chunk(4, 1)[-1] for each in (images, 0.2 * images))
    assert (on_pixels - on_paler).abs().mean() > 0.3 * on_pixels.std()


@pytest.mark.parametrize(("flags", "passes"), [("", 2), ("--accumulation-steps 2", 3)])
@pytest.mark.parametrize("script", [train_dcgan, train_cgan])
def test_the_backbone_sees_an_image_once_in_a_step_where_it_can(
    script, flags, passes, pictures, images_through_the_backbone
):
    train(script, f"{SMALL} --data {pictures} {flags} --output-dir run")
    assert sum(images_through_the_backbone) == 2 * passes * 4
    assert not [key for key in last_checkpoint("run") if "backbone" in key]


def test_a_run_that_is_not_square_continues_bit_for_bit_and_is_sampled_and_scored(
    pictures, monkeypatch, quick_extractor
):
    monkeypatch.setattr("gan_common.gan.regulariser._IMAGES_TO_ADAPT", 4)
    flags = f"{SMALL} --data {pictures} --image-size 32 48 --augment-target 0.001 --d-lr 0.02"
    train(train_dcgan, f"{flags} --steps 6 --output-dir whole")
    train(train_dcgan, f"{flags} --steps 4 --output-dir halves")
    train(train_dcgan, f"{flags} --steps 6 --output-dir halves")
    assert metrics("whole")[4]["train/d_augment_p"] > 0
    assert_identical(last_checkpoint("halves"), last_checkpoint("whole"))
    assert TrainedModel("whole").sample()[0].size == (48, 32)
    assert score("whole", ScoreSettings(eval_samples=12))["protocol"]["real_samples"] == 12
    assert {each.shape[2:] for each in quick_extractor} == {(32, 48)}


def test_an_exact_run_has_the_same_bits_with_accumulation(pictures):
    flags = f"{SMALL} --data {pictures} --exact --l1-weight 1 --feature-matching-weight 1 --augment-target 0"
    for steps in (1, 2):
        train(train_cgan, f"{flags} --accumulation-steps {steps} --output-dir {steps}")
    assert_identical(last_checkpoint("1"), last_checkpoint("2"))


@pytest.mark.parametrize(
    "flags",
    [
        "--embedding-column vector --mixed-precision bf16",
        "--mixed-precision fp16 --steps 1",
        "--channels 1 --loss relativistic --r1-gamma 1",
    ],
)
def test_it_combines_with_the_other_options(flags, pictures):
    types = set()

    def note_type(layer, inputs, output):
        types.update([output.dtype] if isinstance(layer, nn.MaxPool2d) and not is_a_trial() else [])  # the backbone's

    with nn.modules.module.register_module_forward_hook(note_type):
        train(train_cgan, f"{SMALL} --data {pictures} {flags} --output-dir run")
    assert types == {torch.bfloat16 if "bf16" in flags else torch.float16 if "fp16" in flags else torch.float32}
    row = metrics("run")[-1]
    assert np.isfinite([row["train/d_loss"], row["train/g_loss"]]).all() and ("train/d_r1" in row) == ("r1" in flags)


def test_fine_tuning_loads_both_networks_and_a_changed_backbone_is_refused(pictures, capsys, monkeypatch):
    train(train_cgan, f"{SMALL} --data {pictures} --output-dir first")
    train(train_cgan, f"{SMALL} --data {pictures} --init-from first --freeze D.heads.0 --output-dir second")
    printed = capsys.readouterr().out
    assert "G: loaded" in printed and "D: loaded" in printed and "fresh" not in printed
    before, after = last_checkpoint("first"), last_checkpoint("second")
    frozen = "/D/network/heads.0.0.parametrizations.weight.original"
    assert torch.equal(before[frozen], after[frozen])

    monkeypatch.setattr("gan_common.models.backbones.weights_digest", lambda network: "other")
    with pytest.raises(UserError, match=f"backbone: weights was {config('first')['facts']['backbone']['weights']}"):
        train(train_cgan, f"{SMALL} --data {pictures} --steps 3 --output-dir first")


def test_the_probability_follows_the_sign_and_stays_in_bounds():
    augmentation, seen = AdaptiveAugmentation(0.6, torch.device("cpu")), []
    for sign, images in [(0.0, 1000), (1.0, 1000), (0.5, 1000), (1.0, 10**6)]:
        augmentation.update(torch.tensor(sign), images)
        seen.append(augmentation.probability.item())
    assert seen == pytest.approx([0, 0.04, 0.03, 0.8])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image-size 600", "from 32 to 512"),
        ("--image-size 32 48 --architecture dcgan", "makes only squares"),
        ("--augment", "no augmentation to adapt"),
    ],
)
def test_mistakes_are_refused_before_the_data_is_read(flags, message):
    with pytest.raises(UserError, match=message):
        train(train_dcgan, f"{SMALL} --data nowhere {flags}")


def test_a_backbone_that_cannot_be_fetched_is_said_before_the_data_is_read(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("empty").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"(?s)Can't fetch timm/resnet18.*hf download.*--preset dcgan"):
        train(train_dcgan, f"{SMALL} --data nowhere")


def test_every_bundled_flower_is_credited():
    file = ROOT / "gan_common/data/samples/flowers/flowers.parquet"
    rows = pq.read_table(file).to_pylist()
    assert file.stat().st_size < 4e6 and all(" by " in row["credit"] and "flickr.com" in row["credit"] for row in rows)
    flowers = load_images("flowers-sample", 64)
    assert np.bincount(flowers.labels).tolist() == [300] * 5 and flowers.classes[0] == "daisy"
    assert np.array_equal(flowers.images[7].transpose(1, 2, 0), Image.open(io.BytesIO(rows[7]["image"]["bytes"])))


@pytest.mark.parametrize(
    ("case", "flags", "expected", "is_warned"),
    [
        ("photos", "", "dinov2", False),
        ("photos", "--fid-features resnet18", "resnet18", True),
        ("dcgan", "", "resnet18", False),
        ("pix2pix", "--preset photos --image-size 32", "dinov2", False),
        ("cyclegan", "--preset photos --image-size 32", "dinov2", False),
        ("autoencoder", "", "dinov2", False),
        ("autoencoder", "--perceptual-weight 0", "resnet18", False),
    ],
)
def test_a_run_is_not_judged_by_its_own_backbone_unless_it_asks(case, flags, expected, is_warned, pictures, capsys):
    train_case(SCRIPTS[case], "run", pictures, f"{flags} --steps 1", extractor=small_extractor)
    facts = config("run")["facts"]
    assert {facts[topic]["extractor"] for topic in facts if topic.startswith("evaluation")} == {expected}
    assert ("will flatter it" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize("subject", ["run", "moved"])
def test_nor_is_it_when_its_first_score_is_taken_afterwards(subject, pictures, quick_extractor):
    train(train_dcgan, f"{SMALL} --data {pictures} --image-size 32 40 --output-dir run")
    shutil.copytree("run/export", "moved")
    protocol = score(subject, ScoreSettings(data=str(pictures), eval_samples=10))["protocol"]
    assert (protocol["extractor"], protocol["image_size"]) == ("dinov2", [32, 40])


def test_dinov2_scores_as_transformers_and_torch_fidelity_do(pictures):
    from transformers import AutoModel

    from gan_common.evaluation import feature_distance

    pixels = torch.tensor(load_images("flowers-sample", 70).images[:24])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    with torch.no_grad():
        tokens = AutoModel.from_pretrained("facebook/dinov2-small")((pixels / 255 - mean) / std).last_hidden_state
    expected = feature_distance(*tokens[:, 0].chunk(2))
    assert frechet_distance(*pixels.chunk(2), features="dinov2") == pytest.approx(expected, rel=1e-3)

    train(
        train_dcgan,
        f"{SMALL} --data {pictures} --eval-every 2 --eval-samples 10 --fid-features dinov2 --output-dir run",
    )
    again = score("run", ScoreSettings())
    assert again["fd_dinov2_small"] == pytest.approx(metrics("run")[-1]["eval/fd_dinov2_small"], rel=1e-3)
    assert "kd_dinov2_small" in again and not any("class_score" in key for key in again)
