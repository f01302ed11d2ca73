"""Nodes that treat each number by itself."""

from __future__ import annotations

from ane_train.kernels.builder import Scope
from ane_train.kernels.operands import LARGEST_HALF, Operand, activation, normal
from ane_train.kernels.ops.base import Op, Steps
from ane_train.model import layers


class Times(Op[layers.Times]):
    def result(self) -> Operand:
        return activation(self.spec, self.node.result, LARGEST_HALF, normal(self.node.factor))

    def saves(self) -> list[Operand]:
        return []

    def forward(self) -> Steps:
        return [self._forward]

    def backward(self) -> Steps:
        return [self._backward, *self.node.inputs]

    def _forward(self, scope: Scope) -> None:
        scope[self.output] = scope.graph.mul(scope[self.inputs[0]], self.node.factor)

    def _backward(self, scope: Scope) -> None:
        scope[self.d_inputs[0]] = scope.graph.mul(scope[self.d_output], self.node.factor)
