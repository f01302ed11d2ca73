"""A pass over the model as a flat list of prepared actions, so that a step spends little time in Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter


@dataclass
class Counters:
    """Running totals of a trainer's work."""

    dispatches: int = 0
    compiles: int = 0
    staged_bytes: int = 0
    """fp16 activations and gradients that the host wrote to, read from or copied between surfaces."""
    weight_bytes: int = 0
    """fp16 weights that the host wrote to surfaces."""
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.phase_seconds[phase] += perf_counter() - start


class Schedule:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._actions: list[tuple[str, Callable[[], object]]] = []
        self.dispatches = 0
        self.staged_bytes = 0

    def add(
        self, phase: str, action: Callable[[], object], staged_bytes: int = 0, dispatches: int = 0
    ) -> None:
        self._actions.append((phase, action))
        self.staged_bytes += staged_bytes
        self.dispatches += dispatches

    def run(self) -> None:
        counters = self._counters
        seconds = counters.phase_seconds
        start = perf_counter()
        for phase, action in self._actions:
            action()
            end = perf_counter()
            seconds[phase] += end - start
            start = end
        counters.dispatches += self.dispatches
        counters.staged_bytes += self.staged_bytes
