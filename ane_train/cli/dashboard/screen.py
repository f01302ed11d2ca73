"""The dashboard on a terminal, and the callback behind `train --dashboard`."""

from __future__ import annotations

import io
import sys
from contextlib import ExitStack, redirect_stderr
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ane_train.cli.dashboard.state import RunState
from ane_train.cli.dashboard.view import view
from ane_train.runs.callbacks import Callback, Report, RunInfo
from ane_train.runs.showing.lines import report_lines
from ane_train.support.errors import Error
from ane_train.support.terminal import one_line, say

REFRESHES_PER_SECOND = 1


class Screen:
    """While it is entered, it fills the terminal and follows the run. Notices wait until it is left."""

    def __init__(self, state: RunState, hint: str) -> None:
        self._state, self._hint = state, hint
        self._console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False)
        self._notices = io.StringIO()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if sys.stderr.isatty():
                stack.callback(lambda: sys.stderr.write(self._notices.getvalue()))
                stack.enter_context(redirect_stderr(self._notices))
            live = Live(
                console=self._console,
                screen=True,
                get_renderable=self._live_frame,
                refresh_per_second=REFRESHES_PER_SECOND,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            stack.callback(live.stop)
            live.start(refresh=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def print_once(self) -> None:
        """It leaves a line free for the shell's prompt."""
        self._console.print(self._frame(self._console.height - 1, ""))

    def _live_frame(self) -> Text:
        footer = self._notices.getvalue().rstrip().rpartition("\n")[2] or self._hint
        try:
            self._state.refresh()
        except Error as error:
            footer = str(error)
            self._state.is_alive = self._state.folder.exists()
        return self._frame(self._console.height, one_line(footer))

    def _frame(self, height: int, footer: str) -> Text:
        console = self._console
        lines = view(self._state, console.width, height, console.options.ascii_only, footer)
        for line in lines if console.options.ascii_only else ():
            line.plain = line.plain.encode("ascii", "replace").decode()
        return Text("\n", no_wrap=True, overflow="crop").join(lines)


class Dashboard(Callback):
    """It reads the run folder, on a thread of its own, just as the dashboard command does."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def on_start(self, run: RunInfo) -> None:
        assert run.folder
        self._folder, self._profile = run.folder, run.options.profile
        self._stack.enter_context(Screen(RunState(run.folder), "Ctrl-C saves and stops"))

    def on_end(self, report: Report) -> None:
        self.close()
        for line in report_lines(report, self._folder, self._profile):
            say(line)

    def close(self) -> None:
        self._stack.close()
