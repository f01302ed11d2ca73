"""What the host holds for the work that ops do between kernels, and the embedding's inputs to each layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ane_train import native
from ane_train.model import layers
from ane_train.model.layers import LAYER_INPUT, Network, parameter_name
from ane_train.model.quantized import Weight, release
from ane_train.runtime.levels import Levels
from ane_train.runtime.schedule import Cost
from ane_train.runtime.surfaces import StagedWeights, as_matrix, to_float32

ROWS_AT_ONCE = 16

NewArray = Callable[[tuple[int, ...]], np.ndarray]
States = dict[int, dict[int, Any]]
"""By layer, and then by position."""


class HostSide:
    """For one lane of `tokens` columns."""

    def __init__(self, network: Network, weights: StagedWeights, tokens: int, new: NewArray) -> None:
        self.weights = weights
        self.states: States | None = None
        """Generation sets it. In training, every recurrence starts afresh."""
        self._new = new
        nodes = (node for layer in network.layers for branch in layer for node in branch.nodes)
        widths = {node.result.name: node.result.width for node in nodes if isinstance(node, layers.Send)}
        self.values = {name: new((width, tokens)) for name, width in widths.items()}
        self.value_gradients: dict[str, np.ndarray] = {}
        self.layer_inputs = LayerInputs(network, weights, tokens, new) if network.layer_inputs else None
        if self.layer_inputs:
            self.values[LAYER_INPUT] = self.layer_inputs.values

    def learn(self, gradients: Mapping[str, np.ndarray], loss_scales: Levels) -> None:
        """Makes it ready for a backward pass that adds to `gradients`."""
        self.gradients, self.loss_scales = gradients, loss_scales
        frozen = self.layer_inputs and self.layer_inputs.description.table not in gradients
        learning = (name for name in self.values if not (frozen and name == LAYER_INPUT))
        self.value_gradients = {name: self._new(self.values[name].shape) for name in learning}

    def clear_gradients(self) -> None:
        for gradient in self.value_gradients.values():
            gradient.fill(0)


class BranchHost:
    """The `Host` of one site."""

    def __init__(self, side: HostSide, site: int, layer: int) -> None:
        self._side, self._site, self._layer = side, site, layer

    def parameter(self, path: str) -> np.ndarray:
        return as_matrix(np.asarray(self._side.weights.stored(parameter_name(self._layer, path)), np.float32))

    def add_gradient(self, path: str, scaled: np.ndarray) -> None:
        total = self._side.gradients[parameter_name(self._layer, path)]
        with np.errstate(invalid="ignore"):  # After an overflow, the gradients are thrown away.
            total += scaled.reshape(total.shape) / self.loss_scale()

    def loss_scale(self) -> float:
        return self._side.loss_scales.values[self._site]

    def shared(self, name: str) -> np.ndarray:
        return self._own(name, self._side.values[name])

    def shared_gradient(self, name: str) -> np.ndarray | None:
        gradients = self._side.value_gradients
        return self._own(name, gradients[name]) if name in gradients else None

    def states(self) -> dict[int, Any] | None:
        return None if self._side.states is None else self._side.states[self._layer]

    def _own(self, name: str, array: np.ndarray) -> np.ndarray:
        return array[self._layer] if name == LAYER_INPUT else array


def no_states() -> States:
    return defaultdict(dict)


class LayerInputs:
    """Works out `layers.LayerInputs` for all layers at once. Of the table it reads only the tokens' rows."""

    def __init__(self, network: Network, weights: StagedWeights, tokens: int, new: NewArray) -> None:
        assert network.layer_inputs
        self.description, self._weights = network.layer_inputs, weights
        shape = (len(network.layers), self.description.width, tokens)
        self.values, self._projected, self._inverse_rms = new(shape), new(shape), new((shape[0], tokens))

    def cost(self, embedded: np.ndarray, products: int = 1) -> Cost:
        flops = 2 * products * len(embedded) * self.values.size
        return Cost(moved=6 * self.values.nbytes, normalised=self.values.size, flops=flops)

    def forward(self, tokens: np.ndarray, embedded: np.ndarray) -> None:
        own, weights = self.description, self._weights
        projection, gain = weights.on_host(own.projection), weights.on_host(own.norm.path)
        native.gemm(projection, embedded, _stacked(self._projected), alpha=len(embedded) ** -0.5)
        rows, places = np.unique(tokens, return_inverse=True)
        native.embed(
            _read_rows(weights.stored(own.table), rows), places.astype(np.int32), _stacked(self.values)
        )
        normalised = np.empty_like(self.values[0])
        for values, projected, inverse in zip(self.values, self._projected, self._inverse_rms, strict=True):
            native.rmsnorm_forward(projected, gain, own.norm.epsilon, inverse, normalised)
            values *= np.float32(math.sqrt(own.width))
            values += normalised
            values *= np.float32(math.sqrt(0.5))

    def backward(
        self, side: HostSide, tokens: np.ndarray, embedded: np.ndarray, d_embedded: np.ndarray
    ) -> None:
        """Adds to `d_embedded`, and to the gradients of its parameters."""
        own, gradients, d_values = self.description, side.gradients, side.value_gradients[LAYER_INPUT]
        d_values *= np.float32(math.sqrt(0.5))
        gain, d_gain, d_projected = (
            self._weights.on_host(own.norm.path),
            gradients[own.norm.path],
            self.values,
        )
        d_projected.fill(0)  # The layers have no more use for the values.
        for d_sum, x, inverse, d_x in zip(
            d_values, self._projected, self._inverse_rms, d_projected, strict=True
        ):
            native.rmsnorm_backward(d_sum, x, gain, inverse, d_x, d_gain)
        d_values *= np.float32(math.sqrt(own.width))
        native.embed_backward(_stacked(d_values), tokens, gradients[own.table])
        d_projected, scale = _stacked(d_projected), len(embedded) ** -0.5
        native.gemm(d_projected, embedded, gradients[own.projection], False, True, scale, 1.0)
        native.gemm(self._weights.on_host(own.projection), d_projected, d_embedded, True, False, scale, 1.0)


def _read_rows(table: Weight, rows: np.ndarray) -> np.ndarray:
    """Sorted rows, in fp32. A read maps megabytes around it, so a table's pages are given back on the way."""
    found = np.empty((len(rows), table.shape[1]), np.float32)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[first : first + ROWS_AT_ONCE]
        found[first : first + ROWS_AT_ONCE] = to_float32(table[some])
        release(table[some[0] : some[-1] + 1])
    return found


def _stacked(by_layer: np.ndarray) -> np.ndarray:
    return by_layer.reshape(-1, by_layer.shape[-1])
