"""The mean loss over batches that are not trained on."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import TYPE_CHECKING

from ane_train.data.dataset import stacked
from ane_train.long_phases import Phase, Stopped
from ane_train.options import folded_steps
from ane_train.runs.trainer import is_plain

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from ane_train.data import Batch, Dataset
    from ane_train.runs.trainer import Trainer

Measured = tuple[dict[str, float], int]
"""The sums of a loss and of its metrics, and how many targets or pairs they are over."""


def add_up(parts: Iterable[Measured]) -> Measured:
    sums: dict[str, float] = defaultdict(float)
    count = 0
    for part, part_count in parts:
        count += part_count
        for name, value in part.items():
            sums[name] += value
    return dict(sums), count


def validate(
    trainer: Trainer, dataset: Dataset, limit: int, should_stop: Callable[[], bool]
) -> dict[str, float]:
    """The means of the loss and its metrics; none if nothing is held out. The ranks share the batches.

    If `should_stop` on any rank, all of them raise Stopped.
    """
    ranks, rows = trainer.ranks, trainer.options.batch_size
    share = range(ranks.rank, min(limit, math.ceil(dataset.validation_rows / rows)), ranks.size)
    own = itertools.islice(dataset.validation_batches(rows, limit), ranks.rank, None, ranks.size)
    parts, is_cut = [], False
    with trainer.evaluating():
        batches = Phase("Validating", len(share)).over(own)
        while folded := list(itertools.islice(batches, folded_steps(trainer.resolved_options))):
            if is_cut := should_stop():
                break
            parts.append(_measure(trainer, stacked(folded)))
    shares, cuts = zip(*ranks.gather((add_up(parts), is_cut)), strict=True)
    if any(cuts):
        raise Stopped
    sums, count = add_up(shares)
    return {name: value / count for name, value in sums.items() if count}


def _measure(trainer: Trainer, batch: Batch) -> Measured:
    if not is_plain(batch):
        return trainer.measure(batch)
    total, count = trainer.evaluate(batch.tokens, batch.mask)
    return {"loss": total}, count
