"""Gives the values that a table's cells stand for."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from ane_train.data.records.kinds import check_value
from ane_train.support.errors import Error

# A code with leading zeros, or one too long for a number, stays text.
_WHOLE = r"-?(0|[1-9][0-9]{0,17})"
_SPELLINGS: list[tuple[re.Pattern[str], Callable[[str], Any]]] = [
    (re.compile(_WHOLE), int),
    (re.compile(_WHOLE + r"(\.[0-9]+)?([eE][-+][0-9]+)?"), float),
    (re.compile("true|false", re.IGNORECASE), lambda cell: cell.strip().lower() == "true"),
]


def without_nan(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives the fields with None for each NaN, which is how pandas holds an empty cell."""
    return {
        key: None if isinstance(item, float) and math.isnan(item) else item for key, item in fields.items()
    }


def column_reader(cells: Iterable[str]) -> Callable[[str], Any]:
    """Gives what reads a CSV column as `datasets` does: as numbers or booleans, if all of it is."""
    filled = {cell.strip() for cell in cells} - {""}
    kinds = (read for spelling, read in _SPELLINGS if all(map(spelling.fullmatch, filled)))
    read = next(kinds, str)
    return lambda cell: read(cell) if cell.strip() else None


def from_cell(value: object, key: str) -> object:
    """Gives the list or object that a cell spells out, as JSON or as pandas writes it to CSV."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            parsed = json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise Error(f'"{key}" is text that is not valid JSON: {error}') from None
    check_value(parsed)
    return parsed
