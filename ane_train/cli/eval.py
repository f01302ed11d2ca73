"""`ane-train eval`"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ane_train import formats
from ane_train.cli.flags import add_option_flags, given_options
from ane_train.cli.terminal import one_line, say
from ane_train.data import Batch
from ane_train.errors import Error
from ane_train.formats import run_folder
from ane_train.model import Model
from ane_train.options import Options, checked
from ane_train.runs import inputs
from ane_train.runs.validation import total_loss
from ane_train.training import Evaluator

OPTIONS = (
    "model tokenizer columns mask_prompt pack batch_size seq_len seed adapter quantize "
    "device chip plan weights activation"
)
INHERITED = ("seq_len", "batch_size", "mask_prompt", "pack")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        default=argparse.SUPPRESS,
        help="files or a folder, all of which count; for a run folder, its held-out split if not given",
    )
    parser.add_argument("--eval-batches", dest="limit", type=int, metavar="N", help="stop after N batches")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_option_flags(parser, OPTIONS.split())


def run(arguments: argparse.Namespace) -> int:
    given = inputs.anchored(given_options(arguments))
    if "model" not in given:
        raise Error("--model is needed: a run folder, a Hugging Face id, a folder or a file")
    source, is_run = given["model"], run_folder.is_run_folder(given["model"])
    if not is_run and "data" not in given:
        raise Error(f"--data is needed, because {source} is no run folder with a held-out split")
    if arguments.limit == 0:
        raise Error("--eval-batches must be at least 1; leave it out to measure all the data")
    limit = sys.maxsize if arguments.limit is None else checked("eval_batches", arguments.limit)
    stored = run_folder.run_of(source).description().options if is_run else {}
    options = Options.from_keywords(**{name: stored[name] for name in INHERITED if name in stored} | given)

    model = formats.load(source, seed=options.seed)
    if options.adapter:
        formats.read_adapter(options.adapter, model)
    label, batches = _data(source, model, options, limit)
    with closing(Evaluator(model, options)) as evaluator:
        device = evaluator.device.description
        if not arguments.json:
            say(one_line(f"device: {device}"))
            say(one_line(f"data: {label}"))
        loss_sum, targets = total_loss(evaluator.evaluate, batches)
    if not targets:
        raise Error(f"there is nothing to measure in {label}")
    loss = loss_sum / targets
    if not loss < math.log(sys.float_info.max):
        raise Error(f"the loss of {source} is {loss}, so its weights have diverged")
    result: dict[str, Any] = {"loss": loss, "perplexity": math.exp(loss), "tokens": int(targets)}
    if arguments.json:
        say(json.dumps(result | {"model": source, "data": label, "device": device}))
    else:
        say("loss {loss:.4f}  perplexity {perplexity:.2f}  over {tokens:,} tokens".format(**result))
    return 0


def _data(source: str, model: Model, options: Options, limit: int) -> tuple[str, Iterator[Batch]]:
    if not options.data:
        if options.tokenizer:
            raise Error(
                "the held-out split is read with the run's own tokenizer; with --tokenizer, give --data"
            )
        dataset = inputs.held_out_data(source, options)
        if not dataset.validation_rows:
            raise Error(f"the run {source} has no held-out data; give --data")
        return f"the held-out part of {dataset.description}", dataset.validation_batches(
            options.batch_size, limit
        )
    files = formats.read_tokenizer(options.tokenizer) if options.tokenizer else model.tokenizer_files
    dataset = inputs.read_data(options.data, files, model.config, options, training=False)
    if dataset.tokenizer and not files and model.pretrained:
        raise Error(f"{source} has no tokenizer to read text with; give its own with --tokenizer")
    return dataset.description, itertools.islice(dataset.all_batches(options.batch_size), limit)
