"""--compile, --profile, and the GPU's path as far as a CPU can take it."""

import json
import re
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import train_cgan
import train_dcgan
import train_domain_adaptation
from gan_common import UserError
from gan_common.training import layout_safe, normal
from support import DCGAN, QUIET, ROOT, TINY, assert_identical, complete, difference, last_checkpoint, launch, train
from toy import toy


def test_the_gpu_checks_pass_on_a_cpu_without_the_packages_that_a_gpu_machine_may_lack():
    """They include the real compiler, which the other tests replace with its quick tracing half."""
    for package in ("datasets", "matplotlib", "pyarrow", "pytest", "torch_fidelity", "tyro", "wandb"):
        Path(f"{package}.py").write_text("raise ImportError")
    output = complete([sys.executable, ROOT / "tests" / "gpu_checks.py"], PYTHONPATH=f"{Path.cwd()}:{ROOT}")
    assert "OK (skipped=9)" in output


@given(st.integers(2, 4), st.integers(1, 3), st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_all_groups_at_once_equal_a_call_for_each(rows, groups, shape):
    norm = layout_safe(nn.SyncBatchNorm(shape[0]), rows).double()
    torch.manual_seed(0)
    nn.init.normal_(norm.weight)
    x, weights = torch.randn(2, rows * groups, *shape, dtype=torch.float64, requires_grad=True)
    with patch("torch.compiler.is_compiling", return_value=True):  # which takes all at once, as a GPU does
        at_once = norm(x)
    outputs = (
        at_once,
        torch.cat([F.batch_norm(each, None, None, norm.weight, norm.bias, True) for each in x.split(rows)]),
    )
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad((y * weights).sum(), [x, *norm.parameters()]) for y in outputs))


@pytest.fixture
def graphs(monkeypatch):
    """Lists the graphs that are compiled. Like the real compiler's, they have no double backward."""
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return compiled


@pytest.mark.parametrize(
    ("script", "flags", "eager"),
    [
        (train_dcgan, "--r1-gamma 5 --penalty-every 2 --d-spectral-norm", "D stays eager where"),
        (train_cgan, "--accumulation-steps 4", None),
        (train_domain_adaptation, "--batch-size 8", "task stays eager: its dropout"),
    ],
)
def test_compiled_equals_eager_and_what_stays_eager_is_said(script, flags, eager, graphs, pictures, float64, capsys):
    if script is train_domain_adaptation:
        flags += f" --source {pictures} --target {pictures} --backbone small --width 4 --steps 4"
        flags += " --eval-every 0 --wandb disabled"
    else:
        flags += f" {TINY} {QUIET} --data {pictures}"
    train(script, f"{flags} --output-dir eager")
    train(script, f"{flags} --output-dir compiled --compile")
    assert difference(last_checkpoint("compiled"), last_checkpoint("eager")) < 1e-9
    assert 2 <= len(graphs) <= 5  # G learning and frozen; D frozen, on real and on fake. Not one for each micro-batch
    said = capsys.readouterr().out
    assert said.count("stays eager") == bool(eager) and (eager or "D is compiled") in said


def test_a_failing_compiler_names_the_way_out(pictures, monkeypatch):
    def backend(graph, inputs):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    with pytest.raises(UserError, match="the same without --compile"):
        train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --compile")


@pytest.mark.parametrize(("precision", "verdict"), [("no", "none ran"), ("bf16", r"(\d+) of \1 conv.* ran in bf16")])
def test_a_profile_adds_up_sees_the_precision_and_leaves_the_run_alone(precision, verdict, pictures, capsys):
    flags = f"{TINY} {QUIET} --data {pictures} --mixed-precision {precision}"
    train(train_dcgan, f"{flags} --output-dir plain")
    train(train_dcgan, f"{flags} --output-dir run --profile")
    assert_identical(last_checkpoint("run"), last_checkpoint("plain"))
    said = capsys.readouterr().out
    shares = {part: float(share) for part, share in re.findall(r"  (\S.*?) +[\d.]+ ms +([\d.]+)%", said)}
    assert {"data", "D's turn", "G's turn", "logging"} < shares.keys()
    assert sum(shares.values()) == pytest.approx(100, abs=0.3) and re.search(verdict, said)
    assert "G's turn" in {event["name"] for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]}


@pytest.mark.parametrize("slow", ["Data", "Compute"])
def test_a_profile_names_the_limit(slow, monkeypatch, capsys):
    t, clock, hours = toy(profile=True), time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))

    def spend(part, result):
        hours.extend([1] * (part == slow))
        return result

    for step in t.run.steps():
        batch = step.batch(real=lambda draw: spend("Data", normal(4)(draw)))
        t.play(t.D, batch, lambda micro: spend("Compute", t.D(micro.real).mean()))
    assert f"{slow} is the limit" in capsys.readouterr().out


def test_a_profile_of_two_processes_shows_their_communication(pictures):
    output = launch(DCGAN, f"{TINY} {QUIET} --data {pictures} --profile", processes=2)
    (milliseconds,) = re.findall(r"communication +([\d.]+) ms", output)
    assert float(milliseconds) > 0


def test_make_gpu_leaves_a_table_whatever_fails_and_needs_neither_datasets_nor_wandb():
    for package in ("datasets", "wandb", "imagecodecs"):
        Path(f"{package}.py").write_text("raise ImportError")
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py"]
    no_weights = {"HF_HOME": "nothing", "HF_HUB_OFFLINE": "1", "PYTHONPATH": f"{Path.cwd()}:{ROOT}"}
    rows = complete([*command, "photos", "minimal"], succeeds=False, **no_weights)
    assert "| photos | fp32 | failed: UserError: Can't fetch timm/resnet18" in rows
    assert re.search(r"\| minimal \| fp32 \| [\d,]+ \|  \| \de", rows) and rows.endswith("Not passed: photos\n")
    assert "| dcgan |  | stopped at its limit" in complete([*command, "dcgan", "--minutes=0.005"], succeeds=False)
    flowers = "from gan_common.data import load_images; print(load_images('flowers-sample', 4).classes)"
    assert "['daisy', 'dandelion'" in complete([sys.executable, "-c", flowers], **no_weights)
