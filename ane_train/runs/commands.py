"""From the options of `train` or `finetune` to a model and a trainer, with a line of news for each."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ane_train import formats
from ane_train.autotune.folds import with_reading_hidden
from ane_train.autotune.lora_options import add_adapter
from ane_train.autotune.memory import Budget
from ane_train.autotune.units import open_unit
from ane_train.data import Dataset
from ane_train.formats.sources import is_preset
from ane_train.kernels.choices import with_defaults
from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runs.callbacks import Callback, Report
from ane_train.runs.loading import inputs
from ane_train.runs.loading.inputs import NO_MODEL
from ane_train.runs.restart import Timing
from ane_train.runs.settings import length
from ane_train.runs.settings.settling import Command, Facts, settle
from ane_train.runs.setup import Run
from ane_train.runs.trainer import Trainer
from ane_train.support.errors import Error
from ane_train.support.wording import counted
from ane_train.training.objectives import OBJECTIVES, writes_replies

SHOWN_IF_UNUSUAL = "recompute offload activation dw_share classifier_share tile fold lanes"
SHOWN_ON_GPU = "recompute fold"


def folder_of(asked: Options) -> str:
    """Gives the run folder that the user's options point to."""
    if asked.out:
        return os.path.abspath(os.path.expanduser(asked.out))
    if model := inputs.anchored(asked).model:
        return inputs.default_folder(model)
    if asked.resume:
        raise Error("--resume needs --out, the run's folder (or --model, for the folder runs/<model>)")
    raise Error(NO_MODEL)


def train(
    asked: Options,
    ranks: Ranks,
    timing: Timing,
    announce: Callable[[str], None],
    callbacks_for: Callable[[Options], Sequence[Callback]],
    command: Command,
    loaded: Model | None = None,
) -> tuple[Model, Report]:
    """Runs `train` or `finetune`. `announce` shows a line."""
    with ExitStack() as stack:
        run = Run(inputs.anchored(asked), ranks, stack, command)
        with open_unit(run.options, ranks, quietly=True) as unit:
            announce(f"device: {(first_units := unit.description)}")
        callbacks = callbacks_for(run.options) if ranks.rank == 0 else []
        model, facts = _open_model(run, loaded)

        def trainer_for(dataset: Dataset, options: Options) -> Trainer:
            announce(f"data: {dataset.description}")
            for label, text in dataset.summary.lines():
                label = "taught on" if options.teacher and label == "learns" else label
                announce(f"  {label:<12}{text}")
            budget = Budget.of(model)
            announce(f"memory: {budget.check(with_reading_hidden(options, budget))}")
            vocabulary = dataset.used_token_ids() if options.compact_vocab else None
            settled = options.giving(**options.to_json())
            trainer = stack.enter_context(
                Trainer(model, settled, ranks=ranks, vocabulary=vocabulary, reads_ahead=True)
            )
            if trainer.units != first_units:
                announce(f"device: {trainer.units}")
            announce(f"model: {_summary(model)}")
            announce(f"training: {_plan(trainer.resolved_options, options.batch_size)}")
            announce(f"schedule: {length.describe(options, dataset, ranks.size)}")
            if ranks.size > 1:
                announce(f"ranks: {ranks.size}, so a step has {ranks.size * options.batch_size} rows in all")
            return trainer

        return model, run.train(model, facts, trainer_for, timing, callbacks, as_loaded=not loaded)


def _open_model(run: Run, loaded: Model | None) -> tuple[Model, Facts]:
    """Gives the model with the adapter that it is to train, and what the options follow from."""
    asked = run.options
    if run.folder and run.checkpoint and not loaded:
        model = run.restored_model()  # Its weights stay in their files.
        return model, Facts(run.command, model.config, model.pretrained, ranks=run.ranks.size)
    if not (source := loaded or asked.model):
        raise Error(NO_MODEL)
    if run.command is Command.FINETUNE and not asked.data:
        raise Error("--data is needed: files, a folder or a data set's name")
    _check_memory(run, source)
    model = (
        source if isinstance(source, Model) else formats.load(source, seed=asked.seed, scratch=asked.scratch)
    )
    inputs.prepare_model(model, asked, run.command, asked.given)
    facts = Facts(run.command, model.config, model.pretrained, model.adapter, run.ranks.size)
    add_adapter(model, settle(asked, facts))
    return model, facts


def _check_memory(run: Run, source: str | Model) -> None:
    """Refuses a run that cannot fit, before any weight is read."""
    asked = run.options
    if isinstance(source, Model):
        budget, pretrained = Budget.of(source), source.pretrained
    else:
        budget = Budget(formats.peek_config(source), formats.peek_storage(source, asked.scratch))
        pretrained = not asked.scratch and not is_preset(source)
    facts = Facts(run.command, budget.config, pretrained)
    if asked.adapter:
        facts = replace(facts, adapter=inputs.peek_adapter(asked.adapter, budget.config))
    options = settle(asked, facts)
    if (
        budget.config.pooling and options.loss == "auto"
    ):  # The data may yet make it a batch that runs in pieces.
        options = options.replace(batch_size=options.lanes or 1)
    estimate = budget.check(options)
    budget.warn_of_swapping(estimate.options, is_loaded=isinstance(source, Model))


def _summary(model: Model) -> str:
    summary = f"{model.name}, {model.config.parameter_count():,} parameters"
    if model.adapter:
        summary += f", frozen; LoRA of rank {model.adapter.rank} trains {model.trainable().buffer.size:,}"
        if ids := set().union(*model.adapter.token_ids.values()):
            summary += f", with the rows of {counted(len(ids), 'token')}"
    if pooling := model.config.pooling:
        summary += f"{'' if model.adapter else ', all trained'}; it {pooling.job}"
    return summary


def _plan_of_sampling(options: Options) -> str:
    replies = "1 reply" if options.group_size == 1 else f"{options.group_size} replies"
    where = " on the GPU" if options.sample_on == "gpu" else ""
    return (
        f"{counted(options.steps, 'step')} of {counted(options.prompts_per_step, 'prompt')}, each of which "
        f"gets {replies} of up to {counted(options.max_tokens or 0, 'token')}{where}, lr {options.lr:g}; "
        f"passes of {options.batch_size} x {options.seq_len} tokens"
    )


def _plan(options: Options, records: int) -> str:
    every = f"{options.accum:,} steps" if options.accum > 1 else "step"
    plan = (
        f"{counted(options.steps, 'step')} of {options.batch_size} x {options.seq_len} tokens, an update "
        f"every {every}, lr {options.lr:g}"
    )
    if options.loss == "contrastive":
        plan = (
            f"{counted(options.steps, 'step')} of {counted(records, 'record')}, an update every {every}, "
            f"lr {options.lr:g}; passes of {options.batch_size} x {options.seq_len} tokens"
        )
    if writes_replies(options):
        plan = _plan_of_sampling(options)
    if options.loss in OBJECTIVES and (own := OBJECTIVES[options.loss].describe(options)):
        plan += f"; {own}"
    if options.quantize != "none":
        plan += f"; frozen weights rounded to {options.quantize.removeprefix('int')} bits"
    if options.profile:
        plan += f"; {_device_settings(options)}"
    return plan + ("; compact vocabulary, so the loss is not the usual one" if options.compact_vocab else "")


def _device_settings(options: Options) -> str:
    is_on_gpu = options.device == "gpu"
    plan = "on the GPU" if is_on_gpu else f"plan {options.plan}, weights {options.weights}"
    usual = with_defaults(Options())
    for name in (SHOWN_ON_GPU if is_on_gpu else SHOWN_IF_UNUSUAL).split():
        if (value := getattr(options, name)) != getattr(usual, name):
            plan += f", {name.replace('_', ' ')} {value if isinstance(value, str) else format(value, 'g')}"
    if options.avoid and not is_on_gpu:
        plan += f", avoiding {' and '.join(options.avoid)}"
    return plan
