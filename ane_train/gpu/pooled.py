"""The pass of a model with a pooled head."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import mlx.core as mx
import numpy as np

from ane_train.gpu.network import Values
from ane_train.gpu.passes import GpuPass, vjp
from ane_train.gpu.scope import Scope
from ane_train.model.layers import RESIDUAL
from ane_train.model.network import LEAST_LENGTH, Network, PooledHead
from ane_train.runtime.pooling import example_numbers, example_places, pooling_matrix
from ane_train.support.errors import RangeError

ACTIVATIONS = {"tanh": mx.tanh, "gelu": lambda x: 0.5 * x * (1 + mx.erf(x * 0.5**0.5))}


class PooledPass(GpuPass):
    """Gives and takes the arrays that `runtime/pooling.py` describes."""

    def logprobs(self) -> np.ndarray:
        if self._logprobs is None:
            self._note_outputs(self._pool(self._scope, self._final))
        assert self._logprobs is not None
        return self._logprobs

    @property
    def _head(self) -> PooledHead:
        head = self._weights.network.head
        assert isinstance(head, PooledHead)
        return head

    @cached_property
    def _pooling(self) -> tuple[np.ndarray, np.ndarray]:
        return pooling_matrix(self._head.token, example_numbers(self._batch)[self._counts])

    def _pool(self, scope: Scope, residual: mx.array) -> mx.array:
        """Takes the residual of the tokens that count to the outputs, [examples, outputs]."""
        head = self._head
        features = scope.normalise(head.norm, residual) if head.norm else residual
        values = mx.array(self._pooling[0]) @ features
        for layer in head.layers:
            values = values @ scope.parameter(layer.weight).T
            if layer.has_bias:
                values = values + scope.parameter(layer.bias)
            if layer.activation:
                values = ACTIVATIONS[layer.activation](values)
            if layer.norm:
                values = scope.normalise(layer.norm, values)
        if head.normalize:
            values = values / mx.maximum(mx.linalg.norm(values, axis=1, keepdims=True), LEAST_LENGTH)
        return head.scale * values + head.shift

    def _note_outputs(self, outputs: mx.array) -> None:
        found = np.asarray(outputs)
        if not np.isfinite(found).all():
            raise RangeError("the outputs are not finite, so the model's weights have diverged")
        self._logprobs = np.zeros((*self._counts.shape, self._head.outputs), np.float32)
        self._logprobs[example_places(self._batch)] = found

    def _head_backward(self, d_logprobs: mx.array) -> tuple[mx.array, Values]:
        paths = (each.path for each in self._head.parameters(self._final.shape[1]))
        learnt = self._parameters([path for path in paths if path in self._learnt])

        def run(given: Values, own: Values) -> list[mx.array]:
            return [self._pool(replace(self._scope, learnt=own), given[RESIDUAL])]

        d_outputs = d_logprobs[mx.array(self._pooling[1])]
        (outputs,), d_given, made = vjp(run, {RESIDUAL: self._final}, learnt, [d_outputs])
        if self._logprobs is None:
            self._note_outputs(outputs)
        return d_given[RESIDUAL], made


def pass_class(network: Network) -> type[GpuPass]:
    """Gives the class that runs a network with this kind of head."""
    return PooledPass if isinstance(network.head, PooledHead) else GpuPass
