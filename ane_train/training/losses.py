"""What training makes small. Any function of the targets' log-probabilities can be a loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ane_train.data import Batch
from ane_train.data.segments import reply_numbers
from ane_train.runtime.batch import for_each_target
from ane_train.support.errors import Error


@dataclass(frozen=True)
class Score:
    """The totals of a loss and of its metrics over some batches."""

    totals: dict[str, float]
    count: int
    """How many things the means are over: targets, or preference pairs."""
    examples: int
    targets: int
    by_example: list[list[float]]
    """Each example's part of the loss's total, and of `count`."""
    replies: list[dict[str, Any]] = field(default_factory=list)
    """A few that the model wrote for the score, to show."""

    @classmethod
    def of_all(cls, scores: Iterable[Score]) -> Score:
        parts = [each for each in scores if each.totals]
        names = dict.fromkeys(name for each in parts for name in each.totals)
        return cls(
            {name: _total(name, parts) for name in names},
            sum(each.count for each in parts),
            sum(each.examples for each in parts),
            sum(each.targets for each in parts),
            [example for each in parts for example in each.by_example],
            [reply for each in parts for reply in each.replies],
        )

    @property
    def means(self) -> dict[str, float]:
        """It is empty if nothing was scored."""
        return {name: total / self.count for name, total in self.totals.items() if self.count}


def _total(name: str, scores: list[Score]) -> float:
    """Adds a metric up. One that only some of the scores have keeps the mean that it has over those."""
    having = [each for each in scores if name in each.totals]
    total = sum(each.totals[name] for each in having)
    if len(having) == len(scores):
        return total
    return total * sum(each.count for each in scores) / max(1, sum(each.count for each in having))


class Loss(ABC):
    """The loss of one batch: `total` over `count`. Accumulated steps and ranks add up both."""

    usual_weight: float | None = None
    """For a loss whose weights fade as a batch is learnt: their size before that."""
    balances_experts = True
    """Whether training every weight of a mixture of experts adds the balancing loss to it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @property
    @abstractmethod
    def count(self) -> int:
        """How many things the mean is over, such as targets."""

    @abstractmethod
    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        """Gives minus the derivative of `total` by each log-probability. Asking for those costs a pass."""

    @abstractmethod
    def total(self, logprobs: np.ndarray) -> float: ...

    def metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        """Gives other numbers to log, as totals over `count`."""
        return {}

    def by_example(self, logprobs: np.ndarray) -> np.ndarray:
        """Gives the parts of `total` and of `count` that are independent of each other, as [parts, 2]."""
        return np.array([[self.total(logprobs), self.count]])

    def score(self, logprobs: np.ndarray) -> Score:
        totals = {"loss": self.total(logprobs), **self.metrics(logprobs)}
        by_example = self.by_example(logprobs).tolist()
        return Score(totals, self.count, self.batch.examples, self.batch.targets, by_example)


class CrossEntropy(Loss):
    """Takes the mean over the targets that count."""

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.batch.full_mask))

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        return self.batch.full_mask

    def total(self, logprobs: np.ndarray) -> float:
        return -float(logprobs.sum(dtype=np.float64))

    def by_example(self, logprobs: np.ndarray) -> np.ndarray:
        mask = self.batch.full_mask
        _, example = np.unique(reply_numbers(self.batch)[0][mask], return_inverse=True)
        return np.column_stack([np.bincount(example, -logprobs[mask]), np.bincount(example)])


class Weighted(Loss):
    """-(weights * logprobs).sum(), with the caller's weights, which may have either sign."""

    balances_experts = False

    def __init__(self, batch: Batch, weights: ArrayLike, output_shape: tuple[int, ...] = ()) -> None:
        super().__init__(batch)
        self._weights = for_each_target("weights", weights, batch.tokens, output_shape)
        if self._weights.dtype.kind not in "fiub" or not (np.abs(self._weights) < 1e30).all():
            raise Error("weights must hold finite numbers, one for each target")

    @property
    def count(self) -> int:
        return 1

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        return (self._weights.T * self.batch.full_mask.T).T  # A pooled head's have a third axis.

    def total(self, logprobs: np.ndarray) -> float:
        return -float((self._weights * logprobs).sum(dtype=np.float64))
