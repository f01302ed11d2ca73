"""`ane-train generate`"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterable

from ane_train.cli.flags import add_option_flags, given_options
from ane_train.cli.terminal import printable
from ane_train.errors import Error
from ane_train.inference import Generator
from ane_train.inference.generator import DEFAULT_TOKENS, DEVICE_OPTIONS, PREFILL, REQUEST

logger = logging.getLogger("ane_train")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    add(
        "--prompt",
        required=True,
        metavar="TEXT",
        help="the user's turn, or with --no-chat the text to continue",
    )
    add("--system", metavar="TEXT", help="a system turn before the prompt")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the prompt in the model's chat template (default: if it has one)",
    )
    add("--max-tokens", type=int, metavar="N", help=f"most tokens to write (default: {DEFAULT_TOKENS})")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    add(
        "--temperature", type=float, default=0.0, metavar="T", help="0 takes the likeliest token (default: 0)"
    )
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="draw from the likeliest tokens that add up to P",
    )
    add("--seed", dest="sampling_seed", type=int, metavar="N", help="makes the draws repeatable")
    add("--prefill", default="device", metavar=PREFILL.metavar, help="gpu runs the prompt with MLX")
    add("--tokenizer", metavar="SOURCE", help="use this one, not the model's")
    add("--adapter", metavar="FOLDER", help="a PEFT adapter to apply")
    add_option_flags(parser, ("model", *DEVICE_OPTIONS))


def run(arguments: argparse.Namespace) -> int:
    setup = given_options(arguments)
    if "model" not in setup:
        raise Error("--model is needed: a run folder, a Hugging Face id, a folder or a file")
    given = vars(arguments) | {"seed": arguments.sampling_seed}
    with Generator(prefill=arguments.prefill, **setup) as generator:
        logger.info("device: %s", generator.device.description)
        if not generator.model.pretrained:
            logger.warning("%s has random weights, so its text means nothing", generator.model.name)
        _write(generator.stream(arguments.prompt, **{name: given[name] for name in REQUEST}))
    return 0


def _write(pieces: Iterable[str]) -> None:
    """A file or a pipe gets the exact text; a terminal is shown control characters, and never obeys them."""
    encoding, on_terminal = sys.stdout.encoding or "utf-8", sys.stdout.isatty()
    for piece in pieces:
        shown = printable(piece) if on_terminal else piece
        print(shown.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    print(flush=True)
