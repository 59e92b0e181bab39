"""Launching as users do, and launches that must be refused."""

import os
from pathlib import Path

import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.commands.config.config_args import load_config_from_file

from gan_common import UserError
from gan_common.run import Run, RunSettings, accelerator_options
from support import BIN, COPY, DCGAN, QUIET, ROOT, TINY, complete, launch, metrics
from toy import toy


def test_a_copy_of_the_script_runs_elsewhere_with_no_config_on_all_cores():
    Path("mine.py").write_text(DCGAN.read_text() + "    print('threads:', torch.get_num_threads())\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS", raising=False)
        output = complete(
            [BIN / "accelerate", "launch", "mine.py", *f"{TINY} {QUIET}".split()], PYTHONPATH="", HF_HOME="home"
        )
    (run,) = Path("runs").glob("mine-*")
    assert {"config.json", "metrics.jsonl", "samples", "checkpoints", "export"} <= {each.name for each in run.iterdir()}
    assert [row["step"] for row in metrics(run)] == [1, 2, 3, 4]
    assert "step 4/4" in output and "\r" not in output and f"{run}/export" in output
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    assert f"threads: {min(cores, psutil.cpu_count(logical=False))}" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--stepz 3", "--stepz"), ("--batch-size 2", "2 processes can't share a batch of 2")],
)
def test_a_mistake_is_said_once_with_no_traceback_of_ours(flags, message):
    output = launch(DCGAN, f"{TINY} {QUIET} {flags}", processes=2, succeeds=False)
    assert output.count(message) == 1
    assert 'train_dcgan.py", line' not in output and not Path("runs").exists()


def test_processes_that_would_be_independent_copies_are_refused():
    Path("mine.py").write_text(COPY.read_text().replace("Accelerator(**accelerator_options(cfg))", "Accelerator()"))
    output = launch("mine.py", f"{TINY} {QUIET}", processes=2, succeeds=False)
    # Old releases of Accelerate do connect them, and are refused for sending buffers.
    assert output.count("would train independent copies") + output.count("DDP would send buffers") == 1


def test_tasks_that_srun_started_without_a_launcher_are_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(UserError, match="4 processes were started"):
        Run(RunSettings(), Accelerator(**accelerator_options(RunSettings())))


@pytest.mark.parametrize(
    ("variable", "name"), [("ACCELERATE_USE_FSDP", "FSDP"), ("ACCELERATE_USE_DEEPSPEED", "DeepSpeed")]
)
def test_sharding_is_refused(variable, name, monkeypatch):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(UserError, match=f"{name} is not supported"):
        accelerator_options(RunSettings())


@pytest.mark.parametrize(("name", "processes"), [("single_gpu", 1), ("multi_gpu", 2)])
def test_accelerate_reads_the_gpu_configs(name, processes):
    config = load_config_from_file(str(ROOT / "accelerate_configs" / f"{name}.yaml"))
    assert (config.num_processes, config.use_cpu) == (processes, False)


def test_deterministic_asks_torch_for_repeatable_kernels(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    toy(deterministic=True)
    assert torch.are_deterministic_algorithms_enabled() and os.environ["CUBLAS_WORKSPACE_CONFIG"]
    toy()
    assert not torch.are_deterministic_algorithms_enabled()


def test_restarts_need_an_output_dir(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(UserError, match="pass --output-dir"):
        accelerator_options(RunSettings())
