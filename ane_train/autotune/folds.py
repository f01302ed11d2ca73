"""Chooses how many steps of an accumulation share each dispatch."""

from __future__ import annotations

import math

from ane_train.autotune.disk import DISK_RATE
from ane_train.autotune.gpu_cost import token_flops
from ane_train.autotune.memory import Budget, own_memory
from ane_train.kernels.choices import folded_steps, is_auto, lane_counts
from ane_train.kernels.spec import Spec, aligned
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks

MOST_TOKENS = 2560
"""Published rates level off near 2,048 tokens a dispatch."""
FIXED_TOKENS = 512
"""A pass's dispatches and weights cost about as much as this many more tokens."""
ONE_LANE = 1.25
"""How much longer a pass takes if its rows cannot be halved, so that the device waits for the host."""
DEVICE_FLOPS = 6e12
"""The most that a whole pass is modelled to reach on an M4, so the width that hides the reading errs wide."""
WIDEST_PASS = 8192


def best_fold(asked: Options, budget: Budget) -> int:
    """Gives the quickest fold that needs no further saving of memory.

    Pairs that are not packed need passes of their own.
    """
    if not is_auto(asked, "fold") or asked.rows_together > 1:
        return folded_steps(asked)
    tokens = asked.batch_size * aligned(asked.seq_len)

    def cost(options: Options) -> float:
        """Rates an accumulation's time. Its last pass takes as long as any, however few steps it holds."""
        fold, lanes = folded_steps(options), max(lane_counts(options, options.weights, budget.config))
        return -(-asked.accum // fold) * (fold * tokens + FIXED_TOKENS) * (ONE_LANE if lanes == 1 else 1)

    folds = range(1, max(1, min(asked.accum, MOST_TOKENS // tokens)) + 1)
    for options in sorted((asked.replace(fold=fold) for fold in folds), key=cost):
        if options.fold == 1 or (budget.choose(options) == options and budget.estimate(options).fits):
            break
    return folded_steps(options)


def with_reading_hidden(asked: Options, budget: Budget, ranks: Ranks | None = None) -> Options:
    """Settles the fold of a run whose weights stay on disk, since every pass reads them all.

    It takes the quickest that fits, even if that must recompute. All ranks must call it, and get the same.
    """
    ranks = ranks or Ranks()
    if not is_auto(asked, "fold") or asked.rows_together > 1 or not ranks.largest(budget.offloads(asked))[0]:
        return asked
    tokens, steps = asked.batch_size * aligned(asked.seq_len), min(asked.accum, asked.steps)
    best, widest = (math.inf, 1), WIDEST_PASS
    # Of the folds that take equally many passes, the narrowest is the quickest.
    for fold in sorted({-(-steps // passes) for passes in range(1, steps + 1)}):
        if fold > 1 and fold * tokens > widest:
            break
        options = budget.choose(asked.replace(fold=fold))
        if not budget.is_within(options, own_memory()):
            break
        flops = token_flops(Spec.of(budget.config, options)) * (fold * tokens + FIXED_TOKENS)
        computing, reading = flops / DEVICE_FLOPS, budget.disk_bytes(options) / DISK_RATE
        best = min(best, (-(-steps // fold) * max(computing, reading), fold))
        if computing > reading:
            widest = MOST_TOKENS
    return asked.replace(fold=-int(ranks.largest(-best[1])[0]))


def with_wide_batches(options: Options, budget: Budget) -> Options:
    """Widens the batches of a job that only scores, if each has to read the weights from disk."""
    while budget.offloads(options) and 2 * options.batch_size * aligned(options.seq_len) <= MOST_TOKENS:
        wider = options.replace(batch_size=2 * options.batch_size)
        if not budget.is_within(budget.choose(wider), own_memory()):
            break
        options = wider
    return options
