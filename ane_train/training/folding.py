"""Runs several steps of one accumulation as one wide batch. They all read the same weights."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ane_train.data import Batch
from ane_train.data.batch import stacked
from ane_train.runtime.balancing import Balancing
from ane_train.training.losses import Loss


@dataclass(frozen=True)
class FoldedStep:
    """A step whose gradient has been added, and which may still wait for its turn."""

    checksum: int
    means: dict[str, float]
    """The means of its loss and its metrics, over all ranks."""
    count: int
    in_range: bool

    @classmethod
    def of_passes(cls, passes: Sequence[FoldedStep], count: int, metrics: Mapping[str, float]) -> FoldedStep:
        """Gives the one step that these passes make up, with means over `count`."""
        means = {"loss": 0.0}
        for each in passes:
            for name, mean in each.means.items():
                means[name] = means.get(name, 0.0) + mean * each.count / count
        return cls(0, means | dict(metrics), count, all(each.in_range for each in passes))


class Fold:
    """The losses of those steps, side by side. Each gains `balancing` times the experts' balancing loss."""

    def __init__(self, losses: Sequence[Loss], balancing: float = 0.0) -> None:
        self.batch, self.first = stacked([loss.batch for loss in losses]), losses[0]
        rows = len(losses[0].batch.tokens)
        ends = [rows * index for index in range(1, len(losses))]
        self._parts = list(zip(losses, map(slice, [0, *ends], [*ends, None]), strict=True))
        self._factor, self.balancing = balancing, None
        if balancing and any(loss.balances_experts for loss in losses):
            weights = balancing * np.concatenate(
                [_counts_by_row(loss) * loss.balances_experts for loss in losses]
            )
            self.balancing = Balancing(np.arange(len(weights)) // rows, weights, np.zeros(len(weights)))

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        def of(loss: Loss, rows: slice) -> np.ndarray:
            return loss.weights(lambda: logprobs()[rows])

        return np.concatenate([of(*part) for part in self._parts])

    def totals(self, logprobs: np.ndarray) -> list[dict[str, float]]:
        steps = []
        for loss, rows in self._parts:
            totals = {"loss": loss.total(logprobs[rows]), **loss.metrics(logprobs[rows])}
            if self.balancing:
                added = float(self.balancing.weights[rows] @ self.balancing.losses[rows])
                totals |= {"loss": totals["loss"] + added, "balancing": added / self._factor}
            steps.append(totals)
        return steps


def _counts_by_row(loss: Loss) -> np.ndarray:
    """Deals the loss's count out to its rows, by their targets."""
    targets = loss.batch.full_mask.sum(axis=1)
    return np.asarray(loss.count * targets / max(1, targets.sum()))


def checksum(batch: Batch) -> int:
    return zlib.crc32(np.ascontiguousarray(batch.tokens, "<i8").tobytes())
