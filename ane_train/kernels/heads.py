"""How channels become attention heads, and RoPE. Head order and RoPE pairing are defined here alone."""

from __future__ import annotations

import numpy as np

from ane_train.mil import Graph, Value
from ane_train.model import ModelConfig


class Heads:
    """Moves between activations, [1, heads * size, 1, rows * length], and the operands of attention."""

    def __init__(self, graph: Graph, config: ModelConfig, rows: int) -> None:
        self._graph = graph
        self._rows = rows
        self._size = config.head_dim
        self._group = config.num_attention_heads // config.num_key_value_heads

    def split(self, x: Value) -> Value:
        """To [1, rows * heads, size, length]."""
        graph, channels, length = self._graph, x.shape[1], x.shape[3] // self._rows
        if self._rows > 1:
            x = graph.transpose(graph.reshape(x, (1, channels, self._rows, length)), (0, 2, 1, 3))
        return graph.reshape(x, (1, self._rows * channels // self._size, self._size, length))

    def merge(self, x: Value) -> Value:
        graph, channels, length = self._graph, x.shape[1] * self._size // self._rows, x.shape[3]
        if self._rows > 1:
            x = graph.transpose(graph.reshape(x, (1, self._rows, channels, length)), (0, 2, 1, 3))
        return graph.reshape(x, (1, channels, 1, self._rows * length))

    def split_queries(self, x: Value) -> Value:
        """To [1, rows * KV heads, group * length, size]."""
        return self.group(self._graph.transpose(self.split(x), (0, 1, 3, 2)))

    def merge_queries(self, x: Value) -> Value:
        return self.merge(self._graph.transpose(self.ungroup(x), (0, 1, 3, 2)))

    def group(self, x: Value) -> Value:
        """Stacks query head h with the others that read KV head h // group.

        K and V are never repeated, and a matmul over the stacked axis sums their gradients over the group.
        """
        _, heads, length, width = x.shape
        return self._graph.reshape(x, (1, heads // self._group, self._group * length, width))

    def ungroup(self, x: Value) -> Value:
        _, heads, length, width = x.shape
        return self._graph.reshape(x, (1, heads * self._group, length // self._group, width))


def rope_tables(config: ModelConfig, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and sines, [head size, positions]. As in transformers, channel i pairs with i + size / 2."""
    angles = np.outer(np.tile(config.rope_frequencies(), 2), positions.astype(np.float64))
    return np.cos(angles), np.sin(angles)


def rotate(graph: Graph, x: Value, cos: Value, sin: Value) -> Value:
    """RoPE with tables [1, 1, size, tokens]; negated sines give its backward.

    The halves swap through a constant matmul, because slicing a head apart is silently wrong before M4.
    """
    size, tokens = cos.shape[2:]
    heads = x.shape[1] // size
    swap = np.eye(size, k=-size // 2) - np.eye(size, k=size // 2)
    split = graph.reshape(x, (1, heads, size, tokens))
    swapped = graph.matmul(graph.constant(np.tile(swap, (1, heads, 1, 1))), split)
    return graph.reshape(graph.add(graph.mul(split, cos), graph.mul(swapped, sin)), x.shape)
