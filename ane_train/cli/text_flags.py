"""The flags of `embed` and `predict`, which both run the texts of a file through a model."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from ane_train.cli.flags import add_option_flags, given_options
from ane_train.options import Options
from ane_train.runs.loading.inputs import NO_MODEL
from ane_train.runs.pooled_outputs import READING_OPTIONS
from ane_train.support.errors import Error

HELPS = {
    "data": "files of records, or a text file with a text on each line",
    "seq_len": "the most tokens of a text",
}
DEFAULTS = {"data": "", "batch_size": "about 1,024 tokens"}


def add_text_flags(
    parser: argparse.ArgumentParser, helps: Mapping[str, str], defaults: Mapping[str, str]
) -> None:
    """Adds the flags, with what the command words in its own way."""
    parser.usage = "%(prog)s --model SOURCE --data FILE [options]"
    helps, defaults = {**HELPS, **helps}, {**DEFAULTS, **defaults}
    add_option_flags(parser, ["model", "data"], group=parser, helps=helps, defaults=defaults)
    add_option_flags(parser, ["columns", *READING_OPTIONS], helps=helps, defaults=defaults)


def model_and_options(arguments: argparse.Namespace) -> tuple[str, Options]:
    """Gives the model's name and all the options, once they are sure to name some data."""
    asked = Options.from_keywords(**given_options(arguments))
    if not asked.model:
        raise Error(NO_MODEL)
    if not asked.data:
        raise Error("--data is needed: a file of records, or one with a text on each line")
    return asked.model, asked
