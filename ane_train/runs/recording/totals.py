"""Counts a run's time, tokens and energy, and writes them up as its records and its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ane_train.options import Options
from ane_train.runs.callbacks import Record, Report
from ane_train.runs.recording.energy import EnergyTotals
from ane_train.runs.recording.gpu_gain import modelled_gpu_gain
from ane_train.runs.recording.metrics import Content, Progress, finite, rate, rates
from ane_train.runs.restart import Timing
from ane_train.runs.stepping.feeds import Feed
from ane_train.training import Trainer
from ane_train.training.state import StepReport

REPORT_VERSION = 3


class RunTotals:
    """Adds to the totals in `progress`. Every second belongs to just one phase."""

    def __init__(
        self, trainer: Trainer, options: Options, feed: Feed, progress: Progress, timing: Timing
    ) -> None:
        import psutil  # Not sooner, so that a refusal does not wait for it.

        self._trainer, self._options = trainer, options
        self._progress, self._timing = progress, timing
        self._process = psutil.Process()
        self._lap_start = timing.counted
        self._seconds_ahead = 0.0
        if trainer.steps_done and not progress.target_tokens:
            progress.count_earlier([feed.content(done) for done in range(trainer.steps_done)])
        self.lap("setup", {"compile": self._compile_seconds()})
        progress.restarts += timing.restarted
        self._energy = EnergyTotals(progress, trainer.ranks.size)

    def lap(self, phase: str, parts: dict[str, float] | None = None) -> float:
        """Books the time since the last lap, and gives it: `parts` to their phases, the rest to `phase`."""
        now = self._timing.clock()
        seconds, self._lap_start = now - self._lap_start, now
        parts = parts or {}
        for name, part in parts.items():
            self._progress.spend(name, part)
        self._progress.spend(phase, max(0.0, seconds - sum(parts.values())))
        self._progress.elapsed_s += seconds
        return seconds

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        """Books the block's time to `phase`, but for its compiling."""
        self.lap("logging")
        before = self._compile_seconds()
        try:
            yield
        finally:
            self.lap(phase, {"compile": self._compile_seconds() - before})

    def own_seconds(self, step: StepReport, seconds: float) -> float:
        """A step's part of the time. Steps that share their dispatches share that too."""
        own = (seconds + self._seconds_ahead) / (1 + step.ahead)
        self._seconds_ahead = own * step.ahead
        return own

    def count_step(self, step: StepReport, seconds: float, content: Content) -> Record:
        """Gives the step's record, which `running_totals` completes."""
        progress = self._progress
        record: Record = {
            "step": step.step,
            "loss": finite(step.loss),
            **{name: finite(value) for name, value in step.metrics.items()},
            "lr": float(step.lr),
            **progress.count_step(step.step, int(step.tokens), seconds, content, self._options.accum),
            "loss_scale": float(step.loss_scale),
        }
        if step.grad_norm is not None:
            record["grad_norm"] = finite(step.grad_norm)
        if step.step == 1 and progress.initial_val_loss is not None:
            record |= {"initial_val_loss": progress.initial_val_loss, **progress.initial_metrics}
            if not step.updated:
                record |= {"val_loss": progress.initial_val_loss, **progress.val_metrics}
        progress.loss = record["loss"]
        return record

    def running_totals(self) -> Record:
        return self._totals() | {"memory_bytes": self._process.memory_info().rss} | self._energy.for_record()

    def settle(self) -> None:
        """Before a checkpoint stores the totals. A restarted process counts on from here."""
        self._timing.counted = self._lap_start
        self._energy.settle()

    def report(self, status: str, error: str | None) -> Report:
        trainer, progress, totals = self._trainer, self._progress, self._totals()
        first, best = progress.initial_val_loss, progress.best_val_loss
        return {
            "version": REPORT_VERSION,
            "status": status,
            "error": error,
            "device": trainer.units,
            "step": trainer.steps_done,
            "steps": self._options.steps,
            "loss": progress.loss,
            "initial_val_loss": progress.initial_val_loss,
            **progress.initial_metrics,
            "val_loss": progress.val_loss,
            **progress.val_metrics,
            "val_step": progress.val_step,
            "val_examples": progress.val_examples,
            "val_tokens": progress.val_tokens,
            "best_val_loss": progress.best_val_loss,
            "best_step": progress.best_step,
            **self._of_pooled_head(),
            "beats_base": None if best is None or first is None else best < first,
            **totals,
            **rates(progress.tokens, progress.training_s, progress.examples, progress.target_tokens),
            "overall_tokens_per_s": rate(progress.tokens, progress.elapsed_s),
            "compiles": trainer.counters.compiles,
            "modelled_gpu_gain": modelled_gpu_gain(trainer, progress),
            **self._energy.for_report(),
        }

    def close(self) -> None:
        self._energy.close()

    def _of_pooled_head(self) -> Report:
        if not (pooling := self._trainer.model.config.pooling):
            return {}
        best = {f"best_val_{name}": value for name, value in self._progress.best_metrics.items()}
        return best | {"answer": pooling.answer}

    def _totals(self) -> Record:
        """Those that a record and the report both hold, up to now."""
        self.lap("logging")
        progress = self._progress
        return {
            "skipped_updates": self._trainer.skipped_updates,
            "restarts": progress.restarts,
            "tokens": progress.tokens,
            "examples": progress.examples,
            "target_tokens": progress.target_tokens,
            "updates": self._trainer.updates,
            "elapsed_s": round(progress.elapsed_s, 6),
            "phase_seconds": {
                name: round(spent, 6) for name, spent in progress.phase_seconds.items() if spent
            },
        }

    def _compile_seconds(self) -> float:
        return self._trainer.phase_seconds.get("compile", 0.0)
