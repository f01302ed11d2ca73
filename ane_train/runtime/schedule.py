"""A pass over the model as a flat list of prepared actions, so that a step spends little time in Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from time import perf_counter

Turns = Iterator[None]
"""Work that pauses whenever it would next wait for the device."""


def take_turns(lanes: list[Turns]) -> None:
    """Runs them all to their ends, in a fixed rotation, so that the results never depend on timing."""
    for _ in zip_longest(*lanes):
        pass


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


@dataclass
class _Actions:
    steps: list[tuple[str, Callable[[], object], bool]] = field(default_factory=list)
    dispatches: int = 0
    staged_bytes: int = 0


class Schedule:
    """An audited run also takes the actions that look for overflows, which are too slow for every run."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._plain = _Actions()
        self._audited = _Actions()

    def add(
        self,
        phase: str,
        action: Callable[[], object],
        staged_bytes: int = 0,
        dispatches: int = 0,
        waits: bool = False,
    ) -> None:
        """`waits` marks an action that blocks until the device is done."""
        for actions in (self._plain, self._audited):
            actions.steps.append((phase, action, waits))
            actions.staged_bytes += staged_bytes
            actions.dispatches += dispatches

    def add_audit(self, action: Callable[[], object], staged_bytes: int) -> None:
        self._audited.steps.append(("staging", action, False))
        self._audited.staged_bytes += staged_bytes

    def run(self) -> None:
        take_turns([self.turns()])

    def turns(self, audit: bool = False) -> Turns:
        counters, actions = self._counters, self._audited if audit else self._plain
        seconds = counters.phase_seconds
        start = perf_counter()
        for phase, action, waits in actions.steps:
            if waits:
                yield
                start = perf_counter()
            action()
            end = perf_counter()
            seconds[phase] += end - start
            start = end
        counters.dispatches += actions.dispatches
        counters.staged_bytes += actions.staged_bytes
