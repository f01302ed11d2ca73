"""Cuts a stream of tokens, from text or from token files, into rows of at most seq_len + 1 ids."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ane_train.data import holdout
from ane_train.data.holdout import Span
from ane_train.data.rows import Row
from ane_train.data.shuffle import shuffled
from ane_train.data.token_files import TokenFile


class StreamRows:
    """Rows from some spans of files laid end to end. No row leaves its span."""

    padding_share = 0.0

    def __init__(self, files: Sequence[TokenFile], seq_len: int, spans: list[Span] | None = None) -> None:
        self._files = files
        self._file_starts = [0, *accumulate(file.count for file in files)]
        self._seq_len = seq_len
        self._spans = [(0, self._file_starts[-1])] if spans is None else spans
        self.size = sum(stop - start for start, stop in self._spans)
        self._first_rows = [0, *accumulate(len(range(a, b - 1, seq_len)) for a, b in self._spans)]
        self._first_training_rows = [0, *accumulate(self._training_rows_in(b - a) for a, b in self._spans)]
        self.epoch_length = self._first_training_rows[-1]

    def __len__(self) -> int:
        return self._first_rows[-1]

    def row(self, index: int) -> Row:
        number = bisect_right(self._first_rows, index) - 1
        start, stop = self._spans[number]
        return self._read(start + (index - self._first_rows[number]) * self._seq_len, stop)

    def training_row(self, index: int, epoch: int, key: int) -> Row:
        index = shuffled(index, self.epoch_length, key)
        number = bisect_right(self._first_training_rows, index) - 1
        start, stop = self._spans[number]
        offset = self._offset(index - self._first_training_rows[number], stop - start, epoch, key)
        return self._read(start + offset, stop)

    def split(self, input_starts: Sequence[int]) -> "tuple[StreamRows, StreamRows]":
        """Training and validation parts that share no token."""
        held = self._held_out(input_starts)
        edges = [0, *(edge for span in held for edge in span), self.size]
        rest = [(start, stop) for start, stop in list(pairwise(edges))[::2] if stop > start]
        return type(self)(self._files, self._seq_len, rest), type(self)(self._files, self._seq_len, held)

    def mark_used(self, used: np.ndarray, only_targets: bool = False) -> None:
        for file in self._files:
            for _, ids in file.scan():
                used[ids] = True

    def _held_out(self, input_starts: Sequence[int]) -> list[Span]:
        return holdout.held_out_spans(self.size, self._seq_len, input_starts)

    def _training_rows_in(self, tokens: int) -> int:
        return len(range(0, tokens - 1, self._seq_len))

    def _offset(self, index: int, tokens: int, epoch: int, key: int) -> int:
        """Where a row starts in its span. Later epochs move the rows, so that a token's context varies."""
        shift = key % self._seq_len - self._seq_len // 2 if epoch else 0
        return max(0, min(index * self._seq_len + shift, tokens - self._seq_len - 1))

    def _read(self, start: int, limit: int) -> Row:
        stop = min(start + self._seq_len + 1, limit)
        parts = []
        while start < stop:
            number = bisect_right(self._file_starts, start) - 1
            file, base = self._files[number], self._file_starts[number]
            parts.append(file.read(start - base, min(stop - base, file.count)))
            start += len(parts[-1])
        return Row(np.concatenate(parts), None)


class _Version1Rows(StreamRows):
    """The end of the stream is held out, and the rows wrap around the rest."""

    def _held_out(self, input_starts: Sequence[int]) -> list[Span]:
        count = holdout.token_quota(self.size, self._seq_len)
        return [(self.size - count, self.size)] if count else []

    def _training_rows_in(self, tokens: int) -> int:
        return max(0, tokens - 1) // self._seq_len

    def _offset(self, index: int, tokens: int, epoch: int, key: int) -> int:
        return (key % self._seq_len + index * self._seq_len) % (tokens - self._seq_len)


class _Version2Rows(StreamRows):
    """An epoch's rows overlap by at least half a row in each span, and move within that room."""

    def _held_out(self, input_starts: Sequence[int]) -> list[Span]:
        return holdout.held_out_spans(self.size, self._seq_len, input_starts, whole_rows=False)

    def _training_rows_in(self, tokens: int) -> int:
        return len(range(0, tokens - 1 + self._seq_len // 2 * (tokens > self._seq_len + 1), self._seq_len))

    def _offset(self, index: int, tokens: int, epoch: int, key: int) -> int:
        room = self._training_rows_in(tokens) * self._seq_len - (tokens - 1)
        shift = key % min(self._seq_len, room + 1)
        return max(0, min(index * self._seq_len - shift, tokens - self._seq_len - 1))


def stream_rows(files: Sequence[TokenFile], seq_len: int, rules_version: int) -> StreamRows:
    """A run resumes on the rows of the data rules that it began with, so those classes may never change."""
    return {1: _Version1Rows, 2: _Version2Rows}.get(rules_version, StreamRows)(files, seq_len)
