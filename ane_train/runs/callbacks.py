"""How a program follows a run. The progress bar and the dashboard are callbacks too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ane_train.options import Options
from ane_train.support.errors import Error

Record = dict[str, Any]
"""What one line of metrics.jsonl holds."""

Report = dict[str, Any]
"""What report.json holds."""

ENDS = ("finished", "patience", "spent")
"""The statuses of a run that has done its job."""


@dataclass(frozen=True)
class RunInfo:
    """What is known when the loop starts."""

    options: Options
    model: str
    device: str
    data: str
    folder: Path | None
    steps_done: int
    restarted: bool
    """The command has just restarted itself, and the user should see one unbroken run."""


class Callback:
    """Override what you need. Only rank 0 calls these, between steps; if one raises, the run saves first."""

    should_stop = False
    """Set it to end the run, with a checkpoint, after the current step."""

    def on_start(self, run: RunInfo) -> None:
        """Before the first step of this process."""

    def on_step(self, record: Record) -> None:
        """After each step, and after its validation and sample if it has them."""

    def on_evaluation(self, step: int, val_loss: float) -> None:
        """After each validation. The one before training has step 0."""

    def on_source_losses(self, step: int, losses: dict[str, float]) -> None:
        """After `on_evaluation` in a run that mixes data, with each source's own loss under its name."""

    def on_sample(self, step: int, text: str) -> None:
        """`text` is what the model wrote: make it safe before you show it in a terminal."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """When a checkpoint is whole on disk."""

    def on_end(self, report: Report) -> None:
        """However the loop ends; `report["status"]` says how."""


def checked_callbacks(callbacks: Any) -> list[Callback]:
    """Gives the callbacks as a list, or an Error that says what one is."""
    if not isinstance(callbacks, Iterable):
        raise Error(f"callbacks takes a list, as in callbacks=[MyCallback()], not {callbacks!r:.80}")
    for each in (given := list(callbacks)):
        if not isinstance(each, Callback):
            raise Error(
                f"{each!r:.80} is no callback; subclass ane_train.Callback, override a method such as "
                "on_step, and give an instance"
            )
    return given


class History(list[Record]):
    """The records of the steps that one call of `fit` took, and its closing report."""

    def __init__(self) -> None:
        super().__init__()
        self.report: Report = {}

    def __repr__(self) -> str:
        outcome = ", ".join(f"{key}={self.report.get(key)!r}" for key in ("status", "loss", "val_loss"))
        return f"History({len(self)} steps, {outcome})"


class HistoryKeeper(Callback):
    """Collects the records of a run's steps."""

    def __init__(self) -> None:
        self.history = History()

    def on_step(self, record: Record) -> None:
        self.history.append(record)
