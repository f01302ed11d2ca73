"""SiLU, GELU and the sigmoid: as a node of their own, and for the gate of a GLU."""

from __future__ import annotations

import math

from ane_train.kernels.builder import Scope
from ane_train.kernels.operands import LARGEST_HALF, Operand, activation
from ane_train.kernels.ops.base import Op, Steps
from ane_train.mil import Value
from ane_train.model import layers

# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
GELU_QUINTIC = (1.595016, 0.074011, -0.000703)
"""With these factors of x, x^3 and x^5 in the sigmoid, it is the exact GELU to within 0.00003."""
GELU_REACH = 6.0
"""Beyond it that sigmoid is 0 or 1 in fp16, and the cube would soon overflow."""


class Activation(Op[layers.Activation]):
    def result(self) -> Operand:
        return activation(self.spec, self.node.result, LARGEST_HALF)

    def saves(self) -> list[Operand]:
        return self.inputs

    def forward(self) -> Steps:
        return [self._forward]

    def backward(self) -> Steps:
        return [self._backward, *self.node.inputs]

    def _forward(self, scope: Scope) -> None:
        scope[self.output] = activate(scope, self.node.activation, scope[self.inputs[0]])

    def _backward(self, scope: Scope) -> None:
        _, slope = activate_with_slope(scope, self.node.activation, scope[self.inputs[0]])
        scope[self.d_inputs[0]] = scope.graph.mul(scope[self.d_output], slope)


def activate(scope: Scope, function: str, x: Value) -> Value:
    sigmoid = _sigmoid(scope, _argument(scope, function, x)[0])
    return sigmoid if function == "sigmoid" else scope.graph.mul(x, sigmoid)


def activate_with_slope(scope: Scope, function: str, x: Value) -> tuple[Value, Value]:
    """Gives the function's value and its derivative."""
    graph = scope.graph
    argument, steepness = _argument(scope, function, x)
    sigmoid = _sigmoid(scope, argument)
    activated = sigmoid if function == "sigmoid" else graph.mul(x, sigmoid)
    slope = graph.mul(activated, graph.sub(1.0, sigmoid))
    if function == "sigmoid":
        return activated, slope
    return activated, graph.add(sigmoid, slope if steepness is None else graph.mul(slope, steepness))


def _argument(scope: Scope, function: str, x: Value) -> tuple[Value, Value | None]:
    """Gives the sigmoid's argument, and its derivative unless that is 1."""
    if function not in ("gelu", "gelu_tanh"):
        return x, None
    graph = scope.graph
    x = graph.minimum(graph.maximum(x, -GELU_REACH), GELU_REACH)
    square = graph.mul(x, x)
    if function == "gelu":

        def quadratic(constant: float, first: float, second: float) -> Value:
            return graph.add(graph.mul(square, graph.add(graph.mul(square, second), first)), constant)

        linear, cubic, quintic = GELU_QUINTIC
        return graph.mul(x, quadratic(linear, cubic, quintic)), quadratic(linear, 3 * cubic, 5 * quintic)
    argument = graph.mul(x, graph.add(graph.mul(square, GELU_CUBIC), GELU_LINEAR))
    return argument, graph.add(graph.mul(square, 3 * GELU_CUBIC), GELU_LINEAR)


def _sigmoid(scope: Scope, x: Value) -> Value:
    """Builds it from `exp` by default: the hardware's own is a coarse table that spoils gradients."""
    graph = scope.graph
    if scope.spec.activation == "sigmoid":
        return graph.sigmoid(x)
    return graph.real_div(1.0, graph.add(graph.exp(graph.mul(x, -1.0)), 1.0))
