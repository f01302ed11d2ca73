"""`ane-train predict`"""

from __future__ import annotations

import argparse

from ane_train.cli.text_flags import add_text_flags, model_and_options
from ane_train.runs.prediction import answers
from ane_train.support.terminal import say_json

DESCRIPTION = """\
Give each text its class or its number. Every record is printed as a line of
JSON, with "prediction" and, for classes, "probabilities".

  ane-train predict --model run --data new.csv > answers.jsonl"""
HELPS = {
    "model": "a classifier, a reranker or a reward model: a run, a folder or a Hugging Face id",
    "columns": "which keys or columns hold the texts, as in text=message",
}
DEFAULTS = {"columns": "the run's, or else the usual keys", "seq_len": "as many as the model takes"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = DESCRIPTION
    add_text_flags(parser, HELPS, DEFAULTS)


def run(arguments: argparse.Namespace) -> int:
    model, asked = model_and_options(arguments)
    for answer in answers(model, asked):
        say_json(answer)
    return 0
