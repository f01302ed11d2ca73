"""Finds a column that looks like the class of the texts beside it, although its name is none that we know."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ane_train.data.records.forms import folded
from ane_train.data.records.key_names import is_bookkeeping
from ane_train.data.records.notes import Notes
from ane_train.support.wording import summarise

_MOST_CLASSES = 200
_LONGEST_CLASS = 60  # In characters.
_MOST_KEYS = 64  # Some data uses its ids as keys.


@dataclass
class _Column:
    text_key: str
    first: tuple[int, str]  # The input and the place at which it first has a value.
    values: dict[str, None] = field(default_factory=dict)
    filled: int = 0


def look_like_classes(values: Sequence[str]) -> bool:
    """Says whether these texts are a few short ones, which repeat."""
    names = set(values)
    return 2 <= len(names) <= min(_MOST_CLASSES, len(values) / 2) and max(map(len, names)) <= _LONGEST_CLASS


class ClassFinder:
    """Watches the other keys of records that are read as plain text, over all the files of a data set."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column | None] = {}  # None once a key has proved to be no class.

    def see(self, fields: dict[str, Any], input_number: int, place: str) -> None:
        for key, item in fields.items():
            if key not in self._columns and len(self._columns) < _MOST_KEYS:
                text_key = next(name for name in fields if folded(name) == "text")
                may_be_class = key != text_key and not is_bookkeeping(key)
                self._columns[key] = _Column(text_key, (input_number, place)) if may_be_class else None
            if not (column := self._columns.get(key)) or not (value := _spelled(item)):
                continue
            column.values[value] = None
            column.filled += 1
            is_short = not isinstance(item, list | dict) and len(value) <= _LONGEST_CLASS
            if not is_short or len(column.values) > _MOST_CLASSES:
                self._columns[key] = None

    def note(self, notes: Notes) -> None:
        """Makes `notes` stop the job at each column whose few values repeat."""
        for key, column in self._columns.items():
            if not column or not 2 <= len(column.values) <= column.filled / 2:
                continue
            prompt, reply = shlex.quote(f"prompt={column.text_key}"), shlex.quote(f"completion={key}")
            notes.move_to(*column.first)
            notes.remark(
                f'"{key}" looks like the class of each text ({summarise(list(column.values))}), and is not '
                f"used; to learn to answer with it, add --columns {prompt} {reply}, and to learn the texts "
                f"themselves, --columns {shlex.quote(f'text={column.text_key}')}",
                count=column.filled,
                word="unused-keys",
            )


def _spelled(item: object) -> str:
    """Gives a value as text, which is empty for null and for NaN."""
    return "" if item is None or item != item else str(item).strip()
