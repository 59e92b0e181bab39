"""What can't work is refused before any work, in words that name where the value came from, and memory stays flat."""

import gc
import json
import resource
import subprocess
import sys
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train_cgan
import train_dcgan
import train_domain_adaptation
from gan_common import UserError
from gan_common.evaluation.plots import confusion_picture, legible_names
from gan_common.models import DCGANDiscriminator, DCGANGenerator
from gan_common.run import parse_settings
from gan_common.trained import TrainedModel, compare_runs
from support import DCGAN, QUIET, TINY, last_checkpoint, metrics, reset_accelerate, train, write_images
from toy import toy


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (train_dcgan, "--image-size 512", "32, 64, 128 or 256"),
        (train_dcgan, "--batch-size 60", "multiple of 8"),
        (train_dcgan, "--width 100000", "weights would take over"),
        (train_dcgan, "--width 10000000000000", "too large for any machine"),
        (train_dcgan, f"--latent-dim {10**30}", "too large for any machine"),
        (train_cgan, "--latent-dim 1000000000", "weights would take over"),
        (train_dcgan, "--batch-size 1000000000000", "smaller --batch-size"),
        (train_dcgan, "--batch-size 10000000 --image-size 256", "smaller --batch-size"),
        (train_dcgan, "--eval-samples 1000000000", "Lower --eval-samples"),
        (train_dcgan, "--init-from missing.pth", "no file or folder 'missing.pth'"),
        (train_cgan, "--architecture r3gan --g-norm batch", "does not apply"),
        (train_domain_adaptation, "--width 1000000", "weights would take over"),
        (train_domain_adaptation, "--source mnist-sample", "needs a --target"),
    ],
)
def test_what_is_known_to_fail_is_refused_before_any_decoding(script, flags, message, monkeypatch):
    monkeypatch.setenv("GAN_COMMON_CACHE", "cache")
    with pytest.raises(UserError, match=message):
        train(script, flags)
    assert list(Path().iterdir()) == []


def test_a_cap_on_the_memory_counts():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9,) * 2)

    result = subprocess.run([sys.executable, DCGAN, "--width=1500"], preexec_fn=cap, capture_output=True, text=True)
    assert "there are 8.0 GB" in result.stderr and "Traceback" not in result.stderr


def test_a_config_may_be_written_by_hand():
    Path("mine.json").write_text('\ufeff{"width": 8, "g-lr": 0.5, "flip": true, "betas": [0, 0.9]}', encoding="utf-8")
    settings = parse_settings(train_dcgan.Settings, args=["--config", "mine.json", "--steps", "7"])
    assert settings == train_dcgan.Settings(width=8, g_lr=0.5, flip=True, betas=(0, 0.9), steps=7)
    for text, message in [('{"widht": 8}', "(?s)mine.json don't fit.*--widht"), ("[8]", "one JSON object")]:
        Path("mine.json").write_text(text)
        with pytest.raises(UserError, match=message):
            parse_settings(train_dcgan.Settings, args=["--config", "mine.json"])


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--preset cifar10 --architecture r3gan", "comes from --preset cifar10. Pass --no-d-spectral-norm"),
        ("--preset dcgan-paper --batch-size 64", "--norm-group=128 comes from --preset dcgan-paper"),
        ("--preset dcgan-paper --batch-size 64 --norm-group 128", None),
    ],
)
def test_a_presets_value_is_not_blamed_on_the_user(flags, note):
    with pytest.raises(UserError) as refusal:
        train(train_dcgan, flags)
    assert note in str(refusal.value) if note else "comes from" not in str(refusal.value)


def test_resuming_and_comparing_hold_no_rows_in_memory():
    t = toy(steps=1)
    list(t.batches())
    t.run.finish(t.G)
    compare_runs(["run"], ["step"])  # imports matplotlib
    row = {"step": 1, "train/d_loss": 0.5, "train/d_grad_norm": 1.0} | {f"other/{n}": n / 7 for n in range(12)}
    Path("run/metrics.jsonl").write_text(f"{json.dumps(row)}\n" * 20_000)
    reset_accelerate()
    again = toy(steps=2)
    tracemalloc.start()
    list(again.batches())
    compare_runs(["run"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 400 * 20_000 and len(metrics("run")) == 20_001  # as dicts, the rows take 1,700 bytes each


def test_charts_do_not_pile_up():
    gc.disable()
    try:
        for _ in range(4):
            confusion_picture(np.eye(2, dtype=int), ["a", "b"], "target")
        assert sum(type(each).__name__ == "Figure" for each in gc.get_objects()) <= 1
    finally:
        gc.enable()


@pytest.mark.parametrize("names", [("netG.pth", "netD.pth"), ("d/net.pth", "g/net.pth")])
def test_init_from_takes_g_and_d_from_two_files(names, pictures):
    networks = DCGANGenerator(32, 3, 4, 8), DCGANDiscriminator(32, 3, 4)
    for name, network in zip(names, networks, strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        torch.save(network.state_dict(), name)
    train(
        train_dcgan,
        f"{TINY} {QUIET} --data {pictures} --g-lr 0 --d-lr 0 --output-dir run --init-from {' '.join(names)}",
    )
    for player, network in zip("GD", networks, strict=True):
        for key, weight in network.named_parameters():
            assert torch.equal(last_checkpoint("run")[f"/{player}/network/{key}"], weight)
    assert parse_settings(train_dcgan.Settings, args=["--config", "run"]).init_from == names


@pytest.mark.parametrize("flag", ["--init-from", "--eval-every 1 --inception-weights"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n<!DOCTYPE html><p>Sign in", "a web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_failed_download_is_named(flag, content, message, pictures):
    Path("weights.pth").write_text(content)
    with pytest.raises(UserError, match=f"{message}.*Download it again"):
        train(train_dcgan, f"{TINY} {QUIET} --data {pictures} {flag} weights.pth")


def test_drawn_names_never_look_alike():
    stem = "Apple leaf with a rather long description of the disease, "
    assert legible_names(["cafe\u0301", "кошка", "a\nb"]) == ["café", "кошка", "a b"]
    assert [name[-4:] for name in legible_names([f"{stem}scab", f"{stem}rust"])] == ["scab", "rust"]
    hard = legible_names(["猫", "犬", f"{stem}1{stem}", f"{stem}2{stem}", "other"])
    assert [name[:2] for name in hard] == ["0:", "1:", "2:", "3:", "ot"]


def test_class_names_match_across_unicode_forms_and_survive_any_bytes(capsys):
    names = [unicodedata.normalize("NFD", "café"), "кошка", "собак", b"caf\xe8".decode(errors="surrogateescape")]
    flags = f"{TINY} {QUIET} --steps 1"
    write_images("mac", {f"{name}/{n}.png": 40 * n for name in names for n in range(2)})
    write_images("linux", {f"{name}/{n}.png": n for name in ("café", "new") for n in range(2)})
    train(train_cgan, f"{flags} --data mac --sample-every 1 --output-dir run")
    labels = np.asarray(Image.open("run/samples/generated-000001.png"))[1:-1, : -(8 * 98 + 2)]
    assert len({row.tobytes() for row in np.split(labels, 4)}) == 4
    assert len(TrainedModel("run").sample(2, classes=["café", names[3]])) == 2
    train(train_cgan, f"{flags} --data linux --init-from run")
    assert "new classes: new\n" in capsys.readouterr().out
