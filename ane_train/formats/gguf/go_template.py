"""Writes a chat format as a template in Go's language, which is what Ollama runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from ane_train.formats.gguf import go_values
from ane_train.formats.gguf.chat_format import END, START, Case, ChatFormat
from ane_train.formats.gguf.go_values import Lines, literal

_TEXT_OF = {
    "system": "$system",
    "question": "$message.Content",
    "thought": "$message.Thinking",
    "answer": "$message.Content",
    "result": "$message.Content",
    "result_name": "$message.ToolName",
    "name": "$call.Function.Name",
    "key": "$key",
    "text": "$value",
    **dict.fromkeys(("early_result_id", "result_id"), "$message.ToolCallID"),
    **dict.fromkeys(("early_id", "middle_id", "id"), "$call.ID"),
}


def text(format: ChatFormat, default_system: str | None, call_tag: str | None) -> str:
    """Gives the template. `call_tag` is what Ollama's own parser should take for the start of a call."""
    body = _Writer(format).chat(default_system)
    lines, depth = [_declarations(format, call_tag)], 0
    for action in [*body, *go_values.definitions(format, body)]:
        word = action.split()[0]
        depth -= word in ("else", "end")
        lines.append(f"{'  ' * depth}{{{{- {action} -}}}}")
        depth += word in ("if", "else", "range", "define", "with")
    return "\n".join(filter(None, lines))


def _declarations(format: ChatFormat, call_tag: str | None) -> str:
    """Shows Ollama the tags in the one shape in which it looks for them. This part never runs."""
    parts = [f"{{{{ if .ToolCalls }}}}{call_tag}{{{{ end }}}}"] if call_tag else []
    if tags := format.think_tags:
        parts.append(f"{{{{ if true }}}}{tags[0]}{{{{ .Thinking }}}}{tags[1]}{{{{ end }}}}")
    return (
        f"{{{{ if false }}}}{{{{ range .Messages }}}}{''.join(parts)}{{{{ end }}}}{{{{ end }}}}"
        if parts
        else ""
    )


class _Writer:
    def __init__(self, format: ChatFormat) -> None:
        self._format = format

    def chat(self, default_system: str | None) -> Lines:
        lines = [
            f"$system := or .System {literal(default_system)}" if default_system else "$system := .System"
        ]
        lines += ["$tools := .Tools"] if self._format.tools else []
        lines += ["$think := or .Think (not .IsThinkSet)"] if self._format.think_tags else []
        lines += [
            f'$after := "{START}"',
            "$asked := false",
            "$last_question := 0",
            "range $index, $message := .Messages",
        ]
        lines += [*_when('eq $message.Role "user"', ["$last_question = $index"]), "end"]
        each = [
            f'$first := eq $after "{START}"',
            "$last := eq (len (slice $.Messages $index)) 1",
            "$current := ge $index $last_question",
            '$question := eq $message.Role "user"',
            "$calls := $message.ToolCalls",
            *self._tools("early_tool"),
            *_when("$system", self._slot("system")),
            *self._tools("tool"),
            *_when("$question", self._slot("question")),
            *_when('eq $message.Role "assistant"', self._reply()),
            *_when('eq $message.Role "tool"', self._result()),
            "$asked = or $asked $question",
        ]
        lines += ["range $index, $message := .Messages", *_when('ne $message.Role "system"', each), "end"]
        return lines + _decided(self._format.before[END], [])

    def _tools(self, slot: str) -> Lines:
        inner = self._slot(slot, ['template "tool" $tool'])
        return ["range $tool := $tools", *inner, "end"] if inner else []

    def _reply(self) -> Lines:
        lines = _when("$message.Thinking", self._slot("thought"))
        if not (name := self._slot("name")):
            return lines + self._slot("answer")
        lines += _when("or $message.Content (not $calls)", self._slot("answer"))
        is_text = 'eq (printf "%T" $value) "string"'
        value = self._slot("value", ['template "argument" $value'])
        argument = [*self._slot("key"), f"if {is_text}", *self._slot("text"), "else", *value, "end"]
        lines += ["range $call := $calls", "$arguments := $call.Function.Arguments"]
        lines += [*self._slot("early_id"), *name, *self._slot("middle_id")]
        lines += ["$required := slice $.Messages 0 0", "range $tool := $tools"]
        lines += _when(
            "eq $tool.Function.Name $call.Function.Name", ["$required = $tool.Function.Parameters.Required"]
        )
        lines += ["end", *go_values.in_order("$arguments", "$required", argument)]
        return [*lines, *self._slot("id"), "end"]

    def _result(self) -> Lines:
        slots = ("early_result_id", "result_name", "result", "result_id")
        if "result" not in self._format.before:  # The template has no tools.
            return self._slot("question")
        return [line for slot in slots for line in self._slot(slot)]

    def _slot(self, slot: str, content: Lines | None = None) -> Lines:
        if content is None:
            edit = self._format.edits.get(slot)
            content = [f'template "{edit}" {_TEXT_OF[slot]}' if edit else _TEXT_OF[slot]]
        return _decided(self._format.before.get(slot, {}), [*content, f'$after = "{slot}"'])


def _when(condition: str, lines: Lines) -> Lines:
    return [f"if {condition}", *lines, "end"] if lines else []


def _decided(texts: Mapping[Case, str | None], content: Lines) -> Lines:
    """Writes a tree of `if`s that gives each case its text and the content, the most telling first."""
    if len(outcomes := set(texts.values())) <= 1:
        only = next(iter(outcomes), None)
        return [] if only is None else [*([literal(only)] if only else []), *content]
    if content and None not in outcomes:
        return [*_decided(texts, []), *content]
    splits = {}
    for question in sorted({each for case in texts for each in _true_of(case)}, reverse=True):
        yes = {case: text for case, text in texts.items() if question in _true_of(case)}
        if len(yes) < len(texts):
            splits[question] = yes, {case: text for case, text in texts.items() if case not in yes}
    question = min(splits, key=lambda each: sum(_surprise(part.values()) for part in splits[each]))
    yes_lines, no_lines = (_decided(part, content) for part in splits[question])
    if not yes_lines:
        return _when(f"not ({question})", no_lines)
    return [f"if {question}", *yes_lines, *(["else", *no_lines] if no_lines else []), "end"]


def _true_of(case: Case) -> set[str]:
    return {f'eq $after "{case.after}"', *(f"${fact}" for fact in case.facts)}


def _surprise(outcomes: Iterable[str | None]) -> float:
    counts = Counter(outcomes)
    return round(sum(count * math.log(counts.total() / count) for count in counts.values()), 9)
