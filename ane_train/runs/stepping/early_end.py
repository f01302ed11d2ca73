"""Ends a run that an error has cut short, and goes back from steps that were found wrong."""

from __future__ import annotations

import logging
from typing import Protocol

from ane_train.runs.callbacks import Report
from ane_train.runs.recording.folder_lock import LostFolderError
from ane_train.runs.restart import RestartNeeded
from ane_train.runs.stepping.keeper import Keeper
from ane_train.support.errors import (
    CompileBudgetError,
    DeviceError,
    DivergenceError,
    Error,
    RangeError,
    WeightFileError,
)
from ane_train.support.long_phases import Stopped
from ane_train.training.step_check import WrongStepsError

log = logging.getLogger("ane_train")


class Ending(Protocol):
    """What ending a run takes from its loop."""

    has_advanced: bool

    def is_signalled(self) -> bool: ...

    def end(self, status: str, error: str | None = None) -> Report: ...

    def end_as_signalled(self) -> Report: ...


def end_early(run: Ending, keeper: Keeper, error: BaseException) -> Report:
    """Saves what is worth saving, and raises `error`, unless a signal has asked for this very stop."""
    alone = keeper.trainer.ranks.size == 1  # other ranks are somewhere else, and can't be waited for
    status, outcome = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed", error
    keeper.progress.rewind(keeper.trainer.steps_done)
    if isinstance(error, LostFolderError):
        keeper.recorder = None
    if isinstance(error, Stopped):
        keeper.save_if_new()
        return run.end_as_signalled()
    try:
        if isinstance(error, WrongStepsError):
            outcome = _after_wrong_steps(keeper, error)
            status = "restarting" if isinstance(outcome, RestartNeeded) else status
        elif isinstance(error, CompileBudgetError) and alone and keeper.recorder:
            if run.has_advanced:
                keeper.save()
            if run.is_signalled():
                return run.end_as_signalled()
            if run.has_advanced:  # or else a new process would get no further
                status, outcome = "restarting", RestartNeeded(str(error))
        elif isinstance(error, DeviceError | WeightFileError) and alone and keeper.recorder:
            keeper.save_if_new()
            if keeper.saved_step > 0:
                saved = f"The run is saved at step {keeper.saved_step}; --resume goes on from there"
                kind = DeviceError if isinstance(error, DeviceError) else WeightFileError
                outcome = kind(f"{error}\n{saved}")
        # Gradients that are still being added up lie on all ranks, and the others cannot be asked.
        elif (alone or not keeper.trainer.is_accumulating) and not _is_unwanted(run, error):
            keeper.save_if_new()
    except Error as second:
        if isinstance(error, CompileBudgetError):
            outcome = second
        else:
            log.warning(str(second))
    try:
        run.end(status, None if status != "failed" else str(outcome) or type(outcome).__name__)
    except Error as second:
        log.warning(str(second))
    if isinstance(error, DivergenceError | RangeError):
        keeper.spare_the_model()
    if outcome is error:
        raise error
    raise outcome from error


def _after_wrong_steps(keeper: Keeper, error: WrongStepsError) -> BaseException:
    """Leaves the run at its last checkpoint that can be trusted, and gives the error to end it with."""
    progress = keeper.progress  # The report must not vouch for what was measured since.
    progress.loss = progress.val_loss = progress.best_val_loss = progress.best_step = None
    keeper.put_back_first()
    if not keeper.recorder or not keeper.trainer.steps_done:
        return error
    keeper.note_fallback(keeper.recorder)
    step = keeper.recorder.set_aside_after(error.checked_step)
    where = f"goes back to its checkpoint of step {step}" if step else "goes back to its start"
    message = f"{error}\nThe run {where}"
    if not error.is_mended:
        how = f"--resume {error.gpu_flags}" if error.gpu_flags else "on another Mac, --resume"
        return DeviceError(f"{message}; {how} goes on from there")
    log.warning(message)
    return RestartNeeded(f"{message}; resume it to go on")


def _is_unwanted(run: Ending, error: BaseException) -> bool:
    """Tells whether a checkpoint would hold diverged weights, or hold up a second Ctrl-C."""
    impatient = isinstance(error, KeyboardInterrupt) and run.is_signalled()
    return impatient or isinstance(error, DivergenceError)
