"""The tests of `make gpu`. They need torch, torchvision and accelerate alone, and run on a CPU where they can."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from functools import partial
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from gan_common._internal.run_state import RunState, make_current
from gan_common.trained import ScoreSettings, TrainedModel, score
from gan_common.training.context import current_context
from support import (
    ROOT,
    assert_identical,
    config,
    difference,
    exported,
    last_checkpoint,
    metrics,
    reset_accelerate,
    write_images,
    write_random_inception,
)

sys.path.insert(0, str(ROOT / "scripts"))

import train_cgan
import train_dcgan
import train_domain_adaptation

GPUS = torch.cuda.device_count()
try:
    import torch_fidelity
except ImportError:
    torch_fidelity = None
GAN = {"latent_dim": 8, "sample_every": 0, "flip": True}
RECIPES = {
    "dcgan": (train_dcgan, GAN),
    "penalty": (train_dcgan, GAN | {"r1_gamma": 1, "d_spectral_norm": True, "augment": ("color", "cutout")}),
    "cgan": (train_cgan, GAN | {"feature_matching_weight": 1, "mismatch_weight": 0.5}),
    "sngan": (train_cgan, GAN | {"architecture": "sngan", "loss": "hinge"}),
    "r3gan": (train_dcgan, GAN | {"architecture": "r3gan", "loss": "relativistic", "r1_gamma": 1, "r2_gamma": 1}),
    "adaptation": (train_domain_adaptation, {"method": "cdan"}),
}
PRECISIONS = "no", "bf16", "fp16"
EXACT = {"dtype": torch.float32, "exact": True, "checkpoint_every": 2}


def train(recipe, folder, dtype=torch.float64, **changes):
    script, settings = RECIPES[recipe]
    tiny = {"width": 4, "batch_size": 16, "norm_group": 2, "steps": 4, "eval_every": 0, "wandb": "disabled"}
    reset_accelerate()
    torch.compiler.reset()
    torch.set_default_dtype(dtype)
    script.main(script.Settings(**tiny | settings | changes, output_dir=str(folder)))
    return folder


class _OnTinyRuns(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.addCleanup(make_current, RunState())
        self.addCleanup(torch.set_default_dtype, torch.float32)
        self.folders = (Path(scratch.name, str(number)) for number in count())

    def train(self, recipe, **changes):
        return train(recipe, next(self.folders), **changes)

    def assert_same_run(self, run, other):
        self.assertLess(difference(exported(run), exported(other)), 1e-9)
        norms = [key for key in metrics(run)[-1] if key.endswith("grad_norm")]
        self.assertEqual(len(norms), 2)
        for key in norms:  # Adam would hide a gradient of the wrong scale
            self.assertAlmostEqual(metrics(run)[-1][key] / metrics(other)[-1][key], 1, delta=1e-9)


class Checks(_OnTinyRuns):
    def test_accumulation_gives_the_same_run(self):
        for recipe in RECIPES:
            with self.subTest(recipe):
                self.assert_same_run(self.train(recipe, accumulation_steps=3), self.train(recipe))

    @unittest.skipIf(GPUS == 1, "needs two GPUs")
    def test_two_processes_give_the_same_run(self):
        folder = next(self.folders)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run([*launcher, __file__, "rank", folder], check=True, timeout=300)
        self.assert_same_run(folder, self.train("dcgan"))
        if GPUS and find_spec("threadpoolctl"):
            subprocess.run([*launcher, __file__, "exact rank", folder := next(self.folders)], check=True, timeout=300)
            assert_identical(last_checkpoint(folder), last_checkpoint(self.train("dcgan", **EXACT)))

    @unittest.skipUnless(find_spec("threadpoolctl"), "needs threadpoolctl")
    def test_an_exact_run_has_the_same_bits_when_it_continues_with_accumulation(self):
        for recipe, precision in product(RECIPES, ("no", "bf16")) if GPUS else [("dcgan", "no")]:
            options = EXACT | {"mixed_precision": precision}
            with self.subTest(recipe, precision=precision):
                halves = self.train(recipe, accumulation_steps=3, **options)
                max((halves / "checkpoints").glob("step-*")).unlink()
                shutil.rmtree(halves / "export")
                train(recipe, halves, accumulation_steps=2, **options)
                assert_identical(last_checkpoint(halves), last_checkpoint(self.train(recipe, **options)))

    def test_a_deterministic_run_continues_bit_for_bit(self):
        options = {"dtype": torch.float32, "deterministic": True}
        halves = train("dcgan", self.train("dcgan", steps=2, **options), **options)
        assert_identical(last_checkpoint(halves), last_checkpoint(self.train("dcgan", **options)))

    @unittest.skipUnless(GPUS, "needs a GPU")
    def test_the_gpu_makes_the_cpus_updates(self):
        for recipe in [each for each in RECIPES if each != "adaptation"]:  # its dropout masks differ
            with self.subTest(recipe):
                on_gpu = self.train(recipe)
                with patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
                    on_cpu = self.train(recipe)
                self.assertEqual([config(run)["layout"]["device"] for run in (on_gpu, on_cpu)], ["cuda", "cpu"])
                self.assert_same_run(on_gpu, on_cpu)

    @unittest.skipUnless(torch_fidelity, "needs torch-fidelity")
    def test_training_scores_and_evaluate_repeats_the_score(self):
        torch.set_default_dtype(torch.float32)
        weights = str(write_random_inception(next(self.folders)))
        scoring = {"eval_every": 4, "sample_every": 4, "eval_samples": 70, "inception_weights": weights}
        run = self.train("cgan", dtype=torch.float32, **scoring)
        reset_accelerate()
        again = score(str(run), ScoreSettings(output_dir=next(self.folders)))
        self.assertAlmostEqual(again["fid"] / metrics(run)[-1]["eval/fid"], 1, delta=1e-2)
        self.assertTrue((run / "samples" / "generated-000004.png").exists())

    @unittest.skipUnless(torch_fidelity, "needs torch-fidelity")
    def test_adaptation_is_evaluated(self):
        row = metrics(self.train("adaptation", dtype=torch.float32, eval_every=4))[-1]
        self.assertEqual(row["eval/target_samples"], 500)

    @unittest.skipUnless(GPUS, "needs a GPU")
    def test_the_gpu_samples_the_cpus_pictures(self):
        run = self.train("cgan", dtype=torch.float32, steps=20)
        on_gpu, on_cpu = (np.stack(TrainedModel(run, device).sample(20)).astype(int) for device in ("cuda", "cpu"))
        self.assertGreater(on_cpu.std(), 10)
        self.assertLessEqual(np.abs(on_gpu - on_cpu).max(), 1)  # a pixel may round the other way

    def test_low_precision_trains(self):
        for precision, dtype, most_skips in [("bf16", torch.bfloat16, 0), ("fp16", torch.float16, 15)]:
            types = set()

            def note_type(layer, inputs, output, types=types):
                if isinstance(layer, torch.nn.Conv2d) and not current_context().is_trial:
                    types.add(output.dtype)

            with self.subTest(precision), register_module_forward_hook(note_type):
                row = metrics(self.train("penalty", dtype=torch.float32, mixed_precision=precision, steps=20))[-1]
                self.assertEqual(types, {dtype})
                self.assertLessEqual(max(row["train/d_skipped"], row["train/g_skipped"]), most_skips)

    @unittest.skipUnless(GPUS, "needs a GPU")
    def test_a_step_never_waits_for_the_gpu(self):
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        for recipe in RECIPES:
            torch.cuda.set_sync_debug_mode("default")
            updates = count(1)
            steady = {"method": "inverted"} if recipe == "adaptation" else {}  # cdan's ramp would be checked
            steady["cuda_graphs"] = False  # recording one waits

            def forbid_waiting_in_steps_5_to_7(*_, updates=updates):
                torch.cuda.set_sync_debug_mode("error" if 8 <= next(updates) < 14 else "default")

            with self.subTest(recipe), register_optimizer_step_post_hook(forbid_waiting_in_steps_5_to_7):
                run = self.train(recipe, dtype=torch.float32, mixed_precision="fp16", steps=9, **steady)
                self.assertEqual(metrics(run)[-1]["step"], 9)


@unittest.skipUnless(GPUS and find_spec("tyro"), "needs a GPU, and tyro")
class Graphs(_OnTinyRuns):
    def test_a_replayed_recipe_is_the_eager_one(self):
        from graph_cases import RECIPES, REPLAYED, assert_replays_change_nothing, train_recipe

        pixels, pictures = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8), next(self.folders)
        write_images(pictures, {f"{'abc'[index % 3]}/{index}.png": image for index, image in enumerate(pixels)})
        precisions = [f"--mixed-precision {precision} --g-lr 1e-3 --lr-schedule cosine" for precision in PRECISIONS]
        for name, flags in [*product(RECIPES, [""]), *product(["lazy penalty", "photos"], precisions)]:
            with self.subTest(name, flags=flags):
                training = partial(train_recipe, name, pictures, more_flags=flags)
                printed = assert_replays_change_nothing(training, next(self.folders))
                self.assertIn(REPLAYED, printed)
                self.assertNotIn("without a CUDA graph", printed)

    def test_an_edit_is_followed_or_stays_eager_with_its_cause(self):
        from graph_cases import EDITS, assert_replays_change_nothing, train_edit

        for name, edit in EDITS.items():
            with self.subTest(name):
                self.assertIn(edit.says, assert_replays_change_nothing(partial(train_edit, name), next(self.folders)))


class Compiling(_OnTinyRuns):
    def test_compiled_equals_eager(self):
        self.assert_same_run(self.train("dcgan", compile=True), self.train("dcgan"))
        self.assertGreaterEqual(torch._dynamo.utils.counters["stats"]["unique_graphs"], 3)  # G, D, and D frozen
        self.assertEqual(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"], 0)

    @unittest.skipUnless(GPUS, "takes minutes on a CPU")
    def test_compiled_equals_eager_with_a_penalty(self):
        self.assert_same_run(self.train("penalty", compile=True), self.train("penalty"))

    @unittest.skipUnless(GPUS, "takes minutes on a CPU")
    def test_compiled_follows_eager_in_low_precision(self):
        options = {"dtype": torch.float32, "mixed_precision": "bf16", "log_every": 1, "g_lr": 0, "d_lr": 0}
        compiled, eager = (metrics(self.train("dcgan", compile=each, **options)) for each in (True, False))
        for row, expected in zip(compiled, eager, strict=True):
            for key in ("train/d_loss", "train/g_loss", "train/d_grad_norm", "train/g_grad_norm"):
                self.assertAlmostEqual(row[key] / expected[key], 1, delta=0.1)  # bf16 has 8 bits


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        train("dcgan", sys.argv[2])
    elif sys.argv[1:2] == ["exact rank"]:
        train("dcgan", sys.argv[2], **EXACT)
    else:
        unittest.main(buffer=True, verbosity=2)
