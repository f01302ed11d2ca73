"""How long a run is: its steps, updates and epochs."""

from __future__ import annotations

import logging
import math

from ane_train.data import Dataset
from ane_train.data.notes import counted
from ane_train.options import Options

log = logging.getLogger("ane_train")


def with_steps(options: Options, dataset: Dataset, ranks: int) -> Options:
    """With the steps that `epochs` comes to, if that is set."""
    if options.epochs is None:
        return options
    return options.replace(steps=dataset.steps_for(options.epochs, options.batch_size * ranks))


def updates(options: Options) -> int:
    """The last step makes one too."""
    return math.ceil(options.steps / options.accum)


def describe(options: Options, dataset: Dataset, ranks: int) -> str:
    epochs = dataset.epochs_in(options.steps, options.batch_size * ranks)
    passes = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    warming = updates(options) if options.warmup >= options.steps else options.warmup // options.accum
    text = f"{passes} epoch{'s' * (passes != '1')} in {counted(updates(options), 'update')}"
    text += f", {warming:,} of them warm-up; "
    if not options.eval_batches or not dataset.validation_rows:
        return text + "no validation"
    if 0 < options.eval_every < options.steps:
        return (
            text
            + "validation every "
            + (f"{options.eval_every:,} steps" if options.eval_every > 1 else "step")
        )
    return text + "validation only at the start and the end"


def check_warmup(options: Options) -> None:
    if options.warmup > options.steps and options.lr:
        log.warning(
            f"the warm-up of {options.warmup:,} steps outlasts the run of {options.steps:,}, so the learning "
            f"rate peaks at {100 * options.steps / options.warmup:.3g}% of --lr; "
            f"--warmup {options.steps // 10} would suit it"
        )
