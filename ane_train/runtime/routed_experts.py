"""The routed experts of one layer, forward and backward: what goes into each slot, and what comes out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ane_train.kernels import Operand, Sublayer
from ane_train.kernels.ops.expert_slots import Projection, SlotOperands, expected_slots
from ane_train.kernels.ops.experts import Experts
from ane_train.model.adapter import expert_matrices, matrix_names
from ane_train.model.stacked import matrices_of
from ane_train.runtime.expert_slots import Load, SlotRunner, SlotWork
from ane_train.runtime.host_side import HostSide
from ane_train.runtime.routing import Routes
from ane_train.runtime.schedule import Action, Cost, Counters
from ane_train.support import native


class RoutedExperts:
    """Gathers tokens into slots and adds their results up, in fp32. Its arrays have a row for each token.

    A slot's result is not yet weighted by the router, so that a small weight costs it no precision.
    """

    def __init__(self, op: Experts, slots: SlotRunner, host: HostSide, counters: Counters) -> None:
        self._op, self._node, self._programs = op, op.node, op.programs
        self._slots, self._host, self._counters = slots, host, counters

    def forward(self, sublayer: Sublayer, routes: Routes, x: np.ndarray, total: np.ndarray) -> None:
        """Writes each token's weighted sum of its experts' results to `total`."""
        scales, number = self._host.output_scales, sublayer.number
        columns, weights = routes.columns.repeat(self._node.router.top_k), routes.weights().ravel()
        scale = scales.values[number]

        def fill(load: Load) -> None:
            scales.watch(number, load.slot.input, load.write(load.slot.input, own := x[columns[load.places]]))
            self._counters.staged_bytes += own.nbytes

        def collect(load: Load) -> None:
            result = np.empty((len(load.places), total.shape[1]), np.float32)
            scales.watch(number, load.slot.result, load.read(load.slot.result, result))
            # From M4 on a matmul reads an inf as 65,536, so small weights would hide it from the result.
            scales.watch(number, load.slot.hidden, load.peak(load.slot.hidden))
            result *= weights[load.places, None] / scale
            total[columns[load.places]] += result

        total.fill(0)
        work = SlotWork(lambda load: self._bring(sublayer, load), fill, collect)
        self._slots.run(self._programs.forward, routes.by_expert(), scale, work)

    def backward(
        self,
        sublayer: Sublayer,
        routes: Routes,
        x: np.ndarray,
        d_total: np.ndarray,
        dx: np.ndarray,
        loss_scale: float,
    ) -> np.ndarray:
        """Writes `dx`, adds to the experts' gradients, and gives the gradient of the routes' weights."""
        scales, number = self._host.loss_scales, sublayer.number
        columns, weights = routes.columns.repeat(self._node.router.top_k), routes.weights().ravel()
        output_scale = self._host.output_scales.values[number]
        d_weights = np.empty_like(weights)
        learns = self._op.spec.trains_base or self._programs.is_adapted

        def fill(load: Load) -> None:
            load.write(load.slot.input, own := x[columns[load.places]])
            scales.see(number, load.write(load.slot.d_result, d_total[columns[load.places]], loss_scale))
            self._counters.staged_bytes += 3 * own.nbytes // 2

        def collect(load: Load) -> None:
            slot, own, weight = load.slot, columns[load.places], weights[load.places]
            hidden, d_hidden, d_gate, d_up = inner = np.empty((4, self._node.width, len(own)), np.float32)
            d_input = np.empty((len(own), dx.shape[1]), np.float32)
            load.read(slot.hidden_again, hidden, 1 / output_scale)
            gradients = {slot.d_hidden: d_hidden, slot.d_gate: d_gate, slot.d_up: d_up, slot.d_input: d_input}
            for operand, values in gradients.items():
                scales.watch(number, operand, load.read(operand, values, 1 / loss_scale))
            d_weights[load.places] = np.einsum("ct,ct->t", d_hidden, hidden)
            d_input *= weight[:, None]
            dx[own] += d_input
            if learns:
                inner *= weight
                first, second = self._node.stacks
                self._learn(sublayer, first, load.expert, inner[2:].reshape(-1, len(own)), x[own].T)
                self._learn(sublayer, second, load.expert, d_total[own].T, hidden)

        assert self._programs.backward
        dx.fill(0)
        work = SlotWork(lambda load: self._bring(sublayer, load), fill, collect)
        self._slots.run(self._programs.backward, routes.by_expert(), output_scale, work)
        return d_weights.reshape(routes.chosen.shape)

    def typical(self, is_backward: bool) -> list[Action]:
        """Gives the cost model a sweep in which all experts are equally likely."""
        node, spec, programs = self._node, self._op.spec, self._programs
        tokens = 1 if spec.cache else spec.tokens
        choices, outer = tokens * node.router.top_k, node.result.width
        used = node.count * expected_slots(node, tokens, tokens)
        halves = 2 * choices * outer
        inputs = 2 if is_backward else 1
        fill = Cost(inputs * halves, 5 * inputs * halves, expanded=int(used * node.values_per_expert))
        collect = Cost(halves, 7 * halves + 2 * choices * node.width * (14 if is_backward else 1))
        if is_backward and spec.trains_base:
            collect = collect._replace(flops=2 * choices * node.values_per_expert)
        elif is_backward and programs.is_adapted:
            collect = collect._replace(flops=4 * choices * spec.lora_rank * (2 * outer + 3 * node.width))
        kernel = programs.backward if is_backward else programs.forward
        assert kernel
        return self._slots.typical(
            kernel, node.count * expected_slots(node, tokens, programs.width), fill, collect
        )

    def _bring(self, sublayer: Sublayer, load: Load) -> None:
        """Expands one expert from wherever it is stored into its slot, with its part of the adapter."""
        weights = self._host.weights
        for (stack, module), projections in zip(
            self._node.adapter_modules.items(), _by_stack(load.slot), strict=True
        ):
            name = sublayer.parameter_name(stack)
            stored = matrices_of(weights.of_expert(name, load.expert), 0, len(projections))
            for projection, matrix in zip(projections, stored, strict=True):
                self._counters.weight_bytes += load.buffers.stage(projection.weight, name, matrix)
            if self._programs.is_adapted:
                self._bring_adapter(sublayer.parameter_name(module), load, projections)

    def _bring_adapter(self, module: str, load: Load, projections: tuple[Projection, ...]) -> None:
        names = matrix_names(module)
        tensors = {name: self._host.weights.of_adapter(name) for name in names}
        down, up = self._own_matrices(tensors, module, load.expert)
        staged: dict[Operand, tuple[str, np.ndarray]] = {}
        for projection, rows in zip(projections, np.split(up, len(projections)), strict=True):
            assert projection.adapter
            staged |= dict(zip(projection.adapter, zip(names, (down, rows), strict=True), strict=True))
        for operand, (name, values) in staged.items():
            self._counters.weight_bytes += load.buffers.stage(operand, name, values)

    def _learn(self, sublayer: Sublayer, stack: str, expert: int, dy: np.ndarray, x: np.ndarray) -> None:
        """Adds dy @ x.T to the gradient of an expert's weight, or takes it on to that weight's adapter."""
        gradients = self._host.gradients
        if not self._programs.is_adapted:
            _multiply(dy, x.T, gradients[sublayer.parameter_name(stack)][expert])
            return
        module, scale = sublayer.parameter_name(self._node.adapter_modules[stack]), self._op.spec.lora_scale
        tensors = {name: self._host.weights.of_adapter(name) for name in matrix_names(module)}
        down, up = self._own_matrices(tensors, module, expert)
        d_down, d_up = self._own_matrices(gradients, module, expert)
        d_up += scale * _multiply(dy, _multiply(down, x).T)
        d_down += scale * _multiply(_multiply(np.ascontiguousarray(up).T, dy), x.T)

    def _own_matrices(
        self, tensors: Mapping[str, np.ndarray], module: str, expert: int
    ) -> Iterator[np.ndarray]:
        down, up = (tensors[name] for name in matrix_names(module))
        return (each[expert] for each in expert_matrices(down, up, self._node.count))


def _by_stack(slot: SlotOperands) -> tuple[tuple[Projection, ...], ...]:
    return (slot.gate, slot.up), (slot.down,)


def _multiply(a: np.ndarray, b: np.ndarray, total: np.ndarray | None = None) -> np.ndarray:
    """Gives a @ b, or adds it to `total`. Either operand may be the transpose of an array."""
    out = np.zeros((len(a), b.shape[1]), np.float32) if total is None else total
    turned = [not each.flags.c_contiguous for each in (a, b)]
    a, b = (each.T if is_turned else each for each, is_turned in zip((a, b), turned, strict=True))
    native.gemm(a, b, out, turned[0], turned[1], 1.0, 1.0)
    return out
