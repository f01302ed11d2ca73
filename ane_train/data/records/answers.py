"""Finds what a record gives beside its prompt: the right answer, and columns for a reward to read."""

import json
from typing import Any

from ane_train.data.records.cells import without_nan
from ane_train.data.records.forms import folded
from ane_train.data.records.kinds import Chat, Completion
from ane_train.data.records.messages import is_messages
from ane_train.data.records.rules import Rules

ANSWER_KEYS = (
    "answer",
    "answers",
    "ground_truth",
    "expected",
    "completion",
    "response",
    "output",
    "target",
    "label",
    "solution",
)
"""A worked solution comes last, because data that has one often has the bare answer too."""
_CHAT_KEYS = ("messages", "conversations", "conversation", "prompt")
_ASSISTANT = ("assistant", "gpt", "model")


def prompt_fields(place: str, value: Any, record: Completion | Chat, rules: Rules) -> dict[str, Any]:
    """Gives what a run keeps of a record for its rewards. The keys are part of the run's format."""
    columns = without_nan(value) if isinstance(value, dict) else {}
    prompt: str | list[dict[str, Any]]
    if isinstance(record, Completion):
        prompt = record.prompt
    else:
        prompt = [{name: turn[name] for name in turn if name != "weight"} for turn in record.messages[:-1]]
    answers = _texts(columns[key]) if (key := answer_key(columns, rules)) else []
    return {"place": place, "prompt": prompt, "answers": answers, "columns": columns}


def answer_key(fields: dict[str, Any], rules: Rules) -> str | None:
    """Gives the key that holds the right answer, or else the chat that may end with it."""
    present = {folded(key): key for key, item in fields.items() if item is not None}
    named = {role: folded(name) for role, name in rules.columns}
    if "completion" in named:
        return present.get(named["completion"])
    chats = [named["messages"]] if "messages" in named else _CHAT_KEYS
    keys = [present[name] for name in ANSWER_KEYS if name in present and name not in named.values()]
    keys += [present[name] for name in chats if name in present and is_messages(fields[present[name]])]
    return keys[0] if keys else None


def _texts(item: Any) -> list[str]:
    if is_messages(item):
        last = item[-1] if isinstance(item[-1], dict) else {}
        is_reply = last.get("role", last.get("from")) in _ASSISTANT
        return _texts(last.get("content", last.get("value")) or "") if is_reply else []
    if isinstance(item, list):
        return [text for each in item for text in _texts(each)]
    if isinstance(item, float) and item.is_integer():  # pandas makes floats of a column that has a gap.
        item = int(item)
    text = item.strip() if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
    return [text] if text else []
