"""The kernels that generate text. Positions and the mask are inputs, so one set serves every token."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ane_train.kernels import attention, ffn
from ane_train.kernels.heads import rope_tables, rotate
from ane_train.kernels.kernel import Kernel, Stage, make_kernels
from ane_train.kernels.ports import Ports, Role, Slot
from ane_train.kernels.recipe import ATTENTION, BLOCKS, FFN, Block, Recipe
from ane_train.kernels.scope import Scope
from ane_train.mil import TensorType
from ane_train.model import ModelConfig

CACHED = {"k": "k_cache", "v": "v_cache"}
"""For each value that later tokens attend to, the input that holds it for the whole sequence."""


def position_inputs(config: ModelConfig, positions: np.ndarray, capacity: int) -> dict[str, np.ndarray]:
    """What tells the stages below where a chunk's columns lie in the sequence, as fp32 matrices."""
    cos, sin = rope_tables(config, positions)
    mask = np.where(np.arange(capacity) > positions[:, None], attention.MASKED, 0.0)
    inputs = {"rope_cos": cos, "rope_sin": sin, "mask": mask}
    return {name: values.astype(np.float32) for name, values in inputs.items()}


def position_qk(scope: Scope) -> None:
    graph, size, tokens = scope.graph, scope.recipe.config.head_dim, scope.recipe.tokens
    cos, sin = (scope.take(name, (1, 1, size, tokens)) for name in ("rope_cos", "rope_sin"))
    factor = 1 / math.sqrt(size)
    queries = attention.normalised(scope, "q")
    scope["q"] = rotate(graph, queries, graph.mul(cos, factor), graph.mul(sin, factor))
    scope["k"] = rotate(graph, attention.normalised(scope, "k"), cos, sin)


def attend_to_cache(capacity: int) -> Stage:
    def stage(scope: Scope) -> None:
        shape = (1, scope.recipe.channels("k"), 1, capacity)
        keys, values = (scope.take(name, shape, Role.STATE) for name in CACHED.values())
        mask = scope.take("mask", (1, 1, scope.recipe.tokens, capacity))
        scope["context"] = attention.mix_values(scope, attention.probabilities(scope, keys, mask), values)

    return stage


class DecodePlan:
    """The forward pass, cut after RoPE: there the host adds a chunk's keys and values to the cache."""

    def __init__(self, recipe: Recipe, capacity: int) -> None:
        self.recipe = recipe
        self.capacity = capacity
        groups: dict[str, list[Stage]] = {
            "decode_qkv": [attention.project_qkv, position_qk],
            "decode_attention": [attend_to_cache(capacity)],
        }
        if recipe.plan == "classic" or recipe.weights == "packed":
            groups["decode_wo"] = [attention.project_context]
        else:
            groups["decode_attention"].append(attention.project_context)
        groups["decode_ffn"] = [ffn.swiglu, ffn.project_hidden]
        host_reads = {*CACHED, "hidden", *(f"{block.name}_out" for block in BLOCKS)}
        self.kernels = make_kernels(recipe, groups, host_reads, never_packed={"decode_attention"})
        if recipe.weights == "packed":
            self.kernels["decode_attention"] = _packed_around_cache(
                self.kernels["decode_attention"], capacity
            )
        *attention_kernels, self.ffn = self.kernels.values()
        self.forward: dict[Block, list[Kernel]] = {ATTENTION: attention_kernels, FFN: [self.ffn]}
        self.qkv = self.kernels["decode_qkv"]


def _packed_around_cache(kernel: Kernel, capacity: int) -> Kernel:
    """One input: the cache and the mask at offset 0, where no chip clips them, and the queries beside."""
    port, ports, height = "i00", Ports(), 0
    for name in (*CACHED.values(), "mask"):
        operand = kernel.inputs.slots[name].operand
        ports.slots[name] = Slot(operand, port, operand.rows, capacity, row=height)
        height += operand.rows
    queries = kernel.inputs.slots["q"].operand
    ports.slots["q"] = Slot(queries, port, queries.rows, queries.columns, column=capacity)
    ports.types[port] = TensorType("fp16", (1, max(height, queries.rows), 1, capacity + queries.columns))
    return dataclasses.replace(kernel, inputs=ports, packed=True)
