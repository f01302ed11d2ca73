"""The mean loss over batches that are not trained on."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ane_train.data import Dataset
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


def validate(trainer: Trainer, dataset: Dataset, limit: int) -> dict[str, float]:
    """The means of the loss and its metrics; none if nothing is held out. The ranks share the batches."""
    ranks = trainer.ranks
    batches = dataset.validation_batches(trainer.options.batch_size, limit)
    own = add_up(map(trainer.measure, itertools.islice(batches, ranks.rank, None, ranks.size)))
    sums, count = add_up(ranks.gather(own))
    return {name: value / count for name, value in sums.items() if count}
