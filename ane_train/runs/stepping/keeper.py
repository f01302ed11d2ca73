"""Keeps a run's weights: it saves checkpoints, and puts earlier weights back into the model."""

from __future__ import annotations

from collections.abc import Sequence

from ane_train.options import Options
from ane_train.runs.callbacks import Callback
from ane_train.runs.recording.metrics import Progress
from ane_train.runs.recording.recorder import Recorder
from ane_train.runs.recording.totals import RunTotals
from ane_train.runs.stepping import best, health
from ane_train.training import Trainer
from ane_train.training.step_check import FALLBACK_CHOICES


class Keeper:
    """Knows where the last, the best and the first weights are. `callbacks` hear of each checkpoint."""

    keeps_best = False
    """Whether the run stands for its best checkpoint, and not for its last."""
    best_weights: best.SpareWeights | None = None
    """Where the best weights go if there are no checkpoints."""
    first_weights: best.SpareWeights | None = None
    """Those of a model that the caller holds, to go back to if training ruins it."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        progress: Progress,
        recorder: Recorder | None,
        totals: RunTotals,
        divergence: health.DivergenceWatch,
        callbacks: Sequence[Callback],
    ) -> None:
        self.trainer, self.options, self.progress, self.recorder = trainer, options, progress, recorder
        self._totals, self._divergence, self._callbacks = totals, divergence, callbacks
        self.saved_step = -1 if progress.unwritten else trainer.steps_done
        self.handed_back_step: int | None = None
        """The step of the weights that were put back into the model, if any were."""
        self._first_choices = trainer.resolved_options

    def save_if_new(self) -> None:
        # A device fault can rewind the trainer to before the latest checkpoint.
        if self.trainer.steps_done > max(self.saved_step, 0):
            self.save()

    def save(self) -> None:
        self._divergence.check_weights(self.trainer.steps_done, self.trainer.model.trainable().buffer)
        step = self.saved_step = self.trainer.steps_done
        state = self.trainer.state(copy=False)
        if self.recorder:
            with self._totals.phase("checkpoint"):
                self._totals.settle()
                stands_for_best = self.keeps_best and best.chosen_step(self.progress, step) != step
                self.note_fallback(self.recorder)
                path = self.recorder.save(self.trainer, state, self.progress, stands_for_best)
                self.recorder.prune(self.options.keep_checkpoints, self.trainer.checked_step)
            for callback in self._callbacks:
                callback.on_checkpoint(step, path)

    def keep_if_best(self, step: int) -> None:
        if self.best_weights and self.progress.best_step == step:
            self.best_weights.keep(self.trainer.model)

    def put_back_best(self) -> None:
        model, last = self.trainer.model, self.trainer.steps_done
        if self.recorder:
            self.handed_back_step = self.recorder.put_back_best(model)
        elif self.best_weights and (step := best.chosen_step(self.progress, last)) != last:
            self.best_weights.put_back(model)
            self.handed_back_step = step
        if self.handed_back_step is not None:
            model.mark_updated()

    def spare_the_model(self) -> None:
        """Leaves the caller's model at its best after training has ruined it, or else as it was."""
        if not (first_weights := self.first_weights):
            return
        progress, model = self.progress, self.trainer.model
        best_loss, first_loss = progress.best_val_loss, progress.initial_val_loss
        has_gained = best_loss is not None and first_loss is not None and best_loss < first_loss
        (self.best_weights if has_gained and self.best_weights else first_weights).put_back(model)
        model.mark_updated()

    def put_back_first(self) -> None:
        if self.first_weights:
            self.first_weights.put_back(self.trainer.model)
            self.trainer.model.mark_updated()

    def note_fallback(self, recorder: Recorder) -> None:
        """Stores the choices that a check of the steps has changed, so that resuming repeats them."""
        now, before = self.trainer.resolved_options.to_json(), self._first_choices.to_json()
        if changed := {name: now[name] for name in FALLBACK_CHOICES if now[name] != before[name]}:
            recorder.note_choices(changed)
