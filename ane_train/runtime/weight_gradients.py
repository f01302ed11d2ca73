"""The gradients of the branches' parameters: on the host's sgemm queue, or on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ane_train.kernels import Operand, Sublayer
from ane_train.kernels.ops.base import GradientTerm
from ane_train.kernels.ops.linear import DeviceGradient
from ane_train.runtime.device_model import DeviceModel, Dispatcher
from ane_train.runtime.scales import DynamicScales, Scales
from ane_train.runtime.schedule import Schedule, conversion
from ane_train.runtime.surfaces import Region, ScaleInput, as_matrix
from ane_train.support import native

MOST_DW_FACTOR = 8.0
"""The largest factor for a dW kernel. It multiplies a scaled gradient, which must stay inside fp16."""


@dataclass(frozen=True)
class GradientWork:
    """What all lanes of a backward pass share."""

    gradients: Mapping[str, np.ndarray]
    scales: Scales
    queue: native.GemmQueue
    table_slots: list[QueueSlot] = field(default_factory=list)
    """The queue's slots for the products that make the output layer's gradient."""

    def wait_for_table(self) -> None:
        for slot in self.table_slots:
            slot.wait()


class Product(NamedTuple):
    """The arguments of one sgemm."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    transpose_a: bool = False
    transpose_b: bool = False
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def flops(self) -> int:
        return 2 * self.c.size * self.a.shape[0 if self.transpose_a else 1]


class QueueSlot:
    """Stands for the products last submitted on some arrays, which must be left alone until `wait`."""

    def __init__(self, queue: native.GemmQueue) -> None:
        self.arrays: dict[tuple[str, int], np.ndarray] = {}
        self._queue = queue
        self._ticket = 0

    def submit(self, products: list[Product]) -> None:
        for product in products:
            self._ticket = self._queue.submit(*product)

    def wait(self) -> None:
        self._queue.wait(self._ticket)


class WeightGradients:
    """Schedules each branch's share in parts that the backward pass places, from the last branch down.

    The queue reads fp32 copies, and may still be doing so while the next layers run.
    """

    def __init__(self, device_model: DeviceModel, schedule: Schedule, work: GradientWork) -> None:
        self._device_model = device_model
        self._schedule = schedule
        self._work = work
        self._spec = device_model.plan.spec
        self._slots: dict[tuple[int, int], QueueSlot] = {}
        self._ones = device_model.memory.full((1, self._spec.tokens), 1)
        self._first_dw_index = [
            0,
            *itertools.accumulate(
                len(sublayer.plan.device_gradients) for sublayer in device_model.plan.sublayers
            ),
        ]
        self._applied: dict[int, tuple[float, float]] = {}
        """The scale that the device's gradient really has, and any boost on top, by its dW scale's index."""
        self._current: tuple[Sublayer, Dispatcher] | None = None
        self._common: np.ndarray | None = None
        """The copies of the device's values, if branches share them. An adapter's products are short."""
        if self._spec.recompute and not self._spec.trains_base:
            rows = max(sum(each.size for each in self._read(own)) for own in device_model.plan.sublayers)
            self._common = device_model.memory.full((rows, self._spec.tokens))

    def begin(self, sublayer: Sublayer) -> None:
        """Moves on to a branch whose kernels are running, and collects the gradients of the one before."""
        self.collect()
        self._current = sublayer, Dispatcher(self._device_model, self._schedule, sublayer)
        self.wait_for_queue(sublayer)

    def output_gradient(self, sublayer: Sublayer) -> np.ndarray | None:
        """Gives the array for the next action to fill, if the queue needs the branch's incoming gradient."""
        operand = sublayer.plan.output.gradient()
        if not any(term.left == operand for term in self._host_terms(sublayer)):
            return None
        self.wait_for_queue(sublayer)
        return self._array(sublayer, operand)

    def normalised_input(self, sublayer: Sublayer) -> np.ndarray | None:
        """Gives the array to put the branch's input in, after `begin`, if the queue needs that."""
        is_read = any(term.right == sublayer.plan.input for term in self._host_terms(sublayer))
        return self._array(sublayer, sublayer.plan.input) if is_read else None

    def start_on_device(self) -> None:
        """Schedules the branch's dW kernels. Call it once its other kernels have finished."""
        assert self._current
        sublayer, dispatcher = self._current
        for dw_index, made in self._on_device(sublayer):
            factor = ScaleInput(self._device_model.workspace.home(made.factor, sublayer.layer))
            self._schedule.add("staging", partial(self._set_factor, sublayer, dw_index, made, factor))
        dispatcher.start(sublayer.plan.dw if self._on_device(sublayer) else [])

    def collect(self) -> None:
        """Schedules the dW products of the branch before, and the reading of those that the device made."""
        if not self._current:
            return
        (sublayer, dispatcher), home = self._current, self._device_model.workspace.home
        self._current = None
        dispatcher.finish()  # The dW kernel reads the same surfaces as the biases' gradients.
        if self._common is not None:
            for slot in self._slots.values():
                self._schedule.add("dw_wait", slot.wait, awaits=[slot])
        reads = [
            (each, self._work.scales.of(each), home(each, sublayer.layer), self._array(sublayer, each))
            for each in self._read(sublayer)
        ]
        products = [
            product for term in self._host_terms(sublayer) for product in self._products(sublayer, term)
        ]
        cost = conversion(sum(region.nbytes for _, _, region, _ in reads))
        cost, slot = cost._replace(flops=sum(product.flops for product in products)), self._slot(sublayer)
        run = partial(self._read_and_submit, sublayer.number, reads, slot, products)
        self._schedule.add("staging", run, cost, starts=slot)

        for dw_index, made in self._on_device(sublayer):
            gradient = self._gradient(sublayer, made.parameter)
            result = home(made.result, sublayer.layer).crop(*gradient.shape)
            add = partial(self._accumulate, dw_index, result, made.constant, gradient)
            self._schedule.add("staging", add, conversion(result.nbytes, adding=True))

    def wait_for_queue(self, sublayer: Sublayer) -> None:
        """Schedules a wait for the products that were last submitted on that branch's arrays."""
        self._schedule.add("dw_wait", self._slot(sublayer).wait, awaits=[self._slot(sublayer)])

    def _host_terms(self, sublayer: Sublayer) -> list[GradientTerm]:
        return [
            term for term in sublayer.plan.gradient_terms if not (term.right and self._on_device(sublayer))
        ]

    def _read(self, sublayer: Sublayer) -> list[Operand]:
        """Gives the operands of the host's products that come from the device."""
        made_on_host = sublayer.plan.input, sublayer.plan.output.gradient()
        operands = (each for term in self._host_terms(sublayer) for each in (term.left, term.right) if each)
        return [each for each in dict.fromkeys(operands) if each not in made_on_host]

    def _on_device(self, sublayer: Sublayer) -> list[tuple[int, DeviceGradient]]:
        """Gives the gradients that the device makes, each with the number of its dW scale."""
        made = sublayer.plan.device_gradients if self._spec.dw_on_device(sublayer.layer) else []
        return list(enumerate(made, self._first_dw_index[sublayer.number]))

    def _products(self, sublayer: Sublayer, term: GradientTerm) -> list[Product]:
        left = self._array(sublayer, term.left)
        right = self._array(sublayer, term.right) if term.right else self._ones
        if not term.adapter:
            if term.is_transposed:
                left, right = right, left
            return [
                Product(left, right, self._gradient(sublayer, term.parameter), False, True, term.factor, 1.0)
            ]
        (down, up), adapter = term.adapter, self._device_model.model.adapter
        assert adapter
        a, b = (adapter.parameters[sublayer.parameter_name(name)] for name in (down, up))
        narrow, scale = self._rows(sublayer, "narrow", len(a)), self._spec.lora_scale
        return [
            Product(a, right, narrow),
            Product(left, narrow, self._gradient(sublayer, up), False, True, scale, 1.0),
            Product(b, left, narrow, True),
            Product(narrow, right, self._gradient(sublayer, down), False, True, scale, 1.0),
        ]

    def _read_and_submit(
        self,
        number: int,
        reads: list[tuple[Operand, DynamicScales | None, Region, np.ndarray]],
        slot: QueueSlot,
        products: list[Product],
    ) -> None:
        for operand, scales, region, target in reads:
            peak = region.read(target, 1 / scales.values[number] if scales else 1.0, uncached=True)
            self._work.scales.loss.watch(number, operand, peak)
        slot.submit(products)

    def _set_factor(
        self, sublayer: Sublayer, dw_index: int, made: DeviceGradient, factor_input: ScaleInput
    ) -> None:
        scales = self._work.scales
        incoming = scales.loss.values[sublayer.number]
        if source_scales := scales.of(made.source):
            incoming *= source_scales.values[sublayer.number]
        boost = self._boost(sublayer.parameter_name(made.through), dw_index) if made.through else 1.0
        factor = min(
            max(min(scales.dw.values[dw_index] / incoming, MOST_DW_FACTOR) * boost, 2.0**-14), 2.0**14
        )
        factor_input.set(factor)
        self._applied[dw_index] = factor * incoming / boost, boost

    def _boost(self, up: str, dw_index: int) -> float:
        """Takes an adapter's B to a norm near 1, so that the scale for A need not follow its growth."""
        if norm := math.sqrt(native.sum_squares(self._device_model.weights.on_host(up).ravel())):
            return 2.0 ** -math.ceil(math.log2(norm))
        # A new adapter's A has no gradient to steer by, so it takes a safe share of the scale of B's.
        self._work.scales.dw.values[dw_index] = self._work.scales.dw.values[dw_index + 1] / 16
        return 1.0

    def _accumulate(self, dw_index: int, result: Region, constant: float, gradient: np.ndarray) -> None:
        scales, (applied, boost) = self._work.scales.dw, self._applied[dw_index]
        peak = result.read(gradient, constant / (applied * boost), gradient)
        scales.see(dw_index, peak * max(1.0, scales.values[dw_index] / applied))

    def _slot(self, sublayer: Sublayer) -> QueueSlot:
        place = self._spec.config.network.layers[sublayer.layer].index(sublayer.plan.branch)
        key = place, sublayer.layer % self._spec.queued_layers
        return self._slots.setdefault(key, QueueSlot(self._work.queue))

    def _array(self, sublayer: Sublayer, operand: Operand) -> np.ndarray:
        if self._common is not None and operand in (read := self._read(sublayer)):
            first = sum(each.size for each in read[: read.index(operand)])
            return self._common[first : first + operand.size]
        # Branches of several kinds may have the same place in their layers, and then share these two.
        roles = {sublayer.plan.input: "input", sublayer.plan.output.gradient(): "output's gradient"}
        return self._rows(sublayer, roles.get(operand, operand.name), operand.size)

    def _rows(self, sublayer: Sublayer, name: str, rows: int) -> np.ndarray:
        arrays = self._slot(sublayer).arrays
        if (name, rows) not in arrays:
            arrays[name, rows] = self._device_model.memory.full((rows, self._spec.tokens))
        return arrays[name, rows]

    def _gradient(self, sublayer: Sublayer, path: str) -> np.ndarray:
        return as_matrix(self._work.gradients[sublayer.parameter_name(path)])
