"""Reads prompts that a model is to answer, with the reader and the encoder that training uses."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ane_train.data.records.answered import answered
from ane_train.data.records.forms import REPLY_ROLES, folded
from ane_train.data.records.inputs import FileKind, Input, NotDataError, recognise
from ane_train.data.records.kinds import ANY_REPLY, Chat, Completion, check_lengths, check_value, to_record
from ane_train.data.records.messages import plain_messages
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Columns, Rules
from ane_train.data.records.text import read_text
from ane_train.data.tokens.examples import Encoder, as_chat
from ane_train.support.errors import Error
from ane_train.tokenizer.template_args import Arguments
from ane_train.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger("ane_train")

_RULES = Rules(pairs=False, prompts_only=True, is_for_training=False)


@dataclass(frozen=True)
class FilePrompt:
    """One prompt of a file."""

    place: str
    record: Completion | Chat  # Its last reply is a stand-in.
    fields: dict[str, Any]  # As the file has them.
    columns: Columns = ()  # Those that it was read with.

    def answered(self, reply: str) -> dict[str, Any]:
        """Gives its fields with this reply."""
        return answered(self.fields, self.record, reply, self.columns)


def check_conversation(messages: list[Any]) -> list[dict[str, Any]]:
    """Gives messages that wait for a reply, spelled as chat templates read them."""
    check_value(messages)
    chat = to_record({"messages": [*plain_messages(messages, "messages", Notes()), ANY_REPLY]})
    assert isinstance(chat, Chat)
    check_lengths(chat)
    if not messages:
        raise Error("the list of messages is empty")
    if chat.messages[-2]["role"] == "assistant":
        raise Error("the last message is the assistant's own, so there is nothing to answer")
    return chat.messages[:-1]


def check_templated(chat: bool | None, system: str | None, tools: object, args: Arguments | None) -> None:
    """Refuses what only the chat template could show, where it is not used."""
    if chat is False and system is not None:
        raise Error("--system is a turn of the chat template, which --no-chat leaves out")
    if chat is False and (tools or args):
        what = "--tools" if tools else next(iter(args or ()))
        raise Error(f"{what} is for the chat template, which --no-chat leaves out")


def read_prompts(path: Path, columns: Columns = (), run_columns: Columns = ()) -> list[FilePrompt]:
    """Gives the prompt of each record, or each line of plain text.

    Without `columns`, it takes those of `run_columns` that the file has.
    """
    if not (path.is_fifo() or path.is_char_device()):
        return _read(path, columns or _columns_in(path, run_columns), str(path))
    with tempfile.TemporaryDirectory() as folder:  # A pipe can be read only once.
        copy = Path(folder, path.name)
        copy.write_text("".join(read_text(path)), "utf-8")
        try:
            return _read(copy, columns or _columns_in(copy, run_columns), str(path))
        except Error as error:
            raise Error(str(error).replace(str(copy), str(path))) from None


def encode_prompts(
    prompts: Sequence[FilePrompt],
    label: str,
    tokenizer: Tokenizer,
    chat: bool | None,
    system: str | None,
    tools: Sequence[Any] | None = None,
    args: Arguments | None = None,
) -> list[list[int]]:
    """Gives the ids that training would feed before each reply. What a record has wins over the rest."""
    check_templated(chat, system, tools, args)
    if args:
        tokenizer.chat_template.check_args(args)
    templated = chat is not False and bool(chat or system or tokenizer.has_chat_template)
    notes = Notes(records=len(prompts))
    encoder, encoded = Encoder(tokenizer, _RULES, notes), []
    for prompt in prompts:
        notes.move_to(0, prompt.place)
        try:
            if chat is False and isinstance(prompt.record, Chat):
                raise Error("messages need the chat template, which --no-chat leaves out")
            record = _with_system(prompt.record, system)
            record = replace(record, template_args={**(args or {}), **record.template_args})
            if tools:
                record = as_chat(record)
                record = replace(record, tools=record.tools or list(tools))
            encoded.append(encoder.prompt_ids(record, templated))
        except Error as error:
            raise Error(f"{label}, {prompt.place}: {error}") from None
    notes.report([label])
    return encoded


def _read(path: Path, columns: Columns, label: str) -> list[FilePrompt]:
    rules, notes, prompts = replace(_RULES, columns=columns), Notes(), []
    for place, value, record in _recognise(path, rules).entries(rules, notes):
        assert isinstance(record, Completion | Chat)
        fields, named = (value, columns) if isinstance(value, dict) else ({"prompt": value}, ())
        prompts.append(FilePrompt(place, record, fields, named))
    if not prompts:
        raise Error(f"{label} holds no prompt")
    notes.report([label])
    return prompts


def _recognise(path: Path, rules: Rules) -> Input:
    source = recognise(path, rules)
    if source.kind is FileKind.TOKENS:
        raise Error(f"{path} holds token ids, not prompts")
    return source


def _columns_in(path: Path, run_columns: Columns) -> Columns:
    """Gives those of a run's columns that any record of the file has."""
    if not run_columns:
        return ()
    asking = tuple((role, name) for role, name in run_columns if role in ("prompt", "messages", "text"))
    keys: set[str] = set()
    for columns in (asking, ()):
        rules = replace(_RULES, columns=columns)
        with suppress(NotDataError):  # A table's header is found by its columns.
            values = _recognise(path, rules).values(rules, Notes())
            keys = {folded(key) for _, value in values if isinstance(value, dict) for key in value}
            break
    missing = [name for role, name in run_columns if role not in REPLY_ROLES and folded(name) not in keys]
    if keys and missing:
        logger.warning(f"the prompts have no {missing[0]!r}, which the run read, so the usual key is taken")
    return tuple((role, name) for role, name in run_columns if folded(name) in keys)


def _with_system(record: Completion | Chat, system: str | None) -> Completion | Chat:
    if not system:
        return record
    check_value(system)
    if isinstance(record, Completion):
        return replace(record, system=record.system or system)
    if record.messages[0]["role"] == "system":
        return record
    return replace(record, messages=[{"role": "system", "content": system}, *record.messages])
