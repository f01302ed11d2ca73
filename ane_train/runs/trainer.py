"""`ane_train.Trainer`: a trainer that takes its options as keywords, and can run the whole loop."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack

import numpy as np

from ane_train import training
from ane_train.autotune.lora_options import add_adapter, warn_of_too_many_layers
from ane_train.data import Dataset, Tokenizer
from ane_train.formats.run.folder import RunFolder
from ane_train.model import Model
from ane_train.options import FIELDS, Options
from ane_train.parallel.ranks import Ranks
from ane_train.runs import resuming
from ane_train.runs.callbacks import ENDS, Callback, History, HistoryKeeper, checked_callbacks
from ane_train.runs.loading import inputs, new_tokens
from ane_train.runs.process import exit_if_terminated
from ane_train.runs.restart import Timing
from ane_train.runs.settings.settling import Command, Facts, check_length, settle
from ane_train.runs.setup import Run
from ane_train.support.allowances import allowing
from ane_train.support.errors import Error
from ane_train.support.keywords import TrainingKeywords

DATA_OPTIONS = {
    "data",
    "eval_data",
    "mix",
    "tokenizer",
    "mask_prompt",
    "columns",
    "chat_template",
    "template_args",
    "add_tokens",
    "pack",
    "share_prefixes",
    "epochs",
}
FIT_OPTIONS = (
    resuming.HARMLESS - {"compile_budget", "recompute", "offload", "dashboard", "report_to"} | DATA_OPTIONS
)
"""Those that `fit` may set otherwise than the trainer has them."""
_FROM_THE_DATA = {"steps", "warmup", "loss", "max_tokens"}
_SOURCES = {"model", "adapter"}
_TOKEN_OPTIONS = {"chat_template", "add_tokens"}


class Trainer(training.Trainer):
    """Trains a model in place. Keywords are the options of `ane-train train`, such as `seq_len=256`."""

    def __init__(
        self,
        model: Model,
        options: Options | None = None,
        *,
        ranks: Ranks | None = None,
        vocabulary: np.ndarray | None = None,
        reads_ahead: bool = False,
        **keywords: Unpack[TrainingKeywords],
    ) -> None:
        if not isinstance(model, Model):
            raise Error(f"Trainer takes the result of ane_train.load(...), not a {type(model).__name__}")
        if not isinstance(options, Options | None):
            raise Error(f"Trainer takes its options as keywords, such as seq_len=256, not as {options!r}")
        check_length(keywords)
        asked = (options or Options()).with_changes_given().giving(**keywords)
        with allowing(asked.allow):
            inputs.prepare_model(model, asked, Command.TRAINER, keywords.keys())
        settled = settle(asked, Facts(Command.TRAINER, model.config, model.pretrained, model.adapter))
        warn_of_too_many_layers(settled, model.config)
        if keywords.keys() & _TOKEN_OPTIONS and model.tokenizer_files and not settled.tokenizer:
            tokenizer = new_tokens.extended(Tokenizer(model.tokenizer_files), settled)
            add_adapter(model, settled)
            new_tokens.adopt(model, tokenizer, settled)
        self._build = partial(
            super().__init__, model, ranks=ranks, vocabulary=vocabulary, reads_ahead=reads_ahead
        )
        self._build(settled)
        self._built_for = _rows_of(model)
        self._left_off: tuple[Run, int, int] | None = None
        """The last `fit` if it stopped early, with the step and the model's revision of that time."""

    def __repr__(self) -> str:
        options, adapter = self.options, self.model.adapter
        trains = f"LoRA of rank {adapter.rank}" if adapter else "every weight"
        steps = f"step {self.steps_done:,} of {options.steps:,}"
        rows = f"{options.batch_size} x {options.seq_len} tokens"
        return f"<Trainer of {self.model.name}: {trains}, {steps}, batches of {rows}, on {self.units}>"

    def fit(
        self, data: Any = None, *, callbacks: Sequence[Callback] = (), **keywords: Unpack[TrainingKeywords]
    ) -> History:
        """Trains for `steps` or `epochs`. Keywords are options of the run, such as `out` and `eval_every`."""
        timing, callbacks = Timing.from_now(), checked_callbacks(callbacks)
        asked = self._asked_of_fit(keywords if data is None else {**keywords, "data": data})
        earlier = self._unfinished_run()
        if asked.out and "resume" not in keywords and self._has_left_off_in(earlier, asked.out):
            asked = asked.giving(resume=True)
        # A run that is resumed must have what this trainer was built with, given or not.
        fixed = FIELDS.keys() - FIT_OPTIONS - _FROM_THE_DATA - _SOURCES
        keeper = HistoryKeeper()
        with ExitStack() as stack:
            run = Run(asked, self.ranks, stack, Command.TRAINER, fixed)
            if earlier and not earlier.folder and not run.folder:
                run.go_on_from(earlier)
            facts = Facts(Command.TRAINER, self.model.config, self.model.pretrained, ranks=self.ranks.size)
            try:
                keeper.history.report = run.train(
                    self.model, facts, self._fitted, timing, [keeper, *callbacks]
                )
            finally:
                if run.has_begun:
                    is_over = keeper.history.report.get("status") in ENDS
                    self._left_off = None if is_over else (run, self.steps_done, self.model.revision)
        exit_if_terminated(keeper.history.report)
        return keeper.history

    def _asked_of_fit(self, keywords: Mapping[str, Any]) -> Options:
        keywords = inputs.checked_keywords(keywords)
        check_length(keywords)
        for name, value in keywords.items():
            if name not in FIT_OPTIONS and value != getattr(self.options, name):
                raise Error(
                    f"{name} is set when the Trainer is made, as in Trainer(model, {name}=...), not in fit"
                )
        asked = self.options.giving(**keywords)
        if asked.dashboard or asked.report_to:
            raise Error("dashboard and report_to belong to the train command; give fit a callback instead")
        if asked.resume and not asked.out:
            raise Error("resume needs out, the run's folder")
        return inputs.anchored(asked)

    def _fitted(self, _: Dataset, settled: Options) -> Trainer:
        """Takes the schedule that the data has settled, and the rows of tokens that it has brought."""
        options = self.options.replace(loss=settled.loss) if self.model.config.pooling else self.options
        if self._built_for != (now := _rows_of(self.model)) or options != self.options:
            if self.steps_done:
                gain = "a head or a loss" if self.model.config.pooling else "rows of tokens"
                raise Error(
                    f"the model has gained {gain} that this trainer does not train; "
                    "make a new Trainer of the model, and call its fit"
                )
            self.close()
            self._build(options)
            self._built_for = now
        schedule = {"steps": settled.steps, "warmup": settled.warmup}
        self.options = self.options.replace(**schedule)
        self.resolved_options = self.resolved_options.replace(**schedule)
        return self

    def _unfinished_run(self) -> Run | None:
        """Gives the last `fit` if it stopped early, and nothing has changed the trainer since."""
        if self._left_off and self._left_off[1:] == (self.steps_done, self.model.revision):
            return self._left_off[0]
        return None

    def _has_left_off_in(self, earlier: Run | None, out: str) -> bool:
        folder = RunFolder(os.path.expanduser(out))
        has = earlier is not None and folder.exists() and folder.description().id == earlier.description.id
        return bool(self.ranks.gather(has)[0])  # only rank 0 need have the folder


def _rows_of(model: Model) -> object:
    """Gives what decides which head, and which rows of the tables of tokens, train."""
    return model.config.pooling, model.config.vocab_size, model.adapter.token_ids if model.adapter else {}
