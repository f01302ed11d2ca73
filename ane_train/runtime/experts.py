"""The host's part of a mixture of experts, in fp32: its norms, its router and the final sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ane_train.kernels import Positions, Sublayer
from ane_train.kernels.operands import ALARM
from ane_train.kernels.ops.experts import Experts, ExpertSweep
from ane_train.model.layers import Norm
from ane_train.runtime.host_side import HostSide
from ane_train.runtime.routed_experts import RoutedExperts
from ane_train.runtime.routing import Routes
from ane_train.runtime.schedule import Action, Cost, Schedule
from ane_train.runtime.surfaces import Region
from ane_train.support import native

_BLOCK = 64


class ExpertRunner:
    """Schedules the sweeps of one op in one lane. All layers share its arrays, [channels, tokens].

    A layer keeps only its tokens' choices for the backward pass, and the routed experts' sum if a norm
    follows that. So recomputation neither routes again nor runs an expert.
    """

    def __init__(
        self, op: Experts, routed: RoutedExperts, host: HostSide, new: Callable[..., np.ndarray]
    ) -> None:
        self._op, self._node, self._routed, self._host = op, op.node, routed, host
        node, spec = op.node, op.spec
        shape = node.result.width, spec.tokens
        self._x, self._mixed = new(shape), new(shape)
        self._router_input = new(shape) if node.router.norm else self._x
        self._shared = new(shape) if node.shared else None
        self._x_by_token, self._sum_by_token = new(shape[::-1]), new(shape[::-1])
        self._inverse_rms, self._other_rms = new((2, spec.tokens))
        if spec.backward:
            self._d_mixed, self._dx, self._dx_by_token = new(shape), new(shape), new(shape[::-1])
        self._new = new
        self._sums: dict[int, np.ndarray] = {}
        self._sum_scales: dict[int, float] = {}
        self._typical = {way: self._typical_sweep(way) for way in {False, spec.backward}}

    def add(
        self,
        schedule: Schedule,
        sweep: ExpertSweep,
        sublayer: Sublayer,
        regions: Sequence[Region],
        positions: Callable[[], Positions],
        is_repeat: bool,
    ) -> None:
        """Schedules one sweep of one layer. `regions` hold what the sweep reads, then what it writes."""
        spec, branch = self._op.spec, sublayer.plan.branch
        ends_layer = branch == spec.config.network.layers[sublayer.layer][-1]
        is_read_again = self._node.routed_norm or branch.post_norm or not ends_layer
        if spec.backward and is_read_again and sublayer.layer not in self._sums:
            self._sums[sublayer.layer] = self._new(self._x.shape, dtype=np.float16)
        if not is_repeat:
            run = self._backward if sweep.is_backward else self._forward
            typical = self._typical[sweep.is_backward]
            schedule.add_varying("staging", lambda: run(sublayer, regions, positions()), typical)
        elif is_read_again:
            schedule.add("norms", partial(self._repeat, sublayer, regions), self._cost_of_mixing())

    @np.errstate(invalid="ignore", over="ignore")  # The scales see an overflow in the peaks.
    def _forward(self, sublayer: Sublayer, regions: Sequence[Region], positions: Positions) -> None:
        routes = self._route(sublayer, positions.routed_columns())
        self._host.routing.note(sublayer.layer, routes, self._op.spec)
        self._routed.forward(sublayer, routes, self._x_by_token, self._sum_by_token)
        _transpose(self._sum_by_token, self._mixed)
        if (kept := self._sums.get(sublayer.layer)) is not None:
            scale = self._sum_scales[sublayer.layer] = _fitting_scale(self._mixed)
            native.stage(self._mixed, kept, scale)
            self._recall_sum(sublayer)  # Recomputation then changes no bit.
        self._mix(sublayer, regions)

    def _repeat(self, sublayer: Sublayer, regions: Sequence[Region]) -> None:
        if self._node.shared_gate:
            self._normalise(sublayer, self._node.norm, self._host.residuals[sublayer.number], self._x)
        self._recall_sum(sublayer)
        self._mix(sublayer, regions)

    def _route(self, sublayer: Sublayer, columns: np.ndarray, chosen: np.ndarray | None = None) -> Routes:
        """Normalises the residual for the experts, and routes it."""
        node, router, residual = self._node, self._node.router, self._host.residuals[sublayer.number]
        self._host.norm(node.norm, sublayer).forward(residual, self._inverse_rms, self._x)
        _transpose(self._x, self._x_by_token)
        if router.norm:
            self._normalise(sublayer, router.norm, residual, self._router_input)
        logits = np.empty((residual.shape[1], node.count), np.float32)
        native.gemm(
            self._router_input, self._parameter(sublayer, router.path), logits, True, True, router.factor
        )
        scales = self._parameter(sublayer, router.expert_scales) if router.expert_scales else None
        return Routes.of(router, columns, logits[columns], scales, chosen)

    def _mix(self, sublayer: Sublayer, regions: Sequence[Region]) -> None:
        """Takes the routed experts' sum in `_mixed` to the branch's output."""
        node, scales, mixed, shared = self._node, self._host.output_scales, self._mixed, self._shared
        scale = scales.values[sublayer.number]
        if node.routed_norm:
            self._normalise(sublayer, node.routed_norm, mixed, mixed)
        if shared is not None:
            scales.see(sublayer.number, regions[0].read(shared, 1 / scale))
            if node.shared_norm:
                self._normalise(sublayer, node.shared_norm, shared, shared)
            if node.shared_gate:
                shared *= self._gate(sublayer, node.shared_gate)
            mixed += shared
        if node.routed_norm and sublayer.plan.branch.post_norm:
            scale = self._host.own_output_scales[sublayer.number] = _fitting_scale(mixed)
        regions[-1].write(mixed, scale)

    @np.errstate(invalid="ignore", over="ignore")  # After an overflow, the gradients are thrown away.
    def _backward(self, sublayer: Sublayer, regions: Sequence[Region], _: Positions) -> None:
        node, host, dx, d_sum = self._node, self._host, self._dx, self._d_mixed
        routes = self._route(sublayer, *host.routing.choices[sublayer.layer])
        np.multiply(
            host.d_outputs[sublayer.number], np.float32(sublayer.plan.branch.factor), out=self._d_mixed
        )
        d_gate, scale = None, host.loss_scales.values[sublayer.number]
        if node.shared:
            d_gate, shared_peak = self._shared_backward(sublayer, *regions)
        if node.routed_norm:
            self._recall_sum(sublayer)
            d_sum = self._normalise_backward(sublayer, node.routed_norm, self._mixed, self._d_mixed)
            if node.shared and 0 < shared_peak < math.inf:
                # The two norms give gradients of any sizes, and one loss scale has to suit both.
                scale = _fitting_scale(d_sum, shared_peak)
        _transpose(d_sum, self._sum_by_token)
        d_weights = self._routed.backward(
            sublayer, routes, self._x_by_token, self._sum_by_token, self._dx_by_token, scale
        )
        _transpose(self._dx_by_token, dx)
        if node.shared_gate and d_gate is not None:
            self._project_back(sublayer, node.shared_gate, self._x, d_gate, dx)
        self._router_backward(sublayer, routes, d_weights)
        residual, norm = host.residuals[sublayer.number], host.norm(node.norm, sublayer)
        norm.backward(dx, residual, self._inverse_rms, host.d_residual, host.gradients)

    def _shared_backward(
        self, sublayer: Sublayer, result: Region, d_result: Region
    ) -> tuple[np.ndarray | None, float]:
        """Stages the gradient of the shared expert's result. Gives that of its gate's logit, and the peak."""
        node, number, shared, d_shared = self._node, sublayer.number, self._shared, self._d_mixed
        assert shared is not None and not (node.shared_gate and node.shared_norm)
        result.read(shared, 1 / self._host.output_scales.values[number])
        d_gate = None
        if node.shared_gate:
            gate = self._gate(sublayer, node.shared_gate)
            d_gate = (np.einsum("ct,ct->t", d_shared, shared) * gate * (1 - gate)).reshape(-1, 1)
            d_shared = np.multiply(d_shared, gate, out=shared)
        if node.shared_norm:
            d_shared = self._normalise_backward(sublayer, node.shared_norm, shared, d_shared)
        scales = self._host.loss_scales
        scales.see(number, peak := d_result.write(d_shared, scales.values[number]))
        return d_gate, peak

    def _router_backward(self, sublayer: Sublayer, routes: Routes, d_weights: np.ndarray) -> None:
        """Adds to `_dx`, or to the residual's gradient if the router has a norm of its own."""
        router, host = self._node.router, self._host
        if router.expert_scales and (name := sublayer.parameter_name(router.expert_scales)) in host.gradients:
            host.gradients[name][...] += routes.d_expert_scales(d_weights)
        d_logits = np.zeros((self._x.shape[1], self._node.count), np.float32)
        by_row = host.routing.d_probabilities
        balancing = None if by_row is None else by_row[routes.columns // self._op.spec.row_length]
        d_logits[routes.columns] = router.factor * routes.d_logits(d_weights, balancing)
        if not router.norm:
            self._project_back(sublayer, router.path, self._x, d_logits, self._dx)
            return
        self._mixed.fill(0)
        self._project_back(sublayer, router.path, self._router_input, d_logits, self._mixed)
        residual, norm = host.residuals[sublayer.number], host.norm(router.norm, sublayer)
        norm.forward(residual, self._other_rms, self._router_input)
        norm.backward(self._mixed, residual, self._other_rms, host.d_residual, host.gradients)

    def _project_back(
        self, sublayer: Sublayer, path: str, x: np.ndarray, dy: np.ndarray, dx: np.ndarray
    ) -> None:
        """Takes dy, [tokens, outputs], back through a small weight, and adds to dx."""
        native.gemm(self._parameter(sublayer, path), dy, dx, True, True, 1.0, 1.0)
        if (gradient := self._host.gradients.get(sublayer.parameter_name(path))) is not None:
            native.gemm(dy, x, gradient, True, True, 1.0, 1.0)

    def _normalise(self, sublayer: Sublayer, norm: Norm, x: np.ndarray, out: np.ndarray) -> None:
        self._host.norm(norm, sublayer).forward(x, self._other_rms, out)

    def _normalise_backward(
        self, sublayer: Sublayer, norm: Norm, x: np.ndarray, dy: np.ndarray
    ) -> np.ndarray:
        """Gives the gradient of a norm's input, in `_dx`."""
        self._normalise(sublayer, norm, x, self._dx)
        self._dx.fill(0)
        self._host.norm(norm, sublayer).backward(dy, x, self._other_rms, self._dx, self._host.gradients)
        return self._dx

    def _gate(self, sublayer: Sublayer, path: str) -> np.ndarray:
        logits = np.empty((1, self._x.shape[1]), np.float32)
        native.gemm(self._parameter(sublayer, path), self._x, logits)
        return 1 / (1 + np.exp(-logits))

    def _recall_sum(self, sublayer: Sublayer) -> None:
        native.unstage(self._sums[sublayer.layer], self._mixed, 1 / self._sum_scales[sublayer.layer])

    def _parameter(self, sublayer: Sublayer, path: str) -> np.ndarray:
        return self._host.weights.on_host(sublayer.parameter_name(path))

    def _cost_of_mixing(self) -> Cost:
        node, size = self._node, self._x.size
        norms = bool(node.routed_norm) + bool(node.shared_norm)
        return Cost(2 * size * len(node.inputs), (28 if node.shared else 6) * size, norms * size)

    def _typical_sweep(self, is_backward: bool) -> list[Action]:
        node, size, ways = self._node, self._x.size, 2 if is_backward else 1
        routing = Cost(
            moved=8 * size * (1 + ways),
            normalised=size * ways * (2 if node.router.norm else 1),
            exponentials=node.count * self._x.shape[1],
            flops=2 * node.count * size * ways,
        )
        mixing = [Action.modelled("staging", self._cost_of_mixing())] * ways
        return [Action.modelled("staging", routing), *self._routed.typical(is_backward), *mixing]


def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Copies a few rows at a time, which stay in the cache."""
    for first in range(0, len(source), _BLOCK):
        target[:, first : first + _BLOCK] = source[first : first + _BLOCK].T


def _fitting_scale(values: np.ndarray, target: float = ALARM) -> float:
    """Gives the power of two that puts the largest magnitude just under `target`."""
    peak = max(float(values.max()), -float(values.min()))
    return 2.0 ** min(math.frexp(target)[1] - 1 - math.frexp(peak)[1], 60)
