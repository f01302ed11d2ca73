"""The progress bar that a run shows on a terminal."""

from __future__ import annotations

import sys

from ane_train.runs.callbacks import Record, Report, RunInfo
from ane_train.runs.showing.lines import Lines, seconds_left, step_figures, token_rate
from ane_train.support.terminal import duration


class Bar(Lines):
    """A live bar in place of the lines for steps. The other lines scroll above it."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        # The file is named because rich stands in for sys.stdout while the bar is live.
        console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.completed}/{task.total}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=sys.stderr.isatty(),
        )

    def on_start(self, run: RunInfo) -> None:
        super().on_start(run)
        self._task = self._bar.add_task("", total=run.options.steps, completed=run.steps_done)
        self._bar.start()

    def on_step(self, record: Record) -> None:
        self._show_held_out(record)
        left = duration(seconds_left(record, self.run.options.steps))
        summary = f"{step_figures(record, 3)}  {token_rate(record['tokens_per_s'])} tokens/s  {left} left"
        self._bar.update(self._task, completed=record["step"], description=summary)

    def on_end(self, report: Report) -> None:
        self._bar.stop()
        super().on_end(report)
