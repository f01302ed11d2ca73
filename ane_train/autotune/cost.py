"""The cost model: it replays a step's real schedules on a timeline, at published speeds, and runs nothing."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ane_train import mil
from ane_train.autotune import disk
from ane_train.autotune.dry_run import DryRun
from ane_train.kernels import Kernel, Spec
from ane_train.kernels.compile_time import compile_seconds
from ane_train.model.config import Shapes
from ane_train.runtime.programs import Call
from ane_train.runtime.schedule import Action, Schedule, Task, interleave
from ane_train.selftest.cases import random_source

# None of these is fitted to this package. The timings on M4 Pro are from benchmarks.md in
# github.com/colonelpanichacks/neural-engine. Accelerate's are from github.com/sbryngelson/ane-guide and
# github.com/slavko-at-klincov-it/ANE-Training.
HOST_BANDWIDTH = 3 * 245e6 / 13.5e-3
"""Bytes/s. Staging 245 MB of fp16, and twice as much fp32 on the other side, took 13.5 ms on M4 Pro."""

NORM_SECONDS = 5.7e-3 / (2 * 25 * 768 * 256)
"""A norm's time for one value, one way. Stories110M's 25 norms, both ways, took 5.7 ms on M4 Pro."""

EXP_SECONDS = 6.8e-3 / (12 * 2048 * 256)
"""The time for one value of a pass that takes its exponential. SiLU's backward took 6.8 ms on M4 Pro."""

SGEMM_FLOPS = {"m1": 1.0e12, "m2": 1.0e12, "m3": 1.25e12, "m4": 1.25e12, "m5": 1.9e12, "m6": 1.9e12}
"""Accelerate. The middle of each published range. M1 and M2 take the low end of M3's, and M6 takes M5's."""

SPEED_RANGE = (0.75, 1.6)
"""Published training steps have run at this many times their modelled speed."""

UPDATE_BYTES = 2 * 4 * 4
"""For each parameter, AdamW reads and writes four fp32 arrays."""


@dataclass(frozen=True)
class StepEstimate:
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
    gpu_seconds: float = 0.0
    """How long the GPU is busy."""

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds

    @property
    def tokens_per_s_range(self) -> list[float]:
        """The least and the most to expect, to two digits."""
        return [float(f"{factor * self.tokens_per_s:.2g}") for factor in SPEED_RANGE]


class CostModel:
    """Estimates kernels and steps on one chip, for a model that stores each weight in `stored_bytes`."""

    def __init__(self, chip: mil.Chip, stored_bytes: float = 2.0, disk_rate: float = disk.DISK_RATE) -> None:
        self.chip, self.stored_bytes, self.disk_rate = chip, stored_bytes, disk_rate
        self._by_kernel: dict[Kernel, mil.Cost] = {}
        self._by_program: dict[tuple[object, ...], mil.Cost] = {}

    def kernel(self, kernel: Kernel, module: mil.Module | None = None) -> mil.Cost:
        """Estimates one dispatch of a kernel.

        `module` is its program with made-up weights, if the caller has that already.
        """
        if kernel not in self._by_kernel:
            spec, ports = kernel.spec, str((kernel.inputs.types, kernel.outputs.types))
            # Shares leave a program as it is, and building one is the slow part.
            key = dataclasses.replace(spec, dw_share=0.0, classifier_share=0.0), kernel.name, ports
            if key not in self._by_program:
                # Equal arrays share a chunk, so baked zeros would understate the traffic.
                module = module or mil.parse(random_source(kernel).text)
                self._by_program[key] = mil.estimate(module.functions["main"], self.chip)
            self._by_kernel[kernel] = self._by_program[key]
        return self._by_kernel[kernel]

    def step(self, spec: Spec, accum: int = 1, vocabulary: int | None = None) -> StepEstimate:
        """Estimates one pass of `spec.fold` steps, with its share of an update.

        `vocabulary` is the size of a compact one.
        """
        dry, time, passes = DryRun(spec, vocabulary), Timeline(self), -(-accum // spec.fold)
        forward, backward, on_demand = disk.bytes_read(spec, self._size)
        for part, read in zip(dry.schedules, (forward, 0, backward), strict=True):
            time.run_beside_disk(part, read / self.disk_rate)
        time.work("read", on_demand / self.disk_rate)
        if spec.backward:
            time.finish_queue(dry.schedules, passes)
            time.work("update", _update_seconds(self, dry) / passes)
        for kernel in dry.executor.device_model.plan.kernels.values() if spec.trains_base else ():
            if kernel.baked:
                time.work("compile", len(kernel.layers) * compile_seconds(kernel) / passes)
        return StepEstimate(
            spec.batch_size * spec.seq_len * max(accum, spec.fold) // passes,
            {phase: seconds for phase, seconds in time.phases.items() if seconds},
            time.device_seconds,
            time.sgemm_seconds,
            time.dispatches,
            time.staged_bytes,
        )

    def _size(self, shapes: Shapes) -> float:
        return self.stored_bytes * sum(map(math.prod, shapes.values()))


class Timeline:
    """The three things that work at once: the host's thread, the device, and the sgemm queue.

    `phases` is where the host's thread spends its time, under the names that a trainer measures.
    """

    def __init__(self, model: CostModel, update: Iterable[float] = ()) -> None:
        """Starts at time 0. `update` has the seconds of each share of an update beside the forward pass."""
        self._update = iter(update)
        self.phases: dict[str, float] = defaultdict(float)
        self.device_seconds = self.sgemm_seconds = 0.0
        self.dispatches = self.staged_bytes = 0
        self._model = model
        self._now = self._device_free = self._queue_free = 0.0
        self._done_at: dict[object, float] = {}

    def run(self, parts: list[list[list[Schedule]]]) -> None:
        for part in parts:
            interleave([self.replay(schedules) for schedules in part])

    def run_beside_disk(self, part: list[list[Schedule]], reading: float) -> None:
        """Runs a pass whose weights take that long to read. Reading keeps a layer ahead, or holds it up."""
        due = self._now + reading
        self.run([part])
        self._wait("read", due)

    def finish_queue(self, parts: list[list[list[Schedule]]], passes: int) -> None:
        """Adds a pass's share of the waits for the sgemm queue.

        The update waits for the queue. Other passes leave it to run on, which may hold up the next.
        """
        behind, waited = max(0.0, self._queue_free - self._now), 0.0
        if behind and passes > 1:
            following = Timeline(self._model)
            following._queue_free = behind
            following.run(parts)
            waited = max(0.0, following._now - self._now)
        self.work("dw_wait", (behind + (passes - 1) * waited) / passes)

    def replay(self, schedules: list[Schedule]) -> Task:
        for action in (action for schedule in schedules for action in schedule.actions):
            if action.pauses:
                yield
            for each in action.typical or [action]:
                self._take(each)

    def work(self, phase: str, seconds: float) -> None:
        self._now += seconds
        self.phases[phase] += seconds

    def _take(self, action: Action) -> None:
        phase, cost = action.phase, action.cost
        for awaited in action.awaits:
            self._wait(phase, self._done_at.get(awaited, 0.0))
        self.staged_bytes += cost.staged
        arithmetic = cost.normalised * NORM_SECONDS + cost.exponentials * EXP_SECONDS
        arithmetic += next(self._update, 0.0) if phase == "update" else 0.0
        moved = cost.moved + cost.expanded * (self._model.stored_bytes + 2)
        self.work(phase, moved / HOST_BANDWIDTH + arithmetic)
        if isinstance(action.starts, Call):
            seconds = self._model.kernel(action.starts.kernel).seconds
            self.dispatches += 1
            self.device_seconds += seconds
            self._device_free = self._done_at[action.starts] = max(self._now, self._device_free) + seconds
        elif cost.flops:
            # All products share the CPU's one matrix unit.
            seconds = cost.flops / SGEMM_FLOPS[self._model.chip.name]
            self.sgemm_seconds += seconds
            self._queue_free = self._done_at[action.starts] = max(self._now, self._queue_free) + seconds
            if action.starts is None:
                self._wait(phase, self._queue_free)

    def _wait(self, phase: str, moment: float) -> None:
        self.work(phase, max(0.0, moment - self._now))


def _update_seconds(model: CostModel, dry: DryRun) -> float:
    """Estimates by how much an update delays the end of the next forward pass."""
    head = dry.executor.head
    moved = sum(3 * region.nbytes for region in head.staged if dry.trained.keys() & head.description.matrices)
    moved += sum(4 * tensor.size for tensor in dry.trained.values())  # for the gradient's norm
    first, *beside = (
        sum(_update_bytes(dry, name) for name in share) / HOST_BANDWIDTH
        for share in dry.executor.update_shares
    )
    delayed, alone = Timeline(model, beside), Timeline(model)
    for time in (delayed, alone) if beside else ():
        time.run(dry.schedules[:1])
    return moved / HOST_BANDWIDTH + first + sum(delayed.phases.values()) - sum(alone.phases.values())


def _update_bytes(dry: DryRun, name: str) -> int:
    """Counts the bytes that a parameter's update moves.

    The optimizer writes one staged copy as it goes; each other copy reads the weights again.
    """
    direct, others = dry.executor.device_model.weights.update_targets.get(name, (None, []))
    staged = (direct.nbytes if direct else 0) + sum(3 * copy.region.nbytes for copy in others)
    return UPDATE_BYTES * dry.trained[name].size + staged
