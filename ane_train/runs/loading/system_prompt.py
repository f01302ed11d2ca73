"""Reads the system prompt of a run's examples back from their text, by where the template puts it."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice
from typing import Any

from ane_train.data import Dataset, Tokenizer
from ane_train.data.rows.prompts import Prompts
from ane_train.support.errors import Error

_SAMPLE = 32  # examples of each source
_CONTEXT = 16  # characters
_SYSTEM, _USER = ({"role": role, "content": f"@{role}@"} for role in ("system", "user"))
_FUNCTION = {"name": "@tool@", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_TOOL_START = re.compile(r"""\{\s*["']type["']: ?["']function|(\{\s*"name": ?")?@tool@""")


def shared_system_prompt(dataset: Dataset) -> str | None:
    """Gives the system prompt of most examples, unless some have none, which is then as right a default."""
    if not (dataset.tokenizer and dataset.tokenizer.has_chat_template):
        return None
    finder, found = SystemTurns(dataset.tokenizer), Counter[str | None]()
    for source in dataset.training:
        if dataset.lengths.are_prompts:
            prompts = (dataset.tokenizer.decode(each.ids, keep_special=True) for each in Prompts([source]))
        else:
            prompts = (each.prompt for each in dataset.exchanges(sources=[source]))
        found.update(map(finder.find, islice(prompts, _SAMPLE)))
    if not found or None in found:
        return None
    ((most, count),) = found.most_common(1)
    return most if 2 * count > found.total() else None


class SystemTurns:
    """Finds the system turn in the prompts of one chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._plain, self._with_tools = _samples(tokenizer, None), _samples(tokenizer, _TOOLS)
        starts = filter(None, map(_TOOL_START.search, self._with_tools))
        self._before_tools = [each.string[: each.start()].rpartition("@")[2][-_CONTEXT:] for each in starts]

    def find(self, prompt: str) -> str | None:
        """Gives None if the prompt has no system turn, or the template's default."""
        has_tools = any(sign in prompt and sign not in self._plain[1] for sign in self._before_tools)
        without, full = self._with_tools if has_tools else self._plain
        before, shown, rest = full.partition(_SYSTEM["content"])
        after = _TOOL_START.split(rest.partition(_USER["content"])[0])[0]
        if not (shown and after.strip()):
            return None
        if _TOOL_START.search(before):  # Each example has other tools.
            before = before[-_CONTEXT:]
        pattern = re.compile(f"{re.escape(before)}(.+?){re.escape(after)}", re.DOTALL)
        found, default = pattern.search(prompt), pattern.search(without)
        return found[1] if found and not (default and default[1] == found[1]) else None


def _samples(tokenizer: Tokenizer, tools: list[Any] | None) -> tuple[str, str]:
    """Gives a chat without a system turn and with one. They are empty if the template refuses either."""
    try:
        template = tokenizer.data_template
        return template.render([_USER], tools), template.render([_SYSTEM, _USER], tools)
    except Error:
        return "", ""
