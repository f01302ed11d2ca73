"""A trainer into a checkpoint and back, and which checkpoints a run keeps."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from ane_train.formats.run.folder import RunFolder, best_step, standing_step
from ane_train.model import Model
from ane_train.runs.recording.metrics import Progress
from ane_train.support.errors import Error
from ane_train.training import Trainer
from ane_train.training.state import TrainerState


def save(
    folder: RunFolder,
    run_id: str,
    trainer: Trainer,
    state: TrainerState,
    progress: Progress,
    stands_for_best: bool,
) -> Checkpoint:
    """Writes a checkpoint. `stands_for_best` says that while it is the last, the run stands for its best."""
    val_loss = progress.val_loss if progress.val_step == trainer.steps_done else None
    path = folder.checkpoint_path(trainer.steps_done)
    notes: dict[str, Any] = {
        "run": {"id": run_id, "path": str(folder.path)},
        "val_loss": val_loss,
        "layout": _layout(trainer.model),
        "trainer": state.values,
        "progress": asdict(progress),
        "stands_for_best": stands_for_best,
    }
    if path.exists():
        # No step was taken since, so the tensors are the same.
        saved = Checkpoint.open(path)
        return saved.with_notes(
            notes | {"val_loss": saved.notes["val_loss"] if val_loss is None else val_loss}
        )
    files = {WEIGHTS: trainer.model.trainable().arrays, OPTIMIZER: state.arrays}
    return Checkpoint.write(path, trainer.steps_done, files, notes)


def restore(trainer: Trainer, folder: RunFolder, checkpoint: Checkpoint) -> Progress:
    """Gives the trainer the weights and the state of a verified checkpoint."""
    run_checkpoint.read_into(checkpoint.path / WEIGHTS, trainer.model.trainable().arrays)
    trainer.model.revision += 1
    if checkpoint.notes.get("layout") != _layout(trainer.model):
        raise Error(f"{checkpoint.path} orders its moments in another way than this model does")
    arrays = folder.state_arrays(checkpoint)
    try:
        trainer.restore(TrainerState(arrays, checkpoint.notes["trainer"]))
        progress = Progress(**checkpoint.notes["progress"])
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{checkpoint.path} holds a state that cannot be restored: {error!r}") from error
    # The user may have deleted the best checkpoint, and the best of the others then takes its place.
    present = {each.step: each for each in folder.checkpoints() if each.step <= checkpoint.step}
    step = best_step(list(present.values()))
    if step is not None and progress.best_step not in present:
        progress.best_step, progress.best_val_loss = step, present[step].notes["val_loss"]
        progress.best_losses = []
    return progress


class Kept:
    """The whole checkpoints of a run, remembered so that saving one does not read all the others."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._checkpoints: dict[int, Checkpoint] = {}

    def read(self) -> None:
        for checkpoint in self._folder.checkpoints():
            if checkpoint.path == self._folder.checkpoint_path(checkpoint.step):
                self.add(checkpoint)

    def add(self, checkpoint: Checkpoint) -> None:
        self._checkpoints[checkpoint.step] = checkpoint

    def best(self) -> int | None:
        """Gives the step with the lowest validation loss."""
        return best_step(self._present())

    def standing(self) -> Checkpoint | None:
        """Gives the checkpoint that the run stands for."""
        present = self._present()
        return self._checkpoints[standing_step(present)] if present else None

    def standing_at(self, step: int) -> list[int]:
        """Gives the steps of the latest and the best checkpoint that the run had at `step`."""
        earlier = [each for each in self._present() if each.step <= step]
        return [each for each in (earlier[-1].step, best_step(earlier)) if each] if earlier else []

    def surplus(self, keep: int, pinned: Collection[int]) -> list[int]:
        """Gives all steps but the best, the pinned and the last `keep`."""
        if len(self._checkpoints) <= keep:
            return []
        present = self._present()
        spared = {best_step(present), *pinned}
        return [each.step for each in present[:-keep] if each.step not in spared]

    def delete(self, step: int) -> None:
        run_checkpoint.delete(self._folder.checkpoint_path(step))
        del self._checkpoints[step]

    def _present(self) -> list[Checkpoint]:
        """Gives those that the user has not deleted, oldest first."""
        steps = (step for step in sorted(self._checkpoints) if self._folder.checkpoint_path(step).exists())
        return [self._checkpoints[step] for step in steps]


def _layout(model: Model) -> str:
    """The moments are stored flat, so they mean something only with the tensors in the same places."""
    spans = [f"{name} {span.start} {span.stop}" for name, span in model.trainable().spans.items()]
    return hashlib.sha256("\n".join(spans).encode()).hexdigest()[:16]
