"""The rows of a pooled head's data. In place of tokens, a row's `ids` are the numbers of its records."""

from __future__ import annotations

import numpy as np

from ane_train.data.rows.examples import Row, padding_share
from ane_train.data.rows.packing import Deal
from ane_train.data.rows.shuffle import shuffled


class RecordRows:
    """Lays the records in `chosen`, which have so many tokens each, in rows of `seq_len`."""

    paired = are_prompts = False

    def __init__(self, chosen: np.ndarray, lengths: np.ndarray, seq_len: int, packed: bool) -> None:
        self.chosen, self.size, self.seq_len = chosen, len(chosen), seq_len
        self._deal = Deal(lengths, seq_len) if packed else None
        self.epoch_length = self.size if self._deal is None else len(self._deal)
        self.padding_share = padding_share(lengths if self._deal is None else self._deal.filled, seq_len)

    def __len__(self) -> int:
        return self.epoch_length

    def row(self, index: int, key: int = 0) -> Row:
        items = [index] if self._deal is None else self._deal.items(index, key)
        return Row(self.chosen[items], None, len(items))

    def training_row(self, index: int, epoch: int, key: int) -> Row:
        return self.row(shuffled(index, self.epoch_length, key), key)

    def mark_used(self, used: np.ndarray, only_targets: bool = False) -> None:
        """Marks nothing, since a pooled head has no use for a list of tokens."""
