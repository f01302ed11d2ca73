"""Gradients of a block's parameters, from its kernels' taps: on the sgemm queue, or on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ane_train import native
from ane_train.kernels import PROJECTIONS, Block, GradientTerm, Plan, parameter_name
from ane_train.kernels.norms import HEAD_SUM_SHRINK
from ane_train.runtime import Dispatcher, LevelInput, Levels, Pipeline, Region, Schedule, block_site
from ane_train.runtime.weights import as_matrix, parameter

MOST_DW_GAIN = 8.0
"""It multiplies a scaled gradient, which must stay inside fp16."""

Product = tuple[np.ndarray, np.ndarray, np.ndarray, bool, bool, float, float]
"""The arguments of one sgemm."""


class _Tap(NamedTuple):
    region: Region
    target: np.ndarray
    levels: Levels | None


def dw_scales(layers: int) -> Levels:
    """One for each weight: the scale at which the device gives its gradient."""
    return Levels(len(PROJECTIONS) * layers, start=2.0**6, target=2.0**10, least=2.0**-20, most=2.0**40)


class Operands:
    """fp32 copies for the queue, which may still be reading them while the next layer runs."""

    def __init__(self, plan: Plan, block: Block, queue: native.GemmQueue) -> None:
        recipe = plan.recipe
        terms = plan.gradient_terms(block)
        names = {f"{block.name}_in", *(t.left for t in terms), *(t.right for t in terms if t.right)}
        self.arrays = {name: np.zeros((recipe.size(name), recipe.tokens), np.float32) for name in names}
        self._queue = queue
        self._ticket: int | None = None

    def submit(self, products: list[Product]) -> None:
        for product in products:
            self._ticket = self._queue.submit(*product)

    def wait(self) -> None:
        if self._ticket is not None:
            self._queue.wait(self._ticket)
            self._ticket = None


class ParameterGradients:
    """Schedules the work of one block of one layer, in three parts that the backward pass places."""

    def __init__(
        self,
        pipeline: Pipeline,
        plan: Plan,
        schedule: Schedule,
        layer: int,
        block: Block,
        operands: Operands,
        gradients: Mapping[str, np.ndarray],
        gains: Levels,
        scales: Levels,
        device_scales: Levels,
    ) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self._schedule = schedule
        self._layer = layer
        self._block = block
        self._operands = operands
        self._gradients = gradients
        self._gains = gains
        self._scales = scales
        self._device_scales = device_scales
        self._site = block_site(layer, block)
        self._on_device = plan.recipe.dw_on_device(layer)
        self._terms = [t for t in plan.gradient_terms(block) if not (self._on_device and t.right)]
        self._dispatcher = Dispatcher(pipeline, schedule, layer)
        self._applied: dict[str, float] = {}

    def keep_output_gradient(self, d_residual: np.ndarray) -> None:
        """Before the block's own contribution is added to it."""
        name = f"d_{self._block.name}_out"
        if any(term.left == name for term in self._terms):
            factor = np.float32(self._plan.recipe.config.residual_scale)
            self._schedule.add(
                "staging", partial(np.multiply, d_residual, factor, self._operands.arrays[name])
            )

    def start_on_device(self) -> None:
        """After the block's kernels have finished."""
        if not self._on_device:
            return
        for projection in self._block.projections:
            gain = LevelInput(self._home(f"dw_{projection.name}_gain"))
            self._schedule.add("staging", partial(self._set_gain, projection.name, gain))
        self._dispatcher.start(self._plan.dw[self._block])

    def collect(self) -> None:
        """While the next block's kernels run."""
        self._dispatcher.finish()  # The dW kernel reads the same taps as the biases' gradients.
        made_on_host = {f"{self._block.name}_in", f"d_{self._block.name}_out"}
        names = dict.fromkeys(name for term in self._terms for name in (term.left, term.right) if name)
        arrays = self._operands.arrays
        taps = [
            _Tap(self._home(name).crop(len(arrays[name])), arrays[name], self._levels_of(name))
            for name in names
            if name not in made_on_host
        ]
        products = [product for term in self._terms for product in self._products(term)]
        staged_bytes = sum(tap.region.nbytes for tap in taps)
        self._schedule.add("staging", partial(self._read_and_submit, taps, products), staged_bytes)

        for projection in self._block.projections if self._on_device else ():
            gradient = self._gradient(f"{projection.path}.weight")
            result = self._home(f"dw_{projection.name}").crop(*gradient.shape)
            self._schedule.add(
                "staging", partial(self._accumulate, projection.name, result, gradient), result.nbytes
            )

    def _products(self, term: GradientTerm) -> list[Product]:
        recipe, left = self._plan.recipe, self._operands.arrays[term.left]
        if term.right is None:
            factor = 1 / HEAD_SUM_SHRINK if term.left.endswith("_norm") else 1.0
            ones = np.ones((1, recipe.tokens), np.float32)
            return [(left, ones, self._gradient(term.parameter), False, True, factor, 1.0)]
        right = self._operands.arrays[term.right]
        if not recipe.lora_rank:
            return [(left, right, self._gradient(term.parameter), False, True, 1.0, 1.0)]
        down, up = (term.parameter.replace(".weight", f".lora_{side}.weight") for side in "AB")
        a, b = (parameter(self._pipeline.model, parameter_name(self._layer, name)) for name in (down, up))
        narrow = self._operands.arrays.setdefault("narrow", np.zeros((len(a), recipe.tokens), np.float32))
        return [
            (a, right, narrow, False, False, 1.0, 0.0),
            (left, narrow, self._gradient(up), False, True, recipe.lora_scale, 1.0),
            (b, left, narrow, True, False, 1.0, 0.0),
            (narrow, right, self._gradient(down), False, True, recipe.lora_scale, 1.0),
        ]

    def _read_and_submit(self, taps: list[_Tap], products: list[Product]) -> None:
        site, scales = self._site, self._scales
        for region, target, levels in taps:
            peak = region.read(target, 1 / levels.values[site] if levels else 1.0)
            if levels is scales or peak == math.inf:
                scales.see(site, peak)
        self._operands.submit(products)

    def _levels_of(self, value: str) -> Levels | None:
        """The levels that a value on the device has been multiplied by, if any."""
        if value.startswith("d_"):
            return self._scales
        return self._gains if value == "hidden" else None

    def _set_gain(self, projection: str, gain_input: LevelInput) -> None:
        incoming = self._scales.values[self._site]
        if levels := self._levels_of(PROJECTIONS[projection].source):
            incoming *= levels.values[self._site]
        gain = self._device_scales.values[self._dw_site(projection)] / incoming
        gain = min(max(gain, 2.0**-14), MOST_DW_GAIN)
        gain_input.set(gain)
        self._applied[projection] = gain * incoming

    def _accumulate(self, projection: str, result: Region, gradient: np.ndarray) -> None:
        site, applied = self._dw_site(projection), self._applied[projection]
        peak = result.read(gradient, 1 / applied, gradient)
        self._device_scales.see(site, peak * max(1.0, self._device_scales.values[site] / applied))

    def _dw_site(self, projection: str) -> int:
        return self._layer * len(PROJECTIONS) + list(PROJECTIONS).index(projection)

    def _gradient(self, path: str) -> np.ndarray:
        return as_matrix(self._gradients[parameter_name(self._layer, path)])

    def _home(self, value: str) -> Region:
        return self._pipeline.workspace.home(value, self._layer)
