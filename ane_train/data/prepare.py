"""Tokenises inputs through the cache, training a tokenizer first if there is none."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

import tokenizers

from ane_train.data.bpe import train_tokenizer
from ane_train.data.documents import encode_documents
from ane_train.data.examples import Encoder, Example
from ane_train.data.holdout import keys_of
from ane_train.data.inputs import Input, Kind
from ane_train.data.notes import Notes, summarise
from ane_train.data.records import Chat, Completion, Pair, Text
from ane_train.data.rules import Rules
from ane_train.data.store import Stored, Writer, load_or_build
from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error
from ane_train.long_phases import Phase

SAMPLE_CHARACTERS = 1 << 22
_LEAST_SAMPLE_OF_A_FILE = 1 << 12

T = TypeVar("T")
logger = logging.getLogger("ane_train")


def tokenizer_for(inputs: list[Input], vocab_size: int, rules: Rules) -> Tokenizer:
    """A tokenizer trained on the beginnings of the inputs, SAMPLE_CHARACTERS in all."""
    sample: list[str] = []
    chat = False
    chosen = inputs[:: -(-len(inputs) * _LEAST_SAMPLE_OF_A_FILE // SAMPLE_CHARACTERS)]
    left = SAMPLE_CHARACTERS
    for number, item in enumerate(chosen):
        share, size, texts = left // (len(chosen) - number), 0, []
        for text, is_chat in _texts(item, rules):
            chat |= is_chat
            texts.append(text)
            size += len(text)
            if size >= share:
                break
        # Joined, so that it does not matter where the file's encoding made its blocks end.
        sample.append("".join(texts)[:share])
        left -= len(sample[-1])
    tokenizer = train_tokenizer(sample, vocab_size, chat=chat)
    logger.info("Trained a byte-level BPE tokenizer of %s tokens on the data", f"{tokenizer.vocab_size:,}")
    return tokenizer


def tokenise(inputs: list[Input], tokenizer: Tokenizer, rules: Rules) -> Stored:
    """The tokens of inputs that are all text, or all records."""
    digests = [item.digest() for item in inputs]
    is_text = inputs[0].kind is Kind.TEXT
    recipe = [
        digests,
        tokenizer.fingerprint,
        tokenizers.__version__,
        rules.version if is_text else repr(rules),
    ]

    def build(writer: Writer) -> None:
        logger.info("Tokenising %s", summarise([item.label for item in inputs]))
        if is_text:
            documents = (each for number, item in enumerate(inputs) for each in item.documents(number))
            runs = encode_documents(documents, tokenizer, None if rules.legacy else writer.notes)
            writer.add_stream(_reporting(runs, writer), tokenizer.vocab_size)
        else:
            for example, keys in _reporting(_examples(inputs, tokenizer, rules, writer), writer):
                writer.add_example(example, keys)
        for item, digest in zip(inputs, digests, strict=True):
            if item.digest() != digest:
                raise Error(f"{item.path} changed while it was being read; try again when it is complete")

    return load_or_build(hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:40], build)


def _examples(
    inputs: list[Input], tokenizer: Tokenizer, rules: Rules, writer: Writer
) -> Iterator[tuple[Example, tuple[int, int]]]:
    encoder = Encoder(tokenizer, rules, writer.notes)
    for number, item in enumerate(inputs):
        writer.notes.input_starts.append(writer.examples)
        for place, record in item.records(rules, writer.notes, number):
            try:
                examples = encoder.encode(record)
            except Error as error:
                raise Error(f"{item.label}, {place}: {error}") from None
            yield from ((example, keys_of(record)) for example in examples)


def _reporting(items: Iterable[T], writer: Writer) -> Iterator[T]:
    phase = Phase("Tokenising", unit="tokens")
    for item in items:
        yield item
        phase.reach(writer.count)


def _texts(item: Input, rules: Rules) -> Iterator[tuple[str, bool]]:
    """The input's text in pieces, and whether each is from a chat."""
    if item.kind is Kind.TEXT:
        return ((block, False) for document in item.documents() for block in document.blocks)
    records = (
        record.chosen if isinstance(record, Pair) else record for _, record in item.records(rules, Notes())
    )
    return ((_plain_text(record) + "\n", isinstance(record, Chat)) for record in records)


def _plain_text(record: Text | Completion | Chat) -> str:
    if isinstance(record, Text):
        return record.text
    if isinstance(record, Completion):
        return f"{record.prompt}\n{record.completion}"
    return "\n".join(f"{message['role']}\n{message.get('content', '')}" for message in record.messages)
