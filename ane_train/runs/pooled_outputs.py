"""Runs tokenised texts through a model with a pooled head, in packed rows, for the outputs of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ane_train.data.pooled.batches import batch_of_texts
from ane_train.data.pooled.table import Tokens
from ane_train.data.rows.packing import Deal
from ane_train.kernels.spec import aligned
from ane_train.model import Model
from ane_train.options import PROGRAM_OPTIONS, Options
from ane_train.runtime.pooling import example_places
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.training import Evaluator

READING_OPTIONS = ("seq_len", "batch_size", "quantize", "allow", "device", "offload", *PROGRAM_OPTIONS)
"""The options that both `embed` and `predict` take."""
SHORTEST_ROW = 64
"""Attention costs the square of a row's length, so rows are only as long as the texts need."""
TOKENS_AT_ONCE = 1024


def outputs_of_texts(
    model: Model, texts: Sequence[Tokens], asked: Options, doing: str
) -> tuple[np.ndarray, str]:
    """Gives the head's outputs, [texts, outputs], and the units that made them. `doing` names the work."""
    lengths = np.array([len(each.ids) for each in texts])
    longest = int(lengths.max())
    if longest > model.config.longest_text:
        raise Error(f"a text has {longest:,} tokens, and {model.name} takes {model.config.longest_text:,}")
    seq_len = min(max(aligned(longest), SHORTEST_ROW), model.config.longest_text)
    deal = Deal(lengths, seq_len)
    count = asked.defaulting(batch_size=min(len(deal), max(1, TOKENS_AT_ONCE // seq_len))).batch_size
    options = asked.replace(adapter=None, loss="auto", seq_len=seq_len, batch_size=count, pack=True)
    outputs = np.empty((len(texts), model.config.network.head.outputs), np.float32)
    with Evaluator(model, options) as evaluator, evaluator.evaluating():
        phase, done = Phase(doing, len(texts), "texts"), 0
        for first in range(0, len(deal), count):
            rows = [deal.items(row, key=0) for row in range(len(deal))[first : first + count]]
            batch = batch_of_texts([[texts[item] for item in row] for row in rows], len(rows), seq_len)
            indices = [item for row in rows for item in row]
            outputs[indices] = evaluator.logprobs(batch)[example_places(batch)]
            phase.reach(done := done + len(indices))
        evaluator.check_scores()
        return outputs, evaluator.units
