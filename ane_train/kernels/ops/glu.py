"""The gated activation of a feed-forward branch, SwiGLU or GeGLU, and a plain sigmoid gate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ane_train.kernels.builder import HostFragment, Scope
from ane_train.kernels.host import Host
from ane_train.kernels.operands import LARGEST_HALF, Operand, Positions, Scale, activation
from ane_train.kernels.ops.activation import activate, activate_with_slope
from ane_train.kernels.ops.base import Op, Program, Steps
from ane_train.model import layers
from ane_train.support import native


class Glu(Op[layers.Glu]):
    """Multiplies an activated gate by a second projection.

    Its result carries the branch's output scale, which keeps this product of two projections in fp16.
    """

    def result(self) -> Operand:
        if self.wiring.branch.readers(self.node.result) != self.wiring.branch.linears[-1:]:
            raise ValueError("only the last projection of its branch may read a GLU")
        return activation(self.spec, self.node.result, LARGEST_HALF, scale=Scale.OUTPUT)

    def saves(self) -> list[Operand]:
        """Saves the result's derivatives by its inputs, so that backward need not activate the gate again."""
        return self.inputs if self._is_undone_on_host else self._derivatives

    def forward(self) -> Steps:
        return [self._forward]

    def backward(self) -> Steps:
        if not self._is_undone_on_host:
            return [self._backward, *self.node.inputs]
        reads, values = (self.d_output, *self.inputs), self.output.size * self.spec.tokens
        on_host = HostFragment("silu", reads, tuple(self.d_inputs), self._backward_on_host, values)
        name = self.wiring.branch.name
        return [Program(f"{name}_w2_backward"), on_host, Program(f"{name}_w13_backward"), *self.node.inputs]

    @property
    def _is_undone_on_host(self) -> bool:
        # The host has routines for only these gates, and no surface between two pieces of its own work.
        is_possible = self.node.activation in ("silu", "gelu_tanh") and not self.wiring.branch.is_recurrent
        return self.spec.plan == "classic" and is_possible

    @property
    def _derivatives(self) -> list[Operand]:
        """The operands for the derivatives of the unscaled result: by the gate, and by the other input."""
        gate, up = self.inputs
        return [
            replace(up, name=f"{self.output.name}_by_gate", limit=LARGEST_HALF),
            replace(gate, name=f"{self.output.name}_by_up"),
        ]

    def _forward(self, scope: Scope) -> None:
        graph, (gate, up) = scope.graph, (scope[each] for each in self.inputs)
        if self.spec.backward and not self._is_undone_on_host:
            activated, slope = activate_with_slope(scope, self.node.activation, gate)
            by_gate, by_up = self._derivatives
            scope[by_gate], scope[by_up] = graph.mul(up, slope), activated
        else:
            activated = activate(scope, self.node.activation, gate)
        scope[self.output] = graph.mul(activated, graph.mul(up, scope[self.wiring.output_scale]))

    def _backward(self, scope: Scope) -> None:
        for d_input, derivative in zip(self.d_inputs, self._derivatives, strict=True):
            scope[d_input] = scope.graph.mul(scope[self.d_output], scope[derivative])

    def _backward_on_host(self, _: Positions, arrays: Sequence[np.ndarray], __: Host) -> None:
        d_hidden, gate, up, d_gate, d_up = arrays
        native.glu_backward(d_hidden, gate, up, d_gate, d_up, self.node.activation)
