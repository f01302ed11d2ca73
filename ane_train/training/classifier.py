"""The classifier and the loss, a chunk of tokens at a time. The softmax is always on the host."""

from __future__ import annotations

import numpy as np

from ane_train import native
from ane_train.errors import Error
from ane_train.kernels import Recipe, classifier_kernels
from ane_train.kernels.offload import classifier_chunks, classifier_tokens
from ane_train.runtime import EMBEDDING, Levels, Pipeline
from ane_train.runtime.programs import Call, Programs, finish
from ane_train.runtime.workspace import Workspace


def classifier_name(recipe: Recipe) -> str:
    return EMBEDDING if recipe.config.tie_word_embeddings else "lm_head.weight"


class Classifier:
    """`vocabulary`, if given, lists the only ids that enter the softmax."""

    def __init__(
        self, pipeline: Pipeline, recipe: Recipe, queue: native.GemmQueue, vocabulary: np.ndarray | None
    ) -> None:
        config = recipe.config
        self._pipeline = pipeline
        self._queue = queue
        self._name = classifier_name(recipe)
        self._vocabulary = vocabulary
        self._rows = config.vocab_size if vocabulary is None else len(vocabulary)
        self._chunk = classifier_tokens(recipe)
        self._revision: int | None = None
        self.targets = np.zeros(recipe.tokens, np.int32)
        self.weights = np.zeros(recipe.tokens, np.float32)
        # The queue reads one chunk's gradient while the next chunk's logits are made.
        buffers = 2 if recipe.trains_base and recipe.tokens > self._chunk else 1
        self._logits = [np.zeros((self._rows, self._chunk), np.float32) for _ in range(buffers)]
        self._shared = DeviceShare(pipeline, recipe, self._rows)
        if vocabulary is not None:
            self._row_of = np.full(config.vocab_size, -1, np.int32)
            self._row_of[vocabulary] = np.arange(self._rows)
            self._table = np.zeros((self._rows, config.hidden_size), np.float32)
            self._d_table = np.zeros_like(self._table)

    def prepare(self) -> None:
        self._shared.programs.load()
        if self._revision == self._pipeline.model.revision:
            return
        with self._pipeline.counters.timed("staging"):
            if self._vocabulary is None:
                self._table = self._pipeline.weights.on_host(self._name)
            else:
                self._table[...] = self._pipeline.model.parameters[self._name][self._vocabulary]
            self._shared.stage(self._table)
        self._revision = self._pipeline.model.revision

    def compact_targets(self) -> None:
        """Turns the ids in `targets` into rows of the compact vocabulary."""
        if self._vocabulary is None:
            return
        rows = np.where(self.weights > 0, self._row_of[self.targets], 0)
        if rows.min() < 0:
            raise Error(
                f"token {self.targets[rows.argmin()]} is a target, but is not in the compact vocabulary"
            )
        self.targets[:] = rows

    def loss(self, features: np.ndarray) -> float:
        """The sum of weight times loss."""
        return sum(self._chunk_loss(features, span, self._logits[0], False) for span in self._spans())

    def backward(
        self, features: np.ndarray, d_features: np.ndarray, d_table: np.ndarray | None, scales: Levels
    ) -> float:
        """Gives the loss, writes `d_features`, and queues the addition to `d_table`."""
        total, first = 0.0, self._shared.rows
        tickets: list[int | None] = [None] * len(self._logits)
        d_features.fill(0)
        for index, span in enumerate(self._spans()):
            slot = index % len(tickets)
            if (ticket := tickets[slot]) is not None:
                self._queue.wait(ticket)
            total += self._chunk_loss(features, span, self._logits[slot], True)
            d_logits = self._logits[slot][:, : span.stop - span.start]
            self._shared.start_backward(d_logits, scales)
            if first < self._rows:
                native.gemm(self._table[first:], d_logits[first:], d_features[:, span], True)
            self._shared.add_gradient(d_features[:, span], scales)
            if d_table is not None:
                target = d_table if self._vocabulary is None else self._d_table
                tickets[slot] = self._queue.submit(d_logits, features[:, span], target, False, True, 1.0, 1.0)
        return total

    def complete(self, d_table: np.ndarray) -> None:
        """Once the queue is empty, moves a compact vocabulary's gradient to the rows that it belongs to."""
        if self._vocabulary is not None:
            d_table[self._vocabulary] += self._d_table
            self._d_table.fill(0)

    def discard(self) -> None:
        """After a pass that failed."""
        self._shared.programs.drain()
        if self._vocabulary is not None:
            self._d_table.fill(0)

    def close(self) -> None:
        self._shared.programs.close()

    def _spans(self) -> list[slice]:
        tokens = len(self.targets)
        spans = (slice(start, min(start + self._chunk, tokens)) for start in range(0, tokens, self._chunk))
        return [span for span in spans if self.weights[span].any()]

    def _chunk_loss(self, features: np.ndarray, span: slice, buffer: np.ndarray, gradient: bool) -> float:
        logits, first = buffer[:, : span.stop - span.start], self._shared.rows
        self._shared.start_forward(features[:, span])
        if first < self._rows:
            native.gemm(self._table[first:], features[:, span], logits[first:])
        self._shared.read_logits(logits)
        return native.cross_entropy(logits, self.targets[span], self.weights[span], gradient)


class DeviceShare:
    """The leading rows of the vocabulary, which the device multiplies while the host does the others."""

    def __init__(self, pipeline: Pipeline, recipe: Recipe, vocabulary: int) -> None:
        kernels = classifier_kernels(recipe, vocabulary)
        self._counters = pipeline.counters
        self._chunks = classifier_chunks(recipe, vocabulary)
        self.rows = self._chunks[-1].stop if self._chunks else 0
        self.programs = Programs(pipeline.device, kernels.values(), pipeline.model, pipeline.counters, None)
        # A chunk takes the place of a layer: it has its own weights and results, and shares the programs.
        workspace = Workspace(pipeline.device, kernels.values(), kept={"logits", "d_logits", "d_features"})
        indices = range(len(self._chunks))
        self._calls = {
            name: [self.programs.call(kernel, index, *workspace.ports(kernel, index)) for index in indices]
            for name, kernel in kernels.items()
        }
        values = {
            name for kernel in kernels.values() for name in (*kernel.inputs.slots, *kernel.outputs.slots)
        }
        self._regions = {name: [workspace.home(name, index) for index in indices] for name in values}
        self._running: list[Call] = []

    def stage(self, table: np.ndarray) -> None:
        for index, chunk in enumerate(self._chunks):
            self._regions["classifier"][index].crop(*table[chunk].shape).write(table[chunk])
            self._counters.weight_bytes += table[chunk].size * 2

    def start_forward(self, features: np.ndarray) -> None:
        if self._chunks:
            self._write("features", 0, features, 1.0)
        for index in range(len(self._chunks)):
            self._start("classifier", index)

    def read_logits(self, logits: np.ndarray) -> None:
        self._finish()
        for index, chunk in enumerate(self._chunks):
            self._read("logits", index, logits[chunk], 1.0, None)

    def start_backward(self, d_logits: np.ndarray, scales: Levels) -> None:
        """The classifier's loss scale is the last of `scales`."""
        for index, chunk in enumerate(self._chunks):
            scales.see(-1, self._write("d_logits", index, d_logits[chunk], scales.values[-1]))
            self._start("classifier_backward", index)

    def add_gradient(self, d_features: np.ndarray, scales: Levels) -> None:
        self._finish()
        for index in range(len(self._chunks)):
            scales.see(-1, self._read("d_features", index, d_features, 1 / scales.values[-1], d_features))

    def _start(self, kernel: str, index: int) -> None:
        self._running.append(self._calls[kernel][index])
        self._running[-1].start()
        self._counters.dispatches += 1

    def _finish(self) -> None:
        running, self._running = self._running, []
        finish([call for call in running if call.started])

    def _write(self, name: str, index: int, values: np.ndarray, scale: float) -> float:
        self._counters.staged_bytes += values.size * 2
        return self._regions[name][index].crop(*values.shape).write(values, scale)

    def _read(
        self, name: str, index: int, target: np.ndarray, scale: float, base: np.ndarray | None
    ) -> float:
        self._counters.staged_bytes += target.size * 2
        return self._regions[name][index].crop(*target.shape).read(target, scale, base)
