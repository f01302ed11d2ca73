"""The defaults of a run that trains a pooled head. `settle` applies them."""

from __future__ import annotations

import math

import numpy as np

from ane_train.data import Dataset
from ane_train.data.rows.examples import padding_share
from ane_train.data.rows.lengths import ROW_MULTIPLE, USUAL_LENGTHS, Lengths
from ane_train.data.rows.packing import plan_rows, tokens_in_rows
from ane_train.model import ModelConfig
from ane_train.options import PIECE_TOKENS, POOLED_LOSSES, Options, flag
from ane_train.support.errors import Error
from ane_train.training.objectives import named_objective

SMALL_ENCODER = 300_000_000
"""Up to so many parameters every weight is trained, which takes 16 bytes for each."""

FEWEST_EXAMPLES, MOST_EXAMPLES = 16, 32
"""The examples of an update. Little data gets the fewer, so that an epoch has about UPDATES_IN_EPOCH."""
UPDATES_IN_EPOCH = 64
CONTRASTED = 32
FEWEST_EPOCHS, MOST_EPOCHS, ENOUGH_UPDATES = 3, 10, 200
"""A new output layer has to learn from nothing, so little data is passed over more often."""
GOOD_PADDING = 0.08

RATE, RATE_SIZE = 2e-4, 6 * 384
"""The learning rate of all weights, for a model whose layers times its width come to that."""

_FOR_WRITERS = (
    "share_prefixes",
    "compact_vocab",
    "sample_prompt",
    "add_tokens",
    "chat_template",
    "mask_prompt",
)


def is_pooled(options: Options, config: ModelConfig) -> bool:
    """Says whether the run trains a pooled head, which the model has or is to get."""
    if config.pooling and (loss := named_objective(options)) not in ("auto", *POOLED_LOSSES):
        raise Error(
            f"--loss {loss} is for a model that writes text, and this one {config.pooling.job}; "
            f"it takes --loss {', '.join(POOLED_LOSSES)} or auto, for which the data decides"
        )
    return config.pooling is not None or options.loss in POOLED_LOSSES


def trains_every_weight(config: ModelConfig) -> bool:
    return not config.network.is_causal and config.parameter_count() <= SMALL_ENCODER


def without_data(options: Options, config: ModelConfig) -> Options:
    for name in _FOR_WRITERS:
        if getattr(options, name) != getattr(Options, name):
            raise Error(f"{flag(name)} is for a model that writes text, and this run trains a pooled head")
    if options.loss == "contrastive":
        options = options.defaulting(batch_size=CONTRASTED, accum=1)
    else:
        options = options.defaulting(batch_size=options.lanes or 1)
    return options.defaulting(seq_len=min(options.seq_len, config.longest_text))


def with_batch(options: Options, lengths: Lengths, config: ModelConfig, ranks: int, units: int) -> Options:
    """Gives rows that hold every example, and updates of a usual number of examples, for one unit or two."""
    options = options.defaulting(pack=True, schedule="linear", sample_tokens=0)
    mean = int(lengths.tokens.sum()) / lengths.records
    unit = (options.lanes or 1) * units
    if options.loss == "contrastive":
        options = options.defaulting(seq_len=_row_length(lengths, config, options.batch_size * mean, True))
        rows = min(
            math.ceil(1.1 * options.batch_size * mean / options.seq_len), PIECE_TOKENS // options.seq_len
        )
        return options.defaulting(mini_batch_size=max(unit, rows // unit * unit))
    examples = min(max(lengths.records / UPDATES_IN_EPOCH, FEWEST_EXAMPLES), MOST_EXAMPLES) / ranks
    options = options.defaulting(seq_len=_row_length(lengths, config, examples * mean, options.pack))
    rows = max(1, round(examples * mean / options.seq_len if options.pack else examples))
    steps = math.ceil(rows / max(unit, PIECE_TOKENS // options.seq_len))
    options = options.defaulting(batch_size=max(unit, round(rows / steps / unit) * unit))
    return options.defaulting(accum=1 if "batch_size" in options.given else steps)


def with_length(options: Options, dataset: Dataset, ranks: int) -> Options:
    rows = options.batch_size * ranks
    if "steps" not in options.given:
        enough = round(ENOUGH_UPDATES * options.accum * rows / dataset.rows_per_epoch)
        most = MOST_EPOCHS if options.loss in ("classify", "regress") else FEWEST_EPOCHS
        options = options.defaulting(epochs=min(max(enough, FEWEST_EPOCHS), most))
    return options.replace(steps=dataset.steps_for(options.epochs, rows)) if options.epochs else options


def rate_of_all_weights(config: ModelConfig) -> float:
    return RATE * min(1.0, RATE_SIZE / (config.num_hidden_layers * config.hidden_size))


def _row_length(lengths: Lengths, config: ModelConfig, step_tokens: float, is_packed: bool) -> int:
    """Gives the shortest usual row that leaves little padding, since attention costs a row's square."""
    longest = lengths.longest
    shortest = math.ceil(longest / ROW_MULTIPLE) * ROW_MULTIPLE
    # Only a row that holds a pair may be longer than the model's positions.
    limit = config.longest_text * (1 if longest <= config.longest_text else 2)
    if not is_packed:
        return min(shortest, limit)
    most = min(limit, max(1.5 * shortest, min(step_tokens, 4 * shortest)))
    usual = [each for each in USUAL_LENGTHS if longest <= each <= most] or [min(shortest, limit)]
    shares = [padding_share(tokens_in_rows(plan_rows(lengths.tokens, each)), each) for each in usual]
    return usual[int(np.argmin(np.maximum(shares, GOOD_PADDING)))]
