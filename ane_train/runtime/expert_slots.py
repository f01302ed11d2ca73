"""Sends a layer's tokens through the device, a few slots at a time, with each expert's weights staged once.

A slot keeps its expert for as many dispatches as that has tokens for, and then takes the next expert in the
file. So no token is dropped however uneven the routing is. Two sets of slots take turns: the host fills one
while the device runs the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ane_train.device import Device
from ane_train.kernels import Kernel, Operand
from ane_train.kernels.ops.expert_slots import SlotOperands, SlotPrograms
from ane_train.model.quantized import Matrix, expand
from ane_train.runtime.programs import Programs
from ane_train.runtime.schedule import Action, Cost, Counters
from ane_train.runtime.surfaces import Region, WeightRangeError, Workspace, to_float32


class Load(NamedTuple):
    """What one slot holds for one dispatch."""

    buffers: SlotBuffers
    slot: SlotOperands
    expert: int
    places: np.ndarray
    """Which of the layer's choices of an expert it serves."""

    def write(self, operand: Operand, by_token: np.ndarray, scale: float = 1.0) -> float:
        """Stages [tokens, channels] in the leading columns, and gives the peak."""
        tokens, channels = by_token.shape
        region = self.buffers.regions[operand.name]
        Region(region.surface, region.values[:, tokens:]).fill(0)
        return region.crop(channels, tokens).write(by_token, scale, transpose=True)

    def read(self, operand: Operand, out: np.ndarray, scale: float = 1.0) -> float:
        """Fills `out` from the leading rows and columns of a result, and gives the peak."""
        return self.buffers.regions[operand.name].crop(*out.shape).read(out, scale)

    def peak(self, operand: Operand) -> float:
        """Gives the peak of a result that has a column for each token."""
        return self.buffers.regions[operand.name].crop(operand.rows, len(self.places)).peak()


class SlotWork(NamedTuple):
    """What a sweep does for each slot."""

    bring: Callable[[Load], None]
    """Stages the expert's weights."""
    fill: Callable[[Load], None]
    collect: Callable[[Load], None]


class SlotBuffers:
    """The surfaces of one kernel's dispatch."""

    def __init__(self, workspace: Workspace, programs: Programs, kernel: Kernel, scale: Operand) -> None:
        layer = kernel.layers[0]
        self.call = programs.call(kernel, layer, *workspace.ports(kernel, layer))
        self.regions: dict[str, Region] = {}
        for ports, surfaces in ((kernel.inputs, self.call.inputs), (kernel.outputs, self.call.outputs)):
            for name, slot in ports.slots.items():
                rows = surfaces[slot.port].rows(ports.types[slot.port])
                values = rows[slot.row : slot.row + slot.rows, slot.column : slot.column + slot.columns]
                if (
                    ports is kernel.outputs
                ):  # A packed port is as wide as a slot, whatever the result's shape.
                    values = values.reshape(slot.operand.rows, slot.operand.columns)
                self.regions[name] = Region(surfaces[slot.port], values)
        self.scale = self.regions[scale.name]
        self.loads: list[Load] = []

    def stage(self, operand: Operand, name: str, values: Matrix) -> int:
        """Writes one matrix of the parameter `name`, as it is stored, and gives the bytes of its copy."""
        if self.call.kernel.inputs.slots[operand.name].transposed:
            region = self.regions[operand.name].crop(*values.shape[::-1])
            peak = region.write(to_float32(values), transpose=True)
        else:
            region = self.regions[operand.name].crop(*values.shape)
            with region.surface.locked(write=True):
                peak = expand(values, region.values)
        if peak > operand.limit:
            raise WeightRangeError(
                f"{name} holds a value of {peak:g}; the device takes up to {operand.limit:g}"
            )
        return region.nbytes


class SlotRunner:
    """Runs the slots of one op in one lane. All layers share its surfaces."""

    def __init__(self, own: SlotPrograms, device: Device, programs: Programs, counters: Counters) -> None:
        self._own, self._programs, self._counters = own, programs, counters
        kernels = [each for each in (own.forward, own.backward) if each]
        # Forward and backward find their weights and inputs in the same surfaces.
        workspaces = [Workspace(device, kernels) for _ in range(2)]
        self._buffers = {
            kernel: [SlotBuffers(each, programs, kernel, own.output_scale) for each in workspaces]
            for kernel in kernels
        }

    def run(self, kernel: Kernel, by_expert: Mapping[int, np.ndarray], scale: float, work: SlotWork) -> None:
        """Runs the kernel until every expert has had all its tokens. `scale` is the branch's output scale."""
        both, width, waiting = self._buffers[kernel], self._own.width, iter(by_expert.items())
        held: dict[tuple[SlotBuffers, SlotOperands], tuple[int, np.ndarray]] = {}
        left = sum(map(len, by_expert.values()))
        for buffers in both:
            buffers.scale.fill(scale)
            buffers.loads = []
        for buffers in cycle(both):
            self._finish(buffers, work)
            for slot in self._own.slots:
                kept = held.pop((buffers, slot), None)
                if (taken := kept or next(waiting, None)) is None:
                    continue
                expert, places = taken
                buffers.loads.append(load := Load(buffers, slot, expert, places[:width]))
                if len(places) > width:
                    held[buffers, slot] = expert, places[width:]
                if not kept:
                    with self._timed("expand"):
                        work.bring(load)
                work.fill(load)
                left -= len(load.places)
            self._start(buffers)
            if not left and not any(each.loads for each in both):
                return

    def typical(self, kernel: Kernel, slots: float, fill: Cost, collect: Cost) -> list[Action]:
        """Gives the cost model a sweep over so many slots. `fill` and `collect` are those of the whole."""
        dispatches, actions = math.ceil(slots / len(self._own.slots)), []
        fill, collect = (Cost(*(each // dispatches for each in cost)) for cost in (fill, collect))
        calls = [buffers.call for buffers in self._buffers[kernel]]
        for index in range(dispatches + 2):
            call = calls[index % 2]
            if index >= 2:
                actions += [Action.modelled("device", awaits=[call]), Action.modelled("staging", collect)]
            if index < dispatches:
                actions.append(Action.modelled("expand", Cost(expanded=fill.expanded)))
                actions.append(Action.modelled("staging", fill._replace(expanded=0)))
                actions.append(Action.modelled("device", starts=call))
        return actions

    def _start(self, buffers: SlotBuffers) -> None:
        if not buffers.loads:
            return
        with self._timed("device"):
            buffers.call.start()
        counters = self._counters
        counters.dispatches += 1
        counters.slot_columns += len(self._own.slots) * self._own.width
        counters.routed_tokens += sum(len(load.places) for load in buffers.loads)

    def _finish(self, buffers: SlotBuffers, work: SlotWork) -> None:
        if buffers.loads:
            with self._timed("device"):
                self._programs.finish([buffers.call])
        while buffers.loads:
            work.collect(buffers.loads.pop(0))

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        """Moves a block's time to that phase from staging, to which the schedule books the whole sweep."""
        start, seconds = perf_counter(), self._counters.phase_seconds
        yield
        spent = perf_counter() - start
        seconds[phase] += spent
        seconds["staging"] -= spent
