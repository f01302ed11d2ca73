"""A data set: batches for training and validation, from any of the known sources."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from ane_train.data.inputs import Input, Kind
from ane_train.data.prepare import tokenise, tokenizer_for
from ane_train.data.rows import ExampleRows, Row, Rows, StreamRows
from ane_train.data.shuffle import draw, shuffled
from ane_train.data.sources import Selection, select, summarise
from ane_train.data.store import TARGET_BIT, Stored
from ane_train.data.token_files import check_ids, open_token_file
from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error

logger = logging.getLogger("ane_train")


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray  # int32 [rows, seq_len + 1]
    mask: np.ndarray | None  # bool [rows, seq_len], true where a target counts; None if all do


@dataclass(frozen=True)
class Dataset:
    """Made by `open_dataset`. It has no position: equal calls give equal batches."""

    tokenizer: Tokenizer | None
    sources: tuple[str, ...]  # These open the same data again, from any folder.
    description: str
    fingerprint: str  # Of the tokens, their masks and the files' roles; not of paths or encodings.
    skipped: int
    truncated: int
    _train: Rows
    _valid: Rows
    _vocab_size: int
    _seq_len: int
    _seed: int

    @property
    def rows_per_epoch(self) -> int:
        return self._train.epoch_length

    @property
    def validation_rows(self) -> int:
        """0 if the data is too small to hold any out."""
        return len(self._valid)

    def train_batch(self, first_row: int, rows: int) -> Batch:
        """Part of an endless run of rows, in which each epoch has an order of its own."""
        return self._stack([self._training_row(first_row + index) for index in range(rows)], rows)

    def validation_batches(self, rows: int, limit: int) -> Iterator[Batch]:
        """At most `limit` batches, drawn from all over the held-out data, and the same each time."""
        count = len(self._valid)
        order = (shuffled(index, count, key=0) for index in range(min(count, rows * limit)))
        return self._batches(map(self._valid.row, order), rows)

    def all_batches(self, rows: int) -> Iterator[Batch]:
        """Each target once, in order: the training part, then the held-out part."""
        parts = (self._train, self._valid)
        return self._batches((part.row(index) for part in parts for index in range(len(part))), rows)

    def used_token_ids(self) -> np.ndarray:
        """Sorted; covers every id in a batch, held-out data and padding included."""
        used = np.zeros(self._vocab_size, bool)
        self._train.mark_used(used)
        self._valid.mark_used(used)
        return np.flatnonzero(used).astype(np.int32)

    def _training_row(self, number: int) -> Row:
        epoch, index = divmod(number, self.rows_per_epoch)
        key = draw(self._seed, epoch)
        return self._train.training_row(shuffled(index, self.rows_per_epoch, key), key)

    def _batches(self, source: Iterator[Row], rows: int) -> Iterator[Batch]:
        while some := list(islice(source, rows)):
            yield self._stack(some, rows)

    def _stack(self, some: list[Row], rows: int) -> Batch:
        # Padding repeats an id of the data, so it is in any vocabulary made from the data.
        tokens = np.full((rows, self._seq_len + 1), some[0].ids[0], np.int32)
        mask = np.zeros((rows, self._seq_len), bool)
        for index, (ids, targets) in enumerate(some):
            tokens[index, : len(ids)] = ids
            tokens[index, len(ids) :] = ids[-1]
            mask[index, : len(ids) - 1] = True if targets is None else targets
        return Batch(tokens, None if some[0].targets is None and mask.all() else mask)


def open_dataset(
    sources: Sequence[str | os.PathLike[str]],
    *,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    seq_len: int,
    seed: int,
    mask_prompt: bool = True,
    training: bool = True,
) -> Dataset:
    """Checks and tokenises `sources`; with none, TinyStories, or else Python's language reference.

    With `training=False` the data is only for `all_batches`: none is held out, and less than a row will do.
    """
    if seq_len < 1:
        raise Error(f"the sequence length must be at least 1, not {seq_len}")
    # Published models often list an added token, such as a pad, that has no row; data seldom uses it.
    if tokenizer and not tokenizer.has_only_added_tokens_from(vocab_size):
        raise Error(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, more than the model's vocabulary of "
            f"{vocab_size:,}; use the model's own tokenizer, or a model with a larger vocabulary"
        )
    selection = select([sources] if isinstance(sources, str | os.PathLike) else sources)
    tokenizer = tokenizer or _tokenizer_if_needed(selection, vocab_size)
    if tokenizer and Kind.RECORDS in selection.kinds:
        tokenizer = tokenizer.dated()
    reader = _Reader(tokenizer, vocab_size, seq_len, mask_prompt)
    train = reader.read(selection.train, least_tokens=seq_len + 1 if training else 2)
    if selection.valid:
        valid = reader.read(selection.valid, least_tokens=2)
    else:
        train, valid = train.split() if training else (train, StreamRows([], seq_len))
    if training and not len(valid):
        logger.warning("%s is too small to hold any out, so there is no validation loss.", selection.label)

    unit = "example" if Kind.RECORDS in selection.kinds else "token"
    description = f"{summarise([os.path.basename(source) for source in selection.sources])}: "
    description += _count(train.size, unit) + (f", and {valid.size:,} held out" if len(valid) else "")
    return Dataset(
        tokenizer,
        tuple(selection.sources),
        description,
        reader.digest.hexdigest(),
        reader.skipped,
        reader.truncated,
        train,
        valid,
        vocab_size,
        seq_len,
        seed,
    )


def _tokenizer_if_needed(selection: Selection, vocab_size: int) -> Tokenizer | None:
    kinds = selection.kinds
    if Kind.TOKENS not in kinds:
        return tokenizer_for(selection.train, vocab_size)
    if Kind.TEXT in kinds:
        raise Error(
            f"{kinds[Kind.TEXT]} holds text but {kinds[Kind.TOKENS]} holds token ids; "
            "to use both, give the tokenizer that made the ids with --tokenizer"
        )
    return None


class _Reader:
    """Turns inputs into rows, keeping the totals over all that it read."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, seq_len: int, mask_prompt: bool) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._seq_len = seq_len
        self._mask_prompt = mask_prompt
        self.digest = hashlib.sha256()
        self.skipped = 0
        self.truncated = 0

    def read(self, inputs: list[Input], least_tokens: int) -> Rows:
        label = summarise([item.path for item in inputs])
        self.digest.update(b"part")
        if inputs[0].kind is Kind.RECORDS:
            return self._read_examples(inputs, label)
        rows = self._read_stream(inputs)
        if rows.size < least_tokens:
            advice = "give more data" + (", or a shorter --seq-len" if rows.size > 1 else "")
            raise Error(
                f"{label} is too short: it has {_count(rows.size, 'token')}, "
                f"and a row needs {least_tokens:,}; {advice}"
            )
        return rows

    def _read_stream(self, inputs: list[Input]) -> StreamRows:
        files = []
        for kind, group in groupby(inputs, lambda item: item.kind):
            if kind is Kind.TOKENS:
                for item in group:
                    files.append(open_token_file(item.path))
                    self.digest.update(check_ids(files[-1], self._vocab_size).encode())
            else:
                files.append(self._tokenise(list(group)).tokens)
        return StreamRows(files, self._seq_len)

    def _read_examples(self, inputs: list[Input], label: str) -> ExampleRows:
        stored = self._tokenise(inputs)
        rows = ExampleRows(stored, self._seq_len)
        too_long = f"the prompt leaves no room for a reply in --seq-len {self._seq_len}"
        if not rows.size and rows.out_of_reach:
            needed = min(first for first in stored.examples["first_target"] if first > 0)
            raise Error(
                f"{label}: every example is skipped, as {too_long}; the shortest has {needed:,} tokens"
            )
        if not rows.size:
            raise Error(f"{label} has no example with anything to learn")
        for count, what in [
            (rows.out_of_reach, f"skipped, as {too_long}"),
            (rows.empty, "skipped, with nothing to learn"),
            (rows.truncated, f"truncated to --seq-len {self._seq_len}"),
        ]:
            if count:
                logger.warning(
                    "%s: %s of %s %s.", label, f"{count:,}", _count(len(stored.examples), "example"), what
                )
        self.skipped += rows.out_of_reach + rows.empty
        self.truncated += rows.truncated
        return rows

    def _tokenise(self, inputs: list[Input]) -> Stored:
        assert self._tokenizer is not None
        stored = tokenise(inputs, self._tokenizer, self._mask_prompt)
        self.digest.update(stored.digest.encode())
        if self._tokenizer.vocab_size > self._vocab_size:
            highest = max(
                (int((ids % np.uint32(TARGET_BIT)).max()) for _, ids in stored.tokens.scan()), default=0
            )
            if highest >= self._vocab_size:
                token = self._tokenizer.decode([highest], keep_special=True)
                raise Error(
                    f"{summarise([item.path for item in inputs])} needs the token "
                    f"{token!r}, whose id {highest} is outside "
                    f"the model's vocabulary of {self._vocab_size:,}; is the tokenizer this model's own?"
                )
        return stored


def _count(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'' if number == 1 else 's'}"
