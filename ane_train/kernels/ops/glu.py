"""The gated activation of a feed-forward branch, SwiGLU or GeGLU, and a plain sigmoid gate."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ane_train import native
from ane_train.kernels.builder import HostFragment, Scope
from ane_train.kernels.operands import LARGEST_HALF, Operand, Positions, Scale, activation
from ane_train.kernels.ops.base import Op, Program, Steps
from ane_train.mil import Value
from ane_train.model import layers

# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
GELU_REACH = 6.0
"""Beyond it that sigmoid is 0 or 1 in fp16, and the cube would soon overflow."""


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
        # The host has no routine for a plain gate, and no surface between two pieces of its own work.
        if (
            self.spec.plan != "classic"
            or self.node.activation == "sigmoid"
            or self.wiring.branch.is_recurrent
        ):
            return [self._backward, *self.node.inputs]
        reads, values = (self.d_output, *self.inputs), self.output.size * self.spec.tokens
        on_host = HostFragment("silu", reads, tuple(self.d_inputs), self._backward_on_host, values)
        name = self.wiring.branch.name
        return [Program(f"{name}_w2_backward"), on_host, Program(f"{name}_w13_backward"), *self.node.inputs]

    def _forward(self, scope: Scope) -> None:
        graph, (gate, up) = scope.graph, (scope[each] for each in self.inputs)
        activated = self._sigmoid(scope, self._argument(scope, gate)[0])
        activated = activated if self.node.activation == "sigmoid" else graph.mul(gate, activated)
        scope[self.output] = graph.mul(activated, graph.mul(up, scope[self.wiring.output_scale]))

    def _backward(self, scope: Scope) -> None:
        graph, gate, d_hidden = scope.graph, scope[self.inputs[0]], scope[self.d_output]
        argument, steepness = self._argument(scope, gate)
        sigmoid = self._sigmoid(scope, argument)
        is_plain = self.node.activation == "sigmoid"
        activated = sigmoid if is_plain else graph.mul(gate, sigmoid)
        slope = graph.mul(activated, graph.sub(1.0, sigmoid))
        if not is_plain:
            slope = graph.add(sigmoid, slope if steepness is None else graph.mul(slope, steepness))
        scope[self.d_inputs[0]] = graph.mul(d_hidden, graph.mul(scope[self.inputs[1]], slope))
        scope[self.d_inputs[1]] = graph.mul(d_hidden, activated)

    def _backward_on_host(self, _: Positions, arrays: Sequence[np.ndarray]) -> None:
        d_hidden, gate, up, d_gate, d_up = arrays
        native.glu_backward(d_hidden, gate, up, d_gate, d_up, self.node.activation)

    def _argument(self, scope: Scope, gate: Value) -> tuple[Value, Value | None]:
        """The activation is gate * sigmoid(argument). Also gives its derivative, unless it is 1."""
        if self.node.activation != "gelu_tanh":
            return gate, None
        graph = scope.graph
        x = graph.minimum(graph.maximum(gate, -GELU_REACH), GELU_REACH)
        square = graph.mul(x, x)
        argument = graph.mul(x, graph.add(graph.mul(square, GELU_CUBIC), GELU_LINEAR))
        return argument, graph.add(graph.mul(square, 3 * GELU_CUBIC), GELU_LINEAR)

    def _sigmoid(self, scope: Scope, x: Value) -> Value:
        """From `exp` by default: the hardware's own sigmoid is a coarse table that spoils gradients."""
        graph = scope.graph
        if scope.spec.activation == "sigmoid":
            return graph.sigmoid(x)
        return graph.real_div(1.0, graph.add(graph.exp(graph.mul(x, -1.0)), 1.0))
