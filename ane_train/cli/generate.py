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
from ane_train.inference.generator import PREFILL
from ane_train.options import GENERATOR_OPTIONS, REQUEST_FIELDS

logger = logging.getLogger("ane_train")

REQUEST = "request_"
"""Keeps the seed of the draws apart from that of `Options`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt and model").add_argument
    add(
        "--prompt",
        required=True,
        metavar="TEXT",
        help="the user's turn, or with --no-chat the text to continue",
    )
    add("--prefill", default="device", metavar=PREFILL.metavar, help="gpu runs the prompt with MLX")
    add("--tokenizer", metavar="SOURCE", help="use this one, not the model's")
    add("--adapter", metavar="FOLDER", help="a PEFT adapter to apply")
    add_option_flags(parser, REQUEST_FIELDS, REQUEST_FIELDS, prefix=REQUEST)
    add_option_flags(parser, ("model", *GENERATOR_OPTIONS))


def run(arguments: argparse.Namespace) -> int:
    setup = given_options(arguments)
    if "model" not in setup:
        raise Error("--model is needed: a run folder, a Hugging Face id, a folder or a file")
    request = {
        name.removeprefix(REQUEST): v for name, v in vars(arguments).items() if name.startswith(REQUEST)
    }
    with Generator(prefill=arguments.prefill, **setup) as generator:
        logger.info("device: %s", generator.device.description)
        if not generator.model.pretrained:
            logger.warning("%s has random weights, so its text means nothing", generator.model.name)
        _write(generator.stream(arguments.prompt, **request))
    return 0


def _write(pieces: Iterable[str]) -> None:
    """A file or a pipe gets the exact text; a terminal is shown control characters, and never obeys them."""
    encoding, on_terminal = sys.stdout.encoding or "utf-8", sys.stdout.isatty()
    for piece in pieces:
        shown = printable(piece) if on_terminal else piece
        print(shown.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    print(flush=True)
