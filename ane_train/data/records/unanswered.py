"""Tells data whose records are only prompts from data that is faulty."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ane_train.data.records.answers import prompt_fields
from ane_train.data.records.fields import read_record
from ane_train.data.records.forms import find_form
from ane_train.data.records.inputs import FileKind, Input
from ane_train.data.records.kinds import Chat, Completion
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules
from ane_train.support.errors import Error


def count_unanswered(inputs: Sequence[Input], rules: Rules) -> tuple[int, int]:
    """Counts the records that have no place for a reply, and all records. `rules` are those for prompts.

    An empty reply is rather a slip than a wish, so it counts only where every reply is empty.
    """
    with_replies = replace(rules, prompts_only=False)
    lacking = empty = total = 0
    for item in (each for each in inputs if each.kind is FileKind.RECORDS):
        for place, value, record in item.entries(rules, Notes()):
            assert isinstance(record, Completion | Chat)
            total += 1
            with suppress(Error):
                empty += read_record(value, with_replies, Notes()) is None
                continue
            has_form = isinstance(value, dict) and find_form(tuple(value), with_replies)
            lacking += not (has_form and prompt_fields(place, value, record, rules)["answers"])
    return total if lacking + empty == total else lacking, total
