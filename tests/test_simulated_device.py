"""The GPU's path, on the device of simulated_device.py: nothing mixes devices, and a step is short and never waits."""

import json
import sys
from pathlib import Path

import pytest

from script_cases import GAN, SCRIPTS, scripts_without_a_case, train_case
from support import complete, config, difference, exported, last_checkpoint, launch, metrics

_PENALTIES = "--loss relativistic --r1-gamma 1 --r2-gamma 1 --augment color translation cutout --flip"
_FROZEN = "--preset photos --backbone resnet18 --image-size 32 --batch-size 8"
VARIANTS = {
    "accumulating": ("train_dcgan", f"{GAN} --width 3 --accumulation-steps 3 --max-grad-norm 0.1"),
    "penalties": ("train_dcgan", f"{GAN} --width 3 --d-norm batch --d-spectral-norm {_PENALTIES}"),
    "r3gan": ("train_dcgan", f"{GAN} --width 2 --architecture r3gan {_PENALTIES}"),
    "wgan-gp": ("train_dcgan", f"{GAN} --width 3 --preset wgan-gp --d-updates 2"),
    "super-resolution": ("train_pix2pix", "--data {pictures} --make-input small --image-size 32 --width 2"),
    "frozen-backbone": ("train_domain_adaptation", f"{_FROZEN} --source {{pictures}} --target {{pictures}}"),
    "exact": ("train_dcgan", f"{GAN} --width 3 --exact --batch-size 6"),
}
LIKE_THE_CPU = ["accumulating", "penalties"]
# The defaults, apart from the data and the width, which change no count. The textbook loop launches 138.
_SMALL = "--data {pictures} --width 2 --architecture dcgan"
_SMALL_DOMAINS = "--source {pictures} --target {pictures} --width 2 --backbone small"
BUDGETS = {
    "default-dcgan": (("train_dcgan", _SMALL), 150),
    "default-cgan": (("train_cgan", _SMALL), 215),
    "default-photos": (("train_dcgan", "--preset photos --data {pictures} --width 5"), 820),
    "default-adaptation": (("train_domain_adaptation", _SMALL_DOMAINS), 360),
    "sngan": (("train_cgan", f"{_SMALL} --architecture sngan --loss hinge --d-updates 5 --batch-size 16"), 1700),
}
DEFAULTS = {  # at their own widths, which decide what share of the bytes is the images'
    "dcgan": ("train_dcgan", "--preset dcgan --data {pictures}"),
    "photos": ("train_dcgan", "--preset photos --data {pictures}"),
    "pix2pix": ("train_pix2pix", "--data {pictures} --make-input grey"),
    "cyclegan": ("train_cyclegan", "--data-a {pictures}/b --data-b {pictures}/c"),
    "autoencoder": ("train_autoencoder", "--data {pictures} --d-start 0"),
    "digits": ("train_domain_adaptation", "--preset digits --source {pictures} --target {pictures}"),
}


@pytest.fixture(scope="module")
def played(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("simulated")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        complete([sys.executable, Path(__file__).with_name("simulated_worker.py"), pictures])
    return folder


@pytest.fixture(scope="module")
def seen(played):
    def scene(name, *, fails=False):
        result = json.loads((played / "seen.json").read_text())[name]
        assert ("error" in result) == fails, result.get("error")
        return result

    return scene


def test_every_training_script_has_a_case():
    assert scripts_without_a_case() == set()


def test_the_device_notices_mixed_devices_and_reads_by_the_host(seen):
    assert "same device" in seen("mixing", fails=True)["error"]
    assert seen("reading")["host_reads"] == ["_local_scalar_dense"]


@pytest.mark.parametrize(("mistake", "message"), [("pooling", "deterministic"), ("padding", "wrong gradient")])
def test_the_device_notices_what_fails_on_cuda(mistake, message, seen):
    assert message in seen(mistake, fails=True)["error"]


@pytest.mark.parametrize("name", ["dinov2", *(f"exact {name}" for name in SCRIPTS)])
def test_exact_needs_no_operator_that_cuda_cannot_repeat(name, seen):
    assert seen(name) == {}


def test_the_device_has_cudas_autocast(seen):
    assert seen("autocast") == {"linear": "torch.bfloat16", "group_norm": "torch.float32", "relu": "torch.bfloat16"}


@pytest.mark.parametrize("name", DEFAULTS)
def test_bf16_keeps_little_more_than_half_of_float32s_bytes_for_the_backward_pass(name, seen, record_property):
    record_property("share", share := seen(f"bytes of {name}")["bf16"] / seen(f"bytes of {name}")["no"])
    assert 0.45 < share <= 0.6


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_continues_scores_and_exports(name, seen, played):
    seen(name)
    run = played / name
    assert config(run)["layout"]["device"] == "simulated" and config(run / "export")["step"] == 12
    assert [row["step"] for row in metrics(run)] == [4, 12]
    assert any(key.startswith("eval/") for key in metrics(run)[-1]) and any(run.glob("samples/*-000012.png"))
    assert all(each.isfinite().all() for each in exported(run).values())


@pytest.mark.parametrize("name", [*SCRIPTS, *VARIANTS, *BUDGETS])
def test_the_host_reads_nothing_in_a_step(name, seen):
    assert seen(name)["host_reads"] == []


@pytest.mark.parametrize("name", BUDGETS)
def test_a_step_keeps_to_its_budget_of_operators(name, seen, record_property):
    record_property("operators", count := seen(name)["operators"])
    assert 0 < count <= BUDGETS[name][1]


@pytest.mark.parametrize("name", LIKE_THE_CPU)
def test_the_device_makes_the_cpus_updates(name, seen, played, pictures, float64):
    seen(name)
    train_case(VARIANTS[name], "run", pictures, "--steps 4")
    assert difference(last_checkpoint(played / name), last_checkpoint("run")) < 1e-9


@pytest.mark.parametrize("width", [500, 80_000, 300_000])
def test_groups_that_share_a_draw_get_their_own_masks_on_any_layout(width, seen):
    assert seen(f"dropout of {width}") == {"equal": True, "distinct": 8, "mean": pytest.approx(1, abs=0.04)}


def test_a_trained_generator_samples_and_is_scored(seen, played):
    assert seen("after training")["pixel_gap"] <= 1
    logged = metrics(played / "cgan")[-1]["eval/fd_resnet18"]
    assert seen("after training")["distance"] == pytest.approx(logged, rel=1e-3)


def test_on_two_devices_no_collective_gets_a_tensor_of_the_host(pictures):
    launch(Path(__file__).with_name("simulated_ranks.py"), str(pictures), processes=2)
    for rank in (0, 1):
        seen = json.loads(Path(f"seen-{rank}.json").read_text())
        assert seen.pop("planted") == ["NCCL's all_reduce takes no tensor of the host"]
        assert [name for name, each in seen.items() if each["faults"] or not each["collectives"]] == [], seen
    assert config("dcgan")["layout"]["device"] == "simulated" and config("dcgan")["layout"]["processes"] == 2
