"""What the objectives of a pooled head share. Their losses see one row of outputs for each example."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import numpy as np

from ane_train.data import Batch
from ane_train.model.pooling import Pooling
from ane_train.runtime.pooling import example_places
from ane_train.support.errors import Error
from ane_train.training.losses import Loss
from ane_train.training.objectives.base import Objective


class PooledObjective(Objective):
    """Teaches a model one answer for a whole text."""

    answers: ClassVar[tuple[str, ...]]
    """The kinds of pooled head that it trains."""

    @classmethod
    def rate_share(cls, has_adapter: bool) -> float:
        """Gives half for all weights, as what the model knows already is most of what it is to do."""
        return 1.0 if has_adapter else 0.5

    @property
    def pooling(self) -> Pooling:
        model = self.scorer.model
        if not (pooling := model.config.pooling) or pooling.answer not in self.answers:
            job = pooling.job if pooling else "writes text"
            raise Error(
                f"{model.name} {job}, which this loss cannot train; finetune and fit give it the head that "
                "the data needs"
            )
        return pooling

    def labels(self, batch: Batch, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Gives the batch's label for each example, which has this shape."""
        wanted = (int(example_places(batch).sum()), *shape)
        labels = np.asarray(batch.arrays.get("labels", ()))
        if labels.shape != wanted or labels.dtype.kind not in "fiub" or not np.isfinite(labels).all():
            raise Error(
                f"the batch needs labels=, finite numbers of the shape {list(wanted)}: one for each example"
            )
        return labels


class PooledLoss(Loss):
    """It takes the outputs as the head gives them, or else as [examples, outputs], and answers in kind."""

    usual_weight: float | None = 1.0
    balances_experts = False

    @cached_property
    def places(self) -> np.ndarray:
        return example_places(self.batch)

    @abstractmethod
    def losses(self, outputs: np.ndarray) -> np.ndarray:
        """Gives each of the `count` losses."""

    @abstractmethod
    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        """Gives the derivative of their sum by each output."""

    @abstractmethod
    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Gives other numbers to log, `count` of each."""

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        given = logprobs()
        weights = np.zeros(given.shape, np.float32)
        weights[self.places if given.ndim == 3 else ...] = -self.slopes(self._of_examples(given))
        return weights

    def total(self, logprobs: np.ndarray) -> float:
        return float(self.losses(self._of_examples(logprobs)).sum())

    def metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        return {name: float(each.sum()) for name, each in self.measures(self._of_examples(logprobs)).items()}

    def by_example(self, logprobs: np.ndarray) -> np.ndarray:
        return np.column_stack([self.losses(self._of_examples(logprobs)), np.ones(self.count)])

    def _of_examples(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(outputs[self.places] if outputs.ndim == 3 else outputs, np.float64)
