"""Scores a model by the rewards of its greedy replies, for `eval`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ane_train.data import Dataset
from ane_train.data.rows.mixture import Source
from ane_train.data.rows.prompts import Prompts
from ane_train.inference.generator import require_tokenizer
from ane_train.model import Model
from ane_train.options import Options, longest_row
from ane_train.runs.scoring.generating import open_generator
from ane_train.runs.settings.sampled_settings import with_room_for_replies
from ane_train.runs.stepping.validation import mixed_score
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.training.losses import Score
from ane_train.training.rewards.judge import Judge, score_of
from ane_train.training.rollouts import greedy_continuations


def with_runs_reward(asked: Options, stored: Options) -> Options:
    """Takes a run's rewards, and on its held-out prompts the room that it gave a reply."""
    if "reward" not in asked.given:
        asked = asked.defaulting(reward=stored.reward, reward_weights=stored.reward_weights)
    # The run's limit may have followed from its own answers, and other data may have longer ones.
    if asked.reward == stored.reward and not (asked.data and stored.reward == ("exact-match",)):
        asked = asked.defaulting(max_tokens=stored.max_tokens)
    return asked


def reward_result(
    model: Model, dataset: Dataset, sources: Sequence[Source], asked: Options
) -> tuple[dict[str, Any], Score]:
    """Gives the mean reward, its parts and a few of the replies, and the score that they are from."""
    if not dataset.lengths.are_prompts:
        raise Error("the run was not trained on rewards, so it kept no columns to score with; give --data")
    tokenizer = require_tokenizer(model, dataset.tokenizer)
    positions = longest_row(model.config)
    options = with_room_for_replies(
        asked, dataset.lengths, tokenizer, positions, has_fixed_rows=False, is_checked=not asked.data
    )
    judge, scores = Judge(options), []
    judge.check(Prompts(dataset.training + dataset.validation))
    most = asked.eval_batches and asked.eval_batches * options.batch_size
    with open_generator(model, tokenizer, options) as generator:
        for source in sources:
            prompts = list(itertools.islice(Prompts([source]), most))
            written = generator.finish_all(greedy_continuations(prompts, options))
            replies = [each.written for each in Phase("Writing replies", len(prompts)).over(written)]
            scores.append(score_of(judge.verdicts(prompts, replies, tokenizer), prompts))
        device = generator.device.description
    score = mixed_score(sources, scores)
    result = _figures(score) | {"samples": score.replies, "max_tokens": options.max_tokens}
    if dataset.is_mixed:
        result["sources"] = {each.name: _figures(own) for each, own in zip(sources, scores, strict=True)}
    return result | {"device": device, "objective": "grpo"}, score


def _figures(score: Score) -> dict[str, Any]:
    return score.means | {"examples": score.examples}
