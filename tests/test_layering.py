"""Imports point one way: between packages, and between the files inside one."""

import ast
import graphlib
from pathlib import Path

import pytest

import ane_train

ROOT = Path(ane_train.__file__).parent
PLUMBING = {"support", "_native", "_ane"}
MAY_IMPORT = {"mil": set(), "model": set(), "tokenizer": set(), "parallel": set(), "data": {"tokenizer"}}
MAY_IMPORT |= {"formats": {"model", "data", "tokenizer"}, "options": {"model"}, "device": {"mil"}}
MAY_IMPORT["kernels"] = {"mil", "model", "device", "options"}
for upper in (
    "selftest",
    "runtime",
    "gpu",
    "autotune",
    "inference",
    "training",
    "runs",
    "probes",
    "reports",
    "cli",
):
    MAY_IMPORT[upper] = set(MAY_IMPORT)
MAY_IMPORT["support"] = set()

# Model.save is public, and the writing is done by the package that knows the format.
# formats.export is public too, and runs the model to score what it rounds.
EXCEPTIONS = {
    ("ane_train.model.model", "ane_train.formats"),
    ("ane_train.formats.exports.exporting", "ane_train.runs.scoring.exported_run"),
}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """Wherever they stand: in a function, or only for the type checker."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return {name for name in found if name.startswith("ane_train.") and (module, name) not in EXCEPTIONS}


def package_of(module):
    return [*module.split("."), ""][1]


def test_every_package_has_its_place():
    entries = {"", "__main__", "train"}
    assert {package_of(module) for module in MODULES} <= {*MAY_IMPORT, *PLUMBING, *entries}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    modules = [module for module in MODULES if package_of(module) == package]
    allowed = {package, *MAY_IMPORT[package], *PLUMBING}
    assert modules
    assert [(m, name) for m in modules for name in imports_of(m) if package_of(name) not in allowed] == []


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()
