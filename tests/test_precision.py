"""bf16 and fp16 really run, penalties included, and each player has its own loss scale."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import train_dcgan
from support import QUIET, TINY, exported, is_a_trial, metrics, train
from toy import toy

PENALTIES = {
    "none": "",
    "r1-r2": "--d-norm none --d-spectral-norm --r1-gamma 100 --r2-gamma 100",
    "wasserstein": "--loss wasserstein --d-norm group",
}


def d_gradients(flags):
    """D's gradient at each step, and the types that its convolutions gave."""
    gradients, types = [], set()

    def record(optimizer, args, kwargs):
        gradients.append(torch.cat([each.grad.flatten() for each in optimizer.param_groups[0]["params"]]))

    def note_type(layer, inputs, output):
        if isinstance(layer, torch.nn.Conv2d) and not is_a_trial():
            types.add(output.dtype)

    with register_optimizer_step_pre_hook(record), register_module_forward_hook(note_type):
        train(train_dcgan, flags)
    return gradients[::2], types


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("bf16", torch.bfloat16, 0.1), ("fp16", torch.float16, 0.02)]
)
def test_low_precision_gives_the_float32_gradient(precision, dtype, tolerance, penalty, pictures, capsys):
    # With no learning, every step starts from the same weights, and fp16 has time to find its scale.
    flags = f"{TINY} {QUIET} --data {pictures} {PENALTIES[penalty]} --g-lr 0 --d-lr 0 --steps 20"
    exact, _ = d_gradients(f"{flags} --output-dir exact")
    rounded, types = d_gradients(f"{flags} --output-dir rounded --mixed-precision {precision}")
    assert types == {dtype}
    errors = [
        (low - full).norm() / full.norm() for low, full in zip(rounded, exact, strict=True) if low.isfinite().all()
    ]
    assert len(errors) == 20 - metrics("rounded")[-1]["train/d_skipped"] >= 5
    assert 0 < torch.stack(errors).median() < tolerance
    assert ("Accelerate ignores fp16 on a CPU" in capsys.readouterr().err) == (precision == "fp16")
    assert ("train/d_loss_scale" in metrics("rounded")[-1]) == (precision == "fp16")
    assert exported("rounded")["main.0.weight"].dtype == torch.float32


def test_the_launchers_precision_is_the_default(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert toy().accelerator.mixed_precision == "bf16"
