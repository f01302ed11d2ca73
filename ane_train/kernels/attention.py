"""The stages of the attention block, forward and backward."""

from __future__ import annotations

import math

import numpy as np

from ane_train.kernels.heads import Heads, rope_tables, rotate
from ane_train.kernels.norms import head_norm, head_norm_backward
from ane_train.kernels.scope import Scope
from ane_train.mil import Value

MASKED = -32768.0
"""Low enough to give a probability of zero, and high enough that adding a score stays finite."""

VALUE_BOOST = 8.0
"""Probabilities are near 1 / length, and M1 and M3 would drop their products with unraised values."""


def project_qkv(scope: Scope) -> None:
    scope["q_raw"] = scope.linear("q_proj", scope["attn_in"])
    scope["k_raw"] = scope.linear("k_proj", scope["attn_in"])
    scope["v"] = scope.linear("v_proj", scope["attn_in"])


def position_qk(scope: Scope) -> None:
    for name in ("q", "k"):
        scope[name] = rotate(scope.graph, normalised(scope, name), *_tables(scope, name, backward=False))


def normalised(scope: Scope, name: str) -> Value:
    """Queries or keys before RoPE, through Qwen3's norm where the model has one."""
    raw = scope[f"{name}_raw"]
    return head_norm(scope, raw, f"self_attn.{name}_norm.weight") if scope.recipe.config.qk_norm else raw


def attend(scope: Scope) -> None:
    scope["context"] = mix_values(scope, probabilities(scope, scope["k"], _causal_mask(scope)), scope["v"])


def probabilities(scope: Scope, keys: Value, mask: Value) -> Value:
    """[1, rows * heads, queries, keys]. The queries already carry the factor 1 / sqrt(head size)."""
    graph, heads = scope.graph, _heads(scope)
    scores = heads.ungroup(graph.matmul(heads.split_queries(scope["q"]), heads.split(keys)))
    return graph.softmax(graph.add(scores, mask), axis=-1)


def mix_values(scope: Scope, probs: Value, values: Value) -> Value:
    graph, heads = scope.graph, _heads(scope)
    mixed = graph.matmul(heads.group(probs), heads.split(graph.mul(values, VALUE_BOOST)), transpose_y=True)
    return graph.mul(heads.merge_queries(mixed), 1 / VALUE_BOOST)


def project_context(scope: Scope) -> None:
    levelled = scope.graph.mul(scope["context"], scope.level("attn_gain"))
    scope["attn_out"] = scope.linear("o_proj", levelled, boost=1)


def project_context_backward(scope: Scope) -> None:
    scope["d_context"] = scope.linear_backward("o_proj", scope["d_attn_out"])


def mix_values_backward(scope: Scope) -> None:
    """Recomputes the probabilities, which are too large to keep for every layer."""
    graph, heads = scope.graph, _heads(scope)
    probs = probabilities(scope, scope["k"], _causal_mask(scope))
    d_mixed = heads.split_queries(scope["d_context"])
    scope["d_v"] = heads.merge(graph.matmul(d_mixed, heads.group(probs), transpose_x=True))
    scope["probs"] = probs
    scope["d_probs"] = heads.ungroup(graph.matmul(d_mixed, heads.split(scope["v"])))


def probabilities_backward(scope: Scope) -> None:
    graph, heads, recipe = scope.graph, _heads(scope), scope.recipe
    shape = (1, recipe.batch_size * recipe.config.num_attention_heads, recipe.row_length, recipe.row_length)
    probs, d_probs = scope.take("probs", shape), scope.take("d_probs", shape)
    expected = graph.reduce_sum(graph.mul(probs, d_probs), axes=(-1,))
    d_scores = heads.group(graph.mul(probs, graph.sub(d_probs, expected)))
    scope["d_q"] = heads.merge_queries(graph.matmul(d_scores, heads.split(scope["k"]), transpose_y=True))
    scope["d_k"] = heads.merge(graph.matmul(heads.split_queries(scope["q"]), d_scores, transpose_x=True))


def project_q_backward(scope: Scope) -> None:
    scope["d_attn_in_q"] = scope.linear_backward("q_proj", _position_backward(scope, "q"))


def project_kv_backward(scope: Scope) -> None:
    through_keys = scope.linear_backward("k_proj", _position_backward(scope, "k"))
    scope["d_attn_in_kv"] = scope.graph.add(through_keys, scope.linear_backward("v_proj", scope["d_v"]))


def sum_qkv_backward(scope: Scope) -> None:
    scope["d_attn_in"] = scope.graph.add(scope["d_attn_in_q"], scope["d_attn_in_kv"])


def _position_backward(scope: Scope, name: str) -> Value:
    gradient = rotate(scope.graph, scope[f"d_{name}"], *_tables(scope, name, backward=True))
    if scope.recipe.config.qk_norm:
        gain = f"self_attn.{name}_norm.weight"
        gradient, scope[f"d_{name}_norm"] = head_norm_backward(scope, gradient, scope[f"{name}_raw"], gain)
    scope[f"d_{name}_raw"] = gradient
    return gradient


def _tables(scope: Scope, name: str, backward: bool) -> tuple[Value, Value]:
    recipe = scope.recipe
    cos, sin = rope_tables(recipe.config, np.tile(np.arange(recipe.row_length), recipe.batch_size))
    factor = 1 / math.sqrt(recipe.config.head_dim) if name == "q" else 1.0
    sin = -sin if backward else sin
    return scope.graph.constant(factor * cos[None, None]), scope.graph.constant(factor * sin[None, None])


def _causal_mask(scope: Scope) -> Value:
    length = scope.recipe.row_length
    return scope.graph.constant(np.triu(np.full((length, length), MASKED, np.float16), k=1)[None, None])


def _heads(scope: Scope) -> Heads:
    return Heads(scope.graph, scope.recipe.config, scope.recipe.batch_size)
