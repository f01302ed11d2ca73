"""Reads examples from JSON Lines or a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ane_train.data.text import read_text
from ane_train.errors import Error

MAX_RECORD_CHARACTERS = 1 << 22
MAX_NESTING = 32
MAX_MESSAGES = 1000

_TOOL_ROLES = ("tool", "ipython", "function")
_ROLES = ("system", "developer", "user", "assistant", *_TOOL_ROLES)
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # Files joined with `cat` have byte-order marks inside.
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"
_TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Record = Text | Completion | Chat


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each record, after the number of the line on which it starts."""
    for line, value in _JsonValues(path):
        try:
            _check_value(value, MAX_NESTING)
            record = _to_record(value)
        except Error as error:
            raise Error(f"{path}, line {line}: {error}") from None
        yield line, record


class _JsonValues:
    """The top-level values of a file; those of a top-level array count as such."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = read_text(path)
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._buffer = ""
        self._position = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, object]]:
        while self._peek():
            if self._take("["):
                yield from self._array()
            else:
                yield self._value()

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
                    self._fail(_TOO_LONG)
                if not (cut_short and self._read(held)):
                    self._fail(self._describe(error))
            except RecursionError:
                self._fail(_TOO_DEEP)
            except (ValueError, Error) as error:
                self._fail(str(error))
        if end - self._position > MAX_RECORD_CHARACTERS:
            self._fail(_TOO_LONG)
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


def _check_value(value: object, levels: int) -> None:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise Error(f"\\u{ord(half[0]):04x} is half of a character (a lone surrogate)")
    elif isinstance(value, dict | list):
        if levels == 0:
            raise Error(_TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(item, levels - 1)


def _to_record(value: object) -> Record:
    expected = 'expected an object with "text", "prompt" and "completion", or "messages"'
    if not isinstance(value, dict):
        raise Error(f"{expected}, but found {_kind(value)}")
    if value.get("messages") is not None:
        return _to_chat(value["messages"], value.get("tools"))
    if isinstance(value.get("prompt"), list) and isinstance(value.get("completion"), list):
        context = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in value["prompt"]]
        return _to_chat(context + value["completion"], value.get("tools"))
    if value.get("prompt") is not None and value.get("completion") is not None:
        return Completion(_string(value, "prompt"), _string(value, "completion"))
    if "prompt" in value and "completion" in value and value.get("text") is None:
        raise Error('"prompt" and "completion" must be strings, but one is null')
    if "text" in value:
        return Text(_string(value, "text"))
    keys = ", ".join(repr(key[:40]) for key in list(value)[:8])
    raise Error(f"{expected}, but its keys are: {keys or 'none'}")


def _to_chat(messages: object, tools: object) -> Chat:
    if not isinstance(messages, list):
        raise Error(f'"messages" must be a list, not {_kind(messages)}')
    if len(messages) > MAX_MESSAGES:
        raise Error(f"{len(messages):,} messages are more than the limit of {MAX_MESSAGES:,}")
    if not isinstance(tools, list | None):
        raise Error(f'"tools" must be a list, not {_kind(tools)}')
    checked = []
    for number, message in enumerate(messages, 1):
        try:
            checked.append(_to_message(message))
        except Error as error:
            raise Error(f"message {number}: {error}") from None
    if not any(message["role"] == "assistant" for message in checked):
        raise Error('no message has the role "assistant", so there is nothing to learn')
    return Chat(checked, tools)


def _to_message(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or "role" not in value:
        raise Error('expected an object with "role" and "content"')
    if _string(value, "role") not in _ROLES:
        raise Error(f"the role {value['role'][:40]!r} is none of {', '.join(_ROLES)}")
    message = {key: item for key, item in value.items() if item is not None}
    if message.get("tool_calls") == []:
        del message["tool_calls"]  # Llama 3's template takes the key itself for a call.
    if message.get("weight", 1) not in (0, 1):
        raise Error('"weight" must be 0 or 1')
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise Error('each part of "content" must have the type "text"')
        message["content"] = "".join(_string(part, "text") for part in parts)
    elif "content" not in message and message.get("tool_calls"):
        message["content"] = ""  # OpenAI's files have null here, which some templates cannot take.
    elif not (message["role"] in _TOOL_ROLES and isinstance(message.get("content"), dict)):
        _string(value, "content")
    return message


def _string(fields: dict[str, Any], key: str) -> str:
    if key not in fields:
        raise Error(f'"{key}" is missing')
    if not isinstance(fields[key], str):
        raise Error(f'"{key}" must be a string, not {_kind(fields[key])}')
    return fields[key]


def _kind(value: object) -> str:
    names = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
    return names.get(type(value), "a number")
