"""The command line, presets and --config."""

import json
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pytest

import train_cgan
import train_dcgan
from gan_common import UserError
from gan_common.models import build_networks
from gan_common.run import RunSettings, accelerator_options, parse_settings
from support import QUIET, TINY, assert_identical, config, exported, train
from toy import toy


def parse(*args):
    return parse_settings(train_dcgan.Settings, train_dcgan.PRESETS, args)


@pytest.mark.parametrize("name", train_dcgan.PRESETS)
def test_help_gives_the_flags_that_a_preset_stands_for(name, capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    flags = capsys.readouterr().out.split(f"--preset {name} stands for:")[1].partition("--preset")[0]
    assert flags.split() and parse(*flags.split()) == parse("--preset", name)


@pytest.mark.parametrize("name", ["config", "preset", "help"])
@pytest.mark.parametrize("flags", [[], ["--help"]])
def test_a_setting_with_a_reserved_name_is_refused(name, flags):
    schema = make_dataclass("Mine", [(name, str, "mine.json")], bases=(RunSettings,), kw_only=True)
    with pytest.raises(UserError, match=f"Mine has a setting called {name}, .* such as model_{name}"):
        parse_settings(schema, args=flags)


def test_accumulation_that_the_groups_do_not_allow_names_the_group_that_would(capsys):
    next(toy(batch_size=16, norm_group=8, accumulation_steps=8).batches())
    assert "--norm-group 2 allows that many" in capsys.readouterr().out


def test_flags_work_as_sweeps_write_them():
    settings = parse("--batch_size=32", "--g_lr=1e-05", "--flip=True", "--d_spectral_norm=False", "--betas=[0, 0.9]")
    assert settings == train_dcgan.Settings(batch_size=32, g_lr=1e-5, flip=True, betas=(0, 0.9))


@pytest.mark.parametrize("text", ["[2023, 2024]", "True", "None", "a b=c"])
def test_text_stays_text(text):
    assert parse("--preset=dcgan", f"--data={text}").data == parse("--preset=dcgan", "--data", text).data == text


def test_flags_override_a_preset_wherever_they_stand():
    settings = parse("--width", "8", "--preset", "cifar10", "--no-flip")
    assert (settings.width, settings.flip, settings.loss) == (8, False, "hinge")


@pytest.mark.parametrize(
    ("script", "name"), [(script, name) for script in (train_dcgan, train_cgan) for name in script.PRESETS]
)
def test_presets_train_and_keep_batch_norm_away_from_penalties(script, name, pictures):
    settings = parse_settings(script.Settings, script.PRESETS, ["--preset", name, "--width", "2"])
    has_penalty = settings.loss == "wasserstein" or settings.r1_gamma or settings.r2_gamma
    _, discriminator = build_networks(settings, 3)
    assert not (has_penalty and "BatchNorm" in repr(discriminator))
    small = "--width 2 --image-size 32 --steps 1 --batch-size 128 --accumulation-steps 1"
    train(script, f"--preset {name} {QUIET} --data {pictures} {small} --output-dir run")
    assert config("run/export")["step"] == 1


@pytest.mark.parametrize(
    ("flags", "has_batch_norm"), [("--r1-gamma 1", False), ("--loss wasserstein --d-norm batch", True)]
)
def test_a_penalty_meets_batch_norm_only_on_request_and_with_a_warning(flags, has_batch_norm, pictures, capsys):
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --steps 1 {flags}")
    said, warned = capsys.readouterr()
    assert ("DCGANDiscriminator: 2 x BatchNorm" in said) == ("not per sample" in warned) == has_batch_norm


def test_config_reruns_a_run_into_a_new_folder(pictures):
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --flip --betas 0.1 0.9 --seed 5 --output-dir first")
    train(train_dcgan, "--config first/config.json")
    (second,) = Path("runs").iterdir()
    assert_identical(exported(second), exported("first"))
    assert parse("--config", "first", "--seed", "6").seed == 6


def with_config(content, *args):
    Path("settings.json").write_text(json.dumps(content))
    return parse("--config", "settings.json", *args)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ({"preset": "cifar10"}, "--preset cifar10"),
        ({"width": 8, "--preset": "cifar10"}, "--preset cifar10 --width 8"),
        ({"preset": "photos", "flip": "false", "betas": "[0, 0.5]"}, "--preset photos --no-flip --betas 0 0.5"),
        ({"data": "flowers-sample"}, "--data flowers-sample"),
        ({"data": "flowers-sample", "architecture": "dcgan"}, "--data flowers-sample --architecture dcgan"),
        ({"no-flip": True, "preset": "photos", "g_norm": None}, "--preset photos --no-flip --g-norm None"),
    ],
)
def test_a_key_of_a_config_acts_as_its_flag(content, flags):
    assert with_config(content) == parse(*flags.split()) != parse()


def test_a_preset_that_a_config_would_override_whole_is_refused():
    assert with_config({"architecture": "dcgan"}, "--preset=dcgan") == parse()
    with pytest.raises(UserError, match="overrides all that --preset dcgan sets"):
        with_config({"architecture": "hybrid"}, "--preset=dcgan")


def test_a_preset_on_the_command_line_wins_over_a_configs():
    assert with_config({"preset": "cifar10", "width": 8}, "--preset=wgan-gp") == parse("--preset=wgan-gp", "--width=8")


@pytest.mark.parametrize(
    "content",
    [
        {"config": "other.json"},
        {"help": True},
        {"data": None},
        {"data": {"path": "photos"}},
        {"wandb_tags": ["a", "--seed", "3"]},
        {"bach_size": 3},
        {"preset": "best"},
    ],
)
def test_a_key_of_a_config_that_no_flag_matches_is_refused(content):
    with pytest.raises(UserError, match="settings.json|no preset 'best'"):
        with_config(content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 0", "--batch-size can't be 0"),
        ("--log-every -1", "--log-every can't be -1"),
        ("--g-lr nan", "--g-lr can't be nan"),
        ("--betas 0.5 1", "--betas can't be 1"),
        ("--eval-real-samples 1", "2 or more"),
        ("--steps many", "--steps"),
        ("--loss l2", "hinge"),
        ("--bach-size 3", "--bach-size"),
        ("--preset best", "Choose from: photos, small-photos, stylegan2, dcgan"),
        ("--config missing.json", "Can't read missing.json"),
        ("--image-size 48", "32, 64, 128 or 256"),
        ("--architecture r3gan --g-norm batch", "--g-norm does not apply to r3gan"),
        ("--batch-size 7", "multiple of 2"),
        ("--fid-features resnet18 --inception-weights file --eval-every 1", "Leave one of them out"),
    ],
)
def test_a_mistake_names_its_fix_and_leaves_no_run_folder(flags, message, pictures):
    with pytest.raises(UserError, match=message):
        train(train_dcgan, f"{TINY} {QUIET} --data {pictures} {flags}")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"loss": "l2"}, "--loss can't be 'l2'. It takes: Literal.*hinge"),
        ({"steps": 1e4}, "--steps can't be 10000.0. It takes: int"),
        ({"betas": (0.5,)}, r"It takes: tuple\[float, float\]"),
        ({"augment": "color"}, "--augment can't be 'color'"),
        ({"flip": "false"}, "It takes: bool"),
        ({"batch_size": 0}, "--batch-size can't be 0"),
    ],
)
def test_settings_made_in_python_are_checked_like_flags(values, message):
    with pytest.raises(UserError, match=message):
        train_dcgan.main(train_dcgan.Settings(**values))
    assert list(Path().iterdir()) == []


def test_python_may_spell_a_setting_its_own_way_and_may_start_from_a_preset():
    accelerator_options(train_dcgan.Settings(data=Path("photos"), betas=[0, 0.9], seed=np.int64(1), g_lr=1))
    settings = parse_settings(
        train_dcgan.Settings, train_dcgan.PRESETS, [], preset="cifar10", flip=False, betas=(0, 0.5)
    )
    assert settings == parse("--preset", "cifar10", "--no-flip", "--betas", "0", "0.5")
