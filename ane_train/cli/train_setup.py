"""From the train command's options to a model and a trainer, with a line of news for each."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ane_train import formats
from ane_train.data import Dataset
from ane_train.device import open_device
from ane_train.errors import Error
from ane_train.model import Model
from ane_train.options import Options, add_adapter, with_adapter, with_defaults
from ane_train.parallel.ranks import Ranks
from ane_train.runs import inputs
from ane_train.runs.callbacks import Callback, Report
from ane_train.runs.restart import Timing
from ane_train.runs.setup import Run
from ane_train.training import Trainer
from ane_train.tuning.memory import check_memory

NO_MODEL = "--model is needed: a preset such as tiny, a Hugging Face id, a folder or a file"


def folder_of(given: Mapping[str, Any]) -> str:
    """The run folder that the user's options point to."""
    if given.get("out"):
        return os.path.abspath(os.path.expanduser(given["out"]))
    if given.get("model"):
        return inputs.default_folder(inputs.anchored(given)["model"])
    if given.get("resume"):
        raise Error("--resume needs --out, the run's folder (or --model, for the folder runs/<model>)")
    raise Error(NO_MODEL)


def train(
    given: Mapping[str, Any],
    ranks: Ranks,
    timing: Timing,
    announce: Callable[[str], None],
    callbacks_for: Callable[[Options], Sequence[Callback]],
) -> Report:
    """The train command. `given` holds only the options that the user set; `announce` shows a line."""
    given = inputs.anchored({**given, "out": folder_of(given)})
    with ExitStack() as stack:
        run = Run(given, ranks, stack)
        with open_device(run.options.device, run.options.chip) as device:
            announce(f"device: {device.description}")
        callbacks = callbacks_for(run.options) if ranks.rank == 0 else []
        model, options = _open_model(run, announce)

        def trainer_for(dataset: Dataset) -> Trainer:
            announce(f"data: {dataset.description}")
            vocabulary = dataset.used_token_ids() if options.compact_vocab else None
            trainer = stack.enter_context(Trainer(model, options, ranks=ranks, vocabulary=vocabulary))
            announce(f"model: {_summary(model)}")
            announce(f"training: {_plan(trainer.resolved_options)}")
            if ranks.size > 1:
                announce(f"ranks: {ranks.size}, so a step has {ranks.size * options.batch_size} rows in all")
            return trainer

        return run.train(model, options, trainer_for, timing, callbacks, loaded_with=options)


def _open_model(run: Run, announce: Callable[[str], None]) -> tuple[Model, Options]:
    """A run that cannot fit is refused before any weight is read."""
    options = run.options
    if run.folder and run.checkpoint:
        announce(f"memory: {check_memory(run.folder.config(), options)}")
        return run.restored_model(), options
    if options.model is None:
        raise Error(NO_MODEL)
    config, given = formats.peek_config(options.model), run.description.options.keys()
    adapter = inputs.peek_adapter(options.adapter, config) if options.adapter else None
    announce(f"memory: {check_memory(config, with_adapter(options, adapter, given))}")
    model, options = inputs.open_model(options.model, options, given)
    add_adapter(model, options)
    return model, options


def _summary(model: Model) -> str:
    summary = f"{model.name}, {model.config.parameter_count():,} parameters"
    if model.adapter:
        summary += f", frozen; LoRA of rank {model.adapter.rank} trains {model.trainable().buffer.size:,}"
    return summary


def _plan(options: Options) -> str:
    plan = (
        f"{options.steps:,} steps of {options.batch_size} x {options.seq_len} tokens, an update every "
        f"{options.accum}, lr {options.lr:g}; plan {options.plan}, weights {options.weights}"
    )
    usual = with_defaults(Options())
    for name in ("quantize", "activation", "dw_share", "classifier_share", "lanes"):
        if (value := getattr(options, name)) != getattr(usual, name):
            plan += f", {name.replace('_', ' ')} {value if isinstance(value, str) else format(value, 'g')}"
    return plan + ("; compact vocabulary, so the loss is not the usual one" if options.compact_vocab else "")
