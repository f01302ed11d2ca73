"""`ane-train train`"""

from __future__ import annotations

import argparse
import json
import logging
import os
import signal
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NoReturn

import ane_train
from ane_train.cli import progress
from ane_train.cli.flags import add_option_flags, given_options
from ane_train.cli.terminal import one_line, say
from ane_train.errors import Error
from ane_train.parallel.launch import LIBRARY_PATH, LibraryPathError
from ane_train.parallel.mpi import JobFailedError, launched_ranks
from ane_train.parallel.ranks import Ranks
from ane_train.planning.options import Options
from ane_train.training.callbacks import Callback
from ane_train.training.loop import RestartNeeded, Timing
from ane_train.training.reporters import REPORTERS
from ane_train.training.run import folder_of, train

log = logging.getLogger("ane_train")

RESTART_VARIABLE = "ANE_TRAIN_RESTART"
EXIT_CODES = {"interrupted": 128 + signal.SIGINT, "terminated": 128 + signal.SIGTERM}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options; flags win over it")
    add_option_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    timing = _timing()
    try:
        with launched_ranks() as ranks, ExitStack() as stack:
            given = given_options(arguments)

            def announce(line: str) -> None:
                if ranks.rank == 0 and not timing.restarted:
                    say(one_line(line))

            report = train(given, ranks, timing, announce, partial(callbacks_for, ranks=ranks, stack=stack))
    except RestartNeeded:
        _restart(folder_of(given), timing)
    except LibraryPathError as error:
        os.execve(sys.executable, sys.orig_argv, os.environ | {LIBRARY_PATH: error.search_path})
    except JobFailedError:
        if ranks.rank == 0:
            raise
        return 1
    return EXIT_CODES.get(report["status"], 0)


def callbacks_for(options: Options, ranks: Ranks, stack: ExitStack) -> list[Callback]:
    """What shows and reports the run. It is called before anything is loaded, so it may refuse an option."""
    reporters = [REPORTERS[name]() for name in options.report_to]
    # What mpirun passes off as a terminal has neither the size nor the keys of the real one.
    if ranks.size > 1 or not progress.is_terminal():
        if options.dashboard and ranks.size > 1:
            log.warning("under mpirun, watch with `ane-train dashboard RUN` in another terminal")
        return [*reporters, progress.Lines()]
    if not options.dashboard:
        return [*reporters, progress.Bar()]
    from ane_train.cli.dashboard.screen import Dashboard

    return [*reporters, stack.enter_context(closing(Dashboard()))]


def _timing() -> Timing:
    if inherited := os.environ.pop(RESTART_VARIABLE, None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        began, counted = json.loads(inherited)
        return Timing(began, counted, restarted=True)
    return Timing.from_now()


def _restart(folder: str, timing: Timing) -> NoReturn:
    """The system counts compiles by process, and an exec starts the count again."""
    # -P keeps a checkout in the working directory from taking the place of the installed package.
    runs_from_here = Path(ane_train.__file__).resolve().parent.parent == Path.cwd().resolve()
    python = [sys.executable, *([] if runs_from_here else ["-P"])]
    environment = {**os.environ, RESTART_VARIABLE: json.dumps([timing.began, timing.counted])}
    sys.stdout.flush()
    sys.stderr.flush()
    # A Ctrl-C waits until the new process has done its imports, where it would give a traceback.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        os.execve(
            sys.executable, [*python, "-m", "ane_train", "train", "--resume", "--out", folder], environment
        )
    except OSError as error:
        raise Error(f"cannot restart Python ({error.strerror}); go on with --resume --out {folder}") from None
