"""The gated delta rule. It runs on the host, because its state sums up more tokens than fp16 can."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ane_train import native
from ane_train.kernels import recurrence
from ane_train.kernels.host import Host, LayerWork
from ane_train.kernels.operands import LARGEST_HALF, Operand, Positions, activation
from ane_train.kernels.ops.base import Op, Program, Steps
from ane_train.kernels.recurrence import CHUNK, L2_EPSILON, Chunks, Convolution, Normalised
from ane_train.model import layers

HEAD_TOKENS = 512
"""Key heads times tokens in one piece of work: enough to hide Python, and few enough to stay in the cache."""


class DeltaRule(Op[layers.DeltaRule]):
    def result(self) -> Operand:
        return activation(self.spec, self.node.result, LARGEST_HALF)

    def saves(self) -> list[Operand]:
        """Its states are too large to keep for every layer, so backward works them out again."""
        return self.inputs

    def forward(self) -> Steps:
        name, work = self.wiring.branch.name, self._work(self.inputs, [self.output], self._forward, 1)
        return [Program(f"{name}_projections"), work]

    def backward(self) -> Steps:
        name = self.wiring.branch.name
        work = self._work([*self.inputs, self.d_output], self.d_inputs, self._backward, 3)
        return [Program(f"{name}_output_backward"), work, *self.node.inputs]

    def _work(self, reads: list[Operand], writes: list[Operand], run: Callable, passes: int) -> LayerWork:
        node, tokens = self.node, self.spec.tokens
        keys, values, heads = node.key_size, node.result.head_size, node.result.heads
        products = heads * (3 * keys * values + 2 * CHUNK * (keys + values))
        exponentials = (node.inputs[0].width + heads * CHUNK) * tokens
        flops = 2 * products * tokens * passes
        return LayerWork("recurrence", tuple(reads), tuple(writes), run, exponentials * passes, flops)

    def _forward(self, positions: Positions, arrays: Sequence[np.ndarray], host: Host) -> None:
        """In generation a pass may be run twice, so the state that it began with stays beside the new one."""
        *inputs, output = arrays
        node, kept = self.node, host.states()
        start, count = int(positions.of_columns[0]), output.shape[1] if kept is None else positions.count
        chunks, weights = Chunks(positions.of_columns[:count]), self._weights(host)
        earlier = kept[start] if kept is not None and start else None
        later = None if kept is None else _empty_state(node)

        def run(heads: slice) -> None:
            piece = _Piece(node, heads, chunks, inputs, weights, earlier)
            _write(chunks.join(piece.unit.output * weights.gain), output[piece.result_rows, :count])
            if later:
                later.matrices[heads], later.tail[piece.mixed_rows] = piece.rule.state, piece.tail

        _for_each_piece(node, count, run)
        output[:, count:] = output[:, count - 1 : count]
        if kept is not None:
            kept.clear()
            kept.update({start: earlier, start + count: later})

    def _backward(self, positions: Positions, arrays: Sequence[np.ndarray], host: Host) -> None:
        *inputs, d_output, d_mixed, d_strength, d_rate = arrays
        node, chunks, weights = self.node, Chunks(positions.of_columns), self._weights(host)
        learns = self.spec.trains_base
        gradients = _Weights(*map(np.zeros_like, weights))
        gradients = gradients._replace(gain=np.zeros((node.key_heads, len(weights.gain))))  # for each piece

        def run(heads: slice) -> None:
            piece = _Piece(node, heads, chunks, inputs, weights, None)
            piece.backward(d_output, (d_mixed, d_strength, d_rate), gradients if learns else None)

        _for_each_piece(node, len(positions.of_columns), run)
        for parameter, gradient in zip(node.parameters() if learns else (), gradients, strict=False):
            host.add_gradient(parameter.path, gradient.sum(0) if gradient is gradients.gain else gradient)

    def _weights(self, host: Host) -> _Weights:
        return _Weights(*(host.parameter(each.path) for each in self.node.parameters()))


class _Weights(NamedTuple):
    """As matrices, in the order of the node's parameters."""

    taps: np.ndarray
    log_rate: np.ndarray
    bias: np.ndarray
    gain: np.ndarray


class _State(NamedTuple):
    matrices: np.ndarray
    tail: np.ndarray
    """The convolution's last inputs."""


def _empty_state(node: layers.DeltaRule) -> _State:
    shape = (node.key_heads, node.result.heads // node.key_heads, node.result.head_size, node.key_size)
    return _State(np.empty(shape, np.float32), np.empty((node.inputs[0].width, node.taps - 1), np.float32))


class _Piece:
    """The forward pass of some key heads and their value heads, which depend on no others."""

    def __init__(
        self,
        node: layers.DeltaRule,
        heads: slice,
        chunks: Chunks,
        inputs: Sequence[np.ndarray],
        weights: _Weights,
        earlier: _State | None,
    ) -> None:
        self._heads, self._chunks, self._weights = heads, chunks, weights
        group, count, size = node.result.heads // node.key_heads, len(chunks.positions), node.result.head_size
        self._shape = (heads.stop - heads.start, group)
        self._value_heads, self.result_rows = _rows(heads, group), _rows(heads, group * size)
        keys = node.key_heads * node.key_size
        self._spans = [_rows(heads, node.key_size, first) for first in (0, keys)]
        self._spans.append(_rows(heads, group * size, 2 * keys))
        self.mixed_rows = np.r_[tuple(self._spans)]
        self._ends = np.cumsum([span.stop - span.start for span in self._spans[:2]])

        mixed = np.empty((len(self.mixed_rows), node.taps - 1 + count), np.float32)
        mixed[:, : node.taps - 1] = earlier.tail[self.mixed_rows] if earlier else 0
        for span, part in zip(self._spans, np.split(mixed[:, node.taps - 1 :], self._ends), strict=True):
            native.unstage(inputs[0][span, :count], part)
        self.tail = mixed[:, count:]
        self._convolution = Convolution(mixed, weights.taps[self.mixed_rows], chunks.positions)
        q, k, v = np.split(self._convolution.output, self._ends)
        self._queries = Normalised(self._cut(q, 1), L2_EPSILON, node.key_size**-0.5)
        self._keys = Normalised(self._cut(k, 1), L2_EPSILON)

        strength, rate = (each[self._value_heads, :count].astype(np.float32) for each in inputs[1:])
        self._strength, self._rate = recurrence.sigmoid(strength), rate + weights.bias[self._value_heads]
        self._speed = -np.exp(weights.log_rate[self._value_heads])
        self._log_decay = self._speed * np.logaddexp(0, self._rate)
        self.rule = recurrence.DeltaRule(
            chunks,
            (self._queries.output, self._keys.output, self._cut(v)),
            self._cut(self._strength),
            self._cut(self._log_decay),
            earlier.matrices[heads] if earlier else 0.0,
        )
        self.unit = Normalised(self.rule.output, size * node.norm.epsilon, math.sqrt(size))

    def backward(self, d_output: np.ndarray, d_inputs: Sequence[np.ndarray], sums: _Weights | None) -> None:
        """Writes its rows of `d_inputs`, and of the parameters' gradients."""
        join, values = self._chunks.join, self._value_heads
        halves = d_output[self.result_rows]
        native.unstage(halves, floats := np.empty(halves.shape, np.float32))
        d_result = self._cut(floats)
        d_q, d_k, d_v, *d_gates = self.rule.backward(self.unit.backward(d_result * self._weights.gain))
        d_heads = (self._queries.backward(d_q), self._keys.backward(d_k), d_v)
        d_taps = np.empty_like(sums.taps[self.mixed_rows]) if sums else None
        d_mixed = self._convolution.backward(np.concatenate([*map(join, d_heads)]), d_taps)
        for span, part in zip(self._spans, np.split(d_mixed, self._ends), strict=True):
            _write(part, d_inputs[0][span])
        d_strength, d_log_decay = map(join, d_gates)
        d_rate = d_log_decay * self._speed * recurrence.sigmoid(self._rate)
        _write(d_strength * self._strength * (1 - self._strength), d_inputs[1][values])
        _write(d_rate, d_inputs[2][values])
        if sums:
            sums.taps[self.mixed_rows] = d_taps
            sums.log_rate[values, 0], sums.bias[values, 0] = (
                np.vecdot(d_log_decay, self._log_decay),
                d_rate.sum(1),
            )
            sums.gain[self._heads] = np.vecdot(d_result, self.unit.output).sum((0, 2))

    def _cut(self, x: np.ndarray, group: int | None = None) -> np.ndarray:
        return self._chunks.cut(x.reshape(self._shape[0], group or self._shape[1], -1, x.shape[1]))


def _for_each_piece(node: layers.DeltaRule, tokens: int, run: Callable[[slice], None]) -> None:
    def quietly(first: int) -> None:
        with np.errstate(all="ignore"):  # The scales see an overflow in the results.
            run(slice(first, min(first + step, node.key_heads)))

    step = max(1, HEAD_TOKENS // tokens)
    firsts = range(0, node.key_heads, step)
    if (threads := min(native.thread_count(), len(firsts))) == 1:
        list(map(quietly, firsts))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(quietly, firsts))


def _rows(heads: slice, each: int, first: int = 0) -> slice:
    return slice(first + heads.start * each, first + heads.stop * each)


def _write(values: np.ndarray, halves: np.ndarray) -> None:
    native.stage(values if values.strides[1] == values.itemsize else values.copy(), halves)
