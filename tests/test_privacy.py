"""What leaves the machine, and what does not."""

import json
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from PIL import Image

import train_dcgan
from gan_common import UserError
from script_cases import GAN, SCRIPTS, small_extractor, train_case
from support import QUIET, TINY, complete, metrics, train
from toy import toy
from wandb_stand_in import history, records, wandb_runs


def pictures_sent(run):
    rows = [row for each in wandb_runs(run) for row in history(each)]
    return {key.removeprefix("samples/").removesuffix(".path") for row in rows for key in row if key.endswith(".path")}


@pytest.mark.parametrize(
    ("case", "sent"),
    [
        (SCRIPTS["dcgan"], {"generated"}),
        (SCRIPTS["cgan"], {"generated"}),
        (("train_cgan", f"{GAN} --width 2 --embedding-column vector"), set()),
        (SCRIPTS["adaptation"], {"confusion", "features"}),
        *((SCRIPTS[name], set()) for name in ("pix2pix", "cyclegan", "autoencoder", "segmentation")),
    ],
)
def test_pictures_of_the_data_stay_in_the_run_folder(case, sent, pictures, capsys):
    train_case(case, "run", pictures, "--steps 1 --wandb offline", extractor=small_extractor)
    assert pictures_sent("run") == sent
    assert len(list(Path("run/samples").iterdir())) > len(sent)
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/**/*.png"))) == len(sent)
    assert capsys.readouterr().out.count("--wandb-pictures all") == 1


@pytest.mark.parametrize(
    ("choice", "sent"), [("generated", {"generated"}), ("all", {"generated", "real"}), ("none", set())]
)
def test_the_flag_chooses_which_pictures_are_sent(choice, sent, pictures):
    flags = f"{TINY} {QUIET} --data {pictures} --output-dir run"
    train(train_dcgan, f"{flags} --steps 1 --sample-every 1 --wandb offline --wandb-pictures {choice}")
    assert pictures_sent("run") == sent


def test_a_scripts_own_pictures_stay_unless_it_says_so_and_wandbs_media_are_passed_on():
    t = toy(wandb="offline", checkpoint_every=1)
    for _ in t.batches():
        t.run.log({"samples/mine": Image.new("F", (2, 2)), "clip": wandb.Html("<b>x</b>"), "one": np.ones(1)})
        t.run.log({"samples/chart": Image.new("L", (2, 2))}, shows_data=False)
        t.run.log({"spread": wandb.Histogram([1, 2, 3]), "table": wandb.Table(["a"], [[1]])})
    t.run.finish(t.G)
    assert pictures_sent("run") == {"chart", "clip", "table"}
    assert len(list(Path("run/checkpoints").iterdir())) == 3
    assert metrics("run")[-1]["one"] == 1 and "clip" not in metrics("run")[-1]
    (launch,) = wandb_runs("run")
    assert any(key.startswith("spread") for key in history(launch)[-1])
    assert socket.gethostname() not in [each["run"].get("host") for each in records(launch) if "run" in each]
    assert not (launch / "files" / "requirements.txt").exists()


@pytest.mark.parametrize("value", [torch.ones(2), np.ones((2, 2)), [1, 2], {"a": 1}, Path("x.png"), object(), 1j, b""])
def test_what_cannot_be_logged_is_refused_at_the_call(value):
    with pytest.raises(UserError, match="run.log can't take 'mine'"):
        toy().run.log({"mine": value})


def test_the_runs_own_step_cannot_be_overwritten():
    with pytest.raises(UserError, match="logs 'step' itself"):
        toy().run.log({"step": 77})


@pytest.mark.parametrize(
    ("number", "sweep", "is_preempted"),
    [(signal.SIGINT, False, False), (signal.SIGTERM, True, False), (signal.SIGTERM, False, True)],
)
def test_a_stop_from_wandb_does_not_requeue_the_run(number, sweep, is_preempted, monkeypatch):
    t = toy(wandb="offline")
    with suppress(SystemExit):
        for _ in t.batches():
            if sweep:
                monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
            signal.raise_signal(number)
    assert any("preempting" in each for each in records(wandb_runs("run")[0])) == is_preempted


def test_telemetry_is_off_unless_the_user_has_set_it(monkeypatch):
    names = ["WANDB_ERROR_REPORTING", "ORT_DISABLE_TELEMETRY"]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    command = [
        sys.executable,
        "-c",
        f"import json, os, gan_common; print(json.dumps([os.environ[x] for x in {names}]))",
    ]
    assert json.loads(complete(command)) == ["false", "1"]
    assert json.loads(complete(command, **dict.fromkeys(names, "mine"))) == ["mine", "mine"]
