"""The wheel, and --help."""

import importlib
import re
import shutil
import sys
import zipfile
from dataclasses import fields
from pathlib import Path

import pytest

import copy_script
from gan_common import UserError
from gan_common.run import parse_settings
from support import BIN, DCGAN, QUIET, ROOT, TINY, complete, config


def test_the_wheel_holds_everything_trains_and_gives_out_a_template():
    for name in ("gan_common", "scripts"):
        shutil.copytree(ROOT / name, f"project/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    sources = {str(each)[len("project/") :] for each in Path("project").rglob("*") if each.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "project")
    complete([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "./project"])
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("gan_common/")}
        wheel.extractall("installed")
    assert packed == {re.sub("^scripts/", "gan_common/scripts/", name) for name in sources}

    installed = {"PYTHONPATH": str(Path("installed").resolve())}
    flags = f"{TINY} {QUIET} --output-dir run".split()
    complete([BIN / "accelerate", "launch", "-m", "gan_common.scripts.train_dcgan", *flags], **installed)
    assert (config("run")["script"], config("run")["facts"]["data"]["images"]) == ("train_dcgan", 10_000)
    complete([sys.executable, "-m", "gan_common.scripts.copy_script", "train_dcgan", "mine.py"], **installed)
    assert Path("mine.py").read_bytes() == DCGAN.read_bytes() == Path("run/code/train_dcgan.py").read_bytes()


def test_a_template_never_replaces_a_file():
    Path("train_cgan.py").write_text("edited")
    with pytest.raises(UserError, match="File exists"):
        copy_script.main("train_cgan")
    assert Path("train_cgan.py").read_text() == "edited"


@pytest.mark.parametrize("name", sorted(each.stem for each in ROOT.glob("scripts/train_*.py")))
def test_each_script_is_a_template_whose_help_is_grouped_and_describes_every_flag(name, capsys):
    copy_script.main(name)
    assert Path(f"{name}.py").read_bytes() == (ROOT / "scripts" / f"{name}.py").read_bytes()
    script = importlib.import_module(name)
    with pytest.raises(SystemExit):
        parse_settings(script.Settings, script.__dict__.get("PRESETS"), args=["--help"])
    text = capsys.readouterr().out
    entries = dict(re.findall(r"^  --([\w-]+)(.*(?:\n {4,}.*)*)", text, re.M))
    for name in [each.name for each in fields(script.Settings)] + ["config"]:
        assert re.search(r" \S+\.( \(default.*)?$", " ".join(entries[name.replace("_", "-")].split())), name
    first_screen = "\n".join(text.splitlines()[:30])
    for name in (script.Settings.first_in_help[0], "batch_size", "accumulation_steps", "mixed_precision", "wandb"):
        assert f"\n  --{name.replace('_', '-')} " in first_screen
    assert f"(default: {script.Settings.steps})" in " ".join(entries["steps"].split())
    assert "--compile" in text.partition("Memory and speed:")[2].partition("\n\n")[0]


def test_help_imports_nothing_slow_that_it_can_do_without():
    imported = re.findall(r"\| +(\w+)$", complete([sys.executable, "-X", "importtime", DCGAN, "--help"]), re.M)
    assert "torch" in imported
    assert not {"datasets", "wandb", "torchvision", "torch_fidelity", "matplotlib", "pyarrow"} & set(imported)
