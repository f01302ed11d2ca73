"""`ane-train export`"""

from __future__ import annotations

import argparse

from ane_train import formats
from ane_train.cli.terminal import one_line, say
from ane_train.formats.exporting import EXPORT_DTYPES, check_format, checked_target
from ane_train.runs.process import exiting_on_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN", help="a run folder, one of its checkpoints, or any other model"
    )
    parser.add_argument("--to", required=True, metavar="FOLDER", help="where to write it")
    parser.add_argument(
        "--format",
        choices=formats.EXPORT_FORMATS,
        default="hf",
        help="hf, the default, is a transformers folder with any adapter merged; "
        "gguf is for llama.cpp, Ollama and LM Studio",
    )
    parser.add_argument(
        "--dtype",
        choices=EXPORT_DTYPES,
        help="the weights' number type: fp32 by default, and fp16 for gguf, which alone has q8_0",
    )


def run(arguments: argparse.Namespace) -> int:
    check_format(arguments.format, arguments.dtype)
    checked_target(arguments.to)
    model = formats.load(arguments.source)
    with exiting_on_signals():  # so that the files written so far are removed
        formats.export(model, arguments.to, arguments.format, arguments.dtype)
    say(one_line(f"wrote {arguments.to} in the format {arguments.format}"))
    return 0
