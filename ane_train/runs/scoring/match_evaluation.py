"""Scores a model by how many of its greedy replies are exactly the data's, for `eval`."""

from __future__ import annotations

import itertools
from dataclasses import asdict

from ane_train.data import Dataset
from ane_train.data.records.classes import look_like_classes
from ane_train.inference.exact_match import find_misses
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runs.scoring.generating import open_generator
from ane_train.runs.scoring.scored_data import ScoredData
from ane_train.runs.scoring.scores import Scores, written_class_scores

MISSES_SHOWN = 5


def match_result(
    model: Model, options: Options, data: ScoredData, dataset: Dataset, by_source: Scores
) -> Scores:
    """Gives the exact matches of all sources, and adds each source's own to its result."""
    assert dataset.tokenizer
    misses, tried, expected = [], 0, list[str]()
    with open_generator(model, dataset.tokenizer, options) as generator:
        for source in data.sources(dataset):
            own = by_source[source.name]
            exchanges = list(itertools.islice(dataset.exchanges(sources=[source]), own["examples"]))
            expected += (each.reply.strip() for each in exchanges)
            missed, replies = find_misses(generator, exchanges)
            if replies:
                own |= {"exact_match": (replies - len(missed)) / replies, "replies": replies}
            misses += missed
            tried += replies
    shown = [asdict(miss) for miss in misses[:MISSES_SHOWN]]
    result = {"exact_match": (tried - len(misses)) / tried, "replies": tried, "misses": shown}
    if data.has_classes(dataset) or look_like_classes(expected):
        result |= written_class_scores(expected, misses)
    return result
