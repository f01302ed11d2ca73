"""The one writer of a run folder."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ane_train.data import Dataset
from ane_train.formats.exports.exporting import ENTRY_FILES
from ane_train.formats.hf import towers
from ane_train.formats.io import durable
from ane_train.formats.lora import bases
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.folder import Description, RunFolder
from ane_train.model import Model
from ane_train.runs.callbacks import Record, Report
from ane_train.runs.recording import checkpoints
from ane_train.runs.recording.folder_lock import LOCK, FolderLock, LostFolderError
from ane_train.runs.recording.metrics import MetricsLog, Progress
from ane_train.runs.showing.curves import Curves
from ane_train.support.errors import Error
from ane_train.training import Trainer
from ane_train.training.state import TrainerState

log = logging.getLogger("ane_train")

SECONDS_BETWEEN_PICTURES = 60
CONTENTS = (
    run_folder.METRICS,
    run_folder.CHECKPOINTS,
    run_folder.TOKENIZER,
    run_folder.BASE,
    run_folder.TOWERS,
    run_folder.TOKENS,
    run_folder.TEACHER_FEATURES,
    run_folder.SAMPLE,
    run_folder.REPORT,
    run_folder.CURVES,
)


P = ParamSpec("P")
T = TypeVar("T")


def _in_locked_folder(write: Callable[Concatenate[Recorder, P], T]) -> Callable[Concatenate[Recorder, P], T]:
    """Follows the folder first, and writes again if the folder was moved from under the write."""

    @functools.wraps(write)
    def following(recorder: Recorder, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        recorder.follow()
        while True:
            try:
                return write(recorder, *arguments, **keywords)
            except Error:
                if not recorder.follow():
                    raise

    return following


class Recorder:
    """Holds the folder's lock while it is entered. A new run that fails with nothing done is removed."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._created: list[Path] = []
        self._is_new = False
        self._description: Description | None = None
        self._log: MetricsLog | None = None
        self._kept = checkpoints.Kept(folder)
        self._curves = Curves(folder.path / run_folder.METRICS)
        self._drawn_at = time.monotonic()

    def __enter__(self) -> Self:
        path = self.folder.path
        if owner := run_folder.owner_of(path):
            raise Error(f"{path} is part of the run {owner}; choose another --out")
        with durable.writing(path):
            self._created = list(itertools.takewhile(lambda part: not part.exists(), [path, *path.parents]))
            if path.exists() and not path.is_dir():
                raise Error(f"{path} is a file; --out takes a folder")
            path.mkdir(durable.PRIVATE_FOLDER, parents=True, exist_ok=True)
            self._lock = FolderLock(path)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._log:
            self._log.close()
        with suppress(OSError, Error):
            self.follow()
            has_work = self._has_steps() or (self.folder.path / run_folder.TEACHER_FEATURES).exists()
            if isinstance(error, Exception) and self._is_new and not has_work:
                self._clear()
                (self.folder.path / run_folder.DESCRIPTION).unlink(missing_ok=True)
            if not self.folder.exists():
                (self.folder.path / LOCK).unlink(missing_ok=True)
                for path in self._created:
                    path.rmdir()
        self._lock.release()

    def follow(self) -> bool:
        """Points `folder` to where the locked folder is now, and tells whether it has moved."""
        before = self.folder.path
        path = self.folder.path = self._lock.find(before)
        if self._description and not self.folder.exists():
            raise LostFolderError(f"{path / run_folder.DESCRIPTION} was deleted during training")
        if path != before:
            log.warning(f"the run folder {before} was moved to {path}, and the run goes on there")
            self._created, self._curves = [], Curves(path / run_folder.METRICS)
        return path != before

    @_in_locked_folder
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
                self._clear(but_for=run_folder.TEACHER_FEATURES if description.options.get("teacher") else "")
        elif taken := [name for name in (*CONTENTS, *ENTRY_FILES) if os.path.lexists(path / name)]:
            raise Error(f"{path} is no run folder, but already holds {taken[0]}; choose another --out")
        self._is_new = True
        self.describe(description)

    @_in_locked_folder
    def describe(self, description: Description) -> None:
        description.id = description.id or secrets.token_hex(8)
        description.pid = os.getpid()
        self.folder.describe(description)
        self._description = description

    @_in_locked_folder
    def store_tokenizer(self, files: dict[str, bytes]) -> None:
        folder = self.folder.path / run_folder.TOKENIZER
        with durable.writing(folder):
            if files:
                folder.mkdir(durable.PRIVATE_FOLDER, exist_ok=True)
            for name, contents in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                durable.replace_file(folder / name, contents)

    @_in_locked_folder
    def store_base(self, model: Model, fingerprint: str) -> None:
        bases.hold(model, fingerprint, self.folder.path / run_folder.BASE)
        self.store_towers(model)

    @_in_locked_folder
    def store_towers(self, model: Model) -> None:
        """For a run that cannot get them from its base."""
        if model.towers and not (path := self.folder.path / run_folder.TOWERS).exists():
            towers.store(model.towers, path)

    @_in_locked_folder
    def store_tokens(self, dataset: Dataset) -> dict[str, Any]:
        """Gives the entry `data` of the run's description."""
        return run_tokens.hold(dataset, self.folder.path)

    @_in_locked_folder
    def rewind(self, step: int, last_record: int) -> None:
        """Clears away what an earlier process wrote after the checkpoint of `step`."""
        folder = self.folder.path / run_folder.CHECKPOINTS
        with durable.writing(folder):
            for partial in folder.glob(f"step-*{durable.PARTIAL}"):
                shutil.rmtree(partial)
            self._rename_after(step, "damaged")
            (self.folder.path / run_folder.REPORT).unlink(missing_ok=True)
        self._kept.read()
        self._log = MetricsLog(self.folder.path / run_folder.METRICS, last_record)

    @_in_locked_folder
    def record(self, record: Record) -> None:
        assert self._log
        self._log.append(record)

    @_in_locked_folder
    def sample(self, step: int, prompt: str, text: str) -> None:
        durable.write_json(
            self.folder.path / run_folder.SAMPLE, {"step": step, "prompt": prompt, "text": text}
        )

    @_in_locked_folder
    def save(self, trainer: Trainer, state: TrainerState, progress: Progress, stands_for_best: bool) -> Path:
        assert self._log and self._description
        self._log.sync()  # a checkpoint must never be ahead of the metrics
        try:
            checkpoint = checkpoints.save(
                self.folder, self._description.id, trainer, state, progress, stands_for_best
            )
        except Error as error:
            earlier = max(self.folder.checkpoint_paths(), default=None)
            kept = "The run has no checkpoint" if earlier is None else f"That of step {earlier} is whole"
            raise Error(
                f"the checkpoint of step {trainer.steps_done} was not saved: {error}. {kept}"
            ) from error
        self._kept.add(checkpoint)
        self.follow()
        if time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_PICTURES:  # in case the run is killed
            self._draw()
        return self.folder.checkpoint_path(checkpoint.step)

    @_in_locked_folder
    def note_choices(self, choices: dict[str, Any]) -> None:
        assert self._description
        self._description.resolved |= choices
        self.describe(self._description)

    @_in_locked_folder
    def set_aside_after(self, step: int) -> int:
        """Takes the later checkpoints out of the run, and gives the step of the latest that is left, or 0."""
        with durable.writing(self.folder.path / run_folder.CHECKPOINTS):
            self._rename_after(step, "untrusted")
        self._kept.read()
        return max(self.folder.checkpoint_paths(), default=0)

    @_in_locked_folder
    def prune(self, keep: int, checked_step: int | None = None) -> None:
        """Deletes old checkpoints, but none that the run would go back to if the steps since proved wrong."""
        assert self._description
        trusted = [] if checked_step is None else self._kept.standing_at(checked_step)
        for step in self._kept.surplus(keep, [*self._description.pinned, *trusted]):
            self.follow()
            self._kept.delete(step)

    @_in_locked_folder
    def put_back_best(self, model: Model) -> int | None:
        """Loads the weights that the run stands for, unless those are its last, and gives their step."""
        standing = self._kept.standing()
        if not standing or standing.step == max(self.folder.checkpoint_paths()):
            return None
        checkpoint = self.folder.verified(self.folder.checkpoint_path(standing.step))
        run_checkpoint.read_into(checkpoint.path / run_checkpoint.WEIGHTS, model.trainable().arrays)
        return standing.step

    @_in_locked_folder
    def finish(self, report: Report) -> None:
        """Adds the checkpoints and the picture to the report, and stores it."""
        assert self._description
        latest, best = list(self.folder.checkpoint_paths().values())[-1:], self._kept.best()
        report["folder"] = str(self.folder.path)
        report["checkpoint"] = str(latest[0]) if latest else None
        report["best_checkpoint"] = None if best is None else str(self.folder.checkpoint_path(best))
        if standing := self._kept.standing():
            report["model_step"], report["model_val_loss"] = standing.step, standing.notes["val_loss"]
        report["curves"] = None if report["status"] == "restarting" else self._draw()
        self.follow()
        durable.write_json(self.folder.path / run_folder.REPORT, report)
        self._description.status = report["status"]
        self.describe(self._description)

    def _draw(self) -> str | None:
        """Gives the picture's path. No picture is worth a run, so whatever goes wrong is only a notice."""
        path, self._drawn_at = self.folder.path / run_folder.CURVES, time.monotonic()
        try:
            from ane_train.runs.showing.picture import png

            self._curves.refresh()
            if not self._curves.recent:
                return None
            picture = png(self._curves)
            self.follow()
            durable.replace_file(path := self.folder.path / run_folder.CURVES, picture)
        except Exception as error:
            log.warning(f"{path} was not drawn: {error}")
            return None
        return str(path)

    def _rename_after(self, step: int, reason: str) -> None:
        for later, path in self.folder.checkpoint_paths().items():
            if later > step:
                names = (path.with_name(f"{path.name}.{reason}-{n}") for n in itertools.count(1))
                path.rename(next(name for name in names if not name.exists()))

    def _has_steps(self) -> bool:
        metrics, saved = self.folder.path / run_folder.METRICS, self.folder.path / run_folder.CHECKPOINTS
        return (metrics.exists() and metrics.stat().st_size > 0) or (saved.exists() and any(saved.iterdir()))

    def _clear(self, but_for: str = "") -> None:
        for name in set(CONTENTS) - {but_for}:
            path = self.folder.path / name
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
