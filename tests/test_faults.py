"""Kills, signals, a full disk, a dead rank and several machines, on real processes."""

import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

import copied_dcgan
import train_cgan
import train_dcgan
import train_domain_adaptation
from support import (
    BIN,
    COPY,
    QUIET,
    ROOT,
    TINY,
    assert_identical,
    complete,
    difference,
    exported,
    kill_tree,
    last_checkpoint,
    launch,
    launch_command,
    started,
    train,
    training_rows,
)
from test_adaptation import SMALL


@pytest.fixture
def flags(pictures):
    return f"{TINY} {QUIET} --data {pictures} --d-spectral-norm --lr-schedule cosine"


def edited(text, replacement):
    """A copy of train_dcgan.py with one edit."""
    source = COPY.read_text()
    assert source.count(text) == 1
    Path("mine.py").write_text(source.replace(text, replacement))
    return "mine.py"


def after_each_step(*lines):
    return edited("        ema.update(step)\n", "".join(f"        {line}\n" for line in ["ema.update(step)", *lines]))


def wait_for_first_step(process):
    assert any(line.startswith("step 1/") for line in process.stdout)


def assert_same_run(run, other):
    assert_identical(last_checkpoint(run), last_checkpoint(other))
    assert_identical(exported(run), exported(other))
    assert training_rows(run) == training_rows(other)


@pytest.mark.parametrize("script", [train_cgan, train_domain_adaptation], ids=["cgan", "adaptation"])
def test_sigkill_at_a_random_moment(script, flags):
    flags = f"{flags if script is train_cgan else SMALL} --steps 60 --checkpoint-every 1"
    with started([sys.executable, script.__file__, *flags.split(), "--output-dir", "killed"]) as process:
        wait_for_first_step(process)
        time.sleep(random.Random(script.__name__).uniform(0, 0.3))
        kill_tree(process)
    assert not Path("killed/export").exists()
    for run in ("killed", "whole"):
        train(script, f"{flags} --output-dir {run}")
    assert_same_run("killed", "whole")


def test_sigkill_during_a_save_loses_no_checkpoint(flags):
    flags += " --steps 6 --checkpoint-every 1"
    dies_in_the_save = "if step.number == 5: import os; os.fsync = lambda file: os.kill(os.getpid(), 9)"
    complete([sys.executable, after_each_step(dies_in_the_save), *flags.split(), "--output-dir=killed"], succeeds=False)
    partial, *whole = sorted(each.name for each in Path("killed/checkpoints").iterdir())
    assert partial.endswith(".partial") and whole == [f"step-0000000{step}.safetensors" for step in (2, 3, 4)]
    for run in ("killed", "whole"):
        train(copied_dcgan, f"{flags} --output-dir {run}")
    assert_same_run("killed", "whole")
    assert not list(Path("killed").rglob("*.partial"))


def test_a_full_disk_is_said_and_earlier_checkpoints_are_intact(flags):
    flags += " --steps 6 --checkpoint-every 2"
    fills_up = "if step.number == 3: import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    output = complete([sys.executable, after_each_step(fills_up), *flags.split(), "--output-dir=full"], succeeds=False)
    assert "Can't write full/checkpoints/step-00000004" in output and "Free some space" in output
    assert "Traceback" not in output and os.listdir("full/checkpoints") == ["step-00000002.safetensors"]  # noqa: PTH208
    for run in ("full", "whole"):
        train(copied_dcgan, f"{flags} --output-dir {run}")
    assert_same_run("full", "whole")


def test_ctrl_c_saves_even_with_loader_workers_and_a_second_run_cannot_share_the_folder():
    Path("mine.py").write_text(
        "from equivalence.edited import Settings, main\n"
        "main(Settings(batch_size=16, norm_group=4, steps=10**6, workers=1, wandb='offline', output_dir='run'))"
    )
    with started(launch_command("mine.py")) as process:
        wait_for_first_step(process)
        assert "Another run is using run" in complete([sys.executable, "mine.py"], succeeds=False)
        for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
            each.send_signal(signal.SIGINT)  # as a terminal does
        output = process.communicate(timeout=120)[0]  # the workers hold the pipe too, so they have ended
    assert "Stopped and saved after step" in output and "Traceback" not in output, output


def test_a_worker_that_is_stuck_in_an_item_does_not_keep_the_script_from_ending():
    Path("mine.py").write_text(
        """import time, torch
from gan_common.data import dataset_stream
from gan_common.training import Step
from gan_common.training.layout import Layout

class Stuck(list):
    def __getitem__(self, index):
        time.sleep(10**6 if self.pop() else 0)
        return index

torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1  # how long torch waits for a worker
stream = dataset_stream(Stuck([True, True, False, False, False]), workers=1)
Step(1, last=1, horizon=1, seed=0, layout=Layout(1), device=torch.device("cpu")).batch(item=stream)
time.sleep(0.5)
"""
    )
    with started([sys.executable, "mine.py"]) as process:
        assert process.wait(120) == 0


def test_sigterm_saves_on_two_ranks_and_one_process_goes_on_from_there(flags, float64):
    script, flags = (
        edited("    with plain_errors():", "    torch.set_default_dtype(torch.float64)\n    with plain_errors():"),
        f"{flags} --steps 50",
    )
    with started(launch_command(script, f"{flags} --output-dir stopped", processes=2)) as process:
        wait_for_first_step(process)
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=120)[0].count("Stopped and saved after step") == 1
    assert not Path("stopped/export").exists()
    for run in ("stopped", "whole"):
        train(train_dcgan, f"{flags} --output-dir {run}")
    assert difference(exported("stopped"), exported("whole")) < 1e-9
    assert [row["step"] for row in training_rows("stopped")] == list(range(1, 51))


def test_when_one_of_three_ranks_dies_the_job_restarts_and_ends_bit_for_bit(flags):
    flags += " --steps 6 --checkpoint-every 2"
    script = after_each_step(
        "import os",
        "if (step.number, os.environ['RANK'], os.environ['TORCHELASTIC_RESTART_COUNT']) == (4, '1', '0'):",
        "    os.kill(os.getpid(), 9)",
    )
    output = launch(script, f"{flags} --output-dir restarted", processes=3, launcher="--max_restarts 1")
    assert "Continuing restarted after step 2" in output
    launch(COPY, f"{flags} --output-dir whole", processes=3)
    assert_same_run("restarted", "whole")


def test_an_error_on_one_rank_ends_the_job(flags):
    script = after_each_step("if step.number == 2 and accelerator.process_index == 1: raise KeyError('only here')")
    assert launch(script, flags, processes=2, succeeds=False).count("KeyError: 'only here'") == 1


def test_two_machines_with_their_own_disks_give_the_one_process_run(flags, float64):
    script = Path(
        edited("    with plain_errors():", "    torch.set_default_dtype(torch.float64)\n    with plain_errors():")
    ).resolve()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def machine(rank):
        launcher = f"--num_processes 2 --machine_rank {rank} --main_process_ip 127.0.0.1 --main_process_port {port}"
        config = ROOT / "accelerate_configs" / "multi_node.yaml"
        command = (
            f"{BIN / 'accelerate'} launch --config_file {config} {launcher} {script} {flags} --output-dir run-{rank}"
        )
        return started(command.split(), GAN_COMMON_CACHE=f"cache-{rank}", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))

    with machine(0) as first, machine(1) as second:
        outputs = [each.communicate(timeout=300)[0] for each in (first, second)]
        assert (first.returncode, second.returncode) == (0, 0), outputs
    train(train_dcgan, f"{flags} --output-dir alone")
    assert difference(exported("run-0"), exported("alone")) < 1e-9
    assert "on 2 cpu process(es)" in outputs[0] and list(Path("cache-1").rglob("pixels")) and not Path("run-1").exists()


def test_the_slurm_template_launches_and_requeues_after_the_run_has_saved():
    """SLURM's commands are stand-ins that write down how they were called."""
    commands = {
        "srun": 'echo "$2" >> calls; shift 2; SLURM_NODEID=1 exec "$@"',
        "accelerate": 'trap "echo saved >> calls; exit" TERM; echo "$*" >> calls; echo $$ > pid; echo up;'
        " while :; do sleep 0.05; done",
        "scancel": 'kill -TERM "$(cat pid)"',
        "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "$*" >> calls; fi',
    }
    Path("bin").mkdir()
    for name, body in commands.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "both", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "4"}
    job["SLURM_CPUS_PER_TASK"] = "32"
    command = ["bash", ROOT / "accelerate_configs" / "slurm.sbatch", "train.py", "--output-dir", "run"]
    with started(command, PATH=f"{Path('bin').resolve()}:{os.environ['PATH']}", **job) as process:
        assert "up\n" in process.stdout
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 0
    cores, launched, *rest = Path("calls").read_text().splitlines()
    assert launched.endswith("--num_processes 8 --machine_rank 1 --main_process_ip first train.py --output-dir run")
    assert cores == "--cpus-per-task=32" and rest == ["saved", "requeue 7"]
