"""What a run on preference pairs settles at its start: its loss, its defaults and DPO's reference."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ane_train.data import Batch, Dataset
from ane_train.data.notes import counted
from ane_train.data.reference import Reference, row_keys
from ane_train.errors import Error
from ane_train.long_phases import Phase
from ane_train.options import Options

if TYPE_CHECKING:
    from ane_train.runs.trainer import Trainer

log = logging.getLogger("ane_train")

DPO_RATE_SHARES = {"adapter": 0.2, "all weights": 0.1}
"""Of the rate that suits cross-entropy. DPO's loss does not mind if both replies become unlikely."""


def with_loss(options: Options, given: Collection[str], dataset: Dataset) -> Options:
    """With the loss that the data calls for, and a batch that holds whole pairs."""
    if not dataset.paired:
        if options.is_paired:
            raise Error(
                f"--loss {options.loss} needs records with chosen and rejected, and there are none in "
                f"{dataset.description}; if the keys have other names, give them with --columns"
            )
        if options.beta != Options.beta:
            raise Error("--beta has no effect: it belongs to training on chosen and rejected replies")
        return options
    if options.pack and "pack" in given:
        log.warning("--pack has no effect: each reply of a preference pair has a row of its own")
    loss = "dpo" if options.loss == "auto" else options.loss
    return with_whole_pairs(options.replace(loss=loss, pack=options.pack and "pack" in given), given)


def with_whole_pairs(options: Options, given: Collection[str]) -> Options:
    """Unless the batch's size is given, each lane takes one pair."""
    if not options.is_paired or "batch_size" in given:
        return options
    return options.replace(batch_size=2 * (options.lanes or 1))


def with_rate(options: Options, given: Collection[str]) -> Options:
    """Lowers a default learning rate for DPO."""
    if options.loss != "dpo" or "lr" in given:
        return options
    share = DPO_RATE_SHARES["adapter" if options.lora_rank else "all weights"]
    return options.replace(lr=float(f"{options.lr * share:.2g}"))


def compute_reference(trainer: Trainer, dataset: Dataset) -> Reference:
    """For every pair, held out or not, from the trainer's present weights. The ranks share the batches."""
    ranks, size = trainer.ranks, trainer.options.batch_size
    keys = np.concatenate([row_keys(each.tokens, _mask(each)) for each in dataset.all_batches(size)])
    logprobs = np.zeros((len(keys) // size, size))
    own = logprobs[ranks.rank :: ranks.size]
    batches: Iterator[Batch] = itertools.islice(dataset.all_batches(size), ranks.rank, None, ranks.size)
    if ranks.rank == 0:
        pairs = counted((dataset.rows_per_epoch + dataset.validation_rows) // 2, "pair")
        log.info(f"Computing DPO's reference for {pairs}, once, from the weights as they are now")
        batches = Phase("DPO's reference", len(own)).over(batches)
    own[...] = np.reshape(trainer.reply_logprobs(batches), own.shape)
    return Reference.of_rows(keys, ranks.total(logprobs.ravel()))


def _mask(batch: Batch) -> np.ndarray:
    assert batch.mask is not None
    return batch.mask
