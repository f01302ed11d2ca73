"""Tells what a data set's labels are: a class, several classes or a number."""

from __future__ import annotations

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ane_train.data.pooled.records import PooledRecord, list_in_cell
from ane_train.data.records.forms import folded
from ane_train.data.records.kinds import json_kind
from ane_train.data.records.pooled_forms import LIST_KEYS, NUMBER_KEYS, QUERY_KEYS
from ane_train.support.errors import Error

Label = float | tuple[str, ...] | None
"""A number, or the names of a text's classes. None is a label that is missing."""

MOST_NUMBERED_CLASSES = 1000
_SEPARATOR = re.compile(r"[,;|]")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}")


def label_key(record: PooledRecord) -> str:
    return record.form.keys.get("label", "labels")


def kind_of_labels(records: Sequence[PooledRecord], loss: str, known: str | None) -> str:
    """Gives `class`, `classes` or `number`. `known` is the one that the model gives already, if any."""
    if loss == "regress":
        return "number"
    lists = [each for record in records if isinstance(each := _listed(record), list)]
    if lists:
        is_several = known == "classes" or "labels" in records[0].form.keys
        return "classes" if is_several or any(len(each) != 1 for each in lists) else "class"
    numbers = [_number(record.label) for record in records if not _is_missing(record.label)]
    if loss == "auto" and _are_amounts(numbers, records[0], known):
        return "number"
    return "classes" if known == "classes" else "class"


def read_labels(records: Sequence[PooledRecord], kind: str) -> list[Label]:
    """Gives each record's label as that kind."""
    listed = [_listed(record) for record in records]
    if kind != "number" and _are_marks(listed):
        listed = [each and [index for index, mark in enumerate(each) if mark] for each in listed]
    labels: list[Label] = []
    for record, value in zip(records, listed, strict=True):
        try:
            labels.append(_as_kind(value, kind, label_key(record)))
        except Error as error:
            raise Error(f"{record.place}: {error}") from None
    return labels


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts classes by name, and those that are numbers by value, so that the class 10 is output 10."""
    return tuple(sorted(set(names), key=lambda name: (_number(name) is None, _number(name) or 0, name)))


def check_classes(counts: Counter[str], examples: int, key: str, place: str) -> None:
    """Refuses classes that nothing can be learnt from, and names those that may be one."""
    if len(counts) < 2:
        found = f"only the class {next(iter(counts))!r:.60}" if counts else "no class"
        raise Error(f'{place} has {found} under "{key}", and a classifier needs two')
    if len(counts) > 20 and sum(count == 1 for count in counts.values()) > examples * 0.8:
        raise Error(
            f'{place} has {len(counts):,} values of "{key}" in {examples:,} examples, so these are no '
            "classes. Name the class with --columns label=NAME; for texts that belong together, give "
            "--loss contrastive"
        )
    spellings: dict[str, str] = {}
    for name in counts:
        if (other := spellings.setdefault(_loosely(name), name)) != name:
            logging.getLogger("ane_train").warning(
                f"{place} has both {other!r:.60} and {name!r:.60}, which are learnt as two classes"
            )


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """Gives the model's output for each of the data's classes that it has.

    Data often holds only the number of a class that the model has a name for, as in transformers.
    """
    exact, loose = ({spell(name): index for index, name in enumerate(known)} for spell in (str, _loosely))
    found = {name: exact.get(name, loose.get(_loosely(name))) for name in names}
    if all(index is None for index in found.values()) and not any(map(str.isdecimal, loose)):
        numbers = {name: int(spelled) for name in names if (spelled := _loosely(name)).isdecimal()}
        if len(numbers) == len(names) and max(numbers.values(), default=0) < len(known):
            return numbers
    return {name: index for name, index in found.items() if index is not None}


def _are_amounts(numbers: list[float | None], first: PooledRecord, known: str | None) -> bool:
    """Says whether labels that may all be numbers measure something, or else only name classes."""
    found = [each for each in numbers if each is not None]
    if not found or len(found) < 0.9 * len(numbers):  # A few that are no numbers are faults, and are named.
        return False
    if not all(each.is_integer() for each in found):
        return True
    if known:
        return known == "number"
    is_search = "text_pair" in first.form.keys and folded(first.form.keys["text"]) in QUERY_KEYS
    distinct = len(set(found))
    is_varied = distinct > MOST_NUMBERED_CLASSES or distinct > max(20, len(found) / 2)
    return is_search or is_varied or folded(label_key(first)) in NUMBER_KEYS


def _listed(record: PooledRecord) -> Any:
    """Gives a label as a list if it spells one. Only under a key such as `tags` does a comma divide it."""
    value, key = record.label, label_key(record)
    if not isinstance(value, str):
        return value
    cell = value.strip()
    if re.fullmatch(r"""\[\s*(["'\d].*)?\]""", cell, re.DOTALL):
        try:
            return list_in_cell(cell, key)
        except Error as error:
            raise Error(f"{record.place}: {error}") from None
    if folded(key) in LIST_KEYS and _SEPARATOR.search(cell):
        return [name for name in _SEPARATOR.split(cell) if name.strip()]
    return value


def _are_marks(values: list[Any]) -> bool:
    """Says whether each list has a 0 or a 1 for every class, and so does not list the classes' numbers."""
    lists = [each for each in values if each is not None]
    if not all(isinstance(each, list) and len(each) == len(lists[0]) > 1 for each in lists):
        return False
    return bool(lists) and all(mark in (0, 1) for each in lists for mark in each)


def _as_kind(value: Any, kind: str, key: str) -> Label:
    if _is_missing(value):
        return () if kind == "classes" and value is not None else None
    if kind == "number":
        if (number := float(value) if isinstance(value, bool) else _number(value)) is None:
            raise Error(f'"{key}" must be a number, not {value!r:.40}')
        return number
    items = value if isinstance(value, list) else [value]
    if nested := [item for item in items if isinstance(item, dict | list | None)]:
        raise Error(f'"{key}" must name a class, but has {json_kind(nested[0])}')
    if kind == "class" and len(items) != 1:
        raise Error(f'"{key}" has {len(items)} classes, where the other records have one each')
    return tuple(dict.fromkeys(map(_spelled, items)))


def _spelled(item: object) -> str:
    """Gives a class's name. pandas turns a column of whole numbers into floats if one cell is empty."""
    if isinstance(item, bool):
        return str(item).lower()
    return str(int(item)) if isinstance(item, float) and item.is_integer() else str(item).strip()


def _loosely(name: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(name)
    return whole[1] if whole else folded(name)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "_" in str(value):
        return None
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip()):
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and abs(number) < 1e30 else None
