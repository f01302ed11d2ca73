"""What the nodes of one branch compute with: its parameters, its sequences, and products with weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from ane_train.gpu.matrices import Dense, differentiable_product
from ane_train.gpu.sequences import Sequences
from ane_train.gpu.weights import GpuWeights
from ane_train.model.layers import Norm


@dataclass
class GpuRouting:
    """What the routers of one pass have chosen, by layer."""

    columns: np.ndarray | None = None
    """The tokens that are routed, counted through all rows. With none, there is no padding."""
    chosen: dict[int, mx.array] = field(default_factory=dict)
    probabilities: dict[int, mx.array] = field(default_factory=dict)
    d_probabilities: mx.array | None = None
    """The balancing loss's gradient, [tokens, experts]."""


@dataclass
class Scope:
    """`layer` is None in the stem and the head, whose parameters have whole names."""

    weights: GpuWeights
    sequences: Sequences
    layer: int | None = None
    is_generating: bool = False
    learnt: Mapping[str, mx.array] | None = None
    """In a backward pass, the parameters whose gradients autograd is to give."""
    products: dict[str, mx.array] = field(default_factory=dict)
    """Each product with a weight, by that weight's name. A backward pass starts with those that were kept."""
    routing: GpuRouting = field(default_factory=GpuRouting)

    def name(self, path: str) -> str:
        return path if self.layer is None else self.weights.network.parameter_name(self.layer, path)

    def parameter(self, path: str) -> mx.array:
        name = self.name(path)
        return self.learnt[name] if self.learnt and name in self.learnt else self.weights.array(name)

    def product(self, path: str, x: mx.array, may_be_large: bool = False) -> mx.array:
        """Multiplies by a weight. A result that `may_be_large` need not fit fp16."""
        name = self.name(path)
        matrix = self.weights.matrix(name)
        if self.is_generating:
            return matrix.times_quickly(x, may_be_large)
        if self.learnt is None:
            self.products[name] = matrix.times(x)
            return self.products[name]
        if learns := name in self.learnt:
            matrix = Dense(self.learnt[name], matrix.is_transposed)
        return differentiable_product(matrix, x, learns, self.products.get(name))

    def normalise(self, norm: Norm, x: mx.array) -> mx.array:
        weight = self.parameter(norm.path) if norm.has_weight else None
        if weight is not None and norm.offset:
            weight = weight + norm.offset
        bias = self.parameter(norm.bias_path) if norm.has_bias else None
        if norm.kind == "layer":
            return mx.fast.layer_norm(x, weight, bias, norm.epsilon)
        result = mx.fast.rms_norm(x, weight, norm.epsilon)
        return result if bias is None else result + bias
