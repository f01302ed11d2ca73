"""Callbacks that send a run's metrics to TensorBoard, and to Weights & Biases."""

from __future__ import annotations

import importlib
import logging
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ane_train.formats.run.folder import METRICS
from ane_train.runs.callbacks import Callback, Record, Report, RunInfo
from ane_train.runs.recording.metrics import scan_metrics
from ane_train.runs.showing.curves import as_number
from ane_train.support import shell
from ane_train.support.errors import Error

log = logging.getLogger("ane_train")


class Reporter(Callback, ABC):
    """It refuses to start if its service can't be used. After that, a failure costs only the reporting."""

    name: str

    def __init__(self) -> None:
        try:
            self._library = importlib.import_module(self.name)
        except ImportError as error:
            raise Error(f"--report-to {self.name}: {error}; {shell.pip_install(self.name)}") from None
        self._is_open = False

    def on_start(self, run: RunInfo) -> None:
        if run.folder is None:
            raise Error(f"reporting to {self.name} needs a run folder")
        self._metrics = run.folder / METRICS
        with self._guarded(fatal=not run.restarted):
            (run.folder / self.name).mkdir(exist_ok=True)
            self._next_step = self._open(run, run.folder / self.name)
            self._is_open = True

    def on_step(self, record: Record) -> None:
        if not self._is_open or record["step"] < self._next_step:
            return
        with self._guarded():
            missed = record["step"] > max(self._next_step, 1)
            for each in (each for each, _ in scan_metrics(self._metrics)) if missed else [record]:
                if self._next_step == 0 and "initial_val_loss" in each:
                    initial = (key for key in each if key.startswith("initial_"))
                    self._send(0, {key.removeprefix("initial_"): each[key] for key in initial})
                if each["step"] >= self._next_step:
                    self._send(each["step"], scalars(each))
            self._next_step = record["step"] + 1

    def on_end(self, report: Report) -> None:
        if self._is_open:
            with self._guarded():
                self._close(report)
        self._is_open = False

    @abstractmethod
    def _open(self, run: RunInfo, folder: Path) -> int:
        """Gives the first step that the service needs."""

    @abstractmethod
    def _send(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def _close(self, report: Report) -> None: ...

    @contextmanager
    def _guarded(self, fatal: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_open = False
            if fatal:
                raise Error(f"cannot report to {self.name}: {error}") from error
            log.warning(f"reporting to {self.name} has stopped, and training goes on: {error}")


class TensorBoard(Reporter):
    name = "tensorboard"

    def _open(self, run: RunInfo, folder: Path) -> int:
        files = sorted(folder.glob("events.out.tfevents.*"))
        self._folder, self._mark = folder, _Mark(folder)
        first = min(self._mark.read(), run.steps_done + 1) if files and run.steps_done else 0
        # A crash may have torn the last record of a file, and TensorBoard reads nothing after that.
        fresh = folder / f"events.out.tfevents.{int(time.time())}.{len(files):06}"
        self._path = files[-1] if run.restarted and files else fresh
        self._write(file_version="brain.Event:2")
        # This makes TensorBoard forget the steps that the run is about to take again.
        self._write(step=first, session_log={"status": "START"})
        self._mark.write(first)
        return first

    def _send(self, step: int, values: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in values.items()]})
        self._mark.write(step + 1)

    def _close(self, report: Report) -> None:
        """Each event is written at once, so none waits."""

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class WeightsAndBiases(Reporter):
    """It can't forget a step, so the steps that a resumed run takes again are not sent again."""

    name = "wandb"

    def _open(self, run: RunInfo, folder: Path) -> int:
        identity, self._mark = folder / "id", _Mark(folder)
        if not identity.exists():
            identity.write_text(secrets.token_hex(8))
        self._run = self._library.init(
            id=identity.read_text(),
            name=folder.parent.name,
            dir=folder.parent,
            resume="allow",
            config={name: _without_folders(value) for name, value in run.options.to_json().items()},
            # Its metadata would hold the command line, the working directory and the repository.
            settings=self._library.Settings(
                console="off", silent=True, x_disable_meta=True, disable_git=True, disable_code=True
            ),
        )
        if self._run.offline:
            return self._mark.read()
        if not run.restarted:
            log.info(f"wandb: {self._run.url}")
        return int(self._run.step)

    def _send(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)
        self._mark.write(step + 1)

    def _close(self, report: Report) -> None:
        self._run.finish(exit_code=int(report["status"] == "failed"))


def _without_folders(option: Any) -> Any:
    """Gives an option's value with each absolute path cut to its last name."""
    if isinstance(option, list | tuple):
        return [_without_folders(each) for each in option]
    return Path(option).name if isinstance(option, str) and os.path.isabs(option) else option


class _Mark:
    """A file that holds the first step which has not been sent."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "next-step"
        self._path.touch()

    def read(self) -> int:
        with suppress(ValueError):
            return int(self._path.read_bytes())
        return 0

    def write(self, step: int) -> None:
        # In place and at a fixed width, so that a kill never leaves it empty.
        with self._path.open("r+b") as file:
            file.write(b"%12d" % step)


REPORTERS: dict[str, type[Reporter]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def scalars(record: Record) -> dict[str, float]:
    """The numbers of a record under their own names, and nested ones as in `power_w/ane`."""
    flat: Record = {}
    for name, value in record.items():
        flat |= {f"{name}/{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    wanted = {
        name: value for name, value in flat.items() if name != "step" and not name.startswith("initial_")
    }
    return {name: number for name, value in wanted.items() if (number := as_number(value)) is not None}
