"""What the dashboard knows of a run. All of it comes from the run folder."""

from __future__ import annotations

import os
from pathlib import Path

import psutil

from ane_train.formats.run import folder as run_folder
from ane_train.runs.showing.curves import Curves, as_number
from ane_train.support.errors import Error

UNDER_WAY = ("starting", "running", "restarting")
CLOCK_SLACK_SECONDS = 2.0
TRAINING_COMMANDS = {"train", "finetune", "ane_train.train"}


class RunState:
    def __init__(self, path: str | Path) -> None:
        self.folder = run_folder.run_of(os.path.expanduser(path))
        if not self.folder.exists():
            raise Error(f"{path} is no run folder: it has no {run_folder.DESCRIPTION}")
        self.curves = Curves(self.folder.path / run_folder.METRICS)
        self.refresh()

    def refresh(self) -> None:
        description = self.folder.description()
        is_alive = description.status in UNDER_WAY and self._has_process(description.pid)
        # Read again, or a run that has ended since the first reading would look killed.
        self.description = description if is_alive else self.folder.description()
        self.curves.refresh()
        self.steps = int(as_number(self.description.options.get("steps")) or 0)
        self.sample = self.folder.latest_sample() or {}
        self.report = self.folder.report() or {}
        self.is_alive = is_alive

    @property
    def status(self) -> str:
        status = self.description.status
        return "killed" if status in UNDER_WAY and not self.is_alive else status.replace("_", " ")

    def _has_process(self, pid: int) -> bool:
        """Trying the folder's lock would tell too, but could make a run that is just starting fail."""
        try:
            process = psutil.Process(pid)
            written = (self.folder.path / run_folder.DESCRIPTION).stat().st_mtime
            # A process that is younger than the file has only inherited the number, unless the clock was set.
            is_the_writer = process.create_time() <= written + CLOCK_SLACK_SECONDS
            is_the_writer = is_the_writer or not TRAINING_COMMANDS.isdisjoint(process.cmdline())
            return pid > 0 and is_the_writer and process.status() != psutil.STATUS_ZOMBIE
        except (psutil.Error, OSError, ValueError, OverflowError):
            return False
