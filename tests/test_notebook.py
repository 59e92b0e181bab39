"""A real Jupyter kernel: the notebook that we ship, and what people do in their own. One kernel serves them all."""

import os
import socket
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

from support import COPY, ROOT, config, difference, exported, metrics
from wandb_stand_in import records, wandb_runs

SMALL = {"width": 4, "latent_dim": 8, "batch_size": 16, "norm_group": 2, "steps": 4, "sample_every": 2}

# In the order in which they run. notebook_launcher must come before anything makes an Accelerator.
CELLS = {
    "imports": "from gan_common.scripts.train_dcgan import *\nsmall = {small} | dict(eval_every=0, wandb='disabled')",
    "two processes": "from accelerate import notebook_launcher\n"
    "notebook_launcher(main, [Settings(**small, output_dir='two')], num_processes=2, use_port={port})",
    "misspelt": "main(Settings(**small, augment=('colour',)))",
    "in bf16": "main(Settings(**small, mixed_precision='bf16', output_dir='bf16'))",
    "in fp32": "main(Settings(**small, output_dir='one'))",
    "pasted": "{pasted}",
    "broken": "update, EMA.update = EMA.update, lambda self, step: update(self, step) if step.number < 3 else 1 / 0\n"
    "settings = Settings(**small | dict(wandb='offline'), checkpoint_every=2, output_dir='again')\nmain(settings)",
    "let go": "import filelock, wandb\nwith filelock.FileLock('again/.lock', timeout=0): print(wandb.run)",
    "mended": "EMA.update = update\nmain(settings)",
    "predicts": "from scripts import predict\npredict.main('{classifier}', 'uci-digits-test')",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    pasted = COPY.read_text().replace("Count = 3000", "Count = 1")
    pasted = pasted.replace(
        "    d_updates: Count", "    eval_every: int = 0\n    wandb: str = 'disabled'\n    d_updates: Count"
    )
    classifier = ROOT / "tests/released/runs/train_domain_adaptation"
    ours = {
        name: nbformat.v4.new_code_cell(source.format(small=SMALL, port=port, pasted=pasted, classifier=classifier))
        for name, source in CELLS.items()
    }
    notebook = nbformat.read(ROOT / "notebooks/train_a_gan.ipynb", 4)
    shipped = [each for each in notebook.cells if each.cell_type == "code"]
    (parameters,) = (each for each in shipped if "parameters" in each.metadata.get("tags", ()))
    parameters.source += f"\nflags |= {SMALL | {'eval_samples': 16, 'wandb': 'disabled'}}"
    notebook.cells = [*ours.values(), *shipped]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    NotebookClient(notebook, timeout=600, allow_errors=True).execute(cwd=folder, env=environment)
    return SimpleNamespace(folder=folder, shipped=shipped, cells=ours)


def errors(cell):
    return ["\n".join(each.traceback) for each in cell.outputs if each.output_type == "error"]


def printed(cell):
    assert errors(cell) == []
    return "".join(each.get("text", "") for each in cell.outputs)


def pictures_in(cell):
    return sum("image/png" in each.get("data", {}) for each in cell.outputs)


def test_the_shipped_notebook_trains_shows_samples_and_scores(kernel):
    *_, trains, samples, scores = kernel.shipped
    assert [error for cell in kernel.shipped for error in errors(cell)] == []
    assert "4/4 [" in printed(trains) and "d_loss" in printed(trains)
    assert (pictures_in(trains), pictures_in(samples)) == (2, 1)  # the real grid, and the newest of two generated ones
    logged = metrics(kernel.folder / "runs/notebook")[-1]["eval/fd_resnet18"]
    assert f"'fd_resnet18': {round(logged, 3)}" in scores.outputs[-1].data["text/plain"]
    assert config(kernel.folder / "runs/notebook")["script"] == "train_dcgan"


def test_notebook_launcher_gives_the_one_process_run(kernel):
    assert printed(kernel.cells["two processes"]).count("on 2 cpu process(es)") == 1
    assert pictures_in(kernel.cells["two processes"]) == 2
    two, one = (config(kernel.folder / name) for name in ("two", "one"))
    assert two["recipe_hash"] == one["recipe_hash"]
    assert difference(exported(kernel.folder / "two"), exported(kernel.folder / "one")) < 1e-3


def test_a_mistake_is_one_line(kernel):
    (error,) = errors(kernel.cells["misspelt"])
    assert error.startswith("Error: --augment can't be ('colour',). It takes: tuple[Literal['color',")
    assert "\n" not in error


def test_each_call_has_its_own_precision(kernel):
    assert "in bf16" in printed(kernel.cells["in bf16"]) and "in fp32" in printed(kernel.cells["in fp32"])


def test_a_pasted_script_runs_and_is_not_named_after_the_kernel(kernel):
    assert "Finished 1 steps" in printed(kernel.cells["pasted"])
    assert len(list(kernel.folder.glob("runs/notebook-*/export"))) == 1


def test_an_exception_closes_the_run_as_failed_and_it_can_be_continued(kernel):
    assert "ZeroDivisionError" in errors(kernel.cells["broken"])[0]
    assert printed(kernel.cells["let go"]) == "None\n"
    assert "Continuing again after step 2" in printed(kernel.cells["mended"])
    exits = [
        each["exit"] for launch in wandb_runs(kernel.folder / "again") for each in records(launch) if "exit" in each
    ]
    assert [each.get("exit_code", 0) for each in exits] == [1, 0]


def test_predictions_are_printed(kernel):
    assert "image,label,confidence\n" in printed(kernel.cells["predicts"])
