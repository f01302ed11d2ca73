"""A pass over the model as a flat list of prepared actions, so that a step spends little time in Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from time import perf_counter
from typing import NamedTuple

Task = Iterator[None]
"""Work that pauses whenever it would next wait for the device."""


def interleave(tasks: list[Task]) -> None:
    """Runs them all to their ends, in a fixed rotation, so that the results never depend on timing."""
    for _ in zip_longest(*tasks):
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
    routed_tokens: int = 0
    slot_columns: int = 0
    """The tokens that experts were given, and how many their dispatches had room for."""
    read_bytes: int = 0
    """Offloaded weights that were read from disk."""
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.phase_seconds[phase] += perf_counter() - start

    @contextmanager
    def timed_as_one(self, phase: str) -> Iterator[None]:
        """Books all of a block to one phase, whatever is timed inside it, but for compiling."""
        before, start = dict(self.phase_seconds), perf_counter()
        try:
            yield
        finally:
            compiling = self.phase_seconds["compile"] - before.get("compile", 0.0)
            for name in self.phase_seconds.keys() - {"compile"}:
                self.phase_seconds[name] = before.get(name, 0.0)
            self.phase_seconds[phase] += perf_counter() - start - compiling


class Cost(NamedTuple):
    """What an action asks of the host. The counters and the cost model both read it."""

    staged: int = 0
    """fp16 bytes that go into or come out of surfaces."""
    moved: int = 0
    """Bytes read and written in all, by a pass that memory holds back."""
    normalised: int = 0
    """Values that go through a norm, one way."""
    exponentials: int = 0
    expanded: int = 0
    """Stored weights that are expanded to fp16."""
    flops: int = 0
    """The operations of sgemm. An action that `starts` them goes on at once; any other waits for them."""


def conversion(staged: int, adding: bool = False) -> Cost:
    """Gives the cost of a conversion between fp16 and fp32; `adding` also reads the fp32 side."""
    return Cost(staged, moved=staged * (5 if adding else 3))


class Action(NamedTuple):
    phase: str
    run: Callable[[], object]
    cost: Cost
    starts: object | None
    """The dispatch, or the queued products, that it leaves running."""
    awaits: Sequence[object]
    """The dispatches, or the queued products, that it waits for."""
    pauses: bool
    """Whether it waits for the device, so that another lane should have its turn first."""
    typical: Sequence[Action] = ()
    """What the cost model takes in its place, if its work depends on the batch."""

    @classmethod
    def modelled(
        cls,
        phase: str,
        cost: Cost = Cost(),  # noqa: B008  (it cannot change)
        starts: object | None = None,
        awaits: Sequence[object] = (),
    ) -> Action:
        """Gives an action for `typical`, which is never run."""
        return cls(phase, lambda: None, cost, starts, awaits, False)


class Schedule:
    """An audited run also takes the actions that look for overflows, which are too slow for every run."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.actions: list[Action] = []
        self._audited: list[Action] = []
        self._dispatches = 0
        self._staged_bytes = {False: 0, True: 0}

    def add(
        self,
        phase: str,
        run: Callable[[], object],
        cost: Cost = Cost(),  # noqa: B008  (it cannot change)
        *,
        starts: object | None = None,
        awaits: Sequence[object] = (),
        on_device: bool = False,
    ) -> None:
        """Appends an action. `on_device` says that what it starts or awaits are dispatches."""
        self.actions.append(action := Action(phase, run, cost, starts, awaits, on_device and bool(awaits)))
        self._audited.append(action)
        self._dispatches += on_device and starts is not None
        for audit in self._staged_bytes:
            self._staged_bytes[audit] += cost.staged

    def add_varying(self, phase: str, run: Callable[[], object], typical: Sequence[Action]) -> None:
        """Appends an action that waits for its own dispatches, and counts them itself."""
        self.actions.append(action := Action(phase, run, Cost(), None, (), False, typical))
        self._audited.append(action)

    def add_pause(self) -> None:
        """Adds a point that no lane goes past before all have reached it."""
        self.actions.append(action := Action("device", lambda: None, Cost(), None, (), True))
        self._audited.append(action)

    def extend(self, other: Schedule) -> None:
        """Adds all of its actions. A schedule that many layers repeat is then built only once."""
        self.actions += other.actions
        self._audited += other._audited
        self._dispatches += other._dispatches
        for audit in self._staged_bytes:
            self._staged_bytes[audit] += other._staged_bytes[audit]

    def add_audit(self, run: Callable[[], object], staged_bytes: int) -> None:
        self._audited.append(Action("staging", run, Cost(staged_bytes), None, (), False))
        self._staged_bytes[True] += staged_bytes

    def run(self) -> None:
        interleave([self.task()])

    def task(self, audit: bool = False) -> Task:
        counters = self._counters
        seconds = counters.phase_seconds
        start = perf_counter()
        for phase, run, _, _, _, pauses, _ in self._audited if audit else self.actions:
            if pauses:
                yield
                start = perf_counter()
            run()
            end = perf_counter()
            seconds[phase] += end - start
            start = end
        counters.dispatches += self._dispatches
        counters.staged_bytes += self._staged_bytes[audit]
