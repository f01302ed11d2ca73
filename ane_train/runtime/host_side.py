"""What the host holds for the work that ops do between kernels, for the stem and for the norms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ane_train.kernels import Sublayer
from ane_train.model import layers
from ane_train.model.layers import LAYER_INPUT, Norm
from ane_train.model.network import Network
from ane_train.runtime.norms import HostNorm, host_norm
from ane_train.runtime.routing import Routing
from ane_train.runtime.scales import DynamicScales
from ane_train.runtime.stem import NewArray, Stem
from ane_train.runtime.surfaces import Region, StagedWeights, as_matrix

States = dict[int, dict[int, Any]]
"""Recurrent states, by layer and then by position."""


class HostSide:
    """Holds what the host computes with in one lane of `tokens` columns."""

    def __init__(self, network: Network, weights: StagedWeights, tokens: int, new: NewArray) -> None:
        self.weights = weights
        self.states: States | None = None
        """Generation sets it. In training, every recurrence starts afresh."""
        self.routing = Routing()
        self.own_output_scales: dict[int, float] = {}
        """By sublayer: the scale of an output that the host made of normalised parts."""
        self._new = new
        self._scratch = cache(lambda: new((3, network.stem.width, tokens)))
        nodes = (node for layer in network.layers for branch in layer for node in branch.nodes)
        widths = {node.result.name: node.result.width for node in nodes if isinstance(node, layers.Send)}
        self.values = {name: new((width, tokens)) for name, width in widths.items()}
        self.value_gradients: dict[str, np.ndarray] = {}
        self.stem = Stem(network, weights, tokens, new)
        if self.stem.layer_inputs:
            self.values[LAYER_INPUT] = self.stem.layer_inputs.values

    def norm(self, norm: Norm, sublayer: Sublayer | None = None) -> HostNorm:
        """Gives the object that runs one of a branch's norms, or with no `sublayer` the head's."""
        return host_norm(norm, sublayer.parameter_name("") if sublayer else "", self.weights, self._scratch)

    def follow(self, residuals: Sequence[np.ndarray], output_scales: DynamicScales) -> None:
        """Makes it ready for a forward pass that has each branch's input in `residuals`."""
        self.residuals, self.output_scales = residuals, output_scales

    def read_output(self, number: int, output: Region, target: np.ndarray) -> float:
        """Reads a sublayer's output without its scale, and gives the peak that steers the output scale."""
        own = self.own_output_scales.get(number)
        peak = output.read(target, 1 / (own or self.output_scales.values[number]))
        return 0.0 if own else peak

    def learn(
        self, gradients: Mapping[str, np.ndarray], loss_scales: DynamicScales, d_residual: np.ndarray
    ) -> None:
        """Makes it ready for a backward pass that adds to `gradients`."""
        self.gradients, self.loss_scales, self.d_residual = gradients, loss_scales, d_residual
        self.d_outputs: dict[int, np.ndarray] = {}
        """By sublayer: where experts find their output's gradient, which is never staged."""
        learning = (name for name in self.values if name != LAYER_INPUT or self.stem.learns(gradients))
        self.value_gradients = {name: self._new(self.values[name].shape) for name in learning}

    def clear_gradients(self) -> None:
        for gradient in self.value_gradients.values():
            gradient.fill(0)


class BranchHost:
    """The `Host` of one sublayer."""

    def __init__(self, side: HostSide, sublayer: Sublayer) -> None:
        self._side, self._sublayer, self._layer = side, sublayer, sublayer.layer

    def parameter(self, path: str) -> np.ndarray:
        return as_matrix(
            np.asarray(self._side.weights.stored(self._sublayer.parameter_name(path)), np.float32)
        )

    def add_gradient(self, path: str, scaled: np.ndarray) -> None:
        total = self._side.gradients[self._sublayer.parameter_name(path)]
        with np.errstate(invalid="ignore"):  # After an overflow, the gradients are thrown away.
            total += scaled.reshape(total.shape) / self.loss_scale()

    def loss_scale(self) -> float:
        return self._side.loss_scales.values[self._sublayer.number]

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
