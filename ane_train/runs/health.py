"""Signs that a run is going wrong: divergence and slowdown."""

from __future__ import annotations

import logging
import math
import statistics
from collections import deque

import numpy as np

from ane_train.errors import Error
from ane_train.options import Options
from ane_train.runs.metrics import Progress
from ane_train.runs.trainer import StepReport

log = logging.getLogger("ane_train")

DIVERGED_RATIO = 1.5
DIVERGED_STEPS = 10
DPO_CEILING = 3 * math.log(2)
"""Three times the loss of a model that prefers neither reply."""
DPO_LARGEST, DPO_MEMORY = 10 * math.log(2), 0.95
"""The most that a step adds to the running mean, and the share of that mean which each step keeps."""
SLOWDOWN_RATIO = 2.5
SLOWDOWN_WINDOW_STEPS = 30


class DivergenceError(Error):
    """Training cannot go on usefully. The weights that show it are not saved."""


def check_step(progress: Progress, step: StepReport, options: Options, vocab_size: int) -> None:
    """Takes note of a step's loss, and raises DivergenceError if the run cannot go on."""
    if options.loss == "dpo":
        _note_dpo_loss(progress, step.loss, step.metrics["chosen_loss"], vocab_size)
    else:
        _note_loss(progress, step.loss, vocab_size)
    if problem := _divergence(progress, step, is_last=step.step == options.steps):
        raise diverged(step.step, problem, options.lr)


def _note_loss(progress: Progress, loss: float, vocab_size: int) -> None:
    """Counts the steps in a row whose loss is far above both a uniform guess's and the run's first."""
    if progress.first_loss is None and math.isfinite(loss):
        progress.first_loss = loss
    ceiling = _ceiling(progress.first_loss, vocab_size)
    progress.diverging_steps = 0 if loss <= ceiling else progress.diverging_steps + 1


def _note_dpo_loss(progress: Progress, loss: float, chosen_loss: float, vocab_size: int) -> None:
    """A wrecked model still ranks half of the pairs right, with no loss, and a sound one misses some by far.

    So a step counts if the loss is high on average, or if `_note_loss` counts the chosen replies' own.
    """
    before = progress.diverging_steps
    _note_loss(progress, chosen_loss, vocab_size)
    recent = math.log(2) if progress.recent_dpo_loss is None else progress.recent_dpo_loss
    progress.recent_dpo_loss = DPO_MEMORY * recent + (1 - DPO_MEMORY) * min(DPO_LARGEST, loss)
    if progress.recent_dpo_loss > DPO_CEILING:
        progress.diverging_steps = before + 1


def note_last_validation(progress: Progress, val_loss: float, vocab_size: int, lr: float) -> None:
    """The last updates may wreck the weights too late for `check_step` to see it."""
    if (first := progress.initial_val_loss) is None:
        return
    is_dpo = progress.recent_dpo_loss is not None
    if val_loss > (max(DPO_CEILING, DIVERGED_RATIO * first) if is_dpo else _ceiling(first, vocab_size)):
        log.warning(
            f"the validation loss ends at {val_loss:.4g}, far above the first ({first:.4g}): training has "
            f"diverged. Try a lower --lr (it is {lr:g}) or a longer --warmup in a new run"
        )


def _ceiling(first_loss: float | None, vocab_size: int) -> float:
    return DIVERGED_RATIO * max(math.log(vocab_size), first_loss or 0.0)


def _divergence(progress: Progress, step: StepReport, is_last: bool) -> str | None:
    """What shows that training has diverged, if anything does."""
    steps, recent = progress.diverging_steps, progress.recent_dpo_loss
    if step.scale_at_floor:
        return "the gradients overflow fp16 even at the lowest loss scale"
    if progress.loss is None and (is_last or steps >= DIVERGED_STEPS):
        return "the loss is not finite"
    if steps < DIVERGED_STEPS:
        return None
    if recent is None:
        loss, first = progress.loss, progress.first_loss
        return f"the loss is {loss:.4g}, and has been far above the first ({first:.4g}) for {steps} steps"
    if recent > DPO_CEILING:
        return f"the loss has risen to {recent:.3g} or more on average, far above the 0.693 of no preference"
    return f"for {steps} steps the chosen replies have been less likely than noise"


def check_weights(step: int, weights: np.ndarray, lr: float) -> None:
    """The update that wrecks them may be the last, so that no loss shows it."""
    peak = float(np.maximum(weights.max(), -weights.min()))
    if not peak <= float(np.finfo(np.float16).max):
        raise diverged(step, f"the weights have grown to {peak:.3g}, which fp16 cannot hold", lr)


def diverged(step: int, problem: str, lr: float) -> DivergenceError:
    return DivergenceError(
        f"training diverged at step {step}: {problem}. Try a lower --lr (it is {lr:g}) or a longer --warmup "
        "in a new run; to keep what was learnt, give an earlier checkpoint's folder as its --model"
    )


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
