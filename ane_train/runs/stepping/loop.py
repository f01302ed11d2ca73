"""The training loop: steps, validation, samples, checkpoints, and when to stop."""

from __future__ import annotations

import logging
import signal
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from ane_train.data import Dataset
from ane_train.options import Options
from ane_train.runs.callbacks import ENDS, Callback, Record, Report, RunInfo
from ane_train.runs.process import StopSignals, staying_awake
from ane_train.runs.recording.metrics import Progress, finite
from ane_train.runs.recording.recorder import Recorder
from ane_train.runs.recording.totals import RunTotals
from ane_train.runs.restart import RestartNeeded, Timing
from ane_train.runs.settings import length
from ane_train.runs.stepping import best, health
from ane_train.runs.stepping.comparison import Question
from ane_train.runs.stepping.early_end import end_early
from ane_train.runs.stepping.feeds import feed_for
from ane_train.runs.stepping.keeper import Keeper
from ane_train.runs.stepping.validation import mixed_score
from ane_train.support.errors import (
    DivergenceError,
    Error,
)
from ane_train.support.long_phases import Stopped, stopping_when
from ane_train.training import Trainer
from ane_train.training.losses import Score

log = logging.getLogger("ane_train")

# When ranks disagree, or several reasons hold, the later one wins.
STOPS = ("", "stopped", "time_limit", "patience", "spent", "interrupted", "terminated")

SUSPICIOUS_RISE = 1.03
"""A validation loss that has risen so much may come from wrong kernels, so the GPU checks them at once."""


class Loop:
    """Takes a trainer to its last step. `recorder` is None with no run folder, and on all ranks but 0."""

    question: Question | None = None
    """It is answered before the first step, and by the model that is handed back."""
    may_go_on = False
    """Whether the trainer outlives the run, so that one which stops early must keep its last weights."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        dataset: Dataset,
        progress: Progress,
        timing: Timing,
        recorder: Recorder | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.trainer, self.dataset, self.progress = trainer, dataset, progress
        self.options = options
        self.timing = timing
        self.callbacks = list(callbacks) if trainer.ranks.rank == 0 else []
        self._comparison: dict[str, Any] | None = None
        self._feed = feed_for(trainer, dataset, options)
        self._totals = RunTotals(trainer, options, self._feed, progress, timing)
        self._signals = StopSignals()
        self._slowdown = health.SlowdownWatch(options.accum)
        objective, vocab_size = trainer.objective(dataset.paired), trainer.model.config.vocab_size
        self._divergence = health.DivergenceWatch(progress, objective, options, vocab_size)
        self._validation_batches = length.validation_batches(options, dataset)
        self._stop = ""
        """Why the run is to stop early: one of STOPS."""
        self.keeper = Keeper(
            trainer, options, progress, recorder, self._totals, self._divergence, self.callbacks
        )
        self.has_advanced = self._is_spent = False

    @property
    def recorder(self) -> Recorder | None:
        return self.keeper.recorder

    def run(self) -> Report:
        try:
            with self._signals, staying_awake(), closing(self._totals):
                try:
                    # Ranks can only stop where they agree to.
                    with stopping_when(lambda: self.is_signalled() and self.trainer.ranks.size == 1):
                        status = self._train()
                except BaseException as error:
                    return end_early(self, self.keeper, error)
                return self.end(status)
        except RestartNeeded as needed:
            needed.folder = str(self.recorder.folder.path) if self.recorder else ""
            if self._signals.received is not None:  # it came at the last moment, and a restart would lose it
                signal.raise_signal(self._signals.received)
            raise

    def _train(self) -> str:
        """Gives the run's status."""
        trainer, progress, question = self.trainer, self.progress, self.question
        self._start_callbacks()
        if trainer.steps_done == 0:
            with suppress(Stopped):
                self._measure_untrained()
        if self._is_out_of_patience():  # The user has resumed it all the same.
            progress.stale_validations = 0
        self._agree_on_stop(timed=False)
        if progress.unwritten:
            self._finish_step(progress.unwritten)
            self.keeper.save_if_new()
        while not self._stop and trainer.steps_done < self.options.steps:
            self._finish_step(self._take_step())
        self.keeper.save_if_new()
        is_done = trainer.steps_done >= self.options.steps and not progress.unwritten
        if self.keeper.keeps_best and (is_done or self._stop in ENDS or not self.may_go_on):
            self.keeper.put_back_best()
        if question and self._stop not in ("interrupted", "terminated"):
            with suppress(Stopped):
                self._comparison = question.to_json(progress.first_answer, self._answer(question))
        self._agree_on_stop(timed=False)
        return "finished" if is_done and self._stop != "terminated" else self._stop

    def _start_callbacks(self) -> None:
        trainer, folder = self.trainer, self.recorder.folder.path if self.recorder else None
        names = trainer.model.name, trainer.units, self.dataset.description
        info = RunInfo(self.options, *names, folder, trainer.steps_done, self.timing.restarted)
        # If one refuses to start, those after it must not hear of the end.
        waiting = self.callbacks.copy()
        self.callbacks.clear()  # The keeper has the same list.
        for callback in waiting:
            self.callbacks.append(callback)
            callback.on_start(info)

    def _measure_untrained(self) -> None:
        if self.progress.initial_val_loss is None:
            self.progress.initial_val_loss = self._validate()
            self._sample(0)
        if self.question and not self.is_signalled():
            self.progress.first_answer = self._answer(self.question)

    def _take_step(self) -> Record:
        trainer, totals = self.trainer, self._totals
        seconds = totals.lap("logging")
        before = dict(trainer.phase_seconds)
        content = self._feed.take_step()
        inside = {phase: total - before.get(phase, 0.0) for phase, total in trainer.phase_seconds.items()}
        last = trainer.last
        assert last
        seconds = totals.own_seconds(last, seconds + totals.lap("other", inside))
        record = self.progress.unwritten = totals.count_step(last, seconds, content)
        self.has_advanced = True
        self._slowdown.observe(last.step, seconds)
        try:
            self._divergence.check_step(last)
            self._is_spent = self._feed.is_spent()
        except Error:
            self._write(record)
            raise
        return record

    def _finish_step(self, record: Record) -> None:
        self._agree_on_stop()
        try:
            self._validate_and_save(record)
        except Stopped:
            self._write(record)
            self.progress.unwritten = record  # a resumed run does what is left, and writes the line anew
        # Validating and saving take time, in which a callback or a signal may have asked to stop.
        self._agree_on_stop(timed=False)

    def _validate_and_save(self, record: Record) -> None:
        """Does what follows a step. After a restart in the middle of it, nothing is done twice."""
        step, options, progress = record["step"], self.options, self.progress
        ending = step == options.steps or self._stop in ("stopped", "time_limit", "spent")
        if ending or _is_due(step, options.eval_every):
            if "val_loss" not in record and (val_loss := self._validate()) is not None:
                record |= {"val_loss": val_loss, **progress.val_metrics}
            elif progress.val_step == 0 and "val_loss" in record:  # No update has changed the weights.
                progress.val_step = progress.best_step = progress.tied_step = step
                progress.best_val_loss = record["val_loss"]
                self.keeper.keep_if_best(step)
            self._sample(step)
        if ending or self._is_out_of_patience():
            self._check_steps(step)
            self._check_end(step, record)
        self._write(record)
        is_best = progress.best_step == step and (self.keeper.keeps_best or options.save_every)
        # While the loss is far too high, new checkpoints must not push the good ones out.
        if is_best or (_is_due(step, options.save_every) and not progress.diverging_steps):
            self.keeper.save()

    def _check_steps(self, step: int) -> None:
        if self.trainer.checked_step is not None and (batch := self._feed.batch_to_check(step)):
            with self._totals.phase("check"):
                self.trainer.check_steps(batch)

    def _check_end(self, step: int, record: Record) -> None:
        """Fails a run whose last updates have wrecked the weights too late for the steps' losses to tell."""
        try:
            self._divergence.check_end(step, record.get("val_loss"), self._score_first_steps)
        except DivergenceError:
            self._write(record)
            raise

    def _score_first_steps(self, steps: int) -> dict[str, float] | None:
        with self._totals.phase("validation"):
            return self._feed.first_steps_means(steps, self.is_signalled)

    def _write(self, record: Record) -> None:
        is_news = "elapsed_s" not in record
        record |= self._totals.running_totals()
        if self.recorder:
            self.recorder.record(record)
        self.progress.unwritten, self.has_advanced = None, True
        if is_news:
            self._tell("on_step", record)

    def _validate(self) -> float | None:
        if not self._validation_batches:
            return None
        progress, step = self.progress, self.trainer.steps_done
        scores = self._score_held_out()
        score = mixed_score(self.dataset.validation, scores)
        means = score.means
        if (measured := finite(means.pop("loss"))) is None:
            log.warning(f"the validation loss at step {step} is not finite")
            return None
        if progress.val_loss is not None and measured > SUSPICIOUS_RISE * (progress.val_loss + 0.1):
            self._check_steps(step)
        progress.val_loss, progress.val_step, self.has_advanced = measured, step, True
        progress.val_metrics = {f"val_{name}": finite(value) for name, value in means.items()}
        progress.val_examples, progress.val_tokens = score.examples, score.targets
        if score.replies:
            progress.val_metrics["val_replies"] = score.replies
            if self.recorder:
                self.recorder.sample(step, score.replies[0]["prompt"], score.replies[0]["reply"])
        if "reward" in means and not step:
            progress.initial_metrics["initial_val_reward"] = means["reward"]
        if step:
            best.note_validation(progress, step, score)
            self.keeper.keep_if_best(step)
        self._tell("on_evaluation", step, measured)
        if self.dataset.is_mixed:
            self._note_source_losses(step, scores)
        return measured

    def _score_held_out(self) -> list[Score]:
        with self._totals.phase("validation"):
            return self._feed.held_out_scores(self.is_signalled)

    def _note_source_losses(self, step: int, scores: list[Score]) -> None:
        sources = zip(self.dataset.validation, scores, strict=True)
        losses = {source.name: score.means["loss"] for source, score in sources}
        self.progress.val_metrics |= {f"val_loss/{name}": loss for name, loss in losses.items()}
        if not step:
            self.progress.initial_metrics |= {f"initial_val_loss/{name}": x for name, x in losses.items()}
        self._tell("on_source_losses", step, losses)

    def _is_out_of_patience(self) -> bool:
        return self.options.patience is not None and self.progress.stale_validations >= self.options.patience

    def _sample(self, step: int) -> None:
        prompt = self.options.sample_prompt
        if (
            prompt is None
            or not self.options.sample_tokens
            or self.trainer.ranks.rank != 0
            or self.is_signalled()
        ):
            return
        with self._totals.phase("sample"):
            text = self.trainer.sample(prompt, self.options.sample_tokens)
            if self.recorder:
                self.recorder.sample(step, prompt, text)
        self._tell("on_sample", step, text)

    def _answer(self, question: Question) -> str:
        ids = question.exchange.prompt_ids
        room = self.trainer.model.config.max_position_embeddings - len(ids)
        with self._totals.phase("sample"):
            return self.trainer.sample(ids, min(room, self.options.sample_tokens))

    def is_signalled(self) -> bool:
        return self._signals.received is not None

    def _agree_on_stop(self, timed: bool = True) -> None:
        """Gives every rank the same `_stop`. One that was agreed on stays."""
        limit, received = self.options.max_time, self._signals.received
        reasons = {
            "stopped": any(callback.should_stop for callback in self.callbacks),
            "time_limit": timed and limit is not None and self.timing.clock() - self.timing.began >= limit,
            "patience": self._is_out_of_patience(),
            "spent": self._is_spent,
            "interrupted": received == signal.SIGINT,
            "terminated": received is not None and received != signal.SIGINT,
        }
        own = max(map(STOPS.index, [self._stop, *filter(reasons.get, reasons)]))
        self._stop = STOPS[int(self.trainer.ranks.largest(own)[0])]

    def end_as_signalled(self) -> Report:
        self._agree_on_stop(timed=False)
        return self.end(self._stop)

    def end(self, status: str, error: str | None = None) -> Report:
        report = self._totals.report(status, error)
        progress, handed_back = self.progress, self.keeper.handed_back_step
        report["keeps_best"] = self.keeper.keeps_best
        report["model_step"] = handed_back or report["step"]
        if handed_back:
            report["model_val_loss"] = progress.best_val_loss
        else:
            report["model_val_loss"] = progress.val_loss if progress.val_step == report["step"] else None
        if report["beats_base"] is False and status in ENDS:
            name, sign = ("held-out reward", -1) if "val_reward" in report else ("validation loss", 1)
            first, best_since = (sign * report[key] + 0.0 for key in ("initial_val_loss", "best_val_loss"))
            log.warning(
                f"no checkpoint beats the model that the run began with: its {name} was {first:.4f}, and the "
                f"best since is {best_since:.4f}"
            )
        if self._comparison:
            report["comparison"] = self._comparison
        try:
            if self.recorder:
                self.recorder.finish(report)
        finally:
            self._tell("on_end", report)
        return report

    def _tell(self, event: str, *details: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*details)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
