"""How long a run is, and how much of the held-out data its validations score."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from itertools import islice

from ane_train.data import Batch, Dataset
from ane_train.data.dataset import total_size
from ane_train.data.rows.mixture import Source
from ane_train.data.rows.prompts import Prompts
from ane_train.data.rows.summary import passes
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.support.wording import counted
from ane_train.training.objectives import writes_replies

MOST_VALIDATION_TOKENS = 1 << 16
"""Validation files of plain text can outweigh all training between two validations, so these are sampled."""
MANY_PASSES = 4
FEW_UPDATES = 16


def updates(options: Options) -> int:
    """Counts a run's updates. The last step makes one too."""
    return math.ceil(options.steps / options.accum)


def count_epochs(options: Options, dataset: Dataset, ranks: int) -> float:
    """Counts a run's passes over its data."""
    if writes_replies(options):
        return options.steps * options.prompts_per_step * ranks / Prompts(dataset.training).per_epoch
    return dataset.epochs_in(options.steps, options.batch_size * ranks)


def validation_batches(options: Options, dataset: Dataset) -> int:
    """Counts the batches that each validation scores."""
    return sum(source_batches(options, source) for source in dataset.validation)


def source_batches(options: Options, source: Source) -> int:
    """Counts the batches that each validation scores of one source."""
    whole = math.ceil(len(source.rows) / options.batch_size)
    if options.eval_batches is not None:
        return min(whole, options.eval_batches)
    if source.unit == "token" and source.rows.size > MOST_VALIDATION_TOKENS:
        return min(whole, math.ceil(MOST_VALIDATION_TOKENS / (options.batch_size * options.seq_len)))
    return whole


def coming_batches(options: Options, dataset: Dataset, ranks: Ranks) -> Iterator[Batch]:
    """Yields batches with all that this rank trains and validates on, from the run's first step on."""
    rows, steps = options.batch_size, options.steps
    if ranks.size == 1 and not dataset.is_mixed and dataset.summary.unit != "token":
        steps = min(steps, dataset.steps_for(1, rows))  # Later epochs have the same examples.
    for step in range(steps):
        yield dataset.train_batch((step * ranks.size + ranks.rank) * rows, rows)
    for source in dataset.validation:
        batches = dataset.sampled_batches(source, rows, source_batches(options, source))
        yield from islice(batches, ranks.rank, None, ranks.size)


def warn_of_repeats(dataset: Dataset, epochs: float) -> None:
    """Names each source that its share repeats far more often than the run has epochs."""
    for source in dataset.summary.sources:
        count = epochs * source.passes_per_epoch
        if source.passes_per_epoch >= 2 and count > MANY_PASSES:
            logging.getLogger("ane_train").warning(
                f"--mix makes {passes(count)} over {source.name}, so the model may learn it by heart; "
                "give it a smaller share, or more data"
            )


def warn_of_few_updates(options: Options, dataset: Dataset) -> None:
    """Says so if long rows have left a run so few updates that it can learn little."""
    is_crowded = dataset.summary.training_size > FEW_UPDATES * dataset.rows_per_epoch
    if options.epochs and dataset.summary.packed and is_crowded and updates(options) < FEW_UPDATES:
        logging.getLogger("ane_train").warning(
            f"in rows of {options.seq_len:,} tokens, the run has only {counted(updates(options), 'update')}, "
            "so the model may learn little; give more --epochs, or leave out the longest examples"
        )


def describe(options: Options, dataset: Dataset, ranks: int) -> str:
    """Gives the schedule in a line."""
    epochs = count_epochs(options, dataset, ranks)
    shown = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    warming = (
        updates(options) if options.warmup_steps >= options.steps else options.warmup_steps // options.accum
    )
    text = f"{shown} {'epoch' if shown == '1' else 'epochs'}"
    if len(dataset.training) > 1:
        sources = dataset.summary.sources[: len(dataset.training)]
        counts = (f"{passes(epochs * each.passes_per_epoch)} over {each.name}" for each in sources)
        text += f" ({', '.join(counts)})"
    text += f" in {counted(updates(options), 'update')}"
    return f"{text}, {warming:,} of them warm-up; {_describe_validation(options, dataset)}"


def _describe_validation(options: Options, dataset: Dataset) -> str:
    if not validation_batches(options, dataset):
        return "no validation"
    when = "only at the start and the end"
    if 0 < options.eval_every < options.steps:
        when = f"every {options.eval_every:,} steps" if options.eval_every > 1 else "every step"
    scored = " and ".join(_describe_scored(options, dataset, source) for source in dataset.validation)
    return f"validation {when}, on {scored}"


def _describe_scored(options: Options, dataset: Dataset, source: Source) -> str:
    held_out, batches = total_size([source]), source_batches(options, source)
    if batches * options.batch_size >= len(source.rows):
        return held_out
    scored = dataset.sampled_batches(source, options.batch_size, batches)
    count = sum(batch.targets if source.unit == "token" else batch.examples for batch in scored)
    return f"{count:,} of {held_out}"
