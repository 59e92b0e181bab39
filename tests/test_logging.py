"""Real W&B, offline or against a loopback server that refuses, and what the console shows."""

import fcntl
import json
import os
import pty
import shutil
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import train_dcgan
from gan_common.run import parse_settings
from gan_common.storage.export import EXPORT_FILES
from support import DCGAN, QUIET, ROOT, TINY, complete, config, launch, launch_command, metrics, train
from wandb_stand_in import history, records, values, wandb_runs


def test_two_ranks_make_one_offline_run_with_config_metrics_and_pictures():
    output = launch(
        DCGAN, f"{TINY} --eval-samples 8 --sample-every 2 --wandb-pictures all --output-dir run", processes=2
    )
    (wandb_run,) = wandb_runs("run")
    assert f"wandb sync {wandb_run}" in output

    rows = history(wandb_run)
    for expected, logged in zip(metrics("run"), rows[1:], strict=True):
        assert {key: logged[key] for key in expected} == expected
    players = {f"train/{name}_{key}" for name in "dg" for key in ("loss", "grad_norm", "lr")}
    others = {"train/d_real_logit", "train/d_fake_logit", "perf/images_per_s", "perf/data_wait", "eval/fd_resnet18"}
    assert players | others <= rows[-1].keys()

    logged = values(start_of("run")["config"]["update"])
    assert (logged["recipe"]["batch_size"], logged["layout"]["processes"]) == (16, 2)

    pictures = [(row["step"], key, path) for row in rows for key, path in row.items() if key.endswith(".path")]
    assert [each[:2] for each in pictures] == [
        (0, "samples/real.path"),
        (2, "samples/generated.path"),
        (4, "samples/generated.path"),
    ]
    for (*_, path), name in zip(pictures, ["real", "generated-000002", "generated-000004"], strict=True):
        pixels = np.asarray(Image.open(wandb_run / "files" / path))
        assert np.array_equal(pixels, Image.open(f"run/samples/{name}.png"))
        assert pixels[2:34, 2:34].max() > 100


def start_of(run):
    (start,) = [record["run"] for record in records(wandb_runs(run)[-1]) if "run" in record]
    return start


def test_flags_win_over_wandbs_variables_and_the_script_and_the_export_are_kept(pictures):
    variables = {
        "WANDB_PROJECT": "p",
        "WANDB_ENTITY": "e",
        "WANDB_NAME": "n",
        "WANDB_RUN_GROUP": "g",
        "WANDB_TAGS": "t,u",
    }
    flags = f"{TINY} {QUIET} --data {pictures} --wandb offline"
    names = "--wandb-project P --wandb-entity E --wandb-name N --wandb-group G --wandb-tags T U --wandb-artifact"
    script = Path(shutil.copy(DCGAN, "mine.py"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in ("init", "add mine.py", "commit -m first"):
        complete([*git, *command.split()])
    for run, extra, case in [("variables", "", str.lower), ("flags", names, str.upper)]:
        complete([sys.executable, script, *f"{flags} {extra} --output-dir {run}".split()], **variables)
        start = start_of(run)
        named = [start[key] for key in ("project", "entity", "display_name", "run_group")] + start["tags"]
        assert named == list(case("pengtu"))
        artifacts = {
            each["artifact"]["type"]: each["artifact"] for each in records(wandb_runs(run)[0]) if "artifact" in each
        }
        files = {
            kind: sorted(file["path"] for file in each["manifest"]["contents"]) for kind, each in artifacts.items()
        }
        assert files == {"code": ["mine.py"]} | ({"model": sorted(EXPORT_FILES)} if extra else {})
    logged = values(start["config"]["update"])
    assert logged["git_commit"] == complete(["git", "rev-parse", "HEAD"]).strip()
    assert logged["versions"]["torch"] == metadata.version("torch")


def test_runs_of_one_recipe_share_its_hash_on_any_layout_and_wherever_the_data_is(pictures):
    flags = f"{TINY} {QUIET} --data {pictures} --steps 1"
    shutil.copytree(pictures, "moved")
    same = ["--wandb offline", "--accumulation-steps 2 --mixed-precision bf16 --data moved"]
    others = ["--seed 1", "--steps 2", "--data fashion-mnist-sample"]
    for number, change in enumerate(same + others):
        train(train_dcgan, f"{flags} {change} --output-dir {number}")
    hashes = [config(str(number))["recipe_hash"] for number in range(5)]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 4
    assert start_of("0")["run_group"].endswith(config("0")["experiment_hash"])
    for run, origin in {"a": "0", "b": "./0/", "c": "2"}.items():
        train(train_dcgan, f"{flags} --init-from {origin} --output-dir {run}")
    assert config("a")["recipe_hash"] == config("b")["recipe_hash"] != config("c")["recipe_hash"]


def test_images_and_time_count_on_when_a_run_continues_and_an_edited_script_is_kept_too(pictures, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py"])
    for steps, source in [(2, "first"), (3, "first"), (4, "edited")]:
        Path("mine.py").write_text(source)
        train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --output-dir run --steps {steps}")
    assert [row["images_seen"] for row in metrics("run")] == [16, 32, 48, 64]
    assert np.diff([0] + [row["perf/elapsed_s"] for row in metrics("run")]).min() > 0
    kept = {each.name: each.read_text() for each in Path("run/code").iterdir()}
    assert kept == {"mine.py": "first", "mine-after-step-3.py": "edited"}


def test_the_sweep_files_commands_parse_and_its_metric_is_logged(pictures, quick_extractor):
    import yaml
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "sweeps" / "dcgan.yaml").read_text())
    fixed = [part for part in sweep["command"] if part.startswith("--")]
    for index in range(3):
        choices = {name: (each.get("values") or [each["min"]]) * 3 for name, each in sweep["parameters"].items()}
        chosen = {name: {"value": each[index]} for name, each in choices.items()}
        flags = fixed + create_sweep_command_args({"args": chosen})["args"]
        settings = parse_settings(train_dcgan.Settings, args=[*flags, *TINY.split(), f"--data={pictures}"])
        assert json.loads(json.dumps({name: {"value": getattr(settings, name)} for name in chosen})) == chosen
    train_dcgan.main(replace(settings, wandb="disabled", output_dir="run", eval_samples=8))
    assert ROOT / sweep["program"] == DCGAN and sweep["metric"]["name"] in metrics("run")[-1]


def test_a_logged_in_user_goes_online_and_a_refusing_server_does_not_end_training(pictures):
    requests = []

    class Refuses(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_error(401)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        output = launch(DCGAN, f"{TINY} {QUIET} --data {pictures} --wandb auto --output-dir run", **account)
        server.shutdown()
    assert requests and "W&B can't go online" in output
    assert [row["step"] for row in history(wandb_runs("run")[-1])] == [0, 1, 2, 3, 4]


def test_with_a_server_out_of_reach_the_run_logs_offline_and_its_process_ends(pictures):
    account = {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_API_KEY": "0" * 40}
    output = launch(DCGAN, f"{TINY} {QUIET} --data {pictures} --wandb auto --output-dir run", **account)
    assert "W&B can't go online" in output
    assert [row["step"] for row in history(wandb_runs("run")[-1])] == [0, 1, 2, 3, 4]


def test_a_failure_in_the_middle_is_said_once_and_training_goes_on(pictures, monkeypatch, capsys):
    import wandb

    def log(self, row, **kwargs):
        if row["step"] >= 2:
            raise ConnectionResetError("the service died")

    monkeypatch.setattr(wandb.Run, "log", log)
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --wandb offline --output-dir run")
    assert capsys.readouterr().err.count("the service died") == 1
    assert len(metrics("run")) == 4


@pytest.mark.parametrize(("flag", "variable"), [("disabled", "offline"), ("auto", "disabled")])
def test_wandb_can_be_turned_off(flag, variable, pictures, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", variable)
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --wandb {flag} --output-dir run")
    assert not Path("run/wandb").exists()


def test_a_terminal_gets_a_bar_and_no_prompt(pictures):
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    command = launch_command(DCGAN, f"{TINY} {QUIET} --data {pictures} --wandb online")
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    try:
        assert process.wait(300) == 0
    finally:
        process.kill()
    shown = b""
    with suppress(OSError):  # how Linux says that the other end has closed
        while more := os.read(reader, 4096):
            shown += more
    assert b"4/4 [" in shown and b"d_loss" in shown and b"step 4/4" not in shown, shown.decode()
    assert b"not logged in to W&B" in shown
