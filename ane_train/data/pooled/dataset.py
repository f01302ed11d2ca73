"""The data set of a pooled head: its split, and its batches."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ane_train.data.batch import Batch
from ane_train.data.dataset import Dataset, summary_of, total_size
from ane_train.data.pooled.batches import batch_of_records, contrastive_batch
from ane_train.data.pooled.corpus import PooledCorpus
from ane_train.data.pooled.holdout import held_out
from ane_train.data.pooled.table import TextTable
from ane_train.data.rows.examples import Row
from ane_train.data.rows.holdout import example_quota
from ane_train.data.rows.lengths import Lengths
from ane_train.data.rows.mixture import Source, shares_of
from ane_train.data.rows.records import RecordRows
from ane_train.data.rows.summary import Summary, shortened
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.wording import counted, printable, summarise
from ane_train.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("ane_train")


class Share(NamedTuple):
    """The records that one source gives to training, or to validation."""

    name: str
    records: np.ndarray
    weight: Fraction | None


@dataclass(frozen=True)
class PooledSummary(Summary):
    """Says too what the model will answer with."""

    answers: tuple[tuple[str, str], ...] = ()
    """Lines about the labels, and an example."""
    has_fixed_rows: bool = True

    def lines(self) -> list[tuple[str, str]]:
        lines = [line for line in super().lines() if self.has_fixed_rows or line[0] != "rows"]
        return lines + [(label, printable(text).replace("\n", "\\n")) for label, text in self.answers]


@dataclass(frozen=True)
class PooledDataset(Dataset):
    """For the contrastive loss a "row" is a record, and a batch has as many rows as its texts take."""

    table: TextTable

    @classmethod
    def of_shares(
        cls,
        table: TextTable,
        training: Sequence[Share],
        validation: Sequence[Share],
        tokenizer: Tokenizer,
        seq_len: int,
        pack: bool,
        **fields: Any,
    ) -> PooledDataset:
        is_contrastive = table.loss == "contrastive"

        def source(share: Share) -> Source:
            lengths = table.record_lengths[share.records]
            rows = RecordRows(share.records, lengths, seq_len, pack and not is_contrastive)
            return Source(share.name, rows, rows, share.weight)

        train, valid = (
            [source(each) for each in some if len(each.records)] for some in (training, validation)
        )
        shares = dict(zip((each.name for each in train), shares_of(train), strict=True))
        valid = [replace(each, weight=each.weight or shares.get(each.name)) for each in valid]
        records = np.concatenate([share.records for share in training])
        answers = (*_label_lines(table, records), *_example_lines(table, int(records[0]), tokenizer))
        about: dict[str, Any] = vars(summary_of(train, valid, None)) | {"packed": pack and not is_contrastive}
        return cls(
            tokenizer,
            lengths=lengths_of(table),
            stop_ids=frozenset(),
            training=tuple(train),
            validation=tuple(valid),
            summary=PooledSummary(**about, answers=answers, has_fixed_rows=not is_contrastive),
            table=table,
            **fields,
        )

    def records_of(self, sources: Sequence[Source]) -> np.ndarray:
        parts = [source.part for source in sources if isinstance(source.part, RecordRows)]
        return np.concatenate([np.zeros(0, np.int64), *(part.chosen for part in parts)])

    def trained_keys(self) -> np.ndarray:
        return self.table.content_keys[self.records_of(self.training)]

    def _stack(self, some: list[Row], rows: int) -> Batch:
        if self.table.loss == "contrastive":
            return contrastive_batch(self.table, np.concatenate([row.ids for row in some]), self.seq_len)
        return batch_of_records(self.table, [row.ids for row in some], rows, self.seq_len)


def lengths_of(table: TextTable) -> Lengths:
    """Gives the lengths of what must lie whole in a row: a record, or for the contrastive loss a text."""
    tokens = table.text_lengths if table.loss == "contrastive" else table.record_lengths
    return Lengths(tokens, np.zeros(len(tokens), bool), pooled_loss=table.loss, records=len(table))


def split(
    corpus: PooledCorpus, table: TextTable, most_held: int | None, trained_keys: np.ndarray
) -> tuple[list[Share], list[Share]]:
    """Gives the records of training and of validation. None with one of `trained_keys` is held out."""
    training, validation = [], []
    for group, (train, valid) in zip(corpus.selection.groups, corpus.parts, strict=True):
        train = _without_copies(table, train, corpus.test_keys, group.name, "the test data")
        if not len(valid) and not corpus.selection.named_valid:
            quota = min(example_quota(len(train)), len(train) if most_held is None else most_held)
            valid = held_out(table, train, quota, trained_keys)
            train = np.setdiff1d(train, valid)
            if not len(valid) and most_held != 0:
                log.warning(
                    f"{group.name} has too little that is new to hold any out, so it is not validated."
                )
        training.append(Share(group.name, train, group.weight))
        validation.append(Share(group.name, valid, group.weight))
    keys = table.content_keys[np.concatenate([share.records for share in validation])]
    return [
        share._replace(records=_without_copies(table, share.records, keys, share.name, "the validation data"))
        for share in training
    ], validation


def with_known_classes(corpus: PooledCorpus, table: TextTable, share: Share, is_known: np.ndarray) -> Share:
    """Stops at validation data with a class that the model will not have."""
    if table.kind not in ("class", "classes"):
        return share
    is_kept = np.array([is_known[table.classes_of(record)].all() for record in share.records], bool)
    if len(others := share.records[~is_kept]):
        names = [repr(table.names[index]) for index in np.flatnonzero(table.class_counts(others) * ~is_known)]
        stop_unless_allowed(
            "unscored",
            f"the validation data has a class that training never sees ({summarise(names)}; the first is in "
            f"{corpus.records[others[0]].place}), so {counted(len(others), 'record')} would not be scored. "
            "Check its spelling, or move some of its examples to the training data",
        )
    return share._replace(records=share.records[is_kept])


def described(dataset: PooledDataset, corpus: PooledCorpus) -> PooledDataset:
    """Adds what is known only where the files were read."""
    selection, notes = corpus.selection, corpus.notes
    used = len(dataset.records_of(dataset.training + dataset.validation))
    summary = replace(
        dataset.summary,
        forms=dict(sum((Counter(each.forms) for each in notes), Counter[str]())),
        used_keys=tuple(dict.fromkeys(key for each in notes for key in each.used_keys)),
        ignored_keys=tuple(dict.fromkeys(key for each in notes for key in each.ignored_keys)),
        training_files=tuple(selection.short(item.label) for item in selection.train),
        validation_files=tuple(selection.short(item.label) for item in selection.valid),
        left_out_files={selection.short(name): reason for name, reason in selection.left_out.items()},
        skipped=len(corpus.records) - used + sum(each.left_out for each in notes),
        notices=tuple(corpus.notices),
    )
    description = f"{summarise([os.path.basename(each) for each in selection.sources])}: "
    description += total_size(dataset.training)
    if dataset.validation:
        description += f", and {summary.held_out_size:,} held out"
    return replace(dataset, summary=summary, description=description)


def _without_copies(
    table: TextTable, records: np.ndarray, keys: np.ndarray, name: str, other: str
) -> np.ndarray:
    is_copy = np.isin(table.content_keys[records], keys)
    if len(records) and is_copy.all():
        raise Error(f"every example of {name} is in {other} too; hold out other examples, or none")
    if count := int(is_copy.sum()):
        total = counted(len(records), "example")
        log.warning(f"{name}: {count:,} of {total} left out of training, as {other} has them too.")
    return records[~is_copy]


def _label_lines(table: TextTable, records: np.ndarray) -> list[tuple[str, str]]:
    if table.kind == "number":
        numbers = table.numbers[records]
        return [("number", f"{table.names[0]}, from {numbers.min():g} to {numbers.max():g}")]
    if not table.kind:
        return []
    counts = table.class_counts(records)
    commonest = [f"{table.names[index]} ({counts[index]:,})" for index in np.argsort(-counts, kind="stable")]
    each = "any number of them" if table.kind == "classes" else "one"
    return [("classes", f"{len(counts):,}, and a text has {each}: {summarise(commonest, 4)}")]


def _example_lines(table: TextTable, record: int, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    roles = {"contrastive": ("anchor", "positive", "negative"), "reward": ("chosen", "rejected")}
    lines = [
        (role, shortened(tokenizer.decode(table.tokens(text).ids, keep_special=True)))
        for role, text in zip(roles.get(table.loss, ["is given"]), table.texts_of(record), strict=False)
    ]
    if table.kind == "number":
        lines.append(("learns", f"{table.numbers[record]:g}"))
    elif table.kind:
        lines.append(
            ("learns", ", ".join(table.names[index] for index in table.classes_of(record)) or "no class")
        )
    return lines
