"""Evaluates each kind of node. Values are fp32, [rows, tokens, width], and autograd gives their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

from ane_train.gpu import experts, recurrent
from ane_train.gpu.scope import Scope
from ane_train.model import layers
from ane_train.model.adapter import matrix_names
from ane_train.model.experts import Experts
from ane_train.model.rope import Rotation


def _gelu_tanh(x: mx.array) -> mx.array:
    return x * mx.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))


ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "silu": lambda x: x * mx.sigmoid(x),
    "gelu": lambda x: x * (1 + mx.erf(x * math.sqrt(0.5))) / 2,
    "gelu_tanh": _gelu_tanh,
    "sigmoid": mx.sigmoid,
}


def linear(scope: Scope, node: layers.Linear, x: mx.array) -> mx.array:
    # Only a projection into the residual stream outgrows fp16.
    is_output = node.result.name.endswith(("_out", "down_proj"))
    result = scope.product(f"{node.module}.weight", x, may_be_large=is_output)
    down, up = matrix_names(node.module)
    if (adapter := scope.weights.model.adapter) and scope.weights.in_adapter(scope.name(down)):
        result = result + (adapter.scale * (x @ scope.parameter(down).T)) @ scope.parameter(up).T
    return result + scope.parameter(node.bias_path) if node.bias else result


def channel_slice(_: Scope, node: layers.ChannelSlice, x: mx.array) -> mx.array:
    return mx.concatenate([x[..., start : start + node.run] for start in node.starts], axis=-1)


def head_norm(scope: Scope, node: layers.HeadNorm, x: mx.array) -> mx.array:
    return scope.normalise(node.norm, mx.unflatten(x, -1, (-1, node.size))).reshape(x.shape)


def rope(scope: Scope, node: layers.Rope, x: mx.array) -> mx.array:
    rotation, sequences = node.rotation, scope.sequences
    # Each token is a sequence of its own to MLX, so that it can have any position.
    heads = x.reshape(sequences.positions.size, -1, 1, rotation.size)

    def turned(is_long: bool) -> mx.array:
        periods = mx.array(_periods(rotation, is_long))
        offsets = sequences.offsets.reshape(-1)
        return mx.fast.rope(
            heads, 2 * rotation.pairs, traditional=False, base=None, scale=1.0, offset=offsets, freqs=periods
        )

    result = turned(bool(sequences.is_long.all()))
    if sequences.is_long.any() and not sequences.is_long.all():
        result = mx.where(mx.array(sequences.is_long.reshape(-1, 1, 1, 1)), turned(True), result)
    magnitude = rotation.scaling.magnitude if rotation.scaling else 1.0
    if magnitude != 1 or rotation.growth:
        by_channel = np.where(np.arange(rotation.size) < 2 * rotation.pairs, magnitude, 1.0)
        factors = node.scale * by_channel * rotation.grown(sequences.positions.reshape(-1, 1, 1, 1))
        result = result * mx.array(factors.astype(np.float32))
    elif node.scale != 1:
        result = result * node.scale
    return result.reshape(x.shape)


@lru_cache(maxsize=16)
def _periods(rotation: Rotation, is_long: bool) -> np.ndarray:
    """Gives the positions in which each pair turns by a radian, which MLX calls its `freqs`."""
    with np.errstate(divide="ignore"):  # A pair that stands still has an endless period.
        return (1 / rotation.frequencies(is_long)).astype(np.float32)


def attention(scope: Scope, node: layers.Attention, *inputs: mx.array) -> mx.array:
    assert scope.layer is not None
    q, k, v = (mx.unflatten(x, -1, (-1, node.result.head_size)).swapaxes(1, 2) for x in inputs)
    return scope.sequences.attend(node, scope.layer, q, k, v).swapaxes(1, 2).reshape(inputs[0].shape)


def _recurring(recurrence: Callable[..., Any]) -> Callable[..., mx.array]:
    def evaluate(scope: Scope, node: layers.Node, *inputs: mx.array) -> mx.array:
        assert scope.layer is not None
        return scope.sequences.recur(scope.layer, partial(recurrence, scope, node), inputs)

    return evaluate


NODES: dict[type[layers.Node], Callable[..., mx.array]] = {
    layers.Linear: linear,
    Experts: lambda scope, node, *inputs: experts.mix(ACTIVATIONS[node.activation], scope, node, *inputs),
    layers.ChannelSlice: channel_slice,
    layers.Times: lambda _, node, x: x * node.factor,
    layers.HeadNorm: head_norm,
    layers.Rope: rope,
    layers.Attention: attention,
    layers.Activation: lambda _, node, x: ACTIVATIONS[node.activation](x),
    layers.Glu: lambda _, node, gate, up: ACTIVATIONS[node.activation](gate) * up,
    layers.Send: lambda _, node, x: x,
    layers.DeltaRule: _recurring(recurrent.delta_rule),
    layers.ShortConvolution: _recurring(recurrent.short_convolution),
}
"""Each takes the scope, the node and its inputs. A `Receive` has nothing to evaluate."""
