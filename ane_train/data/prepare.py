"""Tokenises inputs through the cache, training a tokenizer first if there is none."""

import hashlib
import json
import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import tokenizers

from ane_train.data.bpe import train_tokenizer
from ane_train.data.documents import encode_documents
from ane_train.data.examples import Example, encode_record
from ane_train.data.inputs import Input, Kind
from ane_train.data.records import Chat, Completion, Record, Text, read_records
from ane_train.data.sources import summarise
from ane_train.data.store import Stored, Writer, load_or_build
from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error

SAMPLE_CHARACTERS = 1 << 22
_LEAST_SAMPLE_OF_A_FILE = 1 << 12
_PROGRESS_SECONDS = 10

T = TypeVar("T")
logger = logging.getLogger("ane_train")


def tokenizer_for(inputs: list[Input], vocab_size: int) -> Tokenizer:
    """A tokenizer trained on the beginnings of the inputs, SAMPLE_CHARACTERS in all."""
    sample: list[str] = []
    chat = False
    chosen = inputs[:: -(-len(inputs) * _LEAST_SAMPLE_OF_A_FILE // SAMPLE_CHARACTERS)]
    left = SAMPLE_CHARACTERS
    for number, item in enumerate(chosen):
        share, size, texts = left // (len(chosen) - number), 0, []
        for text, is_chat in _texts(item):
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


def tokenise(inputs: list[Input], tokenizer: Tokenizer, mask_prompt: bool) -> Stored:
    """The tokens of inputs that are all text, or all records."""
    digests = [item.digest() for item in inputs]
    is_text = inputs[0].kind is Kind.TEXT
    recipe = [digests, tokenizer.fingerprint, tokenizers.__version__, is_text or mask_prompt]

    def build(writer: Writer) -> None:
        logger.info("Tokenising %s", summarise([item.path for item in inputs]))
        if is_text:
            documents = (document for item in inputs for document in item.documents())
            writer.add_stream(
                _reporting(encode_documents(documents, tokenizer), writer), tokenizer.vocab_size
            )
        else:
            for example in _reporting(_examples(inputs, tokenizer, mask_prompt), writer):
                writer.add_example(example)
        for item, digest in zip(inputs, digests, strict=True):
            if item.digest() != digest:
                raise Error(f"{item.path} changed while it was being read; try again when it is complete")

    return load_or_build(hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:40], build)


def _examples(inputs: list[Input], tokenizer: Tokenizer, mask_prompt: bool) -> Iterator[Example]:
    for item in inputs:
        for line, record in read_records(item.path):
            try:
                yield encode_record(record, tokenizer, mask_prompt)
            except Error as error:
                raise Error(f"{item.path}, line {line}: {error}") from None


def _reporting(items: Iterable[T], writer: Writer) -> Iterator[T]:
    reported = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            logger.info("Tokenising: %s tokens so far", f"{writer.count:,}")
            reported = time.monotonic()


def _texts(item: Input) -> Iterator[tuple[str, bool]]:
    """The input's text in pieces, and whether each is from a chat."""
    if item.kind is Kind.TEXT:
        return ((block, False) for document in item.documents() for block in document.blocks)
    return ((_plain_text(record) + "\n", isinstance(record, Chat)) for _, record in read_records(item.path))


def _plain_text(record: Record) -> str:
    if isinstance(record, Text):
        return record.text
    if isinstance(record, Completion):
        return f"{record.prompt}\n{record.completion}"
    return "\n".join(f"{message['role']}\n{message.get('content', '')}" for message in record.messages)
