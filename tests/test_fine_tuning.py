"""--init-from and --freeze. With learning rates of 0, the weights after a step are the ones that were loaded."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import train_cgan
import train_dcgan
from gan_common import UserError
from gan_common.models import DCGANDiscriminator, DCGANGenerator, R3GANGenerator
from gan_common.storage.checkpoints import load_checkpoint
from support import QUIET, TINY, assert_identical, config, exported, last_checkpoint, metrics, train, write_images

STILL = f"{TINY} {QUIET} --g-lr 0 --d-lr 0 --steps 1 --seed 9 --output-dir tuned"


def weights(run, player):
    prefix = f"/{player}/network/"
    state = {key.removeprefix(prefix): each for key, each in last_checkpoint(run).items() if key.startswith(prefix)}
    return {key: each for key, each in state.items() if key.endswith(("weight", "bias", "original"))}


def parameters(network):
    return dict(network.named_parameters())


@pytest.fixture
def pair():
    return DCGANGenerator(32, 3, 4, 8), DCGANDiscriminator(32, 3, 4)


def wrapped(network, prefix):
    return {prefix + key: each for key, each in network.state_dict().items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda G, D: {"generator": G.state_dict(), "discriminator": D.state_dict(), "epoch": 3},
        lambda G, D: {"netD": wrapped(D, "module."), "netG": wrapped(G, "_orig_mod.module.")},
        lambda G, D: {
            "state_dict": wrapped(G, "gen.") | wrapped(D, "critic."),
            "optimizers": [{"step": torch.ones(())}],
        },
    ],
)
def test_state_dicts_as_other_code_saves_them(pack, pair, pictures):
    torch.save(pack(*pair), "theirs.pt")
    train(train_dcgan, f"{STILL} --data {pictures} --init-from theirs.pt")
    assert_identical(weights("tuned", "G"), parameters(pair[0]))
    assert_identical(weights("tuned", "D"), parameters(pair[1]))


@pytest.mark.parametrize(("index", "loaded", "fresh"), [(0, "G", "D"), (1, "D", "G")])
def test_a_file_with_one_network_goes_to_the_one_that_it_fits(index, loaded, fresh, pair, pictures, capsys):
    save_file(pair[index].state_dict(), "one.safetensors")
    train(train_dcgan, f"{STILL} --data {pictures} --init-from one.safetensors")
    assert_identical(weights("tuned", loaded), parameters(pair[index]))
    assert f"{fresh}: starts fresh" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["first", "first/checkpoints/step-00000004.safetensors", "first/export"])
def test_onto_other_classes_by_name(source, pictures, capsys):
    train(train_cgan, f"{TINY} {QUIET} --data {pictures} --d-spectral-norm --output-dir first")
    write_images("data", {"c/1.png": 1, "d/1.png": 2})
    train(train_cgan, f"{STILL} --data data --channels 3 --d-spectral-norm --init-from {source}")
    said = capsys.readouterr().out
    assert "new classes: d" in said and ("D: starts fresh" in said) == source.endswith("export")
    for player in "G" if source.endswith("export") else "GD":
        before = exported("first") if source.endswith("export") else weights("first", player)
        for key, tuned in weights("tuned", player).items():
            if key.startswith("condition"):
                assert torch.equal(tuned[:, 0], before[key][:, 2]) and not torch.isin(tuned[:, 1], before[key]).any()
            else:
                assert torch.equal(tuned, before[key])


def test_what_does_not_fit_is_named_and_starts_fresh(pair, pictures, capsys):
    torch.save(pair[0].state_dict(), "colour.pt")
    train(train_cgan, f"{STILL} --data {pictures} --channels 1 --init-from colour.pt")
    assert (
        "G: loaded 9 of 14 tensors; fresh: main.9.weight, condition.classes.weight, modulations.0"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("first", "second", "source", "message"),
    [
        ("--image-size 64", "--image-size 128", "", "Most of G .*image_size was 64 and is 128"),
        ("--image-size 64", "--image-size 32", "", "Most of G .*image_size was 64 and is 32"),
        ("", "--image-size 64", "/export", "image_size was 32 and is 64"),
        ("", "--width 8", "/checkpoints/step-00000001.safetensors", "width was 4 and is 8"),
        ("", "--architecture sngan", "", "architecture was dcgan and is sngan"),
        ("--architecture sngan", "--architecture sngan --image-size 64", "", "image_size was 32 and is 64"),
        ("--architecture r3gan", "--architecture r3gan --image-size 64", "", "image_size was 32 and is 64"),
        ("--architecture projected", "--architecture projected --image-size 64", "", "image_size was 32 and is 64"),
    ],
)
def test_sizes_at_which_most_of_a_network_would_start_fresh_are_refused(first, second, source, message, pictures):
    flags = f"{STILL} --data {pictures} --architecture dcgan --image-size 32"
    train(train_dcgan, f"{flags} {first} --output-dir first")
    with pytest.raises(UserError, match=f"(?s){message}"):
        train(train_dcgan, f"{flags} {second} --init-from first{source}")
    assert not Path("tuned").exists()


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("first", "--preset dcgan --width 8"),
        (
            "first/export",
            "--architecture dcgan --image-size 32 --width 8 --g-norm None --latent-dim 100 --head-factor 4",
        ),
    ],
)
def test_the_flags_that_a_refusal_gives_make_everything_fit(source, advice, pictures, capsys):
    flags = f"{QUIET} --data {pictures} --channels 3 --batch-size 8 --steps 1"
    train(train_dcgan, f"{flags} --preset dcgan --width 8 --output-dir first")
    with pytest.raises(UserError, match=f"Pass {advice} in place") as refusal:
        train(train_dcgan, f"{flags} --init-from {source} --preset photos")
    assert "-lr" not in str(refusal.value) and "_lr" not in str(refusal.value)
    train(train_dcgan, f"{flags} --init-from {source} {advice}")
    assert "G: loaded 10 of 10 tensors" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "source", "expected"),
    [
        ("--preset dcgan --width 8 --latent-dim 7", "first", {"architecture": "dcgan", "width": 8, "g_lr": 1e-3}),
        ("--architecture sngan --width 4", "first/export", {"architecture": "sngan", "width": 4, "warmup_steps": 100}),
        ("--preset photos --width 4 --image-size 32 48", "first/export", {"loss": "hinge", "g_lr": 6e-3}),
    ],
)
def test_our_own_files_bring_their_networks(first, source, expected, pictures, capsys):
    flags = f"{QUIET} --data {pictures} --batch-size 8 --steps 1"
    train(train_dcgan, f"{flags} {first} --output-dir first")
    train(train_dcgan, f"{flags} --init-from {source} --output-dir tuned")
    assert re.search(r"G: loaded (\d+) of \1 tensors", capsys.readouterr().out)
    assert expected.items() <= config("tuned")["recipe"].items()


@pytest.mark.parametrize("files", ["netG.pth netD.pth", "netD.pth netG.pth"])
def test_files_of_pytorchs_example_bring_their_sizes_and_get_gentle_rates(files, pictures, capsys):
    torch.save(DCGANGenerator(64, 3, 4, 12).state_dict(), "netG.pth")
    torch.save(DCGANDiscriminator(64, 3, 4).state_dict(), "netD.pth")
    flags = f"{QUIET} --data {pictures} --batch-size 8 --log-every 1 --init-from {files} --output-dir tuned"
    train(train_dcgan, f"{flags} --steps 1")
    said = capsys.readouterr().out
    assert "--image-size 64 --width 4 --latent-dim 12" in said and "fresh" not in said
    Path("netG.pth").unlink()
    train(train_dcgan, f"{flags} --steps 2")
    assert [row["train/g_lr"] for row in metrics("tuned")] == pytest.approx([1e-5, 2e-5])


def test_a_bare_state_dict_of_another_size_is_refused_with_both_shapes(pair, pictures):
    torch.save({"netG": DCGANGenerator(64, 3, 4, 8).state_dict(), "netD": pair[1].state_dict()}, "theirs.pt")
    with pytest.raises(
        UserError, match=r"Most of G .* main.0.weight is \(8, 32, 4, 4\) there and \(8, 16, 4, 4\) here"
    ):
        train(train_dcgan, f"{STILL} --data {pictures} --init-from theirs.pt --image-size 32")


@pytest.mark.parametrize(("change", "fresh"), [("--latent-dim 5", "main.0.weight"), ("--channels 1", "main.9.weight")])
def test_another_latent_size_or_other_channels_cost_one_layer(change, fresh, pair, pictures, capsys):
    torch.save(pair[0].state_dict(), "G.pt")
    train(train_dcgan, f"{STILL} --data {pictures} --init-from G.pt {change}")
    assert f"G: loaded 9 of 10 tensors; fresh: {fresh}\n" in capsys.readouterr().out
    assert [key for key, each in weights("tuned", "G").items() if not each.equal(parameters(pair[0])[key])] == [fresh]


def test_spectral_norm_fits_weights_that_were_saved_in_another_form(pair, pictures):
    layer = nn.utils.spectral_norm(pair[1].main[2])
    torch.save(pair[1].state_dict(), "old.pt")
    train(train_dcgan, f"{STILL} --data {pictures} --d-spectral-norm --init-from old.pt")
    keys = ("original", "0._u", "0._v")
    weight, u, v = (last_checkpoint("tuned")[f"/D/network/main.2.parametrizations.weight.{key}"] for key in keys)
    assert torch.equal(weight, layer.weight_orig)
    assert float(u @ weight.flatten(1) @ v / torch.linalg.matrix_norm(weight.flatten(1), 2)) > 0.95


def test_a_second_generator_never_goes_to_the_discriminator_and_a_lost_spectral_norm_is_said(pictures, capsys):
    weights = R3GANGenerator(32, 3, 4, 8).state_dict()
    torch.save({"G": weights, "G_ema": weights}, "two.pt")
    train(train_dcgan, f"{STILL} --data {pictures} --architecture r3gan --init-from two.pt")
    assert "D: starts fresh" in capsys.readouterr().out
    torch.save(DCGANGenerator(32, 3, 4, 8, spectral_norm=True).state_dict(), "normed.pt")
    train(train_dcgan, f"{STILL} --data {pictures} --init-from normed.pt --output-dir other")
    assert "saved with spectral norm" in capsys.readouterr().out


def test_checkpoints_store_what_never_changes_once(pictures):
    flags = f"{TINY} {QUIET} --data {pictures} --width 64 --freeze G.main.[0-7] D.main.[0-6] --checkpoint-every 1"
    train(train_dcgan, f"{flags} --output-dir whole")
    for steps in (2, 4):
        train(train_dcgan, f"{flags} --steps {steps} --output-dir resumed")
    assert_identical(exported("resumed"), exported("whole"))
    (shared,), last = Path("resumed/checkpoints").glob("unchanged-*"), max(Path("resumed/checkpoints").glob("step-*"))
    frozen = 4 * sum(each.numel() for each in exported("whole").values())
    assert last.stat().st_size < frozen / 5 and shared.stat().st_size < 2 * frozen
    train(train_dcgan, f"{STILL} --data {pictures} --width 64 --init-from {last} --checkpoint-every 0")
    assert torch.equal(exported("tuned")["main.3.weight"], exported("whole")["main.3.weight"])
    with pytest.raises(UserError, match=f"needs {shared.name}"):
        load_checkpoint(Path(shutil.copy(last, ".")))
    shared.write_bytes(shared.read_bytes()[:-4] + b"oops")
    with pytest.raises(ValueError, match="digest"):
        load_checkpoint(last)


def test_frozen_layers_stay_and_the_run_continues_without_its_source(pictures):
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --output-dir first")
    flags = f"{TINY} {QUIET} --data {pictures} --init-from first --freeze D.main.[0-2] G.main.1.bias --output-dir tuned"
    before = {player: weights("first", player) for player in "GD"}
    train(train_dcgan, flags)
    shutil.rmtree("first")
    train(train_dcgan, f"{flags} --steps 6")
    same = [
        f"{player}.{key}"
        for player in "GD"
        for key, each in weights("tuned", player).items()
        if torch.equal(each, before[player][key])
    ]
    assert sorted(same) == ["D.main.0.weight", "D.main.2.weight", "G.main.1.bias"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--init-from other.pt", r"Nothing in other.pt fits these networks. It holds weight \(2, 2\)"),
        ("--init-from code.pt", "could run code"),
        ("--init-from cut.pt", "Can't read weights from cut.pt"),
        ("--init-from nan.pt", "not all finite"),
        ("--init-from missing.pt", "There is no file or folder"),
        ("--init-from .", "neither a run nor an export"),
        ("--freeze D.head", "matches no layer. There are: G.main.0"),
        ("--freeze D", "leaves nothing of D"),
    ],
)
def test_refusals(flags, message, pair, pictures):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    torch.save({"generator": pair[0].state_dict(), "extra": MakesAFolder()}, "code.pt")
    torch.save({key: each * torch.nan for key, each in pair[0].state_dict().items()}, "nan.pt")
    Path("cut.pt").write_bytes(Path("other.pt").read_bytes()[:200])
    with pytest.raises(UserError, match=message):
        train(train_dcgan, f"{STILL} --data {pictures} {flags}")
    assert not Path("ran").exists() and not Path("tuned").exists()
