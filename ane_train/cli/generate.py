"""`ane-train generate`"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ane_train.cli.flags import NO_MODEL, add_option_flags, given_options
from ane_train.cli.terminal import say_json, write_stream
from ane_train.data import Tokenizer
from ane_train.data.prompts import FilePrompt, read_prompts
from ane_train.data.rules import parse_columns
from ane_train.errors import Error
from ane_train.inference import Generator
from ane_train.inference.generator import PREFILL, PromptError, for_each, reply_text, require_tokenizer
from ane_train.inference.text import encode_prompt
from ane_train.options import GENERATOR_OPTIONS, REQUEST_FIELDS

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
        help="which key or column of --prompts holds the prompt, as in prompt=question",
    )
    add_generator_flags(parser, REQUEST_FIELDS)


def add_generator_flags(
    parser: argparse.ArgumentParser, names: Iterable[str], defaults: Mapping[str, str] | None = None
) -> None:
    """Those of a Generator but for `--model`, and these of a request."""
    add_option_flags(parser, names, REQUEST_FIELDS, REQUEST, defaults=defaults)
    group = parser.add_argument_group("model")
    group.add_argument("--adapter", metavar="FOLDER", help="a PEFT or mlx-lm adapter to apply")
    group.add_argument(
        "--tokenizer",
        metavar="SOURCE",
        help="a tokenizer's file, folder or Hugging Face id (default: the model's)",
    )
    add_option_flags(parser, ["quantize"], group=group)
    group.add_argument(
        "--prefill",
        default="device",
        metavar=PREFILL.metavar,
        help="gpu reads the prompt on the GPU, with MLX (default: device)",
    )
    add_option_flags(parser, [name for name in GENERATOR_OPTIONS if name != "quantize"])


def open_generator(arguments: argparse.Namespace) -> Generator:
    setup = given_options(arguments)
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
    prompts = read_prompts(path, parse_columns(arguments.prompt_columns))
    with open_generator(arguments) as generator:
        try:
            for prompt, text in zip(prompts, _answers(generator, prompts, request), strict=True):
                own = {"expected" if key == "completion" else key: v for key, v in prompt.record.items()}
                say_json(own | {"completion": text})
        except PromptError as error:
            raise Error(f"{path}, {prompts[error.index].place}: {error.cause}") from None
    return 0


def _answers(generator: Generator, prompts: list[FilePrompt], request: dict[str, Any]) -> Iterator[str]:
    tokenizer = require_tokenizer(generator.model, generator.tokenizer)
    chat, system = request.pop("chat", None), request.pop("system", None)
    encoded = for_each(prompts, lambda _, prompt: _encode(tokenizer, prompt, chat, system))
    for ids, tokens in zip(encoded, generator.tokens_many(encoded, **request), strict=True):
        yield reply_text(tokenizer, ids, tokens, request.get("stop", ()))


def _encode(tokenizer: Tokenizer, each: FilePrompt, chat: bool | None, system: str | None) -> list[int]:
    """A record's own system turn wins over the flag's."""
    if not isinstance(each.prompt, str):
        has_own = each.prompt[0]["role"] == "system"
        return encode_prompt(tokenizer, each.prompt, chat, None if has_own else system, each.tools)
    if each.system and (chat is False or not tokenizer.has_chat_template):
        return encode_prompt(tokenizer, f"{each.system}\n\n{each.prompt}", chat, None)  # as in training
    return encode_prompt(tokenizer, each.prompt, chat, each.system or system)
