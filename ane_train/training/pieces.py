"""Runs a batch that has more rows than the device, for a loss in which every example depends on the others.

This is GradCache (Gao et al., 2021). The pieces run forward for their outputs, the loss gives the outputs'
gradients, and each piece runs again with its own. Only the outputs are held in between.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ane_train.autotune.executors import AnyExecutor
from ane_train.data import Batch
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.executor import Weigh
from ane_train.runtime.pooling import example_places
from ane_train.runtime.scales import MOST_TRIES
from ane_train.support.errors import RangeError
from ane_train.training.losses import Loss


def is_in_pieces(batch: Batch) -> bool:
    return "texts" in batch.arrays


def outputs_in_pieces(executor: AnyExecutor, batch: Batch) -> np.ndarray:
    """Gives the outputs of all the batch's examples, [examples, outputs]."""
    return np.concatenate([_forward(executor, piece) for piece in _cut(executor, batch, Ranks())])


class Pieces:
    """Adds one loss's gradient. Its results are [examples, outputs]."""

    def __init__(self, executor: AnyExecutor, loss: Loss, ranks: Ranks) -> None:
        self._executor, self._loss = executor, loss
        self._pieces = _cut(executor, loss.batch, ranks)
        self._outputs = list[np.ndarray]()
        self._weights = list[np.ndarray]()

    def backward(self, layer_done: Callable[[int], None] | None, wait: bool) -> tuple[np.ndarray, bool]:
        """Does what `Executor.backward` does. The last piece runs forward only once, and so goes first."""
        *others, last = self._pieces
        with self._executor.keeping_scales():
            self._outputs = [_forward(self._executor, piece) for piece in others]

        def weigh_last(outputs: Callable[[], np.ndarray]) -> np.ndarray:
            self._weigh([*self._outputs[: len(others)], outputs()[example_places(last)]])
            return self._weigher(len(others))(outputs)

        weighers = [weigh_last, *map(self._weigher, range(len(others)))]
        in_range = True
        for turn, (piece, weigh) in enumerate(zip([last, *others], weighers, strict=True)):
            ending = (layer_done, wait) if turn == len(others) else (None, False)
            in_range &= self._executor.backward(piece, weigh, *ending, self._loss.usual_weight)[1]
        return np.concatenate(self._outputs), in_range

    def calibrate(self, gradients: np.ndarray) -> np.ndarray:
        """Does what `Executor.calibrate` does. It finds the scales on the piece with the most to learn."""
        executor = self._executor
        with executor.keeping_scales():
            self._weigh([_forward(executor, piece) for piece in self._pieces])
        order = np.argsort([-np.abs(each).max(initial=0) for each in self._weights]).tolist()
        executor.calibrate(self._pieces[order[0]], self._weigher(order[0]))
        waiting = order[1:]
        for _ in range(MOST_TRIES):
            if all([executor.backward(self._pieces[index], self._weigher(index))[1] for index in waiting]):
                return np.concatenate(self._outputs)
            gradients.fill(0)  # The scales have backed off.
            waiting = order
        raise RangeError("the gradients overflow fp16 at every loss scale; the model's weights have diverged")

    def _weigh(self, outputs: list[np.ndarray]) -> None:
        weights = self._loss.weights(lambda: np.concatenate(outputs))
        self._outputs, self._weights = outputs, np.split(weights, np.cumsum(list(map(len, outputs)))[:-1])

    def _weigher(self, index: int) -> Weigh:
        def weigh(_: Callable[[], np.ndarray]) -> np.ndarray:
            places, own = example_places(self._pieces[index]), self._weights[index]
            weights = np.zeros((*places.shape, own.shape[1]), np.float32)
            weights[places] = own
            return weights

        return weigh


def _cut(executor: AnyExecutor, batch: Batch, ranks: Ranks) -> list[Batch]:
    """Gives the pieces. Every rank must run as many, so one with fewer adds some in which nothing counts."""
    rows = executor.spec.step_rows
    pieces = [batch.only(slice(first, first + rows)) for first in range(0, len(batch.tokens), rows)]
    first = pieces[0]
    idle = Batch(first.tokens, np.zeros_like(first.full_mask), first.segments)
    return [idle] * (int(ranks.largest(len(pieces))[0]) - len(pieces)) + pieces


def _forward(executor: AnyExecutor, piece: Batch) -> np.ndarray:
    outputs: np.ndarray = executor.logprobs(piece)[example_places(piece)]
    return outputs
