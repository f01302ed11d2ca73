"""Gives an export what only a run knows: its base, its held-out examples, its settings and its scores."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ane_train import formats
from ane_train.data import Dataset, Tokenizer
from ane_train.data.dataset import MOST_STEPS, total_size
from ane_train.data.pooled.dataset import PooledDataset
from ane_train.formats.exports.fine_tune import FineTune
from ane_train.formats.exports.kept_gain import Loss
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.checkpoint import Checkpoint
from ane_train.formats.run.folder import RunFolder
from ane_train.formats.sources import is_preset
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runs import resuming
from ane_train.runs.loading import inputs
from ane_train.runs.loading.system_prompt import shared_system_prompt
from ane_train.runs.scoring.evaluation import Evaluation
from ane_train.support.errors import Error
from ane_train.support.wording import counted
from ane_train.training import Evaluator
from ane_train.training.losses import Score

MOST_SCORED_TOKENS = 1 << 15
"""Of each source, in each of the four passes that a rounding takes."""
_LEAST_BATCHES = 8
_MOST_ANCESTORS = 16


def fine_tune_of(model: Model, scoring: Mapping[str, Any], rounds: bool) -> FineTune:
    """Looks the model's run up. `scoring` has `eval_data` and `device`, for an export that `rounds`."""
    known, asked = FineTune.of_model(model), Options.from_keywords(**inputs.checked_keywords(scoring))
    data, options = asked.eval_data, Options.from_keywords(device=asked.device)
    if not (run := _run_of(model)):
        if not (data and rounds):
            return known
        evaluation = Evaluation([model], options.giving(data=data), exact_match=False)
        return replace(known, loss_of=partial(_loss, evaluation, "given"))

    stored = resuming.stored_options(run, run.description())
    # An exact export takes only the system prompt from the data, which may be large or need reading again.
    has_template = bool(model.tokenizer_files) and Tokenizer(model.tokenizer_files).has_chat_template
    is_wanted = rounds or (has_template and run_tokens.is_held(run.description()))
    dataset = _data_of(run, stored) if is_wanted else None
    source, settings = _first_source(run), stored.to_json()
    known = replace(
        known,
        source=known.source if model.adapter and known.source else source,
        system_prompt=shared_system_prompt(dataset) if dataset else None,
        settings=settings,
        facts=_facts(run, model.lineage.step, dataset),
        why_no_gain="",
    )
    if not rounds:
        return known
    if not (base := known.base or _first_weights(model, stored)):
        known = replace(known, why_no_gain="the model that the run began from can no longer be loaded")
    known = replace(known, base=base)
    if missing := _missing_for_scoring(stored):
        return replace(known, why_no_gain=f"the run's {missing} cannot be loaded")
    if data:
        evaluation = Evaluation([run.path], options.giving(data=data), exact_match=False)
        return replace(known, loss_of=partial(_loss, evaluation, "given"))
    if not (dataset and dataset.validation_rows):
        return replace(known, why_no_gain="the run has no held-out examples; give some as --eval-data")
    batches = max(_LEAST_BATCHES, math.ceil(MOST_SCORED_TOKENS / (stored.batch_size * dataset.seq_len)))
    if isinstance(dataset, PooledDataset):
        options = options.replace(loss=dataset.table.loss, batch_size=stored.batch_size, eval_batches=batches)
        return replace(known, loss_of=partial(_pooled_loss, dataset, options))
    evaluation = Evaluation([run.path], options.giving(eval_batches=batches), exact_match=False)
    return replace(known, loss_of=partial(_loss, evaluation, "held-out"))


def _missing_for_scoring(stored: Options) -> str:
    """Names what the run's objective needs and cannot have, such as a reward that was a Python function."""
    try:
        if stored.teacher:
            formats.peek_config(stored.teacher)
        inputs.check_rewards(stored)
    except Error:
        return "teacher" if stored.teacher else "reward"
    return ""


def _run_of(model: Model) -> RunFolder | None:
    """Gives the run that has the model as a checkpoint, if that is still where it was."""
    if not (model.run_id and (folder := model.lineage.run_folder)):
        return None
    run = RunFolder(folder)
    return run if run.exists() and run.description().id == model.run_id else None


def _data_of(run: RunFolder, stored: Options) -> Dataset | None:
    try:
        return run_tokens.open_data(run, run.description(), stored.to_json())
    except Error as error:  # The weights are whole, and may be all that is left of the run.
        logging.getLogger("ane_train").warning(f"The export goes on without the run's examples: {error}")
        return None


def _loss(evaluation: Evaluation, kind: str, model: Model) -> Loss:
    evaluation.results(stand_in=model)
    assert evaluation.last_score
    return _as_loss(evaluation.last_score, kind)


def _pooled_loss(dataset: PooledDataset, options: Options, model: Model) -> Loss:
    """Scores the batches that the run validated on."""
    options = options.replace(seq_len=dataset.seq_len, pack=dataset.summary.packed)
    with Evaluator(model, options) as evaluator, evaluator.evaluating():
        batches = dataset.validation_batches(options.batch_size, options.eval_batches or MOST_STEPS)
        loss = _as_loss(Score.of_all(map(evaluator.score, batches)), "held-out")
    pooling = model.config.pooling
    if not (pooling and options.loss == "regress" and pooling.answer == "number"):
        return loss
    unit = pooling.scale**2  # The error is in units of a scale that an export has in its weights.
    return loss._replace(mean=loss.mean * unit, by_example=loss.by_example * [unit, 1])


def _as_loss(score: Score, kind: str) -> Loss:
    count, unit = (score.examples, "example") if score.examples else (score.targets, "token")
    return Loss(score.means["loss"], np.array(score.by_example), counted(count, f"{kind} {unit}"))


def _first_source(run: RunFolder) -> str | None:
    """Follows runs that began from runs back to the model that the first began from."""
    for _ in range(_MOST_ANCESTORS):
        source = run.description().options.get("model")
        if not source or is_preset(source) or not run_folder.is_run_folder(source):
            return source
        try:
            (run := run_folder.run_of(source)).description()
        except Error:
            break
    return None


def _first_weights(model: Model, stored: Options) -> Model | None:
    """Gives the model that a run of all weights began from. New tokens stay, and a new head is blank."""
    if not stored.model:
        return None
    try:
        first = formats.load(stored.model, seed=stored.seed, scratch=stored.scratch)
        if first.adapter:
            first.merge_adapter()
    except Error:
        return None
    network, weights = model.config.network, dict(model.parameters)
    for name, own in model.parameters.items():
        if name in first.parameters and first.parameters[name].shape == own.shape:
            weights[name] = first.parameters[name]
        elif name in network.head_parameters():
            weights[name] = np.zeros(own.shape, np.float32)
        elif name not in network.token_tables:
            return None
    return replace(model, parameters=weights)


def _facts(run: RunFolder, step: int, dataset: Dataset | None) -> dict[str, str]:
    facts = {"Trained on": run.description().device, "Steps": f"{step:,}"}
    if dataset:
        held_out = f", and {total_size(dataset.validation)} held out" if dataset.validation else ""
        facts["Data"] = total_size(dataset.training) + held_out
    with suppress(Error):  # The run has pruned the checkpoint since.
        if (loss := Checkpoint.open(run.checkpoint_path(step)).notes["val_loss"]) is not None:
            first = (run.report() or {}).get("initial_val_loss")
            facts["Held-out loss"] = f"{loss:.4f}" + (f", from {first:.4f} before training" if first else "")
    return facts
