"""Scores the model on batches that it is not trained on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ane_train.data import Batch, Dataset
from ane_train.data.batch import stacked
from ane_train.data.rows.mixture import Source
from ane_train.kernels.choices import folded_steps
from ane_train.options import Options
from ane_train.runs.settings.length import source_batches
from ane_train.support.long_phases import Phase, Stopped
from ane_train.training import Trainer
from ane_train.training.losses import Score


def validate_sources(
    trainer: Trainer, dataset: Dataset, options: Options, should_stop: Callable[[], bool]
) -> list[Score]:
    """Scores the held-out data of each source by itself."""
    scores = []
    for source in dataset.validation:
        count = source_batches(options, source)
        batches = dataset.sampled_batches(source, options.batch_size, count)
        scores.append(validate(trainer, batches, count, should_stop))
    return scores


def mixed_score(sources: Sequence[Source], scores: Sequence[Score]) -> Score:
    """Gives a score whose means are those of the sources, averaged by their weights if all have one."""
    weights = [source.weight for source in sources if source.weight]
    if len(scores) == 1 or len(weights) < len(scores):
        return Score.of_all(scores)
    count, weighted = sum(score.count for score in scores), []
    for weight, score in zip(weights, scores, strict=True):
        factor = float(weight / sum(weights)) * count / score.count
        totals = {name: factor * total for name, total in score.totals.items()}
        by_example = [[factor * part for part in example] for example in score.by_example]
        weighted.append(replace(score, totals=totals, by_example=by_example))
    return Score.of_all(weighted)


def validate(
    trainer: Trainer, batches: Iterator[Batch], count: int, should_stop: Callable[[], bool]
) -> Score:
    """Scores `count` batches, which the ranks share. If `should_stop` on any rank, all raise Stopped."""
    ranks = trainer.ranks
    own = itertools.islice(batches, ranks.rank, count, ranks.size)
    scores, is_cut = [], False
    with trainer.evaluating():
        watched = Phase("Validating", len(range(ranks.rank, count, ranks.size))).over(own)
        while folded := list(itertools.islice(watched, folded_steps(trainer.resolved_options))):
            if is_cut := should_stop():
                break
            scores.append(trainer.score(stacked(folded)))
    shares, cuts = zip(*ranks.gather((vars(Score.of_all(scores)), is_cut)), strict=True)
    if any(cuts):
        raise Stopped
    return Score.of_all(Score(**share) for share in shares)
