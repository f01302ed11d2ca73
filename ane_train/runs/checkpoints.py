"""A trainer into a checkpoint and back, and which checkpoints a run keeps."""

from __future__ import annotations

import hashlib
from typing import Any

from ane_train.errors import Error
from ane_train.formats import run_checkpoint
from ane_train.formats.run_checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from ane_train.formats.run_folder import RunFolder
from ane_train.formats.stored_state import PROGRESS
from ane_train.model import Model
from ane_train.runs.metrics import Progress
from ane_train.runs.trainer import Trainer, TrainerState


def save(
    folder: RunFolder,
    run_id: str,
    trainer: Trainer,
    state: TrainerState,
    progress: Progress,
    val_loss: float | None,
) -> Checkpoint:
    """`val_loss` is that of these very weights, if it is known."""
    path = folder.checkpoint_path(trainer.steps_done)
    notes: dict[str, Any] = {
        "run": {"id": run_id, "path": str(folder.path)},
        "val_loss": val_loss,
        "layout": _layout(trainer.model),
        "trainer": state.values,
        "progress": PROGRESS.store(progress),
    }
    if path.exists():
        # No step was taken since, so the tensors are the same.
        saved = Checkpoint.open(path)
        return saved.with_notes(
            notes | {"val_loss": saved.notes["val_loss"] if val_loss is None else val_loss}
        )
    files = {WEIGHTS: trainer.model.trainable().arrays, OPTIMIZER: state.arrays}
    return Checkpoint.write(path, trainer.steps_done, files, notes)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> Progress:
    """Gives the trainer the weights and the state of a verified checkpoint."""
    run_checkpoint.read_into(checkpoint.path / WEIGHTS, trainer.model.trainable().arrays)
    trainer.model.revision += 1
    if checkpoint.notes.get("layout") != _layout(trainer.model):
        raise Error(f"{checkpoint.path} orders its moments in another way than this model does")
    arrays = run_checkpoint.map_tensors(checkpoint.path / OPTIMIZER)
    try:
        trainer.restore(TrainerState(arrays, checkpoint.notes["trainer"]))
        return Progress(**PROGRESS.load(checkpoint.notes["progress"]))
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{checkpoint.path} holds a state that cannot be restored: {error!r}") from error


class Kept:
    """The whole checkpoints of a run, remembered so that saving one does not read all the others."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._val_losses: dict[int, float | None] = {}

    def read(self) -> None:
        for checkpoint in self._folder.checkpoints():
            if checkpoint.path == self._folder.checkpoint_path(checkpoint.step):
                self.add(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        self._val_losses[checkpoint.step] = checkpoint.notes["val_loss"]

    def best(self) -> int | None:
        """The step with the lowest validation loss."""
        validated = sorted((loss, step) for step, loss in self._val_losses.items() if loss is not None)
        return next((step for _, step in validated if self._exists(step)), None)

    def surplus(self, keep: int) -> list[int]:
        """All steps but the best and the last `keep`. Those that the user has deleted do not count."""
        if len(self._val_losses) <= keep:
            return []
        best = self.best()
        return [step for step in sorted(filter(self._exists, self._val_losses))[:-keep] if step != best]

    def delete(self, step: int) -> None:
        run_checkpoint.delete(self._folder.checkpoint_path(step))
        del self._val_losses[step]

    def _exists(self, step: int) -> bool:
        return self._folder.checkpoint_path(step).exists()


def _layout(model: Model) -> str:
    """The moments are stored flat, so they mean something only with the tensors in the same places."""
    spans = [f"{name} {span.start} {span.stop}" for name, span in model.trainable().spans.items()]
    return hashlib.sha256("\n".join(spans).encode()).hexdigest()[:16]
