"""Checks real steps of the Neural Engine, by computing one row's loss and gradient again on the GPU.

The self-test has made-up inputs. Others have met wrong gradients, with no error, only on real ones.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from time import perf_counter

import numpy as np

from ane_train.autotune.fallbacks import fallbacks_for
from ane_train.autotune.gpu_takeover import NO_TAKEOVER, takeover_flags
from ane_train.autotune.job import Job
from ane_train.data import Batch
from ane_train.device import TransientError
from ane_train.gpu import gpu_errors, open_gpu
from ane_train.kernels.choices import as_flags
from ane_train.model import FlatParameters
from ane_train.model.pooling import Pooling
from ane_train.options import Options
from ane_train.runtime.batch import counted, token_weight, trial_weights
from ane_train.runtime.executor import Executor
from ane_train.runtime.pooling import example_places
from ane_train.selftest import SelfTestError
from ane_train.selftest.real_inputs import Replay, WrongDispatch
from ane_train.support import native, shell
from ane_train.support.errors import CompileBudgetError, DeviceError, Error, RangeError

logger = logging.getLogger("ane_train")

SHARE_OF_TIME = 0.02
"""Checks are spaced to take this much of a run. The first and the last are made however short it is."""

# fp16 alone has put single tensors of real models 12% off. The faults that others met were 100% off.
MOST_LOGPROB_ERROR = 0.1
MOST_OUTPUT_ERROR = 0.1
MOST_ERROR = 0.2
MOST_TENSOR_ERROR = 0.5
NEGLIGIBLE = 0.05
"""A tensor's error counts only above this share of the whole gradient's root mean square."""
LEARNT_MISS = 0.05
"""A row whose targets all lack less probability has a gradient so small that fp16 is meant to lose it."""

OFFLOADED_COLUMNS = 256
"""The GPU keeps every branch's input. Where even the weights do not fit, there is room for this many."""

FALLBACK_CHOICES = ("plan", "weights", "activation", "avoid", "dw_share", "classifier_share")
"""What a fallback may change."""


class WrongStepsError(DeviceError):
    """The Neural Engine computes wrongly. The steps after `checked_step` cannot be trusted.

    `gpu_flags` move the work to the GPU. They are None if it cannot take over.
    """

    def __init__(
        self, message: str, checked_step: int = 0, is_mended: bool = False, gpu_flags: str | None = None
    ) -> None:
        super().__init__(message)
        self.checked_step, self.is_mended, self.gpu_flags = checked_step, is_mended, gpu_flags


class StepCheck:
    """`options` are the settled ones of the device's rows. It changes only those that `asked` left open.

    With no `gradients` it checks only the forward pass, and each batch that is scored counts as a step.
    """

    def __init__(
        self,
        job: Job,
        executor: Executor,
        asked: Options,
        options: Options,
        gradients: FlatParameters | None,
        vocabulary: np.ndarray | None,
    ) -> None:
        self._job, self._executor, self._asked, self.options = job, executor, asked, options
        self._gradients, self._vocabulary = gradients, vocabulary
        self.checked_step: int | None = None
        """How many steps had been taken at the last check that passed."""
        self._began = self._spent = self._last_seconds = 0.0

    def is_due(self) -> bool:
        """Says whether the time allows another check, and still the last. All ranks must ask."""
        if self.checked_step is None:
            return True
        allowed = SHARE_OF_TIME * (perf_counter() - self._began)
        return bool(self._job.largest(self._spent + 2 * self._last_seconds <= allowed)[0])

    def run(self, batch: Batch, steps_done: int, weight: float) -> None:
        """Checks a row of the batch, whose targets have about this weight, and leaves training as it was.

        A fault is mended by a fallback if there is one. It raises if there is none, or if steps were taken
        since the last check.
        """
        began, row = perf_counter(), _one_row(batch, steps_done)
        if self._executor.spec.offloads and not self._executor.spec.config.pooling:
            row = _leading_targets(row)
        self._began = self._began or began
        since = steps_done if self.checked_step is None else self.checked_step
        problem = self._disagreement(row, weight)
        if self._job.largest(problem is not None)[0]:
            message, is_mended = self._mend(problem or "in another process of this run", row, weight)
            if not is_mended or since < steps_done:
                if since < steps_done:
                    doubted = f"steps after step {since}" if self._gradients else "scores so far"
                    message += f". The {doubted} may be wrong"
                raise WrongStepsError(message, since, is_mended, self._gpu_flags())
            logger.warning("%s", message)
        self.checked_step, self._last_seconds = steps_done, perf_counter() - began
        self._spent += self._last_seconds

    def _disagreement(self, row: Batch, weight: float) -> str | None:
        """Gives the way in which the two units differ, or None."""
        executor, gradients = self._executor, self._gradients
        if gradients is None:
            with executor.keeping_scales():
                return self._compare(row, weight * trial_weights(executor.spec.config, row), {})
        scales = executor.scales_to_json()
        executor.wait_for_gradients()
        # Between updates the buffer is empty, and a copy of it may be gigabytes.
        accumulated = gradients.buffer.copy() if gradients.buffer.any() else 0
        try:
            gradients.buffer.fill(0)
            return self._compare(row, weight * trial_weights(executor.spec.config, row), gradients.arrays)
        finally:
            executor.wait_for_gradients()
            gradients.buffer[:] = accumulated
            executor.restore_scales(scales)

    def _compare(self, row: Batch, weights: np.ndarray, gradients: Mapping[str, np.ndarray]) -> str | None:
        from ane_train.gpu.pooled import pass_class
        from ane_train.gpu.weights import weights_like

        try:
            ours = self._on_device(row, weights)
        except RangeError:
            ours = None  # The GPU tells a model that has diverged from a kernel that gives no numbers.
        sizes, spec = _norms(gradients), replace(self._executor.spec, recompute=True)
        with gpu_errors():
            held = weights_like(self._job.model, spec, holds=False)
            held.prepare()
            # Rounding decides near ties between experts, so the GPU follows the device's choices.
            choices = self._executor.device_model.host.routing.choices if ours is not None else {}
            chosen = {layer: experts for layer, (_, experts) in choices.items()}
            run = pass_class(spec.config.network)(held, spec, row, gradients, self._vocabulary, chosen=chosen)
            for part in run.backward(-weights * token_weight(spec)) if gradients else ():
                part.add_to(gradients)  # which leaves the difference
            theirs = run.logprobs()
        if ours is None:
            return "it overflows at every scale"
        if spec.config.pooling:
            places = example_places(row)
            return _pooled_difference(spec.config.pooling, ours[places], theirs[places], sizes, gradients)
        return _difference(ours[counted(row)], theirs[counted(row)], sizes, gradients)

    def _on_device(self, row: Batch, weights: np.ndarray) -> np.ndarray:
        """Runs the row at the scales of training, unless those have yet to be found or do not suit it."""
        executor = self._executor
        if self._gradients is None:
            return executor.logprobs(row)
        if executor.is_calibrated:
            logprobs, in_range = executor.backward(row, lambda _: weights)
            if in_range:
                return logprobs
            self._gradients.buffer.fill(0)
        return executor.calibrate(row, lambda _: weights)

    def _mend(self, problem: str, row: Batch, weight: float) -> tuple[str, bool]:
        """Looks for a fallback with which the units agree. Gives a message, and whether there is one."""
        message = f"the Neural Engine and the GPU disagree on a real row: {problem}"
        before, is_alone = self.options, self._job.ranks.size == 1
        wrong = self._wrong_dispatch(row, weight) if is_alone else None
        message += f". On those values, {wrong}" if wrong else ""
        for options in (
            fallbacks_for(wrong.kernel if wrong else None, before, self._asked) if is_alone else ()
        ):
            try:
                self._take(options)
                if self._disagreement(row, weight) is None:
                    return (
                        f"{message}. They agree with {as_flags(options, before)}, which the run takes",
                        True,
                    )
            except SelfTestError:
                continue
            except (CompileBudgetError, TransientError):
                break
        self._take(before)
        advice = f"Go on with {flags}" if (flags := self._gpu_flags()) else NO_TAKEOVER
        request = f"Please send us what `{shell.command('doctor')}` prints"
        return f"{message}. No fallback mends that. {advice}. {request}", False

    def _gpu_flags(self) -> str | None:
        return takeover_flags(self._job.budget, self._asked)

    def _wrong_dispatch(self, row: Batch, weight: float) -> WrongDispatch | None:
        try:
            with closing(Replay()) as replay, self._executor.watched_by(replay.compare):
                self._disagreement(row, weight)
        except WrongDispatch as wrong:
            return wrong
        return None

    def _take(self, options: Options) -> None:
        self.options, spec = options, self._job.spec(options)
        self._executor.rebuild(
            **{name: getattr(spec, name) for name in (*FALLBACK_CHOICES, "norm_on_device")}
        )


def can_check(job: Job) -> bool:
    """Says whether every rank's GPU can run the model, and warns if one cannot."""
    problem = None
    try:
        open_gpu("the GPU")
        from ane_train.gpu.network import check_network

        check_network(job.model.config.network)
    except Error as error:
        logger.warning("the Neural Engine's steps go unchecked, because %s", problem := error)
    return not job.largest(problem is not None)[0]


def _one_row(batch: Batch, turn: int) -> Batch:
    """Takes the rows that have targets in turn."""
    rows = np.flatnonzero(counted(batch).any(axis=1))
    return batch.only([rows[turn % len(rows)] if len(rows) else 0])


def _leading_targets(row: Batch) -> Batch:
    """Counts only a row's first targets, where the GPU then stops. With none there, a prompt's count."""
    is_early = np.arange(row.tokens.shape[1] - 1) < OFFLOADED_COLUMNS
    mask = counted(row) & is_early
    if not mask.any():
        mask = is_early[None] if row.segments is None else is_early & (np.diff(row.segments) == 0)
    return Batch(row.tokens, mask, row.segments, parents=row.parents)


def _norms(tensors: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: math.sqrt(native.sum_squares(each.ravel())) for name, each in tensors.items()}


def _difference(
    ours: np.ndarray, theirs: np.ndarray, sizes: Mapping[str, float], differences: Mapping[str, np.ndarray]
) -> str | None:
    """Judges the targets' log-probabilities, and each gradient's difference beside its size on the device."""
    if not len(theirs):
        return None
    if not (apart := float(np.abs(ours - theirs).mean())) <= MOST_LOGPROB_ERROR * max(1, -theirs.mean() / 10):
        return f"its targets' log-probabilities differ by {apart:.2g} on average"
    leeway = max(1.0, LEARNT_MISS / max(-float(np.expm1(theirs.min())), 1e-9))
    return _gradient_difference(sizes, differences, leeway)


def _pooled_difference(
    pooling: Pooling,
    ours: np.ndarray,
    theirs: np.ndarray,
    sizes: Mapping[str, float],
    differences: Mapping[str, np.ndarray],
) -> str | None:
    """Judges a pooled head's outputs, [examples, outputs], and then the gradients."""
    if not len(theirs):
        return None
    size = max(float(np.linalg.norm(theirs - pooling.shift, axis=1).mean()), pooling.scale)
    if not (apart := float(np.linalg.norm(ours - theirs, axis=1).mean()) / size) <= MOST_OUTPUT_ERROR:
        return f"its outputs are {apart:.0%} off"
    return _gradient_difference(sizes, differences, 1.0)


def _gradient_difference(
    sizes: Mapping[str, float], differences: Mapping[str, np.ndarray], leeway: float
) -> str | None:
    if not differences:
        return None
    errors, whole = _norms(differences), math.hypot(*sizes.values())
    if not whole and leeway > 1:
        return None
    if not (error := math.hypot(*errors.values())) <= MOST_ERROR * leeway * whole:
        return f"its gradient is {error / whole:.0%} off" if whole else "its gradient is zero"
    typical = whole / math.sqrt(sum(each.size for each in differences.values()))
    for name in reversed(errors):
        negligible = NEGLIGIBLE * typical * math.sqrt(differences[name].size)
        if errors[name] > leeway * max(MOST_TENSOR_ERROR * sizes[name], negligible):
            size = f"{errors[name] / sizes[name]:.0%} off" if sizes[name] else "zero"
            return f"its gradient of {name} is {size}"
    return None
