"""Losses that teach a model to prefer one reply to another. Rows come in pairs, the chosen reply first."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from ane_train.data import Batch
from ane_train.errors import Error
from ane_train.runtime.batch import counted
from ane_train.training.losses import Loss

SIDES = np.array([1.0, -1.0])
"""The sign with which the chosen and the rejected reply enter a margin."""

LEAST_MISS = 1e-6
"""A mean log-probability nearer to 0 than this is rounding, and would make the odds infinite."""


class PreferenceLoss(Loss):
    """The mean over the pairs. Rows in which no target counts are padding."""

    def __init__(self, batch: Batch, beta: float) -> None:
        super().__init__(batch)
        if len(batch.tokens) % 2 or batch.segments is not None:
            raise Error("a preference pair is two whole rows, the chosen reply and then the rejected one")
        lengths = counted(batch).sum(axis=1).reshape(-1, 2)
        self._is_pair = lengths.any(axis=1)
        if not lengths[self._is_pair].all():
            row = np.flatnonzero((lengths == 0) & self._is_pair[:, None])[0]
            raise Error(f"the mask leaves no target in row {row}, which is half of a preference pair")
        self.beta, self.lengths = beta, lengths[self._is_pair]

    @property
    def count(self) -> int:
        return len(self.lengths)

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        of_rows = np.zeros((len(self._is_pair), 2))
        of_rows[self._is_pair] = self.reply_weights(self._replies(logprobs()))
        return of_rows.reshape(-1, 1) * counted(self.batch)

    def total(self, logprobs: np.ndarray) -> float:
        return float(self.losses(self._replies(logprobs)).sum())

    def metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        replies = self._replies(logprobs)
        margins = self.rewards(replies) @ SIDES
        return {
            "reward_margin": float(margins.sum()),
            # A tie, as every pair is before DPO's first update, is half right.
            "reward_accuracy": float((1 + np.sign(margins)).sum() / 2),
            "chosen_loss": float(-(replies / self.lengths)[:, 0].sum()),
        }

    @abstractmethod
    def rewards(self, replies: np.ndarray) -> np.ndarray:
        """From each reply's log-probability. Both are [pairs, 2]."""

    @abstractmethod
    def losses(self, replies: np.ndarray) -> np.ndarray:
        """Of each pair."""

    @abstractmethod
    def reply_weights(self, replies: np.ndarray) -> np.ndarray:
        """Minus the derivative of its pair's loss by each reply's log-probability."""

    def _replies(self, logprobs: np.ndarray) -> np.ndarray:
        return self._of_pairs(logprobs.sum(axis=1, dtype=np.float64))

    def _of_pairs(self, of_rows: np.ndarray) -> np.ndarray:
        return of_rows.reshape(-1, 2)[self._is_pair]


class Dpo(PreferenceLoss):
    """Direct preference optimization (Rafailov et al., 2023).

    `reference` is the log-probability of each row's reply under the model that training is held near.
    """

    def __init__(self, batch: Batch, beta: float, reference: np.ndarray) -> None:
        super().__init__(batch, beta)
        self._reference = self._of_pairs(reference)
        self.usual_weight = beta / 2

    def rewards(self, replies: np.ndarray) -> np.ndarray:
        return self.beta * (replies - self._reference)

    def losses(self, replies: np.ndarray) -> np.ndarray:
        return _surprise(self.rewards(replies) @ SIDES)

    def reply_weights(self, replies: np.ndarray) -> np.ndarray:
        return self.beta * _sigmoid(-self.rewards(replies) @ SIDES)[:, None] * SIDES


class Orpo(PreferenceLoss):
    """Odds ratio preference optimization (Hong et al., 2024), which learns the chosen reply as well."""

    def rewards(self, replies: np.ndarray) -> np.ndarray:
        return self.beta * replies / self.lengths

    def losses(self, replies: np.ndarray) -> np.ndarray:
        log_ratio, _ = self._odds(replies)
        return -(replies / self.lengths)[:, 0] + self.beta * _surprise(log_ratio)

    def reply_weights(self, replies: np.ndarray) -> np.ndarray:
        log_ratio, misses = self._odds(replies)
        weights = self.beta * _sigmoid(-log_ratio)[:, None] * SIDES / misses
        weights[:, 0] += 1
        return weights / self.lengths

    def _odds(self, replies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of each pair's odds ratio, and 1 minus each reply's probability for a token."""
        means = np.minimum(replies / self.lengths, -LEAST_MISS)
        misses = -np.expm1(means)
        return (means - np.log(misses)) @ SIDES, misses


def _surprise(logits: np.ndarray) -> np.ndarray:
    """Minus the logarithm of their sigmoid."""
    return np.logaddexp(0, -logits)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-_surprise(logits))
