"""`ane-train embed`"""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path

import numpy as np

from ane_train.cli.text_flags import add_text_flags, model_and_options
from ane_train.data.pooled.records import PooledRecord
from ane_train.formats.io import durable
from ane_train.runs.embedding import embed_with
from ane_train.runs.prediction import read_texts
from ane_train.support.errors import Error
from ane_train.support.terminal import say_json
from ane_train.support.wording import counted

DESCRIPTION = """\
Turn each text into a vector, pooled and normalised as the model says. Every
record is printed as a line of JSON, with "embedding".

  ane-train embed --model run --data texts.csv > vectors.jsonl"""
HELPS = {
    "model": "an embedding model: a run, a folder or a Hugging Face id",
    "columns": "which key or column holds the text, as in text=message",
}
DEFAULTS = {"columns": "the usual keys", "seq_len": "as many as the model is made for"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = DESCRIPTION
    add_text_flags(parser, HELPS, DEFAULTS)
    add = parser.add_argument
    add("--prompt", metavar="NAME", help="one of the model's prompts, such as query, to put before each text")
    add(
        "--to",
        metavar="FILE.npy",
        help="write the vectors to a new NumPy file instead, a row for each record",
    )


def run(arguments: argparse.Namespace) -> int:
    model, asked = model_and_options(arguments)
    path = None if arguments.to is None else _new_file(arguments.to)
    _, records = read_texts(asked, (), is_for_array=path is not None)
    texts = [_text_of(record) for record in records]
    vectors = embed_with(model, texts, arguments.prompt, asked, lambda index: records[index].place)
    if path:
        with durable.writing(path), durable.replacing(path) as partial, partial.open("wb") as file:
            np.save(file, vectors)
        logging.getLogger("ane_train").info("Wrote %s to %s", counted(len(vectors), "vector"), path)
        return 0
    for record, vector in zip(records, vectors, strict=True):
        say_json((record.fields or {}) | {"embedding": [float(str(number)) for number in vector]})
    return 0


def _new_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix != ".npy":
        raise Error(
            f"--to takes a name that ends in .npy, not {name!r:.80}; for JSON Lines, redirect the output"
        )
    if os.path.lexists(path):
        raise Error(f"{path} exists already; choose another name, or delete it first")
    if not path.parent.is_dir():
        raise Error(f"there is no folder {path.parent} to write {path.name} in")
    return path


def _text_of(record: PooledRecord) -> str:
    if not isinstance(text := record.texts[0], str):
        keys = list(record.form.keys.values())
        raise Error(
            f"{record.place}: a vector is for one plain text, and this record has {' and '.join(keys)}; "
            f"say which key holds it, as in --columns text={keys[-1]}"
        )
    return text
