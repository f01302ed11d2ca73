"""Tokenises documents of any length in bounded memory, with the ids that one call would give."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error

PIECE_CHARACTERS = 1 << 14
MAX_UNBROKEN_CHARACTERS = 1 << 20
_BATCH_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 128  # Longer than any special token.

# Where tokens rarely join, best first: a word's end before space or punctuation, then any other edge.
_BREAKS = [re.compile(pattern) for pattern in (r"(?<=\w)\s", r"(?<=\w)\W", r"(?<=\S)\s", r"(?<=\s)\S")]


class Document(NamedTuple):
    name: str
    blocks: Iterable[str]


class _Piece(NamedTuple):
    text: str  # Begins with the end of the piece before it, so that it is not taken for a new text.
    context_tokens: int
    first: bool
    last: bool


def encode_documents(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The ids in runs; each document has the tokenizer's start token before it and its end token after."""
    pieces = (piece for document in documents for piece in _split(document, tokenizer))
    while batch := _next_batch(pieces):
        run: list[int] = []
        for piece, ids in zip(batch, tokenizer.encode_many([piece.text for piece in batch]), strict=True):
            if piece.first:
                run += tokenizer.start_ids
            run += ids[piece.context_tokens :]
            if piece.last and tokenizer.end_id is not None:
                run.append(tokenizer.end_id)
        yield run


def _next_batch(pieces: Iterator[_Piece]) -> list[_Piece]:
    batch, size = [], 0
    while size < _BATCH_CHARACTERS and (piece := next(pieces, None)):
        batch.append(piece)
        size += len(piece.text) + 1
    return batch


def _split(document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    text, context_tokens, first, line = "", 0, True, 1
    searched = PIECE_CHARACTERS
    for block in document.blocks:
        text += block
        while searched < (limit := len(text) - _CONTEXT_CHARACTERS):
            stop = min(limit, searched + PIECE_CHARACTERS)
            found = _find_cut(text, searched, stop, tokenizer)
            if found is None:
                searched = stop
                if searched > MAX_UNBROKEN_CHARACTERS + 2 * PIECE_CHARACTERS:
                    line += text.count("\n", 0, 2 * PIECE_CHARACTERS)
                    raise Error(
                        f"{document.name}, line {line}: no word ends within the limit of "
                        f"{MAX_UNBROKEN_CHARACTERS:,} characters; break the text with spaces or new lines"
                    )
                continue
            cut, next_context_tokens = found
            yield _Piece(text[:cut], context_tokens, first, last=False)
            line += text.count("\n", 0, cut - _CONTEXT_CHARACTERS)
            text, context_tokens, first = text[cut - _CONTEXT_CHARACTERS :], next_context_tokens, False
            searched = PIECE_CHARACTERS
    yield _Piece(text, context_tokens, first, last=True)


def _find_cut(text: str, start: int, stop: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place where the tokenizer itself breaks, and the count of tokens in the context before it."""
    for pattern in _BREAKS:
        for match in islice(pattern.finditer(text, start, stop), 8):
            cut = match.start()
            context = text[cut - _CONTEXT_CHARACTERS : cut]
            alone, joined = tokenizer.encode_many([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
            if joined[: len(alone)] == alone:
                return cut, len(alone)
    return None
