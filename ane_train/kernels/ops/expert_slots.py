"""The programs that run a few experts at once, each on a slot of tokens. All their weights are inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ane_train.kernels.builder import SWAP, Kernel, Scope, make_kernels
from ane_train.kernels.operands import (
    ALARM,
    LARGEST_HALF,
    Operand,
    Scale,
    activation,
    normal,
    parameter,
    scale_operand,
)
from ane_train.kernels.ops.activation import activate, activate_with_slope
from ane_train.kernels.ops.linear import ADAPTER_BOOST
from ane_train.kernels.spec import Spec, aligned
from ane_train.mil import Value
from ane_train.mil.ir import ALIGNMENT
from ane_train.model import layers
from ane_train.model.experts import EXPERTS, Experts

SLOTS = 4
"""The experts in one dispatch, as in github.com/zw5/ane-fieldfare. A packed port has room for half."""

WIDEST_SLOT = 512
LEAST_FILL = 0.72


def expected_slots(node: Experts, tokens: int, width: int) -> float:
    """Gives how many slots of that width an expert takes on average, if all experts are equally likely."""
    share = node.router.top_k / node.count
    mean, spread = tokens * share, math.sqrt(2 * tokens * share * (1 - share)) or 1e-9
    later = (math.erfc((held + 0.5 - mean) / spread) / 2 for held in range(width, tokens, width))
    return 1 - (1 - share) ** tokens + sum(later)


def slot_width(node: Experts, tokens: int) -> int:
    """Gives the widest slot that even routing fills well. Each slot reads all of an expert's weights."""
    mean = tokens * node.router.top_k / node.count
    widths = range(min(WIDEST_SLOT, tokens), ALIGNMENT, -ALIGNMENT)
    filled = (each for each in widths if mean >= LEAST_FILL * each * expected_slots(node, tokens, each))
    return next(filled, ALIGNMENT)


class Projection(NamedTuple):
    """One of an expert's three weights, and the A and the B of its adapter, if it has one."""

    weight: Operand
    adapter: tuple[Operand, Operand] | None


class SlotOperands:
    """The operands of one slot. A result as wide as the model has a row for each token."""

    def __init__(self, spec: Spec, node: Experts, index: int, is_adapted: bool) -> None:
        def value(name: str, width: int, limit: float, scale: Scale = Scale.NONE) -> Operand:
            return activation(spec, layers.Value(f"slot_{index}_{name}", width), limit, scale=scale)

        def matrix(name: str, rows: int, columns: int, size: float = 1.0) -> Operand:
            shape, typical = (aligned(rows), aligned(columns)), normal(size / math.sqrt(aligned(columns)))
            return parameter(f"slot_{index}_{name}", *shape, typical, can_bake=False)

        def projection(name: str, rows: int, columns: int, shared_a: str) -> Projection:
            down = matrix(f"{shared_a}_a", spec.lora_rank, columns) if is_adapted else None
            size = min(0.5 / spec.lora_scale, 64.0)
            adapter = (down, matrix(f"{name}_b", rows, spec.lora_rank, size)) if down else None
            return Projection(matrix(f"{name}_weight", rows, columns), adapter)

        def by_token(operand: Operand) -> Operand:
            return dataclasses.replace(operand, shape=(1, spec.tokens, 1, operand.rows), padding=0)

        outer, inner = node.result.width, node.width
        self.gate = projection("gate", inner, outer, "gate_up")
        self.up = projection("up", inner, outer, "gate_up")
        self.down = projection("down", outer, inner, "down")
        self.input = value("input", outer, LARGEST_HALF)
        self.hidden = value("hidden", inner, LARGEST_HALF, Scale.OUTPUT)
        self.result = by_token(value("result", outer, ALARM, Scale.OUTPUT))
        self.d_result = value("result", outer, ALARM).gradient()
        self.hidden_again = value("hidden_again", inner, LARGEST_HALF, Scale.OUTPUT)
        self.d_hidden, self.d_gate, self.d_up = (
            value(name, inner, ALARM).gradient() for name in ("hidden", "gate", "up")
        )
        self.d_input = by_token(self.input.gradient())

    @property
    def forward_results(self) -> tuple[Operand, ...]:
        return self.hidden, self.result

    @property
    def backward_results(self) -> tuple[Operand, ...]:
        return self.hidden_again, self.d_hidden, self.d_gate, self.d_up, self.d_input


class SlotPrograms:
    """The forward and backward kernels. `pattern` makes their names the branch's own.

    Backward works the gate and the up projection out again, while it has their weights anyway. So a layer
    saves nothing, and recomputation need not read the experts a third time.
    """

    def __init__(self, spec: Spec, node: Experts, pattern: str, in_layers: Sequence[int]) -> None:
        self._node, is_packed = node, spec.weights == "packed"
        self.width = slot_width(node, spec.tokens)
        self.is_adapted = EXPERTS in spec.lora_targets
        weights = "packed" if is_packed else "separate"
        spec = dataclasses.replace(spec, rows=1, seq_len=self.width, weights=weights, quantize="none")
        count = min(node.count, SLOTS // 2 if is_packed else SLOTS)
        self.slots = [SlotOperands(spec, node, index, self.is_adapted) for index in range(count)]
        self.output_scale = scale_operand(spec, "slot_scale", scale=Scale.OUTPUT)

        def kernel(name: str, is_backward: bool) -> Kernel:
            fragments = [
                partial(self._backward if is_backward else self._forward, each) for each in self.slots
            ]
            results = (slot.backward_results if is_backward else slot.forward_results for slot in self.slots)
            wanted, name = {each.name for own in results for each in own}, pattern.format(name)
            return make_kernels(spec, {name: fragments}, wanted, in_layers)[name]

        self.forward = kernel("expert_slots", is_backward=False)
        self.backward = kernel("expert_slots_backward", is_backward=True) if spec.backward else None

    def _forward(self, slot: SlotOperands, scope: Scope) -> None:
        gate, up = (_project(scope, each, scope[slot.input], ADAPTER_BOOST) for each in (slot.gate, slot.up))
        scope[slot.hidden] = self._hidden(scope, activate(scope, self._node.activation, gate), up)
        scope[slot.result] = _by_token(scope, _project(scope, slot.down, scope[slot.hidden]))

    def _backward(self, slot: SlotOperands, scope: Scope) -> None:
        graph = scope.graph
        gate, up = (_project(scope, each, scope[slot.input], ADAPTER_BOOST) for each in (slot.gate, slot.up))
        activated, slope = activate_with_slope(scope, self._node.activation, gate)
        scope[slot.hidden_again] = self._hidden(scope, activated, up)
        scope[slot.d_hidden] = d_hidden = _project_back(scope, slot.down, scope[slot.d_result])
        scope[slot.d_gate] = d_gate = graph.mul(d_hidden, graph.mul(up, slope))
        scope[slot.d_up] = d_up = graph.mul(d_hidden, activated)
        d_input = graph.add(_project_back(scope, slot.gate, d_gate), _project_back(scope, slot.up, d_up))
        scope[slot.d_input] = _by_token(scope, d_input)

    def _hidden(self, scope: Scope, activated: Value, up: Value) -> Value:
        return scope.graph.mul(activated, scope.graph.mul(up, scope[self.output_scale]))


def _project(scope: Scope, projection: Projection, x: Value, boost: float = 1.0) -> Value:
    graph, y = scope.graph, scope.linear(projection.weight, x)
    if not projection.adapter:
        return y
    down, up = projection.adapter
    narrow = scope.linear(down, x)
    narrow = narrow if boost == 1 else graph.mul(narrow, boost)
    return graph.add(y, graph.mul(scope.linear(up, narrow), scope.spec.lora_scale / boost))


def _project_back(scope: Scope, projection: Projection, dy: Value) -> Value:
    graph, dx = scope.graph, scope.linear(projection.weight, dy, transpose=True)
    if not projection.adapter:
        return dx
    down, up = projection.adapter
    narrow = graph.mul(scope.linear(up, dy, transpose=True), scope.spec.lora_scale)
    return graph.add(dx, scope.linear(down, narrow, transpose=True))


def _by_token(scope: Scope, x: Value) -> Value:
    graph, (_, channels, _, tokens) = scope.graph, x.shape
    turned = graph.transpose(graph.reshape(x, (1, 1, channels, tokens)), SWAP)
    return graph.reshape(turned, (1, tokens, 1, channels))
