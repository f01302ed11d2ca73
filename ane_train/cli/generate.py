"""`ane-train generate`"""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ane_train.cli.flags import add_option_flags, given_options
from ane_train.data.records.rules import Columns, parse_columns
from ane_train.data.tokens.prompts import encode_prompts, read_prompts
from ane_train.formats.run import folder as run_folder
from ane_train.inference import Generator
from ane_train.inference.generator import PREFILL, PromptError, reply_text, require_tokenizer
from ane_train.inference.request import (
    DEFAULT_TOKENS,
    REQUEST_FIELDS,
    Request,
    take_prompt_fields,
)
from ane_train.inference.text import usable_default
from ane_train.options import DEVICE_OPTIONS
from ane_train.runs.loading.inputs import NO_MODEL
from ane_train.support.errors import Error
from ane_train.support.terminal import say_json, write_stream

logger = logging.getLogger("ane_train")

DESCRIPTION = """\
Print a model's reply to a prompt, or to each prompt in a file.

  ane-train generate --model run --prompt 'Name three rivers.'"""
REQUEST = "request_"
"""Keeps the seed of the draws apart from that of `Options`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model SOURCE (--prompt TEXT | --prompts FILE) [options]"
    parser.description = DESCRIPTION
    add_option_flags(parser, ["model"], group=parser)
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--prompt", metavar="TEXT", help="your message, or with --no-chat the text to continue")
    either(
        "--prompts",
        metavar="FILE",
        help="a text file with a prompt on each line, or a file of examples; the replies are JSON Lines",
    )
    parser.add_argument(
        "--columns",
        dest="prompt_columns",
        nargs="+",
        action="extend",
        metavar="ROLE=NAME",
        help="which key or column of --prompts holds the prompt, as in prompt=question (default: the run's)",
    )
    add_generator_flags(parser, REQUEST_FIELDS)


def add_generator_flags(
    parser: argparse.ArgumentParser, names: Iterable[str], defaults: Mapping[str, str] | None = None
) -> None:
    """Adds the flags of a Generator but for `--model`, and those of a request that `names` lists."""
    add_option_flags(parser, names, REQUEST_FIELDS, REQUEST, defaults=defaults)
    group = parser.add_argument_group("model")
    group.add_argument("--adapter", metavar="FOLDER", help="a PEFT or mlx-lm adapter to apply")
    group.add_argument(
        "--tokenizer",
        metavar="SOURCE",
        help="a tokenizer's file, folder or Hugging Face id (default: the model's)",
    )
    add_option_flags(parser, ["quantize", "allow"], group=group)
    group.add_argument(
        "--prefill",
        default="device",
        metavar=PREFILL.metavar,
        help="gpu reads the prompt on the GPU, with MLX (default: device)",
    )
    add_option_flags(parser, DEVICE_OPTIONS)


def open_generator(arguments: argparse.Namespace) -> Generator:
    setup = given_options(arguments)
    setup.pop("allow", None)  # It holds for the whole command.
    if "model" not in setup:
        raise Error(NO_MODEL)
    generator = Generator(prefill=arguments.prefill, **setup)
    logger.info("device: %s", generator.device.description)
    if not generator.model.pretrained:
        logger.warning("%s has random weights, so its text means nothing", generator.model.name)
    return generator


def given_request(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix(REQUEST): v for name, v in vars(arguments).items() if name.startswith(REQUEST)}


def run(arguments: argparse.Namespace) -> int:
    request = given_request(arguments)
    if arguments.prompts is None:
        if arguments.prompt_columns:
            raise Error("--columns says how to read the file of --prompts, and there is none")
        with open_generator(arguments) as generator:
            write_stream(generator.stream(arguments.prompt, **request))
        return 0
    path = Path(arguments.prompts).expanduser()
    prompts = read_prompts(path, parse_columns(arguments.prompt_columns), _run_columns(arguments))
    with open_generator(arguments) as generator:
        tokenizer = require_tokenizer(generator.model, generator.tokenizer)
        asked = Request(**take_prompt_fields(request))
        default = usable_default(tokenizer, asked.chat, generator.model.lineage.system_prompt)
        system = default if asked.system is None else asked.system
        encoded = encode_prompts(
            prompts, str(path), tokenizer, asked.chat, system, asked.tools, asked.all_template_args()
        )
        limit, cut_off = request.get("max_tokens") or DEFAULT_TOKENS, 0
        try:
            replies = generator.tokens_many(encoded, **request)
            for prompt, ids, tokens in zip(prompts, encoded, replies, strict=True):
                text = reply_text(tokenizer, ids, tokens, request.get("stop", ()))
                say_json(prompt.answered(text))
                cut_off += len(tokens) >= limit
        except PromptError as error:
            raise Error(f"{path}, {prompts[error.index].place}: {error.cause}") from None
    if cut_off:
        logger.warning(f"{cut_off:,} of {len(prompts):,} replies were cut off at --max-tokens {limit}")
    return 0


def _run_columns(arguments: argparse.Namespace) -> Columns:
    """Gives the --columns that the model was trained with, if it is a run."""
    source = os.path.expanduser(getattr(arguments, "model", ""))
    if not source or not run_folder.is_run_folder(source):
        return ()
    return parse_columns(run_folder.run_of(source).description().options.get("columns"))
