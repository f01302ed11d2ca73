"""Shows a run in a notebook: one progress bar and one plot, both redrawn in place."""

from __future__ import annotations

import html
import sys
import time
from base64 import b64encode
from typing import Any

from ane_train.formats.run.folder import METRICS
from ane_train.runs.callbacks import Callback, Record, Report, RunInfo
from ane_train.runs.recording.metrics import scan_metrics
from ane_train.runs.showing.curves import Curves
from ane_train.runs.showing.lines import report_lines, seconds_left, step_figures
from ane_train.runs.showing.picture import png
from ane_train.support.terminal import duration, say

SECONDS_BETWEEN_BARS, SECONDS_BETWEEN_PLOTS = 0.5, 5.0


def is_notebook() -> bool:
    """Tells whether output goes to a page that can show pictures, as Jupyter's and an editor's can."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Notebook(Callback):
    """Takes the place of the lines for steps and validations."""

    def on_start(self, run: RunInfo) -> None:
        self._run, self._curves = run, Curves()
        if run.folder:
            for earlier, _ in scan_metrics(run.folder / METRICS):
                self._curves.add(earlier)
        self._bar = _display(self._progress(run.steps_done, "starting"))
        self._plot = _display({"text/plain": ""})
        self._barred_at = self._plotted_at = -SECONDS_BETWEEN_PLOTS
        self._last: Record | None = None

    def on_step(self, record: Record) -> None:
        self._curves.add(record)
        self._last, now = record, time.monotonic()
        if now - self._barred_at >= SECONDS_BETWEEN_BARS:
            self._barred_at = now
            self._draw_bar(f"{duration(seconds_left(record, self._run.options.steps))} left")
        if now - self._plotted_at >= SECONDS_BETWEEN_PLOTS:
            self._plotted_at = now
            self._draw_plot()

    def on_end(self, report: Report) -> None:
        if self._last:
            self._draw_bar(duration(report["elapsed_s"]))
            self._draw_plot()
        say("\n".join(report_lines(report, self._run.folder, self._run.options.profile)))

    def _draw_bar(self, remark: str) -> None:
        assert self._last
        bundle = self._progress(self._last["step"], f"{step_figures(self._last)}, {remark}")
        self._bar.update(bundle, raw=True)

    def _draw_plot(self) -> None:
        self._plot.update(
            {"image/png": b64encode(png(self._curves)).decode(), "text/plain": "the run's curves"}, raw=True
        )

    def _progress(self, step: int, remark: str) -> dict[str, str]:
        steps = self._run.options.steps
        text = f"step {step:,} of {steps:,}: {remark}"
        bar = f'<progress value="{step}" max="{steps}" style="width: 20em"></progress>'
        return {"text/html": f"{bar} {html.escape(text)}", "text/plain": text}


def _display(bundle: dict[str, str]) -> Any:
    return sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)
