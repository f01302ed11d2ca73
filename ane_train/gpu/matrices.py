"""Products with a weight as it is stored, in floats or in quantised codes. Activations are fp32."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from ane_train.gpu.limits import MOST_FLOPS, MOST_WIDENED


class Matrix(ABC):
    """A weight that takes `inputs` channels to `outputs`, or the reverse if it `is_transposed`."""

    is_transposed: bool

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def _product(self, x: mx.array, transpose: bool) -> mx.array:
        """Gives x @ stored.T if `transpose`, and otherwise x @ stored."""

    @abstractmethod
    def times_chosen(self, x: mx.array, experts: mx.array, count: int) -> mx.array:
        """Takes [choices, 1, inputs] through the blocks of rows, of `count`, that sorted `experts` name."""

    def times(self, x: mx.array) -> mx.array:
        """Takes [..., inputs] to [..., outputs]."""
        return self._in_pieces(x, not self.is_transposed)

    def times_back(self, d_result: mx.array) -> mx.array:
        """Takes the gradient of `times`' result to that of its input."""
        return self._in_pieces(d_result, self.is_transposed)

    def times_quickly(self, x: mx.array, may_be_large: bool = False) -> mx.array:
        """Gives `times` for generation, which waits on memory, so that no weight may be widened."""
        return self.times(x)

    def _in_pieces(self, x: mx.array, transpose: bool) -> mx.array:
        step = max(1, int(MOST_FLOPS / (2 * self.size)))
        if (tokens := x.size // x.shape[-1]) <= step:
            return self._product(x, transpose)
        flat = x.reshape(tokens, -1)
        pieces = [self._product(flat[at : at + step], transpose) for at in range(0, tokens, step)]
        return mx.concatenate(pieces).reshape(*x.shape[:-1], -1)


@dataclass(frozen=True)
class Dense(Matrix):
    values: mx.array
    is_transposed: bool = False

    @property
    def size(self) -> int:
        return self.values.size

    def times_quickly(self, x: mx.array, may_be_large: bool = False) -> mx.array:
        dtype = self.values.dtype
        if dtype == mx.float32:
            return self.times(x)
        values = self.values if self.is_transposed else self.values.T
        if not may_be_large:
            return (x.astype(dtype) @ values).astype(mx.float32)
        peak = mx.maximum(mx.abs(x).max(axis=-1, keepdims=True), 1.0)
        return ((x / peak).astype(dtype) @ values) * peak

    def times_chosen(self, x: mx.array, experts: mx.array, count: int) -> mx.array:
        stack = mx.unflatten(self.values, 0, (count, -1))
        if stack.dtype != mx.float32 and experts.size < count:  # Only the chosen are widened.
            return x @ stack[experts].swapaxes(1, 2)
        return mx.gather_mm(x, stack.swapaxes(1, 2), rhs_indices=experts, sorted_indices=True)

    def _product(self, x: mx.array, transpose: bool) -> mx.array:
        rows, columns = self.values.shape
        step = max(1, MOST_WIDENED // columns)
        if self.values.dtype == mx.float32 or rows <= step:
            return x @ (self.values.T if transpose else self.values)
        blocks = [slice(at, at + step) for at in range(0, rows, step)]
        if transpose:
            return mx.concatenate([x @ self.values[block].T for block in blocks], axis=-1)
        first, *others = (x[..., block] @ self.values[block] for block in blocks)
        return sum(others, first)


@dataclass(frozen=True)
class Quantized(Matrix):
    codes: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int
    is_transposed: bool = False

    @property
    def size(self) -> int:
        return self.scales.size * self.group_size

    def times_chosen(self, x: mx.array, experts: mx.array, count: int) -> mx.array:
        codes, scales, biases = (
            mx.unflatten(each, 0, (count, -1)) for each in (self.codes, self.scales, self.biases)
        )
        return mx.gather_qmm(
            x,
            codes,
            scales,
            biases,
            rhs_indices=experts,
            group_size=self.group_size,
            bits=self.bits,
            sorted_indices=True,
        )

    def _product(self, x: mx.array, transpose: bool) -> mx.array:
        return mx.quantized_matmul(
            x, self.codes, self.scales, self.biases, transpose, self.group_size, self.bits
        )


def differentiable_product(
    matrix: Matrix, x: mx.array, learns: bool = False, known: mx.array | None = None
) -> mx.array:
    """Gives `matrix.times(x)` to autograd. If that is `known` from the forward pass, it is not made again."""
    weights = [matrix.values] if learns and isinstance(matrix, Dense) else []

    @mx.custom_function
    def product(*_: mx.array) -> mx.array:
        return matrix.times(x) if known is None else known

    @product.vjp
    def _(_inputs: object, d_result: mx.array, _result: mx.array) -> object:
        d_x = matrix.times_back(d_result)
        if not weights:
            return d_x
        inputs, outputs = x.reshape(-1, x.shape[-1]), d_result.reshape(-1, d_result.shape[-1])
        return d_x, inputs.T @ outputs if matrix.is_transposed else outputs.T @ inputs

    return cast(mx.array, product(x, *weights))
