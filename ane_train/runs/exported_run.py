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
from ane_train.data.dataset import total_size
from ane_train.formats.fine_tune import FineTune
from ane_train.formats.kept_gain import Loss
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.checkpoint import Checkpoint
from ane_train.formats.run.folder import RunFolder
from ane_train.formats.sources import is_preset
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runs import inputs, new_tokens, resuming
from ane_train.runs.evaluation import Evaluation
from ane_train.runs.system_prompt import shared_system_prompt
from ane_train.support.errors import Error
from ane_train.support.wording import counted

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
    dataset = _data_of(run, stored)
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
    if stored.teacher and not _can_be_loaded(stored.teacher):
        return replace(known, base=base, why_no_gain=f"the run's teacher {stored.teacher} is gone")
    if data:
        options = options.giving(data=data)
    elif dataset and dataset.validation_rows:
        batches = math.ceil(MOST_SCORED_TOKENS / (stored.batch_size * dataset.seq_len))
        options = options.giving(eval_batches=stored.eval_batches or max(_LEAST_BATCHES, batches))
    else:
        return replace(
            known, base=base, why_no_gain="the run has no held-out examples; give some as --eval-data"
        )
    evaluation = Evaluation([run.path], options, exact_match=False)
    return replace(known, base=base, loss_of=partial(_loss, evaluation, "given" if data else "held-out"))


def _can_be_loaded(source: str) -> bool:
    with suppress(Error):
        formats.peek_config(source)
        return True
    return False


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
    score = evaluation.last_score
    assert score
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
    """Loads the model that a run of all weights began from, with the tokens that the run added."""
    with suppress(Error):
        if stored.model:
            base = formats.load(stored.model, seed=stored.seed, scratch=stored.scratch)
            if model.tokenizer_files and base.config.vocab_size < model.config.vocab_size:
                base = new_tokens.untrained_with(base, Tokenizer(model.tokenizer_files), stored)
            if base.config.parameter_shapes() == model.config.parameter_shapes():
                return replace(base, tokenizer_files=model.tokenizer_files)
    return None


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
