"""Builds the package with other compilers, and tests the result. See docs/internals/building.md."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = Path(os.environ.get("ANE_TRAIN_TOOLCHAIN", ROOT / ".toolchain")).resolve()
MISSING_TOOL = "a tool is missing"


def missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}; with CI=true every tool must be there", pytrace=False)
    pytest.skip(f"{MISSING_TOOL}: {reason}")


def left_out_line(skipped):
    """Sums up the tests, each with its reason, that were skipped for want of a tool."""
    tests = [Path(test.partition("::")[0]) for test, reason in skipped if MISSING_TOOL in reason]
    if not tests:
        return None
    folders = Counter(next(part for part in test.parts if part != "tests") for test in tests)
    where = ", ".join(f"{count} in {folder}" for folder, count in folders.most_common())
    return f"{len(tests)} tests ({where}) were left out for want of tools; scripts/system-tools installs them"


def require_programs(*names):
    for name in names:
        if shutil.which(name) is None:
            missing(f"{name} is not installed")


def require_fetched(name):
    if not (TOOLCHAIN / name).exists():
        missing(f"{TOOLCHAIN / name} is missing")
    return TOOLCHAIN / name


def run(*command, cwd=None, **variables):
    """The command's standard output. It sees no PYTHONPATH but one in `variables`."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"{command} failed:\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout


def copy_sources(folder):
    """What a build needs, without the products of other builds."""
    for name in ("ane_train", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


def write_driver(path, compiler, compile_flags, link_flags):
    """A compiler that adds flags of its own, and drops those that describe this machine's Python."""
    path.write_text(f"""#!/usr/bin/env bash
arguments=()
for argument; do
    case $argument in
        -I*/include/python3* | -L* | -Wl,-rpath* | -Wl,--rpath* | -march=* | -mtune=* | -fcf-protection*) ;;
        *) arguments+=("$argument") ;;
    esac
done
if [[ " $* " == *" -c "* ]]; then
    exec {shlex.join(compiler)} "${{arguments[@]}}" {shlex.join(map(str, compile_flags))}
fi
exec {shlex.join(compiler)} "${{arguments[@]}}" {shlex.join(map(str, link_flags))}
""")
    path.chmod(0o755)


def build_in_place(folder, compiler, compile_flags, link_flags, **variables):
    """Runs setup.py on a copy of the sources, with warnings as errors. Objects go to folder/objects."""
    copy_sources(folder)
    driver = folder / "driver"
    write_driver(driver, compiler, compile_flags, link_flags)
    tools = dict.fromkeys(["CC", "CXX", "LDSHARED", "LDCXXSHARED"], driver)
    command = [sys.executable, "setup.py", "build_ext", "--inplace", "--build-temp", "objects"]
    run(*command, cwd=folder, ANE_TRAIN_WERROR=1, **tools, **variables)


def native_attribute(python, name, **variables):
    script = f"from ane_train.support import native; print(native.{name})"
    return run(*python, "-P", "-c", script, **variables).strip()


def run_tests(python, arguments, **variables):
    """Paths are relative to tests/. Pytest itself fails if nothing is selected."""
    command = [*python, "-P", "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *arguments]
    run(*command, cwd=ROOT / "tests", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **variables)
