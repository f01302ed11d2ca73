"""Tokenises inputs, or finds their tokens in the cache."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from ane_train.data.records.answers import prompt_fields
from ane_train.data.records.classes import ClassFinder
from ane_train.data.records.inputs import FileKind, Input, Layout
from ane_train.data.records.keys import keys_of
from ane_train.data.records.kinds import Chat, Completion, Text
from ane_train.data.records.rules import Rules
from ane_train.data.tokens.documents import encode_documents
from ane_train.data.tokens.examples import Encoder, Example
from ane_train.data.tokens.token_cache import CachedTokens, Writer, load_or_build
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.support.wording import summarise
from ane_train.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")
logger = logging.getLogger("ane_train")


def tokenise(inputs: list[Input], tokenizer: Tokenizer, rules: Rules) -> CachedTokens:
    """The tokens of inputs that are all text, or all records."""
    digests = [item.digest() for item in inputs]
    is_text = inputs[0].kind is FileKind.TEXT
    ingredients = [
        digests,
        tokenizer.fingerprint,
        tokenizers.__version__,
        _code_digest(),
        None if is_text else repr(rules),
        [_short_name(item) for item in inputs] if rules.prompts_only else None,
    ]

    def build(writer: Writer) -> None:
        logger.info("Tokenising %s", summarise([item.label for item in inputs]))
        if is_text:
            documents = (each for number, item in enumerate(inputs) for each in item.documents(number))
            runs = encode_documents(documents, tokenizer, writer.notes)
            writer.add_stream(_reporting(runs, writer), tokenizer.vocab_size)
        elif rules.prompts_only:
            for each in _reporting(_prompts(inputs, tokenizer, rules, writer), writer):
                writer.add_example(*each)
        else:
            for example, keys in _reporting(_examples(inputs, tokenizer, rules, writer), writer):
                writer.add_example(example, keys)
        for item, digest in zip(inputs, digests, strict=True):
            if item.digest() != digest:
                raise Error(f"{item.path} changed while it was being read; try again when it is complete")

    return load_or_build(hashlib.sha256(json.dumps(ingredients).encode()).hexdigest()[:40], build)


@functools.cache
def _code_digest() -> str:
    """Hashes the code that reads data, so that a change to it never meets tokens that were cached before."""
    package = Path(__file__).parents[2]
    paths = sorted(path for part in ("data", "tokenizer") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _examples(
    inputs: list[Input], tokenizer: Tokenizer, rules: Rules, writer: Writer
) -> Iterator[tuple[Example, tuple[int, int]]]:
    encoder, classes = Encoder(tokenizer, rules, writer.notes), ClassFinder()
    for number, item in enumerate(inputs):
        writer.notes.input_starts.append(writer.examples)
        for place, fields, record in item.entries(rules, writer.notes, number):
            if isinstance(record, Text) and not rules.columns:
                classes.see(fields, number, place)
            try:
                examples = encoder.encode(record)
            except Error as error:
                raise Error(f"{item.label}, {place}: {error}") from None
            yield from ((example, keys_of(record)) for example in examples)
    classes.note(writer.notes)


def _prompts(
    inputs: list[Input], tokenizer: Tokenizer, rules: Rules, writer: Writer
) -> Iterator[tuple[Example, tuple[int, int], dict[str, Any]]]:
    encoder = Encoder(tokenizer, rules, writer.notes)
    for number, item in enumerate(inputs):
        writer.notes.input_starts.append(writer.examples)
        for place, value, record in item.entries(rules, writer.notes, number):
            assert isinstance(record, Completion | Chat)
            try:
                example = encoder.prompt(record)
            except Error as error:
                raise Error(f"{item.label}, {place}: {error}") from None
            yield (
                example,
                keys_of(record),
                prompt_fields(f"{_short_name(item)}, {place}", value, record, rules)
                | {"is_csv": item.layout is Layout.TABLE},
            )


def _short_name(item: Input) -> str:
    return item.name or item.path.name


def _reporting(items: Iterable[T], writer: Writer) -> Iterator[T]:
    phase = Phase("Tokenising", unit="tokens")
    for item in items:
        yield item
        phase.reach(writer.count)
