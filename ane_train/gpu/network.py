"""Evaluates a `Network`: its stem, each branch of its layers, and its head."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ane_train.gpu.matrices import Dense, differentiable_product
from ane_train.gpu.nodes import NODES
from ane_train.gpu.scope import Scope
from ane_train.model.adapter import rows_name
from ane_train.model.layers import LAYER_INPUT, RESIDUAL, Branch, Receive, Send
from ane_train.model.network import Head, Network, PooledHead
from ane_train.support.errors import Error

Values = dict[str, mx.array]

COMPACT_TABLE = "compact table"
"""Stands for the rows of the output layer that a compact vocabulary keeps."""


def check_network(network: Network) -> None:
    """Refuses a network with a kind of node or head that only the Neural Engine has."""
    kinds = {type(node) for layer in network.layers for branch in layer for node in branch.nodes}
    if unknown := {*kinds, type(network.head)} - {*NODES, Receive, Head, PooledHead}:
        raise Error(f"the GPU cannot run this model's {min(kind.__name__ for kind in unknown)}")


def stem_rows(scope: Scope, tokens: np.ndarray) -> dict[str, np.ndarray]:
    """Gives the row of each of the stem's tables that each token reads."""
    stem, sequences = scope.weights.network.stem, scope.sequences
    return dict.fromkeys(stem.tables, tokens) | stem.added_rows(tokens, sequences.positions, sequences.types)


def run_stem(scope: Scope, looked_up: Mapping[str, mx.array]) -> list[mx.array]:
    """Takes the rows of its tables to the first residual, and to each layer's own input, if any."""
    stem = scope.weights.network.stem
    residual = looked_up[stem.table] * stem.scale if stem.scale != 1 else looked_up[stem.table]
    for added in (stem.positions, stem.types):
        if added:
            residual = residual + looked_up[added.table]
    if stem.norm:
        residual = scope.normalise(stem.norm, residual)
    if not (inputs := stem.layer_inputs):
        return [residual]
    projected = scope.product(inputs.projection, residual * stem.width**-0.5)
    own, projected = (mx.unflatten(x, -1, (-1, inputs.width)) for x in (looked_up[inputs.table], projected))
    by_layer = (own * math.sqrt(inputs.width) + scope.normalise(inputs.norm, projected)) * math.sqrt(0.5)
    return [residual, *(by_layer[:, :, layer] for layer in range(by_layer.shape[2]))]


def run_branch(scope: Scope, branch: Branch, given: Mapping[str, mx.array]) -> Values:
    """Gives the new residual and each node's result, from the old residual and what the branch receives."""
    residual = given[RESIDUAL]
    values = {**given, branch.input.name: scope.normalise(branch.norm, residual) if branch.norm else residual}
    for node in branch.nodes:
        if not isinstance(node, Receive):
            values[node.result.name] = NODES[type(node)](scope, node, *(values[x.name] for x in node.inputs))
    output = values[branch.output.name]
    if branch.post_norm:
        output = scope.normalise(branch.post_norm, output)
    residual = residual + (output if branch.factor == 1 else branch.factor * output)
    if branch.scalar:
        residual = residual * mx.stop_gradient(scope.parameter(branch.scalar))
    if branch.sum_norm:
        residual = scope.normalise(branch.sum_norm, residual)
    return values | {RESIDUAL: residual}


def sent_by(branch: Branch) -> list[str]:
    """Names the values that later branches may read."""
    return [RESIDUAL, *(node.result.name for node in branch.nodes if isinstance(node, Send))]


@dataclass
class Evaluated:
    """A branch whose values MLX has been told how to make. It makes them when they are asked for."""

    scope: Scope
    branch: Branch
    given: Values
    values: Values

    @property
    def sent(self) -> list[mx.array]:
        return [self.values[name] for name in sent_by(self.branch)]


def run_layers(scope: Scope, tokens: np.ndarray) -> Iterator[Evaluated]:
    """Yields each branch in turn, from the stem on. The last one's residual is the head's input."""
    weights = scope.weights
    looked_up = {table: weights.look_up(table, rows) for table, rows in stem_rows(scope, tokens).items()}
    residual, *layer_inputs = run_stem(scope, looked_up)
    passing = {RESIDUAL: residual}
    for layer, branches in enumerate(weights.network.layers):
        if layer_inputs:
            passing[LAYER_INPUT] = layer_inputs[layer]
        for branch in branches:
            received = [node.result.name for node in branch.nodes if isinstance(node, Receive)]
            given = {name: passing[name] for name in (RESIDUAL, *received)}
            own = replace(scope, layer=layer, products={})
            values = run_branch(own, branch, given)
            passing |= {name: values[name] for name in sent_by(branch)}
            yield Evaluated(own, branch, given, values)


def run_head(
    scope: Scope, residual: mx.array, compact: tuple[np.ndarray, mx.array] | None = None
) -> mx.array:
    """Takes [tokens, width] to logits. `compact` has the only ids to score, sorted, and the table's rows."""
    weights, head = scope.weights, scope.weights.network.lm_head
    features = scope.normalise(head.norm, residual)
    if head.scale != 1:
        features = features * head.scale
    if compact:
        learnt = scope.learnt or {}
        table = Dense(learnt.get(COMPACT_TABLE, compact[1]))
        logits = differentiable_product(table, features, COMPACT_TABLE in learnt)
    else:
        logits = scope.product(head.table, features)
    if trained := weights.token_rows(head.table):
        own = features @ scope.parameter(rows_name(head.table)).T
        if compact:
            places, rows = trained.find(compact[0])
            own = own[:, mx.array(rows)]
        else:
            places, logits = trained.ids, mx.pad(logits, [(0, 0), (0, head.outputs - logits.shape[1])])
        if len(places):
            logits = mx.put_along_axis(logits, mx.array(places)[None], own, axis=1)
    return head.cap * mx.tanh(logits / head.cap) if head.cap else logits
