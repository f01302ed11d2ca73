"""The data of an evaluation: what the runs held out, or what was given, read for each model."""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ane_train.data import Batch, Dataset, Tokenizer
from ane_train.data.dataset import total_size
from ane_train.data.opening import lay_out
from ane_train.data.pooled.dataset import PooledDataset
from ane_train.data.records.forms import CLASSIFICATION
from ane_train.data.records.sources import select_for_scoring
from ane_train.data.rows.examples import ExampleRows
from ane_train.data.rows.lengths import ROW_MULTIPLE, USUAL_ROW
from ane_train.data.rows.mixture import Source
from ane_train.data.rows.packing import Packing
from ane_train.data.tokens.corpus import Corpus, read_corpus
from ane_train.formats.run import tokens as run_tokens
from ane_train.model import Model
from ane_train.options import Options, flag, longest_row, shown
from ane_train.runs.loading import inputs
from ane_train.runs.loading.unanswered import read_with_or_without_replies
from ane_train.runs.scoring.entrants import Entrant, Entrants
from ane_train.runs.scoring.taught_base import Additions
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.wording import counted, summarise

T = TypeVar("T")


class ScoredData:
    """Gives every model the same examples. `held_out` is None if the options name data."""

    def __init__(self, entrants: Entrants) -> None:
        self._entrants, self._runs, self._asked = entrants, entrants.runs, entrants.options
        self.held_out = None if self._asked.data else self._open_held_out()

    def read_for(self, entrant: Entrant, model: Model) -> tuple[Model, Dataset, Additions | None]:
        """Reads the data for a model. A run's base gets what the run added to it, as the run began."""
        read = self._checked_held_out if self.held_out else self._read
        additions = self._entrants.additions_for(entrant, model)
        if additions and not additions.is_of_its_base:
            with suppress(Error):  # Any other model gets that only if it cannot do without.
                return model, read(model), None
        if additions:
            model = additions.given_to(model, self._asked)
        return model, read(model), additions

    def by_columns(self, read: Callable[[Options], T]) -> T:
        """Reads data like a run's own with that run's columns, and other data by its usual keys."""
        asked = self._asked
        try:
            return read(asked)
        except Error as misfit:
            if not asked.columns or "columns" in asked.given:
                raise
            try:
                found = read(asked.replace(columns=()))
            except Error as error:
                if str(error) == str(misfit):
                    raise misfit from None
                raise Error(f"with the run's --columns: {misfit}\nand without them: {error}") from None
            notice = f"the data is read without the run's --columns, because of this: {misfit}"
            logging.getLogger("ane_train").warning(notice)
            return found

    def label(self, dataset: Dataset) -> str:
        if not self.held_out:
            return dataset.description
        stored = self._runs[0].stored
        assert stored
        names = summarise([os.path.basename(each) for each in stored.eval_data or dataset.sources])
        label = f"the {total_size(dataset.validation)} held out from {names}"
        parts = [source.part for source in dataset.validation if isinstance(source.part, ExampleRows)]
        if any(part.truncated or (stored.eval_data and part.out_of_reach) for part in parts):
            label += f", cut to the run's --seq-len {dataset.seq_len}"
        return label

    def sources(self, dataset: Dataset) -> Sequence[Source]:
        return dataset.validation if self.held_out else dataset.training

    def batches(self, source: Source, dataset: Dataset, options: Options) -> Iterator[Batch]:
        rows = options.batch_size
        batches = (
            dataset.sampled_batches(source, rows) if self.held_out else dataset.all_batches(rows, [source])
        )
        return itertools.islice(batches, options.eval_batches)

    def has_classes(self, dataset: Dataset) -> bool:
        """Says whether the records were read as texts with their classes, which the model is to write."""
        forms, run = [*dataset.summary.forms], self._runs[0].run if self.held_out else None
        is_named = any(column.startswith("label=") for column in self._asked.columns)
        return is_named or CLASSIFICATION in ([run.description().data.get("form")] if run else forms)

    def _open_held_out(self) -> Dataset:
        if not self._runs:
            raise Error("--data is needed, because only a run's folder keeps the data that it held out")
        if self._asked.tokenizer:
            raise Error(
                "the held-out split is read with the run's own tokenizer; with --tokenizer, give --data"
            )
        first, *others = (self._held_out_of(each) for each in self._runs)
        if any(_digest(other) != _digest(first) for other in others):
            raise Error(
                "these runs held out different data, and may have trained on each other's; give --data"
            )
        return first

    def _held_out_of(self, entrant: Entrant) -> Dataset:
        assert entrant.run and entrant.stored
        for name in self._asked.given & {"seq_len", "mask_prompt", "columns", "mix"}:
            if (value := getattr(entrant.stored, name)) != getattr(self._asked, name):
                raise Error(
                    f"the held-out split was made with {flag(name)} {shown(value)}; for another, give --data"
                )
        dataset = run_tokens.open_data(entrant.run, entrant.run.description(), entrant.stored.to_json())
        if not dataset.validation_rows:
            raise Error(f"the run {entrant.name} has no held-out data; give --data")
        return dataset

    def _checked_held_out(self, model: Model) -> Dataset:
        dataset = self.held_out
        assert dataset
        files = dataset.tokenizer.files if dataset.tokenizer else {}
        if model.config.vocab_size <= dataset.used_token_ids()[-1] or (
            files and inputs.changes_ids(model.tokenizer_files, files)
        ):
            raise Error("it has another tokenizer than the run that held the data out; give --data")
        if not model.config.can_share_prefixes(dataset.lengths.longest):
            return dataset.without_shared_prefixes()
        return dataset

    def _read(self, model: Model) -> Dataset:
        """Lays out the given data in rows that follow from it alone, and cut nothing."""
        asked = self._asked
        corpus = self.by_columns(partial(read_with_or_without_replies, partial(self._corpus, model)))
        for examples in corpus.training_examples:
            inputs.check_scorable(examples)
        lengths, positions = corpus.lengths, longest_row(model.config)
        whole = (
            USUAL_ROW if lengths.is_stream else math.ceil((lengths.longest - 1) / ROW_MULTIPLE) * ROW_MULTIPLE
        )
        whole = max(whole, USUAL_ROW) if lengths.text_beside else whole
        seq_len = asked.defaulting(seq_len=min(positions, whole)).seq_len
        if cut := lengths.cut_by(seq_len):
            limit = f"--seq-len {seq_len}" if "seq_len" in asked.given else f"what {model.name} is made for"
            stop_unless_allowed(
                "truncation",
                f"{counted(cut, 'example')} of {corpus.selection.label} would be cut: with up to "
                f"{lengths.longest:,} tokens, they are longer than {limit}",
            )
        return lay_out(
            corpus, seq_len, asked.seed, Packing.of(asked.defaulting(pack=True).pack), 0, training=False
        )

    def _corpus(self, model: Model, options: Options) -> Corpus:
        rules = inputs.rules_of(options)
        selection = select_for_scoring(options.data, rules, options.mix)
        tokenizer = inputs.tokenizer_for(model, options, selection) or self._runs_tokenizer(model)
        return read_corpus(selection, tokenizer, model.config.vocab_size, rules)

    def _runs_tokenizer(self, model: Model) -> Tokenizer | None:
        """Lends a model that has no tokenizer that of a run beside it, so that both score the same tokens."""
        runs = (each.run for each in self._runs if each.run)
        fitting = (
            run.tokenizer_files() for run in runs if run.config().vocab_size <= model.config.vocab_size
        )
        return next((Tokenizer(files) for files in fitting if files), None)


def _digest(dataset: Dataset) -> str:
    """Hashes the held-out tokens, however they are batched or packed."""
    digest = hashlib.sha256()
    if isinstance(dataset, PooledDataset):
        return hashlib.sha256(dataset.table.content_keys[dataset.records_of(dataset.validation)]).hexdigest()
    for part in (source.part for source in dataset.validation):
        for index in range(len(part)):
            digest.update(part.row(index).ids[1:].astype("<u4").tobytes())
    return digest.hexdigest()
