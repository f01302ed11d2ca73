"""Jobs of two ranks on this machine. ANE_TRAIN_TEST_MPIRUN names another launcher, with its flags."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import runs
from support.toolchain import MISSING_TOOL

import ane_train

MPIRUN = shlex.split(os.environ.get("ANE_TRAIN_TEST_MPIRUN", "mpirun"))
needs_mpi = pytest.mark.skipif(
    not (shutil.which(MPIRUN[0]) and importlib.util.find_spec("mpi4py")),
    reason=f"{MISSING_TOOL}: mpirun or mpi4py",
)


def start(first, second=None, program=("-m", "ane_train"), env=()):
    """Each rank gets its own arguments, as it may on a machine of its own."""
    ranks = [["-n", "1", sys.executable, *program, *map(str, flags)] for flags in (first, second or first)]
    environment = os.environ | {"PYTHONPATH": str(Path(ane_train.__file__).parent.parent)} | dict(env)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([*MPIRUN, *ranks[0], ":", *ranks[1]], text=True, env=environment, **streams)


def run(first, second=None, **settings):
    return runs.finish(start(first, second, **settings))


def run_script(path, source, *arguments):
    """Gives the exit code and the output of `source`, which finds its Ranks in `ranks`."""
    body = "".join(f"    {line}\n" for line in source.splitlines())
    path.write_text(PRELUDE + body)
    return run(arguments, program=[str(path)])


PRELUDE = """
import os, sys, time
import numpy as np
import ane_train
from ane_train.parallel import launch
from ane_train.parallel import mpi

try:
    launch.launched_mpi()
except launch.LibraryPathError as error:
    os.execve(sys.executable, sys.orig_argv, os.environ | {launch.LIBRARY_PATH: error.search_path})

with mpi.launched_ranks() as ranks:
"""
