"""A run's curves, read from metrics.jsonl in bounded memory while the run may be writing it."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path
from typing import Any

from ane_train.formats.io.files import reading
from ane_train.runs.callbacks import Record
from ane_train.runs.recording.metrics import MAX_LINE_BYTES, scan_metrics

Point = tuple[float, float]

MOST_POINTS = 1000
RECENT_RECORDS = 50
TOTALS = ("lr", "tokens_per_s", "loss_scale", "skipped_updates", "restarts", "elapsed_s", "memory_bytes")
OPTIONAL = (
    "loss",
    "val_loss",
    "initial_val_loss",
    "grad_norm",
    "energy_j",
    "reward",
    "reply_length",
    "cut_off",
    "val_accuracy",
)
MOST_PARTS = 6


class Curve:
    """Values by step. When there are too many, neighbours are averaged."""

    def __init__(self) -> None:
        self._width = 1
        self._sums: dict[int, tuple[float, float, int]] = {}

    def add(self, step: float, value: float | None) -> None:
        if value is not None:
            self._merge(step, value, 1)
        while len(self._sums) > MOST_POINTS:
            sums, self._sums, self._width = self._sums, {}, 2 * self._width
            for entry in sums.values():
                self._merge(*entry)

    def points(self) -> list[Point]:
        return sorted((steps / count, values / count) for steps, values, count in self._sums.values())

    def _merge(self, steps: float, values: float, count: int) -> None:
        key = int(steps / count) // self._width
        old_steps, old_values, old_count = self._sums.get(key, (0.0, 0.0, 0))
        self._sums[key] = (old_steps + steps, old_values + values, old_count + count)


class Curves:
    """Holds the curves of a metrics.jsonl. `refresh` reads what the file has gained."""

    def __init__(self, path: Path | None = None) -> None:
        """With no `path`, the records come through `add`."""
        self._path = path
        self._clear()

    def refresh(self) -> None:
        assert self._path
        with reading(self._path):
            if not self._path.is_file():
                self._clear()
                return
            self._read(self._path)

    def add(self, stored: Record) -> None:
        if 0 < stored["step"] < 2**53:
            self._add(_drawable(stored))

    @property
    def names(self) -> tuple[str, str]:
        """What `loss` and `val_loss` hold."""
        return ("reward", "held-out reward") if self.is_rewarded else ("loss", "validation loss")

    def _clear(self) -> None:
        self.loss, self.val_loss, self.tokens_per_s = Curve(), Curve(), Curve()
        self.is_rewarded = False
        """Whether the run learns from rewards. Its curves and figures of loss then hold those instead."""
        self.reply_length, self.cut_off = Curve(), Curve()
        self.reward_parts: dict[str, Curve] = {}
        self.recent: deque[Record] = deque(maxlen=RECENT_RECORDS)
        """The last records, with entries of the right types."""
        self.last_val_loss: float | None = None
        self.last_val_step = 0
        self.last_val_accuracy: float | None = None
        self.best: Point | None = None
        """The step after which the validation loss was lowest, and that loss."""
        self._end, self._tail = 0, b""

    def _read(self, path: Path) -> None:
        # A resumed run cuts the file back to its checkpoint, and may since have made it longer again.
        if self._last_bytes(path) != self._tail:
            self._clear()
        for stored, end in scan_metrics(path, self._end):
            self._end = end
            self.add(stored)
        self._tail = self._last_bytes(path)

    def _last_bytes(self, path: Path) -> bytes:
        size = min(self._end, MAX_LINE_BYTES)
        with path.open("rb") as file:
            return os.pread(file.fileno(), size, self._end - size)

    def _add(self, record: Record) -> None:
        self.recent.append(record)
        if record["cut_off"] is not None:
            self._add_rewards(record)
        self.loss.add(record["step"], record["loss"])
        self.tokens_per_s.add(record["step"], record["tokens_per_s"])
        if record["initial_val_loss"] is not None:
            self._validated(0, record["initial_val_loss"])
        if record["val_accuracy"] is not None:
            self.last_val_accuracy = record["val_accuracy"]
        # A first step that changed no weight repeats the validation before training.
        if record["val_loss"] not in (None, record["initial_val_loss"]):
            self._validated(record["step"], record["val_loss"])

    def _add_rewards(self, record: Record) -> None:
        self.is_rewarded, record["loss"] = True, record["reward"]
        for name in ("val_loss", "initial_val_loss"):
            record[name] = None if record[name] is None else 0.0 - record[name]
        self.reply_length.add(record["step"], record["reply_length"])
        self.cut_off.add(record["step"], record["cut_off"])
        for name, value in record["reward_parts"].items():
            if name in self.reward_parts or len(self.reward_parts) < MOST_PARTS:
                self.reward_parts.setdefault(name, Curve()).add(record["step"], value)

    def _validated(self, step: int, val_loss: float) -> None:
        self.val_loss.add(step, val_loss)
        self.last_val_loss, self.last_val_step = val_loss, step
        sign = -1 if self.is_rewarded else 1
        if step and (self.best is None or sign * val_loss <= sign * self.best[1]):
            self.best = step, val_loss


def averaged(points: list[Point], most: int) -> list[Point]:
    """Gives at most that many points, each the mean of its neighbours."""
    count = min(most, len(points))
    groups = (points[len(points) * i // count : len(points) * (i + 1) // count] for i in range(count))
    return [(sum(x for x, _ in part) / len(part), sum(y for _, y in part) / len(part)) for part in groups]


def value_range(points: list[Point]) -> tuple[float, float]:
    """Gives the least and the greatest value, kept apart so that a flat curve has a scale."""
    low, high = min(y for _, y in points), max(y for _, y in points)
    margin = max(abs(high), 1.0) * 1e-3
    return (low, high) if high - low > margin else (low - margin, high + margin)


def as_number(value: Any) -> float | None:
    """Gives a number that can be drawn, or else None."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e30 else None


def _drawable(stored: Record) -> Record:
    record: Record = {name: as_number(stored.get(name)) for name in OPTIONAL}
    record |= {name: as_number(stored.get(name)) or 0.0 for name in TOTALS}
    record |= {name: _parts(stored.get(name)) for name in ("phase_seconds", "power_w")}
    rewards = {name.removeprefix("reward/"): x for name, x in stored.items() if name.startswith("reward/")}
    return record | {"reward_parts": _parts(rewards), "step": stored["step"]}


def _parts(stored: Any) -> dict[str, float]:
    entries = stored.items() if isinstance(stored, dict) else ()
    return {name: number for name, value in entries if (number := as_number(value)) is not None}
