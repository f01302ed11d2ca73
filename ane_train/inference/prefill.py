"""Runs a prompt on MLX, which uses a Mac's GPU. It evaluates the kernels' own stages, in fp32."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ane_train.inference.decoder import Decoder
from ane_train.kernels import ATTENTION, BLOCKS, FFN, Recipe, Role, attention, decode, ffn, parameter_name
from ane_train.kernels.norms import residual_norm
from ane_train.kernels.ports import Operand
from ane_train.kernels.recipe import aligned
from ane_train.kernels.scope import Scope, quantize_rows
from ane_train.mil import Graph, Value
from ane_train.model import Model
from ane_train.model.config import EMBEDDING
from ane_train.runtime.weights import as_matrix, parameter


class MlxGraph:
    """The ops of `mil.Graph` that the forward stages use, on MLX's lazy arrays."""

    add, mul, real_div, pow = operator.add, operator.mul, operator.truediv, operator.pow
    maximum, exp, sigmoid = staticmethod(mx.maximum), staticmethod(mx.exp), staticmethod(mx.sigmoid)
    reshape, transpose = staticmethod(mx.reshape), staticmethod(mx.transpose)
    softmax = staticmethod(mx.softmax)

    def constant(self, values: np.ndarray) -> mx.array:
        return mx.array(values.astype(np.float32))

    def matmul(
        self, x: mx.array, y: mx.array, transpose_x: bool = False, transpose_y: bool = False
    ) -> mx.array:
        return (x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y)

    def reduce_sum(self, x: mx.array, axes: Sequence[int]) -> mx.array:
        return x.sum(axes, keepdims=True)

    def reduce_max(self, x: mx.array, axes: Sequence[int]) -> mx.array:
        return x.max(axes, keepdims=True)


class MlxScope(Scope):
    def __init__(self, recipe: Recipe, provide: Callable[[Operand], mx.array]) -> None:
        super().__init__(recipe, cast(Graph, MlxGraph()))
        self._provide = provide

    def _cut(self, operand: Operand) -> tuple[Value, bool]:
        return cast(Value, self._provide(operand).reshape(operand.shape)), False


class MlxPrefill:
    """Keeps its own copy of the layers' weights, in the type in which the model stores them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._weights: dict[str, mx.array] = {}
        self._revision = model.revision

    def fill(self, decoder: Decoder, tokens: Sequence[int]) -> None:
        """Puts the keys and values of `tokens`, which begin a sequence, into the decoder's cache."""
        if self._revision != self._model.revision:
            self._weights, self._revision = {}, self._model.revision
        config, width = self._model.config, aligned(len(tokens))
        recipe = dataclasses.replace(decoder.plan.recipe, seq_len=width)
        columns = np.minimum(np.arange(width), len(tokens) - 1)
        inputs = decode.position_inputs(config, columns, width)
        given = {name: mx.array(values) for name, values in inputs.items()}
        for block in BLOCKS:
            given[f"{block.name}_gain"] = mx.ones(width)
            given[f"{block.name}_floor"] = mx.full(width, config.hidden_size * config.rms_norm_eps)
        embedded = self._model.parameters[EMBEDDING][np.asarray(tokens)[columns]].T.astype(np.float32)
        residual = _padded(embedded, aligned(config.hidden_size), width)[None, :, None]

        largest_outputs: list[float] = []
        for layer in range(config.num_hidden_layers):
            scope = MlxScope(recipe, partial(self._operand, recipe, layer, given))
            residual = _run_layer(scope, residual)
            made = [mx.contiguous(cast(mx.array, scope[name]))[0, :, 0] for name in decode.CACHED]
            peaks = [cast(mx.array, scope[f"{block.name}_out"]).abs().max() for block in BLOCKS]
            mx.eval(made, peaks, residual)
            largest_outputs += map(float, peaks)
            # MLX cannot compute into memory that it does not own. Its own is read in place, as it turns fp16.
            for name, values in zip(decode.CACHED, made, strict=True):
                decoder.cache.write(layer, name, np.asarray(values)[:, : len(tokens)])
        decoder.skip(len(tokens), largest_outputs)

    def _operand(self, recipe: Recipe, layer: int, given: dict[str, mx.array], operand: Operand) -> mx.array:
        if operand.role is not Role.PARAMETER:
            return given[operand.name]
        name = parameter_name(layer, operand.name)
        if name not in self._weights:
            values = as_matrix(parameter(self._model, name))
            if recipe.quantize == "int8" and name.endswith("_proj.weight"):
                codes, scales = quantize_rows(values.astype(np.float32))
                values = codes * scales[:, None]
            self._weights[name] = _padded(values, operand.rows, operand.columns)
        return self._weights[name]


def _run_layer(scope: Scope, residual: Any) -> Any:
    scale = scope.recipe.config.residual_scale
    scope["attn_residual"] = residual
    for stage in (residual_norm(ATTENTION), attention.project_qkv, decode.position_qk):
        stage(scope)
    for name, cached in decode.CACHED.items():
        scope[cached] = scope[name]
    for stage in (decode.attend_to_cache(scope.recipe.tokens), attention.project_context):
        stage(scope)
    scope["ffn_residual"] = scope.graph.add(residual, scope.graph.mul(scope["attn_out"], scale))
    for stage in (residual_norm(FFN), ffn.swiglu, ffn.project_hidden):
        stage(scope)
    return scope.graph.add(scope["ffn_residual"], scope.graph.mul(scope["ffn_out"], scale))


def _padded(matrix: np.ndarray, rows: int, columns: int) -> mx.array:
    return mx.pad(mx.array(matrix), [(0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])])
