"""The one writer of a run folder."""

from __future__ import annotations

import itertools
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import filelock

from ane_train.errors import Error
from ane_train.formats import durable, run_checkpoint, run_folder
from ane_train.formats.run_folder import Description, RunFolder
from ane_train.runs import checkpoints
from ane_train.runs.callbacks import Record, Report
from ane_train.runs.curves import Curves
from ane_train.runs.metrics import MetricsLog, Progress

if TYPE_CHECKING:
    from ane_train.runs.trainer import Trainer, TrainerState

log = logging.getLogger("ane_train")

LOCK = ".lock"
SECONDS_BETWEEN_PICTURES = 60
CONTENTS = (
    run_folder.METRICS,
    run_folder.CHECKPOINTS,
    run_folder.TOKENIZER,
    run_folder.BASE,
    run_folder.SAMPLE,
    run_folder.REPORT,
    run_folder.CURVES,
)


class Recorder:
    """Holds the folder's lock while it is entered. A new run that fails before its first step is removed."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._lock = filelock.FileLock(folder.path / LOCK)
        self._created: list[Path] = []
        self._is_new = False
        self._description: Description | None = None
        self._log: MetricsLog | None = None
        self._curves = Curves(folder.path / run_folder.METRICS)
        self._drawn_at = time.monotonic()

    def __enter__(self) -> Self:
        path = self.folder.path
        with durable.writing(path):
            self._created = list(itertools.takewhile(lambda part: not part.exists(), [path, *path.parents]))
            if path.exists() and not path.is_dir():
                raise Error(f"{path} is a file; --out takes a folder")
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise Error(
                    f"another process is training in {path}; stop it, or choose another --out"
                ) from None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._log:
            self._log.close()
        with suppress(OSError, Error):
            if isinstance(error, Exception) and self._is_new and not self._has_steps():
                self._clear()
                (self.folder.path / run_folder.DESCRIPTION).unlink(missing_ok=True)
            if not self.folder.exists():
                (self.folder.path / LOCK).unlink(missing_ok=True)
                for path in self._created:
                    path.rmdir()
        self._lock.release()

    def create(self, description: Description) -> None:
        """Claims the folder for a new run. Only a run that never took a step makes way."""
        path = self.folder.path
        if self.folder.exists():
            self.folder.description()
            if self._has_steps():
                raise Error(
                    f"{path} already holds a run; go on with it with --resume, or choose another --out"
                )
            with durable.writing(path):
                self._clear()
        elif taken := [name for name in (*CONTENTS, "config.json") if os.path.lexists(path / name)]:
            raise Error(f"{path} is no run folder, but already holds {taken[0]}; choose another --out")
        self._is_new = True
        self.describe(description)

    def describe(self, description: Description) -> None:
        description.pid = os.getpid()
        self.folder.describe(description)
        self._description = description

    def store_tokenizer(self, files: dict[str, bytes]) -> None:
        folder = self.folder.path / run_folder.TOKENIZER
        with durable.writing(folder):
            for name, contents in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                durable.replace_file(folder / name, contents)

    def store_base(self, parameters: run_checkpoint.Tensors) -> None:
        with durable.writing(self.folder.path / run_folder.BASE):
            run_checkpoint.write_tensors(self.folder.path / run_folder.BASE, parameters)

    def rewind(self, step: int, last_record: int) -> None:
        """Clears away what an earlier process wrote after the checkpoint of `step`."""
        folder = self.folder.path / run_folder.CHECKPOINTS
        with durable.writing(folder):
            for partial in folder.glob(f"step-*{durable.PARTIAL}"):
                shutil.rmtree(partial)
            for later, path in self.folder.checkpoint_paths().items():
                if later > step:
                    names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
                    path.rename(next(name for name in names if not name.exists()))
            (self.folder.path / run_folder.REPORT).unlink(missing_ok=True)
        self._log = MetricsLog(self.folder.path / run_folder.METRICS, last_record)

    def record(self, record: Record) -> None:
        assert self._log
        self._log.append(record)

    def sample(self, step: int, prompt: str, text: str) -> None:
        durable.write_json(
            self.folder.path / run_folder.SAMPLE, {"step": step, "prompt": prompt, "text": text}
        )

    def save(self, trainer: Trainer, state: TrainerState, progress: Progress, val_loss: float | None) -> Path:
        assert self._log
        self._log.sync()  # a checkpoint must never be ahead of the metrics
        try:
            checkpoint = checkpoints.save(self.folder, trainer, state, progress, val_loss)
        except Error as error:
            earlier = max(self.folder.checkpoint_paths(), default=None)
            kept = "The run has no checkpoint" if earlier is None else f"That of step {earlier} is whole"
            raise Error(
                f"the checkpoint of step {trainer.steps_done} was not saved: {error}. {kept}"
            ) from error
        if time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_PICTURES:  # in case the run is killed
            self._draw()
        return checkpoint.path

    def prune(self, keep: int) -> None:
        checkpoints.prune(self.folder, keep)

    def finish(self, report: Report) -> None:
        """Adds the checkpoints and the picture to the report, and stores it."""
        assert self._description
        latest, best = list(self.folder.checkpoint_paths().values())[-1:], checkpoints.best(self.folder)
        report["checkpoint"] = str(latest[0]) if latest else None
        report["best_checkpoint"] = str(best.path) if best else None
        report["curves"] = None if report["status"] == "restarting" else self._draw()
        durable.write_json(self.folder.path / run_folder.REPORT, report)
        self._description.status = report["status"]
        self.describe(self._description)

    def _draw(self) -> str | None:
        """Gives the picture's path. No picture is worth a run, so whatever goes wrong is only a notice."""
        path, self._drawn_at = self.folder.path / run_folder.CURVES, time.monotonic()
        try:
            from ane_train.runs.picture import png

            self._curves.refresh()
            if not self._curves.recent:
                return None
            durable.replace_file(path, png(self._curves))
        except Exception as error:
            log.warning(f"{path} was not drawn: {error}")
            return None
        return str(path)

    def _has_steps(self) -> bool:
        metrics, saved = self.folder.path / run_folder.METRICS, self.folder.path / run_folder.CHECKPOINTS
        return (metrics.exists() and metrics.stat().st_size > 0) or (saved.exists() and any(saved.iterdir()))

    def _clear(self) -> None:
        for name in CONTENTS:
            path = self.folder.path / name
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
