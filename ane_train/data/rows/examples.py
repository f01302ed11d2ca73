"""The rows that batches are made of, each of at most seq_len + 1 ids, and those of unpacked examples."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ane_train.data.rows.shuffle import shuffled
from ane_train.data.tokens.examples import Placement
from ane_train.data.tokens.token_cache import NO_TARGET, TARGET_BIT, CachedTokens


class Row(NamedTuple):
    """One row of a batch, before it is padded."""

    ids: np.ndarray
    targets: np.ndarray | None  # For ids[1:]; None if all count.
    examples: int = 1  # How many begin in this row.
    segments: np.ndarray | None = None  # For a packed row, each id's example, counted from 1.
    parents: np.ndarray | None = None  # The segment from which each id's own goes on, or 0.


class Rows(Protocol):
    """The training part or the validation part of a data set."""

    @property
    def size(self) -> int:
        """How many tokens, or examples."""

    @property
    def epoch_length(self) -> int: ...

    @property
    def padding_share(self) -> float: ...

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row:
        """The rows in range(len(self)) have each target once."""

    def training_row(self, index: int, epoch: int, key: int) -> Row:
        """A row in range(epoch_length), in the order that `key`, which is drawn for the epoch, chooses."""

    def mark_used(self, used: np.ndarray, only_targets: bool = False) -> None:
        """Sets used[id] for each id in the underlying files."""


class ExampleRows:
    """A row for each example that has a target within reach; long plain text takes several.

    A preference pair is one example in two rows, the chosen first.
    """

    def __init__(
        self,
        cached: CachedTokens,
        seq_len: int,
        chosen: np.ndarray | None = None,
        start_id: int | None = None,
    ) -> None:
        self.cached = cached
        self.start_id = start_id  # It begins each further row of a text.
        self.seq_len = seq_len
        table = cached.examples
        self.paired = bool(len(table)) and bool(table["placement"][0] == Placement.CHOSEN)
        self.are_prompts = bool(len(table)) and bool(table["placement"][0] == Placement.PROMPT)
        self.sides = 2 if self.paired else 1
        first_targets = table["first_target"].reshape(-1, self.sides)
        empty, far = (first_targets == NO_TARGET).any(axis=1), (first_targets > seq_len).any(axis=1)
        self.chosen = np.flatnonzero(~empty & ~far) if chosen is None else chosen
        self.entries = (self.chosen[:, None] * self.sides + np.arange(self.sides)).ravel()
        self.lengths = table["length"][self.entries]
        self._starts = np.cumsum(table["length"])[self.entries] - self.lengths
        self.divisible = divisible = table["placement"][self.entries] == Placement.DIVISIBLE
        self.row_lengths, self.entry_of_row = cut_into_rows(self.lengths, divisible, seq_len)
        self.size = len(self.chosen)
        self.epoch_length = len(self.row_lengths)
        self.padding_share = padding_share(self.row_lengths, seq_len)
        self.empty = int(np.count_nonzero(empty))
        self.out_of_reach = int(np.count_nonzero(far & ~empty))
        too_long = ~divisible & (self.lengths > seq_len + 1)
        self.truncated = int(np.count_nonzero(too_long.reshape(-1, self.sides).any(axis=1)))

    def __len__(self) -> int:
        return self.epoch_length

    @property
    def details(self) -> np.ndarray:
        """A row of DETAIL_TABLE for each example."""
        return self.cached.details[self.chosen * self.sides]

    def row(self, index: int) -> Row:
        entry = self.entry_of_row[index]
        part = index - int(np.searchsorted(self.entry_of_row, entry))
        start = int(self._starts[entry]) + part * self.seq_len
        marked = self.cached.tokens.read(start, start + int(self.row_lengths[index]))
        begins = part == 0 and entry % self.sides == 0
        ids = marked & (TARGET_BIT - 1)
        if part and self.start_id is not None:
            ids[0] = self.start_id  # The token that it replaces was the last target of the row before.
        return Row(ids, marked[1:] >= TARGET_BIT, int(begins))

    def training_row(self, index: int, epoch: int, key: int) -> Row:
        example, side = divmod(index, self.sides)
        return self.row(shuffled(example, self.epoch_length // self.sides, key) * self.sides + side)

    def last_reply(self, index: int) -> tuple[list[int], list[int]]:
        """The ids before an example's last reply, and the reply's, however long. Plain text has neither."""
        entry = index * self.sides
        start, stop = self.cached.details["reply"][self.entries[entry]]
        marked = self.cached.tokens.read(int(self._starts[entry]), int(self._starts[entry] + stop))
        ids = (marked & (TARGET_BIT - 1)).tolist()
        return ids[:start], ids[start:]

    def fields(self, index: int) -> dict[str, Any]:
        """Gives what an example's record holds beside its tokens."""
        return self.cached.fields(self.entries[index * self.sides])

    def only(self, kept: np.ndarray) -> "ExampleRows":
        return ExampleRows(self.cached, self.seq_len, self.chosen[kept], self.start_id)

    def mark_used(self, used: np.ndarray, only_targets: bool = False) -> None:
        for _, marked in self.cached.tokens.scan():
            used[(marked[marked >= TARGET_BIT] if only_targets else marked) & (TARGET_BIT - 1)] = True


def cut_into_rows(lengths: np.ndarray, divisible: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens in each row, and the example that it is from. A text's next row repeats one token."""
    counts = np.where(divisible, (lengths + seq_len - 2) // seq_len, 1)
    owners = np.repeat(np.arange(len(lengths)), counts)
    parts = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return np.minimum(lengths[owners] - parts * seq_len, seq_len + 1), owners


def padding_share(filled: np.ndarray, seq_len: int) -> float:
    """The share of the positions that the model computes for nothing. `filled` has each row's tokens."""
    return 1 - float(np.minimum(filled, seq_len).mean()) / seq_len if len(filled) else 0.0
