"""The lengths of a data set's examples, and the row length that suits them."""

from dataclasses import dataclass

import numpy as np

from ane_train.data.packing import plan_rows, tokens_in_rows
from ane_train.data.rows import cut_into_rows, padding_share

ROW_MULTIPLE = 32  # The Neural Engine pads a row to a multiple of this anyway.
USUAL_ROW = 256  # For plain text, which any length suits.
GOOD_PADDING = 0.05
# Examples of one length can leave as little as ROW_MULTIPLE empty, which is good only in a row this long.
_MOST_GROWTH = round(ROW_MULTIPLE / GOOD_PADDING)
_USUAL_GROWTH = 8 * ROW_MULTIPLE


@dataclass(frozen=True, eq=False)
class Lengths:
    """The lengths of the examples. A stream of text or tokens counts as one, which is divisible."""

    tokens: np.ndarray  # Of each example, before any truncation.
    divisible: np.ndarray  # True for plain text, which may go on in another row.
    paired: bool = False  # Whether they are the halves of preference pairs, which are never packed.

    @property
    def longest(self) -> int:
        return int(self.tokens.max())

    @property
    def mean(self) -> float:
        return float(self.tokens.mean())

    def quantile(self, share: float) -> int:
        """The length that this share of the examples do not exceed."""
        return int(np.quantile(self.tokens, share, method="inverted_cdf"))

    def padding_share(self, seq_len: int, pack: bool) -> float:
        lengths, _ = cut_into_rows(self.tokens, self.divisible, seq_len)
        return padding_share(tokens_in_rows(plan_rows(lengths, seq_len + 1)) if pack else lengths, seq_len)

    def row_length(self, limit: int, pack: bool, least: int = ROW_MULTIPLE) -> int:
        """The shortest `seq_len`, from `least` to `limit`, that truncates no reply.

        With `pack` it is the shortest that also leaves under GOOD_PADDING, or else the best short one.
        """
        needed = np.where(self.divisible, np.minimum(self.tokens - 1, USUAL_ROW), self.tokens - 1).max()
        if len(self.tokens) == 1 and self.divisible[0]:  # A short stream must fill a row and leave some over.
            return max(1, min(limit, max(least, USUAL_ROW), self.longest // 2))
        first = min(limit, -(-max(int(needed), least) // ROW_MULTIPLE) * ROW_MULTIPLE)
        if not pack:
            return first
        shares = {}
        for seq_len in range(first, min(limit, first + _MOST_GROWTH) + 1, ROW_MULTIPLE):
            if (share := self.padding_share(seq_len, pack)) < GOOD_PADDING:
                return seq_len
            if seq_len <= first + _USUAL_GROWTH:
                shares[seq_len] = share
        return min(shares, key=shares.__getitem__)
