"""The pooled head: one vector for each example, through a few small layers, in fp32 on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from ane_train.data import Batch
from ane_train.model import network
from ane_train.model.layers import Norm
from ane_train.runtime.head import Head, HeadPass
from ane_train.runtime.pooling import example_numbers, pooling_matrix, unit_vectors
from ane_train.runtime.schedule import Task
from ane_train.runtime.weight_gradients import GradientWork

Back = Callable[[np.ndarray], np.ndarray]
"""Takes the gradient of a step's result to that of its input, and adds to those of its parameters."""

_erf = np.vectorize(math.erf, otypes=[np.float32])


class PooledHead(Head):
    """Its work is a few rows for each example, so it has no programs."""

    def targets(self, batch: Batch) -> np.ndarray:
        return example_numbers(batch)

    def worst_miss(self, outputs: np.ndarray) -> float:
        return 1.0  # Only the loss knows, and its weights say it.

    def lane(
        self, features: np.ndarray, work: GradientWork | None, d_features: np.ndarray | None
    ) -> HeadPass:
        return PooledPass(self, features, work.gradients if work else {}, d_features)


class PooledPass(HeadPass):
    """Its `targets` number the examples. An example's outputs stand at its first token that counts."""

    def __init__(
        self,
        head: PooledHead,
        features: np.ndarray,
        gradients: Mapping[str, np.ndarray],
        d_features: np.ndarray | None,
    ) -> None:
        assert isinstance(head.description, network.PooledHead)
        self._head, self._device_model = head.description, head.device_model
        self._features, self._gradients, self._d_features = features, gradients, d_features

    def task(self, targets: np.ndarray, weights: np.ndarray, outputs: np.ndarray, gradient: bool) -> Task:
        # After an overflow in the layers, the pass is run again or its gradients are thrown away.
        with self._device_model.counters.timed("classifier"), np.errstate(invalid="ignore", over="ignore"):
            shares, places = pooling_matrix(self._head.token, targets)
            outputs.fill(0)
            outputs[places], steps = self._forward(shares @ self._features.T)
            if gradient:
                d_values = -weights[places]
                for back in reversed(steps):
                    d_values = back(d_values)
                np.matmul(d_values.T, shares, out=self._d_features)
        yield

    def _forward(self, values: np.ndarray) -> tuple[np.ndarray, list[Back]]:
        """Takes the pooled features, [examples, width], to the outputs. It also gives the way back."""
        head, steps = self._head, list[Back]()

        def take(result: np.ndarray, back: Back) -> np.ndarray:
            steps.append(back)
            return result

        for layer in head.layers:
            values = take(*self._linear(layer, values))
            if layer.activation:
                values = take(*_activated(layer.activation, values))
            if layer.norm:
                values = take(*self._normalised(layer.norm, values))
        if head.normalize:
            values = take(*_of_unit_length(values))
        return take(head.scale * values + head.shift, lambda d: head.scale * d), steps

    def _linear(self, layer: network.Dense, x: np.ndarray) -> tuple[np.ndarray, Back]:
        weight = self._parameter(layer.weight)

        def back(d: np.ndarray) -> np.ndarray:
            self._add(layer.weight, d.T @ x)
            self._add(layer.bias, d.sum(axis=0))
            return np.matmul(d, weight)

        return x @ weight.T + (self._parameter(layer.bias) if layer.has_bias else 0), back

    def _normalised(self, norm: Norm, x: np.ndarray) -> tuple[np.ndarray, Back]:
        def centred(values: np.ndarray) -> np.ndarray:
            return values - values.mean(axis=1, keepdims=True) if norm.kind == "layer" else values

        x, weight = centred(x), self._parameter(norm.path) + norm.offset
        inverse = (np.square(x).mean(axis=1, keepdims=True) + norm.epsilon) ** -0.5
        unit = x * inverse

        def back(d: np.ndarray) -> np.ndarray:
            self._add(norm.path, (d * unit).sum(axis=0))
            self._add(norm.bias_path, d.sum(axis=0))
            d_unit = d * weight
            return centred(inverse * (d_unit - unit * (d_unit * unit).mean(axis=1, keepdims=True)))

        return unit * weight + (self._parameter(norm.bias_path) if norm.has_bias else 0), back

    def _parameter(self, name: str) -> np.ndarray:
        return self._device_model.weights.on_host(name)

    def _add(self, name: str, gradient: np.ndarray) -> None:
        if (total := self._gradients.get(name)) is not None:
            total += gradient


def _activated(function: str, x: np.ndarray) -> tuple[np.ndarray, Back]:
    if function == "tanh":
        result = np.tanh(x)
        return result, lambda d: d * (1 - result * result)
    below = 0.5 + 0.5 * _erf(x * math.sqrt(0.5))
    return x * below, lambda d: d * (below + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _of_unit_length(x: np.ndarray) -> tuple[np.ndarray, Back]:
    unit, lengths = unit_vectors(x)
    return unit, lambda d: (d - unit * (d * unit).sum(axis=1, keepdims=True)) / lengths
