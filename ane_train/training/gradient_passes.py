"""Runs losses forward and backward, and sums their gradients over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ane_train.autotune.executors import AnyExecutor
from ane_train.model import FlatParameters, Model, mapped
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.batch import token_weight
from ane_train.training.accumulation import Accumulation
from ane_train.training.folding import Fold, FoldedStep, checksum
from ane_train.training.losses import Loss
from ane_train.training.pieces import Pieces, is_in_pieces
from ane_train.training.reduction import GradientReduction


class GradientPasses:
    """Adds to a trainer's gradients, and leaves the counting of steps and the updates to the trainer."""

    def __init__(self, model: Model, executor: AnyExecutor, gradients: FlatParameters, ranks: Ranks) -> None:
        self._model, self._executor, self._gradients, self._ranks = model, executor, gradients, ranks
        self._reduction = GradientReduction(ranks, gradients)

    def add(
        self, losses: Sequence[Loss], group: Accumulation, closes: bool, finds_scales: bool
    ) -> list[FoldedStep]:
        """Adds the gradients of these steps in one pass. The last of them `closes` the accumulation."""
        fold = self._fold(losses)
        if finds_scales:
            logprobs, in_range = self._calibrate(fold), True
        else:
            overlap = self._reduction.layer_done if closes and self._ranks.size > 1 else None
            logprobs, in_range = self._backward(fold, overlap, closes)
        mapped.check_all(self._model.parameters.values())  # A file that was cut short reads as zeros.
        totals = fold.totals(logprobs)
        sums = np.array(
            [[*each.values(), loss.count] for each, loss in zip(totals, losses, strict=True)], float
        )
        if self._ranks.size > 1:
            with self._executor.counters.timed("reduce"):
                if closes:
                    self._reduction.complete()
                    group.is_summed = True
                sums = self._ranks.total(sums.ravel()).reshape(sums.shape)
        steps = []
        for loss, names, (*own, count) in zip(losses, totals, sums.tolist(), strict=True):
            means = {name: total / max(count, 1) for name, total in zip(names, own, strict=True)}
            steps.append(FoldedStep(checksum(loss.batch), means, int(count), in_range))
        return steps

    def alone(self, loss: Loss) -> tuple[float, dict[str, np.ndarray]]:
        """Gives a batch's mean loss and its gradients. It overwrites the buffer and the scales."""
        self._gradients.buffer.fill(0)
        fold = self._fold([loss])
        total = fold.totals(self._calibrate(fold))[0]["loss"]
        factor = np.float32(1 / (loss.count * token_weight(self._executor.spec)))
        return total / loss.count, {name: each * factor for name, each in self._gradients.arrays.items()}

    def finish_sum(self, group: Accumulation) -> None:
        """Finishes the sum for a run that resumed inside a fold, whose gradients are all on rank 0."""
        if self._ranks.size > 1 and not group.is_summed:
            with self._executor.counters.timed("reduce"):
                self._executor.wait_for_gradients()
                self._reduction.complete()

    def _fold(self, losses: Sequence[Loss]) -> Fold:
        # Under an adapter the routers are frozen, so there is nothing to balance.
        network = self._model.config.network
        return Fold(losses, network.balancing if network.experts and not self._model.adapter else 0.0)

    def _backward(
        self, fold: Fold, overlap: Callable[[int], None] | None, wait: bool
    ) -> tuple[np.ndarray, bool]:
        if is_in_pieces(fold.batch):
            return Pieces(self._executor, fold.first, self._ranks).backward(overlap, wait)
        return self._executor.backward(
            fold.batch, fold.weights, overlap, wait, fold.first.usual_weight, fold.balancing
        )

    def _calibrate(self, fold: Fold) -> np.ndarray:
        if is_in_pieces(fold.batch):
            return Pieces(self._executor, fold.first, self._ranks).calibrate(self._gradients.buffer)
        return self._executor.calibrate(fold.batch, fold.weights, fold.balancing)
