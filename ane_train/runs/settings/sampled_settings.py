"""The defaults of a run in which the model writes its own replies. `settle` applies them."""

from __future__ import annotations

import math

from ane_train.data import Dataset, Tokenizer
from ane_train.data.dataset import steps_for
from ane_train.data.rows.lengths import ROW_MULTIPLE, Lengths
from ane_train.data.rows.prompts import Prompts
from ane_train.data.tokens.thoughts import may_think
from ane_train.inference.request import DEFAULT_TOKENS
from ane_train.options import Options
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.training.rewards.built_in import EXACT_MATCH

FEWEST_STEPS, MOST_STEPS = 40, 500
"""Between these, a run makes one pass over its prompts."""
SHORTEST_ROW = 256
PASSES_IN_A_STEP, WIDEST_PASS = 16, 1024
"""If every reply were as long as it may be, a step would have about so many passes."""
SPARE_TOKENS = 4


def for_sampling(options: Options) -> Options:
    """Settles what needs no data."""
    if options.accum != 1 and "accum" in options.given:
        raise Error("each step of this run is an update, so --accum has no effect; raise --prompts-per-step")
    if options.compact_vocab:
        raise Error("--compact-vocab is not possible, because the model may write any token")
    if options.reward and options.group_size < 2:
        raise Error(
            "--group-size must be at least 2, because a reply is compared with the others of its group"
        )
    if options.teacher:
        options = options.defaulting(group_size=1, divergence="reverse")
    return options.defaulting(accum=1, **({"beta": 0.0} if options.reward else {}))


def with_room_for_replies(
    options: Options,
    lengths: Lengths,
    tokenizer: Tokenizer | None,
    positions: int,
    has_fixed_rows: bool,
    is_checked: bool,
) -> Options:
    """Gives rows that hold the longest prompt and reply. `is_checked` says that this was tried before."""
    is_fixed = has_fixed_rows or "seq_len" in options.given
    limit, prompt = options.seq_len if is_fixed else positions, lengths.longest_prompt
    room = limit + 1 - prompt if limit < positions else limit - prompt
    wanted = options.max_tokens or _reply_limit(options, lengths, tokenizer)
    if room < min(wanted, options.max_tokens or ROW_MULTIPLE) and not is_checked:
        rows = f"rows of {limit:,}; raise seq_len" if is_fixed else f"this model's {limit:,} positions"
        stop_unless_allowed(
            "truncation",
            f"the longest prompt has {prompt:,} tokens, so a reply of {wanted:,} would not fit in {rows}; "
            "shorten the prompts, or lower --max-tokens",
        )
    if not options.max_tokens and room >= ROW_MULTIPLE:
        wanted = min(wanted, room)
    options = options.replace(max_tokens=wanted)
    if not is_fixed:
        needed = max(SHORTEST_ROW, prompt + wanted - 1, 0 if lengths.are_prompts else lengths.longest - 1)
        options = options.replace(seq_len=min(limit, math.ceil(needed / ROW_MULTIPLE) * ROW_MULTIPLE))
    if has_fixed_rows:
        return options
    width = min(WIDEST_PASS, options.prompts_per_step * options.group_size * wanted // PASSES_IN_A_STEP)
    unit = options.lanes or 1
    return options.defaulting(batch_size=unit * max(1, width // (unit * options.seq_len)))


def with_length(options: Options, dataset: Dataset, ranks: int) -> Options:
    prompts, per_step = Prompts(dataset.training).per_epoch, options.prompts_per_step * ranks
    if options.epochs is not None:
        return options.replace(steps=steps_for(options.epochs, prompts / per_step))
    return options.defaulting(steps=min(max(math.ceil(prompts / per_step), FEWEST_STEPS), MOST_STEPS))


def _reply_limit(options: Options, lengths: Lengths, tokenizer: Tokenizer | None) -> int:
    """Gives generation's usual limit, unless no reply longer than the longest answer can earn anything."""
    if options.reward != (EXACT_MATCH,) or not tokenizer or may_think(tokenizer):
        return DEFAULT_TOKENS
    answers = {
        answer
        for tokens, entries in lengths.origin
        for entry in entries
        for answer in tokens.fields(entry)["answers"]
    }
    return max((len(tokenizer.encode(answer, start=False)) for answer in answers), default=0) + SPARE_TOKENS
