"""The emulator's inner loops outside Python: NEON under qemu, and the local ones under the sanitizers."""

import subprocess
from pathlib import Path

import pytest
from support.toolchain import require_programs

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = [
    Path(__file__).with_name("emulator_loops.cpp"),
    CSRC / "host/parallel.cpp",
    *(path for path in sorted(CSRC.glob("emulator/*.cpp")) if path.name != "bindings.cpp"),
]


def build_and_run(folder, compiler, flags, runner=()):
    require_programs(compiler, *runner)
    warnings = ["-Wall", "-Wextra", "-Werror"]
    command = [
        compiler,
        "-std=c++17",
        "-pthread",
        *warnings,
        *flags,
        "-I",
        CSRC,
        *SOURCES,
        "-o",
        folder / "loops",
    ]
    subprocess.run(command, check=True)
    result = subprocess.run([*runner, folder / "loops"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_neon_gives_the_bits_of_the_portable_loops(tmp_path):
    output = build_and_run(tmp_path, "aarch64-linux-gnu-g++", ["-O2", "-static"], ["qemu-aarch64"])
    assert output.startswith("neon: 0 of ")


@pytest.mark.slow
def test_the_loops_are_clean_under_the_sanitizers(tmp_path):
    output = build_and_run(
        tmp_path, "g++", ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    )
    assert ": 0 of " in output
