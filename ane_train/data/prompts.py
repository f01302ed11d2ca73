"""Reads prompts that a model is to answer. A record gives the prompt that it would give in training."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ane_train.data import spreadsheets
from ane_train.data.arrow import read_table
from ane_train.data.forms import folded, read_record
from ane_train.data.json_values import JSON_SUFFIXES, JsonValues
from ane_train.data.messages import is_messages, plain_messages
from ane_train.data.notes import Notes
from ane_train.data.records import Chat, Completion, check_value, json_kind, to_record
from ane_train.data.rules import Columns, Rules
from ane_train.data.text import read_text
from ane_train.errors import Error

logger = logging.getLogger("ane_train")

_PROMPT_KEYS = ("messages", "conversations", "conversation", "prompt", "instruction", "question", "text")
_MESSAGE_KEYS = _PROMPT_KEYS[:3]
_REPLY_KEYS = {"completion", "output", "response", "chosen", "rejected", "label"}
_ANY_REPLY = {"role": "assistant", "content": "?"}


@dataclass(frozen=True)
class FilePrompt:
    """One prompt of a file, with what its record says should go with it."""

    place: str
    prompt: str | list[dict[str, Any]]
    record: dict[str, Any] = field(default_factory=dict)  # As the file has it.
    system: str | None = None
    tools: list[Any] | None = None


def check_conversation(messages: list[Any]) -> list[dict[str, Any]]:
    """Messages that wait for a reply, spelled as chat templates read them."""
    check_value(messages)
    chat = to_record({"messages": [*plain_messages(messages, "messages", Notes()), _ANY_REPLY]})
    assert isinstance(chat, Chat)
    if not messages:
        raise Error("the list of messages is empty")
    if chat.messages[-2]["role"] == "assistant":
        raise Error("the last message is the assistant's own, so there is nothing to answer")
    return chat.messages[:-1]


def read_prompts(path: Path, columns: Columns = ()) -> list[FilePrompt]:
    """From JSON, JSON Lines, a table or Parquet, by the file's suffix; from any other file, one a line."""
    prompts = []
    for place, value in _values(path, columns):
        try:
            check_value(value)
            prompts.append(_prompt(place, value, columns))
        except Error as error:
            raise Error(f"{path}, {place}: {error}") from None
    if not prompts:
        raise Error(f"{path} holds no prompt")
    if odd := next((each for each in prompts if "\xa0" in json.dumps(each.prompt, ensure_ascii=False)), None):
        logger.warning(f"{path}, {odd.place}: no-break spaces give other tokens than spaces do")
    return prompts


def _values(path: Path, columns: Columns) -> Iterator[tuple[str, object]]:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow"):
        rows = read_table(path, parquet=suffix == ".parquet")
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    elif suffix in spreadsheets.TABLE_SUFFIXES:
        yield from ((f"line {line}", row) for line, row in _table_rows(path, columns))
    elif suffix in JSON_SUFFIXES:
        values = JsonValues(path, lambda keys: _prompt_key(keys, columns) is not None)
        yield from ((f"line {line}", value) for line, value in values)
    else:
        lines = [line.strip().removeprefix("\ufeff") for line in "".join(read_text(path)).split("\n")]
        if any(lines) and all(line.startswith('{"') and line.endswith("}") for line in lines if line):
            raise Error(f"{path} seems to hold JSON Lines; give it a name that ends in .jsonl")
        yield from ((f"line {number}", line) for number, line in enumerate(lines, 1) if line)


def _table_rows(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    for name in _named_keys(columns) or _PROMPT_KEYS:
        one_column = (("text", name),)
        if not isinstance(spreadsheets.header_of(path, one_column), str):
            rows = spreadsheets.read_rows(path, one_column, Notes())
            return ((line, row) for line, row in rows if not spreadsheets.is_header(row))
    raise Error(f"{path} has no column named {_wanted(columns)}")


def _prompt(place: str, value: object, columns: Columns) -> FilePrompt:
    """A record's prompt. Its reply is swapped for a stand-in, so that the data's rules can read it."""
    record = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(record, dict):
        raise Error(f"expected a string or an object, but found {json_kind(value)}")
    key = _prompt_key([key for key, item in record.items() if item is not None], columns)
    if key is None and is_messages(record):
        raise Error('this is one message; write a conversation as {"messages": [...]}')
    if key is None:
        if empty := _prompt_key(record, columns):
            raise Error(f'"{empty}" is null')
        raise Error(f"none of its keys is {_wanted(columns)}")
    named = {role: name for role, name in columns if role in ("system", "input", "tools")}
    others = _REPLY_KEYS | set(_PROMPT_KEYS)
    fields = {name: item for name, item in record.items() if folded(name) not in others}
    if folded(key) in _MESSAGE_KEYS or "messages" in dict(columns) or is_messages(record[key]):
        turns = plain_messages(record[key], key, Notes())
        while is_messages(turns[-1:]) and turns[-1].get("role") == "assistant":
            turns.pop()
        check_conversation(turns)
        fields[key], named["messages"] = [*turns, _ANY_REPLY], key
    elif record[key] == [] or not str(record[key]).strip():
        raise Error(f'"{key}" is empty')
    else:
        fields |= {key: record[key], "completion": "?"}
        named |= {"prompt": key, "completion": "completion"}
    present = [name for name, item in fields.items() if item is not None]
    used = tuple((role, name) for role, name in named.items() if folded(name) in map(folded, present))
    read = read_record(fields, Rules(columns=used, pairs=False), Notes())
    if isinstance(read, Completion):
        return FilePrompt(place, read.prompt, record, system=read.system or None)
    assert isinstance(read, Chat)
    return FilePrompt(place, read.messages[:-1], record, tools=read.tools)


def _prompt_key(keys: Iterable[str], columns: Columns) -> str | None:
    spelled = {folded(key): key for key in keys}
    wanted = map(folded, _named_keys(columns) or _PROMPT_KEYS)
    return next((spelled[name] for name in wanted if name in spelled), None)


def _named_keys(columns: Columns) -> list[str]:
    return [name for role, name in columns if role in ("prompt", "messages")]


def _wanted(columns: Columns) -> str:
    named = _named_keys(columns)
    usual = "prompt, messages, instruction, question or text; name another with --columns prompt=NAME"
    return f"{named[0]!r}, which --columns names" if named else usual
