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
    ("1: the batch is per process", "run/batch_layout.py", "Layout(settings.batch_size, group, processes", "Layout(settings.batch_size * processes, group, processes", layout("2x1")),
    ("1: schedules count processes", "training/schedules.py", "min(step.number, step.horizon)", "min(step.number * step.layout.processes, step.horizon)", layout("2x1", "dcgan/clipped-cosine")),
    ("2: no reshuffle between epochs", "training/streams.py", 'number, epoch, "order"', 'number, 0, "order"', layout("1x1")),
    ("2: D's updates reuse one draw", "training/step.py", "self.draws[name] += 1", "pass", layout("1x1", "dcgan/wasserstein-3-updates")),
    ("3: every process draws the same noise", "training/streams.py", "return values[self.layout.rows(len(values), self.groups)]", "return values[: len(values[self.layout.rows(len(values))])]", layout("2x1")),
    ("3: dropout is not keyed by group", "training/layers.py", "seed_of(*context.key, call, first)", "seed_of(*context.key, call, first - groups.start)", layout("1x4", "edited/in-process")),
    ("4: BatchNorm spans the micro-batch", "training/layers.py", "self._rows_per_group(len(input), context)", "len(input)", "test_check_layout.py::test_our_scripts_pass[dcgan]"),
    ("4: uneven shares weigh the same", "training/player.py", "turn.fraction * accelerator.gradient_accumulation_steps", "1 / accelerator.num_processes", layout("3x2")),
    ("4: spectral norm iterates in every pass", "training/spectral.py", "        norm.n_power_iterations = 0\n    return", "        norm.n_power_iterations = 1\n    return", layout("1x4", "dcgan/hinge-spectral")),
    ("4: every group draws the same numbers", "training/context.py", "return *self.key, self.turn, group", "return *self.key, self.turn", "test_any_network.py::test_each_group_turn_and_step_draws_its_own_numbers_and_a_shared_pass_repeats_them"),
    ("4: a group starts from the state of the one before", "training/passes.py", "self.start.rewind(changes)", "pass", "test_any_network.py::test_the_run_is_plain_pytorch_on_a_copy_of_the_networks_for_each_group"),
    ("4: mixing goes unnoticed", "training/grouping.py", "suspects := trials.gaps(joint, alone)", "suspects := trials.gaps(alone, alone)", "test_any_network.py::test_every_way_to_mix_samples_is_noticed"),
    ("5: the other player is not frozen", "training/turns.py", "_require_grad(frozen, False)", "pass", layout("1x4")),
    ("5: a turn thaws frozen parameters", "training/turns.py", "if weight.requires_grad and weight not in own", "if weight not in own", "test_turns.py"),
    ("4: a new loss goes unchecked", "training/grouping.py", "self._does_something_new(real) or is_due", "is_due", "test_joining.py::test_a_loss_that_starts_between_two_powers_of_two_is_found_at_once"),
    ("6: sums stay on their process", "training/sums.py", "dist.all_reduce(total := torch.cat(list(flat.values())))", "total = torch.cat(list(flat.values()))", layout("2x1")),
    ("7: sources weigh the same", "losses.py", "weight * _widen(loss)", "sum(weights) / len(weights) * _widen(loss)", layout("1x1", "edited/in-process")),
    ("8: the players share a loss scale", "training/updater.py", "torch.amp.GradScaler(device.type, enabled=fp16)", 'globals().setdefault("scaler", torch.amp.GradScaler(device.type, enabled=fp16))', "test_two_ranks.py"),
    ("8: losses stay in half precision", "losses.py", "values.to(torch.promote_types(values.dtype, torch.float32))", "values", "test_losses.py"),
    ("9: images are decoded every time", "data/cache.py", "if entry is None or (", "if True or (", "test_data_cache.py::test_images_are_decoded_once_for_each_preprocessing"),
    ("9: the host decides on a skip", "training/updater.py", "can_skip_on_device(self.optimizer)", "False", "test_turns.py"),
    ("exact: sums follow the layout", "run/batch_layout.py", "grouping.kind_of_sum = ExactSum", "pass", "test_exact.py::test_three_processes_give_the_same_bits"),
    ("exact: threads are left alone", "run/launch.py", "    if exact:\n", "    if False:\n", "test_exact.py::test_threads_are_pinned_until_a_run_that_is_not_exact"),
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
