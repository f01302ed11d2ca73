"""What training makes small. Any function of the targets' log-probabilities can be a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ane_train.data import Batch
from ane_train.errors import Error
from ane_train.runtime.batch import counted, for_each_target


class Loss(ABC):
    """The loss of one batch: `total` over `count`. Accumulated steps and ranks add up both."""

    usual_weight: float | None = None
    """For a loss whose weights fade as a batch is learnt: their size before that."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @property
    @abstractmethod
    def count(self) -> int:
        """How many things the mean is over, such as targets."""

    @abstractmethod
    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        """Minus the derivative of `total` by each log-probability. Asking for those costs a pass."""

    @abstractmethod
    def total(self, logprobs: np.ndarray) -> float: ...

    def metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        """Other numbers to log, as totals over `count`."""
        return {}


class CrossEntropy(Loss):
    """The mean over the targets that count."""

    @property
    def count(self) -> int:
        return int(np.count_nonzero(counted(self.batch)))

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        return counted(self.batch)

    def total(self, logprobs: np.ndarray) -> float:
        return -float(logprobs.sum(dtype=np.float64))


class Weighted(Loss):
    """-(weights * logprobs).sum(), with the caller's weights, which may have either sign."""

    def __init__(self, batch: Batch, weights: ArrayLike) -> None:
        super().__init__(batch)
        self._weights = for_each_target("weights", weights, batch.tokens)
        if self._weights.dtype.kind not in "fiub" or not (np.abs(self._weights) < 1e30).all():
            raise Error("weights must hold finite numbers, one for each target")

    @property
    def count(self) -> int:
        return 1

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        return self._weights * counted(self.batch)

    def total(self, logprobs: np.ndarray) -> float:
        return -float((self._weights * logprobs).sum(dtype=np.float64))
