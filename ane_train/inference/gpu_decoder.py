"""Runs sequences through the model on the GPU, and gives the logits of their next tokens."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ane_train.gpu import gpu_errors, network
from ane_train.gpu.cache import CachedSequences, KvCache, Part
from ane_train.gpu.matrices import Dense
from ane_train.gpu.scope import Scope
from ane_train.gpu.weights import GpuWeights
from ane_train.inference.slots import History, Slots
from ane_train.model.layers import RESIDUAL
from ane_train.runtime.schedule import Counters
from ane_train.support.errors import Error

CACHE_STEP = 256
"""The cache grows by multiples of this many slots."""


class GpuDecoder:
    """Does what `Decoder` does, with passes of any width."""

    width = 512
    most_sequences = 64

    def __init__(self, weights: GpuWeights, length: int, counters: Counters) -> None:
        network.check_network(weights.network)
        self._weights, self._counters, self.config = weights, counters, weights.model.config
        self.is_recurrent = self.config.network.is_recurrent
        self.capacity = _rounded_up(length)
        self.slots = Slots(self.capacity)
        self._cache: KvCache | None = None
        self._revision: int | None = None

    @property
    def is_current(self) -> bool:
        return self._revision == self._weights.model.revision

    def reset(self) -> None:
        weights = self._weights
        with self._counters.timed("staging"), gpu_errors():
            weights.prepare()
        head = weights.matrix(weights.network.lm_head.table)
        is_single = isinstance(head, Dense) and head.values.dtype == mx.float32
        self._cache = KvCache(weights.network, self.capacity, mx.float32 if is_single else mx.float16)
        self.slots, self._revision = Slots(self.capacity), weights.model.revision

    def spoil(self) -> None:
        self._revision = None

    def reserve(self, length: int) -> None:
        if length <= self.capacity:
            return
        assert self._cache
        capacity = _rounded_up(max(length, self.capacity * 5 // 4))
        with gpu_errors():
            self._cache.grow(capacity)
        self.capacity = capacity
        self.slots.grow(capacity)

    def run(self, parts: Sequence[tuple[History, int]]) -> None:
        assert self._cache
        tokens = np.array([[token for history, count in parts for token in history.tokens[-count:]]])
        own = [Part(history.slots, count, history.is_long, history.states) for history, count in parts]
        self._scope = Scope(self._weights, CachedSequences(self._cache, own), is_generating=True)
        last_branches = [layer[-1] for layer in self._weights.network.layers]
        with self._counters.timed("gpu"), gpu_errors():
            for done in network.run_layers(self._scope, tokens):
                layer, self._residual = done.scope.layer or 0, done.values[RESIDUAL]
                done.values.clear()
                # The GPU runs each layer while Python writes the next.
                if done.branch is last_branches[layer]:
                    mx.async_eval(self._residual, [part.states.get(layer, ()) for part in own])
            if tokens.size > self.most_sequences:  # or a long prompt's passes would all be in memory at once
                mx.eval(self._residual)

    def logits(self, columns: Sequence[int]) -> np.ndarray:
        with self._counters.timed("gpu"), gpu_errors():
            logits = network.run_head(self._scope, self._residual[0, mx.array(list(columns))])
            mx.eval(logits)
        if not np.isfinite(found := np.asarray(logits)).all():
            raise Error("the logits are not finite, so the model's weights have diverged")
        return found

    def close(self) -> None:
        self._cache = self._revision = None


def _rounded_up(length: int) -> int:
    return -(-length // CACHE_STEP) * CACHE_STEP
