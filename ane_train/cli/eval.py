"""`ane-train eval`"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from ane_train.cli import scores
from ane_train.cli.flags import add_option_flags, given_options
from ane_train.data.rows.summary import shortened
from ane_train.options import DEVICE_OPTIONS, Options
from ane_train.runs.loading.inputs import NO_MODEL
from ane_train.runs.scoring.evaluation import INPUT_OPTIONS, Evaluation, Result
from ane_train.runs.showing.lines import shown_reply, step_figures
from ane_train.support.errors import Error
from ane_train.support.terminal import one_line, say, table
from ane_train.support.wording import counted

DESCRIPTION = """\
Print the loss and the perplexity of one or more models on the same data.
For both, lower is better. Classes get their accuracy, F1 and confusions,
numbers their correlation, and embeddings their recall and MRR.

  ane-train eval --model base run --data test.jsonl --exact-match"""
HELPS = {
    "data": "files, or a folder, of which the test split is scored, or else the validation split",
    "mix": "score each --data by itself, and average their losses with these weights",
    "adapter": "a PEFT or mlx-lm adapter to apply",
    "mask_prompt": "score only the replies, and not the prompts",
    "seq_len": "tokens in a row, which is one sequence that the model reads",
    "loss": "sft scores the replies, while dpo and orpo score pairs of a chosen and a rejected reply",
    "reward": "write a reply to each prompt, and score it with these rewards, as finetune names them",
    "max_tokens": "the most tokens in such a reply",
    "teacher": "a model with the same vocabulary; the loss is then the KL divergence from it",
    "on_policy": "1 has the teacher score replies that each model writes, and 0 those of the data",
    "seed": "the seed of a preset's random weights",
    "eval_batches": "stop after this many batches",
}
DEFAULTS = {
    "data": "the data that the run held out",
    "eval_batches": "all",
    "mix": "every token counts alike",
    "tokenizer": "the model's",
    "columns": "the run's, or else the usual keys",
    "pack": "on",
    "batch_size": "about 256 tokens",
    "loss": "the run's, or else auto",
    "reward": "the run's",
    "beta": "the run's, or else 0.1",
    "teacher": "the run's",
    "on_policy": "1 for a run that wrote its replies",
    "divergence": "the run's, or else forward",
}
COLUMNS = {
    "loss": ("loss", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "reward_margin": ("reward margin", ".3f"),
    "reward_accuracy": ("accuracy", ".1%"),
    "exact_match": ("exact match", ".1%"),
    **scores.COLUMNS,
    "examples": ("examples", ","),
    "tokens": ("tokens", ","),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model SOURCE [SOURCE ...] [--data PATH] [options]"
    parser.description = DESCRIPTION
    add = parser.add_argument
    add(
        "--model",
        dest="sources",
        nargs="+",
        action="extend",
        metavar="SOURCE",
        help="Hugging Face ids, models' folders or files, or runs; RUN/best and RUN/last name checkpoints",
    )
    add_option_flags(parser, ["data", "eval_batches"], group=parser, helps=HELPS, defaults=DEFAULTS)
    add("--exact-match", action="store_true", help="also generate each reply, and count those exactly right")
    add("--confusion-matrix", metavar="FILE", help="draw which classes are taken for which, as a PNG")
    add("--json", action="store_true", help="print a JSON object, or for several models a list of them")
    group = parser.add_argument_group("model and data")
    add_option_flags(parser, INPUT_OPTIONS.split(), group=group, helps=HELPS, defaults=DEFAULTS)
    add_option_flags(parser, DEVICE_OPTIONS)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.sources:
        raise Error(NO_MODEL)
    asked = Options.from_keywords(**given_options(arguments))
    evaluation = Evaluation(arguments.sources, asked, arguments.exact_match, arguments.confusion_matrix)
    first, *others = results = evaluation.results()
    if arguments.json:
        say(json.dumps(results if others else first))
        return 0
    lines = [f"device: {first['device']}", f"data: {first['data']}"]
    if "reference" in first:
        lines.append(f"reference: {first['reference']}")
    if "teacher" in first:
        replies = "each model's own replies" if first["on_policy"] else "the data's replies"
        lines.append(f"teacher: {first['teacher']}, on {replies}")
    for line in [*lines, *(_table(results) if others else _sentences(first)), *_footnotes(results)]:
        say(one_line(line))
    return 0


def _table(results: list[Result]) -> Iterator[str]:
    columns = {key: column for key, column in COLUMNS.items() if any(key in each for each in results)}
    if "reward" in results[0]:
        parts = {key: (key.removeprefix("reward/"), ".3f") for key in results[0] if key.startswith("reward/")}
        replies = {"reply_length": ("tokens in a reply", ".0f"), "cut_off": ("cut off", ".0%")}
        columns = {"reward": ("reward", ".3f"), **parts, **replies, "examples": ("prompts", ",")}
    if "pairs" in results[0]:
        columns["perplexity"] = "perplexity of the chosen", ".2f"
    if "loss" in columns:
        columns["loss"] = _loss_name(results[0]), ".4f"
    rows = []
    for result in results:
        sources = [(f"  {one_line(name)}", own) for name, own in result.get("sources", {}).items()]
        mark = " *" if "given" in result else ""
        for name, each in [(one_line(result["model"]) + mark, result), *sources]:
            cells = (
                format(each[key], style) if each.get(key) is not None else ""
                for key, (_, style) in columns.items()
            )
            rows.append([name, *cells])
    return table(["model", *(heading for heading, _ in columns.values())], rows)


def _footnotes(results: list[Result]) -> Iterator[str]:
    for result in results:
        if given := result.get("given"):
            parts = ["the chat template"] if given["chat_template"] else []
            if given["tokens"]:
                parts.append(f"the {counted(len(given['tokens']), 'new token')}")
            yield f"* {result['model']} was given {' and '.join(parts)} of {given['run']}, untrained"


def _loss_name(result: Result) -> str:
    if "teacher" in result:
        return f"{result['divergence']} KL"
    return f"{result['objective'].upper()} loss" if "pairs" in result else "loss"


def _scores(result: Result, loss_name: str) -> str:
    perplexity = f"  perplexity {result['perplexity']:.2f}" if "perplexity" in result else ""
    return f"{loss_name} {result['loss']:.4f}{perplexity}  over {counted(result['tokens'], 'token')}"


def _sentences(result: Result) -> Iterator[str]:
    if "reward" in result:
        yield f"{step_figures(result)}  over {counted(result['examples'], 'prompt')}"
        for name, own in result.get("sources", {}).items():
            yield f"  {name}: {step_figures(own)}  over {counted(own['examples'], 'prompt')}"
        yield from map(shown_reply, result["samples"])
        return
    if "perplexity" in result:
        yield from _of_text(result)
    yield from scores.score_lines(result)


def _of_text(result: Result) -> Iterator[str]:
    if "pairs" in result:
        yield (
            f"{result['objective'].upper()} loss {result['loss']:.4f}  "
            f"reward margin {result['reward_margin']:.3f}  accuracy {result['reward_accuracy']:.1%}  "
            f"perplexity of the chosen {result['perplexity']:.2f}  over {counted(result['pairs'], 'pair')}"
        )
    else:
        yield _scores(result, _loss_name(result))
    for name, own in result.get("sources", {}).items():
        yield f"  {one_line(name)}: {_scores(own, 'loss')}"
    if "exact_match" in result:
        tried = result["replies"]
        right = round(result["exact_match"] * tried)
        replies = "reply" if tried == 1 else "replies"
        yield f"exact match {result['exact_match']:.1%}  {right:,} of {tried:,} {replies}"
        for number, miss in enumerate(result["misses"], 1):
            yield f"miss {number} of {tried - right:,}"
            yield from (f"  {name:<11}{shortened(text)}" for name, text in miss.items())
