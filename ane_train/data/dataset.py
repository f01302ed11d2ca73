"""A data set: batches for training and validation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from ane_train.data.lengths import Lengths
from ane_train.data.reference import Reference
from ane_train.data.rows import ExampleRows, Row, Rows
from ane_train.data.shuffle import draw, shuffled
from ane_train.data.summary import Summary
from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error


@dataclass(frozen=True)
class Batch:
    """The rows of one step."""

    tokens: np.ndarray  # int32 [rows, seq_len + 1]
    mask: np.ndarray | None  # bool [rows, seq_len], true where a target counts; None if all do
    # int32, shaped like `tokens`: a row's examples count from 1, and padding is 0. None unless packed.
    segments: np.ndarray | None = None
    examples: int = 0  # How many begin in these rows. A pair counts once, and so does a window on a stream.
    paired: bool = False  # Whether rows come in twos: a chosen reply, then the rejected one.
    # float64 [rows]: for DPO, the reference model's log-probability of each row's targets together.
    reference: np.ndarray | None = None

    @property
    def targets(self) -> int:
        return self.tokens[:, 1:].size if self.mask is None else int(np.count_nonzero(self.mask))


def stacked(batches: Sequence[Batch]) -> Batch:
    """One batch with the rows of all these, which come from one data set."""

    def rows(name: str) -> Any:
        parts = [getattr(batch, name) for batch in batches]
        return None if all(part is None for part in parts) else np.concatenate(parts)

    if len(batches) == 1:
        return batches[0]
    if any(batch.mask is not None for batch in batches):
        whole = [np.ones(batch.tokens[:, 1:].shape, bool) for batch in batches]
        batches = [
            b if b.mask is not None else replace(b, mask=m) for b, m in zip(batches, whole, strict=True)
        ]
    examples = sum(batch.examples for batch in batches)
    return Batch(
        rows("tokens"), rows("mask"), rows("segments"), examples, batches[0].paired, rows("reference")
    )


@dataclass(frozen=True)
class Exchange:
    """An example's last reply, and all that comes before it."""

    prompt_ids: list[int]  # What generation should be fed.
    reply_ids: list[int]  # With the stop token.
    prompt: str  # As the template wrote it.
    reply: str  # As generation would give it.


@dataclass(frozen=True)
class Dataset:
    """Gives the batches of some data. It has no position: equal calls give equal ones."""

    tokenizer: Tokenizer | None  # Its generation settings stop at all of `stop_ids`.
    sources: tuple[str, ...]  # These open the same data again, from any folder.
    description: str
    fingerprint: str  # Of the tokens, their masks and the files' roles; not of paths or encodings.
    rules: int  # The version of the data rules, which a run keeps.
    summary: Summary
    lengths: Lengths
    stop_ids: frozenset[int]  # The tokens with which the replies end.
    paired: bool  # Whether rows come in twos: a chosen reply, then the rejected one.
    _train: Rows
    _valid: Rows
    _examples: tuple[ExampleRows, ...]  # The same two parts, one example at a time; none for a stream.
    _vocab_size: int
    _seed: int
    reference: Reference | None = None  # If set, each batch carries its rows' part of it.

    @property
    def seq_len(self) -> int:
        return self.summary.seq_len

    @property
    def skipped(self) -> int:
        return self.summary.skipped

    @property
    def truncated(self) -> int:
        return self.summary.truncated

    @property
    def rows_per_epoch(self) -> int:
        return self._train.epoch_length

    @property
    def validation_rows(self) -> int:
        """0 if the data is too small to hold any out."""
        return len(self._valid)

    def steps_for(self, epochs: float, rows_per_step: int) -> int:
        """The fewest steps that make this many passes. `rows_per_step` counts the rows of all ranks."""
        return max(1, math.ceil(round(epochs * self.rows_per_epoch / rows_per_step, 9)))

    def epochs_in(self, steps: int, rows_per_step: int) -> float:
        return steps * rows_per_step / self.rows_per_epoch

    def train_batch(self, first_row: int, rows: int) -> Batch:
        """Part of an endless run of rows, in which each epoch has an order of its own."""
        self._check_whole_pairs(first_row, rows)
        return self._stack([self._training_row(first_row + index) for index in range(rows)], rows)

    def validation_batches(self, rows: int, limit: int) -> Iterator[Batch]:
        """At most `limit` batches, drawn from all over the held-out data, and the same each time."""
        count, sides = len(self._valid), 2 if self.paired else 1
        order = (
            shuffled(index // sides, count // sides, key=0) * sides + index % sides
            for index in range(min(count, rows * limit))
        )
        return self._batches(map(self._valid.row, order), rows)

    def all_batches(self, rows: int) -> Iterator[Batch]:
        """Each target once, in order: the training part, then the held-out part."""
        parts = (self._train, self._valid)
        return self._batches((part.row(index) for part in parts for index in range(len(part))), rows)

    def exchanges(self, held_out: bool = True) -> Iterator[Exchange]:
        """The held-out examples that have a reply, or else all that do, in a fixed, random order."""
        for part in self._examples[1:] if held_out else self._examples:
            assert self.tokenizer is not None
            for index in range(part.size):
                prompt_ids, reply_ids = part.last_reply(shuffled(index, part.size, key=0))
                if prompt_ids and reply_ids:
                    said = reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids
                    decoder = self.tokenizer.stream_decoder(prompt_ids)
                    reply = "".join(map(decoder.step, said)) + decoder.flush()
                    prompt = self.tokenizer.decode(prompt_ids, keep_special=True)
                    yield Exchange(prompt_ids, reply_ids, prompt, reply)

    def used_token_ids(self) -> np.ndarray:
        """Every id that a batch may hold, held-out data and padding included, in order."""
        used = np.zeros(self._vocab_size, bool)
        self._train.mark_used(used)
        self._valid.mark_used(used)
        return np.flatnonzero(used).astype(np.int32)

    @cached_property
    def special_target_ids(self) -> frozenset[int]:
        """The added tokens that the model learns to write, which a base model may never have seen."""
        if self.tokenizer is None:
            return frozenset()
        used = np.zeros(self._vocab_size, bool)
        self._train.mark_used(used, only_targets=True)
        return frozenset(np.flatnonzero(used).tolist()).intersection(self.tokenizer.added_tokens)

    def _training_row(self, number: int) -> Row:
        epoch, index = divmod(number, self.rows_per_epoch)
        return self._train.training_row(index, epoch, draw(self._seed, epoch))

    def _check_whole_pairs(self, *row_counts: int) -> None:
        if self.paired and any(count % 2 for count in row_counts):
            raise Error("a preference pair takes two rows, so --batch-size must be even")

    def _batches(self, source: Iterator[Row], rows: int) -> Iterator[Batch]:
        self._check_whole_pairs(rows)
        while some := list(islice(source, rows)):
            yield self._stack(some, rows)

    def _stack(self, some: list[Row], rows: int) -> Batch:
        # Padding repeats an id of the data, so it is in any vocabulary made from the data.
        tokens = np.full((rows, self.seq_len + 1), some[0].ids[0], np.int32)
        mask = np.zeros((rows, self.seq_len), bool)
        segments = np.zeros_like(tokens)
        for index, row in enumerate(some):
            length = len(row.ids)
            tokens[index, :length] = row.ids
            tokens[index, length:] = row.ids[-1]
            mask[index, : length - 1] = True if row.targets is None else row.targets
            segments[index, :length] = 1 if row.segments is None else row.segments
        return Batch(
            tokens,
            None if some[0].targets is None and mask.all() else mask,
            segments if self.summary.packed else None,
            sum(row.examples for row in some),
            self.paired,
            self.reference.look_up(tokens, mask) if self.reference else None,
        )
