"""The manual's port, before and after its diff, and check_layout on scripts that have no `Run`."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from gan_common import UserError
from gan_common.checking import check_layout
from support import ROOT, complete, launch

PLAIN, PAGE = ROOT / "docs" / "table_gan.py", (ROOT / "docs" / "porting.md").read_text()
DIFF = re.search("```diff\n(.*?)```", PAGE, re.S)[1]


def ported(*edits):
    """The plain script with each part of the page's diff applied, and then pairs of a text and its replacement."""
    text = PLAIN.read_text()
    for part in DIFF.split(" ...\n"):
        old, new = ("".join(line[1:] for line in part.splitlines(True) if line[0] != sign) for sign in "+-")
        edits = (old, new, *edits)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path("ported.py").write_text(text)
    return "ported.py"


@pytest.fixture(autouse=True)
def _table():
    """Points on a circle, which no Gaussian fits."""
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 1000)
    np.savetxt("table.csv", np.stack([np.cos(angles), np.sin(angles)], 1), delimiter=",", header="x,y")


def distances(output):
    return [float(each) for each in re.search(r"GAN (\S+), Gaussian (\S+),", output).groups()]


def test_the_script_learns_the_table_before_and_after_its_port():
    for script in (PLAIN, ported()):
        gan, gaussian = distances(complete([sys.executable, script, "table.csv"]))
        assert gan < gaussian / 2
    assert DIFF in (ROOT / "README.md").read_text() and len(re.findall(r"^\+\s*\S", DIFF, re.M)) <= 10


def test_the_pages_flags_set_the_layout_and_the_precision():
    # One string, since two processes may interleave the parts of a print.
    show = "print(f'{batch.layout.micro_batches} {players.accelerator.mixed_precision}')"
    script = ported("\ndef distance", f"{show}\ndef distance")
    flags = "table.csv --epochs 2 --batch-size 160"
    alone, shared = launch(script, flags), launch(script, f"{flags} --accumulate 2", 2, ACCELERATE_USE_CPU="true")
    assert "[range(0, 3), range(3, 5)] no" in shared and distances(alone)[0] == distances(shared)[0]
    assert "] bf16" in launch(script, flags, launcher="--mixed_precision bf16")


def test_the_pages_checkpoints_and_two_loaders_pass_the_check_which_leaves_no_trace(capsys):
    setting = """
import os, shutil
accelerator = players.accelerator
scheduler = torch.optim.lr_scheduler.StepLR(optG, 1, 0.5)
small, large = (DataLoader(TensorDataset(training[: 2 * size]), size, shuffle=True) for size in (48, 96))
"""
    messes = """
    os.makedirs(f"pictures/{epoch}-{accelerator.process_index}")
    with open("log.txt", "w") as log:
        log.write("trial")
    accelerator.save_model(netG, "model")
    if accelerator.is_main_process:
        torch.save(netG, "best.pt")
        if os.path.exists("old"):
            shutil.rmtree("old")
            os.mkdir("old")
"""
    saving, side_by_side = re.findall("```python\n(.*?)```", PAGE, re.S)
    steps = "".join(f"    {line}" for line in side_by_side.splitlines(True))
    loop = saving.replace("    for batch in players.batches(loader):\n        ...\n", steps) + messes[1:]
    script = ported("for _ in range(args.epochs):", f"{setting}{loop}for _ in range(0):")
    files = {"log.txt": "mine", "best.pt": "weights", "old/model.pt": "older", "model/model.safetensors": "trained"}
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    before = sorted(Path().rglob("*"))
    assert check_layout(script, ["table.csv"], steps=6)
    report = capsys.readouterr().out
    assert report.count("agrees") == 4 and "6 steps in float64" in report, report
    assert sorted(Path().rglob("*")) == before and {name: Path(name).read_text() for name in files} == files


def test_the_check_catches_a_script_that_depends_on_its_layout(capsys):
    script = ported("D.backward(d_loss(real))", "D.backward(d_loss(real + players.accelerator.process_index))")
    assert not check_layout(script, ["table.csv", "--batch-size=32"])
    assert "2x1, step 1: Sequential2.0.weight" in capsys.readouterr().out


def test_the_check_says_what_the_players_state_lacks(capsys):
    script = ported(
        "        for (real,) in G.turn",
        "        args.seed += 1\n        for (real,) in G.turn",
        "g_loss(len(real)))",
        "args.seed * g_loss(len(real)))",
    )
    assert check_layout(script, ["table.csv", "--batch-size=32"])
    assert "Not checked: your own checkpoints" in capsys.readouterr().out
    with pytest.raises(UserError, match="continues from a checkpoint"):
        check_layout(
            ported("for _ in range", "players.load_state_dict(players.state_dict() | {'step': 9})\nfor _ in range"),
            ["table.csv"],
        )
