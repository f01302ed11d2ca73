"""The classifier and the loss, a chunk of tokens at a time. The softmax is always on the host."""

from __future__ import annotations

import numpy as np

from ane_train import native
from ane_train.errors import Error
from ane_train.kernels import Recipe
from ane_train.kernels.offload import classifier_tokens, logit_buffers
from ane_train.model.config import CLASSIFIER, EMBEDDING
from ane_train.runtime import Levels, Pipeline, Turns
from ane_train.runtime.classifier_share import DeviceShare, ShareLane


def classifier_name(recipe: Recipe) -> str:
    return EMBEDDING if recipe.config.tie_word_embeddings else CLASSIFIER


class Classifier:
    """The weights. `vocabulary`, if given, lists the only ids that enter the softmax."""

    table: np.ndarray

    def __init__(self, pipeline: Pipeline, recipe: Recipe, vocabulary: np.ndarray | None) -> None:
        config = recipe.config
        self.recipe = recipe
        self.rows = config.vocab_size if vocabulary is None else len(vocabulary)
        self.share = DeviceShare(pipeline, recipe, self.rows)
        self._pipeline = pipeline
        self._vocabulary = vocabulary
        self._revision: int | None = None
        if vocabulary is not None:
            self._row_of = np.full(config.vocab_size, -1, np.int32)
            self._row_of[vocabulary] = np.arange(self.rows)
            self.table = np.zeros((self.rows, config.hidden_size), np.float32)
            self._d_compact = np.zeros_like(self.table)

    def prepare(self) -> None:
        pipeline, name = self._pipeline, classifier_name(self.recipe)
        self.share.programs.load()
        if self._revision == pipeline.model.revision:
            return
        with pipeline.counters.timed("staging"):
            if self._vocabulary is None:
                self.table = pipeline.weights.on_host(name)
            else:
                self.table[...] = pipeline.model.parameters[name][self._vocabulary]
            self.share.stage(self.table)
        self._revision = pipeline.model.revision

    def compact(self, targets: np.ndarray, weights: np.ndarray) -> None:
        """Turns the ids in `targets` into rows of the compact vocabulary."""
        if self._vocabulary is None:
            return
        rows = np.where(weights > 0, self._row_of[targets], 0)
        if rows.min() < 0:
            raise Error(f"token {targets[rows.argmin()]} is a target, but is not in the compact vocabulary")
        targets[:] = rows

    def accumulator(self, d_table: np.ndarray) -> np.ndarray:
        """Where a pass adds the gradient of `table`."""
        return d_table if self._vocabulary is None else self._d_compact

    def complete(self, d_table: np.ndarray) -> None:
        """Once the queue is empty, moves a compact vocabulary's gradient to the rows that it belongs to."""
        if self._vocabulary is not None:
            d_table[self._vocabulary] += self._d_compact
            self._d_compact.fill(0)

    def discard(self) -> None:
        """After a pass that failed."""
        self.share.programs.drain()
        if self._vocabulary is not None:
            self._d_compact.fill(0)

    def close(self) -> None:
        self.share.programs.close()


class Head:
    """Takes one lane's features to `loss`, the sum of weight times loss over its tokens."""

    def __init__(self, classifier: Classifier, features: np.ndarray, queue: native.GemmQueue) -> None:
        recipe = classifier.recipe
        self.targets = np.zeros(recipe.tokens, np.int32)
        self.weights = np.zeros(recipe.tokens, np.float32)
        self.loss = 0.0
        self.worst_miss = 0.0
        """After `backward`: the most probability that any target lacked, from 0 to 1."""
        self._classifier = classifier
        self._features = features
        self._queue = queue
        self._chunk = classifier_tokens(recipe)
        self._columns = np.arange(self._chunk)
        self._on_device = ShareLane(classifier.share)
        self._host_rows = slice(classifier.share.rows, classifier.rows)
        self._logits = [
            np.zeros((classifier.rows, self._chunk), np.float32) for _ in range(logit_buffers(recipe))
        ]

    def forward(self) -> Turns:
        self.loss = 0.0
        for span in self._spans():
            yield from self._add_loss(span, self._logits[0][:, : span.stop - span.start], gradient=False)

    def backward(self, d_features: np.ndarray, d_table: np.ndarray | None, scales: Levels) -> Turns:
        """Also writes `d_features`, and queues the addition to `d_table`."""
        self.loss = self.worst_miss = 0.0
        tickets: list[int | None] = [None] * len(self._logits)
        d_features.fill(0)
        for index, span in enumerate(self._spans()):
            slot = index % len(tickets)
            if (ticket := tickets[slot]) is not None:
                self._queue.wait(ticket)
            d_logits = self._logits[slot][:, : span.stop - span.start]
            yield from self._add_loss(span, d_logits, gradient=True)
            at_targets = d_logits[self.targets[span], self._columns[: d_logits.shape[1]]]
            self.worst_miss = max(self.worst_miss, -float(at_targets.min() / self.weights[span].max()))
            self._on_device.start_backward(d_logits, scales)
            if len(table := self._classifier.table[self._host_rows]):
                native.gemm(table, d_logits[self._host_rows], d_features[:, span], True)
            yield
            self._on_device.add_gradient(d_features[:, span], scales)
            if d_table is not None:
                target = self._classifier.accumulator(d_table)
                tickets[slot] = self._queue.submit(
                    d_logits, self._features[:, span], target, False, True, 1.0, 1.0
                )

    def _spans(self) -> list[slice]:
        tokens = len(self.targets)
        spans = (slice(start, min(start + self._chunk, tokens)) for start in range(0, tokens, self._chunk))
        return [span for span in spans if self.weights[span].any()]

    def _add_loss(self, span: slice, logits: np.ndarray, gradient: bool) -> Turns:
        self._on_device.start_forward(self._features[:, span])
        if len(table := self._classifier.table[self._host_rows]):
            native.gemm(table, self._features[:, span], logits[self._host_rows])
        yield
        self._on_device.read_logits(logits)
        self.loss += native.cross_entropy(logits, self.targets[span], self.weights[span], gradient)
