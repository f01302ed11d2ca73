"""Settles `--gpu-share`: the steps that a pass holds, and how many of its rows the GPU takes."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import closing
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ane_train.autotune.autotuner import scale_model, time_pass
from ane_train.autotune.executors import open_executor
from ane_train.autotune.fallbacks import first_that_passes
from ane_train.autotune.folds import MOST_TOKENS, best_fold
from ane_train.autotune.job import Job
from ane_train.autotune.memory import Budget
from ane_train.autotune.split import Split
from ane_train.data import Batch
from ane_train.device.machine_cache import MachineCache
from ane_train.gpu import open_gpu
from ane_train.kernels.choices import is_auto
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.batch import trial_weights
from ane_train.selftest import Verifier
from ane_train.support.errors import Error
from ane_train.support.long_phases import stop_if_asked

logger = logging.getLogger("ane_train")

VERSION = 1
"""The version of the way that shares are timed."""
LEAST_GAIN = 1.05
"""A split must be this much quicker than the quicker unit alone."""
CLOSE_ENOUGH = 0.05
"""Folds whose whole rows come this near to the share that was asked for are equally good."""


class Times(NamedTuple):
    """The seconds of a pass, and those for which each unit was at work."""

    whole: float
    device: float
    gpu: float


def settle_share(job: Job, asked: Options, may_fold: bool) -> Options:
    """Gives the options with a share of whole rows, and the fold that it is a share of.

    All of the job's ranks must call it, and get the same.
    """
    if not asked.gpu_share:
        return asked
    if asked.gpu_share == "auto" and job.largest(job.budget.offloads(asked))[0]:
        logger.info("--gpu-share auto takes 0, since the GPU would need all weights in memory")
        return asked.replace(gpu_share=0.0)
    options = asked.replace(
        fold=shared_fold(job.budget, asked, may_fold, job.device.name == "ane", job.ranks)
    )
    if asked.gpu_share == "auto":
        share = _remembered_or_timed(job, options) / Split.of(options).rows
        logger.info("--gpu-share auto takes %.3g, which is the quickest here", share)
        return (asked if share in (0, 1) else options).replace(gpu_share=share)  # One unit has its own fold.
    return with_whole_rows(options)


def with_whole_rows(asked: Options) -> Options:
    """Rounds the share to whole rows of a pass, and refuses a pass that has too few to share."""
    if not (split := Split.of(asked)).gpu_rows:
        least = 2 * asked.rows_together
        raise Error(
            f"--gpu-share {asked.gpu_share:g} deals out the rows that run together, which takes at least "
            f"{least}, and there are {split.rows}; give --gpu-share 0 or 1, or a new run --batch-size {least}"
        )
    return asked.replace(gpu_share=split.share)


def best_gpu_rows(rows: int, together: int, time_split: Callable[[int], Times]) -> int:
    """Finds the quickest number of the GPU's rows, and times at most four, since each has to be compiled.

    A unit's time is taken to be a fixed part and a part for each row.
    """
    timed = {count: time_split(count) for count in (0, rows)}
    alone = min(timed, key=lambda count: timed[count].whole)
    for _ in range(2):
        on_device = {rows - count: times.device for count, times in timed.items() if count < rows}
        on_gpu = {count: times.gpu for count, times in timed.items() if count}
        expected = {
            count: max(_on_line(on_device, rows - count), _on_line(on_gpu, count))
            for count in range(together, rows, together)
        }
        if (best := min(expected, key=expected.__getitem__, default=0)) in timed:
            break
        timed[best] = time_split(best)
    best = min(timed, key=lambda count: timed[count].whole)
    return best if timed[best].whole * LEAST_GAIN <= timed[alone].whole else alone


def _on_line(seconds: dict[int, float], rows: int) -> float:
    """Gives the time of so many rows, by the line through two timings, or through one and zero."""
    (first, at_first), (last, at_last) = [(0, 0.0), *seconds.items()][-2:]
    return at_last + (rows - last) * (at_last - at_first) / (last - first)


def shared_fold(
    budget: Budget, asked: Options, may_fold: bool = True, is_ane: bool = True, ranks: Ranks | None = None
) -> int:
    """Chooses how many steps a pass holds.

    So that sharing takes little more memory, these are as many as the device would fold by itself, and more
    only to have rows enough for the share.
    """
    if not is_auto(asked, "fold") or not budget.backward:
        return asked.fold or 1
    ranks, usual = ranks or Ranks(), 1
    least = min(asked.accum, math.ceil(2 * asked.rows_together / asked.batch_size))
    most = min(asked.accum, MOST_TOKENS // (asked.batch_size * asked.seq_len))
    if least == 1 and not may_fold:
        return 1
    if ranks.largest(is_ane and may_fold and asked.plan == "auto")[0]:
        usual = -int(ranks.largest(-best_fold(budget.choose(asked.replace(gpu_share=0.0)), budget))[0])
    share = 0.5 if isinstance(asked.gpu_share, str) else asked.gpu_share

    def rank(fold: int) -> tuple[float, ...]:
        miss = abs(Split.of(asked.replace(fold=fold, gpu_share=share)).share - share)
        beyond = max(0, fold - usual)
        return 0 if asked.gpu_share == "auto" else miss // CLOSE_ENOUGH, beyond, asked.accum % fold > 0, -fold

    for fold in sorted(range(least, most + 1), key=rank):
        options = asked.replace(fold=fold, gpu_share=share)
        if not ranks.largest(budget.choose(options).recompute != asked.recompute)[0]:
            return fold
    return least


def _remembered_or_timed(job: Job, options: Options) -> int:
    rows, together = Split.of(options).rows, options.rows_together
    cache = MachineCache(job.device, "sharing", VERSION)
    whole = job.spec(Split.of(options).on_gpu)
    subject = repr((whole, options.weights, together, job.vocabulary, job.ranks.size, open_gpu().description))
    known = cache.recall(subject)
    most, negated_least = job.largest(*((-1, 1) if known is None else (known, -known)))
    if most == -negated_least >= 0:
        return int(most)
    logger.info("timing the GPU beside the %s, which is done once for each shape", job.device.description)

    def time_split(gpu_rows: int) -> Times:
        stop_if_asked()
        return Times(*job.largest(*_time_split(job, options.replace(gpu_share=gpu_rows / rows))))

    cache.record(subject, gpu_rows := best_gpu_rows(rows, together, time_split))
    return gpu_rows


def _time_split(job: Job, asked: Options) -> Times:
    """Times a pass over a few of the model's layers. One that would not fit in memory takes for ever."""
    split = Split.of(options := job.budget.choose(asked))
    small, fits = scale_model(job, options), job.budget.estimate(options).fits
    on_device = None
    if split.device_rows:
        with Verifier(job.device) as verifier:
            on_device, _ = first_that_passes(small, verifier, split.on_device)
    if on_device and not split.gpu_rows:
        times = Times(seconds := time_pass(small, on_device), seconds, 0.0)
    else:
        times = _time_with_gpu(small, split, on_device)
    return times if fits else times._replace(whole=math.inf)


def _time_with_gpu(job: Job, split: Split, on_device: Options | None) -> Times:
    gradients = job.model.trainable().zeros_like().arrays if job.backward else None
    shape = (split.rows, split.options.seq_len + 1)
    batch = Batch(np.random.default_rng(0).integers(job.model.config.vocab_size, size=shape), None)
    found = []
    with closing(open_executor(job, split, on_device, gradients)) as executor:
        for _ in range(3):  # The first stages, compiles and finds the scales.
            if executor.device_model:
                executor.device_model.weights.forget_streamed()
            start = perf_counter()
            if job.backward:
                executor.backward(batch, lambda _: trial_weights(job.model.config, batch))
            else:
                executor.logprobs(batch)
            whole = perf_counter() - start
            found.append(Times(whole, *getattr(executor, "busy_seconds", (0.0, whole))))
    return min(found[1:])
