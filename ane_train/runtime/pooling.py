"""How a pooled head reads a batch.

All of an example's tokens are inputs, so the last column of `tokens` is padding. The mask marks the inputs
that are pooled. The outputs are [rows, seq_len, outputs], and are 0 but at each example's first such token.
"""

from __future__ import annotations

import numpy as np

from ane_train.data import Batch
from ane_train.model.network import LEAST_LENGTH
from ane_train.model.pooling import PooledToken


def example_numbers(batch: Batch) -> np.ndarray:
    """Gives each pooled token a number above 0 that only those of its own example share, and the rest 0."""
    starts = np.zeros(batch.full_mask.shape, bool)
    starts[:, 0] = True
    if batch.segments is not None:
        starts[:, 1:] = batch.segments[:, 1:-1] != batch.segments[:, :-2]
    numbers: np.ndarray = np.cumsum(starts).reshape(starts.shape) * batch.full_mask
    return numbers


def example_places(batch: Batch) -> np.ndarray:
    """Marks where the examples' outputs stand, so `outputs[places]` is [examples, outputs], in order."""
    numbers = example_numbers(batch)
    found, firsts = np.unique(numbers, return_index=True)
    places = np.zeros(numbers.shape, bool)
    places.flat[firsts[found > 0]] = True
    return places


def pooling_matrix(token: PooledToken, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each token's share in each example, [examples, tokens], and each example's first token."""
    columns = np.flatnonzero(numbers)
    _, firsts, examples, counts = np.unique(
        numbers[columns], return_index=True, return_inverse=True, return_counts=True
    )
    shares = np.zeros((len(firsts), len(numbers)), np.float32)
    if token == "mean":
        shares[examples, columns] = 1 / counts[examples]
    else:
        chosen = firsts if token == "first" else firsts + counts - 1
        shares[np.arange(len(firsts)), columns[chosen]] = 1
    return shares, columns[firsts]


def unit_vectors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the rows at unit length, and the lengths that they had."""
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), LEAST_LENGTH)
    return vectors / lengths, lengths
