"""Sets a run up, new or resumed, and hands it to the loop. The commands and `Trainer.fit` both come here."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from ane_train.data import Dataset
from ane_train.data.opening import lay_out
from ane_train.data.rows.packing import Packing
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from ane_train.formats.run.folder import Description, RunFolder
from ane_train.inference.offloaded import SAMPLE_PROMPT, affordable_tokens
from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runs import agreement, resuming
from ane_train.runs.callbacks import Callback, Report
from ane_train.runs.loading import inputs, new_tokens, pooled_data
from ane_train.runs.loading.system_prompt import shared_system_prompt
from ane_train.runs.loading.unanswered import read_with_or_without_replies
from ane_train.runs.recording import checkpoints
from ane_train.runs.recording.metrics import Progress
from ane_train.runs.recording.recorder import Recorder
from ane_train.runs.recording.stored_model import StoredModel, restored_model
from ane_train.runs.restart import Timing
from ane_train.runs.settings import length
from ane_train.runs.settings.pooled_settings import is_pooled
from ane_train.runs.settings.settling import Command, Facts, check_length, settle
from ane_train.runs.stepping.best import SpareWeights
from ane_train.runs.stepping.comparison import choose_question
from ane_train.runs.stepping.loop import Loop
from ane_train.support.allowances import allowing
from ane_train.support.errors import Error
from ane_train.training import Trainer
from ane_train.training.objectives import OBJECTIVES, objective_name, writes_replies
from ane_train.training.objectives.base import Course

log = logging.getLogger("ane_train")

MANY_EPOCHS = 10
"""Steps that come to more were probably counted for a trainer that does not pack."""


def laid_out_data(model: Model, asked: Options, facts: Facts) -> Dataset:
    """Reads the data of a new run, and lays it in the rows that suit it."""
    if is_pooled(asked, model.config):
        return pooled_data.open_training_data(
            model,
            asked,
            facts.command is Command.TRAINER,
            lambda of: settle(asked, replace(facts, lengths=of)),
        )
    corpus = read_with_or_without_replies(partial(inputs.read_training_data, model), asked)
    options = settle(asked, replace(facts, lengths=corpus.lengths, tokenizer=corpus.tokenizer))
    rows = None if options.eval_batches is None else options.eval_batches * options.batch_size
    return lay_out(
        corpus,
        options.seq_len,
        options.seed,
        Packing.of(options.pack, options.share_prefixes),
        rows,
        trained_keys=inputs.trained_keys(model),
    )


class Run:
    """A new or a resumed run, with its folder locked until `stack` closes. Only rank 0 has a recorder.

    A resumed run must agree with the options that were given, and with those named in `fixed`.
    """

    def __init__(
        self, asked: Options, ranks: Ranks, stack: ExitStack, command: Command, fixed: Collection[str] = ()
    ) -> None:
        self.ranks, self.command = ranks, command
        self.options = asked
        """Those that are given. Once the run has begun, all are."""
        self.folder = RunFolder(asked.out) if asked.out else None
        given = {name: value for name, value in asked.given_values().items() if name != "resume"}
        self.description = Description(given, command="finetune" if command is Command.FINETUNE else "train")
        self.checkpoint: Checkpoint | None = None
        self.recorder: Recorder | None = None
        self.has_begun = False
        self._progress, self._fingerprint = Progress(), ""
        self._best_weights: SpareWeights | None = None
        self._has_other_sources = False
        if command is not Command.TRAINER:
            check_length(given)
        inputs.check_rewards(asked)
        agreement.check_folder(ranks, self.folder, asked.resume)
        if self.folder:
            self._open_folder(self.folder, stack, given | {name: getattr(asked, name) for name in fixed})
        stack.enter_context(allowing({*asked.allow, *self.options.allow}))

    def go_on_from(self, earlier: Run) -> None:
        """Takes over the totals and the best weights of a run with no folder that stopped early."""
        self._progress, self._fingerprint = earlier._progress, earlier._fingerprint
        self._best_weights = earlier._best_weights

    def restored_model(self) -> Model:
        """Gives the model at the checkpoint that the run resumes from."""
        assert self.folder and self.checkpoint
        return restored_model(self.folder, self.description, self.checkpoint)

    def train(
        self,
        model: Model,
        facts: Facts,
        trainer_for: Callable[[Dataset, Options], Trainer],
        timing: Timing,
        callbacks: Sequence[Callback],
        as_loaded: bool = False,
    ) -> Report:
        """Checks the model, opens the data, restores the trainer and runs the loop.

        `as_loaded` says that no program has had the chance to edit the model.
        """
        stored = StoredModel(model, self.folder, self.description, as_loaded) if self.folder else None
        if stored:
            stored.restore_head(self.options)
            stored.restore_tokens(self.options)
            stored.check(has_checkpoint=self.checkpoint is not None)
        agreement.check_options(self.ranks, settle(self.options, facts))
        dataset = (
            self._held_data(model, timing.restarted)
            if self.description.data
            else self._read_data(model, facts)
        )
        known = replace(facts, lengths=dataset.lengths, tokenizer=dataset.tokenizer, dataset=dataset)
        options = settle(self.options, known)
        if "sample_tokens" not in self.options.given and (most := affordable_tokens(model, options)):
            options = options.replace(sample_tokens=min(options.sample_tokens, most))
        self._check_settled(options, dataset)
        OBJECTIVES[objective_name(options.loss, dataset.paired)].check(
            options, model.config, dataset.tokenizer
        )
        if stored and self.recorder:
            stored.keep_base(self.recorder)  # before the trainer quantises it
        trainer = trainer_for(dataset, options)
        if self.folder and self.checkpoint:
            self._progress = checkpoints.restore(trainer, self.folder, self.checkpoint)
        elif self._fingerprint != dataset.fingerprint:
            self._progress, self._best_weights = Progress(), None
        # It also holds rank 0 back until every rank has read the checkpoint.
        agreement.check_start(self.ranks, trainer, dataset)
        objective = trainer.objective(dataset.paired)
        batches = partial(length.coming_batches, options, dataset, self.ranks)
        folder = self.recorder.folder.path if self.recorder else None
        objective.expect(Course(batches, dataset.tokenizer, folder, is_sampled=writes_replies(options)))
        with trainer.evaluating():
            objective.prepare(partial(dataset.all_batches, options.batch_size))
        model.lineage.system_prompt = shared_system_prompt(dataset)
        if stored and self.recorder:
            self._describe(self.recorder, trainer, options, dataset, stored)
            self.recorder.rewind(trainer.steps_done, trainer.steps_done - bool(self._progress.unwritten))
        self.has_begun, self._fingerprint = True, dataset.fingerprint
        model.lineage.trained_on = np.union1d(model.lineage.trained_on, dataset.trained_keys())
        model.lineage.objective = objective_name(options.loss, dataset.paired), objective.state()
        model.lineage.settings = options.to_json()
        loop = self._loop(trainer, options, dataset, timing, callbacks)
        if self.command is Command.FINETUNE and not as_loaded:
            loop.keeper.first_weights = SpareWeights()
            loop.keeper.first_weights.keep(model)
        report = loop.run()
        pooled_data.warn_if_guessing(dataset, report)
        if self.recorder and report["checkpoint"]:
            # Its exports are then this run's.
            model.mark_stored(self.description.id, self.recorder.folder.path, report["model_step"])
        return report

    def _loop(
        self,
        trainer: Trainer,
        options: Options,
        dataset: Dataset,
        timing: Timing,
        callbacks: Sequence[Callback],
    ) -> Loop:
        loop = Loop(trainer, options, dataset, self._progress, timing, self.recorder, callbacks)
        is_finetuning = self.description.command == Command.FINETUNE.value
        loop.keeper.keeps_best = is_finetuning or options.patience is not None
        loop.may_go_on = self.command is Command.TRAINER
        if loop.keeper.keeps_best and not self.folder:
            loop.keeper.best_weights = self._best_weights = self._best_weights or SpareWeights()
        writes_samples = options.sample_tokens and not trainer.model.config.pooling
        if is_finetuning and writes_samples and self.ranks.rank == 0:
            positions = trainer.model.config.max_position_embeddings
            if trainer.resolved_options.offload == "on":
                positions = min(positions, SAMPLE_PROMPT)
            loop.question = choose_question(dataset, positions)
            if loop.question and options.teacher:  # The data's reply is not what the student learns.
                loop.question = replace(loop.question, exchange=replace(loop.question.exchange, reply=""))
        return loop

    def _open_folder(self, folder: RunFolder, stack: ExitStack, compared: dict[str, object]) -> None:
        asked = self.options
        if self.ranks.rank == 0:
            self.recorder = stack.enter_context(Recorder(folder))
        resumes = asked.resume and folder.exists()
        if resumes:
            self._reopen(folder, compared)
        elif asked.resume and asked.model is None and not asked.data:
            raise Error(f"there is no run to resume in {folder.path}")
        elif asked.resume:
            log.warning(f"there is no run in {folder.path} yet, so it starts from step 1")
        self.ranks.gather(None)  # every rank has seen the folder before rank 0 changes it
        if self.recorder and not resumes:
            self.recorder.create(self.description)

    def _reopen(self, folder: RunFolder, compared: dict[str, object]) -> None:
        self.description = description = folder.description()
        sources = list(description.data.get("sources", ()))
        resuming.check_ranks(folder, description, self.ranks.size)
        compared.pop("allow", None)  # What is allowed now is allowed for this once.
        resuming.amend(folder, description, compared)
        self._has_other_sources = description.data.get("sources", []) != sources
        asked, self.options = self.options, resuming.stored_options(folder, description)
        if asked.reward:  # The folder has only the names of Python's functions.
            self.options = self.options.giving(reward=asked.reward)
        inputs.check_rewards(self.options)
        if self.command is not Command.TRAINER:
            self.command = Command.FINETUNE if description.command == "finetune" else Command.TRAIN
        self.checkpoint = folder.latest_checkpoint(WEIGHTS, OPTIMIZER)
        if not self.checkpoint:
            log.warning(f"the run in {folder.path} has no checkpoint yet, so it starts from step 1")

    def _read_data(self, model: Model, facts: Facts) -> Dataset:
        dataset = laid_out_data(model, self.options, facts)
        if not model.config.pooling:
            new_tokens.adopt_for_data(model, dataset, self.options)
        return dataset

    def _held_data(self, model: Model, is_restart: bool) -> Dataset:
        assert self.folder
        folder, description = self.folder, self.description
        sources = run_tokens.SourceFiles(description.data["sources"])
        dataset = run_tokens.open_data(folder, description, self.options.to_json(), sources)
        if run_tokens.is_held(description) and not is_restart:
            resuming.check_sources(folder, description, self.options, sources, self._has_other_sources)
        model.tokenizer_files = folder.tokenizer_files()
        return dataset

    def _check_settled(self, options: Options, dataset: Dataset) -> None:
        if options.sample_prompt and not dataset.tokenizer:
            raise Error("--sample-prompt needs a tokenizer, and the data is token ids; give --tokenizer")
        if options.patience and not length.validation_batches(options, dataset):
            raise Error("--patience needs a validation loss, and this run has none; give --eval-data")
        if self.folder and self.description.model:
            resuming.check_length(self.folder, self.description, options)
        elif options.pack and dataset.paired and not options.share_prefixes:
            log.warning(
                "--pack has no effect: without --share-prefixes, each reply of a pair has its own row"
            )
        epochs = length.count_epochs(options, dataset, self.ranks.size)
        if (
            dataset.summary.packed
            and not dataset.is_mixed
            and not self.description.model
            and not options.epochs
            and epochs > MANY_EPOCHS
        ):
            each = dataset.summary.training_size / dataset.rows_per_epoch
            log.warning(
                f"{options.steps:,} steps are {epochs:,.0f} passes over the data, as a packed row holds "
                f"{each:.3g} examples; give --epochs instead, or --no-pack for one example in a row"
            )
        if not self.checkpoint:
            length.warn_of_repeats(dataset, epochs)
            length.warn_of_few_updates(options, dataset)
        if not self.checkpoint and options.warmup_steps > options.steps and options.lr:
            log.warning(
                f"--warmup {options.warmup_steps:,} outlasts the run of {options.steps:,} steps, so the "
                f"learning rate peaks at {100 * options.steps / options.warmup_steps:.3g}% of --lr"
            )

    def _describe(
        self, recorder: Recorder, trainer: Trainer, options: Options, dataset: Dataset, stored: StoredModel
    ) -> None:
        description, model = self.description, trainer.model
        if not description.model:
            recorder.store_tokenizer(model.tokenizer_files)
            if not model.adapter:
                recorder.store_towers(model)
            description.options = options.replace(resume=False).to_json()
        if not run_tokens.is_held(description):
            description.data = recorder.store_tokens(dataset)
        if system_prompt := model.lineage.system_prompt:
            description.data["system_prompt"] = system_prompt
        stored.describe()
        chosen, asked = trainer.resolved_options.to_json(), trainer.options.to_json()
        description.resolved |= {
            name: chosen[name] for name in resuming.ROUNDING if chosen[name] != asked[name]
        }
        description.status, description.device = "running", trainer.units
        description.ranks = self.ranks.size
        recorder.describe(description)
