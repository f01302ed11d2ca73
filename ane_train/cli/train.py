"""`ane-train train`"""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial

from ane_train.cli.bar import Bar
from ane_train.cli.flags import add_option_flags, default_text, given_options
from ane_train.options import FIELDS, Options
from ane_train.parallel.launch import LIBRARY_PATH, LibraryPathError
from ane_train.parallel.mpi import JobFailedError, launched_ranks
from ane_train.parallel.ranks import Ranks
from ane_train.runs.callbacks import Callback
from ane_train.runs.commands import folder_of, train
from ane_train.runs.restart import RestartNeeded, restart, timing_of_command
from ane_train.runs.settings.settling import FINE_TUNE_LR, Command
from ane_train.runs.showing.lines import Lines
from ane_train.runs.showing.reporters import REPORTERS
from ane_train.support import shell
from ane_train.support.terminal import is_terminal, one_line, say

log = logging.getLogger("ane_train")

EXIT_CODES = {"interrupted": 128 + signal.SIGINT, "terminated": 128 + signal.SIGTERM}

DESCRIPTION = """\
Train a model. A preset, such as tiny, is a built-in shape with random weights.
To teach a pretrained model your examples, `finetune` has better defaults.

  ane-train train --model tiny --data book.txt --steps 1000 --out run
"""
TERMS = """
A row is one sequence of tokens. A step is one forward and backward pass over
a batch of rows. Ctrl-C saves and stops, and --resume goes on."""
MAIN_OPTIONS = "model data eval_data out resume epochs steps lr batch_size seq_len lora_rank"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = "%(prog)s --model SOURCE [options]", DESCRIPTION + TERMS
    rates = f"{default_text(FIELDS['lr'])}; {FINE_TUNE_LR:g} to train every weight of a pretrained model"
    add_training_flags(parser, {"lr": rates})


def add_training_flags(parser: argparse.ArgumentParser, defaults: Mapping[str, str]) -> None:
    first = MAIN_OPTIONS.split()
    add_option_flags(parser, first, group=parser, defaults=defaults)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options; flags win over it")
    add_option_flags(parser, [name for name in FIELDS if name not in first], defaults=defaults)


def run(arguments: argparse.Namespace, command: Command = Command.TRAIN) -> int:
    timing = timing_of_command()
    try:
        with launched_ranks() as ranks, ExitStack() as stack:
            asked = Options.from_keywords(**given_options(arguments))

            def announce(line: str) -> None:
                if ranks.rank == 0 and not timing.restarted:
                    say(one_line(line))

            watchers = partial(callbacks_for, ranks=ranks, stack=stack)
            _, report = train(asked.giving(out=folder_of(asked)), ranks, timing, announce, watchers, command)
    except RestartNeeded as needed:
        restart(needed.folder, timing)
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
    if ranks.size > 1 or not is_terminal():
        if options.dashboard and ranks.size > 1:
            log.warning(
                f"under mpirun, watch with `{shell.command('dashboard', str(options.out))}` elsewhere"
            )
        return [*reporters, Lines()]
    if not options.dashboard:
        return [*reporters, Bar()]
    from ane_train.cli.dashboard.screen import Dashboard

    return [*reporters, stack.enter_context(closing(Dashboard()))]
