"""Follows which validation was the best, and keeps its weights for a run that has no folder."""

from __future__ import annotations

import tempfile
import weakref

import numpy as np

from ane_train.model import Model
from ane_train.runs.recording.metrics import Progress
from ane_train.support.errors import Error
from ane_train.support.noise import standard_error_of_total
from ane_train.training.losses import Score

LARGEST_TIE = 0.1
"""A few examples are so noisy that they would tie with any loss."""


def note_validation(progress: Progress, step: int, score: Score) -> None:
    """Compares the validation after a step with the best so far."""
    loss, losses = score.means["loss"], [total for total, _ in score.by_example]
    # After a resume with another --eval-batches, the earlier losses are of other examples.
    is_comparable = progress.best_tokens in (None, score.targets)
    best = progress.best_val_loss if is_comparable else None
    progress.stale_validations = 0 if best is None or loss < best else progress.stale_validations + 1
    if best is None or loss <= best:
        progress.best_val_loss, progress.best_step = loss, step
        progress.best_losses, progress.best_tokens = losses, score.targets
        progress.tied_step, progress.best_metrics = step, score.means
    elif len(losses) == len(progress.best_losses) and _is_within_noise(score, progress.best_losses):
        progress.tied_step = step


def _is_within_noise(score: Score, best_losses: list[float]) -> bool:
    """Tells whether a loss is above the best by at most one standard error, paired by example."""
    losses, counts = np.array(score.by_example).T
    if len(losses) < 2:
        return False
    rises = losses - best_losses
    rise = rises.sum() / counts.sum()
    return bool(rise <= min(LARGEST_TIE, standard_error_of_total(rises, counts) / counts.sum()))


def chosen_step(progress: Progress, last_step: int) -> int:
    """Gives the best step, or the last where the two tie, as that has had the whole schedule."""
    if progress.best_step is None or progress.tied_step == last_step:
        return last_step
    return progress.best_step


class SpareWeights:
    """Keeps one copy of the trained weights in a file with no name, so that it takes no memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as this object)
        weakref.finalize(self, self._file.close)

    def keep(self, model: Model) -> None:
        try:
            self._file.seek(0)
            self._file.write(model.trainable().buffer.data)
            self._file.flush()
        except OSError as error:
            raise Error(
                f"cannot keep a copy of the weights in {tempfile.gettempdir()}: {error.strerror}; "
                "free space, or set TMPDIR to another folder"
            ) from None

    def put_back(self, model: Model) -> None:
        self._file.seek(0)
        self._file.readinto(model.trainable().buffer.data)
