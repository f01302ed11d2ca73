"""The defaults of `finetune`, most of which follow from the data; see docs/reference/options.md."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from typing import Any

from ane_train.data import Dataset
from ane_train.data.lengths import ROW_MULTIPLE, Lengths
from ane_train.errors import Error
from ane_train.model import Model, ModelConfig
from ane_train.options import Options
from ane_train.runs import length

log = logging.getLogger("ane_train")

COMMAND = "finetune"

RANK = 16
EPOCHS = 3.0

LONGEST_ROW = 2048
STEP_TOKENS = 256
FEWEST_STEPS = 32
"""Little data gets smaller steps, so that an epoch still has about this many."""
SLACK = 2 * ROW_MULTIPLE
"""How much longer than such a step a row may be, to spare padding. There, updates matter more."""

ENOUGH_UPDATES = 150
"""Only a run with more steps than this adds several up for an update."""
MOST_UPDATE_TOKENS = 4096

RATE, RATE_WIDTH = 1e-3, 576
"""The learning rate for a model of that width, in a run of up to ENOUGH_UPDATES."""
LEAST_RATE = 1e-4
WARMUP_SHARE = 0.05

VALIDATIONS = 6
MOST_STEPS_BETWEEN_VALIDATIONS = 500
SAMPLE_TOKENS = 64


def first_defaults(options: Options, given: Collection[str]) -> Options:
    """Those that are known before the model and the data are open."""
    if not options.data:
        raise Error("--data is needed: files, a folder or a data set's name")
    defaults: dict[str, Any] = {"pack": True, "sample_tokens": SAMPLE_TOKENS}
    defaults |= {
        "batch_size": max(options.batch_size, options.lanes or 1)
    }  # the least; the data may raise it
    defaults |= {} if "steps" in given else {"epochs": EPOCHS}
    defaults |= {} if options.adapter else {"lora_rank": RANK}
    return _unless_given(options, given, **defaults)


def row_length(config: ModelConfig, pack: bool, lengths: Lengths) -> int:
    """As short as little padding allows, because attention's work grows with the square of a row."""
    pack, limit = pack and not lengths.paired, min(LONGEST_ROW, config.max_position_embeddings)
    if (wanted := _step_tokens(lengths)) < STEP_TOKENS:
        limit = min(limit, lengths.row_length(limit, pack=False, least=wanted) + SLACK)
    return lengths.row_length(limit, pack)


def with_batch_size(options: Options, given: Collection[str], dataset: Dataset) -> Options:
    """Several short rows make a step, in a multiple of the rows that the loss and the lanes need."""
    unit = options.batch_size
    multiple = max(1, round(_step_tokens(dataset.lengths) / (unit * dataset.seq_len)))
    return _unless_given(options, given, batch_size=unit * multiple)


def scaled_defaults(options: Options, given: Collection[str], model: Model, ranks: int) -> Options:
    """Those that follow from the length of the run."""
    step_tokens, steps = options.batch_size * options.seq_len * ranks, options.steps
    accum = max(1, min(steps // ENOUGH_UPDATES, MOST_UPDATE_TOKENS // step_tokens))
    options = _unless_given(options, given, accum=accum)
    accum, updates = options.accum, length.updates(options)
    between = min(math.ceil(updates / VALIDATIONS), math.ceil(MOST_STEPS_BETWEEN_VALIDATIONS / accum)) * accum
    warmup = min(steps, math.ceil(WARMUP_SHARE * updates) * accum)
    options = _unless_given(options, given, warmup=warmup, eval_every=between, save_every=between)
    if not model.adapter:
        return options
    if not model.pretrained:
        log.warning(
            f"{model.name} has random weights, on which an adapter learns little; "
            "--lora-rank 0 trains every weight"
        )
    rate = RATE * math.sqrt(min(1, RATE_WIDTH / model.config.hidden_size))
    rate *= min(1, ENOUGH_UPDATES / updates) ** 0.25
    return _unless_given(options, given, lr=float(f"{max(rate, LEAST_RATE):.2g}"))


def _step_tokens(lengths: Lengths) -> int:
    return min(STEP_TOKENS, int(lengths.tokens.sum()) // FEWEST_STEPS)


def _unless_given(options: Options, given: Collection[str], **defaults: Any) -> Options:
    return options.replace(**{name: value for name, value in defaults.items() if name not in given})
