"""`ane_train.finetune`, which does in Python what the command does."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Unpack

from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runs import commands as train_setup
from ane_train.runs.callbacks import Callback, HistoryKeeper, checked_callbacks
from ane_train.runs.loading import inputs
from ane_train.runs.process import exit_if_terminated
from ane_train.runs.restart import Timing
from ane_train.runs.settings.settling import Command
from ane_train.runs.showing.lines import Lines
from ane_train.runs.showing.notebook import Notebook, is_notebook
from ane_train.runs.showing.reporters import REPORTERS
from ane_train.support import shell
from ane_train.support.errors import Error
from ane_train.support.keywords import TrainingKeywords
from ane_train.support.terminal import one_line, say


def finetune(
    source: str | os.PathLike[str] | Model | None = None,
    data: Any = None,
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **options: Unpack[TrainingKeywords],
) -> Model:
    """Does what `ane-train finetune` does, and gives the model at its best, with `history` and `report`.

    It writes a run folder only with `out`.
    `source` is what `load` takes, or a Model, which is then trained in place. `data` is paths or names,
    a list of records, a `datasets.Dataset`, or a dictionary of splits. With `quiet` it prints nothing.
    """
    callbacks = checked_callbacks(callbacks)
    loaded = source if isinstance(source, Model) else None
    if "model" in options:
        raise Error("give the model as the first argument of finetune, not as model=")
    given = inputs.checked_keywords(
        {**options, "model": None if loaded else source, "data": data}, ("callbacks", "quiet")
    )
    given = {name: value for name, value in given.items() if value not in (None, ())}
    if given.get("dashboard"):
        raise Error(
            f"dashboard belongs to the command; give out=, and watch with `{shell.command('dashboard')}`"
        )
    if given.get("resume") and not given.get("out"):
        raise Error("resume needs out, the run's folder")

    keeper = HistoryKeeper()

    def announce(line: str) -> None:
        if not quiet:
            say(one_line(line))

    def callbacks_for(settled: Options) -> list[Callback]:
        shown = [] if quiet else [Notebook() if is_notebook() else Lines()]
        return [keeper, *(REPORTERS[name]() for name in settled.report_to), *shown, *callbacks]

    model, report = train_setup.train(
        Options.from_keywords(**given),
        Ranks(),
        Timing.from_now(),
        announce,
        callbacks_for,
        Command.FINETUNE,
        loaded,
    )
    exit_if_terminated(report)
    keeper.history.report = report
    model.history, model.report = keeper.history, report
    return model
