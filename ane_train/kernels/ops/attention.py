"""Attention with grouped heads, over a whole row or over the KV cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ane_train.kernels.builder import HostFragment, Scope
from ane_train.kernels.host import Host
from ane_train.kernels.operands import LARGEST_HALF, MATMUL_LIMIT, Operand, Positions, Role, activation
from ane_train.kernels.ops.base import CUT, Op, Program, Steps
from ane_train.kernels.ops.heads import GroupedHeads, Heads, UngroupedHeads
from ane_train.kernels.tiles import pieces
from ane_train.mil import Value
from ane_train.model import layers

MASKED = -32768.0
"""Low enough to give a probability of zero, and high enough that adding a score stays finite."""

VALUE_BOOST = 8.0
"""Probabilities are near 1 / length, and M1 and M3 would drop their products with unraised values.

The values must therefore stay under 4,096.
"""

KEPT_LENGTH = 4
"""Full training keeps the probabilities of rows up to this many times the size of a head. An adapter's run is
mostly activations, so it keeps them only where they are no larger than the queries."""


class Attention(Op[layers.Attention]):
    def result(self) -> Operand:
        return activation(self.spec, self.node.result, MATMUL_LIMIT)

    def largest_input(self, value: layers.Value) -> float:
        return MATMUL_LIMIT / VALUE_BOOST if value == self.node.inputs[2] else MATMUL_LIMIT

    def saves(self) -> list[Operand]:
        inputs = [self._in_heads(each) for each in self.inputs] if self._keeps_heads else self.inputs
        return [*inputs, self._probs_operand()] if self._keeps_probabilities else inputs

    def cached(self) -> dict[Operand, Operand]:
        return {
            dataclasses.replace(
                made,
                name=f"{made.name}_cache",
                role=Role.STATE,
                shape=(*made.shape[:3], self.spec.cache),
            ): made
            for made in self.inputs[1:]
        }

    def forward(self) -> Steps:
        classic = self.spec.plan == "classic"
        if not self.spec.cache:
            whole: Steps = [Program("attention"), self._attend]
            return [*whole, CUT, Program("wo")] if classic else whole
        append = HostFragment("staging", tuple(self.inputs[1:]), tuple(self.cached()), _append_to_cache)
        steps: Steps = [Program("qkv"), append, Program("attention"), self._attend_to_cache]
        # A packed input has room for the cache or for a weight, not for both.
        return [*steps, CUT, Program("wo")] if classic or self.spec.weights == "packed" else steps

    def backward(self) -> Steps:
        """Lists the steps, in two programs: as one, the hardware's compiler reports a cycle in the graph."""
        q, k, v = self.node.inputs
        own: Steps = [Program("attention_backward_1"), self._mix_backward, CUT]
        own += [Program("attention_backward_2"), self._probabilities_backward, CUT]
        if self.spec.plan != "classic":
            return [*own, Program("qkv_backward"), q, k, v]
        return [
            Program("wo_backward"),
            CUT,
            *own,
            Program("q_backward"),
            q,
            CUT,
            Program("kv_backward"),
            k,
            v,
        ]

    @property
    def _is_lean(self) -> bool:
        """Whether it saves passes over its values. The safer plans do just what published trainers do."""
        return self.spec.plan == "fused" and self.spec.weights != "packed"

    @property
    def _keeps_heads(self) -> bool:
        """Whether it saves its inputs split into heads, which with several rows takes a pass over each."""
        return self._is_lean and self.spec.backward and self.spec.rows > 1

    @property
    def _keeps_probabilities(self) -> bool:
        """Whether backward reads the probabilities. Those of long rows are too large, and are made again."""
        most = self.node.inputs[0].head_size * (KEPT_LENGTH if self.spec.trains_base else 1)
        return self._is_lean and self.spec.backward and self.spec.row_length <= most

    def _attend(self, scope: Scope) -> None:
        heads = self._heads(scope)
        q, k, v = split = [heads.split(scope[each]) for each in self.inputs]
        if self._keeps_heads:
            for operand, value in zip(self.inputs, split, strict=True):
                scope[self._in_heads(operand)] = value
        probs = self._probabilities(scope, q, k, self._row_mask(scope))
        if self._keeps_probabilities:
            scope[self._probs_operand()] = probs
        scope[self.output] = self._mix(scope, probs, v)

    def _attend_to_cache(self, scope: Scope) -> None:
        heads = self._heads(scope)
        keys, values = (heads.split(scope[state]) for state in self.cached())
        mask = scope[self._mask_input()]
        probs = self._probabilities(scope, heads.split(scope[self.inputs[0]]), keys, mask)
        scope[self.output] = self._mix(scope, probs, values)

    def _probabilities(self, scope: Scope, queries: Value, keys: Value, mask: Value) -> Value:
        """Computes the masked softmax of the scores, [1, rows * heads, queries, keys].

        The mask is [1, 1, queries, keys], or there is one for each row or head.
        """
        graph, scores = scope.graph, self._heads(scope).scores(queries, keys)
        rows = mask.shape[0]
        by_row = graph.reshape(scores, (rows, scores.shape[1] // rows, *scores.shape[2:]))
        return graph.softmax(graph.reshape(graph.add(by_row, mask), scores.shape), axis=-1)

    def _mix(self, scope: Scope, probs: Value, values: Value) -> Value:
        mixed = self._heads(scope).sum_over_keys(probs, scope.graph.mul(values, VALUE_BOOST))
        return scope.graph.mul(mixed, 1 / VALUE_BOOST)

    def _mix_backward(self, scope: Scope) -> None:
        heads, (q, k, v), kept = self._heads(scope), self.inputs, self._probs_operand()
        if not self._keeps_probabilities:
            queries, keys = self._saved(scope, q), self._saved(scope, k)
            scope[kept] = self._probabilities(scope, queries, keys, self._row_mask(scope))
        d_mixed = heads.split(scope[self.d_output])
        scope[self.d_inputs[2]] = heads.sum_over_queries(scope[kept], d_mixed)
        scope[kept.gradient()] = heads.scores(d_mixed, self._saved(scope, v))

    def _probabilities_backward(self, scope: Scope) -> None:
        graph, heads, kept = scope.graph, self._heads(scope), self._probs_operand()
        (q, k, _), (d_q, d_k, _) = self.inputs, self.d_inputs
        probs, d_probs = scope[kept], scope[kept.gradient()]
        expected = graph.reduce_sum(graph.mul(probs, d_probs), axes=(-1,))
        d_scores = graph.mul(probs, graph.sub(d_probs, expected))
        scope[d_q] = heads.sum_over_keys(d_scores, self._saved(scope, k))
        scope[d_k] = heads.sum_over_queries(d_scores, self._saved(scope, q))

    def _saved(self, scope: Scope, operand: Operand) -> Value:
        """Gives an input of the forward pass, split into heads."""
        if self._keeps_heads:
            return scope[self._in_heads(operand)]
        return self._heads(scope).split(scope[operand])

    def _in_heads(self, operand: Operand) -> Operand:
        size = self.node.inputs[0].head_size
        shape = (1, self.spec.rows * operand.rows // size, size, self.spec.row_length)
        return dataclasses.replace(operand, name=f"{operand.name}_in_heads", shape=shape)

    def _probs_operand(self) -> Operand:
        length = self.spec.row_length
        shape = (1, self.spec.rows * self.node.result.heads, length, length)
        return Operand(name="probs", role=Role.ACTIVATION, shape=shape, limit=2.0, typical=_causal_softmax)

    def _row_mask(self, scope: Scope) -> Value:
        length = self.spec.row_length
        if self.spec.segmented or not self.node.is_causal:
            if self.spec.rows > 1 and scope.spec.avoids("row-masks"):
                return scope[self._mask_input(copies=self.node.result.heads)]
            return scope.graph.reshape(scope[self._mask_input()], (self.spec.rows, 1, length, length))
        return scope.constant(
            (1, 1, length, length), lambda: self._mask(np.arange(length), np.arange(length))
        )

    def _mask_input(self, copies: int = 1) -> Operand:
        spec, keys = self.spec, self.spec.cache or self.spec.row_length

        def mask(positions: Positions) -> np.ndarray:
            in_order = np.arange(keys)
            if spec.cache:
                return self._mask(
                    positions.of_columns, in_order if positions.of_slots is None else positions.of_slots
                )
            if not self.node.is_causal:
                return self._mask_both_ways(positions).repeat(copies, axis=0)
            if spec.branching:
                firsts = range(0, spec.tokens, keys)
                hidden = [positions.hidden(first, in_order, in_order, self.node.window) for first in firsts]
                return np.where(hidden, np.float32(MASKED), np.float32(0)).repeat(copies, axis=0)
            queries = np.arange(spec.tokens) % keys
            by_row = self._mask(queries, in_order, first_keys=queries - positions.of_columns)
            return by_row.reshape(spec.rows, keys, keys).repeat(copies, axis=0)

        return Operand(
            name=f"mask_of_{self.node.window}" if self.node.window else "mask",
            role=Role.ACTIVATION,
            shape=(1, spec.rows * copies, keys, keys) if copies > 1 else (1, 1, spec.tokens, keys),
            limit=LARGEST_HALF,
            typical=lambda noise: np.where((noise > 0) & (np.arange(noise.shape[1]) > 0), MASKED, 0.0),
            from_positions=mask,
        )

    def _mask(
        self, queries: np.ndarray, keys: np.ndarray, first_keys: np.ndarray | None = None
    ) -> np.ndarray:
        """Gives the mask, [queries, keys], for queries and keys at those places.

        No query sees a key before its entry in `first_keys`.
        """
        hidden = keys > queries[:, None]
        if first_keys is not None:
            hidden |= keys < first_keys[:, None]
        if self.node.window:
            hidden |= keys <= queries[:, None] - self.node.window
        return np.where(hidden, np.float32(MASKED), np.float32(0))

    def _mask_both_ways(self, positions: Positions) -> np.ndarray:
        """Gives the mask, [rows, queries, keys], in which each token sees its whole example or window."""
        assert positions.ends is not None
        ends, places = positions.ends.reshape(self.spec.rows, -1), np.arange(self.spec.row_length)
        hidden = ends[:, :, None] != ends[:, None, :]
        if self.node.window:
            hidden |= abs(places - places[:, None]) >= self.node.window
        return np.where(hidden, np.float32(MASKED), np.float32(0))

    def _heads(self, scope: Scope) -> Heads:
        q, k, _ = self.node.inputs
        group, spec = q.heads // k.heads, self.spec
        is_uncut = len(pieces(spec.row_length, scope.tile)) == 1
        # A single head's product would be spelled as a weight's is, and be taken for that form.
        if self._is_lean and group == 1 and spec.rows * q.heads > 1 and is_uncut:
            return UngroupedHeads(scope.graph, q.head_size, spec.rows)
        return GroupedHeads(scope.graph, q.head_size, spec.rows, group, scope.tile)


def _append_to_cache(positions: Positions, arrays: Sequence[np.ndarray], _: Host) -> None:
    slots = slice(positions.count) if positions.slots is None else positions.slots
    for made, cache in zip(arrays[:2], arrays[2:], strict=True):
        cache[:, slots] = made[:, : positions.count]


def _causal_softmax(noise: np.ndarray) -> np.ndarray:
    rows, columns = noise.shape
    weights = np.exp(noise) * (np.arange(columns) <= np.arange(rows)[:, None] % columns)
    return weights / weights.sum(axis=1, keepdims=True)
