"""The gated activation of a feed-forward branch: SwiGLU and GeGLU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ane_train import native
from ane_train.kernels.builder import HostFragment, Scope
from ane_train.kernels.operands import LARGEST_HALF, Operand, Positions, Scale, activation
from ane_train.kernels.ops.base import Op, Program, Steps
from ane_train.mil import Value
from ane_train.model import layers


class Glu(Op[layers.Glu]):
    """Its result carries the branch's output scale, which keeps this product of two projections in fp16."""

    def result(self) -> Operand:
        if self.wiring.branch.readers(self.node.result) != [self.wiring.branch.nodes[-1]]:
            raise ValueError("only the projection that ends its branch may read a GLU")
        return activation(self.spec, self.node.result, LARGEST_HALF, scale=Scale.OUTPUT)

    def saves(self) -> list[Operand]:
        return self.inputs

    def forward(self) -> Steps:
        return [self._forward]

    def backward(self) -> Steps:
        if self.spec.plan != "classic":
            return [self._backward, *self.node.inputs]
        reads, values = (self.d_output, *self.inputs), self.output.size * self.spec.tokens
        on_host = HostFragment("silu", reads, tuple(self.d_inputs), self._backward_on_host, values)
        name = self.wiring.branch.name
        return [Program(f"{name}_w2_backward"), on_host, Program(f"{name}_w13_backward"), *self.node.inputs]

    def _forward(self, scope: Scope) -> None:
        graph, (gate, up) = scope.graph, (scope[each] for each in self.inputs)
        activated = graph.mul(gate, self._sigmoid(scope, gate))
        scope[self.output] = graph.mul(activated, graph.mul(up, scope[self.wiring.output_scale]))

    def _backward(self, scope: Scope) -> None:
        graph, gate, d_hidden = scope.graph, scope[self.inputs[0]], scope[self.d_output]
        sigmoid = self._sigmoid(scope, gate)
        activated = graph.mul(gate, sigmoid)
        slope = graph.add(sigmoid, graph.mul(activated, graph.sub(1.0, sigmoid)))
        scope[self.d_inputs[0]] = graph.mul(d_hidden, graph.mul(scope[self.inputs[1]], slope))
        scope[self.d_inputs[1]] = graph.mul(d_hidden, activated)

    def _backward_on_host(self, _: Positions, arrays: Sequence[np.ndarray]) -> None:
        d_hidden, gate, up, d_gate, d_up = arrays
        native.glu_backward(d_hidden, gate, up, d_gate, d_up, self.node.activation)

    def _sigmoid(self, scope: Scope, x: Value) -> Value:
        """From `exp` by default: the hardware's own sigmoid is a coarse table that spoils gradients."""
        graph = scope.graph
        if self.spec.activation == "sigmoid":
            return graph.sigmoid(x)
        return graph.real_div(1.0, graph.add(graph.exp(graph.mul(x, -1.0)), 1.0))
