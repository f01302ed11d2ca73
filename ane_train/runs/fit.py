"""`Trainer.fit`: a run with a trainer that the caller has made."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from ane_train.data import Dataset
from ane_train.errors import Error
from ane_train.formats.run_folder import Description, RunFolder
from ane_train.options import Options, check_length
from ane_train.runs import inputs, resuming
from ane_train.runs.callbacks import Callback, History, Record, Report, checked_callbacks
from ane_train.runs.restart import Timing
from ane_train.runs.setup import Run
from ane_train.runs.trainer import Trainer

DATA_OPTIONS = {"data", "tokenizer", "mask_prompt", "columns", "pack", "epochs"}
FIT_OPTIONS = resuming.HARMLESS - {"compile_budget", "recompute", "dashboard", "report_to"} | DATA_OPTIONS
"""Those that may differ from the trainer's own."""

_left_off: WeakKeyDictionary[Trainer, tuple[str, int, int] | None] = WeakKeyDictionary()
"""Where each trainer's last `fit` stopped early."""


def fit(
    trainer: Trainer, data: Any = None, *, callbacks: Sequence[Callback] = (), **keywords: Any
) -> History:
    """Trains for the trainer's `steps` or `epochs`. Keywords are options of the run, such as `out`."""
    timing, callbacks = Timing.from_now(), checked_callbacks(callbacks)
    keywords = inputs.checked_keywords(keywords if data is None else {**keywords, "data": data})
    check_length(keywords)
    if fixed := [
        name
        for name in keywords
        if name not in FIT_OPTIONS and keywords[name] != getattr(trainer.options, name)
    ]:
        raise Error(
            f"{fixed[0]} is set when the Trainer is made, as in Trainer(model, {fixed[0]}=...), not in fit"
        )
    options = trainer.options.replace(**keywords)
    if options.dashboard or options.report_to:
        raise Error("dashboard and report_to belong to the train command; give fit a callback instead")
    if options.resume and not options.out:
        raise Error("resume needs out, the run's folder")
    if options.out and "resume" not in keywords and _has_left_off_in(trainer, options.out):
        options = options.replace(resume=True)
    unset = {name for name in ("model", "data", "tokenizer", "adapter") if not getattr(options, name)}
    unset |= {"steps"} if options.epochs else set()
    given = inputs.anchored({name: value for name, value in vars(options).items() if name not in unset})
    collector = _Collector()

    def trainer_for(_: Dataset, settled: Options) -> Trainer:
        trainer.options = trainer.options.replace(steps=settled.steps)
        trainer.resolved_options = trainer.resolved_options.replace(steps=settled.steps)
        return trainer

    with ExitStack() as stack:
        run = Run(given, trainer.ranks, stack)
        try:
            collector.history.report = run.train(
                trainer.model, options.replace(**given), trainer_for, timing, [collector, *callbacks]
            )
        finally:
            if run.has_begun:
                is_over = collector.history.report.get("status") == "finished"
                _left_off[trainer] = None if is_over else _place_of(trainer, run.description)
    exit_if_terminated(collector.history.report)
    return collector.history


def _has_left_off_in(trainer: Trainer, out: str) -> bool:
    """Whether this trainer's last `fit` stopped early in that run, and nothing has changed it since."""
    folder, place = RunFolder(os.path.expanduser(out)), _left_off.get(trainer)
    has = place is not None and folder.exists() and place == _place_of(trainer, folder.description())
    return bool(trainer.ranks.gather(has)[0])  # only rank 0 need have the folder


def _place_of(trainer: Trainer, description: Description) -> tuple[str, int, int]:
    return description.id, trainer.steps_done, trainer.model.revision


def exit_if_terminated(report: Report) -> None:
    """The process was told to end, and only the checkpoint has held that up."""
    if report["status"] == "terminated":
        raise SystemExit(128 + signal.SIGTERM)


class _Collector(Callback):
    def __init__(self) -> None:
        self.history = History()

    def on_step(self, record: Record) -> None:
        self.history.append(record)
