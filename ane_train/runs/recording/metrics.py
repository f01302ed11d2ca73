"""What a run measures, and metrics.jsonl."""

from __future__ import annotations

import json
import logging
import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ane_train.formats.io import durable
from ane_train.runs.callbacks import Record

log = logging.getLogger("ane_train")

MAX_LINE_BYTES = 2**16


class Content(NamedTuple):
    """What the rows of a step hold, on all ranks together."""

    examples: int
    targets: int


@dataclass
class Progress:
    """The loop's own state, whose totals run on across resumes. Its fields are keys of a checkpoint."""

    step: int = 0
    elapsed_s: float = 0.0
    training_s: float = 0.0
    tokens: int = 0
    examples: int = 0
    target_tokens: int = 0
    restarts: int = 0
    energy_j: float = 0.0
    metered_s: float = 0.0
    metered_tokens: int = 0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    recent_steps: list[list[float]] = field(default_factory=list)
    """Tokens, seconds, examples and targets of the last steps, as many as there are in one update."""
    first_loss: float | None = None
    loss: float | None = None
    diverging_steps: int = 0
    recent_loss: float | None = None
    """A running mean, which the check for divergence watches."""
    initial_val_loss: float | None = None
    initial_metrics: dict[str, float] = field(default_factory=dict)
    """The first reward, and the first loss of each source of a mixture, under their names in a record."""
    val_loss: float | None = None
    val_metrics: dict[str, Any] = field(default_factory=dict)
    """Those that came with `val_loss`, under their names in a record."""
    val_step: int | None = None
    """The step after which `val_loss` was measured."""
    val_examples: int | None = None
    val_tokens: int | None = None
    first_answer: str | None = None
    """The answer before training to the question that a fine-tuning run ends with."""
    best_val_loss: float | None = None
    best_step: int | None = None
    best_tokens: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    """Those that came with `best_val_loss`."""
    best_losses: list[float] = field(default_factory=list)
    """Each held-out example's loss at the best step, from which the noise of a comparison follows."""
    tied_step: int | None = None
    """The last step whose validation was within that noise of the best."""
    stale_validations: int = 0
    unwritten: Record | None = None
    """The record of a step that still waits for its validation or sample."""

    def spend(self, phase: str, seconds: float) -> None:
        self.phase_seconds[phase] = self.phase_seconds.get(phase, 0.0) + seconds

    def count_step(self, step: int, tokens: int, seconds: float, content: Content, accum: int) -> Record:
        """Gives the rates over the last `accum` steps, so that the update is always part of them."""
        self.step = step
        self.tokens += tokens
        self.examples += content.examples
        self.target_tokens += content.targets
        self.training_s += seconds
        self.recent_steps = [*self.recent_steps, [tokens, seconds, *content]][-accum:]
        return rates(*map(sum, zip(*self.recent_steps, strict=True)))

    def count_earlier(self, steps: list[Content]) -> None:
        """Fills in the totals of steps that were taken without counting their content."""
        self.examples, self.target_tokens = map(sum, zip(*steps, strict=True))
        for recent, content in zip(reversed(self.recent_steps), reversed(steps), strict=False):
            recent[2:] = content

    def rewind(self, step: int) -> None:
        """Follows a trainer that went back to its last update. The time that was lost stays counted."""
        if step < self.step:
            for tokens, _, examples, targets in self.recent_steps[step - self.step :]:
                self.tokens -= int(tokens)
                self.examples -= int(examples)
                self.target_tokens -= int(targets)
            del self.recent_steps[step - self.step :]
            self.step, self.unwritten = step, None


def rate(tokens: float, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0


def rates(tokens: float, seconds: float, examples: float, targets: float) -> Record:
    counts = {"tokens_per_s": tokens, "examples_per_s": examples, "target_tokens_per_s": targets}
    return {name: rate(count, seconds) for name, count in counts.items()}


def finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity; null stands for both."""
    return float(value) if value is not None and math.isfinite(value) else None


class MetricsLog:
    """Appends to metrics.jsonl, after dropping the steps that the run is about to take again."""

    def __init__(self, path: Path, last_step: int) -> None:
        self._path = path
        with durable.writing(path):
            records = ((record["step"], end) for record, end in scan_metrics(path))
            kept = deque(((step, end) for step, end in records if step <= last_step), maxlen=1)
            kept_step, self._size = kept[0] if kept else (0, 0)
            if kept_step < last_step and path.exists():
                log.warning(f"{path} has no readable line for steps {kept_step + 1} to {last_step}")
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, durable.PRIVATE_FILE)
            os.ftruncate(self._descriptor, self._size)

    def append(self, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        with durable.writing(self._path):
            try:
                written = 0
                while written < len(line):
                    written += os.write(self._descriptor, line[written:])
            except OSError:
                os.ftruncate(self._descriptor, self._size)
                raise
        self._size += len(line)

    def sync(self) -> None:
        with durable.writing(self._path):
            durable.sync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def scan_metrics(path: Path, start: int = 0) -> Iterator[tuple[Record, int]]:
    """Gives each record with the offset of its end. A line that a crash cut short is no record."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(start)
        while line := file.readline(MAX_LINE_BYTES):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, file.tell()
