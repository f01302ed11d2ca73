"""The teacher's features for any batch. Those of fixed replies are computed once, and kept on disk."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ane_train.data import Batch
from ane_train.data.batch import stacked
from ane_train.data.segments import reply_keys, reply_lengths
from ane_train.formats.run.folder import TEACHER_FEATURES
from ane_train.formats.run.teacher_features import FeatureFile
from ane_train.support.long_phases import Phase
from ane_train.support.wording import counted
from ane_train.training.teacher.model import Teacher

Batches = Callable[[], Iterator[Batch]]


class TeacherFeatures:
    """Finds replies by their content, however they are packed. It remembers `recent` batches of others."""

    def __init__(self, teacher: Teacher, recent: int) -> None:
        self._teacher, self._most_recent = teacher, recent
        self._width = teacher.model.config.hidden_size
        self._token_bytes = self._width * teacher.dtype.itemsize
        self._files: list[FeatureFile] = []
        self._recent: list[tuple[list[int], dict[int, np.ndarray]]] = []

    def of(self, batch: Batch) -> np.ndarray:
        """Gives [rows, seq_len, width], which is 0 where no target counts."""
        features = np.zeros((*batch.full_mask.shape, self._width), self._teacher.dtype)
        rows = {number: row for number, row in enumerate(_rows(batch)) if row.targets}
        found = {key: self._known(key, length) for row in rows.values() for key, length in _replies(row)}
        if missing := [row for row in rows.values() if any(found[key] is None for key, _ in _replies(row))]:
            found |= self._computed_lately(stacked(missing))
        for number, row in rows.items():
            features[number, row.full_mask[0]] = np.concatenate([found[key] for key, _ in _replies(row)])
        return features

    def prepare(self, batches: Batches, most_rows: int, folder: Path | None, lender: Path | None) -> None:
        """Computes what the files lack of these batches, and then lets the teacher rest.

        It writes in `folder`, and also reads what the run in `lender` has.
        """
        teacher = self._teacher
        self.close()
        self._files = [FeatureFile(folder and folder / TEACHER_FEATURES, teacher.fingerprint)]
        if lender:
            self._files.append(FeatureFile(lender / TEACHER_FEATURES, teacher.fingerprint))
        lacking = [self._lacking(row) for row in _rows_with_news(batches)]
        if not (tokens := sum(lacking)):
            return
        self._files[0].require_room(tokens * self._token_bytes)
        logging.getLogger("ane_train").info(f"Running the teacher, once, on {counted(tokens, 'reply token')}")
        # The passes are the same whatever is kept already, so work that is taken up again has the same bits.
        passes = -(-len(lacking) // most_rows)
        usual = teacher.rows, teacher.anchor
        teacher.rows, teacher.anchor = -(-len(lacking) // passes), None
        rows, phase = _rows_with_news(batches), Phase("Running the teacher", tokens)
        try:
            for at in range(0, len(lacking), teacher.rows):
                batch = stacked(list(islice(rows, teacher.rows)))
                teacher.anchor = teacher.anchor or batch
                if count := sum(lacking[at : at + teacher.rows]):
                    self._keep(batch)
                    phase.advance(count)
            teacher.check()
        finally:
            teacher.rest()
            teacher.rows, teacher.anchor = usual

    def close(self) -> None:
        self._teacher.rest()
        for file in self._files:
            file.close()
        self._files, self._recent = [], []

    def _keep(self, batch: Batch) -> None:
        for key, features in self._computed(batch).items():
            if self._known(key, len(features)) is None:
                self._files[0].add(key, features.tobytes())

    def _lacking(self, row: Batch) -> int:
        return sum(length for key, length in _replies(row) if self._known(key, length) is None)

    def _known(self, key: int, length: int) -> np.ndarray | None:
        for file in self._files:
            if (content := file.get(key)) and len(content) == length * self._token_bytes:
                return np.frombuffer(content, self._teacher.dtype).reshape(length, -1)
        return None

    def _computed_lately(self, batch: Batch) -> dict[int, np.ndarray]:
        """Remembers whole batches, since a folded step comes twice. Beside other rows, a reply may differ."""
        keys = reply_keys(batch).tolist()
        if not (found := next((features for its_keys, features in self._recent if its_keys == keys), None)):
            found = self._computed(batch)
            self._recent = [(keys, found), *self._recent[: self._most_recent - 1]]
        return found

    def _computed(self, batch: Batch) -> dict[int, np.ndarray]:
        keys, lengths = zip(*_replies(batch), strict=True)
        return dict(zip(keys, np.split(self._teacher.features(batch), np.cumsum(lengths)[:-1]), strict=True))


def _rows(batch: Batch) -> Iterator[Batch]:
    return (batch.only(slice(row, row + 1)) for row in range(len(batch.tokens)))


def _replies(batch: Batch) -> list[tuple[int, int]]:
    """Gives each reply's key, and the number of its targets."""
    replies = zip(reply_keys(batch).tolist(), reply_lengths(batch).tolist(), strict=True)
    return [(key, length) for key, length in replies if length]


def _rows_with_news(batches: Batches) -> Iterator[Batch]:
    """Yields the rows that hold a reply which none before them has."""
    seen: set[int] = set()
    for batch in batches():
        for row in _rows(batch):
            if not seen.issuperset(keys := [key for key, _ in _replies(row)]):
                seen.update(keys)
                yield row
