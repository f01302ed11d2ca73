"""Chooses how many steps of an accumulation share each dispatch."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import takewhile, zip_longest

from ane_train import mil
from ane_train.autotune.cost import CostModel, StepEstimate
from ane_train.autotune.memory import Budget, own_memory
from ane_train.device import DEFAULT_CHIP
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
HIDDEN_SHARE = 0.02
"""A pass that waits for the disk for more of its time may be wider than MOST_TOKENS, up to WIDEST_PASS."""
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
    # Of the folds that take equally many passes, the narrowest is the quickest.
    folds = sorted({-(-steps // passes) for passes in range(1, steps + 1)})
    ways = (budget.choose(asked.replace(fold=fold)) for fold in folds if fold * tokens <= WIDEST_PASS)
    fitting = list(takewhile(lambda options: budget.is_within(options, own_memory()), ways))
    best, is_hidden = (math.inf, 1), False
    for options, wider in zip_longest(fitting, fitting[1:]):
        fold = folded_steps(options)
        if wider and wider.recompute == options.recompute and folded_steps(wider) * tokens <= MOST_TOKENS:
            continue
        if is_hidden and fold * tokens > MOST_TOKENS:
            break
        step = _modelled(Spec.of(budget.config, options), asked.accum, budget.bytes_per_weight(options))
        best = min(best, (-(-steps // fold) * step.seconds, fold))
        is_hidden = step.phases.get("read", 0.0) < HIDDEN_SHARE * step.seconds
    return asked.replace(fold=-int(ranks.largest(-best[1])[0]))


@lru_cache(maxsize=8)
def _modelled(spec: Spec, accum: int, stored_bytes: float) -> StepEstimate:
    """Models a pass on the default chip. The disk's rate is only assumed, so the chip matters little."""
    return CostModel(mil.chip(DEFAULT_CHIP), stored_bytes).step(spec, accum)


def with_wide_batches(options: Options, budget: Budget) -> Options:
    """Widens the batches of a job that only scores, if each has to read the weights from disk."""
    while budget.offloads(options) and 2 * options.batch_size * aligned(options.seq_len) <= MOST_TOKENS:
        wider = options.replace(batch_size=2 * options.batch_size)
        if not budget.is_within(budget.choose(wider), own_memory()):
            break
        options = wider
    return options
