"""Machines that we don't have. nvidia-smi is a stand-in program, and torch's answers about cards are planted."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from threadpoolctl import threadpool_info

from gan_common import UserError
from gan_common._internal import machine
from gan_common.evaluation import feature_distance
from gan_common.evaluation.extractors import Extractor
from gan_common.run import Run, RunSettings, accelerator_options, default_device, describe_machine, launch
from support import DCGAN, QUIET, TINY, complete, started

CUDA = torch.device("cuda")


@pytest.fixture
def nvidia_smi(monkeypatch):
    def answers(text, status=0):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\nexit {status}\n")
        Path("nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    return answers


@pytest.mark.parametrize(
    ("answer", "status", "build", "said"),
    [
        ("Tesla T4, 550.54.15", 0, "13.0", "own words\nIt is built for CUDA 13.0, and the driver is 550.54.15."),
        ("Tesla T4, 550.54.15", 0, None, "Tesla T4: CUDA's own words\nIt is built for CUDA None"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "13.0", "mismatch\nRestart the machine"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_said_and_several_processes_are_refused(
    answer, status, build, said, nvidia_smi, monkeypatch, capsys
):
    def init():
        raise RuntimeError("CUDA's own words")

    nvidia_smi(answer, status)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert accelerator_options(RunSettings())["cpu"] and said in capsys.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="All 2 processes would train on the CPU") as error:
        accelerator_options(RunSettings())
    assert said in str(error.value)


def test_sampling_says_so_too(nvidia_smi, capsys):
    nvidia_smi("Tesla T4, 400.1")
    assert default_device().type == "cpu" and "can't use the Tesla T4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "variables"),
    [
        ("Tesla T4, 400.1", {"CUDA_VISIBLE_DEVICES": ""}),
        ("Tesla T4, 400.1", {"CUDA_VISIBLE_DEVICES": "-1,-1"}),
        ("Tesla T4, 400.1", {"ACCELERATE_USE_CPU": "true"}),
        ("No devices were found", {}),
    ],
)
def test_a_cpu_that_was_chosen_or_is_all_there_is_gets_no_warning(answer, variables, nvidia_smi, monkeypatch, capsys):
    nvidia_smi(answer)
    for name, value in (variables | {"WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assert accelerator_options(RunSettings())["cpu"] and capsys.readouterr().err == ""


def test_a_card_without_kernels_is_named_with_those_that_the_build_has(monkeypatch):
    def ones(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    with pytest.raises(UserError, match="Tesla V100, which is sm_70. It was built for sm_75, sm_80.\nInstall"):
        machine.require_kernels(CUDA)


def test_more_processes_than_cards_are_refused_and_apples_gpu_is_not_left_in_silence(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: CUDA)
    with pytest.raises(UserError, match=r"torch sees 1 GPU\(s\)"):
        accelerator_options(RunSettings())
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    assert accelerator_options(RunSettings())["cpu"] and "can't share Apple's GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("is_native", "advice"), [(True, "bf16"), (False, "fp16")])
def test_advice_on_precision_fits_the_card(is_native, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: is_native or including_emulation
    )
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(UserError, match=f"Pass --mixed-precision {advice}"):
        accelerator_options(RunSettings())


def test_one_process_in_an_interactive_slurm_shell_starts_and_its_other_tasks_do_not(monkeypatch):
    for name, value in {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    Run(RunSettings(), Accelerator(**accelerator_options(RunSettings())))
    monkeypatch.setenv("SLURM_PROCID", "1")
    with pytest.raises(UserError, match="4 processes were started"):
        Run(RunSettings(), Accelerator(**accelerator_options(RunSettings())))


PRECISION_FLAGS = """
import itertools, os, torch
from gan_common._internal.precision import without_tf32

b = torch.backends
SETTINGS = [
    "torch.set_float32_matmul_precision('high')",  # as a launch on CUDA does
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = False",
    "b.cuda.matmul.allow_tf32 = True",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.mkldnn.matmul.fp32_precision = 'bf16'",
]
KINDS = ["cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"]
NEW = [f"b.{each}.fp32_precision" for each in KINDS]
OLD = ["b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"]

def read(flag):
    try:
        return eval(flag)
    except RuntimeError:
        return "raises"

for pair in itertools.product(SETTINGS, ["pass", *SETTINGS]):
    if not os.fork():  # the flags can't be put back to how a process starts
        exec(";".join(pair))
        before = list(map(read, NEW + OLD))
        with without_tf32():
            inside = list(map(read, NEW + OLD))
        after = list(map(read, NEW + OLD))
        is_right = inside == 5 * ["ieee"] + [False, False, "highest"] and after == before
        print("right" if is_right else (pair, before, inside, after), flush=True)
        os._exit(0)
    os.wait()
"""


def test_scores_turn_tf32_off_and_restore_any_mix_of_torchs_old_and_new_flags():
    assert complete([sys.executable, "-W", "ignore", "-c", PRECISION_FLAGS]).splitlines() == 90 * ["right"]


def test_features_are_never_taken_in_tf32():
    extractor = Extractor("", "", "", "", lambda pixels: torch.backends.cudnn.allow_tf32, None)
    assert not extractor(torch.zeros(1, 1, 1, 1)) and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("launcher_chose", "exact"), [(True, False), (False, False), (True, True)])
def test_scoring_takes_every_core_unless_the_threads_were_chosen_or_must_be_fixed(launcher_chose, exact, monkeypatch):
    from torch_fidelity import metric_fid

    def threads(*args, **kwargs):
        blas = {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
        return {metric_fid.KEY_METRIC_FID: blas | {torch.get_num_threads()}}

    monkeypatch.setattr(metric_fid, "fid_statistics_to_metric", threads)
    monkeypatch.setattr(machine, "_scoring_threads", None)
    monkeypatch.setattr(launch, "launcher_chose_the_threads", lambda: launcher_chose)
    monkeypatch.setattr(launch, "cores", lambda: 3)
    before = threads()
    launch._share_the_cores(is_on_cpu=False, is_exact=exact)  # with a GPU, training keeps its one thread
    used = feature_distance(torch.eye(3), torch.eye(3))
    assert used == ({3} if launcher_chose and not exact else before[metric_fid.KEY_METRIC_FID]) and threads() == before


def test_training_saves_and_stops_when_its_launcher_dies(pictures):
    """The launcher is a shell under that name which, like Accelerate's before 1.16, passes no signal on."""
    flags = f"{TINY} {QUIET} --data {pictures} --steps 1000000 --output-dir run"
    Path("accelerate").write_text(f"'{sys.executable}' '{DCGAN}' {flags} & echo $!; wait")
    with started(["bash", "accelerate"]) as process:
        script = int(process.stdout.readline())
        try:
            assert any(line.startswith("step 1/") for line in process.stdout)
            process.terminate()
            assert "Stopped and saved after step" in process.communicate(timeout=120)[0]
        except BaseException:
            os.kill(script, signal.SIGKILL)
            raise


def test_the_report_for_bugs_has_versions_and_devices_but_no_key(nvidia_smi, monkeypatch):
    nvidia_smi("Tesla T4, 400.1")
    monkeypatch.setenv("WANDB_API_KEY", "5" * 40)
    monkeypatch.setenv("HF_TOKEN", "5" * 40)
    report = describe_machine()
    assert all(fact in report for fact in (torch.__version__, "accelerate: ", "can't use the Tesla T4"))
    assert "5" * 40 not in report
