"""`ane_train.evaluate`: scores models on all of some data, each in the same way."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from ane_train import formats
from ane_train.data.pooled.dataset import PooledDataset
from ane_train.model import Model
from ane_train.options import DEVICE_OPTIONS, POOLED_LOSSES, Options
from ane_train.runs.loading import inputs
from ane_train.runs.scoring import pooled_scoring
from ane_train.runs.scoring.confusion_picture import check_picture, write_picture
from ane_train.runs.scoring.entrants import Entrant, Entrants, Source
from ane_train.runs.scoring.loss_evaluation import LossEvaluation
from ane_train.runs.scoring.reward_evaluation import reward_result
from ane_train.runs.scoring.scored_data import ScoredData
from ane_train.support.allowances import allowing
from ane_train.support.errors import Error
from ane_train.support.keywords import ScoringKeywords
from ane_train.training.losses import Score

INPUT_OPTIONS = (
    "tokenizer adapter quantize columns mix mask_prompt pack seq_len batch_size loss beta seed allow "
    "reward reward_weights max_tokens teacher teacher_quantize divergence on_policy"
)

Result = dict[str, Any]


def evaluate(
    model: Source | Sequence[Source],
    data: Any = None,
    *,
    exact_match: bool = False,
    confusion_matrix: str | os.PathLike[str] | None = None,
    **options: Unpack[ScoringKeywords],
) -> Any:
    """Gives what `ane-train eval --json` prints: a dictionary, or for a list of models a list of them.

    `model` is what `load` takes, or a Model. With no `data`, it is the data that a run held out.
    `confusion_matrix` names a PNG file to draw that in.
    """
    given = inputs.checked_keywords({**options, "data": data}, ("exact_match", "confusion_matrix"))
    if unknown := given.keys() - {"data", "eval_batches", *INPUT_OPTIONS.split(), *DEVICE_OPTIONS}:
        raise Error(f"{min(unknown)} is an option of training, and evaluate does not take it")
    if data is not None and not given["data"]:
        raise Error("the data holds no records")
    sources: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    results = Evaluation(sources, Options.from_keywords(**given), exact_match, confusion_matrix).results()
    return results if isinstance(model, list | tuple) else results[0]


class Evaluation:
    """Scores models one after another, so that only one is in memory."""

    def __init__(
        self,
        sources: Sequence[Source],
        asked: Options,
        exact_match: bool,
        picture: str | os.PathLike[str] | None = None,
    ) -> None:
        if not sources:
            raise Error("there is no model to score")
        if asked.eval_batches == 0:
            raise Error("--eval-batches must be at least 1; leave it out to measure all the data")
        if asked.adapter and (len(sources) > 1 or isinstance(sources[0], Model)):
            raise Error("--adapter goes with one model's name; to compare, name the adapter as a model")
        self._picture = check_picture(picture, len(sources)) if picture else None
        self._entrants = Entrants(sources, asked, exact_match)
        self._asked, self._exact_match = self._entrants.options, exact_match
        self._data = ScoredData(self._entrants)
        self._by_loss = LossEvaluation(self._entrants, self._data, exact_match)
        self.last_score: Score | None = None
        """What the last result was made from."""

    def results(self, stand_in: Model | None = None) -> list[Result]:
        """Gives each model's result, in the order named. `stand_in` is scored in the model's place."""
        # The first to be scored sets the baseline, which a run has if its objective kept one.
        order = sorted(self._entrants.all, key=lambda each: not self._entrants.has_baseline(each))
        with allowing(self._asked.allow), tempfile.TemporaryDirectory() as scratch:
            results = {entrant: self._score(entrant, stand_in, Path(scratch)) for entrant in order}
        if self._picture:
            write_picture(results[order[0]], self._picture)
        return [results[entrant] for entrant in self._entrants.all]

    def _score(self, entrant: Entrant, stand_in: Model | None, scratch: Path) -> Result:
        asked, source = self._asked, stand_in or entrant.source
        model = source if isinstance(source, Model) else formats.load(source, seed=asked.seed)
        if asked.adapter:
            formats.read_adapter(asked.adapter, model)
        try:
            if model.config.pooling or asked.loss in POOLED_LOSSES:
                if model is not source:
                    model.name = entrant.name  # A run would else go by the name of its base.
                result: Result = self._pooled_result(model) | {"model": entrant.name}
                losses = result.pop(pooled_scoring.LOSSES).tolist()
                by_example = [[loss, 1.0] for loss in losses]
                self.last_score = Score({"loss": sum(losses)}, len(losses), result["examples"], 0, by_example)
                return result
            return self._text_result(entrant, model, scratch)
        except Error as error:
            error.args = (f"cannot score {entrant.name}: {error}",)
            raise

    def _pooled_result(self, model: Model) -> Result:
        if self._exact_match:
            raise Error("--exact-match is for a model that writes text")
        if not (dataset := self._data.held_out):
            return self._data.by_columns(partial(pooled_scoring.score_data, model))
        if not isinstance(dataset, PooledDataset):
            raise Error("the run held out examples for a model that writes text; give --data")
        scores = pooled_scoring.score_held_out(model, dataset, self._asked)
        return scores | {"data": self._data.label(dataset)}

    def _text_result(self, entrant: Entrant, model: Model, scratch: Path) -> Result:
        model, dataset, additions = self._data.read_for(entrant, model)
        if self._asked.loss != "grpo":
            result, self.last_score = self._by_loss.result(entrant, model, dataset, additions, scratch)
            return result
        result, self.last_score = reward_result(model, dataset, self._data.sources(dataset), self._asked)
        if additions:
            result["given"] = additions.to_json()
        return result | {"model": entrant.name, "data": self._data.label(dataset)}
