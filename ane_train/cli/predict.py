"""`ane-train predict`"""

from __future__ import annotations

import argparse

from ane_train.cli.flags import add_option_flags, given_options
from ane_train.options import Options
from ane_train.runs.loading.inputs import NO_MODEL
from ane_train.runs.prediction import OPTIONS, answers
from ane_train.support.errors import Error
from ane_train.support.terminal import say_json

DESCRIPTION = """\
Give each text its class or its number. Every record is printed as a line of
JSON, with "prediction" and, for classes, "probabilities".

  ane-train predict --model run --data new.csv > answers.jsonl"""
HELPS = {
    "model": "a classifier, a reranker or a reward model: a run, a folder or a Hugging Face id",
    "data": "files of records, or a text file with a text on each line",
    "columns": "which keys or columns hold the texts, as in text=message",
    "seq_len": "the most tokens of a text",
}
DEFAULTS = {
    "data": "",
    "columns": "the run's, or else the usual keys",
    "seq_len": "as many as the model takes",
    "batch_size": "about 1,024 tokens",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model SOURCE --data FILE [options]"
    parser.description = DESCRIPTION
    add_option_flags(parser, ["model", "data"], group=parser, helps=HELPS, defaults=DEFAULTS)
    add_option_flags(parser, OPTIONS.split(), helps=HELPS, defaults=DEFAULTS)


def run(arguments: argparse.Namespace) -> int:
    asked = Options.from_keywords(**given_options(arguments))
    if not asked.model:
        raise Error(NO_MODEL)
    if not asked.data:
        raise Error("--data is needed: a file of records, or one with a text on each line")
    for answer in answers(asked.model, asked):
        say_json(answer)
    return 0
