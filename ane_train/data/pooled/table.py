"""The tokens and the labels of a pooled head's records, as a few flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Tokens(NamedTuple):
    """One text's tokens, and the type of each. With no types, all are 0."""

    ids: np.ndarray
    types: np.ndarray | int = 0


def bounds_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Gives where each of some things begins when they are laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class TextTable:
    """A record has one or more texts, and a text has tokens. Runs hold these arrays under these names."""

    loss: str
    """The objective that its records are for."""
    kind: str
    """`class`, `classes` or `number`. It is empty if the records have no label."""
    names: tuple[str, ...]
    """Those of the classes, or of the number."""
    has_pairs: bool
    """Whether its texts are pairs, such as a query and a passage."""

    ids: np.ndarray
    types: np.ndarray
    token_bounds: np.ndarray
    text_keys: np.ndarray
    """These are equal for texts with the same words."""
    text_bounds: np.ndarray
    content_keys: np.ndarray
    """These are equal for records that ask the same, whatever their labels."""
    group_keys: np.ndarray
    """These are equal for records with the same query, prompt or anchor."""
    numbers: np.ndarray
    class_ids: np.ndarray
    class_bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.content_keys)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    @cached_property
    def text_lengths(self) -> np.ndarray:
        return np.diff(self.token_bounds)

    @cached_property
    def record_lengths(self) -> np.ndarray:
        return np.diff(self.token_bounds[self.text_bounds])

    def texts_of(self, record: int) -> range:
        return range(self.text_bounds[record], self.text_bounds[record + 1])

    def tokens(self, text: int) -> Tokens:
        own = slice(self.token_bounds[text], self.token_bounds[text + 1])
        return Tokens(self.ids[own], self.types[own])

    def classes_of(self, record: int) -> np.ndarray:
        return self.class_ids[self.class_bounds[record] : self.class_bounds[record + 1]]

    def class_counts(self, records: np.ndarray) -> np.ndarray:
        """Counts the examples of each class among these records."""
        is_among = np.zeros(len(self), bool)
        is_among[records] = True
        of_ids = np.repeat(is_among, np.diff(self.class_bounds))
        return np.bincount(self.class_ids[of_ids], minlength=len(self.names))

    def labels_of(self, records: Sequence[int] | np.ndarray) -> np.ndarray:
        """Gives a number or a class's index for each record, or for several classes a row of 0 and 1."""
        if self.kind == "number":
            return self.numbers[records]
        if self.kind == "class":
            return self.class_ids[self.class_bounds[records]]
        marks = np.zeros((len(records), len(self.names)), np.float32)
        for row, record in enumerate(records):
            marks[row, self.classes_of(record)] = 1
        return marks

    def renamed(self, names: Sequence[str], indices: Sequence[int]) -> TextTable:
        """Gives the table with other classes. Each of its own becomes the one at its entry of `indices`."""
        return replace(self, names=tuple(names), class_ids=np.array(indices, np.int32)[self.class_ids])
