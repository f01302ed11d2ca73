"""The mean loss over batches that are not trained on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ane_train.data import Batch, Dataset
    from ane_train.runs.trainer import Trainer


def total_loss(evaluate: Callable[[Batch], tuple[float, int]], batches: Iterable[Batch]) -> tuple[float, int]:
    """The sum of the losses, and the number of targets."""
    loss, targets = 0.0, 0
    for batch in batches:
        batch_loss, batch_targets = evaluate(batch)
        loss, targets = loss + batch_loss, targets + batch_targets
    return loss, targets


def validation_loss(trainer: Trainer, dataset: Dataset, limit: int) -> float | None:
    """None if nothing is held out. The ranks share the batches."""
    ranks = trainer.ranks
    batches = dataset.validation_batches(trainer.options.batch_size, limit)
    own = total_loss(trainer.evaluate, itertools.islice(batches, ranks.rank, None, ranks.size))
    loss, targets = ranks.total(np.array(own, np.float64))
    return float(loss / targets) if targets else None
