"""Attention over a long row or cache. The host runs small programs for each pair of blocks not hidden."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ane_train.kernels.builder import HostFragment, HostWork, Kernel, Runner
from ane_train.kernels.operands import Operand, Positions
from ane_train.kernels.ops.attention import Attention
from ane_train.kernels.ops.attention_blocks import BlockPrograms, Blocks
from ane_train.kernels.ops.base import CUT, Program, Steps
from ane_train.kernels.spec import Spec


class Pair(NamedTuple):
    """The numbers of a block of queries and of a block of keys."""

    queries: int
    keys: int


class Mask(Protocol):
    """Says which keys each query sees."""

    def pairs(self) -> list[Pair]:
        """Lists the pairs of blocks that some pass may need."""

    def pattern(self, positions: Positions, row: int, pair: Pair) -> bytes | None:
        """Gives a key that is equal for pairs with equal masks; None if no query sees any of the keys."""

    def hidden(self, pattern: bytes) -> np.ndarray:
        """Booleans, [keys, queries]."""


@dataclass(frozen=True, kw_only=True)
class AttentionSweep(HostWork):
    """One pass over the pairs of blocks, which `runtime/blocked_attention.py` schedules.

    Forward reads queries, keys and values, and writes the context. Backward reads all four and the context's
    gradient, and writes the other three gradients.
    """

    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]
    kernels: Sequence[Kernel]
    op: BlockedAttention
    is_backward: bool

    def schedule(self, runner: Runner) -> None:
        runner.attend_in_blocks(self)


class BlockedAttention(Attention):
    @cached_property
    def programs(self) -> BlockPrograms:
        blocks = Blocks.of(self.spec, self.node)
        return BlockPrograms(self.spec, blocks, self.wiring.name_pattern, self.wiring.layers)

    def mask(self) -> Mask:
        blocks = self.programs.blocks
        if not self.node.is_causal:
            return RowMask(self.spec, blocks, self.node.window, is_causal=False)
        if self.spec.branching:
            return TreeMask(self.spec, blocks, self.node.window)
        if not self.spec.cache:
            return RowMask(self.spec, blocks, self.node.window)
        whole = self._mask_input().from_positions
        assert whole
        return CacheMask(self.spec, blocks, whole)

    def saves(self) -> list[Operand]:
        return [*self.inputs, self.output]

    def forward(self) -> Steps:
        queries, *keys_and_values = self.inputs
        steps: Steps = [Program("qkv")]
        if self.spec.cache:
            steps += [step for step in super().forward() if isinstance(step, HostFragment)]
            keys_and_values = list(self.cached())
        reads, kernels = (queries, *keys_and_values), self.programs.forward
        sweep = AttentionSweep(
            reads=reads, writes=(self.output,), kernels=kernels, op=self, is_backward=False
        )
        return [*steps, sweep, Program("wo")]

    def backward(self) -> Steps:
        q, k, v = self.node.inputs
        reads, kernels = (*self.inputs, self.output, self.d_output), self.programs.backward
        sweep = AttentionSweep(
            reads=reads, writes=tuple(self.d_inputs), kernels=kernels, op=self, is_backward=True
        )
        steps: Steps = [Program("wo_backward"), sweep]
        if self.spec.plan != "classic":
            return [*steps, Program("qkv_backward"), q, k, v]
        return [*steps, Program("q_backward"), q, CUT, Program("kv_backward"), k, v]


class RowMask:
    """In a row, a query sees one stretch of keys: from the start of its example or window, up to itself.

    Unless it `is_causal`, the stretch goes on to the end of that example or window.
    """

    def __init__(self, spec: Spec, blocks: Blocks, window: int | None, is_causal: bool = True) -> None:
        self._length = spec.row_length
        self._segmented = spec.segmented or not is_causal
        self._is_causal = is_causal
        self._blocks = blocks
        self._window = window or spec.row_length

    def pairs(self) -> list[Pair]:
        queries, keys = self._blocks.queries, self._blocks.keys
        ahead = 0 if self._is_causal else queries - 1 + self._window - 1
        pairs = []
        for start in range(0, self._length, queries):
            first, last = max(0, start - self._window + 1), min(start + ahead, self._length - 1)
            pairs += [Pair(start // queries, block) for block in range(first // keys, last // keys + 1)]
        return pairs

    def pattern(self, positions: Positions, row: int, pair: Pair) -> bytes | None:
        queries, keys = self._blocks.queries, self._blocks.keys
        places = np.arange(pair.queries * queries, min((pair.queries + 1) * queries, self._length))
        before = positions.of_columns[row * self._length + places] if self._segmented else places
        stretches = np.zeros((2, queries), np.int16)
        stops = places + 1
        if not self._is_causal:
            assert positions.ends is not None
            stops = np.minimum(positions.ends[row * self._length + places], places + self._window)
        ends = np.stack([places - np.minimum(before, self._window - 1), stops])
        stretches[:, : len(places)] = np.clip(ends - pair.keys * keys, 0, keys)
        return stretches.tobytes() if (stretches[0] < stretches[1]).any() else None

    def hidden(self, pattern: bytes) -> np.ndarray:
        first, stop = np.frombuffer(pattern, np.int16).reshape(2, -1)
        keys = np.arange(self._blocks.keys, dtype=np.int16)[:, None]
        hidden: np.ndarray = (keys < first) | (keys >= stop)
        return hidden


class TreeMask:
    """In a row that branches, a query may see keys far before it, whatever its window."""

    def __init__(self, spec: Spec, blocks: Blocks, window: int | None) -> None:
        self._spec, self._blocks, self._window = spec, blocks, window
        self._positions: Positions | None = None
        self._patterns: dict[tuple[int, Pair], bytes | None] = {}

    def pairs(self) -> list[Pair]:
        return RowMask(self._spec, self._blocks, None).pairs()

    def pattern(self, positions: Positions, row: int, pair: Pair) -> bytes | None:
        if positions is not self._positions:
            self._positions, self._patterns = positions, {}
        if (row, pair) not in self._patterns:
            self._patterns[row, pair] = self._work_out(positions, row * self._spec.row_length, pair)
        return self._patterns[row, pair]

    def hidden(self, pattern: bytes) -> np.ndarray:
        return np.unpackbits(np.frombuffer(pattern, np.uint8)).view(bool).reshape(self._blocks.keys, -1)

    def _work_out(self, positions: Positions, first: int, pair: Pair) -> bytes | None:
        blocks, length = self._blocks, self._spec.row_length
        queries = np.arange(pair.queries * blocks.queries, min((pair.queries + 1) * blocks.queries, length))
        keys = np.arange(pair.keys * blocks.keys, min((pair.keys + 1) * blocks.keys, length))
        assert positions.ends is not None
        if positions.ends[first + keys].max() <= queries[0]:
            return None
        hidden = np.ones((blocks.keys, blocks.queries), bool)
        hidden[: len(keys), : len(queries)] = positions.hidden(first, queries, keys, self._window).T
        return None if hidden.all() else np.packbits(hidden).tobytes()


class CacheMask:
    """Generation has few queries, so it works out the mask of the whole cache, once in each pass."""

    def __init__(self, spec: Spec, blocks: Blocks, whole: Callable[[Positions], np.ndarray]) -> None:
        self._count = spec.cache // blocks.keys
        self._keys = blocks.keys
        self._whole = whole
        self._positions: Positions | None = None
        self._patterns: list[bytes | None] = []

    def pairs(self) -> list[Pair]:
        return [Pair(0, block) for block in range(self._count)]

    def pattern(self, positions: Positions, row: int, pair: Pair) -> bytes | None:
        if positions is not self._positions:
            parts = np.split(self._whole(positions).T < 0, self._count)
            self._positions, self._patterns = positions, [None if p.all() else p.tobytes() for p in parts]
        return self._patterns[pair.keys]

    def hidden(self, pattern: bytes) -> np.ndarray:
        return np.frombuffer(pattern, bool).reshape(self._keys, -1)
