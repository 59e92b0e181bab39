"""One W&B run for each run folder: its name, its group, its rows over several launches, and how it ended."""

import json
import re
import shlex
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import wandb
from PIL import Image

import train_dcgan
from gan_common import UserError, plain_errors
from gan_common.run import parse_settings
from gan_common.run.wandb_log import can_resume_offline, run_name
from gan_common.settings.fields import split_settings
from gan_common.training.layout import Layout
from support import BIN, COPY, QUIET, ROOT, TINY, complete, config, reset_accelerate, train
from toy import toy
from wandb_stand_in import history, records, wandb_runs, wandb_server


@pytest.fixture
def server(monkeypatch):
    wandb.teardown()  # W&B reads its variables once
    with wandb_server() as (variables, runs):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if "InternalApi" in vars(wandb):  # in 0.28 its global client keeps the service that was torn down
            monkeypatch.setattr(wandb, "api", wandb.InternalApi())
        yield runs
        wandb.teardown()


def launch_toy(mode, ends=None, at=None, **settings):
    """A launch of a run of 9 steps that saves every third, and logs a picture in each."""
    reset_accelerate()
    with suppress(SystemExit), plain_errors():
        t = toy(**{"steps": 9, "wandb": mode, "log_every": 1, "checkpoint_every": 3} | settings)
        for batch in t.batches():
            for player in (t.D, t.G):
                t.play(player, batch, lambda micro: t.D(t.G(micro.z)).mean())
            t.run.log({"samples/dot": Image.new("L", (1, 1), t.run.step_number)}, shows_data=False)
            if (ends, at) == ("failing", t.run.step_number):
                raise UserError("Something is wrong.")
            if (ends, at) == ("stopping", t.run.step_number):
                signal.raise_signal(signal.SIGTERM)
        t.run.finish(t.G)


def assert_has_each_step_once(runs):
    (run,) = runs.values()
    assert [(row["_step"], row["step"]) for row in run.rows] == [(step, step) for step in range(1, 10)]
    assert run.lines_sent == 9 and all("train/g_loss" in row and "samples/dot" in row for row in run.rows)
    return run


def assert_synced_states(run, states):
    """`wandb sync --append`, which older releases need, sends no exit code."""
    assert run.states == (states if can_resume_offline() else ["finished"] * len(states))


def sync_as_told(said, **variables):
    complete([BIN / "wandb", *shlex.split(re.findall("upload.* with: wandb (.*)", said)[-1])], **variables)


def test_online_a_continued_run_is_one_run_and_shows_how_each_launch_ended(server):
    launch_toy("online", "stopping", at=2)
    launch_toy("online", "failing", at=6)  # steps 4 and 5 are logged, and then done again
    launch_toy("online")
    run = assert_has_each_step_once(server)
    assert run.states == ["preempted", "failed", "finished"]
    assert run.fields["groupName"].endswith(config("run")["experiment_hash"]) and wandb_runs("run") == []


def test_offline_launches_sync_into_one_run(server, capsys):
    launch_toy("offline", "stopping", at=2)
    launch_toy("offline")
    assert [[row["step"] for row in history(each)] for each in wandb_runs("run")] == [[1, 2], [3, 4, 5, 6, 7, 8, 9]]
    sync_as_told(capsys.readouterr().out)
    assert_synced_states(assert_has_each_step_once(server), ["preempted", "finished"])


def test_a_score_that_a_bug_interrupted_arrives_from_the_next_launch(server, capsys):
    for divisor in (0, 2):
        reset_accelerate()
        with suppress(ZeroDivisionError):
            t = toy(wandb="offline", log_every=1)
            score = t.run.evaluation(lambda t=t, divisor=divisor: t.run.report_score("x", 1 / divisor, better=None))
            for batch in t.batches():
                for player in (t.D, t.G):
                    t.play(player, batch, lambda micro, t=t: t.D(t.G(micro.z)).mean())
                if t.run.step_number == 2:
                    score()
            t.run.finish(t.G)
    sync_as_told(capsys.readouterr().out)
    (run,) = server.values()
    assert [(row["step"], row.get("eval/x")) for row in run.rows] == [(1, None), (2, None), (2, 0.5), (3, None)]
    assert [row["_step"] for row in run.rows] == [1, 2, 3, 4]
    assert_synced_states(run, ["failed", "finished"])


def test_a_run_that_starts_again_gets_a_new_wandb_run_and_a_released_one_keeps_its_own():
    launch_toy("offline", "failing", at=3)
    launch_toy("offline", "stopping", at=4)
    Path("run/config.json").write_text(json.dumps(config("run") | {"wandb_id": None}))
    Path("run/wandb/trail.json").write_text('{"id": "released"}')
    launch_toy("offline")
    ids = {record["run"]["run_id"] for each in wandb_runs("run") for record in records(each) if "run" in record}
    assert len(ids) == 3 and "released" in ids


LOSES_ITS_NETWORK = """
from pathlib import Path
from toy import toy

t = toy(steps=9, wandb="online", log_every=1, wandb_artifact=True)
for batch in t.batches():
    for player in (t.D, t.G):
        t.play(player, batch, lambda micro: t.D(t.G(micro.z)).mean())
    if t.run.step_number == 4:
        Path("cut").touch()
t.run.finish(t.G)
"""


def test_a_process_that_has_lost_its_network_ends_and_its_rows_can_be_uploaded_later(tmp_path):
    cut, mended, sent = tmp_path / "cut", threading.Event(), []

    def on_request(body):
        sent.append(body)
        if cut.exists() and not mended.is_set():
            mended.wait()
            raise ConnectionError

    with wandb_server(on_request) as (variables, runs):
        try:
            Path("lost.py").write_text(LOSES_ITS_NETWORK)
            timeouts = {"WANDB_FINISH_TIMEOUT": "1", "WANDB_HTTP_TIMEOUT": "3"}
            said = complete([sys.executable, tmp_path / "lost.py"], **timeouts, **variables)
        finally:
            mended.set()
        assert "wandb artifact put" in said and Path("run/export/model.safetensors").exists()
        assert "lost.py" in "".join(sent) and str(tmp_path) not in "".join(sent)
        (run,) = runs.values()
        assert len(run.rows) < 9
        sync_as_told(said, **variables)
    assert [row["step"] for row in run.rows] == list(range(1, 10)) and run.states == ["finished"]


def test_no_path_of_this_machine_is_sent_and_artifacts_wait_in_the_run_folder(pictures, tmp_path):
    sent, run = [], tmp_path / "my runs" / "first"
    script = Path("mine.py").resolve()
    pin = f"run.pin('mine', {{'{tmp_path}/a': ['{tmp_path}/b c'], 'note': 'from {tmp_path}/d, file://{tmp_path}/e'}})"
    script.write_text(COPY.read_text().replace("    run.track(", f"    {pin}\n    run.track("))
    for command in ("init", f"remote add origin {tmp_path}/origin"):
        complete(["git", *command.split()])
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --steps 1 --output-dir before")
    flags = f"{TINY} {QUIET} --data {pictures} --init-from {tmp_path}/before --wandb offline --wandb-artifact".split()
    said = complete([sys.executable, script, *flags, "--output-dir", run], WANDB_DATA_DIR=str(tmp_path / "home"))

    (folder,) = wandb_runs(run)
    logged = records(folder)
    staged = [
        Path(file.pop("local_path"))  # where the upload will find it, which the server is not told
        for each in logged
        for file in each.get("artifact", {}).get("manifest", {}).get("contents", [])
    ]
    assert len(staged) == 4 and all(each.is_relative_to(run) for each in staged) and not Path("home").exists()
    files = [each for each in [*folder.glob("files/**/*"), *staged] if each.is_file()]
    texts = [each.read_text(errors="replace") for each in files if each.read_bytes() != script.read_bytes()]
    with wandb_server(sent.append) as (variables, runs):
        sync_as_told(said, WANDB_PROGRAM="wandb", **variables)  # or `wandb sync` tells the server its own path
    everything = "\n".join([json.dumps(logged), *texts, *sent])
    assert [each for each in (tmp_path.parent, pictures.parent, ROOT, sys.prefix) if str(each) in everything] == []
    (stored,) = runs.values()
    shown = {key: each["value"] for key, each in json.loads(stored.fields["config"]).items()}
    assert shown["facts"]["mine"] == {"a": ["b c"], "note": "from d, e"} and shown["recipe"]["data"] == pictures.name
    assert config(run)["recipe"]["data"] == str(pictures)


def test_seeds_share_an_experiment_and_recipes_do_not(pictures):
    shutil.copytree(pictures, "moved")
    changes = ["", "--seed 1 --accumulation-steps 2 --data moved", "--g-lr 0.1", "--data fashion-mnist-sample"]
    for number, change in enumerate(changes):
        train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --steps 1 {change} --output-dir {number}")
    train(train_dcgan, "--config 0 --steps 2 --output-dir 0")
    hashes = [config(str(number))["experiment_hash"] for number in range(4)]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


def test_an_artifact_holds_the_exports_and_none_of_the_users_files(pictures):
    flags = f"{TINY} {QUIET} --data {pictures} --output-dir run"
    train(train_dcgan, f"{flags} --steps 1")
    for name in ("notes.txt", "private/model.safetensors", "replaced/config.json"):
        Path("run/export", name).parent.mkdir(exist_ok=True)
        Path("run/export", name).write_text("mine")
    train(train_dcgan, f"{flags} --steps 2 --wandb offline --wandb-artifact")
    artifacts = [each["artifact"] for each in records(wandb_runs(Path("run"))[0]) if "artifact" in each]
    (model,) = [each for each in artifacts if each["type"] == "model"]
    assert {each["path"] for each in model["manifest"]["contents"]} == {"README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "dcgan seed=0"),
        ("--g-lr 1e-3 --betas 0 0.9 --seed 2 --log-every 7", "dcgan betas=0,0.9 g_lr=0.001 seed=2"),
        ("--preset cifar10 --no-flip --data /home/me/cats", "dcgan cifar10 flip=False data=cats seed=0"),
        ("--output-dir runs/mine --accumulation-steps 4 --mixed-precision bf16", "mine seed=0 1x4 bf16"),
        (f"--preset dcgan --data {'x' * 200} --seed 3", f"dcgan data={'x' * 109}… seed=3"),
    ],
)
def test_a_name_says_what_differs(flags, name):
    settings = parse_settings(train_dcgan.Settings, train_dcgan.PRESETS, flags.split())
    described = {"script": "train_dcgan", "recipe": split_settings(settings)[0], "schedule_steps": settings.steps}
    described["options"] = {"mixed_precision": settings.mixed_precision or "no"}
    assert run_name(settings, described, Layout(64)) == name
