"""Odds ratio preference optimization (Hong et al., 2024), which learns the chosen reply as well."""

import numpy as np

from ane_train.data import Batch
from ane_train.training.logits import sigmoid, surprise
from ane_train.training.losses import Loss
from ane_train.training.objectives.pairs import SIDES, PairObjective, PreferenceLoss

LEAST_MISS = 1e-6
"""A mean log-probability nearer to 0 than this is rounding, and would make the odds infinite."""


class Orpo(PairObjective):
    """Needs no reference model."""

    def loss(self, batch: Batch) -> Loss:
        return OrpoLoss(batch, self.options.beta)


class OrpoLoss(PreferenceLoss):
    """Adds a penalty on the pair's odds ratio to the cross-entropy of the chosen reply."""

    def rewards(self, replies: np.ndarray) -> np.ndarray:
        return self.beta * replies / self.lengths

    def losses(self, replies: np.ndarray) -> np.ndarray:
        log_ratio, _ = self._odds(replies)
        return -(replies / self.lengths)[:, 0] + self.beta * surprise(log_ratio)

    def reply_weights(self, replies: np.ndarray) -> np.ndarray:
        log_ratio, misses = self._odds(replies)
        weights = self.beta * sigmoid(-log_ratio)[:, None] * SIDES / misses
        weights[:, 0] += 1
        return weights / self.lengths

    def _odds(self, replies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the logarithm of each pair's odds ratio, and 1 minus each reply's mean probability."""
        means = np.minimum(replies / self.lengths, -LEAST_MISS)
        misses = -np.expm1(means)
        return (means - np.log(misses)) @ SIDES, misses
