"""Break each rule in turn, in a copy of the project, and check that a test notices. Run it with `make rules`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def layout(name, case="dcgan/defaults"):
    return f"test_equivalence.py::test_layout_equals_the_plain_loop[{name}-{case}]"


# ruff: noqa: E501
# What is broken, the file under gan_common/, the text to replace, its replacement, and the test that must fail.
BREAKAGES = [
    ("1: the batch is per process", "run/dealing.py", "        settings.batch_size,\n", "        settings.batch_size * accelerator.num_processes,\n", layout("2x1")),
    ("1: schedules count processes", "training/schedules.py", "min(step.number, step.horizon)", "min(step.number * step.layout.processes, step.horizon)", layout("2x1", "dcgan/clipped-cosine")),
    ("2: no reshuffle between epochs", "training/streams.py", 'number, epoch, "order"', 'number, 0, "order"', layout("1x1")),
    ("2: D's updates reuse one draw", "training/step.py", "self._draws[name] += 1", "pass", layout("1x1", "dcgan/wasserstein-3-updates")),
    ("3: every process draws the same noise", "training/streams.py", "return values[self.layout.rows(len(values))]", "return values[: len(values[self.layout.rows(len(values))])]", layout("2x1")),
    ("3: dropout is not keyed by group", "training/layers.py", "for group in place.groups", "for group in range(len(place.groups))", layout("1x4", "edited/in-process")),
    ("4: BatchNorm spans the micro-batch", "training/layers.py", "self._rows_per_group(len(input), place)", "len(input)", layout("1x4")),
    ("4: uneven shares weigh the same", "training/player.py", "turn.fraction * turn.length * accelerator.num_processes", "1", layout("3x1")),
    ("4: spectral norm iterates in every pass", "training/spectral.py", "        norm.n_power_iterations = 0\n    return", "        norm.n_power_iterations = 1\n    return", layout("1x4", "dcgan/hinge-spectral")),
    ("4: a batch mean stays on its process", "training/batch.py", "torch.distributed.all_reduce(tensor := tensor.contiguous())", "tensor = tensor * self.layout.processes", layout("2x1", "edited/in-process")),
    ("4: running statistics stay on their process", "training/running_statistics.py", "if layout.processes > 1:", "if False:", layout("2x1", "own/habits")),
    ("5: the other player is not frozen", "training/game.py", "_require_grad(frozen, False)", "pass", layout("1x4")),
    ("5: a turn thaws frozen parameters", "training/game.py", "if each.requires_grad and each not in own", "if each not in own", "test_turns.py"),
    ("6: the shared pass goes round DDP", "training/player.py", "(self.model if self._fits_ddp() else self.network)(*inputs)", "self.network(*inputs)", layout("2x1")),
    ("7: sources weigh the same", "losses.py", "weight * _widen(loss)", "sum(weights) / len(weights) * _widen(loss)", layout("1x1", "edited/in-process")),
    ("8: the players share a loss scale", "training/updater.py", "torch.amp.GradScaler(device.type, enabled=fp16)", 'globals().setdefault("scaler", torch.amp.GradScaler(device.type, enabled=fp16))', "test_two_ranks.py"),
    ("8: losses stay in half precision", "losses.py", "values.to(torch.promote_types(values.dtype, torch.float32))", "values", "test_losses.py"),
    ("9: images are decoded every time", "data/cache.py", "if entry is None:", "if True:", "test_data_cache.py::test_images_are_decoded_once_for_each_preprocessing"),
    ("9: the host decides on a skip", "training/updater.py", 'getattr(self.optimizer, "_step_supports_amp_scaling", False)', "False", "test_turns.py"),
]  # fmt: skip


def is_noticed(file, text, replacement, test):
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("gan_common", "scripts", "tests", "accelerate_configs"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = Path(copy, "gan_common", file)
        if not source.exists() or source.read_text().count(text) != 1:
            return False, f"{file} no longer holds this text exactly once, so update BREAKAGES: {text!r}"
        source.write_text(source.read_text().replace(text, replacement))
        environment = {**os.environ, "PYTHONPATH": copy, "ONLY_CASE": test.partition("-")[2].removesuffix("]")}
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", "--show-capture=no", f"tests/{test}"]
        result = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    return result.returncode == 1, result.stdout.splitlines()[2][-110:]


if __name__ == "__main__":
    # A test that fails already would seem to notice anything.
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *{f"tests/{test}" for *_, test in BREAKAGES}], cwd=ROOT, check=True
    )
    missed = 0
    for name, *breakage in BREAKAGES:
        noticed, detail = is_noticed(*breakage)
        missed += not noticed
        print(f"{'noticed' if noticed else 'MISSED '}  rule {name}\n         {detail}", flush=True)
    sys.exit(missed)
