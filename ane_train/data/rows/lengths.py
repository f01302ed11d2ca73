"""The lengths of a data set's examples, and the row length that suits them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from ane_train.data.rows.examples import cut_into_rows, padding_share
from ane_train.data.rows.packing import Packing, plan_rows, tokens_in_rows
from ane_train.data.rows.trees import TreePlan
from ane_train.data.tokens.examples import Placement
from ane_train.data.tokens.prefixes import Prefixes
from ane_train.data.tokens.token_cache import NO_TARGET, CachedTokens
from ane_train.support.cells import CELL, CELL_ROWS

ROW_MULTIPLE = 32  # The Neural Engine pads a row to a multiple of this anyway.
USUAL_ROW = 256  # For plain text, which any length suits.
GOOD_PADDING = 0.05
# Examples of one length can leave as little as ROW_MULTIPLE empty, which is good only in a row this long.
_MOST_GROWTH = round(ROW_MULTIPLE / GOOD_PADDING)
_USUAL_GROWTH = 8 * ROW_MULTIPLE
USUAL_LENGTHS = (32, *(size << power for power in range(10) for size in (64, 96)))
_MOST_COST = 1.08  # of a usual length, in tokens computed


@dataclass(frozen=True, eq=False)
class Lengths:
    """The lengths of the examples. A stream of text or tokens counts as one, which is divisible."""

    tokens: np.ndarray  # Of each example, before any truncation.
    divisible: np.ndarray  # True for plain text, which may go on in another row.
    paired: bool = False  # Whether they are the halves of preference pairs.
    is_stream: bool = False
    text_beside: int = 0  # The tokens of any streams that are mixed with the examples.
    origin: Sequence[tuple[CachedTokens, np.ndarray]] = ()  # The files, each with its examples' entries.
    pooled_loss: str = ""  # For a pooled head's data, the loss that it is for, and how many records it has.
    records: int = 0

    @classmethod
    def of_stream(cls, tokens: int) -> Lengths:
        return cls(np.array([tokens]), np.array([True]), is_stream=True)

    @classmethod
    def of_examples(cls, parts: Sequence[CachedTokens]) -> Lengths:
        return cls.of_entries(
            [(each, np.flatnonzero(each.examples["first_target"] != NO_TARGET)) for each in parts]
        )

    @classmethod
    def of_all(cls, examples: Sequence[CachedTokens], stream_tokens: int) -> Lengths:
        """Gives the lengths of data that has examples, streams or both."""
        if not examples:
            return cls.of_stream(stream_tokens)
        return replace(cls.of_examples(examples), text_beside=stream_tokens)

    @classmethod
    def of_entries(cls, origin: Sequence[tuple[CachedTokens, np.ndarray]]) -> Lengths:
        table = np.concatenate([part.examples[entries] for part, entries in origin])
        placements = table["placement"]
        paired = bool((placements >= Placement.CHOSEN).any())
        return cls(table["length"].copy(), placements == Placement.DIVISIBLE, paired, origin=origin)

    @cached_property
    def prefixes(self) -> Prefixes:
        if not self.origin:
            return Prefixes(np.zeros_like(self.tokens), np.zeros_like(self.tokens))
        shared = [part.prefixes.shared[entries] for part, entries in self.origin]
        groups = [part.prefixes.groups[entries] + (n << 32) for n, (part, entries) in enumerate(self.origin)]
        return Prefixes(np.concatenate(shared), np.concatenate(groups))

    @property
    def longest_tree(self) -> int:
        """The most tokens of an example, or of a pair whose prompt is there once."""
        if not self.paired:
            return self.longest
        return int((self.tokens[::2] + self.tokens[1::2] - self.prefixes.shared[1::2]).max())

    @property
    def longest(self) -> int:
        return int(self.tokens.max())

    @property
    def longest_prompt(self) -> int:
        """The most tokens that come before an example's last reply."""
        return max((int(part.details["reply"][entries, 0].max()) for part, entries in self.origin), default=0)

    @property
    def are_prompts(self) -> bool:
        """Whether the model is to write the replies."""
        return any(part.examples["placement"][0] == Placement.PROMPT for part, _ in self.origin)

    @property
    def mean(self) -> float:
        return float(self.tokens.mean())

    def quantile(self, share: float) -> int:
        """The length that this share of the examples do not exceed."""
        return int(np.quantile(self.tokens, share, method="inverted_cdf"))

    def cut_by(self, seq_len: int) -> int:
        """Counts the examples, or the pairs, that do not fit in a row and cannot go on in another."""
        is_cut = ~self.divisible & (self.tokens > seq_len + 1)
        return int(is_cut.reshape(-1, 2 if self.paired else 1).any(axis=1).sum())

    def rows(self, seq_len: int, pack: Packing) -> int:
        """Counts the rows that the examples take."""
        if self.are_prompts:
            return len(self.tokens)
        return len(self._tree_plan(seq_len) if pack is Packing.TREES else self._row_fillings(seq_len, pack))

    def padding_share(self, seq_len: int, pack: Packing | bool) -> float:
        if pack is Packing.TREES:
            return self._tree_plan(seq_len).padding_share
        return padding_share(self._row_fillings(seq_len, pack), seq_len)

    def row_length(self, limit: int, pack: Packing | bool, least: int = ROW_MULTIPLE) -> int:
        """Suggests a `seq_len`, from `least` to `limit`, that truncates no reply and leaves little padding.

        It is one of a few usual lengths unless that costs much, so that other data finds its programs cached.
        """
        first = self.shortest_row(limit, pack, least)
        if self.is_stream:
            return first
        step = CELL if pack is Packing.TREES and first in CELL_ROWS else ROW_MULTIPLE
        lengths = range(first, min(limit, first + _MOST_GROWTH) + 1, step) if pack else [first]
        share = cache(lambda seq_len: self.padding_share(seq_len, pack))
        best = next((each for each in lengths if share(each) < GOOD_PADDING), None)
        best = best or min((each for each in lengths if each <= first + _USUAL_GROWTH), key=share)
        for usual in (each for each in USUAL_LENGTHS if first <= each <= min(limit, 3 * best // 2)):
            if (1 - share(usual)) * _MOST_COST >= 1 - share(best):
                return usual
        return best

    def shortest_row(self, limit: int, pack: Packing | bool, least: int = ROW_MULTIPLE) -> int:
        """Gives the shortest `seq_len`, from `least` to `limit`, that truncates no reply."""
        if self.is_stream:  # A short stream must fill a row and leave some over.
            return max(1, min(limit, max(least, USUAL_ROW), self.longest // 2))
        needed = np.where(self.divisible, np.minimum(self.tokens - 1, USUAL_ROW), self.tokens - 1).max()
        if pack is Packing.TREES and self.paired:
            needed = self.longest_tree - 1
        least = max(int(needed), least, min(USUAL_ROW, self.text_beside // 2))
        multiple = CELL if pack is Packing.TREES and least in CELL_ROWS else ROW_MULTIPLE
        return min(limit, -(-least // multiple) * multiple)

    def _tree_plan(self, seq_len: int) -> TreePlan:
        return TreePlan(self.tokens, self.divisible, self.prefixes, self.paired, seq_len)

    def _row_fillings(self, seq_len: int, pack: Packing | bool) -> np.ndarray:
        lengths, _ = cut_into_rows(self.tokens, self.divisible, seq_len)
        return tokens_in_rows(plan_rows(lengths, seq_len + 1)) if pack and not self.paired else lengths
