"""Reads records from CSV and TSV files, as spreadsheets save them."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from ane_train.data.records.forms import find_form, no_form
from ane_train.data.records.kinds import MAX_RECORD_CHARACTERS
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules
from ane_train.data.records.text import read_lines
from ane_train.support.errors import Error

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a file of one column, a comma is text.
_MAX_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def find_header(lines: Sequence[str], rules: Rules) -> Header | None:
    """Gives the line that names the most columns of a known form, with the separator that makes it do so."""
    best, most = None, 0
    widest = dict.fromkeys(_SEPARATORS, 0)  # The most cells in a line so far.
    for number, (line, following) in enumerate(pairwise([*lines, ""]), 1):
        is_last = False
        for separator in _SEPARATORS:
            names = _cells(line, separator)
            if len(names) == 1 and "\t" in names[0]:  # The tab is the separator, not space around a name.
                continue
            form, cells = find_form(tuple(names), rules), sum(map(bool, names))
            # Below a row that is as wide, a single word such as "text" is likelier a cell than a header.
            if form and len(form.keys) > most and (len(form.keys) > 1 or cells > widest[separator]):
                best = Header(number, separator if len(names) > 1 else _NO_SEPARATOR, names)
                most = len(form.keys)
            widest[separator] = max(widest[separator], cells)
            is_last |= _names_all_but_an_index(names, _cells(following, separator))
        # All that follows a header of several columns is data, whatever words it holds.
        if is_last or (best and sum(map(bool, best.names)) > 1):
            break
    return best


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])


def _names_all_but_an_index(names: list[str], row: list[str]) -> bool:
    """Says whether this is a header as pandas and R write it, with no name over the rows' own."""
    return len(names) > 1 and not names[0] and all(names[1:]) and bool(row and row[0])


def header_of(path: Path, rules: Rules) -> Header | str:
    """Gives the file's header, or else why it has none."""
    lines = list(islice(read_lines(path, MAX_RECORD_CHARACTERS), _MAX_TITLE_LINES))
    if lines and lines[0].startswith("```"):
        return f"{path} begins with a Markdown code fence; remove its first and last lines"
    if header := find_header(lines, rules):
        return header
    first = next((line[:10_000] for line in lines if line.strip()), "")
    names = next(csv.reader([first], delimiter=max(_SEPARATORS, key=first.count)), [])
    advice = "" if rules.pooled else ". To read it as plain text, name it .txt"
    return f"{path}, line 1: {no_form(names, rules, 'columns')}{advice}"


def read_rows(path: Path, rules: Rules, notes: Notes) -> Iterator[tuple[int, dict[str, str]]]:
    """Gives each row by its columns' names, after the number of the line on which it starts."""
    header = header_of(path, rules)
    if isinstance(header, str):
        raise Error(header)
    names = [name.strip() for name in header.names]
    width = max(number for number, name in enumerate(names, 1) if name)
    keys = [name or f"column {number}" for number, name in enumerate(names, 1)]
    folded = [key.casefold() for key in keys]
    if repeated := [key for key in keys if folded.count(key.casefold()) > 1]:
        raise Error(f"{path}, line {header.line}: two columns are named {repeated[0]!r}")
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    *titles, header_line = islice(lines, header.line)
    if any(
        name.startswith(" ") for name in next(csv.reader([header_line[:10_000]], delimiter=header.separator))
    ):
        notes.remark("the header has spaces after its separators; where cells do too, the model gets them")
    if title := next((line for line in titles if line.strip(" \n" + _SEPARATORS)), ""):
        notes.remark("the lines above a table's header are not used", repr(title.strip()[:40]))

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    reader = csv.reader(lines, delimiter=header.separator, strict=True)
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
            elif cells or width == 1:
                notes.pass_blank(line)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise Error(
            f"{path}, line {line}: {error}; a cell that begins with a double quote must end with one, "
            "and each one inside it is written twice"
        ) from None


def is_header(row: dict[str, str]) -> bool:
    """Says whether a row repeats the header, as it does in files that were joined."""
    return all(key == cell.strip("\ufeff ") for key, cell in row.items())
