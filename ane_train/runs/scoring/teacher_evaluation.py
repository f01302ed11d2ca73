"""What `eval` needs to score a model by its divergence from a teacher."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ane_train.data import Batch, Dataset
from ane_train.data.rows.mixture import Source
from ane_train.data.rows.packing import Packing
from ane_train.data.rows.prompts import Prompts
from ane_train.data.rows.replies import Written, reply_batches
from ane_train.inference.generator import require_tokenizer
from ane_train.model import Model
from ane_train.options import Options, longest_row
from ane_train.runs.scoring.generating import open_generator
from ane_train.runs.settings.sampled_settings import with_room_for_replies
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.training.objectives import named_objective
from ane_train.training.rollouts import held_out_continuations


def with_runs_teacher(asked: Options, stored: Options | None) -> Options:
    """Takes a run's teacher and its way of scoring, unless another loss is asked for."""
    asked = asked.replace(loss=named_objective(asked))
    if stored and asked.loss == stored.loss:
        asked = asked.defaulting(divergence=stored.divergence)
        if not asked.teacher:
            asked = asked.defaulting(teacher=stored.teacher, teacher_quantize=stored.teacher_quantize)
        if stored.on_policy:
            drawn = {name: getattr(stored, name) for name in ("max_tokens", "temperature")}
            asked = asked.defaulting(on_policy=1.0, **drawn)
    if asked.teacher and asked.loss != "distill":
        raise Error(f"--teacher has no effect with --loss {asked.loss}")
    if asked.on_policy not in (0, 1) or (asked.on_policy and not asked.teacher):
        raise Error("--on-policy goes with a teacher here, and is 1 for a model's own replies, or else 0")
    return asked


def with_room_to_write(model: Model, dataset: Dataset, asked: Options) -> Options:
    """Gives rows that hold each prompt with a reply of the model's own."""
    positions = longest_row(model.config)
    options = asked.replace(loss="distill", on_policy=1.0, pack=True, share_prefixes=False)
    return with_room_for_replies(
        options,
        dataset.lengths,
        dataset.tokenizer,
        positions,
        has_fixed_rows=False,
        is_checked=not asked.data,
    )


def own_replies(
    model: Model, dataset: Dataset, sources: Sequence[Source], options: Options
) -> dict[str, list[Batch]]:
    """Has the model answer each source's prompts, with the draws of a run's validation."""
    most, found = options.eval_batches and options.eval_batches * options.batch_size, {}
    with open_generator(model, require_tokenizer(model, dataset.tokenizer), options) as generator:
        for source in sources:
            asked = held_out_continuations(list(itertools.islice(Prompts([source]), most)), options)
            whole = Phase("Writing replies", len(asked)).over(generator.finish_all(asked))
            replies = [Written(each.prompt, each.written) for each in whole]
            found[source.name] = list(
                reply_batches(replies, options.batch_size, options.seq_len, Packing.WHOLE)
            )
    return found
