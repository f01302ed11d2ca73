"""Reads records from CSV and TSV files, as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ane_train.data.forms import find_form, no_form
from ane_train.data.notes import Notes
from ane_train.data.records import MAX_RECORD_CHARACTERS, TOO_LONG
from ane_train.data.rules import Columns
from ane_train.data.text import read_text
from ane_train.errors import Error

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a file of one column, a comma is text.
_MAX_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def find_header(lines: Iterable[str], columns: Columns) -> Header | None:
    """The line that names the most columns of a known form, with the separator that makes it do so."""
    best, most = None, 0
    widest = dict.fromkeys(_SEPARATORS, 0)  # The most cells in a line so far.
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            form, cells = find_form(tuple(names), columns), sum(map(bool, names))
            # Below a row that is as wide, a single word such as "text" is likelier a cell than a header.
            if form and len(form.keys) > most and (len(form.keys) > 1 or cells > widest[separator]):
                best = Header(number, separator if len(names) > 1 else _NO_SEPARATOR, names)
                most = len(form.keys)
            widest[separator] = max(widest[separator], cells)
    return best


def header_of(path: Path, columns: Columns) -> Header | str:
    """The file's header, or else why it has none."""
    lines = list(islice(_lines(path), _MAX_TITLE_LINES))
    if lines and lines[0].startswith("```"):
        return f"{path} begins with a Markdown code fence; remove its first and last lines"
    if header := find_header(lines, columns):
        return header
    first = next((line[:10_000] for line in lines if line.strip()), "")
    names = next(csv.reader([first], delimiter=max(_SEPARATORS, key=first.count)), [])
    return f"{path}, line 1: {no_form(names, columns, 'columns')}. To learn it as plain text, name it .txt"


def read_rows(path: Path, columns: Columns, notes: Notes) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row by its columns' names, after the number of the line on which it starts."""
    header = header_of(path, columns)
    if isinstance(header, str):
        raise Error(header)
    names = [name.strip() for name in header.names]
    width = max(number for number, name in enumerate(names, 1) if name)
    keys = [name or f"column {number}" for number, name in enumerate(names, 1)]
    folded = [key.casefold() for key in keys]
    if repeated := [key for key in keys if folded.count(key.casefold()) > 1]:
        raise Error(f"{path}, line {header.line}: two columns are named {repeated[0]!r}")
    lines = _lines(path)
    *titles, header_line = islice(lines, header.line)
    if title := next((line for line in titles if line.strip(" \n" + _SEPARATORS)), ""):
        notes.remark("the lines above a table's header are not used", repr(title.strip()[:40]))

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    # Spaces after the separator are layout if the header has them too. Otherwise they may be indentation.
    spaced = header.separator + " " in header_line
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(keys) :])) or (len(cells) < width and any(map(str.strip, cells))):
                raise Error(
                    f"{path}, line {line}: the header has {width} columns, but this row has {len(cells)}; "
                    "a cell that holds the separator or a line break needs double quotes around it"
                )
            if any(map(str.strip, cells)):
                named = zip(keys, names, cells, strict=False)
                yield line, {key: cell for key, name, cell in named if name or cell}
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise Error(
            f"{path}, line {line}: {error}; a cell that begins with a double quote must end with one, "
            "and each one inside it is written twice"
        ) from None


def is_header(row: dict[str, str]) -> bool:
    """Files that were joined repeat their header."""
    return all(key == cell.strip("\ufeff ") for key, cell in row.items())


def _lines(path: Path) -> Iterator[str]:
    rest, number = "", 1
    for block in read_text(path):
        *whole, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in whole)
        number += len(whole)
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise Error(f"{path}, line {number}: {TOO_LONG}")
    if rest:
        yield rest
