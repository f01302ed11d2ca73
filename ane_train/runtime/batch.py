"""Checks a batch that a caller gave, and lays it out as the kernels expect."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ane_train.errors import Error
from ane_train.kernels import Recipe
from ane_train.model import ModelConfig


@dataclass(frozen=True)
class CheckedBatch:
    tokens: np.ndarray
    mask: np.ndarray | None
    count: int
    """The targets that count."""

    def lay_out(
        self, recipe: Recipe, lane: int, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> None:
        """Rows go side by side. Padding follows each row, unseen by causal attention, with weight 0."""
        rows = slice(lane * recipe.batch_size, (lane + 1) * recipe.batch_size)
        tokens = self.tokens[rows]
        weight = token_weight(recipe) * (1 if self.mask is None else self.mask[rows])
        for flat, values in ((inputs, tokens[:, :-1]), (targets, tokens[:, 1:]), (weights, weight)):
            flat.fill(0)
            flat.reshape(recipe.batch_size, -1)[: len(tokens), : tokens.shape[1] - 1] = values


def token_weight(recipe: Recipe) -> float:
    """It is the same in every step, so accumulated steps equal one large batch whatever the masks."""
    return float(np.float32(1 / (recipe.rows * recipe.seq_len)))


def check_batch(
    recipe: Recipe, tokens: ArrayLike, mask: ArrayLike | None, may_be_smaller: bool
) -> CheckedBatch:
    ids, full = _array("tokens", tokens), (recipe.rows, recipe.seq_len + 1)
    smaller = (
        may_be_smaller and ids.ndim == 2 and 1 <= ids.shape[0] <= full[0] and 2 <= ids.shape[1] <= full[1]
    )
    if ids.shape != full and not smaller:
        raise Error(f"tokens must have shape [batch_size, seq_len + 1] = {list(full)}, not {list(ids.shape)}")
    if ids.dtype.kind not in "iu":
        raise Error(f"tokens must be integers, not {ids.dtype}")
    vocabulary = recipe.config.vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        row, position = np.argwhere((ids < 0) | (ids >= vocabulary))[0]
        raise Error(
            f"token {ids[row, position]} in row {row} at position {position} is outside "
            f"the model's vocabulary of {vocabulary}"
        )
    if mask is None:
        return CheckedBatch(ids, None, ids[:, 1:].size)
    counted = _array("mask", mask)
    if counted.shape != ids[:, 1:].shape:
        raise Error(
            f"mask must have shape {list(ids[:, 1:].shape)}, one for each target, not {list(counted.shape)}"
        )
    if counted.dtype != bool and not np.isin(counted, (0, 1)).all():
        raise Error("mask must hold booleans, true where a target counts")
    return CheckedBatch(ids, counted.astype(bool), int(np.count_nonzero(counted)))


def check_vocabulary(config: ModelConfig, vocabulary: ArrayLike) -> np.ndarray:
    """The ids of a compact vocabulary, each once and in order."""
    ids = _array("vocabulary", vocabulary)
    if not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= config.vocab_size:
        raise Error(f"vocabulary must list token ids, whole numbers from 0 to {config.vocab_size - 1}")
    return np.unique(ids)


def _array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as problem:
        raise Error(f"{name} is not a rectangular array: {problem}") from None
