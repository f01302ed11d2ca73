"""`ane-train COMMAND`: finds the command, and turns errors into messages and exit codes."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ane_train.support import shell
from ane_train.support.errors import Error
from ane_train.support.flag_words import naming_flags
from ane_train.support.interrupts import held_for_imports
from ane_train.support.terminal import showing_notices
from ane_train.support.version import __version__
from ane_train.support.wording import printable, suggestion

# Each is the module ane_train.cli.<name>, with `add_arguments(parser)` and `run(arguments) -> exit code`.
# It is imported only when it runs.
COMMANDS = {
    "finetune": "teach a pretrained model your examples (start here)",
    "train": "train a model from scratch, or with your own settings",
    "eval": "score a model on some data",
    "generate": "answer a prompt, or a file of prompts",
    "chat": "talk to a model",
    "predict": "give each text of a file its class or its number",
    "embed": "turn each text of a file into a vector",
    "export": "write a model for transformers, mlx-lm, Ollama and others",
    "dashboard": "watch a run, or look at one that has ended",
    "doctor": "check this machine's Neural Engine",
    "inspect": "estimate the memory and the speed of a run",
}


@naming_flags()
def main(argv: Sequence[str] | None = None) -> int:
    if sys.stderr is None:  # it was closed, and the next file to be opened would take its place
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (it lasts as long as the process)
    if sys.stdout is None:
        return _fail(f"standard output is closed; to see nothing of it, send it to {os.devnull}")
    try:
        with showing_notices():
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; close other programs, or use a smaller --batch-size, --seq-len or model")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under redirected output
        return _fail(str(error))


def _fail(message: str) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return 1


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        print(f"ane_train {__version__}")
        return 0
    if name not in COMMANDS:
        hint = suggestion(name, COMMANDS) or f"; the commands are {', '.join(COMMANDS)}"
        raise Error(f"there is no command {name}{hint}")
    with held_for_imports(), _without_collecting():
        from ane_train.cli.flags import Parser
        from ane_train.support.allowances import allowing

        command = importlib.import_module(f"ane_train.cli.{name}")
    parser = Parser(prog=shell.command(name))
    command.add_arguments(parser)
    arguments = parser.parse_strictly(argv[1:])
    with allowing(getattr(arguments, "allow", ())):
        return int(command.run(arguments))


@contextmanager
def _without_collecting() -> Iterator[None]:
    """For a command's imports. They leave no garbage, and searching them for it would slow the start."""
    if "numpy" in sys.modules:  # Another program has called `main`, and its objects are its own.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: {shell.command('COMMAND')} [options]\n\n"
        "Train language models on the Apple Neural Engine.\n\n"
        f"{commands}\n\n`{shell.command('COMMAND', '--help')}` lists a command's options."
    )
