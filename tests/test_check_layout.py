"""check_layout passes scripts that are right, and catches edits that are not."""

import sys
from pathlib import Path

import pytest

from gan_common import UserError
from gan_common.checking import check_layout
from gan_common.checking.trial import Trial
from script_cases import SCRIPTS
from support import DCGAN, ROOT, TINY, complete
from test_faults import edited

G_LOSS = "return adversarial.generator(D(fake))"
OWN_NETWORK = """discriminator = nn.Sequential(
        nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(4, 1, 8), nn.Flatten(0)
    )
    fine_tune("""


@pytest.fixture
def flags(pictures):
    return f"{TINY} --data {pictures}".split()


@pytest.mark.parametrize("name", SCRIPTS)
def test_our_scripts_pass(name, pictures, capsys):
    script, flags = SCRIPTS[name]
    assert check_layout(ROOT / "scripts" / f"{script}.py", [*flags.format(pictures=pictures).split(), "--steps=2"])
    report = capsys.readouterr().out
    assert report.count("agrees") == 4 and "Every layout gives the same run" in report and "Warning" not in report
    assert "at a time" not in report
    assert list(Path().iterdir()) == []


def test_a_network_of_ones_own_with_batch_norm_and_dropout_passes(flags):
    assert check_layout(edited("fine_tune(cfg", OWN_NETWORK + "cfg"), flags)


@pytest.mark.parametrize(
    ("text", "replacement", "first", "cause"),
    [
        (G_LOSS, "return D(fake).mean() * cfg.accumulation_steps", "1x2, step 1: G.main.0.weight", "micro-batches"),
        (
            "        ema.update(step)",
            "        cfg.r1_gamma += 1\n        ema.update(step)",
            "stopped and resumed, step 3: D.main.0.weight",
            "state between steps",
        ),
        (
            "run.finish(evaluator.generator())",
            "run.finish(ema.for_inference([[torch.randn(4, cfg.latent_dim) + accelerator.num_processes]]))",
            "2x1, step 4: export.main.",
            "given to run.finish()",
        ),
    ],
    ids=["accumulation", "unsaved-state", "export"],
)
def test_a_wrong_edit_is_caught_with_its_step_parameters_and_cause(text, replacement, first, cause, flags, capsys):
    assert not check_layout(edited(text, replacement), flags)
    report = capsys.readouterr().out
    assert first in report and cause in report and report.count("Likely cause") == 1, report


LAYERS = """class Noisy(nn.Module):
        def forward(self, x):
            return x - x.mean(0) + torch.randn_like(x)

    class Ranked(nn.Module):
        def forward(self, x):
            return x * (1 + accelerator.process_index)

    discriminator.main.insert(2, nn.Sequential(nn.Identity(), {}()))
    fine_tune(cfg"""


def test_a_layer_that_draws_and_mixes_passes(flags, capsys):
    assert check_layout(edited("fine_tune(cfg", LAYERS.format("Noisy")), [*flags, "--batch-size=4", "--steps=2"])
    assert "one group of 2 at a time: the turn of D mixes the samples" in capsys.readouterr().out


def test_a_layer_that_depends_on_the_rank_is_caught(flags, capsys):
    assert not check_layout(edited("fine_tune(cfg", LAYERS.format("Ranked")), [*flags, "--batch-size=4", "--steps=2"])
    report = capsys.readouterr().out
    assert "2x1, step 1: D.main.0.weight" in report and "depends on the process" in report, report


def test_what_the_check_did_not_reach_is_said(flags, capsys):
    script = edited(
        "for _ in range(cfg.d_updates):\n",
        "batch = step.batch(real=images, z=noise, jitter=normal(2, 7))\n        for _ in range(step.every(7)):\n",
    )
    assert check_layout(script, [*flags, "--norm-group=8"])
    report = capsys.readouterr().out
    assert "Every layout" not in report and "2x2" not in report
    for gap in ("the batch is only 2 group(s) of 8. Pass --batch-size 32", "D never took a turn", "every 7 steps"):
        assert gap in report


@pytest.mark.parametrize(
    ("loss", "is_right"),
    [("D(fake).float().mean() / 3", True), ("D(fake.float()).mean() * cfg.accumulation_steps", False)],
)
def test_a_script_that_insists_on_float32_is_checked_by_its_first_gradients(loss, is_right, flags, capsys):
    assert check_layout(edited(G_LOSS, f"return {loss}"), [*flags, "--batch-size=6", "--steps=2"]) == is_right
    assert "the script leaves float64" in capsys.readouterr().out


def test_a_fault_that_shows_only_in_uneven_shares_is_caught(flags, capsys):
    as_if_even = "return -D(fake).mean() * len(step.layout.share) * accelerator.num_processes"
    assert not check_layout(edited(G_LOSS, as_if_even), flags)
    report = capsys.readouterr().out
    assert report.count("agrees") == 4 and "3x1, uneven, step 1: G.main.0.weight" in report


def test_the_command_fails_where_a_layout_cannot_run(flags):
    output = complete(
        [sys.executable, ROOT / "scripts" / "check_layout.py", DCGAN, *flags, "--norm-group=16"], succeeds=False
    )
    assert "2 processes can't share a batch of 16" in output


def test_a_script_that_does_not_run_is_reported(flags):
    with pytest.raises(UserError, match="no script"):
        check_layout("missing.py")
    with pytest.raises(UserError, match="--no-such-flag"):
        check_layout(DCGAN, [*flags, "--no-such-flag"])
    with pytest.raises(UserError, match="not finite"):
        check_layout(edited(G_LOSS, "return D(fake).mean() * torch.nan"), flags)


def test_a_trial_that_hangs_is_ended():
    Path("hangs.py").write_text("import time\ntime.sleep(600)")
    assert "hung" in Trial(Path("trial")).run(Path("hangs.py"), [], seconds=1)


def test_with_exact_every_bit_must_agree(flags, capsys):
    flags += ["--batch-size=4", "--steps=2", "--exact"]
    assert check_layout(DCGAN, [*flags, "--mixed-precision=bf16"])
    report = capsys.readouterr().out
    assert "in bf16 with --exact" in report and report.count("0.0e+00") == 3 and "bit for bit" in report
    script = edited(G_LOSS, "return -D(fake).mean() * (1 + 1e-6 * accelerator.num_processes)")
    assert not check_layout(script, flags)
    assert "2x1, step 1: G.main.0.weight" in capsys.readouterr().out
