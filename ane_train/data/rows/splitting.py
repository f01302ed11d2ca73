"""Divides a corpus into the rows that are trained on and the rows that validation scores."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from ane_train.data.rows import holdout
from ane_train.data.rows.examples import ExampleRows
from ane_train.data.rows.lengths import Lengths
from ane_train.data.rows.mixture import Part, Source, shares_of
from ane_train.data.rows.packing import Packing
from ane_train.data.rows.streams import StreamRows
from ane_train.data.tokens.corpus import Corpus, Examples, SourceTokens, Stream
from ane_train.data.tokens.token_cache import NO_TARGET, CachedTokens
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.wording import counted

LARGE_SHARE, FEW = 0.2, 2
"""To lose more than this share of some examples, and more than this number, needs the user's consent."""


@dataclass
class Splitter:
    """Splits a corpus for rows of `seq_len`, and counts what it leaves out or cuts.

    Of each source, it holds out no more than validation can score in `validation_rows`, if that is given.
    """

    seq_len: int
    packing: Packing
    validation_rows: int | None
    trained_keys: np.ndarray | None = None
    """Those of the examples that the model has been trained on before, which are not held out."""
    start_id: int | None = None
    """The token with which every row of plain text begins."""
    is_for_training: bool = True
    skipped: int = 0
    truncated: int = 0
    notices: list[str] = field(default_factory=list)

    def split(self, corpus: Corpus, least_tokens: int) -> tuple[list[Source], list[Source]]:
        """Gives the sources of training and of validation. A lone stream to train on needs `least_tokens`."""
        if sum(bool(source.train) for source in corpus.sources) > 1:
            least_tokens = 2
        parts = [(source, *self._split(source, corpus, least_tokens)) for source in corpus.sources]
        # No source may train on what another is validated on.
        given = [examples.tokens.details for examples in corpus.validation_examples]
        held = [valid.details for _, _, valid in parts if isinstance(valid, ExampleRows)]
        training, validation = [], []
        for source, train, valid in parts:
            if isinstance(train, ExampleRows) and source.train and held:
                keys = np.concatenate(given + held)["content_key"]
                train = self._without_copies(train, keys, source.train.label, "the validation data")
            if train is not None:
                training.append(Source.of(source.name, train, self.packing, source.weight))
            if valid is not None:
                validation.append(Source.of(source.name, valid, self.packing, source.weight))
        shares = dict(zip((source.name for source in training), shares_of(training), strict=True))
        return training, [replace(each, weight=each.weight or shares.get(each.name)) for each in validation]

    def _split(
        self, source: SourceTokens, corpus: Corpus, least_tokens: int
    ) -> tuple[Part | None, Part | None]:
        train = self._rows(source.train, least_tokens, self.is_for_training) if source.train else None
        if isinstance(train, ExampleRows) and source.train:
            train = self._without_copies(train, corpus.test_keys, source.train.label, "the test data")
        if source.valid:
            return train, self._rows(source.valid, 2, is_trained_on=False)
        if corpus.selection.named_valid or train is None:
            return train, None
        if isinstance(train, ExampleRows):
            is_held = np.isin(train.chosen, self._held_out(train, corpus.test_keys))
            return (train, None) if is_held.all() else (train.only(~is_held), train.only(is_held))
        assert isinstance(source.train, Stream) and isinstance(train, StreamRows)
        held = holdout.held_out_spans(train.size, source.train.input_starts)
        if self.validation_rows is not None:
            held = holdout.spans_within(held, self.validation_rows, self.seq_len)
        return train.split(held)

    def _rows(self, tokens: Examples | Stream, least_tokens: int, is_trained_on: bool) -> Part:
        return (
            self._in_reach(tokens, is_trained_on)
            if isinstance(tokens, Examples)
            else self._stream_rows(tokens, least_tokens)
        )

    def _stream_rows(self, stream: Stream, least_tokens: int) -> StreamRows:
        if stream.size < least_tokens:
            advice = "give more data" + (", or a shorter --seq-len" if stream.size > 1 else "")
            raise Error(
                f"{stream.label} is too short: it has {counted(stream.size, 'token')}, "
                f"and a row needs {least_tokens:,}; {advice}"
            )
        return StreamRows(stream.files, self.seq_len, start_id=self.start_id)

    def _held_out(self, rows: ExampleRows, test_keys: np.ndarray) -> np.ndarray:
        """Chooses among all the examples, so that a row's length does not move any across the split."""
        cached, sides = rows.cached, rows.sides
        table = cached.examples.reshape(-1, sides)
        numbers = np.flatnonzero((table["first_target"] != NO_TARGET).all(axis=1))
        barred = test_keys if self.trained_keys is None else np.append(test_keys, self.trained_keys)
        is_free = ~np.isin(cached.details["content_key"][numbers * sides], barred)
        quota, numbers = holdout.example_quota(len(numbers)), numbers[is_free]
        details = cached.details[numbers * sides]
        files = np.searchsorted(cached.notes.input_starts, numbers * sides, side="right")
        groups = holdout.held_out_groups(details["content_key"], details["prompt_key"], files, quota)
        held = numbers[:0]
        for group in groups:
            with_group = np.append(held, numbers[group])
            if self._can_be_scored(cached, (with_group[:, None] * sides + np.arange(sides)).ravel()):
                held = with_group
        return held

    def _can_be_scored(self, cached: CachedTokens, entries: np.ndarray) -> bool:
        if self.validation_rows is None:
            return True
        return (
            Lengths.of_entries([(cached, entries)]).rows(self.seq_len, self.packing) <= self.validation_rows
        )

    def _in_reach(self, examples: Examples, is_trained_on: bool) -> ExampleRows:
        rows = ExampleRows(examples.tokens, self.seq_len, start_id=self.start_id)
        too_long = f"the prompt leaves no room for a reply in --seq-len {self.seq_len}"
        if not rows.size:
            needed = min(first for first in examples.tokens.examples["first_target"] if first > 0)
            raise Error(
                f"{examples.label}: every example is skipped, as {too_long}; "
                f"the shortest has {needed:,} tokens"
            )
        # A score has a stricter rule for records with no reply: it may leave out none.
        self._check_losses(examples.label, rows, examples.tokens.notes.unscorable if is_trained_on else 0)
        total = counted(rows.size + rows.out_of_reach + rows.empty, "example")
        cut = f"truncated to --seq-len {self.seq_len}, so they do not teach the model to stop"
        for count, what in [
            (rows.out_of_reach, f"skipped, as {too_long}"),
            (rows.empty, "skipped, with nothing to learn"),
            (rows.truncated, cut),
        ]:
            if count:
                self._notice(f"{examples.label}: {count:,} of {total} {what}.")
        self.skipped += rows.out_of_reach + rows.empty
        self.truncated += rows.truncated
        return rows

    def _check_losses(self, label: str, rows: ExampleRows, unlearnable: int) -> None:
        """Stops where many examples are lost. A blank text holds nothing to lose, and so does not count."""
        total = rows.size + rows.out_of_reach + unlearnable
        most = max(FEW, LARGE_SHARE * total)
        if unlearnable > most:
            stop_unless_allowed(
                "skipped",
                f"{label}: {unlearnable:,} of {counted(total, 'example')} would be skipped, with nothing to "
                "learn; check that the replies are there, and that the right keys are read",
            )
            unlearnable = 0
        if (lost := rows.out_of_reach + unlearnable) > most:
            others = f", {unlearnable:,} with nothing to learn and the rest" if unlearnable else ","
            stop_unless_allowed(
                "truncation",
                f"{label}: {lost:,} of {counted(total, 'example')} would be skipped{others} as the prompt "
                f"leaves no room for a reply in --seq-len {self.seq_len}; every reply begins within "
                f"--seq-len {rows.cached.examples['first_target'].max()}",
            )

    def _without_copies(self, train: ExampleRows, keys: np.ndarray, label: str, other: str) -> ExampleRows:
        """Leaves out what `other` has too. That is scored whole, so it is training that gives way."""
        is_copy = np.isin(train.details["content_key"], keys)
        if is_copy.all():
            raise Error(f"every example of {label} is in {other} too; hold out other examples, or none")
        if not (count := int(is_copy.sum())):
            return train
        total = counted(train.size, "example")
        self._notice(f"{label}: {count:,} of {total} left out of training, as {other} has them too.")
        self.skipped += count
        return train.only(~is_copy)

    def _notice(self, text: str) -> None:
        self.notices.append(text)
        logging.getLogger("ane_train").warning("%s", text)
