"""A reward model (Bradley and Terry, 1952): the chosen text is to get a higher number than the rejected."""

import math

import numpy as np

from ane_train.data import Batch
from ane_train.support.errors import Error
from ane_train.training.logits import sigmoid, surprise
from ane_train.training.losses import Loss
from ane_train.training.objectives.pairs import SIDES
from ane_train.training.objectives.pooled import PooledLoss, PooledObjective


class Reward(PooledObjective):
    """A batch's examples come in twos, the chosen one first."""

    answers = ("number", "probability")

    @property
    def guessing_loss(self) -> float:
        return math.log(2)

    def loss(self, batch: Batch) -> Loss:
        loss = RewardLoss(batch)
        if loss.places.sum() % 2 or len(self.pooling.labels) > 1:
            raise Error(
                "a reward model has one output, and takes examples in twos: chosen, and then rejected"
            )
        return loss


class RewardLoss(PooledLoss):
    """Takes the mean over the pairs."""

    @property
    def count(self) -> int:
        return int(self.places.sum()) // 2

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        return surprise(_margins(outputs))

    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        return np.outer(-sigmoid(-_margins(outputs)), SIDES).reshape(-1, 1)

    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        margins = _margins(outputs)
        return {"reward_margin": margins, "reward_accuracy": (1 + np.sign(margins)) / 2}


def _margins(outputs: np.ndarray) -> np.ndarray:
    return np.matmul(outputs.reshape(-1, 2), SIDES)
