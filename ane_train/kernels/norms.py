"""RMSNorm inside a kernel, arranged so that no square leaves fp16's range."""

from __future__ import annotations

import math
from collections.abc import Callable

from ane_train.kernels.recipe import Block
from ane_train.kernels.scope import Scope
from ane_train.mil import Value

HEAD_SUM_SHRINK = 1 / 16
"""Shrinks the gradient of a head norm's gain, so that its sum over the heads stays in range."""


def residual_norm(block: Block) -> Callable[[Scope], None]:
    """The residual comes at a scale that the host chose; `floor` is width * epsilon at that scale."""

    def stage(scope: Scope) -> None:
        graph, x = scope.graph, scope[f"{block.name}_residual"]
        squares = graph.add(graph.reduce_sum(graph.mul(x, x), axes=(1,)), scope.level(f"{block.name}_floor"))
        inverse_rms = graph.mul(graph.pow(squares, -0.5), math.sqrt(scope.recipe.config.hidden_size))
        scope[f"{block.name}_in"] = graph.mul(graph.mul(x, inverse_rms), scope.vector(block.norm, x.shape[1]))

    return stage


def head_norm(scope: Scope, x: Value, gain: str) -> Value:
    unit, _ = _unit_heads(scope, x)
    return scope.graph.reshape(scope.graph.mul(unit, _gain(scope, gain)), x.shape)


def head_norm_backward(scope: Scope, dy: Value, x: Value, gain: str) -> tuple[Value, Value]:
    """The gradient of x, and that of the gain for each token."""
    graph, size = scope.graph, scope.recipe.config.head_dim
    unit, inverse_rms = _unit_heads(scope, x)
    dy = graph.reshape(dy, unit.shape)
    d_gain = graph.reduce_sum(graph.mul(graph.mul(dy, HEAD_SUM_SHRINK), unit), axes=(1,))
    d_unit = graph.mul(dy, _gain(scope, gain))
    along = graph.reduce_sum(graph.mul(d_unit, graph.mul(unit, 1 / size)), axes=(2,))
    dx = graph.mul(graph.sub(d_unit, graph.mul(unit, along)), inverse_rms)
    return graph.reshape(dx, x.shape), graph.reshape(d_gain, (1, size, 1, x.shape[3]))


def _unit_heads(scope: Scope, x: Value) -> tuple[Value, Value]:
    """Each head over its RMS, and 1 / RMS. Dividing by the largest value first keeps the squares in range."""
    graph, config = scope.graph, scope.recipe.config
    size, least_rms = config.head_dim, math.sqrt(config.rms_norm_eps)
    heads = graph.reshape(x, (1, x.shape[1] // size, size, x.shape[3]))
    largest = graph.reduce_max(graph.maximum(heads, graph.mul(heads, -1.0)), axes=(2,))
    largest = graph.maximum(largest, max(least_rms, 2.0**-14))
    small, floor = graph.real_div(heads, largest), graph.real_div(least_rms, largest)
    mean = graph.mul(graph.reduce_sum(graph.mul(small, small), axes=(2,)), 1 / size)
    inverse = graph.pow(graph.add(mean, graph.mul(floor, floor)), -0.5)
    return graph.mul(small, inverse), graph.real_div(inverse, largest)


def _gain(scope: Scope, name: str) -> Value:
    size = scope.recipe.config.head_dim
    return scope.graph.reshape(scope.vector(name, size), (1, 1, size, 1))
