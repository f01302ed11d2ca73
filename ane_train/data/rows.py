"""Cuts stored tokens into rows of at most seq_len + 1 ids, and holds some out for validation."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from ane_train.data.shuffle import shuffled
from ane_train.data.store import NO_TARGET, TARGET_BIT, Stored
from ane_train.data.token_files import TokenFile

_HELD_OUT_ONE_IN = 10
_MAX_HELD_OUT_TOKENS = 1 << 20
_MAX_HELD_OUT_EXAMPLES = 1000


class Row(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray | None  # For ids[1:]; None if all count.


class Rows(Protocol):
    @property
    def size(self) -> int:
        """How many tokens, or examples."""

    @property
    def epoch_length(self) -> int: ...

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row:
        """The rows in range(len(self)) have each target once."""

    def training_row(self, index: int, epoch_key: int) -> Row:
        """A row in range(epoch_length)."""

    def split(self) -> "tuple[Rows, Rows]":
        """Training and validation parts that share no token. The seed has no say in it."""

    def mark_used(self, used: np.ndarray) -> None:
        """Sets used[id] for each id in the underlying files."""


class StreamRows:
    """Windows on the part from `start` to `stop` of files laid end to end."""

    def __init__(
        self, files: Sequence[TokenFile], seq_len: int, start: int = 0, stop: int | None = None
    ) -> None:
        self._files = files
        self._file_starts = [0, *accumulate(file.count for file in files)]
        self._seq_len = seq_len
        self._start = start
        self.size = (self._file_starts[-1] if stop is None else stop) - start
        self.epoch_length = max(0, self.size - 1) // seq_len

    def __len__(self) -> int:
        return len(range(0, self.size - 1, self._seq_len))

    def row(self, index: int) -> Row:
        return self._window(index * self._seq_len)

    def training_row(self, index: int, epoch_key: int) -> Row:
        # Each epoch moves the windows, so that a token is not always seen with the same context.
        return self._window((epoch_key % self._seq_len + index * self._seq_len) % (self.size - self._seq_len))

    def split(self) -> tuple[Rows, Rows]:
        window = self._seq_len + 1
        held = min(max(2, self.size // _HELD_OUT_ONE_IN), _MAX_HELD_OUT_TOKENS, self.size - window)
        stop = self._start + self.size
        cut = stop - held if held >= 2 else stop
        return (
            StreamRows(self._files, self._seq_len, self._start, cut),
            StreamRows(self._files, self._seq_len, cut, stop),
        )

    def mark_used(self, used: np.ndarray) -> None:
        for file in self._files:
            for _, ids in file.scan():
                used[ids] = True

    def _window(self, position: int) -> Row:
        start = self._start + position
        stop = self._start + min(position + self._seq_len + 1, self.size)
        parts = []
        while start < stop:
            number = bisect_right(self._file_starts, start) - 1
            file, base = self._files[number], self._file_starts[number]
            parts.append(file.read(start - base, min(stop - base, file.count)))
            start += len(parts[-1])
        return Row(np.concatenate(parts), None)


class ExampleRows:
    """A row for each example that has a target within reach; long plain text takes several."""

    def __init__(self, stored: Stored, seq_len: int, chosen: np.ndarray | None = None) -> None:
        self._stored = stored
        self._seq_len = seq_len
        table = stored.examples
        has_target = table["first_target"] != NO_TARGET
        if chosen is None:
            chosen = np.flatnonzero(has_target & (table["first_target"] <= seq_len))
        self._chosen = chosen
        self._lengths = table["length"][chosen]
        self._starts = np.cumsum(table["length"])[chosen] - self._lengths
        divisible = table["divisible"][chosen] != 0
        row_counts = np.where(divisible, (self._lengths + seq_len - 2) // seq_len, 1)
        self._first_rows = np.concatenate([[0], np.cumsum(row_counts)])
        self.size = len(chosen)
        self.epoch_length = int(self._first_rows[-1])
        self.empty = int(np.count_nonzero(~has_target))
        self.out_of_reach = int(np.count_nonzero(table["first_target"] > seq_len))
        self.truncated = int(np.count_nonzero(~divisible & (self._lengths > seq_len + 1)))

    def __len__(self) -> int:
        return self.epoch_length

    def row(self, index: int) -> Row:
        example = int(np.searchsorted(self._first_rows, index, side="right")) - 1
        start = int(self._starts[example] + (index - self._first_rows[example]) * self._seq_len)
        stop = min(start + self._seq_len + 1, int(self._starts[example] + self._lengths[example]))
        marked = self._stored.tokens.read(start, stop)
        return Row(marked & (TARGET_BIT - 1), marked[1:] >= TARGET_BIT)

    def training_row(self, index: int, epoch_key: int) -> Row:
        return self.row(index)

    def split(self) -> tuple[Rows, Rows]:
        count = min(max(1, self.size // _HELD_OUT_ONE_IN), _MAX_HELD_OUT_EXAMPLES, self.size - 1)
        held = np.zeros(self.size, bool)
        held[[shuffled(index, self.size, key=0) for index in range(count)]] = True
        return (
            ExampleRows(self._stored, self._seq_len, self._chosen[~held]),
            ExampleRows(self._stored, self._seq_len, self._chosen[held]),
        )

    def mark_used(self, used: np.ndarray) -> None:
        for _, marked in self._stored.tokens.scan():
            used[marked & (TARGET_BIT - 1)] = True
