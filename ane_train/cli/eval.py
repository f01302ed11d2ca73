"""`ane-train eval`"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import math
import os
import sys
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ane_train import formats
from ane_train.cli.flags import NO_MODEL, add_option_flags, default_text, given_options
from ane_train.cli.terminal import one_line, say
from ane_train.data import Dataset
from ane_train.data.dataset import Exchange
from ane_train.data.notes import counted, summarise
from ane_train.data.summary import shortened
from ane_train.errors import Error
from ane_train.formats import run_folder
from ane_train.formats.run_folder import REFERENCE
from ane_train.formats.run_reference import read_reference
from ane_train.inference import Generator
from ane_train.inference.exact_match import find_misses
from ane_train.long_phases import Phase
from ane_train.model import Model
from ane_train.options import FIELDS, GENERATOR_OPTIONS, Options, checked
from ane_train.runs import inputs, preferences
from ane_train.runs.validation import add_up
from ane_train.training import Evaluator

log = logging.getLogger("ane_train")

DESCRIPTION = """\
Print a model's loss and perplexity on some data. For both, lower is better.

  ane-train eval --model run --data test.jsonl --exact-match"""
INPUT_OPTIONS = "tokenizer adapter quantize columns mask_prompt pack seq_len batch_size loss beta seed"
DEVICE_OPTIONS = "device chip arithmetic plan weights activation avoid"
HELPS = {
    "adapter": "a PEFT or mlx-lm adapter to apply",
    "mask_prompt": "score only the replies, and not the prompts",
    "seq_len": "tokens in a row, which is one sequence that the model reads",
    "loss": "sft scores the replies, while dpo and orpo score pairs of a chosen and a rejected reply",
    "seed": "the seed of a preset's random weights",
}
INHERITED = ("seq_len", "batch_size", "mask_prompt", "pack", "columns")
MISSES_SHOWN = 5
OF_TOKENS = "loss {loss:.4f}  perplexity {perplexity:.2f}  over {size}"
OF_PAIRS = (
    "{name} loss {loss:.4f}  reward margin {reward_margin:.3f}  accuracy {reward_accuracy:.1%}  "
    "perplexity of the chosen {perplexity:.2f}  over {size}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = "%(prog)s --model SOURCE [--data PATH] [options]", DESCRIPTION
    add_option_flags(parser, ["model"], group=parser)
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        default=argparse.SUPPRESS,
        help="files, or a folder, whose test files are left out (default: the data that the run held out)",
    )
    add("--exact-match", action="store_true", help="also generate each reply, and count those exactly right")
    add("--eval-batches", dest="limit", type=int, metavar="N", help="stop after N batches (default: all)")
    add("--json", action="store_true", help="print the results as one JSON object")
    defaults = {
        name: f"the run's, or else {default_text(FIELDS[name])}" for name in (*INHERITED, "loss", "beta")
    }
    defaults |= {"tokenizer": "the model's", "columns": "the run's, or else the usual keys"}
    group = parser.add_argument_group("model and data")
    add_option_flags(parser, INPUT_OPTIONS.split(), group=group, helps=HELPS, defaults=defaults)
    add_option_flags(parser, DEVICE_OPTIONS.split())


def run(arguments: argparse.Namespace) -> int:
    given = inputs.anchored(given_options(arguments))
    if "model" not in given:
        raise Error(NO_MODEL)
    source, is_run = given["model"], run_folder.is_run_folder(given["model"])
    if not is_run and "data" not in given:
        raise Error(f"--data is needed, because {source} is no run folder with a held-out split")
    if arguments.limit == 0:
        raise Error("--eval-batches must be at least 1; leave it out to measure all the data")
    limit = sys.maxsize if arguments.limit is None else checked("eval_batches", arguments.limit)
    stored = run_folder.run_of(source).description().options if is_run else {}
    options = Options.from_keywords(**{name: stored[name] for name in INHERITED if name in stored} | given)
    if stored.get("loss") == "sft" and "loss" not in given:
        options = options.replace(loss="sft")

    model = formats.load(source, seed=options.seed)
    if options.adapter:
        formats.read_adapter(options.adapter, model)
    held_out = not options.data
    dataset = _held_out_data(source, options) if held_out else _given_data(source, model, options, given)
    if dataset.paired:
        options, dataset = _for_pairs(source, model, options, dataset, stored, given)
    options = preferences.with_loss(options, given, dataset)
    label = _describe_held_out(dataset) if held_out else dataset.description
    if held_out:
        batches = dataset.validation_batches(options.batch_size, limit)
    else:
        batches = itertools.islice(dataset.all_batches(options.batch_size), limit)
    if arguments.exact_match and not next(dataset.exchanges(held_out), None):
        raise Error(f"--exact-match needs prompts with replies, and there are none in {label}")
    with closing(Evaluator(model, options)) as evaluator, evaluator.evaluating():
        device = evaluator.device.description
        if not arguments.json:
            say(one_line(f"device: {device}"))
            say(one_line(f"data: {label}"))
        parts, targets, examples = [], 0, 0
        for batch in Phase("Evaluating", unit="batches").over(batches):
            parts.append(evaluator.measure(batch))
            targets, examples = targets + batch.targets, examples + batch.examples
    sums, count = add_up(parts)
    if not count:
        raise Error(f"there is nothing to measure in {label}")
    result: dict[str, Any] = {name: total / count for name, total in sums.items()}
    if not (loss := result.get("chosen_loss", result["loss"])) < math.log(sys.float_info.max):
        raise Error(f"the loss of {source} is {loss}, so its weights have diverged")
    result |= {"perplexity": math.exp(loss), "tokens": targets} | ({"pairs": count} if dataset.paired else {})
    if not arguments.json:
        form, size = (
            (OF_PAIRS, counted(count, "pair")) if dataset.paired else (OF_TOKENS, counted(targets, "token"))
        )
        say(form.format(name=options.loss.upper(), size=size, **result))
    if arguments.exact_match:
        exchanges = itertools.islice(
            dataset.exchanges(held_out), None if arguments.limit is None else examples
        )
        result |= _exact_match(model, options, dataset, exchanges, show=not arguments.json)
    if arguments.json:
        say(json.dumps(result | {"model": source, "data": label, "device": device}))
    return 0


def _for_pairs(
    source: str,
    model: Model,
    options: Options,
    dataset: Dataset,
    stored: dict[str, Any],
    given: dict[str, Any],
) -> tuple[Options, Dataset]:
    """With a run's own loss, and with DPO's reference if only the run has it."""
    if options.loss == "sft":
        raise Error(
            "the held-out split is of pairs; to measure only chosen replies with --loss sft, give --data"
        )
    own = {name: stored[name] for name in ("loss", "beta") if name in stored and name not in given}
    options = options.replace(**own)
    if options.loss == "orpo" or model.adapter:
        return options, dataset
    if options.data or stored.get("loss") != "dpo":
        raise Error(
            f"DPO's loss needs a reference, and {source} has no adapter to turn off. --loss orpo ranks the "
            "replies by their own probabilities, and --loss sft measures the chosen ones"
        )
    return options, replace(dataset, reference=read_reference(run_folder.run_of(source).path / REFERENCE))


def _exact_match(
    model: Model, options: Options, dataset: Dataset, exchanges: Iterable[Exchange], show: bool
) -> dict[str, Any]:
    assert dataset.tokenizer
    model.tokenizer_files = dataset.tokenizer.files  # It stops where the data's replies do.
    with Generator(model, **{name: getattr(options, name) for name in GENERATOR_OPTIONS}) as generator:
        misses, tried = find_misses(generator, exchanges)
    share, shown = (tried - len(misses)) / tried, [asdict(miss) for miss in misses[:MISSES_SHOWN]]
    if show:
        replies = "reply" if tried == 1 else "replies"
        say(f"exact match {share:.1%}  {tried - len(misses):,} of {tried:,} {replies}")
        for number, miss in enumerate(shown, 1):
            say(f"miss {number} of {len(misses):,}")
            for name, text in miss.items():
                say(one_line(f"  {name:<11}{shortened(text)}"))
    return {"exact_match": share, "replies": tried, "misses": shown}


def _held_out_data(source: str, options: Options) -> Dataset:
    if options.tokenizer:
        raise Error("the held-out split is read with the run's own tokenizer; with --tokenizer, give --data")
    dataset = inputs.held_out_data(source, options)
    if not dataset.validation_rows:
        raise Error(f"the run {source} has no held-out data; give --data")
    return dataset


def _describe_held_out(dataset: Dataset) -> str:
    size = counted(dataset.summary.held_out_size, dataset.summary.unit)
    return f"the {size} held out from {summarise([os.path.basename(each) for each in dataset.sources])}"


def _given_data(source: str, model: Model, options: Options, given: Collection[str]) -> Dataset:
    """A run's columns are for data like its own. Data of another form is read by its usual keys."""
    files = formats.read_tokenizer(options.tokenizer) if options.tokenizer else model.tokenizer_files
    read = partial(inputs.read_data, options.data, files, model.config, training=False)
    try:
        dataset = read(options)
    except Error as misfit:
        if not options.columns or "columns" in given:
            raise
        try:
            dataset = read(options.replace(columns=()))
        except Error as error:
            raise Error(f"with the run's --columns: {misfit}\nand without them: {error}") from None
        log.warning(f"the data is read without the run's --columns, because of this: {misfit}")
    if dataset.tokenizer and not files and model.pretrained:
        raise Error(f"{source} has no tokenizer to read text with; give its own with --tokenizer")
    return dataset
