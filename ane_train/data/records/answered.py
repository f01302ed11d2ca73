"""Writes a record with a model's reply, so that training on it learns that reply and no earlier one."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ane_train.data.records.fields import read_record
from ane_train.data.records.forms import REPLY_ROLES, find_form
from ane_train.data.records.kinds import ANY_REPLY, Chat, Completion
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Columns, Rules
from ane_train.support.errors import Error


def answered(
    fields: dict[str, Any], asked: Completion | Chat, reply: str, columns: Columns
) -> dict[str, Any]:
    """Gives the record with `reply` as its completion. `asked` is how its prompt was read.

    `expected` has the record's own reply. It also tells the reader that the completion replaces that.
    """
    if "expected" in fields:  # Its completion, if any, is an earlier answer.
        return fields | {"completion": reply}
    if "completion" in fields:
        fields = {"expected" if key == "completion" else key: item for key, item in fields.items()}
    elif (own := _own_reply(fields, asked, Rules(columns, pairs=False))) or not _is_plain(fields, columns):
        fields = fields | {"expected": own}
    return fields | {"completion": reply}


def _own_reply(fields: dict[str, Any], asked: Completion | Chat, rules: Rules) -> str | None:
    with suppress(Error):
        record = read_record(fields, rules, Notes())
        if isinstance(record, Completion):
            return record.completion
        place = len(asked.messages) - 1 if isinstance(asked, Chat) else -1
        if isinstance(record, Chat) and place < len(record.messages):
            return str(record.messages[place]["content"])
    return None


def _is_plain(fields: dict[str, Any], columns: Columns) -> bool:
    """Tells whether a completion makes the record an ordinary example of the same prompt."""
    rules = Rules(tuple(each for each in columns if each[0] not in REPLY_ROLES), pairs=False)
    before = find_form(tuple(fields), replace(rules, prompts_only=True))
    after = find_form((*fields, "completion"), rules)
    if not (before and after and after.keys == before.keys | {"completion": "completion"}):
        return False
    try:  # The record may end with a blank reply, or have a label that leaves it out.
        return read_record(fields | {"completion": ANY_REPLY["content"]}, rules, Notes()) is not None
    except Error:
        return False
