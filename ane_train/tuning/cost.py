"""A model of a whole step on a Mac. It replays the real passes' order on a timeline, and runs nothing."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace

from ane_train import mil
from ane_train.kernels import BLOCKS, FFN, Block, Kernel, Plan, Recipe, Role, classifier_kernels
from ane_train.kernels.offload import classifier_chunks, classifier_tokens
from ane_train.runtime import Turns, take_turns
from ane_train.runtime.trials import made_up_source
from ane_train.tuning.timeline import (
    BAKING_RATE,
    COMPILE_SECONDS,
    EXP_SECONDS,
    HOST_BANDWIDTH,
    NORM_SECONDS,
    Timeline,
)

UPDATE_BYTES = 4 + 2 * 4 * 4
"""For each parameter: the norm reads its gradient, then AdamW reads and writes four fp32 arrays."""


@dataclass(frozen=True)
class Projection:
    """The seconds of one step, with its share of an update. Modelled, never measured."""

    tokens: int
    phases: dict[str, float]
    """Where the host's thread spends the step; `device` and `dw_wait` are its waits."""
    device_seconds: float
    """How long the device is busy."""
    sgemm_seconds: float
    """How long Accelerate is busy."""
    dispatches: int
    staged_bytes: int

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


class CostModel:
    def __init__(self, chip: mil.Chip) -> None:
        self.chip = chip
        self._costs: dict[tuple[Recipe, str, str], mil.Cost] = {}
        self._plans: dict[Recipe, Plan] = {}

    def kernel(self, kernel: Kernel) -> mil.Cost:
        recipe = replace(kernel.recipe, dw_share=0.0, classifier_share=0.0)
        key = recipe, kernel.name, str((kernel.inputs.types, kernel.outputs.types))
        if key not in self._costs:
            # Equal arrays share a chunk, so baked zeros would understate the traffic.
            source = made_up_source(kernel)
            self._costs[key] = mil.estimate(mil.parse(source.text).functions["main"], self.chip)
        return self._costs[key]

    def step(self, recipe: Recipe, accum: int = 1, vocabulary: int | None = None) -> Projection:
        """`vocabulary` is the size of a compact one."""
        # The layers' kernels are the same for every share, and tracing them is the slow part.
        alike = replace(recipe, dw_share=float(recipe.any_dw_on_device), classifier_share=0.0)
        if alike not in self._plans:
            self._plans[alike] = Plan(alike)
        time, words = Timeline(self.chip.name), vocabulary or recipe.config.vocab_size
        lanes = [_Step(self, self._plans[alike], recipe, words, time) for _ in range(recipe.lanes)]
        take_turns([lane.forward() for lane in lanes])
        take_turns([lane.classifier() for lane in lanes])
        if recipe.backward:
            take_turns([lane.backward() for lane in lanes])
            lanes[0].update(accum)
        return Projection(
            recipe.rows * recipe.seq_len,
            {phase: seconds for phase, seconds in time.phases.items() if seconds},
            time.device_seconds,
            time.sgemm_seconds,
            time.dispatches,
            time.staged_bytes,
        )


def baked_bytes(kernels: Iterable[Kernel]) -> int:
    """Of one layer."""
    return sum(
        operand.rows * operand.columns * (1 if kernel.recipe.quantize == "int8" else 2)
        for kernel in kernels
        for operand in kernel.baked.values()
    )


class _Step:
    """Each method follows its namesake in runtime/forward.py, engine/ or training/optimizer.py."""

    def __init__(self, model: CostModel, plan: Plan, recipe: Recipe, vocabulary: int, time: Timeline) -> None:
        self.time = time
        self._model = model
        self._plan = plan
        self._recipe = recipe
        self._vocabulary = vocabulary
        self._layers = range(recipe.config.num_hidden_layers)
        self._stream = recipe.config.hidden_size * recipe.tokens
        self._seconds = {name: model.kernel(kernel).seconds for name, kernel in plan.kernels.items()}
        self._copies = {name: self._copied_values(kernel) for name, kernel in plan.kernels.items()}
        self._operands_free: dict[tuple[Block, int], float] = {}

    def forward(self) -> Turns:
        time = self.time
        time.work("embedding", 8 * self._stream / HOST_BANDWIDTH)
        for _ in self._layers:
            for block in BLOCKS:
                time.work("norms", self._stream * NORM_SECONDS, self._stream)
                yield from self._wait("device", self._start(self._plan.forward[block]))
                time.convert("staging", self._stream, adding=True)
        self._norm()

    def classifier(self) -> Turns:
        recipe, time, width = self._recipe, self.time, self._recipe.config.hidden_size
        chunks, span = classifier_chunks(recipe, self._vocabulary), classifier_tokens(recipe)
        kernels = classifier_kernels(recipe, self._vocabulary)
        on_device = chunks[-1].stop if chunks else 0

        def start(kernel: str, tokens: int, written_first: bool) -> list[float]:
            done = []
            for chunk in chunks:
                time.convert("classifier", (chunk.stop - chunk.start) * tokens * written_first)
                done.append(time.dispatch(self._model.kernel(kernels[kernel]).seconds))
            if on_device < self._vocabulary:
                time.wait("classifier", time.multiply(2 * (self._vocabulary - on_device) * width * tokens))
            return done

        buffers_free = [0.0, 0.0]
        for first in range(0, recipe.tokens, span):
            tokens = min(span, recipe.tokens - first)
            time.wait("classifier", buffers_free.pop(0))
            time.convert("classifier", width * tokens * bool(chunks))
            done = start("classifier", tokens, written_first=False)
            yield
            for chunk, moment in zip(chunks, done, strict=True):
                time.wait("classifier", moment)
                time.convert("classifier", (chunk.stop - chunk.start) * tokens)
            time.work("classifier", self._vocabulary * tokens * EXP_SECONDS)
            if recipe.backward:
                done = start("classifier_backward", tokens, written_first=True)
                yield
                for moment in done:
                    time.wait("classifier", moment)
                    time.convert("classifier", width * tokens, adding=True)
            buffers_free.append(time.multiply(2 * self._vocabulary * width * tokens * recipe.trains_base))

    def backward(self) -> Turns:
        time = self.time
        self._norm()
        uncollected = None
        for layer in reversed(self._layers):
            for block in reversed(BLOCKS):
                time.convert("staging", self._stream)
                done = yield from self._start_backward(block)
                if uncollected:
                    yield from self._collect(*uncollected)
                time.wait(
                    "dw_wait", self._operands_free.get((block, layer % self._recipe.queued_layers), 0.0)
                )
                on_device = self._recipe.dw_on_device(layer)
                time.work("staging", 8 * self._stream / HOST_BANDWIDTH * (not on_device))
                self._norm()
                yield from self._wait("device", done)
                for index, _ in enumerate(self._plan.input_gradients(block)):
                    time.convert("staging", self._stream, adding=index > 0)
                uncollected = layer, block, self._start([self._plan.dw[block]] if on_device else [])
                self._norm()
        if uncollected:
            yield from self._collect(*uncollected)
        time.wait("dw_wait", time.queue_free)
        time.work("embedding", 12 * self._stream / HOST_BANDWIDTH * self._recipe.trains_base)

    def update(self, accum: int) -> None:
        recipe, config, kernels = self._recipe, self._recipe.config, self._plan.kernels.values()
        moved = UPDATE_BYTES * (recipe.adapter_size or config.parameter_count())

        copies = {
            (name, kernel.name if kernel.packed else ""): slot
            for kernel in kernels
            for name, slot in kernel.inputs.slots.items()
            if slot.operand.role is Role.PARAMETER and (recipe.trains_base or ".lora_" in name)
        }
        # AdamW writes one upright copy as it goes; each other copy reads the weights again.
        upright = {name: slot for (name, _), slot in copies.items() if not slot.transposed}
        moved += len(self._layers) * sum(
            slot.rows * slot.columns * (2 if upright.get(name) is slot else 6)
            for (name, _), slot in copies.items()
        )
        moved += 6 * round(self._vocabulary * recipe.classifier_share) * config.hidden_size
        self.time.work("update", moved / HOST_BANDWIDTH / accum)
        if recipe.trains_base:
            baking = [max(baked_bytes([k]) / BAKING_RATE, COMPILE_SECONDS) for k in kernels if k.baked]
            self.time.work("compile", len(self._layers) * sum(baking) / accum)

    def _wait(self, phase: str, moment: float) -> Turns:
        yield
        self.time.wait(phase, moment)

    def _norm(self) -> None:
        self.time.work("norms", self._stream * NORM_SECONDS)

    def _start(self, kernels: Iterable[Kernel], done: float = 0.0) -> float:
        """A copy into a packed input has to wait for the kernels before it."""
        for kernel in kernels:
            if values := self._copies[kernel.name]:
                self.time.wait("device", done)
                self.time.work("staging", 4 * values / HOST_BANDWIDTH, values)
            done = self.time.dispatch(self._seconds[kernel.name])
        return done

    def _start_backward(self, block: Block) -> Generator[None, None, float]:
        kernels = self._plan.backward[block]
        if block is not FFN or not self._plan.silu_on_host:
            return self._start(kernels)
        yield from self._wait("device", self._start(kernels[:1]))
        values = self._values("gate")
        self.time.work("silu", values * EXP_SECONDS, 5 * values)
        return self._start(kernels[1:])

    def _collect(self, layer: int, block: Block, done: float) -> Turns:
        recipe, time, on_device = self._recipe, self.time, self._recipe.dw_on_device(layer)
        if on_device:
            yield from self._wait("device", done)
        terms = [term for term in self._plan.gradient_terms(block) if not (on_device and term.right)]
        taps = {name for term in terms for name in (term.left, term.right) if name}
        time.convert("staging", sum(map(self._values, taps - {f"{block.name}_in", f"d_{block.name}_out"})))
        for term in terms:
            rows, columns = recipe.size(term.left), recipe.size(term.right) if term.right else 1
            size = 2 * recipe.lora_rank * (rows + columns) if recipe.lora_rank else rows * columns
            self._operands_free[block, layer % self._recipe.queued_layers] = time.multiply(
                2 * size * recipe.tokens
            )
        for projection in block.projections if on_device else ():
            time.convert(
                "staging", recipe.size(projection.result) * recipe.size(projection.source), adding=True
            )

    def _values(self, name: str) -> int:
        return self._recipe.size(name) * self._recipe.tokens

    def _copied_values(self, kernel: Kernel) -> int:
        """Of the inputs that lie elsewhere; see `Workspace.copies`."""
        kernels = self._plan.kernels.values()
        sides = [(each, each.outputs) for each in kernels] + [(each, each.inputs) for each in kernels]
        total = 0
        for name, slot in kernel.inputs.slots.items():
            home = next(each for each, ports in sides if name in ports.slots)
            if slot.operand.role is Role.ACTIVATION and home is not kernel and (home.packed or kernel.packed):
                total += math.prod(slot.operand.shape)
        return total
