"""Settles the options of a run without making it. It reads the data and the tokenizer, but no weights."""

from __future__ import annotations

from dataclasses import replace

from ane_train import formats
from ane_train.autotune.dry_run import hollow_model
from ane_train.data import Dataset
from ane_train.formats.sources import is_preset
from ane_train.model import ModelConfig
from ane_train.options import Options
from ane_train.runs.loading import inputs
from ane_train.runs.settings.settling import Command, Facts, check_length, settle
from ane_train.runs.setup import laid_out_data
from ane_train.support.allowances import allowing
from ane_train.training.objectives import OBJECTIVES, objective_name


def preview_finetune(asked: Options, config: ModelConfig) -> tuple[Options, Dataset]:
    """Gives the options and the data that `finetune` would train with."""
    assert asked.model
    check_length(asked.given_values())
    model = hollow_model(config)
    model.name, model.pretrained = asked.model, not is_preset(asked.model)
    model.tokenizer_files = formats.peek_tokenizer(asked.model)
    asked, facts = inputs.anchored(asked), Facts(Command.FINETUNE, config, model.pretrained)
    with allowing(asked.allow):
        dataset = laid_out_data(model, asked, facts)
        options = settle(asked, replace(facts, lengths=dataset.lengths, dataset=dataset))
        OBJECTIVES[objective_name(options.loss, dataset.paired)].check(options, config, dataset.tokenizer)
        return options, dataset
