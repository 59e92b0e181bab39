"""--preset auto, and the layouts that the defaults and the manual's commands start on."""

import importlib
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import train_cgan
import train_dcgan
import train_domain_adaptation
from gan_common import UserError
from gan_common.run import Run, parse_settings
from support import QUIET, ROOT, config, train, write_images

SHORT = f"--width 2 --batch-size 8 --steps 1 {QUIET}"


def parse(script, flags):
    return parse_settings(script.Settings, script.PRESETS, flags.split())


def folder_of(name, side, is_colour, stored_channels=None):
    pixels = np.random.default_rng(0).integers(0, 256, (12, side, side, 3 if is_colour else 1), np.uint8)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:3], stored_channels or pixels.shape[3])).squeeze()
    write_images(Path(name), {f"{index % 2}/{index}.png": image for index, image in enumerate(pixels)})
    return name


@pytest.mark.parametrize("script", [train_dcgan, train_cgan])
@pytest.mark.parametrize(
    ("images", "preset"),
    [
        ((80, True), "photos"),
        ((48, False), "photos"),
        ((47, True), "small-photos"),
        ((28, False), "dcgan"),
        ((28, False, 3), "dcgan"),
    ],
)
def test_the_images_pick_the_gans_preset(script, images, preset, capsys):
    picked = parse(script, f"--data {folder_of('images', *images)}")
    assert f"so this is --preset {preset}. Pass --preset" in capsys.readouterr().out
    assert picked == parse(script, f"--data images --preset {preset}") == parse(script, "--data images --preset auto")


@pytest.mark.parametrize(
    ("source", "target", "preset"),
    [
        ((28, False), (32, True), "digits"),
        ((28, False), (16, False), "digits"),
        ((32, True), (28, False), "small"),
        ((32, True), (32, True), "photos"),
        ((96, False), (96, False), "photos"),
    ],
)
def test_the_domains_pick_the_adaptations_preset(source, target, preset, capsys):
    flags = f"--source {folder_of('source', *source)} --target {folder_of('target', *target)}"
    picked = parse(train_domain_adaptation, flags)
    assert f"so this is --preset {preset}." in capsys.readouterr().out
    assert picked == parse(train_domain_adaptation, f"{flags} --preset {preset}")


def test_flags_override_the_pick_and_naming_the_network_turns_it_off():
    settings = parse(train_dcgan, "--data flowers-sample --loss least-squares")
    assert settings == parse(train_dcgan, "--preset photos --loss least-squares")
    assert parse(train_dcgan, "--data nowhere --architecture dcgan") == train_dcgan.Settings(data="nowhere")
    assert parse(train_domain_adaptation, "--backbone small") == train_domain_adaptation.Settings()
    assert parse(train_dcgan, "") == train_dcgan.Settings()  # what `make train` runs


def test_the_pick_keeps_the_data_that_a_copy_has_as_its_default():
    text = (ROOT / "scripts/train_dcgan.py").read_text()
    Path("mine.py").write_text(text.replace('"fashion-mnist-sample"', repr(folder_of("mine", 64, True))))
    script = runpy.run_path("mine.py")
    settings = parse_settings(script["Settings"], script["PRESETS"], [])
    assert (settings.data, settings.image_size) == ("mine", 64)


@pytest.mark.parametrize("asked", ["", "--preset small-photos"])
def test_a_run_continues_with_its_preset_whatever_the_rule_and_the_table_say_now(asked, pictures, monkeypatch):
    flags = f"{SHORT} --data {pictures} {asked} --output-dir run"
    train(train_dcgan, flags)
    train(train_dcgan, f"{SHORT} --data {pictures} --preset small-photos --output-dir named")
    monkeypatch.setattr(train_dcgan, "preset_for_images", None)
    monkeypatch.setitem(train_dcgan.PRESETS, "small-photos", {"g_lr": 0.5})
    train(train_dcgan, f"{flags} --steps 2")
    assert config("run/export")["step"] == 2 and config("run")["recipe_hash"] == config("named")["recipe_hash"]
    for other in ("--preset dcgan", "--g-lr 0.5"):
        with pytest.raises(UserError, match="holds a different run"):
            train(train_dcgan, f"{flags} --steps 3 {other}")


def test_weights_that_cannot_be_fetched_stop_the_run_and_change_no_pick(pictures, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("empty").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"(?s)Can't fetch timm/resnet18.*--preset dcgan"):
        train(train_dcgan, f"{SHORT} --data {pictures}")
    train(train_dcgan, f"{SHORT} --data {pictures} --preset dcgan --output-dir run")
    assert config("run/export")["step"] == 1


_COMMAND = r"((?:accelerate launch|sbatch) .*?)\b(train_\w+)(?:\.py)?([^#`\n]*)"
_DATA = r"data\S*|test-data|source|source-masks|target|target-test\S*"
_READS_FILES = rf"--({_DATA}|class-\w|\w+-column|init-from|freeze|output-dir|config)( [^-\s]\S*)+|--captions"


def commands_of_the_manual():
    """Each training command's script and flags, with the most processes that it is shown for."""
    patterns = ("README.md", "docs/*.md", "scripts/train_*.py", "accelerate_configs/*")
    text = "\n".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    lines = re.sub(r"\\\n#?", " ", text)
    for launcher, script, flags in re.findall(_COMMAND, lines):
        processes = 16 if "slurm" in launcher or "multi_node" in launcher else 8
        yield script, " ".join(re.sub(_READS_FILES, "", flags).split()), processes


PICKED = [(f"train_{kind}", f"--preset {name}", 8) for kind in ("dcgan", "cgan") for name in ("photos", "small-photos")]
PICKED += [("train_domain_adaptation", f"--preset {name}", 8) for name in train_domain_adaptation.PRESETS]
DEFAULTS = [(file.stem, "", 8) for file in ROOT.glob("scripts/train_*.py")]


class Dealt(Exception):
    """Ends a script once its batch has been dealt."""


@pytest.mark.parametrize(("name", "flags", "most"), sorted({*commands_of_the_manual(), *PICKED, *DEFAULTS}))
def test_a_command_starts_on_every_layout_that_it_is_shown_for(name, flags, most, pictures, monkeypatch):
    def deal(run, layout):
        for processes in range(1, most + 1):
            assert replace(layout, processes=processes, rank=processes - 1).micro_batches
        raise Dealt

    monkeypatch.setattr(Run, "_begin", deal)
    data = "--data fashion-mnist-sample" if "cifar10" in flags else ""
    if name == "train_domain_adaptation":  # a frozen backbone would go over every image before the batch is dealt
        data = f"--source {pictures} --target {pictures}/c --image-size 14"
    with pytest.raises(Dealt):
        train(importlib.import_module(name), f"{flags} {data} --eval-every 0 --wandb disabled")


@pytest.mark.parametrize(("data", "flips"), [("flowers-sample", True), ("mnist-sample", False)])
def test_a_preset_that_is_picked_says_if_it_flips(data, flips, capsys):
    assert parse(train_dcgan, f"--data {data}").flip == flips == ("--no-flip" in capsys.readouterr().out)
