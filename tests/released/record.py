"""Write this folder's records. Run it from tests/, with a checkout of the release first on PYTHONPATH."""

import dataclasses
import importlib
import inspect
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from released import FLAGS, FOLDER

MODULES = ["", ".augment", ".checking", ".data", ".evaluation", ".losses", ".models", ".presets", ".run", ".trained"]
MODULES += [".training"]


def parameters(function):
    """Each parameter's name, kind, and default as text."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def interface():
    found = {}
    for module in (importlib.import_module(f"gan_common{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            for owner in reversed(value.__mro__) if inspect.isclass(value) else ():
                for key in vars(owner) if owner.__module__.startswith("gan_common") else ():
                    if not key.startswith("_") or key in ("__init__", "__call__"):
                        member = getattr(value, key)
                        found[f"{path}.{key}"] = parameters(member) if inspect.isroutine(member) else None
    return found


def commands(scripts):
    found = {}
    for name in FLAGS:
        script = runpy.run_path(str(scripts / f"{name}.py"))
        found[name] = {"defaults": dataclasses.asdict(script["Settings"]()), "presets": script.get("PRESETS", {})}
    return json.loads(json.dumps(found))


def train(name, folder, steps):
    flags = [*FLAGS[name].split(), f"--steps={steps}", f"--output-dir={folder.name}"]
    subprocess.run([sys.executable, FOLDER / "scripts" / f"{name}.py", *flags], cwd=folder.parent, check=True)
    (folder / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    from gan_common.trained import SampleSettings, TrainedModel, write_samples

    for name, content in {"interface": interface(), "commands": commands(FOLDER / "scripts")}.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in FLAGS:
        run, continued = FOLDER / "runs" / name, FOLDER / "continued" / name
        for folder in (run, continued):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        train(name, run, 2)
        with tempfile.TemporaryDirectory() as scratch:
            train(name, copy := shutil.copytree(run, Path(scratch, name)), 4)
            for file in ("export/model.safetensors", "metrics.jsonl"):
                shutil.copy(copy / file, continued)
        if "gan" in name:
            write_samples(TrainedModel(run), SampleSettings(count=4, format="grid", output_dir=continued))
