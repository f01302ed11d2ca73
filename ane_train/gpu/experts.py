"""Evaluates a mixture of experts. Each token meets only the experts that it chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import mlx.core as mx

from ane_train.gpu.matrices import Dense
from ane_train.gpu.scope import Scope
from ane_train.model.adapter import matrix_names
from ane_train.model.experts import Experts


def mix(
    activate: Callable[[mx.array], mx.array],
    scope: Scope,
    node: Experts,
    residual: mx.array,
    shared: mx.array | None = None,
) -> mx.array:
    x, columns = scope.normalise(node.norm, residual), scope.routing.columns

    def routed(values: mx.array) -> mx.array:
        flat = values.reshape(-1, values.shape[-1])
        return flat if columns is None else flat[mx.array(columns)]

    for_router = scope.normalise(node.router.norm, residual) if node.router.norm else x
    chosen, weights = _route(scope, node, routed(for_router))
    total = (_run_chosen(activate, scope, node, routed(x), chosen) * weights[..., None]).sum(axis=1)
    if columns is not None:
        total = mx.zeros((x.size // x.shape[-1], x.shape[-1])).at[mx.array(columns)].add(total)
    total = total.reshape(x.shape)
    if node.routed_norm:
        total = scope.normalise(node.routed_norm, total)
    if shared is None:
        return total
    if node.shared_norm:
        shared = scope.normalise(node.shared_norm, shared)
    if node.shared_gate:
        shared = shared * mx.sigmoid(x @ scope.parameter(node.shared_gate).T)
    return total + shared


def _route(scope: Scope, node: Experts, x: mx.array) -> tuple[mx.array, mx.array]:
    """Gives each token's experts and their weights, [tokens, top_k]. A later pass finds the same choices."""
    router, routing = node.router, scope.routing
    assert scope.layer is not None
    logits = x @ scope.parameter(router.path).T * router.factor
    probabilities = mx.softmax(logits, axis=-1)
    if scope.layer not in routing.chosen:
        routing.chosen[scope.layer] = mx.argpartition(logits, -router.top_k, axis=-1)[:, -router.top_k :]
        routing.probabilities[scope.layer] = probabilities
    if routing.d_probabilities is not None:
        probabilities = _with_added_gradient(probabilities, routing.d_probabilities)
    chosen = routing.chosen[scope.layer]
    weights = mx.take_along_axis(probabilities, chosen, axis=-1)
    if router.renormalises:
        weights = weights / weights.sum(axis=-1, keepdims=True)
    if router.expert_scales:
        weights = weights * scope.parameter(router.expert_scales)[chosen]
    return chosen, weights


def _run_chosen(
    activate: Callable[[mx.array], mx.array], scope: Scope, node: Experts, x: mx.array, chosen: mx.array
) -> mx.array:
    """Gives each chosen expert's result, [tokens, top_k, width]. The choices run in the experts' order."""
    order = mx.argsort(chosen.reshape(-1))
    experts, (first, second) = chosen.reshape(-1)[order], node.stacks
    gate_and_up = _project(scope, node, first, x[order // node.router.top_k][:, None], experts)
    gate, up = mx.split(gate_and_up, 2, axis=-1)
    results = _project(scope, node, second, activate(gate) * up, experts)
    return results[mx.argsort(order)].reshape(*chosen.shape, -1)


def _project(scope: Scope, node: Experts, stack: str, x: mx.array, experts: mx.array) -> mx.array:
    """Takes [choices, 1, inputs] through each choice's matrix of a stack, and through its adapter."""
    name, count = scope.name(stack), node.count
    if scope.learnt and name in scope.learnt:
        result = Dense(scope.learnt[name].flatten(0, 1)).times_chosen(x, experts, count)
    else:
        bands = scope.weights.stack(name)
        result = mx.concatenate([band.times_chosen(x, experts, count) for band in bands], axis=-1)
    down, up = matrix_names(node.adapter_modules[stack])
    if not (adapter := scope.weights.model.adapter) or not scope.weights.in_adapter(scope.name(down)):
        return result
    narrow = Dense(scope.parameter(down)).times_chosen(x, experts, count)
    by_expert = mx.unflatten(scope.parameter(up), 1, (adapter.rank, count)).transpose(2, 0, 1)
    return result + Dense(by_expert.flatten(0, 1)).times_chosen(adapter.scale * narrow, experts, count)


def _with_added_gradient(x: mx.array, gradient: mx.array) -> mx.array:
    @mx.custom_function
    def same(x: mx.array) -> mx.array:
        return x

    @same.vjp
    def _(_input: mx.array, d_result: mx.array, _result: mx.array) -> mx.array:
        return d_result + gradient

    return cast(mx.array, same(x))
