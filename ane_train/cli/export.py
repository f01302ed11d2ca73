"""`ane-train export`"""

from __future__ import annotations

import argparse

from ane_train import formats
from ane_train.cli.flags import add_option_flags
from ane_train.formats.exports.exporting import EXPORT_DTYPES, check_format, checked_target
from ane_train.formats.manifest import Manifest
from ane_train.model.quantized import BITS_OF
from ane_train.runs.process import exiting_on_signals
from ane_train.support.terminal import one_line, say

DESCRIPTION = """\
Write a model in a form that other programs load.

  ane-train export run --to my-model --format gguf --quantize int4

formats:
  hf          a whole model for transformers and mlx-lm
  gguf        a whole model for Ollama, LM Studio and llama.cpp
  peft, mlx   only the LoRA adapter, for PEFT or for mlx-lm
  llama2c     a whole model for llama2.c; llama2c-q8 is the same in 8 bits"""
QUANTIZE_HELP = "round the merged weights to about 4 or 8 bits, for mlx-lm or with --format gguf"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = "%(prog)s RUN --to FOLDER [options]", DESCRIPTION
    add = parser.add_argument
    add("source", metavar="RUN", help="a run folder, one of its checkpoints, or any other model")
    add("--to", required=True, metavar="FOLDER", help="where to write it")
    add(
        "--format",
        choices=formats.EXPORT_FORMATS,
        default="hf",
        metavar="NAME",
        help="one of the formats above (default: hf)",
    )
    add(
        "--dtype",
        choices=EXPORT_DTYPES,
        metavar="|".join(EXPORT_DTYPES),
        help="how the weights are stored; q8_0 is for gguf only (default: fp16 for gguf, or else fp32)",
    )
    add("--quantize", choices=list(BITS_OF), metavar="|".join(BITS_OF), help=QUANTIZE_HELP)
    helps = {
        "eval_data": "examples on which to score an export that rounds (default: the run's held-out ones)",
        "device": "where to score it",
    }
    add_option_flags(parser, ["eval_data", "device", "allow"], group=parser, helps=helps)


def run(arguments: argparse.Namespace) -> int:
    check_format(arguments.format, arguments.dtype, arguments.quantize)
    target = checked_target(arguments.to)
    model = formats.load(arguments.source)
    given = {name: value for name, value in vars(arguments).items() if name in ("eval_data", "device")}
    with exiting_on_signals():  # so that the files written so far are removed
        kept = formats.export(
            model, target, arguments.format, arguments.dtype, quantize=arguments.quantize, **given
        )
    size = sum((target / name).stat().st_size for name in Manifest.read(target).files)
    say(
        one_line(
            f"wrote {arguments.to} in the format {arguments.format}: {kept.weights}, {size / 1e6:,.1f} MB"
        )
    )
    if kept.is_rounded:
        say(f"it {kept}")
    return 0
