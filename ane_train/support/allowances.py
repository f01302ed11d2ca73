"""Stops a job that would give a wrong or lossy result, unless the user has allowed that with `--allow`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ane_train.support.checks import choice, several
from ane_train.support.errors import Error

ALLOWANCES = {
    "truncation": "cut or leave out examples that do not fit in a row",
    "skipped": "train although many records have nothing to learn",
    "unscored": "leave records that have nothing to score out of a score",
    "unused-keys": "ignore a record's content that its form has no place for",
    "unused-tokens": "add tokens that the training data never has",
    "mixed-splits": "use all the records of a file whose `split` key marks some as held out",
    "thoughts": "train without the thoughts that the chat template leaves out",
    "tools": "train without the tools that the chat template leaves out",
    "turns": "train on turns that the chat template leaves out or changes",
    "double-template": "put a prompt that is already in another chat template into the model's",
    "tokenizer": "read text with a tokenizer that the model's weights do not know",
    "changed-data": "resume on the tokens that the run holds, although its data files have changed",
    "other-base": "use an adapter with other weights than those that it was trained on",
    "partial-adapter": "load an adapter without the parts that are not implemented",
    "rounding": "export in a type that keeps under 95% of the fine-tune",
    "other-tokens": "export for a program that will tokenise some text differently",
    "no-template": "export for Ollama without the model's own chat format",
}
WORDS = several(choice(*ALLOWANCES))

_allowed: ContextVar[frozenset[str]] = ContextVar("allowed", default=frozenset())


@contextmanager
def allowing(words: str | Iterable[str]) -> Iterator[None]:
    """Adds these words to those that are allowed within the block."""
    checked = WORDS.check("--allow", words if isinstance(words, str) else list(words))
    before = _allowed.set(_allowed.get().union(checked))
    try:
        yield
    finally:
        _allowed.reset(before)


def is_allowed(word: str) -> bool:
    return word in _allowed.get()


def stop_unless_allowed(word: str, problem: str) -> None:
    """Raises an Error that names `word`, or gives only a notice where the user has allowed it."""
    assert word in ALLOWANCES
    problem = problem.removesuffix(".")
    if not is_allowed(word):
        raise Error(f"{problem}. To go on all the same, add --allow {word}")
    logging.getLogger("ane_train").warning(f"{problem} (--allow {word})")
