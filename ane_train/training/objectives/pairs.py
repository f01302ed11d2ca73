"""What the objectives on preference pairs share. Replies come in twos, the chosen one first."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from ane_train.data import Batch
from ane_train.data.segments import reply_numbers
from ane_train.options import Options
from ane_train.support.errors import Error
from ane_train.training.losses import Loss
from ane_train.training.objectives.base import Objective, Scorer, name_with_beta

SIDES = np.array([1.0, -1.0])
"""The sign with which the chosen and the rejected reply enter a margin."""


class PairObjective(Objective):
    """Teaches a model to prefer one reply to another."""

    takes_pairs = True
    own_options = ("beta",)
    cross_entropy = "chosen_loss"

    def __init__(self, scorer: Scorer, options: Options) -> None:
        if not options.beta:
            raise Error("with --beta 0 the pairs' preferences would teach nothing; give a number above 0")
        super().__init__(scorer, options)

    @classmethod
    def describe(cls, options: Options) -> str:
        return name_with_beta(options)


class PreferenceLoss(Loss):
    """Takes the mean over the pairs. Rows in which no target counts are padding."""

    def __init__(self, batch: Batch, beta: float) -> None:
        super().__init__(batch)
        self._numbers, replies = reply_numbers(batch)
        if replies % 2:
            raise Error(
                "a preference pair is two whole rows, or two segments with targets: the chosen reply, and "
                "then the rejected one"
            )
        lengths = sum_by_reply(batch, batch.full_mask).reshape(-1, 2)
        self._is_pair = np.asarray(lengths.any(axis=1))
        if not lengths[self._is_pair].all():
            row = np.flatnonzero((lengths == 0) & self._is_pair[:, None])[0]
            raise Error(f"the mask leaves no target in row {row}, which is half of a preference pair")
        self.beta, self.lengths = beta, lengths[self._is_pair]

    @property
    def count(self) -> int:
        return len(self.lengths)

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        of_replies = np.zeros((len(self._is_pair) + 1, 2))  # A packed batch may have none.
        of_replies[:-1][self._is_pair] = self.reply_weights(self._replies(logprobs()))
        return of_replies.ravel()[self._numbers] * self.batch.full_mask

    def total(self, logprobs: np.ndarray) -> float:
        return float(self.losses(self._replies(logprobs)).sum())

    def by_example(self, logprobs: np.ndarray) -> np.ndarray:
        return np.column_stack([self.losses(self._replies(logprobs)), np.ones(self.count)])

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
        """Gives each reply's reward from its log-probability. Both are [pairs, 2]."""

    @abstractmethod
    def losses(self, replies: np.ndarray) -> np.ndarray:
        """Gives the loss of each pair."""

    @abstractmethod
    def reply_weights(self, replies: np.ndarray) -> np.ndarray:
        """Gives minus the derivative of its pair's loss by each reply's log-probability."""

    def _replies(self, logprobs: np.ndarray) -> np.ndarray:
        return self._of_pairs(sum_by_reply(self.batch, logprobs))

    def _of_pairs(self, of_replies: np.ndarray) -> np.ndarray:
        return of_replies.reshape(-1, 2)[self._is_pair]


def sum_by_reply(batch: Batch, of_targets: np.ndarray) -> np.ndarray:
    if batch.segments is None:
        return of_targets.sum(axis=1, dtype=np.float64)
    (numbers, count), mask = reply_numbers(batch), batch.full_mask
    return np.bincount(numbers[mask], of_targets[mask], count)
