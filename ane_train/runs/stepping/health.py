"""Signs that a run is going wrong: divergence and slowdown."""

from __future__ import annotations

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable

import numpy as np

from ane_train.options import Options
from ane_train.runs.recording.metrics import Progress
from ane_train.support.errors import DivergenceError
from ane_train.training.objectives import Objective
from ane_train.training.state import StepReport

log = logging.getLogger("ane_train")

DIVERGED_RATIO = 1.5
DIVERGED_STEPS = 10
NEUTRAL_CEILING, NEUTRAL_LARGEST = 3, 10
"""In multiples of an objective's neutral loss: too high a running mean, and the most that a step adds."""
MEMORY = 0.95
"""The share of that mean which each step keeps."""
CLEARLY_WORSE = 0.5
"""A cross-entropy that has risen by this much, and by a quarter too, is no noise."""
END_BATCHES = 8
SLOWDOWN_RATIO = 2.5
SLOWDOWN_WINDOW_STEPS = 30

Means = dict[str, float]


class DivergenceWatch:
    """Raises DivergenceError when a run's losses show that it cannot go on, or has ended in ruins."""

    def __init__(self, progress: Progress, objective: Objective, options: Options, vocab_size: int) -> None:
        self._progress, self._objective, self._options = progress, objective, options
        self._uniform_loss = objective.guessing_loss or math.log(vocab_size)

    def check_step(self, step: StepReport) -> None:
        """Counts the steps in a row whose loss is far above both a uniform guess's and the run's first."""
        progress, neutral = self._progress, self._objective.neutral_loss
        cross_entropy = {"loss": step.loss, **step.metrics}[self._objective.cross_entropy]
        if progress.first_loss is None and math.isfinite(cross_entropy):
            progress.first_loss = cross_entropy
        is_high = not cross_entropy <= self._ceiling()
        if neutral is not None:
            # A wrecked model still ranks half of the pairs right, and a sound one misses some by far.
            recent = neutral if progress.recent_loss is None else progress.recent_loss
            progress.recent_loss = MEMORY * recent + (1 - MEMORY) * min(NEUTRAL_LARGEST * neutral, step.loss)
        progress.diverging_steps = (
            progress.diverging_steps + 1 if is_high or self._is_high_on_average() else 0
        )
        if problem := self._divergence(step):
            raise DivergenceError.at(step.step, problem, self._options.lr)

    def check_end(
        self, step: int, val_loss: float | None, score_first: Callable[[int], Means | None]
    ) -> None:
        """Fails a run whose last weights do worse on its own first batches than its first weights did.

        Overfitting raises the validation loss too, but never that one. `score_first` gives the last weights'
        means on the batches of so many steps, if those can be had again.
        """
        first, first_val = self._progress.first_loss, self._progress.initial_val_loss
        if first is None or (val_loss is not None and first_val is not None and val_loss <= first_val):
            return
        # The first batch has a loss to compare with, and the others keep its luck from deciding.
        if not (means := score_first(1)) or not self._is_wrecked(means, first):
            return
        means, before = score_first(min(step, END_BATCHES)), max(first, first_val or 0.0)
        if means and self._is_wrecked(means, before):
            loss = means[self._objective.cross_entropy]
            is_cross_entropy = self._objective.has_perplexity and not self._objective.guessing_loss
            name = "cross-entropy" if is_cross_entropy else "loss"
            problem = f"the {name} of its own training data has gone from {before:.4g} to {loss:.4g}"
            raise DivergenceError.at(step, problem, self._options.lr)

    def check_weights(self, step: int, weights: np.ndarray) -> None:
        """Refuses to save weights that fp16 cannot hold, which no loss need have shown yet."""
        peak = float(np.maximum(weights.max(), -weights.min()))
        if not peak <= float(np.finfo(np.float16).max):
            problem = f"the weights have grown to {peak:.3g}, which fp16 cannot hold"
            raise DivergenceError.at(step, problem, self._options.lr)

    def _is_wrecked(self, means: Means, before: float) -> bool:
        loss, neutral = means[self._objective.cross_entropy], self._objective.neutral_loss
        if neutral is None:
            return not loss <= before + max(CLEARLY_WORSE, before / 4)
        # Its replies may well become less likely, but not less so than noise.
        return not loss <= self._ceiling() or means["loss"] > NEUTRAL_CEILING * neutral

    def _ceiling(self) -> float:
        return DIVERGED_RATIO * max(self._uniform_loss, self._progress.first_loss or 0.0)

    def _is_high_on_average(self) -> bool:
        neutral, recent = self._objective.neutral_loss, self._progress.recent_loss
        return neutral is not None and recent is not None and recent > NEUTRAL_CEILING * neutral

    def _divergence(self, step: StepReport) -> str | None:
        """Says what shows that training has diverged, if anything does."""
        progress, steps = self._progress, self._progress.diverging_steps
        if step.scale_at_floor:
            return "the gradients overflow fp16 even at the lowest loss scale"
        if progress.loss is None and (step.step == self._options.steps or steps >= DIVERGED_STEPS):
            return "the loss is not finite"
        if steps < DIVERGED_STEPS:
            return None
        if self._is_high_on_average():
            recent, neutral = progress.recent_loss, self._objective.neutral_loss
            return (
                f"the loss has risen to {recent:.3g} or more on average, far above its first, {neutral:.3g}"
            )
        if self._objective.takes_pairs:
            return f"for {steps} steps the chosen replies have been less likely than noise"
        loss, first = progress.loss, progress.first_loss
        return f"the loss is {loss:.4g}, and has been far above the first ({first:.4g}) for {steps} steps"


class SlowdownWatch:
    """Compares the median time of recent updates with the best median so far, and warns once a spell."""

    def __init__(self, accum: int) -> None:
        self._accum = accum
        self._step_seconds: list[float] = []
        self._recent: deque[float] = deque(maxlen=max(3, SLOWDOWN_WINDOW_STEPS // accum))
        self._best = math.inf
        self._warned = False

    def observe(self, step: int, seconds: float) -> None:
        self._step_seconds.append(seconds)
        if len(self._step_seconds) < self._accum:
            return
        self._recent.append(statistics.fmean(self._step_seconds))
        self._step_seconds.clear()
        if len(self._recent) != self._recent.maxlen:
            return
        typical = statistics.median(self._recent)
        self._best = min(self._best, typical)
        if typical > SLOWDOWN_RATIO * self._best > 0 and not self._warned:
            self._warned = True
            log.warning(
                f"slowdown at step {step}: a step takes {typical * 1e3:,.0f} ms, {typical / self._best:.1f} "
                "times as long as earlier; look for heat, low power mode, swapping or another busy program"
            )
        elif typical < 1.25 * self._best:
            self._warned = False
