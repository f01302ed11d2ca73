import shutil
import sys

import pytest
from support.toolchain import ROOT, require_fetched, run


def test_actionlint_accepts_the_workflows():
    workflows = sorted((ROOT / ".github/workflows").glob("*.yml"))
    assert workflows
    assert run(shutil.which("actionlint") or require_fetched("actionlint/bin/actionlint"), *workflows) == ""


@pytest.mark.parametrize(
    ("platform", "wheel"), [("macos", "cp311-macosx_arm64"), ("linux", "cp311-manylinux_")]
)
def test_cibuildwheel_accepts_its_settings(platform, wheel):
    wheels = run(
        sys.executable, "-m", "cibuildwheel", "--platform", platform, "--print-build-identifiers", ROOT
    )
    assert wheel in wheels
    assert "musllinux" not in wheels
    assert "macosx_x86_64" not in wheels
