"""Reads all the files of a pooled head's job, and tells from their records what is to be learnt."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ane_train.data.pooled.labels import Label, kind_of_labels, label_key, read_labels
from ane_train.data.pooled.records import PooledRecord, read_records, words_of
from ane_train.data.pooled.tokenising import content_key
from ane_train.data.records.inputs import Input
from ane_train.data.records.notes import Notes
from ane_train.data.records.pooled_forms import LABELLED, RANKED, RELATED
from ane_train.data.records.rules import Rules
from ane_train.data.records.sources import Selection
from ane_train.data.rows.splitting import FEW, LARGE_SHARE
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.wording import counted, summarise


@dataclass(frozen=True, eq=False)
class PooledCorpus:
    """The records of all the selected files, which are all of one kind."""

    selection: Selection
    loss: str
    kind: str
    records: list[PooledRecord]
    labels: list[Label]
    parts: list[tuple[np.ndarray, np.ndarray]]
    """For each of the selection's groups, the numbers of its records for training and for validation."""
    notes: list[Notes]
    notices: list[str]
    test_keys: np.ndarray

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([(len(train), len(valid)) for train, valid in self.parts]).encode())
        for record, label in zip(self.records, self.labels, strict=True):
            digest.update(repr(([words_of(text) for text in record.texts], label)).encode())
        return digest.hexdigest()


def read_pooled(
    selection: Selection, rules: Rules, known: str | None, is_scored: bool = False
) -> PooledCorpus:
    """Reads and checks the records. `known` is the kind of label that the model gives already.

    A record with no label stops the job if it `is_scored`, as those that are given for validation are.
    """
    files = [inputs for group in selection.groups for inputs in (group.train, group.valid)]
    notes = [Notes() for _ in files]
    read = [read_records(inputs, rules, own) for inputs, own in zip(files, notes, strict=True)]
    if not (every := [record for records in read for record in records]):
        for inputs, own in zip(files, notes, strict=True):
            own.report([item.label for item in inputs])
        raise Error(f"{selection.label} has no example with anything to learn")
    _check_one_form(every)
    form = every[0].form.name
    kind = kind_of_labels(every, rules.pooled, known) if form == LABELLED else ""
    loss = {RANKED: "reward", RELATED: "contrastive"}.get(form, "regress" if kind == "number" else "classify")
    all_labels = iter(read_labels(every, kind) if kind else [()] * len(every))
    records, labels, numbers, notices = list[PooledRecord](), list[Label](), list[np.ndarray](), list[str]()
    for index, (inputs, own) in enumerate(zip(files, notes, strict=True)):
        first = len(records)
        for record, label in zip(read[index], all_labels, strict=False):
            if label is None:
                _note_unlabelled(record, inputs, own)
            else:
                records.append(record)
                labels.append(label)
        numbers.append(np.arange(first, len(records)))
        if inputs:
            notices += own.report([item.label for item in inputs])
            _check_losses(inputs, own, len(numbers[-1]), is_scored or index % 2 == 1)
    parts = list(zip(numbers[::2], numbers[1::2], strict=True))
    return PooledCorpus(
        selection, loss, kind, records, labels, parts, notes, notices, _keys(selection.tests, rules)
    )


def _check_one_form(records: Sequence[PooledRecord]) -> None:
    def shape(record: PooledRecord) -> tuple[str, bool]:
        return record.form.name, record.form.name == LABELLED and "text_pair" in record.form.keys

    def keys(record: PooledRecord) -> str:
        return " and ".join(f'"{key}"' for key in record.form.keys.values())

    first = records[0]
    if other := next((each for each in records if shape(each) != shape(first)), None):
        raise Error(
            f"{other.place} has {keys(other)}, but {first.place} has {keys(first)}; a job takes one kind"
        )


def _note_unlabelled(record: PooledRecord, inputs: Sequence[Input], notes: Notes) -> None:
    number = next(n for n, item in enumerate(inputs) if record.place.startswith(f"{item.label}, "))
    notes.move_to(number, record.place.removeprefix(f"{inputs[number].label}, "))
    notes.leave_out(f'"{label_key(record)}" is empty', unscorable=True)


def _check_losses(inputs: Sequence[Input], notes: Notes, kept: int, is_scored: bool) -> None:
    label, lost = summarise([item.label for item in inputs]), notes.unscorable
    if not kept:
        raise Error(f"{label} has no example with both a text and what is to be learnt of it")
    if lost and is_scored:
        stop_unless_allowed("unscored", f"{counted(lost, 'record')} of {label} would not be scored")
    elif lost > max(FEW, LARGE_SHARE * (kept + lost)):
        stop_unless_allowed(
            "skipped",
            f"{label}: {lost:,} of {counted(kept + lost, 'example')} would be skipped, with nothing to "
            "learn; check that the right keys are read",
        )


def _keys(tests: Sequence[Input], rules: Rules) -> np.ndarray:
    """Gives the keys of the test files' records, which are not to be trained on."""
    keys: list[int] = []
    for item in tests:
        with suppress(Error):  # A test file may well have no labels.
            keys += map(content_key, read_records([item], rules, Notes()))
    return np.array(keys, np.int64)
