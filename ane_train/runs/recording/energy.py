"""The energy that a run uses, and its power over the last few seconds."""

from __future__ import annotations

import dataclasses
from collections import deque
from typing import Any

from ane_train.device.power import Energy, PowerMeter
from ane_train.runs.recording.metrics import Progress

SECONDS_BETWEEN_READINGS = 1.0
# Some chips update their counters in bursts, so a shorter average jumps about.
LEAST_WINDOW_SECONDS = 2.0
WINDOW_SECONDS = 5.0


class EnergyTotals:
    """Adds to the totals in `progress`. Time and tokens count only where there was a meter."""

    def __init__(self, progress: Progress, ranks: int) -> None:
        self._progress, self._ranks = progress, ranks
        self._meter = PowerMeter()
        self._tokens, self._tried_at = progress.tokens, progress.elapsed_s
        self._readings = deque([(progress.elapsed_s, Energy(0.0, 0.0, 0.0))])

    def settle(self) -> None:
        """Brings the totals up to now."""
        progress, readings = self._progress, self._readings
        now = self._tried_at = progress.elapsed_s
        if (energy := self._meter.read()) is None:
            return
        then, earlier = readings[-1]
        progress.energy_j += (energy - earlier).total
        progress.metered_s += now - then
        # The meter sees one machine, which trains on its own share of each batch.
        progress.metered_tokens += (progress.tokens - self._tokens) // self._ranks
        self._tokens = progress.tokens
        readings.append((now, energy))
        while now - readings[1][0] >= WINDOW_SECONDS:
            readings.popleft()

    def for_record(self) -> dict[str, Any]:
        if self._progress.elapsed_s - self._tried_at >= SECONDS_BETWEEN_READINGS:
            self.settle()
        entries: dict[str, Any] = (
            {"energy_j": round(joules, 3)} if (joules := self._progress.energy_j) else {}
        )
        (then, earlier), (now, energy) = self._readings[0], self._readings[-1]
        if now - then >= LEAST_WINDOW_SECONDS and self._tried_at - now < WINDOW_SECONDS:
            parts = dataclasses.asdict(energy - earlier)
            entries["power_w"] = {part: round(used / (now - then), 3) for part, used in parts.items()}
        return entries

    def for_report(self) -> dict[str, float | None]:
        self.settle()
        progress, joules = self._progress, self._progress.energy_j
        return {
            "energy_j": joules or None,
            "mean_power_w": joules / progress.metered_s if progress.metered_s else None,
            "joules_per_token": joules / progress.metered_tokens if progress.metered_tokens > 0 else None,
        }

    def close(self) -> None:
        self._meter.close()
