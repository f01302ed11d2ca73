"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import ane_train

ROOT = Path(ane_train.__file__).parent
MAY_IMPORT = {"mil": set(), "model": set(), "data": set(), "parallel": set()}
MAY_IMPORT |= {"formats": {"model"}, "device": {"mil"}, "kernels": {"mil", "model", "device"}}
MAY_IMPORT["runtime"] = {"mil", "model", "device", "kernels"}
for upper in ("engine", "planning", "inference", "training"):
    MAY_IMPORT[upper] = set(MAY_IMPORT)

# Model.save is public, and the writing is done by the package that knows the format.
EXCEPTIONS = {"model": [("model.py", "formats")]}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("ane_train."))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    forbidden = {*MAY_IMPORT, "cli"} - MAY_IMPORT[package] - {package}
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    found = [(path.name, name) for path in paths for name in imported_packages(path) if name in forbidden]
    assert found == EXCEPTIONS.get(package, [])
