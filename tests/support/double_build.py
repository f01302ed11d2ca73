"""Builds the framework double and a Linux `_ane`, once for each state of their sources."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
BRIDGE = ROOT / "csrc" / "ane"
DOUBLE = ROOT / "tests" / "double"
GNUSTEP = Path("/usr/include/GNUstep")

FLAGS = ["-fPIC", "-Wall", "-Wextra", "-Werror"]
SANITIZE = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
OBJECTIVE_C = ["-x", "objective-c", "-std=gnu11", "-fobjc-exceptions", "-fexceptions"]


@functools.cache
def missing_tool():
    if not (GNUSTEP / "Foundation").is_dir():
        return "GNUstep is missing (Debian: libgnustep-base-dev)"
    if not (
        shutil.which("gcc") and shutil.which("g++") and Path(gcc_says("-print-prog-name=cc1obj")).is_file()
    ):
        return "GCC for C++ and Objective-C is missing (Debian: g++ gobjc)"
    return None


def gcc_says(option):
    return subprocess.run(["gcc", option], capture_output=True, text=True, check=True).stdout.strip()


def sanitizer_environment():
    """For a Python that builds and loads the sanitized double. LeakSanitizer would report Python itself."""
    return {
        "ANE_DOUBLE_SANITIZE": "1",
        "LD_PRELOAD": " ".join(
            gcc_says(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
        ),
        "ASAN_OPTIONS": "detect_leaks=0",
        "NSZombieEnabled": "YES",
        "CRASH_ON_ZOMBIE": "YES",
    }


@functools.cache
def build(sanitize=False):
    """The folder that holds `_ane.so` and `libdouble.so`."""
    import pybind11

    flags = FLAGS + SANITIZE * sanitize
    digest = hashlib.sha256(repr((flags, sys.version, pybind11.__version__)).encode())
    for path in sorted(
        [*BRIDGE.iterdir(), BRIDGE.parent / "host/gil.h", *DOUBLE.glob("*.[hm]"), Path(__file__)]
    ):
        digest.update(path.read_bytes())
    folder = ROOT / "build" / "double" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "finished").exists():
            _build_bridge(folder, flags, [pybind11.get_include(), sysconfig.get_path("include")])
            _run(
                "gcc", "-shared", *flags, *OBJECTIVE_C, "-fconstant-string-class=NSConstantString",
                "-isystem", GNUSTEP, *sorted(DOUBLE.glob("*.m")), "-Wl,-Bsymbolic",
                "-lgnustep-base", "-lobjc", "-o", folder / "libdouble.so",
            )  # fmt: skip
            (folder / "finished").touch()
    return folder


def _build_bridge(folder, flags, includes):
    cxx = [
        "g++",
        "-std=c++17",
        "-fvisibility=hidden",
        f"-I{BRIDGE.parent}",
        *(f"-isystem{path}" for path in includes),
    ]
    objects = []
    for source in sorted([*BRIDGE.glob("*.cpp"), *BRIDGE.glob("*.mm")]):
        objects.append(folder / f"{source.stem}.o")
        # g++ miscompiles @catch, so the guard is built as plain Objective-C here.
        compiler = cxx if source.suffix == ".cpp" else ["gcc", *OBJECTIVE_C]
        _run(*compiler, *flags, "-c", source, "-o", objects[-1])
    _run("g++", "-shared", *flags, *objects, "-lobjc", "-o", folder / "_ane.so")


def _run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))}\n{result.stderr}")
