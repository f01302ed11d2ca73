"""From the options of `train` or `finetune` to a model and a trainer, with a line of news for each."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ane_train import formats
from ane_train.cli.flags import NO_MODEL
from ane_train.data import Dataset
from ane_train.data.notes import counted
from ane_train.device import open_device
from ane_train.errors import Error
from ane_train.model import Model
from ane_train.options import Options, add_adapter, is_exact, with_adapter, with_defaults
from ane_train.parallel.ranks import Ranks
from ane_train.runs import finetuning, inputs, length, preferences
from ane_train.runs.callbacks import Callback, Report
from ane_train.runs.restart import Timing
from ane_train.runs.setup import Run
from ane_train.tuning.memory import Budget

if TYPE_CHECKING:
    from ane_train.training import Trainer

SHOWN_IF_UNUSUAL = "quantize recompute activation dw_share classifier_share tile fold lanes"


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
    command: str = "train",
    loaded: Model | None = None,
) -> tuple[Model, Report]:
    """Either command. `given` holds only the options that the user set; `announce` shows a line."""
    with ExitStack() as stack:
        run = Run(inputs.anchored(given), ranks, stack, command)
        with open_device(run.options.device, run.options.chip, exact=is_exact(run.options)) as device:
            announce(f"device: {device.description}")
        callbacks = callbacks_for(run.options) if ranks.rank == 0 else []
        # The length of a row may have to wait for the data, and the estimate of memory for that.
        waits = run.is_finetuning and "seq_len" not in run.given
        model, options = _open_model(run, (lambda _: None) if waits else announce, loaded)
        first_rows = options.batch_size

        def trainer_for(dataset: Dataset, options: Options) -> Trainer:
            from ane_train.training import Trainer  # Not sooner, so that a refusal does not wait for it.

            announce(f"data: {dataset.description}")
            for label, text in dataset.summary.lines():
                announce(f"  {label:<12}{text}")
            if waits or options.batch_size != first_rows:
                announce(f"memory: {Budget.of(model).check(options)}")
            vocabulary = dataset.used_token_ids() if options.compact_vocab else None
            trainer = stack.enter_context(
                Trainer(model, options, ranks=ranks, vocabulary=vocabulary, reads_ahead=True)
            )
            announce(f"model: {_summary(model)}")
            announce(f"training: {_plan(trainer.resolved_options)}")
            announce(f"schedule: {length.describe(options, dataset, ranks.size)}")
            if ranks.size > 1:
                announce(f"ranks: {ranks.size}, so a step has {ranks.size * options.batch_size} rows in all")
            return trainer

        return model, run.train(model, options, trainer_for, timing, callbacks, as_loaded=not loaded)


def _open_model(run: Run, announce: Callable[[str], None], loaded: Model | None) -> tuple[Model, Options]:
    """A run that cannot fit is refused before any weight is read."""
    options, given = preferences.with_whole_pairs(run.options, run.given), run.given
    if run.folder and run.checkpoint and not loaded:
        model = run.restored_model()  # Its weights stay in their files.
        announce(f"memory: {Budget.of(model).check(options)}")
        return model, options
    if not (source := loaded or options.model):
        raise Error(NO_MODEL)
    if run.is_finetuning:
        options = finetuning.first_defaults(options, given)
    if isinstance(source, Model):
        budget = Budget.of(source)
    else:
        budget = Budget(formats.peek_config(source), formats.peek_storage(source, options.scratch))
    adapter = inputs.peek_adapter(options.adapter, budget.config) if options.adapter else None
    estimate = budget.check(with_adapter(options, adapter, given))
    announce(f"memory: {estimate}")
    budget.warn_of_swapping(estimate.options, is_loaded=bool(loaded))
    model, options = inputs.open_model(source, options, given)
    add_adapter(model, options)
    return model, options


def _summary(model: Model) -> str:
    summary = f"{model.name}, {model.config.parameter_count():,} parameters"
    if model.adapter:
        summary += f", frozen; LoRA of rank {model.adapter.rank} trains {model.trainable().buffer.size:,}"
    return summary


def _plan(options: Options) -> str:
    every = f"{options.accum:,} steps" if options.accum > 1 else "step"
    plan = (
        f"{counted(options.steps, 'step')} of {options.batch_size} x {options.seq_len} tokens, an update "
        f"every {every}, lr {options.lr:g}; plan {options.plan}, weights {options.weights}"
    )
    usual = with_defaults(Options())
    for name in SHOWN_IF_UNUSUAL.split():
        if (value := getattr(options, name)) != getattr(usual, name):
            plan += f", {name.replace('_', ' ')} {value if isinstance(value, str) else format(value, 'g')}"
    if options.avoid:
        plan += f", avoiding {' and '.join(options.avoid)}"
    plan += f"; {options.loss.upper()} with beta {options.beta:g}" if options.is_paired else ""
    return plan + ("; compact vocabulary, so the loss is not the usual one" if options.compact_vocab else "")
