"""Tells what a data file holds, and reads its records or its documents."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from ane_train.data.records import spreadsheets
from ane_train.data.records.arrow import read_feather_or_orc, read_table
from ane_train.data.records.fields import read_record
from ane_train.data.records.forms import find_form
from ane_train.data.records.json_values import JSON_SUFFIXES, JsonValues
from ane_train.data.records.kinds import MAX_RECORD_CHARACTERS, Record, check_value
from ane_train.data.records.notes import Notes, tally
from ane_train.data.records.rules import Rules
from ane_train.data.records.text import Document, opened, read_lines, read_text
from ane_train.data.records.token_files import has_llmc_magic
from ane_train.support.errors import Error

_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_JSON_KEY = re.compile(r'"([^"\\\n]{1,80})"\s*:')
_USUAL_KEYS = {"text", "prompt", "completion", "messages", "input_ids"}
_PARQUET_MAGIC = b"PAR1\x15"
_FEATHER_MAGIC = b"ARROW1\0\0"
_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as text or CSV",
    b"%PDF-": "a PDF; save it as text",
    b"{\\rtf": "rich text; save it as plain text",
    b"\x93NUMPY": "a NumPy file; write its ids with array.astype('uint16').tofile('tokens.bin')",
}
_LFS_POINTER = b"version https://git-lfs"

T = TypeVar("T")


class FileKind(Enum):
    TEXT = "text"
    RECORDS = "examples"
    TOKENS = "token ids"


class Layout(Enum):
    """How a file holds its records."""

    JSON = "JSON"
    TABLE = "CSV or TSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    FEATHER = "Feather"
    ORC = "ORC"
    LINES = "a prompt on each line"


class NotDataError(Error):
    """The file is empty or of a foreign kind: an error if it was named, passed over in a folder."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason  # In a few words, for a list of files.


@dataclass(frozen=True)
class Input:
    """One file of data, and how to read it."""

    path: Path
    kind: FileKind
    separator: str | None = None  # Stands between the documents of a text that has several.
    layout: Layout = Layout.JSON
    name: str | None = None  # For messages, where the path would mean nothing to the user.

    @property
    def label(self) -> str:
        return self.name or str(self.path)

    def records(self, rules: Rules, notes: Notes, number: int = 0) -> Iterator[tuple[str, Record]]:
        """Gives each record that is not left out, after its place. `number` is this input's, for `notes`."""
        return ((place, record) for place, _, record in self.entries(rules, notes, number))

    def entries(self, rules: Rules, notes: Notes, number: int = 0) -> Iterator[tuple[str, Any, Record]]:
        """Gives what `records` does, and between each place and record the value as the file has it."""
        return self.read_each(lambda _, value: read_record(value, rules, notes), rules, notes, number)

    def read_each(
        self, read: Callable[[str, Any], T | None], rules: Rules, notes: Notes, number: int
    ) -> Iterator[tuple[str, Any, T]]:
        """Gives each place and value with what `read` makes of them, if anything. Errors name the place."""
        notes.move_to(number, "")
        for place, value in self.values(rules, notes):
            notes.move_to(number, place)
            notes.records += 1
            try:
                check_value(value)
                if self.layout is Layout.TABLE and spreadsheets.is_header(value):
                    notes.leave_out("it repeats the header")
                elif record := read(place, value):
                    yield place, value, record
            except Error as error:
                raise Error(f"{self.label}, {place}: {error}") from None

    def values(self, rules: Rules, notes: Notes) -> Iterator[tuple[str, Any]]:
        """Gives each JSON value, row or line, after its place."""
        if self.layout is Layout.JSON:
            values = JsonValues(self.path, lambda keys: bool(find_form(tuple(keys), rules)))
            yield from values
            tally(notes.ignored_keys, values.wrapper_keys)
        elif self.layout is Layout.TABLE:
            for line, row in spreadsheets.read_rows(self.path, rules, notes):
                yield f"line {line}", row
                if any(cell.startswith(" ") and cell.endswith(" ") and cell.strip() for cell in row.values()):
                    notes.remark("a cell has spaces before and after its text, which the model gets too")
        elif self.layout is Layout.LINES:
            for number, whole in enumerate(read_lines(self.path, MAX_RECORD_CHARACTERS), 1):
                if text := whole.removeprefix("\ufeff").strip():
                    yield f"line {number}", text
                else:
                    notes.pass_blank(number)
        else:
            if self.layout in (Layout.FEATHER, Layout.ORC):
                rows = read_feather_or_orc(self.path, orc=self.layout is Layout.ORC)
            else:
                rows = read_table(self.path, parquet=self.layout is Layout.PARQUET)
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))

    def documents(self, number: int = 0) -> Iterator[Document]:
        if self.separator is None:
            yield Document(str(self.path), read_text(self.path), number)
            return
        rest = ""
        for block in read_text(self.path):
            *whole, rest = (rest + block).split(self.separator)
            yield from (Document(str(self.path), [text.strip()], number) for text in whole if text.strip())
        if rest.strip():
            yield Document(str(self.path), [rest.strip()], number)

    def digest(self) -> str:
        """Gives a hash of all that decides the tokens, apart from the tokenizer."""
        how = repr((self.kind.name, self.separator, self.layout.name)).encode()
        with opened(self.path) as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(how)).hexdigest()


def recognise(path: Path, rules: Rules) -> Input:
    """Tells what the file holds, by its first bytes and its suffix."""
    with opened(path) as file:
        head = file.read(4096)
    suffix = path.suffix.lower()
    if not head:
        raise NotDataError(f"{path} is empty", "empty")
    if head.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not the data; fetch the data with `git lfs pull`")
    if head.startswith(_PARQUET_MAGIC):
        return Input(path, FileKind.RECORDS, layout=Layout.PARQUET)
    if head.startswith(_FEATHER_MAGIC):
        return Input(path, FileKind.RECORDS, layout=Layout.FEATHER)
    if suffix == ".orc":
        return Input(path, FileKind.RECORDS, layout=Layout.ORC)
    if suffix == ".arrow":
        return Input(path, FileKind.RECORDS, layout=Layout.ARROW)
    for magic, what in _OTHER_FORMATS.items():
        # Two bytes are just one id, and a token file may begin with any.
        if head.startswith(magic) and (suffix != ".bin" or len(magic) > 2):
            raise NotDataError(f"{path} is {what}", what.partition(";")[0])
    if suffix == ".bin" or has_llmc_magic(head):
        return Input(path, FileKind.TOKENS)
    if b"\0" in head and json.detect_encoding(head) not in ("utf-16", "utf-32"):
        meant = (".txt", *JSON_SUFFIXES, *spreadsheets.TABLE_SUFFIXES)
        line = head.count(b"\n", 0, head.index(b"\0")) + 1
        message = (
            f"{path}, line {line}: a zero byte, so the file is binary, or UTF-16 with no byte-order mark; "
            "save text as UTF-8, and give a file of uint16 token ids a name that ends in .bin"
        )
        raise Error(message) if suffix in meant else NotDataError(message, "binary")
    start = next((text for block in read_text(path) if (text := block.lstrip())), "")
    if not start:
        raise NotDataError(f"{path} is empty, apart from white space", "empty")
    if suffix in JSON_SUFFIXES or (_JSON_START.match(start) and _has_record_keys(start, rules)):
        return Input(path, FileKind.RECORDS)
    if _is_table(path, start, rules):
        return Input(path, FileKind.RECORDS, layout=Layout.TABLE)
    if not rules.prompts_only:
        return Input(path, FileKind.TEXT)
    if all(line.startswith('{"') and line.endswith("}") for line in start.strip().split("\n")):
        return Input(path, FileKind.RECORDS)  # Its keys are unknown, and reading it says so.
    return Input(path, FileKind.RECORDS, layout=Layout.LINES)


def _has_record_keys(start: str, rules: Rules) -> bool:
    keys = tuple(dict.fromkeys(_JSON_KEY.findall(start)))
    # One usual key is enough: a long first record may have its others further on.
    return not _USUAL_KEYS.isdisjoint(keys) or bool(find_form(keys, rules))


def _is_table(path: Path, start: str, rules: Rules) -> bool:
    if path.suffix.lower() in spreadsheets.TABLE_SUFFIXES:
        if isinstance(problem := spreadsheets.header_of(path, rules), str):
            raise NotDataError(problem, "a table with no known columns; see --columns")
        return True
    # Excel's "Unicode Text" is a table in a .txt file. Prose, though, may well begin "Text, and more".
    header = spreadsheets.find_header([start.partition("\n")[0]], rules)
    form = header and find_form(tuple(header.names), rules)
    return bool(header and form and (len(form.keys) > 1 or header.separator == "\t"))
