"""A data set: batches for training and validation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from ane_train.data.batch import Batch
from ane_train.data.rows.examples import ExampleRows, Row
from ane_train.data.rows.lengths import Lengths
from ane_train.data.rows.mixture import Source, epoch_length, shares_of, take_turn
from ane_train.data.rows.packing import PackedRows, Packing
from ane_train.data.rows.shuffle import draw, shuffled
from ane_train.data.rows.summary import SourceSummary, Summary, decoded
from ane_train.data.rows.trees import TreeRows
from ane_train.support.errors import Error
from ane_train.support.wording import counted
from ane_train.tokenizer.tokenizer import Tokenizer

MOST_STEPS = 2**31 - 1


@dataclass(frozen=True)
class Exchange:
    """An example's last reply, and all that comes before it."""

    prompt_ids: list[int]  # What generation should be fed.
    reply_ids: list[int]  # With the stop token.
    prompt: str  # As the template wrote it.
    reply: str  # As generation would give it.


@dataclass(frozen=True, repr=False)
class Dataset:
    """Gives the batches of some data. It has no position: equal calls give equal ones."""

    tokenizer: Tokenizer | None  # Its generation settings stop at all of `stop_ids`.
    sources: tuple[str, ...]  # These open the same data again, from any folder.
    description: str
    fingerprint: str  # Of the tokens, their masks and the files' roles; not of paths or encodings.
    lengths: Lengths
    stop_ids: frozenset[int]  # The tokens with which the replies end.
    vocab_size: int
    seed: int
    training: tuple[Source, ...]
    validation: tuple[Source, ...]  # Each has rows. One that is held out from a source has its name.
    summary: Summary

    @classmethod
    def of_sources(
        cls,
        training: Sequence[Source],
        validation: Sequence[Source],
        *,
        tokenizer: Tokenizer | None,
        **fields: Any,
    ) -> Dataset:
        """Sums the sources up."""
        validation = tuple(source for source in validation if len(source.rows))
        summary = summary_of(training, validation, tokenizer)
        return cls(tokenizer, training=tuple(training), validation=validation, summary=summary, **fields)

    def __repr__(self) -> str:
        return f"<Dataset {self.description}; rows of {counted(self.seq_len, 'token')}>"

    @property
    def seq_len(self) -> int:
        return self.summary.seq_len

    @property
    def paired(self) -> bool:
        """Whether replies come in twos: a chosen one, then the rejected one."""
        return self.summary.unit == "pair"

    @property
    def is_mixed(self) -> bool:
        """Whether it has several sources, which are reported each by itself."""
        return bool(self.summary.sources)

    @property
    def rows_per_epoch(self) -> int:
        return self.summary.rows_per_epoch

    @property
    def validation_rows(self) -> int:
        """0 if the data is too small to hold any out."""
        return sum(len(source.rows) for source in self.validation)

    def without_shared_prefixes(self) -> Dataset:
        """Gives the same examples and split, for a model that needs each example whole."""
        if not self.summary.shares_prefixes:
            return self
        training, validation = (
            tuple(Source.of(each.name, each.part, Packing.WHOLE, each.weight) for each in sources)
            for sources in (self.training, self.validation)
        )
        summary = summary_of(training, validation, self.tokenizer)
        return replace(self, training=training, validation=validation, summary=summary)

    def steps_for(self, epochs: float, rows_per_step: int) -> int:
        """The fewest steps that make this many passes. `rows_per_step` counts the rows of all ranks."""
        return steps_for(epochs, self.rows_per_epoch / rows_per_step)

    def epochs_in(self, steps: int, rows_per_step: int) -> float:
        return steps * rows_per_step / self.rows_per_epoch

    def train_batch(self, first_row: int, rows: int) -> Batch:
        """Part of an endless run of rows, in which each epoch has an order of its own."""
        self._check_whole_pairs(first_row, rows)
        return self._stack([self._training_row(first_row + index) for index in range(rows)], rows)

    def validation_batches(self, rows: int, limit: int = MOST_STEPS) -> Iterator[Batch]:
        """Gives at most `limit` batches of each source's held-out data, and the same each time."""
        return chain.from_iterable(self.sampled_batches(source, rows, limit) for source in self.validation)

    def sampled_batches(self, source: Source, rows: int, limit: int = MOST_STEPS) -> Iterator[Batch]:
        """Gives at most `limit` batches, drawn from all over one source's rows."""
        count, sides = len(source.rows), self._sides
        order = (
            shuffled(index // sides, count // sides, key=0) * sides + index % sides
            for index in range(min(count, rows * limit))
        )
        return self._batches(map(source.rows.row, order), rows)

    def all_batches(self, rows: int, sources: Sequence[Source] = ()) -> Iterator[Batch]:
        """Each target once, in order: of these sources, or else the training and then the held-out ones."""
        parts = [source.rows for source in sources or self.training + self.validation]
        return self._batches((part.row(index) for part in parts for index in range(len(part))), rows)

    def exchanges(self, held_out: bool = True, sources: Sequence[Source] = ()) -> Iterator[Exchange]:
        """The held-out examples that have a reply, or else all that do, in a fixed, random order.

        With `sources`, it gives those of these alone.
        """
        for source in sources or (self.validation if held_out else self.training + self.validation):
            if not (isinstance(part := source.part, ExampleRows) and self.tokenizer):
                continue
            for index in range(part.size):
                prompt_ids, reply_ids = part.last_reply(number := shuffled(index, part.size, key=0))
                if prompt_ids and reply_ids:
                    said = reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids
                    decoder = self.tokenizer.stream_decoder(prompt_ids)
                    reply = "".join(map(decoder.step, said)) + decoder.flush()
                    if part.are_prompts:
                        reply = next(iter(part.fields(number)["answers"]), "")
                    prompt = self.tokenizer.decode(prompt_ids, keep_special=True)
                    yield Exchange(prompt_ids, reply_ids, prompt, reply)

    def trained_keys(self) -> np.ndarray:
        """Gives the keys by which the training examples are known again in other data. A stream has none."""
        parts = [source.part for source in self.training if isinstance(source.part, ExampleRows)]
        return np.concatenate([np.zeros(0, np.int64), *(part.details["content_key"] for part in parts)])

    def used_token_ids(self) -> np.ndarray:
        """Every id that a batch may hold, held-out data and padding included, in order."""
        used = np.zeros(self.vocab_size, bool)
        for source in self.training + self.validation:
            source.rows.mark_used(used)
        return np.flatnonzero(used).astype(np.int32)

    @cached_property
    def special_target_ids(self) -> frozenset[int]:
        """The added tokens that the model learns to write, which a base model may never have seen."""
        if self.tokenizer is None:
            return frozenset()
        used = np.zeros(self.vocab_size, bool)
        for source in self.training:
            source.rows.mark_used(used, only_targets=True)
        return frozenset(np.flatnonzero(used).tolist()).intersection(self.tokenizer.added_tokens)

    @property
    def _sides(self) -> int:
        """The rows that go together. Packed pairs lie in one."""
        return 2 if self.paired and not self.summary.packed else 1

    @cached_property
    def _shares(self) -> list[Fraction]:
        return shares_of(self.training)

    def _training_row(self, number: int) -> Row:
        turn, side = divmod(number, self._sides)
        source, own_turn = take_turn(turn, self._shares)
        rows = self.training[source].rows
        epoch, index = divmod(own_turn * self._sides + side, rows.epoch_length)
        return rows.training_row(index, epoch, draw(self.seed + source, epoch))

    def _check_whole_pairs(self, *row_counts: int) -> None:
        if any(count % self._sides for count in row_counts):
            raise Error("a preference pair takes two rows, so --batch-size must be even")

    def _batches(self, source: Iterator[Row], rows: int) -> Iterator[Batch]:
        self._check_whole_pairs(rows)
        while some := list(islice(source, rows)):
            yield self._stack(some, rows)

    def _stack(self, some: list[Row], rows: int) -> Batch:
        # Padding repeats an id of the data, so it is in any vocabulary made from the data.
        tokens = np.full((rows, self.seq_len + 1), some[0].ids[0], np.int32)
        mask = np.zeros((rows, self.seq_len), bool)
        segments, parents = np.zeros_like(tokens), np.zeros_like(tokens)
        for index, row in enumerate(some):
            length = len(row.ids)
            tokens[index, :length] = row.ids
            tokens[index, length:] = row.ids[-1]
            mask[index, : length - 1] = True if row.targets is None else row.targets
            segments[index, :length] = 1 if row.segments is None else row.segments
            parents[index, :length] = 0 if row.parents is None else row.parents
        return Batch(
            tokens,
            None if some[0].targets is None and mask.all() else mask,
            segments if self.summary.packed else None,
            sum(row.examples for row in some),
            self.paired,
            parents=parents if self.summary.shares_prefixes else None,
        )


def steps_for(epochs: float, steps_in_epoch: float) -> int:
    """Gives the fewest steps that make this many passes."""
    steps = round(epochs * steps_in_epoch, 9)
    if steps > MOST_STEPS:
        raise Error(f"--epochs {epochs:g} comes to more than the {MOST_STEPS:,} steps that a run may have")
    return max(1, math.ceil(steps))


def summary_of(
    training: Sequence[Source], validation: Sequence[Source], tokenizer: Tokenizer | None
) -> Summary:
    shares = shares_of(training)
    rows_per_epoch = epoch_length(training, shares)
    examples = [decoded(source.part.row(0), tokenizer) if tokenizer else () for source in training]
    if training[0].unit == "prompt":  # Its one target only stands in for a reply.
        examples = [example[:1] for example in examples]
    held_out = {source.name: counted(source.rows.size, source.unit) for source in validation}
    sources = [
        SourceSummary(
            source.name,
            source.unit,
            source.rows.size,
            held_out.pop(source.name, "none"),
            float(share),
            float(share * rows_per_epoch / source.rows.epoch_length),
            example,
        )
        for source, share, example in zip(training, shares, examples, strict=True)
    ]
    sources += [
        SourceSummary(source.name, source.unit, 0, held_out[source.name], 0.0, 0.0, ())
        for source in validation
        if source.name in held_out
    ]
    unit = next((source.unit for source in training if source.unit != "token"), "token")
    return Summary(
        example=examples[0],
        unit=unit,
        training_size=sum(source.rows.size for source in training if source.unit == unit),
        held_out_size=sum(source.rows.size for source in validation if source.unit == unit),
        seq_len=training[0].part.seq_len,
        rows_per_epoch=rows_per_epoch,
        packed=any(isinstance(source.rows, PackedRows | TreeRows) for source in (*training, *validation)),
        shares_prefixes=any(isinstance(source.rows, TreeRows) for source in (*training, *validation)),
        padding_share=sum(
            share * each.rows.padding_share for share, each in zip(shares, training, strict=True)
        ),
        sources=tuple(sources) if len(sources) > 1 else (),
    )


def total_size(sources: Sequence[Source]) -> str:
    """Words how many examples and tokens of text these sources have."""
    units = dict.fromkeys(source.unit for source in sources)
    sizes = (counted(sum(each.rows.size for each in sources if each.unit == unit), unit) for unit in units)
    return " and ".join(sizes)
