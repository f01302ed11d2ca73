"""Settles the options that the user left open. Every way of training comes through `settle`.

docs/reference/options.md sums these rules up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ane_train.autotune.lora_options import check_lora_options, with_adapter
from ane_train.data import Dataset, Tokenizer
from ane_train.data.rows.lengths import ROW_MULTIPLE, Lengths
from ane_train.data.rows.packing import Packing
from ane_train.model import Adapter, ModelConfig
from ane_train.options import Options, flag, longest_row
from ane_train.runs.settings import pooled_settings, sampled_settings
from ane_train.runs.settings.length import updates
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.cells import CELL_ROWS
from ane_train.support.errors import Error
from ane_train.support.wording import counted
from ane_train.training.objectives import OBJECTIVES, named_objective, objective_name, writes_replies

RANK = 16
EPOCHS = 3.0
SCRATCH_EPOCHS = 10.0
"""The most passes of `train` over plain text from random weights. Otherwise it is EPOCHS."""

STEP_TOKENS = 256
FEWEST_STEPS = 32
"""Little data gets smaller steps, so that an epoch still has about this many."""
LONG_PREFIX = 32
"""A prefix counts if a step has under this many times its tokens."""
SHARED_ROWS = 4
"""The rows of a step that is shared with the GPU, where that costs little."""
SLACK = 2 * ROW_MULTIPLE
"""How much longer than such a step a row may be, to spare padding. There, updates matter more."""

ENOUGH_UPDATES = 150
"""Only a run with more steps than this adds several up for an update."""
MOST_UPDATE_TOKENS = 4096

FINE_TUNE_LR = 5e-5
RATE, RATE_WIDTH = 1e-3, 576
"""An adapter's learning rate for a model of that width, in a run of up to ENOUGH_UPDATES."""
LEAST_RATE = 1e-4
WARMUP_SHARE, FINETUNE_WARMUP_SHARE = 0.1, 0.05

VALIDATIONS = 6
MOST_STEPS_BETWEEN_VALIDATIONS = 500
SAMPLE_TOKENS = 64


class Command(Enum):
    """Who asks for the training."""

    TRAIN = "train"
    FINETUNE = "finetune"
    TRAINER = "Trainer"
    """A program's own trainer, whose batch and rate are fixed before it meets any data."""


@dataclass(frozen=True)
class Facts:
    """What is known of a job so far. An option that waits for a missing fact keeps its plain default."""

    command: Command
    config: ModelConfig
    pretrained: bool
    adapter: Adapter | None = None
    """The one that the model brings, and that training goes on with."""
    ranks: int = 1
    lengths: Lengths | None = None
    dataset: Dataset | None = None
    tokenizer: Tokenizer | None = None


def settle(asked: Options, facts: Facts) -> Options:
    """Fills in what is neither stored in a run nor given by the user. Each rule sees those before it."""
    options = asked
    rules = [_for_objective, _for_packing, _for_rows, _for_length, _for_schedule]
    if pooled_settings.is_pooled(asked, facts.config):
        rules = [_for_pooled_batch, _for_pooled_schedule]
    for rule in (_for_adapter, *rules, _for_rate):
        options = rule(options, facts)
    return options


def merges_adapter(asked: Options, command: Command) -> bool:
    """Tells whether a model's own adapter is merged, so that every weight is trained."""
    if asked.adapter:
        return False
    return not asked.lora_rank if "lora_rank" in asked.given else command is Command.TRAIN


def _for_adapter(options: Options, facts: Facts) -> Options:
    if facts.adapter:
        return with_adapter(options, facts.adapter)
    # An adapter learns little on random weights.
    is_usual = facts.pretrained and not pooled_settings.trains_every_weight(facts.config)
    if facts.command is Command.FINETUNE and (is_usual or _asks_for_lora(options)):
        options = options.defaulting(lora_rank=RANK)
    check_lora_options(options)
    return options


def _asks_for_lora(options: Options) -> bool:
    return not options.given.isdisjoint(["lora_alpha", "lora_targets", "lora_layers", "quantize"])


def _for_objective(options: Options, facts: Facts) -> Options:
    if options.reward and options.teacher:
        raise Error("a run learns from --reward or from --teacher, not both; train with one, then the other")
    options = options.replace(loss=named_objective(options))
    if options.loss != "auto":
        _check_own_options(options, options.loss)
    if options.teacher and facts.lengths and facts.lengths.are_prompts:
        if facts.command is Command.TRAINER and options.on_policy != 1:
            raise Error("for records with no reply, make the Trainer with on_policy=1")
        options = options.replace(on_policy=1.0)
    if writes_replies(options):
        options = sampled_settings.for_sampling(options)
    if facts.lengths:
        paired = facts.lengths.paired
        name = objective_name(options.loss, paired)
        if OBJECTIVES[name].takes_pairs and not paired:
            raise Error(
                f"--loss {name} needs records with chosen and rejected, and the data has none; "
                "if the keys have other names, give them with --columns"
            )
        _check_own_options(options, name)
        if paired:  # For other data `auto` stays, so that `eval` can still take pairs.
            options = options.replace(loss=name)
    return options


def _check_own_options(options: Options, name: str) -> None:
    others = {option for kind in OBJECTIVES.values() for option in kind.own_options}
    for other in sorted(others.difference(OBJECTIVES[name].own_options)):
        if getattr(options, other) != getattr(Options, other):
            raise Error(f"{flag(other)} has no effect with --loss {name}, which this data is trained with")


def _for_pooled_batch(options: Options, facts: Facts) -> Options:
    if not (lengths := facts.lengths):
        return pooled_settings.without_data(options, facts.config)
    _check_own_options(options := options.replace(loss=lengths.pooled_loss), options.loss)
    if facts.command is Command.TRAINER:
        return options
    units = 2 if _needs_two_rows(options) else 1
    options = pooled_settings.without_data(options, facts.config)
    return pooled_settings.with_batch(options, lengths, facts.config, facts.ranks, units)


def _for_pooled_schedule(options: Options, facts: Facts) -> Options:
    if facts.dataset:
        options = pooled_settings.with_length(options, facts.dataset, facts.ranks)
    if facts.command is not Command.FINETUNE:
        return _for_schedule(options, facts)
    return _with_validations(options, WARMUP_SHARE) if facts.dataset else options


def _for_packing(options: Options, facts: Facts) -> Options:
    obstacle = _obstacle_to_trees(options, facts)
    if writes_replies(options):
        options = options.defaulting(share_prefixes=not obstacle, pack=True, batch_size=options.lanes or 1)
    elif facts.command is Command.FINETUNE:
        options = options.defaulting(share_prefixes=not obstacle and _gains_from_trees(options, facts))
        options = options.defaulting(pack=not options.is_paired, batch_size=options.lanes or 1)
    if options.share_prefixes:
        if obstacle:
            raise Error(f"--share-prefixes is not possible, because {obstacle}")
        options = options.replace(pack=True)
    if options.rows_together > 1 and not (facts.command is Command.TRAINER and facts.lengths):
        options = options.defaulting(batch_size=2 * (options.lanes or 1))
    return options


def _obstacle_to_trees(options: Options, facts: Facts) -> str | None:
    if "pack" in options.given and not options.pack:
        return "the rows are not packed"
    if facts.config.network.is_recurrent:
        return "this model has layers that hand a state from token to token"
    if writes_replies(options) and facts.config.is_long(_positions(facts)):
        return "this model reads a prompt differently once its reply has grown long"
    if facts.lengths and not facts.lengths.is_stream and facts.config.is_long(facts.lengths.longest):
        return "this model reads a prefix differently in its longest examples"
    return None


def _gains_from_trees(options: Options, facts: Facts) -> bool:
    """Says whether examples have something to share, or some are so long that others need cells."""
    if not (lengths := facts.lengths):
        return options.is_paired
    if lengths.paired:
        limit = options.seq_len if "seq_len" in options.given else _positions(facts)
        return lengths.longest_tree <= limit + 1
    longest = lengths.shortest_row(_positions(facts), Packing.TREES)
    return not lengths.is_stream and (bool(lengths.prefixes.shared.any()) or longest in CELL_ROWS)


def _positions(facts: Facts) -> int:
    return longest_row(facts.config)


def _for_rows(options: Options, facts: Facts) -> Options:
    positions, packing = _positions(facts), Packing.of(options.pack, options.share_prefixes)
    options = options.defaulting(seq_len=min(options.seq_len, positions))
    if not (lengths := facts.lengths):
        return options
    if writes_replies(options):
        has_fixed_rows, is_checked = facts.command is Command.TRAINER, facts.dataset is not None
        options = sampled_settings.with_room_for_replies(
            options, lengths, facts.tokenizer, positions, has_fixed_rows, is_checked
        )
        if _needs_two_rows(options) and not has_fixed_rows:
            options = options.defaulting(batch_size=max(options.batch_size, 2 * (options.lanes or 1)))
        return options
    rows = _rows_to_share(options, lengths, packing) if facts.command is Command.FINETUNE else 1
    if facts.command is not Command.TRAINER and "seq_len" not in options.given:
        options = options.replace(seq_len=_row_length(lengths, positions, packing, rows))
    # With a data set, the examples have been laid in rows, and this has been said.
    if "seq_len" not in options.given and not facts.dataset and (cut := lengths.cut_by(options.seq_len)):
        limit = f"the {positions:,} that this model is made for; shorten or remove them"
        if facts.command is Command.TRAINER:
            limit = f"this trainer's rows of {options.seq_len:,}; make it with seq_len={lengths.longest - 1}"
        problem = f"with up to {lengths.longest:,} tokens, {counted(cut, 'example')} would be cut to {limit}"
        stop_unless_allowed("truncation", problem)
    if facts.command is Command.FINETUNE:
        unit = options.batch_size  # The loss and the lanes need a multiple of it.
        prefix = _mean_prefix(lengths) if packing is Packing.TREES else 0
        multiple = round(_step_tokens(lengths, packing) / (unit * max(1, options.seq_len - prefix)))
        multiple = max(multiple, 2 if _needs_two_rows(options) else 1)
        options = options.defaulting(batch_size=unit * multiple)
    return options


def _needs_two_rows(options: Options) -> bool:
    share = options.gpu_share
    return not isinstance(share, str) and 0 < share < 1 and options.device != "gpu"


def _rows_to_share(options: Options, lengths: Lengths, packing: Packing) -> int:
    """Gives the rows into which a step is cut, so that the GPU can take some. Each repeats any prefix."""
    if not _needs_two_rows(options) and (options.gpu_share != "auto" or options.device == "gpu"):
        return 1
    prefix = _mean_prefix(lengths) if packing is Packing.TREES else 0
    affordable = _step_tokens(lengths, packing) // max(1, 2 * prefix)
    return max(2 if _needs_two_rows(options) else 1, min(SHARED_ROWS, affordable))


def _row_length(lengths: Lengths, limit: int, packing: Packing, rows: int) -> int:
    """Gives rows as short as little padding allows, because attention's work grows with their square."""
    if lengths.paired and packing is not Packing.TREES:
        packing = Packing.NONE
    wanted, least = _step_tokens(lengths, packing) // rows, ROW_MULTIPLE
    # Beside a prefix the examples are short, so the same slack would cost many more updates.
    slack = min(SLACK, wanted // 2) if packing is Packing.TREES else SLACK
    if packing is Packing.TREES and (prefix := _mean_prefix(lengths)) * LONG_PREFIX > wanted:
        # A step then has as few rows as it can, each with the prefix. It may be a little short, to be usual.
        least = wanted = wanted * 7 // 8 + prefix
    if _step_tokens(lengths, packing) < STEP_TOKENS or rows > 1:
        limit = min(limit, lengths.shortest_row(limit, packing, least=wanted) + slack)
    return lengths.row_length(limit, packing, least)


def _step_tokens(lengths: Lengths, packing: Packing) -> int:
    """Counts the tokens of a step, beside any prefix that its examples share."""
    if packing is not Packing.TREES:
        return min(STEP_TOKENS, int(lengths.tokens.sum()) // FEWEST_STEPS)
    usual = int((lengths.tokens - lengths.prefixes.shared).sum()) // FEWEST_STEPS
    # Every step computes the prefix, so a long one is worth up to half of the updates.
    return min(STEP_TOKENS, max(usual, min(_mean_prefix(lengths), 2 * usual)))


def _mean_prefix(lengths: Lengths) -> int:
    return int(lengths.prefixes.shared[:: 2 if lengths.paired else 1].mean())


def _for_length(options: Options, facts: Facts) -> Options:
    if writes_replies(options):
        return sampled_settings.with_length(options, facts.dataset, facts.ranks) if facts.dataset else options
    if facts.command is Command.FINETUNE and "steps" not in options.given:
        options = options.defaulting(epochs=EPOCHS)
    if not (dataset := facts.dataset):
        return options
    rows = options.batch_size * facts.ranks
    if options.epochs is not None:
        return options.replace(steps=dataset.steps_for(options.epochs, rows))
    most = SCRATCH_EPOCHS if dataset.lengths.is_stream and not facts.pretrained else EPOCHS
    return options.defaulting(steps=min(Options.steps, dataset.steps_for(most, rows)))


def _for_schedule(options: Options, facts: Facts) -> Options:
    if facts.command is not Command.FINETUNE:
        return options.defaulting(warmup=min(Options.warmup, _first_steps(options, WARMUP_SHARE)))
    options = options.defaulting(sample_tokens=SAMPLE_TOKENS)
    if not facts.dataset:
        return options
    step_tokens = options.batch_size * options.seq_len * facts.ranks
    accum = max(1, min(options.steps // ENOUGH_UPDATES, MOST_UPDATE_TOKENS // step_tokens))
    if not writes_replies(options):
        options = options.defaulting(accum=accum)
    return _with_validations(options, FINETUNE_WARMUP_SHARE)


def _with_validations(options: Options, warmup_share: float) -> Options:
    most_updates = math.ceil(MOST_STEPS_BETWEEN_VALIDATIONS / options.accum)
    between = min(math.ceil(updates(options) / VALIDATIONS), most_updates) * options.accum
    warmup = _first_steps(options, warmup_share)
    return options.defaulting(warmup=warmup, eval_every=between, save_every=between)


def _first_steps(options: Options, share: float) -> int:
    """Counts the steps of the first `share` of the updates."""
    return min(options.steps, math.ceil(round(share * updates(options), 9)) * options.accum)


def _for_rate(options: Options, facts: Facts) -> Options:
    if facts.command is Command.TRAINER:
        return options
    if not options.lora_rank and facts.pretrained:
        is_pooled = pooled_settings.is_pooled(options, facts.config)
        rate = pooled_settings.rate_of_all_weights(facts.config) if is_pooled else FINE_TUNE_LR
    elif options.lora_rank and facts.command is Command.FINETUNE:
        rate = RATE * math.sqrt(min(1, RATE_WIDTH / facts.config.hidden_size))
        rate = _rounded(max(LEAST_RATE, rate * min(1, ENOUGH_UPDATES / updates(options)) ** 0.25))
    else:
        return options
    objective = OBJECTIVES[objective_name(options.loss, paired=False)]
    return options.defaulting(lr=_rounded(rate * objective.rate_share(bool(options.lora_rank))))


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def check_length(given: Mapping[str, Any]) -> None:
    if given.get("epochs") is not None and "steps" in given:
        raise Error("--epochs and --steps both say how long to train; give one of them")
