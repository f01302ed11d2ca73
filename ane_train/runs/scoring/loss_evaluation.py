"""Scores a model that writes text by the loss of an objective, for `eval`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ane_train.autotune.folds import with_wide_batches
from ane_train.autotune.memory import Budget
from ane_train.data import Batch, Dataset
from ane_train.data.rows.lengths import USUAL_ROW
from ane_train.data.rows.mixture import Source as DataSource
from ane_train.model import Model
from ane_train.options import PAIRED_LOSSES, Options
from ane_train.runs.scoring.entrants import Entrant, Entrants
from ane_train.runs.scoring.match_evaluation import match_result
from ane_train.runs.scoring.scored_data import ScoredData
from ane_train.runs.scoring.scores import Scores
from ane_train.runs.scoring.taught_base import Additions
from ane_train.runs.scoring.teacher_evaluation import own_replies, with_room_to_write
from ane_train.runs.stepping.validation import mixed_score
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.training import Evaluator
from ane_train.training.losses import Score
from ane_train.training.objectives import OBJECTIVES, Objective, objective_name
from ane_train.training.objectives.base import Arrays, Course

LARGEST_LOSS = math.log(sys.float_info.max)
"""The perplexity of a larger one is no float."""


class LossEvaluation:
    """Scores the models one after another. The first sets the baseline with which all are compared."""

    def __init__(self, entrants: Entrants, data: ScoredData, exact_match: bool) -> None:
        self._entrants, self._data, self._asked = entrants, data, entrants.options
        self._exact_match = exact_match
        self._baseline: Arrays | None = None
        self._reference = ""
        self._writer: Entrant | None = None
        self._written: dict[str, list[Batch]] = {}
        """That model's own replies by source, which a teacher is to score."""

    def result(
        self, entrant: Entrant, model: Model, dataset: Dataset, additions: Additions | None, scratch: Path
    ) -> tuple[Scores, Score]:
        """Gives the result, and the score that it is from. The objective may keep its work in `scratch`."""
        data = self._data
        if dataset.lengths.are_prompts and self._asked.loss in ("auto", "sft", *PAIRED_LOSSES):
            raise Error("the run held out only prompts; to measure a loss on replies, give --data")
        options, label, sources = self._settled(dataset), data.label(dataset), data.sources(dataset)
        if options.teacher and (options.on_policy or dataset.lengths.are_prompts):
            options = with_room_to_write(model, dataset, self._asked)
            if self._writer is not entrant:  # Models that stand in for one are scored on the same replies.
                self._written = own_replies(model, dataset, sources, options)
                self._writer = entrant
        elif "batch_size" not in self._asked.given and options.eval_batches is None:
            options = with_wide_batches(options, Budget.of(model, backward=False))
        if self._exact_match and not next(dataset.exchanges(bool(data.held_out)), None):
            raise Error(f"--exact-match needs prompts with replies, and there are none in {label}")
        with Evaluator(model, options) as evaluator, evaluator.evaluating():
            objective, batches = evaluator.objective(dataset.paired), partial(self._batches, dataset, options)
            if self._baseline is None:
                self._restore_reference(objective, entrant, model, additions, options.loss)
                self._baseline = objective.baseline(batches, alone=len(self._entrants.all) == 1)
            objective.restore(self._baseline)
            distilled = self._entrants.distilled
            lender = distilled.run.path if distilled and distilled.run else None
            objective.expect(Course(batches, dataset.tokenizer, scratch, lender))
            scores = []
            for each in sources:
                watched = Phase("Evaluating", unit="batches").over(self._batches_of(each, dataset, options))
                scores.append(Score.of_all(map(evaluator.score, watched)))
            evaluator.check_scores()
        score = mixed_score(sources, scores)
        if not score.means:
            raise Error(f"there is nothing to measure in {label}")
        if not (loss := score.means[objective.cross_entropy]) < LARGEST_LOSS:
            raise Error(f"its loss is {loss}, so its weights have diverged")
        result = _figures(score, objective)
        if options.teacher:
            result |= {"teacher": options.teacher, "divergence": options.divergence}
            result["on_policy"] = bool(options.on_policy)
        if dataset.paired:
            result["pairs"] = score.count
        if self._baseline:
            result["reference"] = self._reference
        by_source = {each.name: _figures(own, objective) for each, own in zip(sources, scores, strict=True)}
        if self._exact_match or data.has_classes(dataset):
            result |= match_result(model, options, data, dataset, by_source)
        if dataset.is_mixed:
            result["sources"] = by_source
        if additions:
            result["given"] = additions.to_json()
        about = {"model": entrant.name, "data": label, "device": evaluator.units}
        return result | about | {"objective": options.loss, "seq_len": options.seq_len}, score

    def _restore_reference(
        self, objective: Objective, entrant: Entrant, model: Model, additions: Additions | None, loss: str
    ) -> None:
        """Gives the objective the state from which it makes the baseline, and notes whose that is."""
        if additions and objective.takes_pairs:  # Its new rows are part of the reference.
            self._reference = entrant.name
            objective.restore(model.adapter.parameters if model.adapter else {})
        else:
            self._reference = self._entrants.name_of_reference(entrant, model)
            objective.restore(self._entrants.stored_baseline(entrant, loss))

    def _settled(self, dataset: Dataset) -> Options:
        asked = self._asked
        is_for_other_data = asked.is_paired and not dataset.paired and "loss" not in asked.given
        loss = objective_name("auto" if is_for_other_data else asked.loss, dataset.paired)
        if dataset.paired and not OBJECTIVES[loss].takes_pairs:
            raise Error(f"the held-out split is of pairs; to measure replies with --loss {loss}, give --data")
        if OBJECTIVES[loss].takes_pairs and not dataset.paired:
            raise Error(f"--loss {loss} needs records with chosen and rejected, and the data has none")
        unit = 2 if dataset.paired and not dataset.summary.packed else 1
        rows = unit * max(1, USUAL_ROW // (unit * dataset.seq_len))
        if self._data.held_out and (stored := self._entrants.runs[0].stored):
            rows = -(-stored.batch_size // unit) * unit
        options = asked.defaulting(batch_size=rows)
        return options.replace(
            loss=loss,
            seq_len=dataset.seq_len,
            pack=dataset.summary.packed,
            share_prefixes=dataset.summary.shares_prefixes,
        )

    def _batches(self, dataset: Dataset, options: Options) -> Iterator[Batch]:
        for source in self._data.sources(dataset):
            yield from self._batches_of(source, dataset, options)

    def _batches_of(self, source: DataSource, dataset: Dataset, options: Options) -> Iterator[Batch]:
        if options.on_policy:
            return iter(self._written[source.name])
        return self._data.batches(source, dataset, options)


def _figures(score: Score, objective: Objective) -> Scores:
    result = dict[str, Any](score.means)
    if objective.has_perplexity:
        result["perplexity"] = math.exp(min(result[objective.cross_entropy], LARGEST_LOSS))
    return result | {"examples": score.examples, "tokens": score.targets}
