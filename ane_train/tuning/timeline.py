"""The three things that work at once in a step, and published figures for the speed of the host."""

from __future__ import annotations

from collections import defaultdict

# docs/cost-model.md derives each constant, and names who measured it. None is fitted to this package.
HOST_BANDWIDTH = 3 * 245e6 / 13.5e-3
"""Bytes/s. Staging 245 MB of fp16, and twice as much fp32 on the other side, took 13.5 ms on M4 Pro."""

NORM_SECONDS = 5.7e-3 / (2 * 25 * 768 * 256)
"""For one value, one way. The 25 norms of Stories110M, forward and backward, took 5.7 ms on M4 Pro."""

EXP_SECONDS = 6.8e-3 / (12 * 2048 * 256)
"""For one value of a pass that takes its exponential. SiLU's backward took 6.8 ms on M4 Pro."""

SGEMM_FLOPS = {"m1": 1.0e12, "m2": 1.0e12, "m3": 1.25e12, "m4": 1.25e12, "m5": 1.9e12, "m6": 1.9e12}
"""Accelerate. The middle of each published range. M1 and M2 take the low end of M3's, and M6 takes M5's."""

BAKING_RATE = 2 * 2 * 85e6 / 5.75
"""Bytes/s. Baking the layers of Stories110M and their transposes took 3.5 to 8 s."""

COMPILE_SECONDS = 47.5e-3
"""The least for one program: 15 to 80 ms."""


class Timeline:
    """The host's thread runs in order, and waits for the device and for the sgemm queue when it must.

    `phases` is where the host's thread spends its time, under the names that a trainer measures.
    """

    def __init__(self, chip: str) -> None:
        self.now = 0.0
        self.phases: dict[str, float] = defaultdict(float)
        self.device_seconds = 0.0
        self.sgemm_seconds = 0.0
        self.dispatches = 0
        self.staged_bytes = 0
        self.device_free = 0.0
        self.queue_free = 0.0
        self._sgemm_flops = SGEMM_FLOPS[chip]

    def work(self, phase: str, seconds: float, staged_values: int = 0) -> None:
        self.now += seconds
        self.phases[phase] += seconds
        self.staged_bytes += 2 * staged_values

    def convert(self, phase: str, values: int, adding: bool = False) -> None:
        """Between fp16 and fp32; `adding` reads the fp32 side as well as writing it."""
        self.work(phase, values * (10 if adding else 6) / HOST_BANDWIDTH, values)

    def wait(self, phase: str, moment: float) -> None:
        self.work(phase, max(0.0, moment - self.now))

    def dispatch(self, seconds: float) -> float:
        """Gives the moment at which it is done."""
        self.dispatches += 1
        self.device_seconds += seconds
        self.device_free = max(self.now, self.device_free) + seconds
        return self.device_free

    def multiply(self, flops: float) -> float:
        """Gives the moment at which it is done. All products share the CPU's one matrix unit."""
        seconds = flops / self._sgemm_flops
        self.sgemm_seconds += seconds
        self.queue_free = max(self.now, self.queue_free) + seconds
        return self.queue_free
