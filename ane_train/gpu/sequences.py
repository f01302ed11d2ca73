"""How the tokens of a pass belong to sequences: all that a node knows beyond its own token."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from ane_train.gpu.limits import QUERY_BLOCK
from ane_train.model.layers import Attention

State = tuple[mx.array, ...]
"""What a recurrent node hands from one token to the next. Each array has a row for each sequence."""

Recurrence = Callable[[Sequence[mx.array], mx.array, State | None], tuple[mx.array, State]]
"""Takes inputs, their positions and the state before them, to its result and the state after them."""


class Sequences(ABC):
    """`positions` is [rows, tokens], and counts from the start of each token's own sequence.

    `is_long` marks the tokens whose sequences take LongRoPE's long factors.
    """

    types: np.ndarray | None = None
    """Each token's type, unless all are 0."""

    def __init__(self, positions: np.ndarray, is_long: np.ndarray) -> None:
        self.positions, self.is_long = positions, is_long

    @cached_property
    def offsets(self) -> mx.array:
        """The positions, for MLX."""
        return mx.array(self.positions.astype(np.int32))

    @abstractmethod
    def attend(self, node: Attention, layer: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        """Runs attention. All arrays are [rows, heads, tokens, head size]."""

    @abstractmethod
    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[mx.array]) -> mx.array:
        """Runs a layer's recurrent node from each sequence's state."""


class Rows(Sequences):
    """Whole sequences. If a row has several, `ends` has the column before which all that see a token lie.

    `states` gets each recurrent layer's state at the end.
    """

    def __init__(
        self,
        positions: np.ndarray,
        is_long: np.ndarray,
        ends: np.ndarray | None = None,
        states: dict[int, State] | None = None,
    ) -> None:
        super().__init__(positions, is_long)
        is_packed = ends is not None and (ends < positions.shape[1]).any()
        self._ends, self._states = ends if is_packed else None, states

    def attend(self, node: Attention, layer: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        length = q.shape[2]
        window = min(node.window or length, length)
        if not node.is_causal:
            return self._attend_both_ways(window, q, k, v)
        if length <= 2 * QUERY_BLOCK:
            return self._attend_block(0, 0, window, q, k, v)
        blocks = []
        for start in range(0, length, QUERY_BLOCK):
            first = max(0, start - window + 1)
            if self._ends is not None:
                first = int(np.argmax((self._ends > start).any(axis=0)))
            own, seen = slice(start, start + QUERY_BLOCK), slice(first, start + QUERY_BLOCK)
            attend = mx.checkpoint(partial(self._attend_block, start, first, window))
            blocks.append(attend(q[:, :, own], k[:, :, seen], v[:, :, seen]))
        return mx.concatenate(blocks, axis=2)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[mx.array]) -> mx.array:
        result, state = recurrence(inputs, self.offsets, None)
        if self._states is not None:
            self._states[layer] = state
        return result

    def _attend_both_ways(self, window: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        length = q.shape[2]
        ends = np.full((1, length), length) if self._ends is None else self._ends

        def attend(own: slice, seen: slice, *heads: mx.array) -> mx.array:
            is_near = mx.abs(mx.arange(length)[own, None] - mx.arange(length)[seen]) < window
            mask = is_near & (mx.array(ends[:, None, own, None]) == mx.array(ends[:, None, None, seen]))
            return mx.fast.scaled_dot_product_attention(*heads, scale=1.0, mask=mask)

        if length <= 2 * QUERY_BLOCK:
            return attend(slice(length), slice(length), q, k, v)
        blocks = []
        for start in range(0, length, QUERY_BLOCK):
            own = slice(start, start + QUERY_BLOCK)
            first = max(start - window + 1, int(np.argmax((ends > start).any(axis=0))))
            seen = slice(first, min(own.stop + window - 1, int(ends[:, own].max())))
            blocks.append(
                mx.checkpoint(partial(attend, own, seen))(q[:, :, own], k[:, :, seen], v[:, :, seen])
            )
        return mx.concatenate(blocks, axis=2)

    def _attend_block(
        self, start: int, first: int, window: int, q: mx.array, k: mx.array, v: mx.array
    ) -> mx.array:
        """Takes the queries from column `start` on against the keys from column `first` on."""
        stop = start + q.shape[2]
        if self._ends is None:
            return causal_attention(q, k, v, window)
        queries, keys = mx.arange(start, stop)[:, None], slice(first, stop)
        behind = self.offsets[:, None, start:stop, None] - self.offsets[:, None, None, keys]
        is_within = queries < mx.array(self._ends[:, None, None, keys])
        mask = (mx.arange(first, stop) <= queries) & is_within & (behind < window)
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0, mask=mask)


def causal_attention(q: mx.array, k: mx.array, v: mx.array, window: int) -> mx.array:
    """Attends from the last tokens of a sequence to themselves, and to those before."""
    size = window if window < k.shape[2] else -1
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0, mask="causal", window_size=size)
