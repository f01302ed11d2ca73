"""Regression: a number for each text. For a query and a passage, that makes a reranker."""

import math

import numpy as np

from ane_train.data import Batch
from ane_train.support.errors import Error
from ane_train.training.logits import sigmoid
from ane_train.training.losses import Loss
from ane_train.training.objectives.classify import SeveralClasses
from ane_train.training.objectives.pooled import PooledLoss, PooledObjective


class Regress(PooledObjective):
    """A batch's `labels` are each example's number."""

    answers = ("number", "probability")
    batch_arrays = ("labels",)

    @property
    def guessing_loss(self) -> float:
        return 1.0 if self.pooling.answer == "number" else math.log(2)

    def loss(self, batch: Batch) -> Loss:
        pooling, labels = self.pooling, self.labels(batch)[:, None]
        if len(pooling.labels) > 1:
            raise Error(f"this model gives {len(pooling.labels)} numbers, and only one can be trained")
        if pooling.answer == "number":
            return SquaredError(batch, labels, pooling.scale)
        if labels.size and not 0 <= labels.min() <= labels.max() <= 1:
            raise Error("this model gives a probability, so its labels must be from 0 to 1")
        return Relevance(batch, labels)


class SquaredError(PooledLoss):
    """Measures in units of the labels' spread, so that the loss starts near 1 whatever they count."""

    def __init__(self, batch: Batch, labels: np.ndarray, spread: float) -> None:
        super().__init__(batch)
        self._labels, self._spread = labels, spread
        self.usual_weight = 1 / spread

    @property
    def count(self) -> int:
        return len(self._labels)

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        return np.square((outputs - self._labels) / self._spread).ravel()

    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        return np.divide(2 * (outputs - self._labels), self._spread**2)

    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"mean_error": np.abs(outputs - self._labels).ravel()}


class Relevance(SeveralClasses):
    """Takes the cross-entropy of a sigmoid, as sentence-transformers does for a CrossEncoder."""

    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"mean_error": np.abs(sigmoid(outputs) - self._labels).ravel()}
