"""Reads the values of JSON Lines or of a JSON array, one at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ane_train.data.records import MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LONG
from ane_train.data.text import read_text
from ane_train.errors import Error

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_SPACE = re.compile(r"[ \t\n\ufeff]*")  # Files joined with `cat` have byte-order marks inside.
_DATA_ARRAY = re.compile(r'"data"\s*:\s*\[')


class WrittenFloat(float):
    """A number that remembers its spelling, so that the reply 4.50 is not learnt as 4.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class JsonValues:
    """A file's top-level values, each after its line. An array, or {"data": [...]}, gives its items.

    `is_record` tells a record that has a key named "data" from such a wrapper.
    """

    def __init__(self, path: Path, is_record: Callable[[Iterable[str]], bool]) -> None:
        self.wrapper_keys: list[str] = []  # Those beside "data", which are not read.
        self._path = path
        self._is_record = is_record
        self._blocks = read_text(path)
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=WrittenFloat)
        self._buffer = ""
        self._position = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, object]]:
        if self._at_wrapper():
            yield from self._wrapped()
        while self._peek():
            if self._take("["):
                yield from self._array()
            else:
                yield self._value()

    def _at_wrapper(self) -> bool:
        if self._peek() != "{":
            return False
        self._read(1 << 16)
        if not _DATA_ARRAY.search(self._buffer):
            return False
        self._read(MAX_RECORD_CHARACTERS)
        try:
            first, _ = self._decoder.raw_decode(self._buffer, self._position)
        except (ValueError, RecursionError, Error):
            return True  # Too long for a record, or faulty: reading it in parts finds the fault's line.
        return isinstance(first.get("data"), list) and not self._is_record(first)

    def _wrapped(self) -> Iterator[tuple[int, object]]:
        self._take("{")
        while not self._take("}"):
            _, key = self._value()
            if not isinstance(key, str) or not self._take(":"):
                self._fail("not valid JSON: expected a key and a colon")
            if key == "data" and self._take("["):
                yield from self._array()
            else:
                self._peek()
                self._read(32)  # A number must not end where the buffer does.
                self._value()
                self.wrapper_keys.append(key)
            self._take(",")
        if self._is_record(self.wrapper_keys):
            self._fail(TOO_LONG)

    def _array(self) -> Iterator[tuple[int, object]]:
        while not self._take("]"):
            if not self._peek():
                self._fail("the file ends before the array's closing ]")
            yield self._value()
            if not self._take(",") and self._peek() not in ("]", ""):
                self._fail("expected a comma or ] after a record")

    def _value(self) -> tuple[int, object]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                held = len(self._buffer) - self._position
                if cut_short and held > MAX_RECORD_CHARACTERS:
                    self._fail(TOO_LONG)
                if not (cut_short and self._read(held)):
                    self._fail(self._describe(error))
            except RecursionError:
                self._fail(TOO_DEEP)
            except (ValueError, Error) as error:
                self._fail(str(error))
        if end - self._position > MAX_RECORD_CHARACTERS:
            self._fail(TOO_LONG)
        line = self._line
        self._advance(end)
        return line, value

    def _describe(self, error: json.JSONDecodeError) -> str:
        lines_on = self._buffer.count("\n", self._position, error.pos)
        place = f" on line {self._line + lines_on}" if lines_on else ""
        found = self._buffer[error.pos : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"not valid JSON: {cause} at {repr(found) if found else 'the end of the file'}{place}"

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read(1):
                return self._buffer[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read(self, characters: int) -> bool:
        blocks = []
        while characters > 0 and (block := next(self._blocks, "")):
            blocks.append(block)
            characters -= len(block)
        if blocks:
            self._buffer, self._position = "".join([self._buffer[self._position :], *blocks]), 0
        return bool(blocks)

    def _fail(self, cause: str) -> NoReturn:
        raise Error(f"{self._path}, line {self._line}: {cause}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise Error(f"the key {key[:40]!r} appears twice in one object")
        fields[key] = value
    return fields
