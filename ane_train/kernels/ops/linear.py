"""A projection, with its bias and its LoRA adapter, and their gradients on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ane_train.kernels.builder import Scope
from ane_train.kernels.operands import (
    ALARM,
    GRADIENT_RMS,
    MATMUL_LIMIT,
    Operand,
    Role,
    Scale,
    activation,
    normal,
    parameter,
    scale_operand,
)
from ane_train.kernels.ops.base import GradientTerm, Op, Steps
from ane_train.kernels.spec import aligned
from ane_train.kernels.tiles import summed_over_tokens
from ane_train.mil import Value
from ane_train.model import layers
from ane_train.model.adapter import matrix_names

ADAPTER_BOOST = 16.0
"""A young adapter's B is tiny, and M1 and M3 would drop its products if its input were not raised."""

Sides = Callable[[Scope, Operand], tuple[Value, Value]]
"""Gives the two activations whose products add up to a gradient, one of them times the factor."""


@dataclass(frozen=True)
class DeviceGradient:
    """A parameter's gradient where the device makes it: `constant` times `result`, without its scale."""

    parameter: str
    result: Operand
    factor: Operand
    """What takes the product of the loss scale and the scale of `source` to the scale of `result`."""
    source: Operand
    """The projection's input."""
    constant: float
    sides: Sides
    input_scale: Operand | None
    """What `source` has been divided by, for each token."""
    through: str | None = None
    """The B of an adapter's A, which the factor multiplies. A young B's products would be dropped."""

    def __call__(self, scope: Scope) -> None:
        left, right = self.sides(scope, self.factor)
        if self.input_scale:
            left = scope.graph.mul(left, scope[self.input_scale])
        if extra := self.result.columns - right.shape[1]:
            missing = (1, extra, 1, right.shape[3])
            right = scope.graph.concat([right, scope.constant(missing, lambda: np.zeros(missing))], axis=1)
        scope[self.result] = summed_over_tokens(scope.graph, left, right, scope.tile)


class Linear(Op[layers.Linear]):
    def result(self) -> Operand:
        if self._ends_branch:
            return activation(self.spec, self.node.result, ALARM, scale=Scale.OUTPUT)
        return activation(self.spec, self.node.result, MATMUL_LIMIT)

    def forward(self) -> Steps:
        return [self._forward]

    def backward(self) -> Steps:
        return [self._backward, *self.node.inputs]

    def saves(self) -> list[Operand]:
        """Saves the input if a gradient needs it.

        The host works a branch's input out again in fp32, so that is kept only for dW on the device.
        """
        recomputed = self.node.inputs[0] == self.wiring.branch.input and not self.spec.dw_share
        return self.inputs if self.gradient_terms() and not recomputed else []

    def gradient_terms(self) -> list[GradientTerm]:
        if not (self.spec.trains_base or self._is_adapted):
            return []
        adapter = matrix_names(self.node.module) if self._is_adapted else None
        weight = self.weight
        terms = [GradientTerm(weight.name, self.d_output, self.inputs[0], 1.0, weight.is_transposed, adapter)]
        if self.node.bias and self.spec.trains_base:
            terms.append(GradientTerm(self._bias.name, self.d_output))
        return terms

    @property
    def weight(self) -> Operand:
        outputs, inputs, is_transposed = self.output.rows, self.inputs[0].rows, self.node.is_transposed
        shape = (inputs, outputs) if is_transposed else (outputs, inputs)
        weight = parameter(f"{self.node.module}.weight", *shape, normal(1 / math.sqrt(inputs)))
        return replace(weight, is_transposed=is_transposed)

    def device_gradients(self) -> list[DeviceGradient]:
        """Lists the gradients that the device can make: its weight's, or those of its adapter's halves."""
        if self.spec.trains_base:
            return [self._device_gradient("", self.weight, self._weight_gradient)]
        if not (self._is_adapted and self.spec.backward):
            return []
        (down, up), constant = self._adapter, self.spec.lora_scale
        of_down = self._device_gradient("_a", down, self._down_gradient, constant)
        factor = scale_operand(self.spec, of_down.factor.name, 1 / 8, Scale.DW)
        return [
            replace(of_down, factor=replace(factor, shape=(1, 1, 1, up.columns)), through=up.name),
            self._device_gradient("_b", up, self._up_gradient, constant),
        ]

    def _device_gradient(
        self, suffix: str, of: Operand, sides: Sides, constant: float = 1.0
    ) -> DeviceGradient:
        name, shape = f"dw_{self.node.module}{suffix}", (1, of.rows, 1, aligned(of.columns))
        result = Operand(
            name=name,
            role=Role.ACTIVATION,
            shape=shape,
            limit=ALARM,
            typical=normal(GRADIENT_RMS),
            scale=Scale.DW,
        )
        factor = scale_operand(self.spec, f"{name}_factor", scale=Scale.DW)
        return DeviceGradient(of.name, result, factor, self.inputs[0], constant, sides, self._input_scale)

    def _weight_gradient(self, scope: Scope, factor: Operand) -> tuple[Value, Value]:
        dy, x = scope[self.d_output], scope[self.inputs[0]]
        # The narrower side takes the factor, unless the gradient needs it to make room for the input's scale.
        if x.shape[1] < dy.shape[1] and not self._input_scale:
            x = scope.graph.mul(x, scope[factor])
        else:
            dy = scope.graph.mul(dy, scope[factor])
        return (x, dy) if self.node.is_transposed else (dy, x)

    def _down_gradient(self, scope: Scope, factor: Operand) -> tuple[Value, Value]:
        raised = scope.graph.mul(scope[self._adapter[1]], scope[factor])
        return scope.product(raised, scope[self.d_output], transpose=True), scope[self.inputs[0]]

    def _up_gradient(self, scope: Scope, factor: Operand) -> tuple[Value, Value]:
        narrow = scope.linear(self._adapter[0], scope[self.inputs[0]])
        return scope[self.d_output], scope.graph.mul(narrow, scope[factor])

    def _forward(self, scope: Scope) -> None:
        graph, x = scope.graph, scope[self.inputs[0]]
        if self._ends_branch and self.inputs[0].scale is not Scale.OUTPUT:
            x = graph.mul(x, scope[self.wiring.output_scale])
        y = scope.linear(self.weight, x, steered=self._ends_branch)
        if self.node.bias and not self._ends_branch:  # The host adds a branch's last bias.
            y = graph.add(y, scope.vector(self._bias))
        if self._is_adapted:
            (down, up), boost = self._adapter, 1 if self._ends_branch else ADAPTER_BOOST
            narrow = scope.linear(down, x)
            narrow = narrow if boost == 1 else graph.mul(narrow, boost)
            y = graph.add(y, graph.mul(scope.linear(up, narrow), self.spec.lora_scale / boost))
        scope[self.output] = graph.mul(y, scope[self._input_scale]) if self._input_scale else y

    def _backward(self, scope: Scope) -> None:
        graph, dy = scope.graph, scope[self.d_output]
        dx = scope.linear(self.weight, dy, transpose=True)
        if self._is_adapted:
            down, up = self._adapter
            narrow = graph.mul(scope.linear(up, dy, transpose=True), self.spec.lora_scale)
            dx = graph.add(dx, scope.linear(down, narrow, transpose=True))
        scope[self.d_inputs[0]] = dx

    @property
    def _ends_branch(self) -> bool:
        """Whether it is the last projection. Only experts may follow that, on the host."""
        return self.node == self.wiring.branch.linears[-1]

    @property
    def _input_scale(self) -> Operand | None:
        scale = self.wiring.input_scale if self.node.inputs[0] == self.wiring.branch.input else None
        assert not (scale and self.node.bias), "the scale would multiply the bias too"
        return scale

    @property
    def _is_adapted(self) -> bool:
        return self.node.name in self.spec.config.adapted_projections(self.spec.lora_targets)

    @property
    def _bias(self) -> Operand:
        return parameter(self.node.bias_path, self.output.rows, 1, normal(0.5))

    @property
    def _adapter(self) -> tuple[Operand, Operand]:
        rank, rows, columns = aligned(self.spec.lora_rank), self.output.rows, self.inputs[0].rows
        # In the self-test an adapter weighs about half as much as its base, so that a fault in either shows.
        weight = min(0.5 / self.spec.lora_scale, 64.0)
        down, up = matrix_names(self.node.module)
        return (
            parameter(down, rank, columns, normal(columns**-0.5), can_bake=False),
            parameter(up, rows, rank, normal(weight * rank**-0.5), can_bake=False),
        )
