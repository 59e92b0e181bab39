"""Our scripts and evaluators use nothing that a user's script may not. `make lint` checks the layers."""

import ast
import importlib

import pytest

from support import ROOT

PACKAGE = ROOT / "gan_common"
# They may import each other, and their own task's files.
EVALUATORS = [PACKAGE / "evaluation" / f"{each}.py" for each in ("generation", "conditions", "plots")]
EVALUATORS += PACKAGE.glob("*/evaluator.py")


def imports_of_ours(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gan_common"):
            yield from ((node.module, each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            assert not any(each.name.startswith("gan_common") for each in node.names)


@pytest.mark.parametrize(
    "file",
    [
        *(ROOT / "scripts").glob("*.py"),
        *(PACKAGE / "gan").glob("*.py"),
        *EVALUATORS,
    ],
    ids=lambda file: f"{file.parent.name}/{file.name}",
)
def test_only_public_names_are_imported(file):
    for module, name in imports_of_ours(file):
        if file.parent.name != "evaluation" and module.startswith(f"gan_common.{file.parent.name}."):
            continue
        if file in EVALUATORS and module.startswith("gan_common.evaluation."):
            if module.rpartition(".")[2] in [each.stem for each in EVALUATORS]:
                continue
            module = "gan_common.evaluation"  # a package can't import from its own __init__
        assert name in getattr(importlib.import_module(module), "__all__", ()), f"{module}.{name}"


def test_private_names_of_libraries_are_imported_in_one_module():
    """Ruff finds the private attributes, and this the imports."""
    importers = set()
    for file in [*PACKAGE.rglob("*.py"), *(ROOT / "scripts").glob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "accelerate")):
                parts = [*node.module.split("."), *(each.name for each in node.names)]
                if any(part.startswith("_") for part in parts):
                    importers.add(file.name)
    assert importers == {"private_names.py"}


def test_an_underscore_means_this_file_only():
    files = [each for folder in ("gan_common", "scripts", "benchmarks") for each in (ROOT / folder).rglob("*.py")]
    assert [each.name for each in files if each.name.startswith("_") and each.name != "__init__.py"] == []
    assert [(each.name, name) for each in files for _, name in imports_of_ours(each) if name.startswith("_")] == []
