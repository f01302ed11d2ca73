"""Classification: one class for each text, or any number of them."""

import math

import numpy as np

from ane_train.data import Batch
from ane_train.support.errors import Error
from ane_train.training.logits import log_softmax, sigmoid, surprise
from ane_train.training.losses import Loss
from ane_train.training.objectives.pooled import PooledLoss, PooledObjective


class Classify(PooledObjective):
    """A batch's `labels` are each example's class, or for several classes a row of 0 and 1."""

    answers = ("class", "classes")
    batch_arrays = ("labels",)

    @classmethod
    def rate_share(cls, has_adapter: bool) -> float:
        return 1.0

    @property
    def guessing_loss(self) -> float:
        return math.log(len(self.pooling.labels) if self.pooling.answer == "class" else 2)

    def loss(self, batch: Batch) -> Loss:
        count = len(self.pooling.labels)
        if self.pooling.answer == "classes":
            return SeveralClasses(batch, self.labels(batch, (count,)))
        labels = self.labels(batch)
        if not np.isin(labels, np.arange(count)).all():
            raise Error(f"labels must be the numbers of classes, from 0 to {count - 1}")
        return OneClass(batch, labels.astype(np.int64))


class OneClass(PooledLoss):
    """Takes the cross-entropy of a softmax."""

    def __init__(self, batch: Batch, labels: np.ndarray) -> None:
        super().__init__(batch)
        self._labels = labels

    @property
    def count(self) -> int:
        return len(self._labels)

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        return -log_softmax(outputs)[np.arange(self.count), self._labels]

    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        slopes = np.exp(log_softmax(outputs))
        slopes[np.arange(self.count), self._labels] -= 1
        return slopes

    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"accuracy": outputs.argmax(axis=1) == self._labels}


class SeveralClasses(PooledLoss):
    """Takes the mean of a sigmoid's cross-entropy for each class. A label may lie between 0 and 1."""

    def __init__(self, batch: Batch, labels: np.ndarray) -> None:
        super().__init__(batch)
        self._labels = labels.astype(np.float64)
        self.usual_weight = 1 / labels.shape[1]

    @property
    def count(self) -> int:
        return len(self._labels)

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        return np.mean(surprise(-outputs) - self._labels * outputs, axis=1)

    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        return np.divide(sigmoid(outputs) - self._labels, outputs.shape[1])

    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """An example is right only if all of its classes are."""
        return {"accuracy": np.all((outputs > 0) == (self._labels > 0.5), axis=1)}
