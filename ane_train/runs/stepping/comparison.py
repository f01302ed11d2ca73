"""One prompt from the data, answered before and after training."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Any

from ane_train.data import Dataset
from ane_train.data.dataset import Exchange
from ane_train.runs.loading.system_prompt import SystemTurns, shared_system_prompt

CANDIDATES = 8
"""The shortest of this many is shown."""
TEXT_TOKENS = 24
"""Of plain text, this many are the prompt, and as many again are what should follow."""


@dataclass(frozen=True)
class Question:
    exchange: Exchange
    held_out: bool
    system: str | None = None
    """The example's system turn, if that is not the run's default. A prompt like it needs that too."""

    def to_json(self, before: str | None, after: str) -> dict[str, Any]:
        asked = {"prompt": self.exchange.prompt, "expected": self.exchange.reply or None}
        return asked | {"held_out": self.held_out, "system": self.system, "before": before, "after": after}


def choose_question(dataset: Dataset, positions: int) -> Question | None:
    """Picks a prompt that the model has room for, from the held-out data if it can."""
    if not dataset.tokenizer:
        return None
    for held_out in (True, False):
        some = islice(dataset.exchanges(held_out), CANDIDATES)
        if fitting := [each for each in some if len(each.prompt_ids) < min(positions, dataset.seq_len + 1)]:
            shortest = min(fitting, key=lambda each: len(each.prompt_ids + each.reply_ids))
            system = SystemTurns(dataset.tokenizer).find(shortest.prompt)
            is_default = not system or system == shared_system_prompt(dataset)
            return Question(shortest, held_out, None if is_default else system)
    if next(dataset.exchanges(held_out=False), None):
        return None
    batch = next(dataset.validation_batches(1, 1), None) or dataset.train_batch(0, 1)
    ids = batch.tokens[0, : batch.targets + 1]
    if batch.segments is not None:
        ids = batch.tokens[0, batch.segments[0] == 1]
    cut = min(TEXT_TOKENS, len(ids) // 2)
    prompt, rest = ids[:cut].tolist(), ids[cut : cut + TEXT_TOKENS].tolist()
    decoder = dataset.tokenizer.stream_decoder(prompt)
    follows = "".join(map(decoder.step, rest)) + decoder.flush()
    exchange = Exchange(prompt, rest, dataset.tokenizer.decode(prompt), follows)
    return Question(exchange, bool(dataset.validation))
