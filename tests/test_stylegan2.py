"""StyleGAN2: its turns against a plain loop, its layouts, and the files of other code.

stylegan2_files/ holds tiny networks with random weights, and what their own code bases computed with them.
`benchmarks/stylegan2_peers.py record` writes them.
"""

import argparse
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import train_cgan
import train_dcgan
from equivalence import plain
from equivalence.gan import squared_slope
from gan_common import UserError
from gan_common._internal.noise import GaussianNoise
from gan_common.data import load_images
from gan_common.models import StyleGAN2Discriminator, StyleGAN2Generator, build_networks
from gan_common.run import FineTuneSettings, fine_tune, load_export, parse_settings, preset_of
from gan_common.training import KeyedNoise
from support import QUIET, ROOT, config, difference, last_checkpoint, metrics, train
from toy import toy

SMALL = f"--preset stylegan2 --image-size 8 --width 2 --latent-dim 4 --mapping-layers 2 --log-every 1 {QUIET}"
OFTEN = "--steps 4 --penalty-every 2 --path-length-every 1"
STILL = f"{QUIET} --g-lr 0 --d-lr 0 --steps 1 --batch-size 4 --output-dir tuned"


def parse(flags):
    return parse_settings(train_dcgan.Settings, train_dcgan.PRESETS, flags.split())


def write_their_file(name, path="theirs.pt", without=()):
    """As those code bases save it, with a generator beside its average. Returns their inputs and outputs."""
    file = {}
    for key, each in load_file(ROOT / f"tests/stylegan2_files/{name}.safetensors").items():
        network, _, inner = key.partition(".")
        if not key.startswith(without):
            file.setdefault(network, {})[inner] = each
    seen, average = file.pop("seen"), "g_ema" if name == "rosinality" else "G_ema"
    trained = {key: each + ("weight" in key) for key, each in file[average].items()}
    torch.save({average[0]: trained, **file, "args": argparse.Namespace(size=16), "ada_aug_p": 0.1}, path)
    return seen


def test_all_four_turns_make_the_updates_of_a_plain_loop(pictures, float64, monkeypatch):
    for layer in (GaussianNoise, KeyedNoise):  # the plain loop can't draw noise by place
        monkeypatch.setattr(layer, "forward", lambda self, like: torch.ones_like(like))
    flags = f"{SMALL} {OFTEN} --data {pictures} --batch-size 8 --r1-gamma 3 --augment --augment-target 0 --no-flip"
    train(train_dcgan, f"{flags} --accumulation-steps 3 --output-dir run")

    cfg, pixels, lengths_so_far = parse(flags), load_images(str(pictures), 8).images, []
    torch.manual_seed(cfg.seed)
    G, D = build_networks(cfg, 3, norm_group=2)
    g_adam, d_adam = (
        torch.optim.Adam(G.parameters(), cfg.g_lr, cfg.betas),
        torch.optim.Adam(D.parameters(), cfg.d_lr, cfg.betas),
    )

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        return pytest.approx(loss.item(), rel=1e-9)

    for step, row in enumerate(metrics("run"), 1):
        real, fake = plain.real_images(pixels, 0, "real", step, 0, 8)[0], G(plain.gaussian(0, "z", step, 0, 8, 4))
        assert row["train/d_loss"] == update(d_adam, (F.softplus(-D(real)) + F.softplus(D(fake.detach()))).mean())
        assert row["train/g_loss"] == update(g_adam, F.softplus(-D(fake)).mean())
        if step % 2 == 0:
            assert row["train/d_r1_loss"] == update(d_adam, 2 * 3 / 2 * squared_slope(D, real).mean())
        shift = torch.zeros(4, 4, 4, requires_grad=True)
        images = G(plain.gaussian(0, "z", step, 1, 8, 4)[::2], style_shift=shift)
        direction = torch.ones_like(images) / 8
        (slopes,) = torch.autograd.grad(images, shift, direction, create_graph=True)
        lengths = slopes.flatten(1).norm(dim=1) / math.sqrt(4)
        target = sum(lengths_so_far) / len(lengths_so_far) if lengths_so_far else lengths.detach()
        assert row["train/g_path_loss"] == update(g_adam, 2 * (lengths - target).square().mean())
        lengths_so_far.append(lengths.mean().item())
    expected = plain.prefixed("/G/network/", plain.weights(G)) | plain.prefixed("/D/network/", plain.weights(D))
    checkpoint = last_checkpoint("run")
    assert step == 4 and difference({key: checkpoint[key] for key in expected}, expected) < 1e-9


def test_16_at_once_and_8_times_2_with_a_stop_are_one_run(pictures, float64, capsys):
    flags = f"{SMALL} {OFTEN} --data {pictures} --augment-target 0"
    train(train_cgan, f"{flags} --output-dir once")
    for steps in (2, 4):
        train(train_cgan, f"{flags} --accumulation-steps 8 --steps {steps} --output-dir parts")
    said = capsys.readouterr().out
    assert "takes 16." in said and f"takes {' + '.join('2' * 8)}." in said and "at a time" not in said
    assert difference(last_checkpoint("parts"), last_checkpoint("once")) < 1e-9


@pytest.mark.parametrize("name", ["rosinality", "nvidia", "nvidia-classes"])
def test_a_file_of_other_code_gives_their_images_and_logits(name, pictures, capsys):
    seen = write_their_file(name)
    labels = [seen["labels"]] if "labels" in seen else []
    train(train_cgan if labels else train_dcgan, f"{STILL} --data {pictures} --init-from theirs.pt")
    assert "fresh" not in capsys.readouterr().out and config("tuned")["preset"]["name"] == "stylegan2"
    G = load_export("tuned")
    D = StyleGAN2Discriminator(16, 3, G.arguments["width"], G.arguments["classes"], max_width=4)
    checkpoint = last_checkpoint("tuned")
    D.load_state_dict({key: checkpoint[f"/D/network/{key}"] for key in D.state_dict()})
    torch.testing.assert_close(G(seen["z"], *labels), seen["images"], atol=1e-4, rtol=0)
    torch.testing.assert_close(D(seen["images"], *labels), seen["logits"], atol=1e-4, rtol=0)


def test_fine_tuning_at_another_size_with_new_classes_and_frozen_layers(pictures, capsys):
    write_their_file("nvidia")
    flags = f"{QUIET} --data {pictures} --batch-size 4 --steps 1 --image-size 32 --freeze D.blocks.16"
    train(train_cgan, f"{flags} --init-from theirs.pt --output-dir first")
    assert "; fresh: condition.classes.weight, blocks.32.up" in capsys.readouterr().out
    theirs, ours = torch.load("theirs.pt", weights_only=False)["D"], last_checkpoint("first")
    assert torch.equal(ours["/D/network/blocks.16.down.weight"], theirs["b16.conv1.weight"])
    assert not torch.equal(ours["/D/network/blocks.8.down.weight"], theirs["b8.conv1.weight"])

    train(train_dcgan, f"{STILL} --data {pictures} --init-from first/export")  # our own files bring their sizes too
    assert "saved with a condition, unlike this one" in capsys.readouterr().out
    assert load_export("tuned").arguments == load_export("first").arguments | {"classes": []}


@pytest.mark.parametrize(
    ("without", "flags", "message"),
    [
        ((), "--width 3", "needs --width 2, not 3"),
        ((), "--mapping-layers 2", "needs --mapping-layers 8, not 2"),
        ((), "--preset photos", "does not fit hybrid"),
        ((), "--architecture dcgan", "does not fit dcgan"),
        (("D.b8.skip", "D.b16.skip"), "", "(?s)The D .* lacks b8.skip.weight.*Save the generator alone"),
        (("G_ema.synthesis.b8.torgb",), "", "The G .* lacks synthesis.b8.torgb.weight"),
    ],
)
def test_what_would_compute_something_else_is_refused(without, flags, message):
    write_their_file("nvidia", without=without)
    with pytest.raises(UserError, match=message):
        parse(f"--init-from theirs.pt {flags}")


def test_two_files_hold_one_network_each():
    write_their_file("rosinality")
    theirs = torch.load("theirs.pt", weights_only=False)
    for name in ("g_ema", "d"):
        torch.save(theirs[name], f"{name}.pt")
    G, D = StyleGAN2Generator(16, 3, 4, 5, max_width=4), StyleGAN2Discriminator(16, 3, 4, max_width=4)
    fine_tune(FineTuneSettings(init_from=("d.pt", "g_ema.pt")), toy().run, G=G, D=D)
    assert torch.equal(G.constant, theirs["g_ema"]["input.input"][0])
    assert torch.equal(D.head.weight, theirs["d"]["final_linear.1.weight"])


def test_a_script_with_their_own_networks_gets_the_file_under_their_names():
    def network():
        return nn.ModuleDict({"b4": nn.ModuleDict({"out": nn.Linear(4, 1)})})  # NVIDIA's name for D's last layer

    trained, D = network(), network()
    torch.save({"D": trained.state_dict()}, "theirs.pt")
    fine_tune(FineTuneSettings(init_from="theirs.pt"), toy().run, D=D)
    assert torch.equal(D.b4.out.weight, trained.b4.out.weight)


def test_a_model_on_the_hub_is_found_by_its_id(monkeypatch):
    files, fetched = ["README.md", "weights/550000.pt"], []

    def snapshot_download(repository, allow_patterns):
        for name in set(files) & set(allow_patterns):
            Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
            write_their_file("rosinality", Path("cache", name))
            fetched.append(f"{repository}/{name}")
        return "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repository: files)
    assert parse("--init-from me/faces").image_size == 16
    files.append("cats.pt")
    with pytest.raises(UserError, match=r"(?s)has: weights/550000.pt, cats.pt.*me/faces/FILE"):
        parse("--init-from me/faces")
    assert preset_of(parse("--init-from me/faces/cats.pt")).name == "stylegan2"
    assert fetched == ["me/faces/weights/550000.pt", "me/faces/cats.pt"]


@pytest.mark.parametrize(
    ("flags", "gamma", "width"),
    [("", 0.8192, 64), ("--image-size 1024 --batch-size 32", 6.5536, 32), ("--r1-gamma 10 --image-size 64", 10, 64)],
)
def test_the_preset_follows_the_image_size_and_the_batch(flags, gamma, width):
    settings = parse(f"--preset stylegan2 {flags}")
    assert (settings.r1_gamma, settings.width) == (gamma, width)


def test_the_largest_generator_has_the_papers_number_of_weights():
    with torch.device("meta"):
        G, D = StyleGAN2Generator(1024, width=32), StyleGAN2Discriminator(1024, width=32)
    assert [sum(each.numel() for each in network.parameters()) for network in (G, D)] == [30_370_060, 29_012_513]


def test_mixing_switches_once_at_any_layer_in_nine_images_of_ten():
    torch.manual_seed(0)
    G, given = StyleGAN2Generator(16, 1, 1, 4, mapping_layers=1), []
    for block in G.blocks.values():
        block.register_forward_pre_hook(lambda block, inputs: given.append(inputs[2]))
    G(torch.randn(2000, 4))
    styles = torch.cat([given[0], given[1][:, 1:], given[2][:, 1:]], 1)
    switches = (styles[:, 1:] != styles[:, :-1]).any(2)
    assert switches.sum(1).max() == 1
    assert switches.float().mean(0).tolist() == pytest.approx([0.9 / 5] * 5, abs=0.03)


def test_truncation_moves_each_class_to_its_own_mean_image():
    G = StyleGAN2Generator(8, 1, 2, 4, classes=["a", "b"], mapping_layers=2).eval()
    G.truncation = 0.0
    images = G(torch.randn(4, 4), torch.tensor([0, 1, 0, 1]))
    torch.testing.assert_close(images[:2], images[2:])
    assert not torch.allclose(images[0], images[1], atol=1e-3)


def test_the_blur_has_true_first_and_second_derivatives(float64):
    blur, features = StyleGAN2Discriminator(8, 1, 1).blocks["8"].blur, torch.randn(1, 2, 4, 4, requires_grad=True)
    for padding in (1, 2):
        assert torch.autograd.gradcheck(blur, (features, padding))
        assert torch.autograd.gradgradcheck(blur, (features, padding))


def test_a_file_brings_the_groups_that_its_discriminator_learnt_on():
    write_their_file("nvidia")
    settings = parse("--init-from theirs.pt")
    assert (settings.norm_group, settings.batch_size, settings.clamp) == (4, 32, 0)
    theirs = torch.load("theirs.pt", weights_only=False)
    torch.save(theirs | {"clamp": torch.tensor(256.0), "group": torch.tensor(8)}, "noted.pt")
    settings = parse("--init-from noted.pt")
    assert (settings.norm_group, settings.batch_size, settings.clamp) == (8, 64, 256)


def test_a_clamp_that_matters_is_not_guessed():
    write_their_file("nvidia")
    theirs = torch.load("theirs.pt", weights_only=False)
    theirs["G_ema"]["synthesis.b8.conv1.bias"] += 1000
    torch.save(theirs, "theirs.pt")
    with pytest.raises(UserError, match="--clamp 256 if"):
        parse("--init-from theirs.pt")
    assert [parse(f"--init-from theirs.pt --clamp {each}").clamp for each in (0, 256)] == [0, 256]


def test_a_stylegan3_is_refused_although_its_discriminator_fits():
    write_their_file("nvidia")
    generator = {"mapping.fc0.weight": torch.ones(4, 4), "synthesis.L0_36_4.weight": torch.ones(4, 4, 3, 3)}
    torch.save({"G_ema": generator, "D": torch.load("theirs.pt", weights_only=False)["D"]}, "theirs.pt")
    with pytest.raises(UserError, match="StyleGAN3"):
        parse("--init-from theirs.pt")


def test_styles_and_the_summed_image_stay_in_float32():
    G, z, styles = StyleGAN2Generator(16, 3, 2, 8).eval(), torch.randn(2, 8), []
    G.blocks["8"].register_forward_pre_hook(lambda block, inputs: styles.append(inputs[2]))
    G(z)
    with torch.autocast("cpu", torch.bfloat16):
        assert G(z).dtype == torch.float32
    assert torch.equal(*styles)
