"""Embeddings: each anchor is to be nearer to its positive than to the batch's other positives and negatives.

It is sentence-transformers' MultipleNegativesRankingLoss, but for the texts that cannot be negatives.
"""

import math
from collections.abc import Iterator

import numpy as np

from ane_train.data import Batch
from ane_train.runtime.pooling import unit_vectors
from ane_train.support.errors import Error
from ane_train.training.logits import log_softmax
from ane_train.training.losses import Loss
from ane_train.training.objectives.pooled import PooledLoss, PooledObjective

SCALE = 20.0
"""Multiplies the cosines. It is 1 over the usual temperature."""
ANCHORS_AT_ONCE = 128


class Contrastive(PooledObjective):
    """A batch's `texts` has a row for each record: the examples that are its anchor, positive and negatives.

    A row may end in -1. Examples with equal `text_keys` count as one text.
    """

    answers = ("embedding",)
    own_options = ("mini_batch_size",)
    batch_arrays = ("texts", "text_keys")

    @property
    def guessing_loss(self) -> float:
        return math.log(2 * self.options.batch_size)

    def loss(self, batch: Batch) -> Loss:
        assert self.pooling
        return ContrastiveLoss(batch)


class ContrastiveLoss(PooledLoss):
    """No text is a negative for an anchor that it equals, or whose positive it is anywhere in the batch."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        examples, texts = int(self.places.sum()), np.asarray(batch.arrays.get("texts", ()))
        is_table = texts.ndim == 2 and texts.shape[1] > 1 and texts.dtype.kind == "i"
        if not is_table or not texts.size or texts[:, :2].min() < 0 or texts.max() >= examples:
            raise Error(
                "the batch needs texts=, with a row for each record: the numbers of the examples that are "
                "its anchor, its positive and any negatives"
            )
        keys = np.asarray(batch.arrays.get("text_keys", np.arange(examples)))
        if keys.shape != (examples,):
            raise Error(f"text_keys must have one number for each of the batch's {examples} examples")
        self._anchors, self._candidates = texts[:, 0], np.unique(texts[:, 1:][texts[:, 1:] >= 0])
        self._positives = np.searchsorted(self._candidates, texts[:, 1])
        _, self._keys = np.unique(keys, return_inverse=True)
        self._pairs = self._pair_codes(self._anchors, texts[:, 1])

    @property
    def count(self) -> int:
        return len(self._anchors)

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [-logprobs[right] for _, logprobs, right in self._chunks(unit_vectors(outputs)[0])]
        )

    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        units, lengths = unit_vectors(outputs)
        d_units, candidates = np.zeros_like(units), units[self._candidates]
        for anchors, logprobs, right in self._chunks(units):
            d_logits = np.exp(logprobs)
            d_logits[right] -= 1
            np.add.at(d_units, anchors, SCALE * d_logits @ candidates)
            d_units[self._candidates] += SCALE * d_logits.T @ units[anchors]
        return np.divide(d_units - units * (d_units * units).sum(axis=1, keepdims=True), lengths)

    def measures(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """An anchor is right if its positive is the nearest text of the batch."""
        hits = [
            logprobs.argmax(axis=1) == right[1]
            for _, logprobs, right in self._chunks(unit_vectors(outputs)[0])
        ]
        return {"accuracy": np.concatenate(hits)}

    def _chunks(
        self, units: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        """Yields some anchors, their log-probabilities over the candidates, and their positives' places."""
        candidates = units[self._candidates]
        for first in range(0, self.count, ANCHORS_AT_ONCE):
            anchors = self._anchors[first : first + ANCHORS_AT_ONCE]
            right = np.arange(len(anchors)), self._positives[first : first + ANCHORS_AT_ONCE]
            is_spared = np.isin(self._pair_codes(anchors[:, None], self._candidates), self._pairs)
            is_spared |= self._keys[anchors, None] == self._keys[self._candidates]
            is_spared[right] = False
            yield (
                anchors,
                log_softmax(np.where(is_spared, -np.inf, SCALE * units[anchors] @ candidates.T)),
                right,
            )

    def _pair_codes(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Gives a number for each two texts, whichever of them is the anchor."""
        one, other = self._keys[first], self._keys[second]
        return np.add(np.minimum(one, other) * len(self._keys), np.maximum(one, other))
